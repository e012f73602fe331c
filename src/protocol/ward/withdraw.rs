//! Leaving the protocol without a write to the Lease, when the agent has lost its credentials or its Lease (rule 3i).
//!
//! An uninstall can take the agent's credentials away while the node is armed, and no admission policy can guard itself
//! against that. The kubelet's credentials remain. They cannot write the Lease, but they can bar the taint.

use crate::protocol::agent::Agent;
use crate::protocol::ids::NodeUid;
use crate::protocol::node::{Edit, Node, Taint};
use crate::protocol::world::{Api, Base, OwnNodeApi};

impl<W: Base + OwnNodeApi> Agent<W> {
    /// True once no failover of this boot has begun and none can. `uid` is the Node for which the keeper armed.
    pub(super) async fn withdraw(&self, uid: &NodeUid) -> Api<bool> {
        let untouched = |node: &Node| node.taint == Taint::Absent && node.no_schedule.is_none() && !node.says_fenced;
        // Whoever has cleaned up Belay's annotations may have removed the traces of a failover with them.
        let ids = [self.me.boot.clone(), self.me.boot.withdrawn()];
        let shows_this_boot = |node: &Node| node.agent_boot.as_ref().is_some_and(|id| ids.contains(id));
        let node = self.world.own_node_as_kubelet().await?;
        let Some(node) = node.filter(|node| node.uid == *uid && shows_this_boot(node) && untouched(node)) else {
            return Ok(false);
        };
        self.world.edit_own_node_as_kubelet(&node, Edit::Withdraw(self.me.boot.clone())).await?;
        self.world.warn(
            "the node cannot disarm through its Lease, so it has barred its own taint with the kubelet's credentials",
        );
        Ok(true)
    }
}
