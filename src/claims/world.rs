//! What claims need from outside. Every call ends within a deadline, and every read of one object is consistent.

#![expect(async_fn_in_trait, reason = "each caller knows its world's type, and so whether it can be sent")]

use std::net::IpAddr;
use std::time::Duration;

use super::{Claim, Holder, Member, Stored};
use crate::protocol::ids::{BootId, NodeName};
use crate::protocol::node::{Node, Taint};

/// The API server and this machine. An error is a text for the waiting pod. After one, a write may yet land.
pub trait World {
    /// Lists claims. The list may lag, so only a write shows that a claim is still as it was listed.
    async fn list(&self, scope: Scope<'_>) -> Result<Vec<Stored>, String>;
    /// Writes `claim` by compare-and-swap on `old`, or creates it. `false` means that another write came first.
    async fn write(&self, old: Option<&Stored>, claim: &Claim) -> Result<bool, String>;
    /// Deletes that version of a claim. `false` means the same.
    async fn delete(&self, old: &Stored) -> Result<bool, String>;
    /// Reads a Node, unless it has been deleted.
    async fn node(&self, name: &NodeName) -> Result<Option<NodeState>, String>;
    /// Reads the holder's pod.
    async fn pod(&self, namespace: &str, holder: &Holder) -> Result<PodState, String>;
    /// Reads the member's owner.
    async fn standing(&self, member: &Member) -> Result<Standing, String>;
    /// Removes the NICs that a sandbox of this boot has on claimed planes. After `Ok`, none is left.
    async fn remove_nics(&self, sandbox: &str) -> Result<(), String>;

    /// The addresses on `plane` whose claims name `holder`, by a watch that may lag.
    fn held_by(&self, plane: &str, holder: &Holder) -> Vec<IpAddr>;
    /// The boot that this node's Node shows, by a watch that may lag.
    fn published_boot(&self) -> Option<BootId>;
    /// Whether this node's pod with that UID has ended or been deleted. Once true, it stays true.
    fn has_ended(&self, uid: &str) -> bool;
    /// The wall clock, as the time since 1970. No rule depends on it.
    fn now(&self) -> Duration;
}

/// Which claims to list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope<'a> {
    /// Those on this plane whose members have this [`Member::bucket`].
    Bucket(&'a str, u8),
    /// Those on this plane.
    Plane(&'a str),
    /// All. A plane that has been renamed has claims under its old name.
    All,
}

/// What a Node says of its boots.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeState {
    /// The boot that its kubelet last reported.
    pub boot: Option<BootId>,
    /// The boots that Belay has marked as fenced.
    pub fenced: Vec<BootId>,
}

/// How far a holder's pod has come, by the API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodState {
    /// It goes on.
    Running,
    /// It is being deleted.
    Terminating,
    /// It has ended, or the API no longer has it. Its NIC may still be there.
    Gone,
}

/// Whether a pod will come for a member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// It has no owner any more.
    Gone,
    /// Its owner has finished, is suspended, or has been scaled down.
    Idle,
    /// A label gives its rank, so no owner can say.
    Unknown,
    /// Its job still has that rank.
    Expected,
    /// Its service still has that rank, and its peers may remember the address for good.
    Reserved,
}

impl NodeState {
    /// Whether no NIC of `boot` can be heard any more, given that the Node has shown that boot before.
    pub fn has_ended(&self, boot: &BootId) -> bool {
        self.boot.as_ref().is_some_and(|now| now != boot) || self.fenced.contains(boot)
    }
}

impl From<Node> for NodeState {
    /// Someone else's out-of-service taint does not say which boot it is about.
    fn from(node: Node) -> Self {
        let marked = match node.taint {
            Taint::Ours(boot) | Taint::Lifted(boot) => Some(boot),
            Taint::Absent | Taint::Foreign => None,
        };
        Self { boot: node.kubelet_boot, fenced: marked.into_iter().chain(node.no_schedule).collect() }
    }
}
