//! This node as the features see it: its pods, their records, cgroups and sandboxes, its links and its kubelet.

pub mod cgroup;
pub mod events;
pub mod kubelet;
pub mod links;
mod pods;
mod reboot;
pub mod record;
pub mod sandbox;

pub use pods::{LocalPods, Records};
