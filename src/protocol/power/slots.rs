//! The budget: how many nodes may be switched off at one time (rule 20).

use futures::lock::MutexGuard;

use super::Controller;
use super::status::PowerFence;
use super::world::{PowerSlot, PowerWorld};
use crate::protocol::ids::Version;
use crate::protocol::node::Node;
use crate::protocol::world::Api;

/// Room in the budget for one fence. Other fences of this replica wait until it is taken or dropped.
pub(super) struct Claim<'a> {
    _one_at_a_time: MutexGuard<'a, ()>,
    /// The write that takes it, unless the fence has a slot already.
    write: Option<(Option<Version>, Vec<PowerSlot>)>,
}

impl Claim<'_> {
    pub async fn take(self, world: &impl PowerWorld) -> Api<()> {
        let Some((version, slots)) = self.write else { return Ok(()) };
        world.write_power_slots(version.as_ref(), slots).await
    }
}

impl<W: PowerWorld> Controller<W> {
    /// Finds room for this fence, or says why there is none.
    pub(super) async fn find_slot(&self, node: &Node, fence: &PowerFence) -> Api<Result<Claim<'_>, String>> {
        let _one_at_a_time = self.taking_slot.lock().await;
        let slot = PowerSlot { node: node.name.clone(), fence: fence.id.clone() };
        let (version, taken) = self.world.power_slots().await?;
        if taken.contains(&slot) {
            return Ok(Ok(Claim { _one_at_a_time, write: None }));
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
                "the budget of {limit} is spent until a node that has had a Job is back or deleted; to let more \
                 through, raise `budget` in the ConfigMap belay-power"
            )));
        }
        slots.push(slot);
        Ok(Ok(Claim { _one_at_a_time, write: Some((version, slots)) }))
    }

    /// A fence is on its Node before it takes a slot, and its ID never returns. So a slot is free for good once a read
    /// shows the Node without it.
    async fn is_in_use(&self, slot: &PowerSlot) -> Api<bool> {
        let shows = |node: &Node| node.power.fence().is_some_and(|fence| fence.id == slot.fence);
        let watched = self.members.borrow().get(&slot.node).is_some_and(|member| shows(&member.node));
        Ok(watched || self.world.node(&slot.node).await?.as_ref().is_some_and(shows))
    }
}
