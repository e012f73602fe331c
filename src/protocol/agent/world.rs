//! Everything that an agent's procedures need from outside.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use super::super::budget::{Budget, BudgetSlots, Slot};
use super::super::command::{ArmParams, Order, Report};
use super::super::event::FenceEvent;
use super::super::ids::{BootId, NodeName, NodeUid, Version};
use super::super::node::{DoomedPod, Edit, Mode, Node};
use super::super::record::{Lease, Record};
use super::super::time::Time;

/// The clock, the host, the keeper and the API server. Every call ends within a deadline, and every
/// read of a single object is consistent.
#[expect(async_fn_in_trait, reason = "an agent runs on one thread")]
pub trait World {
    /// `CLOCK_BOOTTIME`, the same that the keeper reads.
    fn now(&self) -> Time;
    /// Returns at `time` or later.
    async fn sleep_until(&self, time: Time);
    /// The date and time, for records that people read.
    fn wall_clock(&self) -> String;

    /// The config in force.
    fn settings(&self) -> Settings;
    /// The fingerprint of the newest key that the keeper holds, once it holds one.
    fn key(&self) -> Option<Arc<str>>;
    /// Where the keeper listens, given the Node's addresses.
    fn endpoints(&self, node_addresses: &[IpAddr]) -> Arc<[SocketAddr]>;
    /// Whether the kubelet failed its last health check.
    fn kubelet_down(&self) -> bool;
    /// What the host has on record about the end of that earlier boot.
    async fn reset_reason(&self, boot: &BootId) -> Option<String>;
    /// Tells operators. It does not wait for the API.
    fn announce(&self, notice: FenceEvent);

    /// Gives the keeper an order. With no report, the order may still be carried out later.
    async fn keeper(&self, order: Order) -> Option<Report>;

    /// This node's Node, as a watch last showed it. That may be stale, but never goes back in time.
    fn own_node(&self) -> WatchedNode;
    /// Reads a Node.
    async fn node(&self, name: &NodeName) -> Api<Option<Node>>;
    /// Changes a Node, if it is still that version.
    async fn edit_node(&self, node: &Node, edit: Edit) -> Api<()>;
    /// Counts the Nodes.
    async fn count_nodes(&self) -> Api<u32>;

    /// Reads a node's Lease.
    async fn lease(&self, name: &NodeName) -> Api<Option<Lease>>;
    /// Replaces `old` if it is still that version, or creates the Lease if there is no `old`.
    async fn write_lease(&self, old: Option<&Lease>, record: Record, deadline: Duration) -> Api<Lease>;
    /// A bounded sample of the Leases: all in a small cluster, else those after `position` on the ring.
    async fn sample_leases(&self, position: u16) -> Api<Vec<Arc<Record>>>;
    /// The Leases that name this guardian.
    async fn ward_leases(&self, guardian: &NodeUid) -> Api<Vec<Arc<Record>>>;
    /// The version of a node's kubelet Lease.
    async fn kubelet_lease(&self, name: &NodeName) -> Api<Option<Version>>;

    /// The pods on a node that do not tolerate the taint.
    async fn doomed_pods(&self, node: &NodeName) -> Api<Vec<DoomedPod>>;
    /// Deletes that very pod with no grace period. One that is gone already is a success.
    async fn force_delete(&self, pod: &DoomedPod) -> Api<()>;
    /// The VolumeAttachments to a node that its kubelet does not use.
    async fn idle_attachments(&self, node: &NodeName) -> Api<Vec<String>>;

    /// Reads the budget's slots.
    async fn ledger(&self) -> Api<BudgetSlots>;
    /// Replaces the slots, if they are still that version.
    async fn write_ledger(&self, old: &BudgetSlots, slots: Vec<Slot>) -> Api<()>;
}

/// The result of a call to the API server.
pub type Api<T> = Result<T, ApiFailure>;

/// A failed call to the API server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ApiFailure {
    /// The object is not the version that the write named, or is gone. Nothing was written.
    Conflict,
    /// Anything else, with its cause. A write may have been committed, or may still be.
    Unknown(Arc<str>),
}

/// What a watch shows of the agent's own Node.
#[derive(Clone, Debug)]
pub enum WatchedNode {
    /// Nothing yet.
    Unknown,
    /// There is no such Node.
    Gone,
    /// This version.
    Seen(Arc<Node>),
}

/// The `fencing` section of the config.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// Which nodes arm.
    pub mode: Mode,
    /// The profile and the device.
    pub terms: ArmParams,
    /// The limit on requested fences.
    pub budget: Budget,
    /// Request a fence when the kubelet is dead.
    pub on_dead_kubelet: bool,
    /// Request a fence when the container runtime is dead.
    pub on_dead_runtime: bool,
    /// A node that is fenced this many times in a row stays tainted. Zero is no limit.
    pub repeat_limit: u32,
}
