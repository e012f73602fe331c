//! What follows a Job's success: the failover, the after-hook, and the node's return.

use super::proof::PROVER;
use super::{Memory, Turn};
use crate::protocol::event::EventReason;
use crate::protocol::failover::{Evictor, Next};
use crate::protocol::node::Taint;
use crate::protocol::power::plan::missing;
use crate::protocol::power::status::PowerFence;
use crate::protocol::power::world::{Job, JobState, Jobs, PowerWorld};
use crate::protocol::record::State;
use crate::protocol::time::Time;
use crate::protocol::world::Api;

impl<W: PowerWorld> Turn<'_, W> {
    pub(super) async fn after_the_fence(
        &self,
        fence: &PowerFence,
        latest: Option<&Job>,
        jobs: &Jobs,
        memory: &mut Memory,
    ) -> Api<Next> {
        let ended = memory.ended_at(fence, self.now);
        let proven = self.member.lease.as_ref().zip(self.member.record());
        let proven = proven.filter(|(_, record)| record.state == State::Fenced && record.boot == fence.boot);
        let mut pace = Next::Done;
        // The node's guardians may be lost with it.
        if let Some((lease, record)) = proven.filter(|(_, record)| record.needs_guardians()) {
            let evictor = Evictor { world: self.world, name: &PROVER.into() };
            match evictor.fail_over(lease, record, &mut memory.failover, async {}).await? {
                // Pods that remain hold up neither the hook nor the end of the hold.
                Next::Later if matches!(self.node.taint, Taint::Ours(_) | Taint::Foreign) => {
                    let held_up = memory.failover.as_ref().is_some_and(|it| it.held_up);
                    pace = if held_up || self.node.taint == Taint::Foreign { Next::Done } else { Next::Later }
                }
                Next::Now => return Ok(Next::Now),
                Next::Later | Next::Done => return Ok(Next::Later),
            }
        }
        match latest.filter(|job| job.is_hook).map(|hook| (hook, &hook.state)) {
            None if !fence.hooked => return self.create_hook(fence, memory).await,
            Some((hook, JobState::Suspended)) if memory.has_just_made(hook, self.now) => {
                return self.world.start_job(hook).await.map(|()| Next::Now);
            }
            Some((hook, JobState::Suspended)) => return self.world.delete_job(hook).await.map(|()| Next::Now),
            Some(_) if !fence.hooked => return self.publish(Some(PowerFence { hooked: true, ..fence.clone() })).await,
            Some((_, JobState::Running(_))) => return Ok(Next::Later),
            Some((hook, JobState::Failed(why))) => {
                self.announce(EventReason::HookFailed, fence.id.to_string(), format!("Job {} {why}", hook.name))
            }
            _ => {}
        }
        // Rule 22.
        let job = fence.job.clone().filter(|_| !jobs.have_ended());
        let is_over = job.is_none() && self.is_back(ended);
        match self.publish((!is_over).then(|| PowerFence { job, ..fence.clone() })).await? {
            Next::Now => Ok(Next::Now),
            _ => Ok(pace),
        }
    }

    /// A hook may power the machine on or off too, so it is started like the fence's own Job, and under the same hold.
    async fn create_hook(&self, fence: &PowerFence, memory: &mut Memory) -> Api<Next> {
        if let Some(Ok(plan)) = &self.plan
            && let Some(name) = &plan.after_hook
        {
            let created = match self.world.template(name) {
                _ if self.has_rebooted(fence) => Err("it was not run, because the node has booted again".into()),
                _ if !self.controller.liveness.borrow().knows(self.member, self.now) => return Ok(Next::Later),
                Some(hook) => self.create_job(fence, plan, Some(&hook), memory).await?,
                None => Err(missing(name).message),
            };
            match created {
                Ok(hook) => return self.publish(Some(PowerFence { job: Some(hook), ..fence.clone() })).await,
                Err(why) => self.announce(EventReason::HookFailed, fence.id.to_string(), why),
            }
        }
        self.publish(Some(PowerFence { hooked: true, ..fence.clone() })).await
    }

    /// Whether the node is in service again, after Jobs that had ended by `ended`. A new boot does not show that, since a
    /// Job may have ended that one too.
    pub(super) fn is_back(&self, ended: Time) -> bool {
        self.controller.liveness.borrow().kubelet_has_outlived(self.member, ended)
            && !matches!(self.node.taint, Taint::Ours(_))
    }
}
