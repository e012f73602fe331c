//! What an agent tells its keeper, and what the keeper reports back.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::ids::{NodeName, NodeUid, Session, Ward};
use super::message::{FenceReason, FenceRequest};
use super::quorum::{Guardian, Guardians};
use super::record::NodeMode;
use super::seal::SealParams;
use super::time::{Time, Timing};

/// A command to the keeper. Each is answered with a [`Report`], once the keeper has acted on it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    /// Only report.
    Report,
    /// This is who you are.
    Identify(Identity),
    /// A step in the life of the node's Lease. The keeper ignores one whose `serial` is not above
    /// the last, so a command that was given up on cannot overtake its successors.
    Lease {
        /// Whose Lease it is. An armed keeper ignores another's.
        ward: Ward,
        /// When the command was issued.
        serial: Time,
        /// The step.
        step: LeaseStep,
    },
    /// Heartbeat to these too for a moment, to see which answer.
    #[serde(rename = "Try")]
    Probe(Vec<Guardian>),
    /// Tell the guardians that this node cannot count on the API. That lapses unless it is repeated.
    #[serde(rename = "Rely")]
    RelyOnGuardians,
    /// Ask the guardians for a fence. The request lapses unless it is repeated.
    #[serde(rename = "Plead")]
    RequestFence(FenceReason),
    /// Stop asking for this reason.
    #[serde(rename = "Withdraw")]
    WithdrawRequest(FenceReason),
    /// Tell this ward that its fence request is granted.
    Grant {
        /// The ward.
        ward: Ward,
        /// The request's ID.
        #[serde(rename = "plea")]
        request: Time,
    },
    /// Ask these guardians for their silence about this ward, in place of any earlier query about it.
    Query {
        /// The ward.
        ward: Ward,
        /// The guardians that its Lease names.
        guardians: Guardians,
    },
    /// Seal the node like this when it is cut off. With `None`, let it reset.
    SetSeal(Option<SealParams>),
    /// This ward is fenced, so tell it that in place of a promise.
    KnowFenced(Ward),
}

/// A step in the life of the node's Lease.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum LeaseStep {
    /// Start the watchdog, because `Armed` is about to be sent (rule 3b).
    Arm(ArmParams),
    /// A write that names these guardians is about to be sent (rule 4).
    Propose(Guardians),
    /// A write succeeded, so no earlier one can still land.
    Committed {
        /// When it was sent.
        sent: Time,
        /// What it said.
        #[serde(rename = "stance")]
        mode: NodeMode,
        /// The guardians that it named.
        guardians: Guardians,
        /// The timing that it named.
        timing: Timing,
        /// No failover of this boot has begun. A Lease that was deleted or damaged meanwhile does not show that.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        unfenced: bool,
    },
    /// The Lease says that this very boot is fenced.
    FoundFenced,
}

/// Who a keeper speaks for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// As a ward.
    pub ward: Ward,
    /// As a guardian.
    pub uid: NodeUid,
}

/// What an arming asks for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ArmParams {
    /// The profile's timing.
    pub timing: Timing,
    /// The watchdog's path on the host.
    pub device: std::sync::Arc<str>,
}

/// What the keeper does with the watchdog.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum WatchdogState {
    /// It does not run.
    #[default]
    Idle,
    /// The keeper is starting it. `Armed` has not been sent.
    Starting,
    /// The keeper feeds it while the permit lasts.
    Armed,
    /// The keeper never feeds it again.
    Halted(Halt),
    /// The keeper is stopping it. `Unarmed` is committed.
    Stopping,
    /// The keeper feeds it with no permit, because the node is unarmed and the device cannot be stopped.
    Held,
}

impl WatchdogState {
    /// Whether a Lease may say `Armed` on the strength of this watchdog.
    pub fn is_bound(self) -> bool {
        matches!(self, Self::Armed | Self::Halted(_))
    }
}

/// Why a keeper has stopped feeding for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Halt {
    /// A guardian granted its fence request.
    Granted(FenceReason),
    /// The watchdog should have fired already.
    Overdue,
    /// It has learnt that this boot is fenced.
    Fenced,
    /// The node has been sealed for as long as it may be.
    SealLimit,
    /// The node's Lease was lost while it was sealed, so it may be fenced.
    LeaseLost,
}

impl Halt {
    /// Whether the node stays sealed and silent until it resets (rule 16).
    pub fn is_sealed(self) -> bool {
        matches!(self, Self::Fenced | Self::SealLimit | Self::LeaseLost)
    }
}

/// What a keeper says of its seal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SealStatus {
    /// How it seals the node, or `None` if it lets the node reset.
    pub params: Option<SealParams>,
    /// The node is sealed now.
    pub sealed: bool,
    /// In observe mode, a seal would have taken the node through [`Report::lapsed`].
    pub survived: bool,
}

/// Why the watchdog cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WatchdogFault {
    /// The kind of fault.
    pub kind: WatchdogFaultKind,
    /// What failed and what to do, for an operator.
    pub message: String,
}

/// The kinds of [`WatchdogFault`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WatchdogFaultKind {
    /// There is no such device.
    Missing,
    /// Another program holds it.
    Busy,
    /// It stops on any close, so killing the keeper would leave the node running.
    StopsOnClose,
    /// Anything else.
    Unusable,
}

/// The keeper's state at one moment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// That moment.
    pub now: Time,
    /// This run of the keeper.
    pub session: Session,
    /// Who it speaks for.
    pub identity: Option<Identity>,
    /// What it does with the watchdog.
    #[serde(rename = "duty")]
    pub watchdog: WatchdogState,
    /// What the current or last arming asked for.
    #[serde(rename = "terms")]
    pub params: Option<ArmParams>,
    /// The timing in force.
    pub timing: Timing,
    /// Why the last use of the watchdog failed.
    pub fault: Option<WatchdogFault>,
    /// The device cannot be stopped (nowayout).
    pub unstoppable: bool,
    /// A keeper that started now would know all this.
    pub saved: bool,
    /// It has been told to end, and waits to be disarmed.
    #[serde(rename = "leaving")]
    pub terminating: bool,
    /// It keeps the permit of observe mode.
    #[serde(rename = "rehearsing")]
    pub observing: bool,
    /// When that permit last ran out, or the keeper had stalled for as long as a watchdog waits.
    pub lapsed: Option<Time>,
    /// When the permit ends.
    pub permit: Option<Time>,
    /// When the newest heartbeat that enough guardians answered was sent.
    pub promised: Option<Time>,
    /// Each guardian set that the Lease may name.
    pub sets: Vec<Guardians>,
    /// Its own fence request.
    #[serde(rename = "plea")]
    pub request: Option<FenceRequest>,
    /// Its guardians, and the candidates that it probes.
    pub contacts: Vec<GuardianStatus>,
    /// The wards that it has answered in the last minute.
    pub wards: Vec<WardStatus>,
    /// Its recent queries.
    pub queries: Vec<SentQuery>,
    /// Its seal. A keeper without this knows neither [`Command::SetSeal`] nor [`Command::KnowFenced`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seal: Option<SealStatus>,
}

impl Report {
    /// Whether three heartbeats in a row have lacked the answers that make a permit.
    pub fn unanswered(&self) -> bool {
        self.promised.is_none_or(|sent| self.now.since(sent) > self.timing.heartbeat() * 7 / 2)
    }

    /// Whether the node is sealed.
    pub fn is_sealed(&self) -> bool {
        self.seal.as_ref().is_some_and(|seal| seal.sealed)
    }

    /// Whether it is sealed, and only a write can lift the seal (rule 15).
    pub fn has_lapsed(&self) -> bool {
        self.is_sealed() && self.watchdog == WatchdogState::Armed && self.permit.is_none_or(|end| self.now >= end)
    }

    /// The ward whose Lease may say `Armed` on the strength of this keeper's watchdog.
    pub fn bound_to(&self) -> Option<&Ward> {
        self.identity.as_ref().filter(|_| self.watchdog.is_bound()).map(|identity| &identity.ward)
    }

    /// What it knows of this ward.
    pub fn heard(&self, ward: &Ward) -> Option<&WardStatus> {
        self.wards.iter().find(|heard| heard.ward == *ward)
    }

    /// Whether this ward's heartbeats are on time.
    pub fn hears(&self, ward: &Ward) -> bool {
        self.heard(ward).is_some_and(|heard| heard.is_on_time(self.now))
    }

    /// What it knows of this guardian.
    pub fn contact(&self, uid: &NodeUid) -> Option<&GuardianStatus> {
        self.contacts.iter().find(|contact| contact.uid == *uid)
    }
}

/// A keeper that this one heartbeats to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GuardianStatus {
    /// Its node.
    pub name: NodeName,
    /// Its node's UID.
    pub uid: NodeUid,
    /// When the newest heartbeat that it answered was sent.
    pub promised: Option<Time>,
    /// How long that answer took.
    pub round_trip: Duration,
    /// How many wards it has.
    pub load: u16,
}

/// A ward that this keeper has answered.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WardStatus {
    /// The ward.
    pub ward: Ward,
    /// When it was last answered.
    pub answered: Time,
    /// The time between its heartbeats.
    pub every: Duration,
    /// False if it was only trying this keeper out.
    #[serde(rename = "enlisted")]
    pub selected: bool,
    /// The fence request in its last heartbeat.
    #[serde(rename = "plea")]
    pub request: Option<FenceRequest>,
}

impl WardStatus {
    /// When its next heartbeat counts as missed.
    pub fn missed_at(&self) -> Time {
        self.answered + self.every * 3 / 2
    }

    /// Whether it has missed none.
    pub fn is_on_time(&self, now: Time) -> bool {
        now < self.missed_at()
    }
}

/// One query and its answers so far.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SentQuery {
    /// The ward that it is about.
    pub ward: Ward,
    /// When it was sent.
    pub sent: Time,
    /// At most one answer from each guardian.
    pub answers: Vec<Answer>,
}

/// One guardian's answer to a query.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    /// The guardian.
    pub guardian: NodeUid,
    /// Its silence when it answered.
    pub silence: Duration,
    /// From the sending of the query to the arrival of this answer.
    pub round_trip: Duration,
}
