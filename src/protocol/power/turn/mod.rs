//! One step of one node's fence.
//!
//! ```text
//! (none) ─► Pending ─► Running ─► Off ─► (none), once the node is back
//!            ▲  ▼       ▲   ▼
//!           Refused ───►┴ Failing
//! ```
//!
//! A fence that has lost its cause is `Cancelled` from any phase before `Off`, until the node is back or lost again.

mod attempt;
mod cause;
mod proof;
mod sequel;

use std::sync::Arc;
use std::time::Duration;

use super::Controller;
use super::liveness::Verdict;
use super::plan::{self, Plan};
use super::status::{Marks, Phase, PowerFence, PowerStatus};
use super::world::{Job, JobState, Jobs, Member, PowerWorld};
use crate::protocol::VERSION;
use crate::protocol::event::{EventReason, FenceEvent};
use crate::protocol::failover::{Failover, Next};
use crate::protocol::node::{Mode, Node};
use crate::protocol::operator_request::OperatorRequest;
use crate::protocol::record::Why;
use crate::protocol::time::Time;
use crate::protocol::world::Api;

/// How soon after it was made a Job must be started.
const START_WITHIN: Duration = Duration::from_secs(10);

/// One node at one moment.
pub(super) struct Turn<'a, W> {
    controller: &'a Controller<W>,
    world: &'a W,
    member: &'a Member,
    node: &'a Node,
    /// `None` if the node has not opted in.
    plan: Option<Result<Plan, Why>>,
    pub verdict: Verdict,
    /// No later than `member` was read.
    now: Time,
}

/// What a leader remembers of one node. One that has forgotten it only waits longer.
#[derive(Default)]
pub(super) struct Memory {
    /// The attempt whose end it has seen, and when.
    ended: Option<(Attempt, Time)>,
    /// Whether the node had pods to fail over, and when they were listed.
    pods: Option<(bool, Time)>,
    /// Since when the Node has had a request. The Lease that it quotes cannot tell its age while the agent is down.
    requested: Option<Time>,
    /// The UID of the Job that it made last, and when it chose the nodes for that.
    made: Option<(Arc<str>, Time)>,
    failover: Option<Failover>,
}

/// A fence's ID, its number of Jobs, and whether any may still run.
type Attempt = (Arc<str>, u32, bool);

impl Memory {
    /// Whether the Job is this leader's, and new. The nodes that an older one may run on need no longer be up.
    fn has_just_made(&self, job: &Job, now: Time) -> bool {
        self.made.as_ref().is_some_and(|(uid, at)| *uid == job.version.uid && now < *at + START_WITHIN)
    }

    /// Notes the Node's request. A second one for a dead node reads like the first, so its absence must be noted too.
    pub fn note_request(&mut self, node: &Node, now: Time) {
        self.requested = node.power.marks.request.as_ref().map(|_| self.requested.unwrap_or(now));
    }

    /// When the fence's latest attempt was first seen to have ended.
    fn ended_at(&mut self, fence: &PowerFence, now: Time) -> Time {
        let attempt = (fence.id.clone(), fence.attempts, fence.job.is_some());
        self.ended.take_if(|(known, _)| *known != attempt);
        self.ended.get_or_insert((attempt, now)).1
    }
}

impl<'a, W: PowerWorld> Turn<'a, W> {
    pub fn new(controller: &'a Controller<W>, member: &'a Member, now: Time) -> Self {
        let (world, node) = (&controller.world, &*member.node);
        let plan = Plan::of(node, world.template(plan::template_name(node)));
        let timeout = plan.iter().flatten().next().map_or(Duration::ZERO, |plan| plan.timeout);
        let verdict = controller.liveness.borrow().verdict(member, timeout, now);
        Self { controller, world, member, node, plan, verdict, now }
    }

    /// Whether it matters what the node's guardians hear.
    pub fn is_suspect(&self) -> bool {
        self.verdict != Verdict::Alive && self.target().is_ok()
    }

    /// Whether there is more to do than to keep the node's status true.
    pub fn has_work(&self) -> bool {
        let power = &self.node.power;
        let wanted = self.target().is_ok() && (self.verdict >= Verdict::Waiting || self.is_requested());
        wanted || power.fence().is_some() || power.marks.held
    }

    /// Makes one change, if one is due. [`Next::Done`] says that none will be for a while.
    pub async fn step(&self, jobs: &Jobs, memory: &mut Memory) -> Api<Next> {
        let fence = self.node.power.fence();
        let latest = fence.and_then(|fence| jobs.find(fence.job.as_ref()?));
        // Rule 21: a leader made it, and did not get it onto the Node.
        let is_stray =
            |job: &&Job| job.state == JobState::Suspended && latest.is_none_or(|it| it.version != job.version);
        if let Some(stray) = jobs.jobs.iter().find(is_stray) {
            return self.world.delete_job(stray).await.map(|()| Next::Now);
        }
        let marks = &self.node.power.marks;
        memory.note_request(self.node, self.now);
        if memory.requested.is_some_and(|since| self.now.since(since) > OperatorRequest::LAPSE)
            && !self.serves_request()
        {
            return self
                .world
                .mark_node(self.node, &Marks { request: None, ..marks.clone() })
                .await
                .map(|()| Next::Now);
        }
        match fence {
            // A later boot is lost before it was seen to run on. The machine keeps the slot that it has.
            Some(fence)
                if fence.job.is_none()
                    && self.has_rebooted(fence)
                    && self.verdict == Verdict::Lost
                    && self.target().is_ok() =>
            {
                let message = "the node has booted again, and is lost again".into();
                let (id, attempts) = (fence.id.clone(), fence.attempts);
                self.publish(self.new_fence().map(|new| PowerFence { id, attempts, message, ..new })).await
            }
            Some(fence) if fence.phase == Phase::Off => self.after_the_fence(fence, latest, jobs, memory).await,
            Some(fence) => self.towards_the_fence(fence, latest, jobs, memory).await,
            // Someone has removed the status.
            None if !jobs.have_ended() => Ok(Next::Later),
            None if self.node.power.marks.held => self.publish(None).await,
            None => self.open(memory).await,
        }
    }

    /// The marks of the Node, if it had this fence.
    pub fn marks(&self, fence: Option<PowerFence>) -> Marks {
        let (old, phase) = (&self.node.power.marks, fence.as_ref().map(|fence| fence.phase));
        // Beside observe mode, kube-fencing may still be at work. Otherwise it left that state, and will not remove it.
        let acts = self.target().is_ok_and(|record| record.mode_setting != Some(Mode::Observe));
        let is_spent = self.node.power.fence().is_some() || (acts && self.verdict == Verdict::Alive);
        let state = phase.and_then(Phase::state).map(Into::into).or_else(|| old.state.clone().filter(|_| !is_spent));
        // A request is good for one attempt.
        let was = self.node.power.fence().map(|fence| fence.phase);
        let served = phase > Some(Phase::Running) && was != phase;
        let request = old.request.clone().filter(|_| acts && self.is_requested() && !served);
        let held = fence.as_ref().is_some_and(|fence| fence.job.is_some());
        let plan = self.plan.as_ref().and_then(|plan| plan.as_ref().ok());
        let hook = plan.and_then(|plan| plan.after_hook.as_deref());
        let status = (self.plan.is_some() || fence.is_some()).then(|| PowerStatus {
            version: VERSION,
            template: plan::template_name(self.node).into(),
            problem: self.plan.clone().and_then(Result::err),
            warning: hook.filter(|name| self.world.template(name).is_none()).map(plan::missing),
            fails_over: plan.is_some_and(Plan::fails_over),
            fence,
        });
        Marks { status: status.map(Arc::new), state, request, held }
    }

    /// Gives the Node this fence, unless it has it.
    pub async fn publish(&self, fence: Option<PowerFence>) -> Api<Next> {
        let marks = self.marks(fence);
        if marks == self.node.power.marks {
            return Ok(Next::Done);
        }
        self.world.mark_node(self.node, &marks).await.map(|()| Next::Now)
    }

    /// Moves the fence to a phase, and tells operators if that is news.
    async fn enter(&self, fence: PowerFence, phase: Phase, reason: EventReason, message: String) -> Api<Next> {
        let occasion = format!("{}/{}", fence.id, fence.attempts);
        let next = self.publish(Some(PowerFence { phase, message: message.clone(), ..fence })).await?;
        if matches!(next, Next::Now) {
            self.announce(reason, occasion, message);
        }
        Ok(next)
    }

    fn announce(&self, reason: EventReason, occasion: String, message: String) {
        let (node, uid) = (self.node.name.clone(), self.node.uid.clone());
        self.world.announce(FenceEvent { node, uid, reason, occasion, message });
    }
}
