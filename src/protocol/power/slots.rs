//! The budget: how many nodes may be switched off at one time (rule 20).

use super::Controller;
use super::status::PowerFence;
use super::world::{PowerSlot, PowerWorld};
use crate::protocol::node::Node;
use crate::protocol::world::Api;

impl<W: PowerWorld> Controller<W> {
    /// Takes a slot for this fence, unless it has one, or says why not.
    pub(super) async fn take_slot(&self, node: &Node, fence: &PowerFence) -> Api<Result<(), String>> {
        let _one_at_a_time = self.taking_slot.lock().await;
        let slot = PowerSlot { node: node.name.clone(), fence: fence.id.clone() };
        let (version, taken) = self.world.power_slots().await?;
        if taken.contains(&slot) {
            return Ok(Ok(()));
        }
        let limit = match self.world.power_budget().await? {
            Ok(budget) => budget.slots(self.members.borrow().len() as u32),
            Err(problem) => return Ok(Err(format!("the ConfigMap belay-power is wrong: {problem}"))),
        };
        let mut slots = Vec::new();
        for slot in taken {
            if self.is_in_use(&slot).await? {
                slots.push(slot);
            }
        }
        if slots.len() >= limit as usize {
            return Ok(Err(format!(
                "the budget of {limit} is spent until a node that was switched off is back or deleted; to let more \
                 through, raise `budget` in the ConfigMap belay-power"
            )));
        }
        slots.push(slot);
        self.world.write_power_slots(version.as_ref(), slots).await.map(Ok)
    }

    /// A fence is on its Node before it takes a slot, and its ID never returns. So a slot is free for good once a read
    /// shows the Node without it.
    async fn is_in_use(&self, slot: &PowerSlot) -> Api<bool> {
        let shows = |node: &Node| node.power.fence().is_some_and(|fence| fence.id == slot.fence);
        let watched = self.members.borrow().get(&slot.node).is_some_and(|member| shows(&member.node));
        Ok(watched || self.world.node(&slot.node).await?.as_ref().is_some_and(shows))
    }
}
