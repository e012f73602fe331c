//! The state machine that writes the node's own Lease, in step with the keeper (rules 1, 3 and 4).
//!
//! A write that fails may still land. So the keeper takes on an obligation before the write that relies on it is sent,
//! and is released from one only by a write that succeeded: each is a compare-and-swap, and none that was sent earlier
//! can land after it.
//!
//! A tick starts a round, which ends in `Idle`. Each other state waits for the result of one action.
//!
//! ```text
//! Idle ─► Reading ─► Releasing ─► ReadingResetReason ─► Writing ─► Committing     make the Lease this boot's
//!  │         │                                                         │
//!  └─────────┴─► (review) ◄────────────────────────────────────────────┘
//!                   ├─► StartingWatchdog ─► Proposing ─► Writing ─► Committing    arm, renew or disarm
//!                   └─► Halting                                                   the Lease says `Fenced`
//! ```
//!
//! A round skips the states that it has no need of. A conflict starts it again at `Reading`, once. A refusal of the
//! agent's credentials may lead through `Withdrawing` to `Committing` (rule 3i).

mod renewal;
mod takeover;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::next_record::NextRecord;
use super::rest::Rest;
use crate::protocol::agent::{RENEWAL, RENEWAL_AT_REST, View};
use crate::protocol::budget::Writes;
use crate::protocol::command::{ArmParams, Command, LeaseStep, Report, WatchdogFaultKind, WatchdogState};
use crate::protocol::event::FenceEvent;
use crate::protocol::ids::{BootId, NodeUid, Ward};
use crate::protocol::node::Node;
use crate::protocol::patience::USUAL_DEADLINE;
use crate::protocol::quorum::Guardians;
use crate::protocol::record::{self, Lease, NodeMode, Record};
use crate::protocol::time::{Backoff, Time};
use crate::protocol::world::{Api, ApiFailure, KubeletLease, Machine, Settings, Watched};

/// The longest pause between two tries of a sealed node, whose pods wait for the write.
const RETRY_WHILE_SEALED: Duration = Duration::from_millis(500);

/// The writer of one run of one agent.
pub struct LeaseWriter {
    me: Ward,
    state: State,
    knowledge: Knowledge,
    /// An `Armed` Lease about this boot exists or can still appear, for all that is known.
    may_be_armed: bool,
    /// The UID of the Lease, while it is known to be the one on which the keeper armed. A proof would show in that one.
    armed_on: Option<Arc<str>>,
    /// How many writes in a row have succeeded too late to lift the seal.
    late_writes: u32,
    /// The node has withdrawn since the last successful write.
    withdrawn: bool,
    status: LeaseStatus,
    events: Vec<FenceEvent>,
    round: Round,
    pause: Pause,
    rest: Rest,
    /// The last arming that the device refused, and when to try it again.
    refused: Option<(ArmParams, Time)>,
    started: Time,
    /// When the guardians were last known to answer, or the agent started.
    guarded: Time,
    /// The serial of the last command.
    serial: Time,
}

/// What the writer knows of the Lease, for the rest of the agent.
#[derive(Clone, Default)]
pub struct LeaseStatus {
    /// What it said about this boot when it was last read or written.
    pub record: Option<Arc<Record>>,
    /// The last write succeeded and did not say `Armed`, and none that does has been sent since.
    pub surely_unarmed: bool,
    /// How writes to it have fared.
    pub writes: Writes,
    /// Why the last one failed.
    pub api_error: Option<Arc<str>>,
}

/// The writer's surroundings at the moment of an input.
pub struct Facts<'a> {
    pub now: Time,
    pub wall_clock: SystemTime,
    pub view: &'a View,
    pub settings: Settings,
    /// The machine's addresses in `fencing.networks`, once they are known.
    pub extra_addresses: Option<Vec<IpAddr>>,
    pub machine: Machine,
    /// The watch shows no Node of this name.
    pub node_is_gone: bool,
    pub kubelet: Watched<KubeletLease>,
}

/// A tick, or the result of the last [`Action`].
pub enum Input {
    Tick,
    LeaseRead(Api<Option<Lease>>),
    ResetReasonRead(Option<String>),
    LeaseWritten(Api<Lease>),
    KeeperReplied(Option<Arc<Report>>),
    Withdrawn(Api<bool>),
}

/// What the writer wants done. Its result is the next input.
pub enum Action {
    ReadLease,
    ReadResetReason(BootId),
    WriteLease { old: Option<Lease>, record: Box<Record>, deadline: Option<Duration> },
    CommandKeeper(Command),
    Withdraw(NodeUid),
}

enum State {
    /// Waits for a tick.
    Idle,
    /// Reads the Lease.
    Reading,
    /// Tells the keeper that the Lease that was found, if any, is not about this boot.
    Releasing { found: Option<Lease> },
    /// Finds out why the last boot ended, for this boot's first record.
    ReadingResetReason(Takeover),
    /// Has the keeper start the watchdog.
    StartingWatchdog { own: OwnLease, params: ArmParams, sent: Time },
    /// Has the keeper bind its permit to the guardians that the next write names.
    Proposing { own: OwnLease, next: NextRecord },
    /// Writes the Lease. This boot's first write has no `next`.
    Writing { record: Arc<Record>, sent: Time, next: Option<NextRecord>, event: Option<FenceEvent> },
    /// Tells the keeper that the write succeeded.
    Committing { first_write: bool },
    /// Tells the keeper that this very boot is fenced.
    Halting,
    /// Bars the taint with the kubelet's credentials. `found` is what was read just before, if that is the cause.
    Withdrawing { found: Option<Option<Lease>> },
}

/// What is known of the Lease in the cluster.
enum Knowledge {
    /// It must be read.
    Nothing,
    /// This version was read or written. A write that was sent since, or by an earlier agent, may still land.
    Unconfirmed(OwnLease),
    /// The last write made this version, from this content, so no write is in flight.
    Confirmed(OwnLease, Option<NextRecord>),
}

/// A version of the Lease that is about this boot.
#[derive(Clone)]
struct OwnLease {
    lease: Lease,
    record: Arc<Record>,
    /// `None` if it is `Fenced`.
    mode: Option<NodeMode>,
}

/// What this boot's first write replaces, and the Node that it is for.
struct Takeover {
    found: Option<Lease>,
    uid: NodeUid,
    node: Option<Arc<Node>>,
}

/// The current or last round.
#[derive(Default)]
struct Round {
    /// It began after the agent was told to end.
    stopping: bool,
    /// It has met a conflict.
    retried: bool,
}

/// The pause before the next round.
#[derive(Default)]
struct Pause {
    since: Time,
    length: Duration,
    backoff: Backoff,
}

impl LeaseWriter {
    pub fn new(me: Ward, now: Time) -> Self {
        Self {
            me,
            state: State::Idle,
            knowledge: Knowledge::Nothing,
            may_be_armed: true,
            armed_on: None,
            withdrawn: false,
            late_writes: 0,
            status: LeaseStatus::default(),
            events: Vec::new(),
            round: Round::default(),
            pause: Pause::default(),
            rest: Rest::default(),
            refused: None,
            started: now,
            guarded: now,
            serial: Time(0),
        }
    }

    /// Takes an input. With no action, the round is over and the next input is a tick.
    pub fn handle(&mut self, facts: &Facts, input: Input) -> Option<Action> {
        self.rest.observe(facts);
        let (state, action) = match (std::mem::replace(&mut self.state, State::Idle), input) {
            (State::Idle, Input::Tick) => self.start_round(facts),
            (State::Reading, Input::LeaseRead(Ok(found))) => {
                match self.is_sealed_without_lease(facts, found.as_ref()) {
                    Some(uid) => Some((State::Withdrawing { found: Some(found) }, Action::Withdraw(uid))),
                    None => self.lease_read(facts, found),
                }
            }
            (State::Releasing { found }, Input::KeeperReplied(_)) => self.take_over(facts, found),
            (State::ReadingResetReason(takeover), Input::ResetReasonRead(reason)) => {
                self.write_first(facts, takeover, reason)
            }
            (State::StartingWatchdog { own, params, sent }, Input::KeeperReplied(report)) => {
                self.refused =
                    report.and_then(|report| Some((params, sent + retry_after(report.fault.as_ref()?.kind))));
                let desired = self.desired_state(facts, &own);
                self.prepare_write(facts, own, desired)
            }
            (State::Proposing { own, next }, Input::KeeperReplied(report)) => self.proposed(facts, own, next, report),
            (State::Writing { record, sent, next, event }, Input::LeaseWritten(Ok(lease))) => {
                self.events.extend(event);
                self.commit(facts, OwnLease::new(lease, record), sent, next)
            }
            (State::Committing { first_write: true }, Input::KeeperReplied(_)) => self.review(facts),
            (State::Committing { first_write: false }, Input::KeeperReplied(_)) => None,
            (State::Halting, Input::KeeperReplied(_)) => {
                (self.knowledge, self.may_be_armed) = (Knowledge::Nothing, false);
                self.pause(facts, RENEWAL, RENEWAL)
            }
            (State::Withdrawing { .. }, Input::Withdrawn(Ok(true))) => {
                (self.knowledge, self.withdrawn) = (Knowledge::Nothing, true);
                Some((State::Committing { first_write: false }, self.release(facts, true)))
            }
            (State::Withdrawing { found: Some(found) }, Input::Withdrawn(Ok(false))) => self.lease_read(facts, found),
            (State::Withdrawing { .. }, Input::Withdrawn(_)) => self.pause(facts, RETRY_WHILE_SEALED, USUAL_DEADLINE),
            (State::Reading, Input::LeaseRead(Err(failure)))
            | (State::Writing { .. }, Input::LeaseWritten(Err(failure))) => self.failed(facts, failure),
            _ => unreachable!("each input is the result of the last action"),
        }?;
        self.state = state;
        Some(action)
    }

    /// Whether the agent has been told to end, and nothing is left for it to disarm.
    pub fn may_end(&self, view: &View, now: Time) -> bool {
        let seen_armed = self.status.record.as_ref().is_some_and(|record| record.state == record::State::Armed);
        self.round.stopping
            && match view.last_watchdog {
                // A keeper that was armed when last seen may be restarting, and must still be told.
                WatchdogState::Armed | WatchdogState::Starting | WatchdogState::Stopping => {
                    !self.may_be_armed && view.keeper_lost_for(RENEWAL, now)
                }
                WatchdogState::Halted(_) => !self.may_be_armed,
                WatchdogState::Idle | WatchdogState::Held => !(self.may_be_armed && seen_armed) || self.withdrawn,
            }
    }

    pub fn status(&self) -> &LeaseStatus {
        &self.status
    }

    /// What operators should be told.
    pub fn take_events(&mut self) -> Vec<FenceEvent> {
        std::mem::take(&mut self.events)
    }
}

/// The next state and the action whose result it waits for, or `None` for `Idle`.
type Transition = Option<(State, Action)>;

/// Starting and ending a round.
impl LeaseWriter {
    fn start_round(&mut self, facts: &Facts) -> Transition {
        // A pause that began while the guardians answered must not outlast the permit once they do not.
        let paused = facts.now < self.pause.since + self.pause.length.min(self.write_interval(facts));
        if paused && facts.view.stopping == self.round.stopping {
            return None;
        }
        self.round = Round { stopping: facts.view.stopping, retried: false };
        self.review(facts)
    }

    fn failed(&mut self, facts: &Facts, failure: ApiFailure) -> Transition {
        match failure {
            ApiFailure::Conflict => {
                self.knowledge = Knowledge::Nothing;
                if std::mem::replace(&mut self.round.retried, true) { None } else { self.review(facts) }
            }
            ApiFailure::Denied(_) | ApiFailure::Throttled(..) | ApiFailure::Unknown(_) => {
                self.status.writes.failed(facts.now);
                self.status.api_error = Some(failure.cause());
                self.pause(facts, Duration::from_millis(250), USUAL_DEADLINE);
                let has_time = |report: &Report| !(facts.view.stopping || report.terminating || report.unanswered());
                if let ApiFailure::Throttled(_, asked) = failure
                    && facts.view.report().is_some_and(has_time)
                {
                    self.pause.length = self.pause.length.max(asked);
                }
                let uid = must_withdraw(facts.view).filter(|_| matches!(failure, ApiFailure::Denied(_)))?;
                Some((State::Withdrawing { found: None }, Action::Withdraw(uid)))
            }
        }
    }

    /// Frees the keeper without a write. `unfenced` says that no failover of this boot has begun.
    fn release(&mut self, facts: &Facts, unfenced: bool) -> Action {
        let (guardians, timing) = (Guardians::default(), facts.settings.params.timing);
        self.command(
            facts,
            LeaseStep::Committed { sent: facts.now, mode: NodeMode::Unarmed, guardians, timing, unfenced },
        )
    }

    fn pause(&mut self, facts: &Facts, first: Duration, longest: Duration) -> Transition {
        (self.pause.since, self.pause.length) = (facts.now, self.pause.backoff.next(first, longest));
        None
    }

    /// How long after one write the next is due. When the permit rests on writes, several must fit in it.
    fn write_interval(&self, facts: &Facts) -> Duration {
        let keeps_permit = |report: &Report| report.watchdog == WatchdogState::Armed || report.observing;
        let for_permit = match (facts.view.report(), &self.status.record) {
            (Some(report), _) if report.is_sealed() && keeps_permit(report) => RETRY_WHILE_SEALED,
            (Some(report), _) if report.unanswered() && keeps_permit(report) => report.timing.permit() / 6,
            (None, Some(record)) if record.state == record::State::Armed => record.timing.permit() / 6,
            _ if self.status.writes.failing_since.is_some() => RENEWAL,
            // A grant waits for the first write after a minute of them (rule 9).
            (Some(report), _) if report.wards.iter().any(|heard| heard.selected && heard.request.is_some()) => {
                RENEWAL / 2
            }
            _ if self.rest.is_allowed(facts) => return RENEWAL_AT_REST,
            _ => RENEWAL,
        };
        for_permit.min(RENEWAL)
    }

    fn command(&mut self, facts: &Facts, step: LeaseStep) -> Action {
        self.serial = facts.now.max(self.serial + Duration::from_nanos(1));
        Action::CommandKeeper(Command::Lease { ward: self.me.clone(), serial: self.serial, step })
    }
}

impl OwnLease {
    fn new(lease: Lease, record: Arc<Record>) -> Self {
        Self { lease, mode: record.mode(), record }
    }

    /// Whether the keeper has heard of this version's write. It may have been away then.
    fn is_known_to(&self, report: &Report) -> bool {
        report.sets == std::slice::from_ref(&self.record.guardians)
            && report.observing == (self.mode == Some(NodeMode::Observing))
            && (self.mode == Some(NodeMode::Armed) || report.watchdog != WatchdogState::Armed)
    }
}

/// Rule 3i: the Node of a keeper that is armed, and that must end or has only the API server to go on.
fn must_withdraw(view: &View) -> Option<NodeUid> {
    let report = view.report().filter(|report| report.watchdog == WatchdogState::Armed)?;
    Some(report.identity.as_ref()?.uid.clone()).filter(|_| view.stopping || report.terminating || report.unanswered())
}

/// How long a device that refused an arming is left alone.
fn retry_after(fault: WatchdogFaultKind) -> Duration {
    match fault {
        WatchdogFaultKind::Missing | WatchdogFaultKind::Busy => Duration::from_secs(5),
        // Finding these out may start the device for a moment.
        WatchdogFaultKind::StopsOnClose | WatchdogFaultKind::Unusable => Duration::from_secs(600),
    }
}
