//! The keeper's decisions: it keeps the permit, answers its wards, and says when to feed.
//!
//! Whoever drives it gives it each input with a time read *after* that input arrived, then calls
//! [`Keeper::poll`] with a fresh time and does what it says, until it says nothing.

mod permit;
mod queries;
#[cfg(test)]
mod tests;
mod wards;
mod watchdog;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::permit::Permit;
use self::queries::Queries;
use self::wards::Wards;
use self::watchdog::Dog;
pub use self::watchdog::{SavedWatchdog, WatchdogOp, WatchdogResult};
use super::command::{Halt, Identity, Order, Report, Step, WatchdogState};
use super::guardians::Guardians;
use super::ids::Session;
use super::message::{Body, FenceReason, FenceRequest, Message, PacketRefusal};
use super::record::NodeMode;
use super::time::{Time, Timing};

/// The longest that a keeper that is told to end stays for its wards.
const LONGEST_STAY: Duration = Duration::from_secs(90);
/// How long a plea, or a word of reliance, stands without being repeated.
pub const PLEA_LIFE: Duration = Duration::from_secs(5);

/// One run of a keeper.
pub struct Keeper {
    session: Session,
    identity: Option<Identity>,
    permit: Permit,
    dog: Dog,
    wards: Wards,
    queries: Queries,
    plea: Option<(FenceRequest, Time)>,
    rehearsal: Rehearsal,
    serial: Time,
    next_beat: Time,
    /// It has beaten since it last had nothing to do.
    beaten: bool,
    /// When it was told to end.
    leaving: Option<Time>,
    reliant_until: Time,
    /// The time of the last input or poll.
    now: Time,
    save: Save,
    saved_basis: Option<Time>,
    outbox: VecDeque<(SocketAddr, Message)>,
}

/// What the keeper wants done.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Send a packet. It may be lost.
    Send(SocketAddr, Message),
    /// Use the watchdog, then call [`Keeper::dog_done`] before anything else.
    Dog(WatchdogOp),
    /// Replace the saved state, all or nothing, then call [`Keeper::save_done`] before anything else.
    Save(Box<Saved>),
    /// Replace only [`Saved::basis`]. This is frequent, and may fail without harm to safety.
    SaveBasis(Time),
    /// Reset the machine by other means, if there are any (rule 2).
    Reset,
}

/// What a keeper leaves for its successor in the same boot.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    /// Who it speaks for.
    pub identity: Option<Identity>,
    /// Its duty to the watchdog.
    pub dog: SavedWatchdog,
    /// Each guardian set that the Lease may name.
    pub sets: Vec<Guardians>,
    /// When the permit began.
    pub basis: Option<Time>,
}

#[derive(Clone, Copy, PartialEq)]
enum Save {
    Done,
    Due,
    Failed,
}

#[derive(Default)]
struct Rehearsal {
    running: bool,
    /// When a permit last ran out, or a watchdog would have.
    lapsed: Option<Time>,
}

impl Keeper {
    /// A keeper that starts at `now`, when no other runs on this node.
    pub fn new(now: Time, session: Session, saved: Saved) -> Self {
        Self {
            session,
            identity: saved.identity,
            permit: Permit::new(saved.sets, saved.basis),
            dog: Dog::new(saved.dog),
            wards: Wards::new(now),
            queries: Queries::default(),
            plea: None,
            rehearsal: Rehearsal::default(),
            serial: Time(0),
            next_beat: now,
            beaten: false,
            leaving: None,
            reliant_until: now,
            now,
            save: Save::Done,
            saved_basis: saved.basis,
            outbox: VecDeque::new(),
        }
    }

    /// The next thing to do.
    pub fn poll(&mut self, now: Time) -> Option<Action> {
        self.advance(now);
        // One beat to a round, or a feed that outlasts the heartbeat would leave no turn for anything else.
        if now >= self.next_beat && !self.beaten {
            self.beat(now);
        }
        let action = self.next_action(now);
        self.beaten &= action.is_some();
        action
    }

    fn next_action(&mut self, now: Time) -> Option<Action> {
        if self.dog.take_reset(now, self.permit_end()) {
            return Some(Action::Reset);
        }
        // A change of duty is saved before it is acted on, so that a successor knows the device's state.
        if self.dog.take_changed() || self.save == Save::Due {
            self.save = Save::Due;
            let (identity, sets, basis) = (self.identity.clone(), self.permit.sets().to_vec(), self.permit.basis());
            return Some(Action::Save(Box::new(Saved { identity, dog: self.dog.state().clone(), sets, basis })));
        }
        if let Some(op) = self.dog.next_op(now, self.permit_end()) {
            return Some(Action::Dog(op));
        }
        if let Some((to, message)) = self.outbox.pop_front() {
            return Some(Action::Send(to, message));
        }
        let basis = self.permit.basis().filter(|_| self.dog.duty() == WatchdogState::Armed);
        let basis = basis.filter(|_| basis > self.saved_basis)?;
        self.saved_basis = Some(basis);
        Some(Action::SaveBasis(basis))
    }

    /// When to poll again if nothing arrives. After a slow round, that is past.
    pub fn wake_at(&self) -> Time {
        self.next_beat
    }

    /// Takes the result of an [`Action::Dog`].
    pub fn dog_done(&mut self, result: WatchdogResult) {
        self.dog.done(result);
    }

    /// Takes the result of an [`Action::Save`].
    pub fn save_done(&mut self, saved: bool) {
        self.save = if saved { Save::Done } else { Save::Failed };
        if !saved {
            self.dog.abandon_start();
        }
    }

    /// Takes an authenticated packet. One that is refused has changed nothing.
    pub fn receive(&mut self, now: Time, from: SocketAddr, message: Message) -> Result<(), PacketRefusal> {
        self.advance(now);
        let me = self.identity.as_ref().ok_or(PacketRefusal::Stray)?;
        let addressed = match message.body {
            Body::Heartbeat { .. } | Body::Query => message.guardian == me.uid,
            Body::Challenge | Body::Promise { .. } => message.ward == me.ward && message.stamp <= now,
            Body::Answer { .. } => message.session == self.session,
        };
        if !addressed {
            return Err(PacketRefusal::Stray);
        }
        match message.body {
            // After a restart the last stamps are gone, so only the new session tells fresh from replayed.
            Body::Heartbeat { .. } if message.session != self.session => {
                let first_contact = message.session == Session::default();
                self.outbox.push_back((from, Message { session: self.session, body: Body::Challenge, ..message }));
                return if first_contact { Ok(()) } else { Err(PacketRefusal::Replayed) };
            }
            Body::Heartbeat { .. } => {
                let body = self.wards.answer(now, &message)?;
                self.outbox.push_back((from, Message { body, ..message }));
            }
            Body::Query => {
                let body = Body::Answer { silence: self.wards.silence(now, &message.ward) };
                self.outbox.push_back((from, Message { body, ..message }));
            }
            Body::Challenge => {
                self.permit.challenged(&message)?;
                self.send_heartbeats(now, Some(&message.guardian));
            }
            Body::Promise { path, load, grant } => {
                let enlisted = self.permit.promise(now, &message, path, load)?;
                self.extend_by_promises();
                if let Some((plea, _)) = self.plea.filter(|(plea, _)| enlisted && grant == Some(plea.id)) {
                    self.dog.halt(Halt::Granted(plea.ground));
                }
            }
            Body::Answer { silence } => self.queries.answered(now, &message, silence)?,
        }
        Ok(())
    }

    /// Takes an order. Its effect shows in the report once [`Self::poll`] has nothing more to do.
    pub fn obey(&mut self, now: Time, order: Order) {
        self.advance(now);
        match order {
            Order::Report => {}
            // An armed keeper stays the ward that its Lease names, and only that Lease can release it.
            Order::Identify(Identity { ward, .. }) | Order::Lease { ward, .. }
                if self.duty().is_bound() && self.identity.as_ref().is_some_and(|me| me.ward != ward) => {}
            Order::Identify(identity) => {
                self.identity = Some(identity);
                self.save = Save::Due;
            }
            Order::Lease { serial, .. } if serial <= self.serial => {}
            Order::Lease { serial, step, .. } => {
                self.serial = serial;
                self.follow(now, step);
            }
            Order::Try(candidates) => {
                self.permit.try_out(candidates, now + Timing::PATIENT.heartbeat() * 5);
                self.next_beat = now;
            }
            Order::Rely => {
                if std::mem::replace(&mut self.reliant_until, now + PLEA_LIFE) <= now {
                    self.next_beat = now;
                }
            }
            Order::Plead(ground) => self.plead(now, ground),
            Order::Withdraw(ground) => self.plea = self.plea.filter(|(plea, _)| plea.ground != ground),
            Order::Grant { ward, plea } => self.wards.grant(&ward, plea),
            Order::Query { ward, guardians } => {
                let own = self.identity.as_ref().map(|me| (&me.uid, self.wards.silence(now, &ward)));
                self.queries.ask(now, self.session, ward, &guardians, own, &mut self.outbox);
            }
        }
    }

    /// The process has been told to end. It arms no more, and feeds on until it is disarmed (rule 3).
    pub fn leave(&mut self) {
        self.leaving.get_or_insert(self.now);
        self.wards.hear_out();
    }

    /// Whether the process may end now. In an uninstall all keepers are told to at once, and a ward that is
    /// slow to disarm would lose both sources of its permit.
    pub fn may_end(&self) -> bool {
        let relieved = |told: Time| self.now >= self.wards.needed_until.min(told + LONGEST_STAY);
        self.leaving.is_some_and(relieved) && matches!(self.dog.duty(), WatchdogState::Idle | WatchdogState::Held)
    }

    /// What it owes the watchdog.
    pub fn duty(&self) -> WatchdogState {
        self.dog.duty()
    }

    /// Whether it is armed, and lacks the permit to feed.
    pub fn starving(&self, now: Time) -> bool {
        self.dog.duty() == WatchdogState::Armed && !self.dog.may_feed(now, self.permit_end())
    }

    /// Its state, for the agent.
    pub fn report(&self, now: Time) -> Report {
        Report {
            now,
            session: self.session,
            identity: self.identity.clone(),
            duty: self.dog.duty(),
            terms: self.dog.state().terms.clone(),
            timing: self.dog.timing(),
            fault: self.dog.fault().cloned(),
            unstoppable: self.dog.unstoppable(),
            saved: self.save == Save::Done,
            leaving: self.leaving.is_some(),
            rehearsing: self.rehearsal.running,
            lapsed: self.rehearsal.lapsed,
            permit: self.permit_end(),
            promised: self.permit.promised(),
            sets: self.permit.sets().to_vec(),
            plea: self.plea.map(|(plea, _)| plea),
            contacts: self.permit.contacts(),
            wards: self.wards.recent(now),
            queries: self.queries.recent(),
        }
    }

    fn permit_end(&self) -> Option<Time> {
        self.permit.basis().map(|basis| basis + self.dog.timing().permit())
    }

    /// Applies what the passing of time alone decides, before any input can renew an old permit.
    fn advance(&mut self, now: Time) {
        self.now = now;
        let end = self.permit_end();
        self.dog.advance(now, end);
        self.plea = self.plea.filter(|(_, until)| now < *until);
        if self.rehearsal.running {
            // An armed keeper feeds as it beats, so its watchdog would fire `W` after the last beat.
            let timing = self.dog.timing();
            let unfed = self.next_beat + timing.watchdog().saturating_sub(timing.heartbeat());
            let passed = [end, Some(unfed)].into_iter().flatten().find(|at| now > *at);
            self.rehearsal.lapsed = passed.or(self.rehearsal.lapsed);
        }
    }

    fn beat(&mut self, now: Time) {
        self.next_beat = now + self.dog.timing().heartbeat();
        self.beaten = true;
        self.dog.beat();
        self.permit.end_trial(now);
        self.queries.forget_old(now);
        // A halted node heartbeats on, so that it is not tainted if its watchdog fails to fire.
        self.send_heartbeats(now, None);
        if self.save == Save::Failed {
            self.save = Save::Due;
        }
    }

    fn send_heartbeats(&mut self, now: Time, only: Option<&super::ids::NodeUid>) {
        if let Some(me) = &self.identity {
            let plea = self.plea.map(|(plea, _)| plea);
            let reliant =
                self.dog.duty() == WatchdogState::Armed && (now < self.reliant_until || self.leaving.is_some());
            self.outbox.extend(self.permit.heartbeats(now, &me.ward, self.dog.timing(), (plea, reliant), only));
        }
    }

    fn extend_by_promises(&mut self) {
        if let Some(sent) = self.permit.promised() {
            self.extend(sent);
        }
    }

    fn extend(&mut self, sent: Time) {
        if !matches!(self.dog.duty(), WatchdogState::Halted(_)) {
            self.permit.extend(sent);
        }
    }

    fn follow(&mut self, now: Time, step: Step) {
        let heartbeat = self.dog.timing().heartbeat();
        let changed = match step {
            Step::Arm(terms) => {
                // A node arms only on a permit from its guardians (rule 3).
                let permit = self.permit.promised().map(|sent| sent + terms.timing.permit());
                if self.leaving.is_none() && permit.is_some_and(|end| now + terms.timing.watchdog() <= end) {
                    self.rehearsal.running = false;
                    self.dog.arm(terms);
                }
                false
            }
            Step::Propose(guardians) => self.dog.duty() == WatchdogState::Armed && self.permit.propose(guardians),
            Step::Committed { sent, stance, guardians, timing } => {
                self.rehearsal.running = stance == NodeMode::Rehearsing;
                if stance != NodeMode::Armed {
                    self.dog.release(timing);
                }
                if stance != NodeMode::Unarmed {
                    self.extend(sent.min(now));
                }
                self.permit.settle(guardians)
            }
            Step::FoundFenced => {
                self.dog.halt(Halt::Overdue);
                false
            }
        };
        if changed {
            self.extend_by_promises();
            self.save = Save::Due;
        }
        // A beat that was set under a slower profile could come after the new timeout.
        if changed || heartbeat != self.dog.timing().heartbeat() {
            self.next_beat = now;
        }
    }

    fn plead(&mut self, now: Time, ground: FenceReason) {
        let plea = match self.plea {
            _ if self.dog.duty() != WatchdogState::Armed && !self.rehearsal.running => return,
            Some((plea, _)) if plea.ground == ground => plea,
            Some((plea, _)) if plea.ground == FenceReason::Operator => return,
            _ => FenceRequest { id: now, ground },
        };
        self.plea = Some((plea, now + PLEA_LIFE));
    }
}
