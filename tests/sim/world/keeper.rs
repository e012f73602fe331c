//! The keeper's process: it drives the production state machine, and can be caught at any point.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::rc::Rc;
use std::task::Waker;

use super::{Blow, Event, MS, Moment, Nanos, Seen, State, Trouble};
use crate::check::Fact;
use crate::protocol::command::{Order, Report, Step, WatchdogState};
use crate::protocol::guardians::Guardians;
use crate::protocol::ids::{NodeUid, Session};
use crate::protocol::keeper::{Action, Keeper, Saved, WatchdogOp};
use crate::protocol::message::{Body, Message};
use crate::protocol::record::NodeMode;

/// How many packets wait in the socket of a keeper that does not read.
const SOCKET_BUFFER: usize = 256;

pub struct KeeperRun {
    pub id: u64,
    pub stalled_until: Nanos,
    /// The UID that it was given.
    pub uid: Option<NodeUid>,
    core: Keeper,
    inbox: VecDeque<Input>,
    /// An action that it has decided on and not yet carried out.
    held: Option<Action>,
    /// The order that it is working on.
    asker: Option<(Rc<Reply>, Option<Obligation>)>,
    timer: Nanos,
}

pub enum Input {
    Packet(SocketAddr, Message),
    Order(Order, Rc<Reply>),
    Sigterm,
}

/// Where an order's report goes. The agent holds the other reference for as long as it waits.
#[derive(Default)]
pub struct Reply {
    pub report: RefCell<Option<Report>>,
    pub waker: RefCell<Option<Waker>>,
}

/// What the orders that reached a keeper may oblige it to.
#[derive(Clone, Default, PartialEq)]
pub struct Obligation {
    /// To hold a permit.
    pub armed: bool,
    /// To get promises from each of these.
    pub sets: Vec<Guardians>,
}

/// Strikes the keeper at its next action of one kind.
#[derive(Clone, Copy, Debug)]
pub struct KeeperTrap(pub Moment, pub Use, pub Blow);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Use {
    Open,
    SetTimeout,
    Feed,
    Stop,
    Save,
    SaveBasis,
    Send,
    Reset,
}

impl Use {
    fn of(action: &Action) -> Self {
        match action {
            Action::Dog(WatchdogOp::Open(_)) => Self::Open,
            Action::Dog(WatchdogOp::SetTimeout(_)) => Self::SetTimeout,
            Action::Dog(WatchdogOp::Feed) => Self::Feed,
            Action::Dog(WatchdogOp::Stop) => Self::Stop,
            Action::Save(_) => Self::Save,
            Action::SaveBasis(_) => Self::SaveBasis,
            Action::Send(..) => Self::Send,
            Action::Reset => Self::Reset,
        }
    }
}

impl State {
    pub(super) fn start_keeper(&mut self, node: usize) {
        if !self.hosts[node].runs_belay() || self.hosts[node].boot.keeper.is_some() {
            return;
        }
        let (id, now, boot) = (self.fresh_id(), self.now, &mut self.hosts[node].boot);
        if boot.frozen_until > now {
            let thaw = boot.frozen_until - now;
            return self.in_this_boot(node, thaw, move |state| state.start_keeper(node));
        }
        if boot.save_failed.contains(&true) {
            boot.stale_start = Some(now);
            boot.obligation.set(now, Obligation { armed: true, sets: boot.saved.sets.clone() });
        }
        let core = Keeper::new(boot.clock.read(now), Session(id), boot.saved.clone());
        let uid = boot.saved.identity.as_ref().map(|identity| identity.uid.clone());
        let inbox = VecDeque::new();
        boot.keeper = Some(KeeperRun { id, stalled_until: 0, uid, core, inbox, held: None, asker: None, timer: 0 });
        trace!(self, node, "keeper starts, {:?}", boot.saved.dog.duty);
        self.note_health(node);
        self.drive_keeper(node);
    }

    pub(super) fn strike_keeper(&mut self, node: usize, blow: Blow) {
        let boot = &mut self.hosts[node].boot;
        let Some(run) = &mut boot.keeper else { return };
        trace!(self, node, "keeper: {blow}");
        let stall = match blow {
            Blow::Stall(span) => span,
            Blow::StallToTheBrink => boot.dog.deadline.map_or(0, |at| at.saturating_sub(self.now + 2 * MS)),
            Blow::Kill(back_in) => {
                boot.keeper = None;
                self.close_watchdog(node);
                self.note_health(node);
                return self.in_this_boot(node, back_in, move |state| state.start_keeper(node));
            }
        };
        run.stalled_until = run.stalled_until.max(self.now + stall);
        self.note_health(node);
        self.in_this_boot(node, stall, move |state| {
            if let Some(run) = &mut state.hosts[node].boot.keeper {
                state.rng.shuffle(run.inbox.make_contiguous());
            }
            state.note_health(node);
            state.drive_keeper(node);
        });
    }

    pub(super) fn give_keeper(&mut self, node: usize, input: Input) {
        let Some(run) = &mut self.hosts[node].boot.keeper else { return };
        if run.inbox.len() < SOCKET_BUFFER || !matches!(input, Input::Packet(..)) {
            run.inbox.push_back(input);
        }
        self.drive_keeper(node);
    }

    /// Lets the keeper run until it has nothing to do, or is struck.
    pub(super) fn drive_keeper(&mut self, node: usize) {
        let now = self.now;
        let local = self.hosts[node].boot.clock.read(now);
        let mut batch = false;
        loop {
            let boot = &mut self.hosts[node].boot;
            let Some(run) = boot.keeper.as_mut().filter(|run| run.stalled_until <= now) else { return };
            // Packets that have queued up are taken in one batch, with no poll between them.
            if batch && matches!(run.inbox.front(), Some(Input::Packet(..))) {
                run.inbox.pop_front().into_iter().for_each(|packet| self.take_input(node, packet));
                continue;
            }
            batch = false;
            if let Some(action) = run.held.take().or_else(|| run.core.poll(local)) {
                let kind = Use::of(&action);
                match take_trap(&mut boot.keeper_traps, Moment::Before, kind) {
                    Some(blow) => {
                        run.held = Some(action);
                        self.catch_keeper(node, blow);
                    }
                    None => {
                        let after = take_trap(&mut boot.keeper_traps, Moment::After, kind);
                        self.carry_out(node, action);
                        after.into_iter().for_each(|blow| self.catch_keeper(node, blow));
                    }
                }
            } else if let Some((reply, relief)) = run.asker.take() {
                if Rc::strong_count(&reply) == 1 {
                    self.tally.note(Seen::OrderCarriedOutLate);
                    continue;
                }
                relief.into_iter().for_each(|obligation| boot.obligation.set(now, obligation));
                reply.report.replace(Some(run.core.report(local)));
                reply.waker.take().into_iter().for_each(|waker| self.queue.push(now, Event::Wake(node, waker)));
            } else if let Some(input) = run.inbox.pop_front() {
                batch = matches!(input, Input::Packet(..));
                self.take_input(node, input);
            } else if run.core.may_end() {
                trace!(self, node, "keeper ends");
                boot.keeper = None;
                self.witness(Fact::KeeperEnds(node));
                self.close_watchdog(node);
                return self.note_health(node);
            } else {
                let wake = run.core.wake_at();
                if std::mem::replace(&mut run.timer, wake.0) != wake.0 {
                    self.queue.push(boot.clock.reaches(wake).max(now), Event::KeeperTimer(node));
                }
                return;
            }
        }
    }

    fn catch_keeper(&mut self, node: usize, blow: Blow) {
        self.tally.note(Seen::KeeperCaughtMidAction);
        self.strike_keeper(node, blow);
    }

    fn take_input(&mut self, node: usize, input: Input) {
        let (now, boot) = (self.now, &mut self.hosts[node].boot);
        let (Some(run), local) = (&mut boot.keeper, boot.clock.read(now)) else { return };
        match input {
            Input::Sigterm => run.core.leave(),
            Input::Packet(from, message) => {
                if let Body::Promise { grant, .. } = message.body {
                    boot.promised = true;
                    if grant.is_some() && grant == boot.plea.map(|plea| plea.id) {
                        boot.granted = Some(now);
                    }
                }
                if self.setup.trace > 1 {
                    trace!(self, node, "from {from}: {:?} about {}", message.body, message.ward.boot);
                }
                if run.core.receive(local, from, message).is_err() {
                    self.tally.note(Seen::PacketRefused);
                }
            }
            Input::Order(order, reply) => {
                let mut relief = None;
                if let Order::Lease { step, .. } = &order {
                    // An order adds to the obligation at once, but takes from it only once it is answered.
                    let mut more = boot.obligation.current().clone();
                    more.armed |= matches!(step, Step::Arm(_));
                    if let Step::Propose(set) | Step::Committed { guardians: set, .. } = step {
                        more.sets.extend((!more.sets.contains(set)).then(|| set.clone()));
                    }
                    if let Step::Committed { stance, guardians, .. } = step {
                        relief = Some(Obligation { armed: *stance == NodeMode::Armed, sets: vec![guardians.clone()] });
                    }
                    boot.obligation.set(now, more);
                }
                let identified = if let Order::Identify(identity) = &order { Some(identity.uid.clone()) } else { None };
                run.core.obey(local, order);
                run.asker = Some((reply, relief));
                if identified.is_some() {
                    run.uid = identified;
                    self.note_health(node);
                }
            }
        }
    }

    fn carry_out(&mut self, node: usize, action: Action) {
        match action {
            Action::Send(to, message) => self.send(node, to, message),
            Action::Dog(op) => {
                let result = self.use_watchdog(node, &op);
                if op != WatchdogOp::Feed || self.setup.trace > 1 {
                    trace!(self, node, "watchdog: {op:?}: {result:?}");
                }
                self.hosts[node].boot.keeper.iter_mut().for_each(|run| run.core.dog_done(result.clone()));
            }
            Action::Save(saved) => {
                let works = !self.troubles.any(|it| matches!(it, Trouble::SavesFail(one) if *one == node));
                let boot = &mut self.hosts[node].boot;
                trace!(self, node, "keeper saves {:?}, {} sets: {works}", saved.dog.duty, saved.sets.len());
                boot.save_failed = [!works; 2];
                if works {
                    boot.saved = *saved;
                } else {
                    self.tally.note(Seen::SaveFailed);
                    // As the real store does, so that no successor takes a disarmed node for armed.
                    if matches!(saved.dog.duty, WatchdogState::Idle | WatchdogState::Stopping) {
                        boot.saved = Saved::default();
                    }
                }
                boot.keeper.iter_mut().for_each(|run| run.core.save_done(works));
            }
            Action::SaveBasis(basis) => {
                let works = !self.troubles.any(|it| matches!(it, Trouble::BasisSavesFail(one) if *one == node));
                let boot = &mut self.hosts[node].boot;
                boot.save_failed[1] = !works;
                if works {
                    boot.saved.basis = Some(basis);
                }
            }
            Action::Reset if self.hosts[node].machine.sysrq => self.reset(node, Seen::SysrqReset),
            Action::Reset => {}
        }
    }
}

/// Traps spring in the order in which they were set.
fn take_trap(traps: &mut Vec<KeeperTrap>, moment: Moment, kind: Use) -> Option<Blow> {
    traps.first().is_some_and(|trap| (trap.0, trap.1) == (moment, kind)).then(|| traps.remove(0).2)
}
