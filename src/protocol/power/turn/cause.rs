//! Whether there is cause to switch a node off, and opening a fence if there is (rules 18 and 24).

use std::time::Duration;

use super::Turn;
use crate::protocol::event::EventReason;
use crate::protocol::eviction::Pod;
use crate::protocol::failover::Next;
use crate::protocol::node::{Mode, Taint};
use crate::protocol::power::liveness::Verdict;
use crate::protocol::power::status::{Phase, PowerFence};
use crate::protocol::power::world::PowerWorld;
use crate::protocol::record::{Record, State};
use crate::protocol::time::Time;
use crate::protocol::world::Api;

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
    /// The record of the boot that may be switched off, or why none may.
    pub(super) fn target(&self) -> Result<&Record, &'static str> {
        let paused = self.node.disarmed_until.is_some_and(|until| until > self.world.wall_clock());
        match self.member.record().filter(|record| record.mode_setting.is_some()) {
            _ if self.plan.is_none() => Err("power fencing is no longer enabled for it"),
            _ if paused => Err("`belay disarm` is in force"),
            None => Err("its agent has no Lease that allows that"),
            // Rule 8b would bar the taint.
            Some(record) if !self.node.is_still(record) => Err("it has booted again"),
            Some(record) if record.state == State::Fenced => Err("its guardians have proven it down"),
            Some(_) if matches!(self.node.taint, Taint::Ours(_) | Taint::Foreign) => Err("it is out of service"),
            Some(record) => Ok(record),
        }
    }

    pub(super) fn is_requested(&self) -> bool {
        let request = self.node.power.marks.request.as_ref().zip(self.member.record());
        // The node's own clock, as its Lease last gave it, tells the request's age.
        request.is_some_and(|(it, record)| it.stands(&record.boot, Time(0) + Duration::from_secs(record.uptime)))
    }

    pub(super) fn cause(&self, fence: &PowerFence) -> Cause {
        match (self.target(), self.verdict) {
            (Err(why), _) => Cause::Gone(why),
            (Ok(record), _) if record.boot != fence.boot => Cause::Gone("it has booted again"),
            (Ok(record), _) if record.mode_setting == Some(Mode::Observe) => Cause::Gone("it is in observe mode"),
            _ if self.is_requested() => Cause::Requested,
            (_, Verdict::Lost) => Cause::Lost,
            (_, Verdict::Alive) => Cause::Gone("it is up, and no operator asks for a fence"),
            (_, Verdict::Doubtful | Verdict::Waiting) => Cause::Unsure,
        }
    }

    /// Whether anything would be gained. A drained node may be in the middle of a firmware update.
    pub(super) async fn has_pods_to_fail_over(&self) -> Api<bool> {
        let bound_to_node =
            |pod: &Pod| pod.controller.as_ref().is_some_and(|(_, it)| it == "DaemonSet" || it == "Node");
        let pods = self.world.pods(&self.node.name).await?;
        Ok(pods.iter().any(|pod| pod.must_go() && !pod.finished && !bound_to_node(pod)))
    }

    pub(super) async fn open(&self) -> Api<Next> {
        let (Ok(record), Some(plan), true) = (self.target(), &self.plan, self.has_work()) else {
            return self.publish(None).await;
        };
        if !self.is_requested() && !self.has_pods_to_fail_over().await? {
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
        let fence = PowerFence {
            // A revision of the Node takes one write at most.
            id: self.node.version.revision.clone(),
            boot: record.boot.clone(),
            phase: Phase::Pending,
            message: "the node is to be switched off".into(),
            attempts: 0,
            job: None,
            requested: false,
            fails_over: false,
            hooked: false,
        };
        match plan.as_ref().ok().filter(|_| self.cause(&fence) == Cause::Unsure) {
            Some(plan) => {
                let message = format!("the node is lost, and has {:?} to come back (fencing/timeout)", plan.timeout);
                self.enter(fence, Phase::Pending, EventReason::PowerPending, message).await
            }
            None => self.publish(Some(fence)).await,
        }
    }
}
