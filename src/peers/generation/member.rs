//! What one rank does next. Pure, and linear in the group.

use std::sync::Arc;
use std::time::SystemTime;

use super::leader::Lead;
use super::loss::{Change, Loss, Roster};
use super::record::{CauseKind, VERSION};
use super::{Cause, GroupRecord, MemberRecord, MemberState, Order, Phase, Program, Report};
use crate::peers::barrier::{Barrier, BarrierMode, BarrierState, Quorum};
use crate::peers::member::GroupMember;
use crate::peers::spec::Ranking;
use crate::peers::state::{GroupState, RankState};
use crate::peers::{CallError, explain};
use crate::workloads::RankSet;

/// All that a decision rests on.
#[derive(Clone)]
pub struct Situation {
    pub report: Report,
    pub max_restarts: u32,
    /// The group's record, as stored or else as the report implies it.
    pub record: GroupRecord,
    pub is_stored: bool,
    pub state: Arc<GroupState>,
    pub barrier: Barrier,
    /// The members of the report's table, unless the agent has restarted since.
    pub roster: Option<Arc<Roster>>,
    /// Whether a member that is out of sight has just been found to be well.
    pub trusts_unseen: bool,
    /// Whether the kubelet starts the container again, however it exits.
    pub restarts_always: bool,
    pub now: SystemTime,
}

#[derive(Debug)]
pub enum Step {
    /// Nothing, for this reason.
    Wait(String),
    /// The barrier is closed for this reason. The pod's NICs and its record must be in place.
    Gather(String),
    /// Probe these peers, and hand their table to `belay run`.
    Prepare(Quorum),
    /// Probe these peers. If they answer, replace the group's record with this one, or else just wait.
    Probe(Quorum, Option<GroupRecord>),
    /// Write the report to the pod's PeerGroupMember, and wait for this reason.
    Announce(String),
    /// Answer the call.
    Order(Order),
    /// Replace the group's record.
    Write(GroupRecord),
    /// The same, for a change that every rank sees, so one write will do for all.
    Notice(GroupRecord),
    /// Find out why this member has gone, and pass that to [`Situation::after_loss`].
    Inquire(Loss),
    /// Keep this roster.
    Remember(Roster),
}

impl Situation {
    /// The next step. `members` are the group's PeerGroupMembers, which only the lowest rank needs.
    pub fn decide(&self, members: &[Arc<MemberRecord>]) -> Result<Step, CallError> {
        let step = self.step()?;
        if !matches!(step, Step::Wait(_) | Step::Announce(_)) || !self.is_leader() {
            return Ok(step);
        }
        Ok(match (self.lead(members), step) {
            (Lead::Write(record), _) => Step::Write(record),
            (Lead::Wait(reason), Step::Announce(_)) => Step::Announce(reason),
            (_, step) => step,
        })
    }

    /// What [`Step::Announce`] writes.
    pub fn announcement(&self) -> MemberRecord {
        let Report { generation, digest, program } = self.report.clone();
        // A rank that has finished keeps its container, so that it can start again if another fails. But where a job
        // ends with only some of its ranks, such as a launcher, that would keep it from ever ending.
        let state = match program {
            Program::Finished if self.restarts_always || self.state.layout.needs_every_rank => MemberState::Finished,
            Program::Finished => MemberState::Exiting,
            _ => MemberState::Prepared,
        };
        MemberRecord { version: VERSION, uid: self.barrier.uid.clone(), generation, digest, state }
    }

    fn step(&self) -> Result<Step, CallError> {
        let (report, record) = (&self.report, &self.record);
        let Some((me, placement)) = self.state.find(&self.barrier.uid).filter(|(me, _)| !me.terminating) else {
            // The kubelet stops the program of a terminating pod, and gives it the pod's own grace period.
            return match self.barrier.evaluate(&self.state)? {
                BarrierState::Wait(reason) => Ok(Step::Wait(reason)),
                BarrierState::Open(_) => unreachable!("no barrier opens for a pod that is absent or terminating"),
            };
        };
        let (rank, started) = (placement.rank(), report.program.has_started());
        if report.program == Program::Finished && rank.is_none_or(|rank| record.exited.contains(rank)) {
            return Ok(Step::Order(Order::Exit { code: 0, cause: "the program has finished".into() }));
        }
        let replaced = || {
            let cause = Cause::new(CauseKind::Pod, "a member has started in a new container".into(), self.now);
            Step::Write(GroupRecord { generation: report.generation, ..record.clone() }.ended_by(cause))
        };
        if report.generation > record.generation {
            return Ok(replaced());
        }
        if started && report.generation < record.generation {
            let cause = record.cause_message().unwrap_or_else(|| "the group has moved on".into());
            let node_lost = record.cause.as_ref().is_some_and(|cause| cause.kind == CauseKind::Node);
            return Ok(Step::Order(Order::Stop { cause, node_lost }));
        }
        match record.phase {
            Phase::Finished | Phase::Failed => Ok(self.after_the_end(me, rank)),
            Phase::Running if started => Ok(self.while_started(me, rank)),
            // Another member has found no record, and could not know that this generation has started.
            Phase::Gathering if started => Ok(replaced()),
            _ if !self.is_stored => Ok(Step::Write(record.clone())),
            _ => self.before_a_start(me, rank),
        }
    }

    /// The record that accounts for a lost member.
    pub fn after_loss(&self, cause: Cause) -> GroupRecord {
        if self.report.program.has_started() { self.record.ended_by(cause) } else { self.record.blaming(cause) }
    }

    fn while_started(&self, me: &GroupMember, rank: Option<u32>) -> Step {
        let Some(roster) = &self.roster else {
            if let Some(roster) = Roster::recall(&self.state, &self.barrier, &self.record, &self.report) {
                return Step::Remember(roster);
            }
            let present = explain::progress(&self.state, &self.barrier, &self.barrier.present(&self.state, false));
            let message = format!("the group's pods changed while the agent on node {} was away: {present}", me.node);
            return Step::Notice(self.record.ended_by(Cause::new(CauseKind::Pod, message, self.now)));
        };
        match (self.report.program, self.change(roster)) {
            (Program::Failed(code), None) => {
                let cause = Cause::of_pod(CauseKind::Program, rank, me, &format!("exited with code {code}"), self.now);
                Step::Write(self.record.ended_by(Cause { code: Some(code), ..cause }))
            }
            (_, Some(change)) => change,
            (Program::Finished, None) => Step::Announce("the program has finished, and other ranks have not".into()),
            (_, None) => Step::Wait("the program runs".into()),
        }
    }

    fn before_a_start(&self, me: &GroupMember, rank: Option<u32>) -> Result<Step, CallError> {
        let (report, record) = (&self.report, &self.record);
        let is_prepared_for = |digest: &str| {
            report.program == Program::Prepared && report.generation == record.generation && report.digest == digest
        };
        let running = record.phase == Phase::Running;
        if running && is_prepared_for(&record.digest) {
            let needed = rank.is_some() && !self.restarts_always;
            return Ok(Step::Order(Order::Start { cause: record.cause_message(), needed }));
        }
        // A pod that was left out cannot know why a generation ended.
        let may_blame = record.blames_a_program() && !me.is_cut_off();
        if let Some(change) = self.roster.as_ref().filter(|_| may_blame).and_then(|it| self.change(it)) {
            return Ok(change);
        }
        let arrived = || Cause::of_pod(CauseKind::Pod, rank, me, "has started in a new container", self.now);
        if let Some(rank) = rank.filter(|rank| record.exited.contains(*rank)) {
            let back = GroupRecord { exited: record.exited.without(rank).union(&self.shifted()), ..record.clone() };
            return Ok(Step::Write(if running { back.ended_by(arrived()) } else { back }));
        }
        let quorum = match self.barrier.evaluate(&self.state)? {
            BarrierState::Wait(reason) => return Ok(Step::Gather(reason)),
            BarrierState::Open(quorum) => quorum,
        };
        let present = format!("{} of {}", quorum.members.len(), self.state.ranks.len());
        Ok(match rank {
            // A newcomer stops the others only if it can reach them.
            Some(_) if running && self.barrier.mode != BarrierMode::All && quorum.digest != record.digest => {
                Step::Probe(quorum, Some(record.ended_by(arrived())))
            }
            Some(_) if running => Step::Write(record.ended_by(arrived())),
            Some(_) if report.generation == 0 && may_blame => Step::Write(record.blaming(arrived())),
            // Whoever is cut off may be so only from this pod, or may be this pod, whose last probe is old.
            Some(_) if is_prepared_for(&quorum.digest) && quorum.members.iter().any(|(_, pod)| pod.is_cut_off()) => {
                Step::Probe(quorum, None)
            }
            Some(_) if is_prepared_for(&quorum.digest) => {
                Step::Announce(format!("{present}; not all are ready to start"))
            }
            Some(_) => Step::Prepare(quorum),
            // A pod without a rank follows the generations of the others, and none of them waits for it.
            None if running && quorum.digest == record.digest => Step::Prepare(quorum),
            None => Step::Gather(format!("{present}; their programs have not started yet")),
        })
    }

    /// The ranks that the pods which have exited hold now, where a replacement's name may have moved them.
    fn shifted(&self) -> RankSet {
        let by_name = self.state.spec.ranking == Ranking::Name;
        let ranks = (0..).zip(&self.state.ranks);
        ranks.filter(|(_, held)| by_name && matches!(held, RankState::Finished(_))).map(|(rank, _)| rank).collect()
    }

    fn after_the_end(&self, me: &GroupMember, rank: Option<u32>) -> Step {
        let (report, record) = (&self.report, &self.record);
        let took_part = report.generation == record.generation && report.program != Program::Stopped;
        // A job that has ended stays ended, or its controller's new pods would fail as often again.
        let is_final = !self.restarts_always && self.state.spec.job().is_some();
        let exit = |code, cause| Step::Order(Order::Exit { code, cause });
        match (report.program, &record.cause) {
            // Only a pod without a rank can outlast the ranks.
            (Program::Running, _) => Step::Wait("the program runs".into()),
            (Program::Failed(code), _) => exit(code, "the program has failed, and the ranks have finished".into()),
            _ if !took_part && !is_final => {
                let cause = Cause::of_pod(CauseKind::Pod, rank, me, "has started after the group had ended", self.now);
                Step::Write(GroupRecord { failures: 0, exited: RankSet::default(), ..record.clone() }.ended_by(cause))
            }
            (_, Some(Cause { code: Some(code), message, .. })) if record.phase == Phase::Failed => exit(
                *code,
                format!(
                    "{message}, which is failure {} with --max-restarts {}",
                    record.failures,
                    record.failures.saturating_sub(1)
                ),
            ),
            _ => exit(0, "every rank has finished".into()),
        }
    }

    fn change(&self, roster: &Roster) -> Option<Step> {
        Some(match roster.change(&self.state, &self.record.exited)? {
            Change::Loss(Loss { seen: None, .. }) if self.trusts_unseen => return None,
            Change::Loss(loss) => Step::Inquire(loss),
            Change::Size { from, to } => {
                let message = format!("the group's size changed from {from} to {to}");
                Step::Notice(self.after_loss(Cause::new(CauseKind::Size, message, self.now)))
            }
        })
    }
}
