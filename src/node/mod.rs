//! This node as the features see it: its pods with their records, cgroups and NICs, its links and its kubelet.

pub mod cgroup;
pub mod claims;
pub mod events;
pub mod kubelet;
pub mod links;
pub mod local_config;
pub mod nic_reconciler;
mod pods;
mod rdma_record;
mod reboot;
pub mod record;
mod sandbox;
pub mod tenants;

pub use pods::{LocalPods, Records};
