//! Whether there is cause to switch a node off, and opening a fence if there is (rules 18 and 24).

use std::time::Duration;

use super::{Memory, Turn};
use crate::protocol::event::EventReason;
use crate::protocol::eviction::Pod;
use crate::protocol::failover::Next;
use crate::protocol::node::{Mode, Taint};
use crate::protocol::power::liveness::Verdict;
use crate::protocol::power::status::{Phase, PowerFence};
use crate::protocol::power::world::PowerWorld;
use crate::protocol::record::Record;
use crate::protocol::time::Time;
use crate::protocol::world::Api;

/// A node can be lost for months, and no new pod starts there.
const LIST_PODS_EVERY: Duration = Duration::from_secs(60);

/// Whether a fence is to go on.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cause {
    /// An operator has asked for it.
    Requested,
    Lost,
    /// The node is neither lost nor back, so nothing is started and nothing is stopped.
    Unsure,
    /// It is not, for this reason.
    Gone(&'static str),
}

impl<W: PowerWorld> Turn<'_, W> {
    /// The record of a node that may be switched off, or why it may not. The record can be of an earlier boot.
    pub(super) fn target(&self) -> Result<&Record, &'static str> {
        let paused = self.node.disarmed_until.is_some_and(|until| until > self.world.wall_clock());
        match self.member.record().filter(|record| record.mode_setting.is_some()) {
            _ if self.plan.is_none() => Err("power fencing is no longer enabled for it"),
            _ if paused => Err("`belay disarm` is in force"),
            None => Err("its agent has no Lease that allows that"),
            Some(record) if self.node.shows_withdrawn(&record.boot) => Err("it has withdrawn"),
            Some(_) if matches!(self.node.taint, Taint::Ours(_) | Taint::Foreign) => Err("it is out of service"),
            Some(record) => Ok(record),
        }
    }

    pub(super) fn is_requested(&self) -> bool {
        let record = self.member.record().filter(|record| self.node.is_still(record));
        // The node's own clock, as its Lease last gave it, tells the request's age.
        self.node.power.marks.request.as_ref().zip(record).is_some_and(|(request, record)| {
            self.serves_request() || request.stands(&record.boot, Time(0) + Duration::from_secs(record.uptime))
        })
    }

    /// Whether a Job is at work for a request, which then lasts for as long as that Job.
    pub(super) fn serves_request(&self) -> bool {
        self.node.power.fence().is_some_and(|fence| fence.phase == Phase::Running && fence.requested)
    }

    pub(super) fn cause(&self, fence: &PowerFence) -> Cause {
        match (self.target(), self.verdict) {
            (Err(why), _) => Cause::Gone(why),
            _ if self.has_rebooted(fence) => Cause::Gone("it has booted again"),
            (Ok(record), _) if record.mode_setting == Some(Mode::Observe) => Cause::Gone("it is in observe mode"),
            _ if self.is_requested() => Cause::Requested,
            (_, Verdict::Lost) => Cause::Lost,
            (_, Verdict::Alive) => Cause::Gone("it is up, and no operator asks for a fence"),
            (_, Verdict::Heard) => Cause::Gone("its guardians hear it"),
            (_, Verdict::Doubtful | Verdict::Waiting) => Cause::Unsure,
        }
    }

    pub(super) fn has_rebooted(&self, fence: &PowerFence) -> bool {
        let (boot, agent_boot) = (Some(&fence.boot), self.node.agent_boot.as_ref());
        self.node.kubelet_boot.as_ref() != boot || ![boot, fence.agent_boot.as_ref()].contains(&agent_boot)
    }

    /// Whether anything would be gained. A drained node may be in the middle of a firmware update.
    pub(super) async fn has_pods_to_fail_over(&self, memory: &mut Memory) -> Api<bool> {
        if let Some((has_pods, _)) = memory.pods.filter(|(_, listed)| self.now < *listed + LIST_PODS_EVERY) {
            return Ok(has_pods);
        }
        let bound_to_node =
            |pod: &Pod| pod.controller.as_ref().is_some_and(|(_, it)| it == "DaemonSet" || it == "Node");
        let pods = self.world.pods(&self.node.name).await?;
        let has_pods = pods.iter().any(|pod| pod.must_go() && !pod.finished && !bound_to_node(pod));
        memory.pods = Some((has_pods, self.now));
        Ok(has_pods)
    }

    /// A fence of the boot that the Node shows.
    pub(super) fn new_fence(&self) -> Option<PowerFence> {
        Some(PowerFence {
            // A revision of the Node takes one write at most.
            id: self.node.version.revision.clone(),
            boot: self.node.kubelet_boot.clone()?,
            agent_boot: self.node.agent_boot.clone(),
            phase: Phase::Pending,
            message: "the node is to be switched off".into(),
            attempts: 0,
            job: None,
            requested: false,
            fails_over: false,
            hooked: false,
        })
    }

    pub(super) async fn open(&self, memory: &mut Memory) -> Api<Next> {
        let (Ok(record), Some(plan), Some(fence), true) =
            (self.target(), &self.plan, self.new_fence(), self.has_work())
        else {
            return self.publish(None).await;
        };
        if !self.is_requested() && !self.has_pods_to_fail_over(memory).await? {
            return self.publish(None).await;
        }
        let silence = format!("{}/{}", record.boot, record.counter);
        if record.mode_setting == Some(Mode::Observe) {
            let message = match plan {
                Ok(plan) => format!(
                    "outside observe mode, and within the budget, PodTemplate {} would have switched off {}",
                    plan.template.name, plan.id
                ),
                Err(why) => {
                    format!("outside observe mode, this node would have had to be switched off, but {}", why.message)
                }
            };
            if self.verdict != Verdict::Waiting {
                self.announce(EventReason::WouldSwitchOff, silence, message);
            }
            return self.publish(None).await;
        }
        if let Some(state @ ("started" | "fenced")) = self.node.power.marks.state.as_deref() {
            let message =
                format!("another controller has set fencing/state={state}; if none is at work, remove that annotation");
            self.announce(EventReason::PowerRefused, silence, message);
            return self.publish(None).await;
        }
        match plan.as_ref().ok().filter(|_| self.cause(&fence) == Cause::Unsure) {
            Some(plan) => {
                let message = format!("the node is lost, and has {:?} to come back (fencing/timeout)", plan.timeout);
                self.enter(fence, Phase::Pending, EventReason::PowerPending, message).await
            }
            None => self.publish(Some(fence)).await,
        }
    }
}
