//! Writing the node's own Lease, in step with the keeper (rules 1, 3 and 4).
//!
//! A write that fails may still land. So the keeper takes on a duty before the write that relies on it
//! is sent, and is relieved of one only by a write that succeeded: each is a compare-and-swap, and
//! none that was sent earlier can land after it.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::super::command::{ArmParams, Order, Report, Step, WatchdogFaultKind, WatchdogState};
use super::super::event::{FenceEvent, Kind};
use super::super::guardians::Guardians;
use super::super::record::{Lease, NodeMode, Record, State};
use super::super::time::{Backoff, Time};
use super::super::unarmed::UnarmedReason;
use super::draft::{self, Draft};
use super::intent::{Facts, Intent, intent};
use super::{Agent, Api, ApiFailure, PATIENCE, RENEWAL, WatchedNode, World};

pub(super) struct Tenure<'a, W> {
    agent: &'a Agent<W>,
    /// The Lease, while it is believed to be current and about this boot.
    lease: Option<(Lease, Arc<Record>)>,
    /// The last write succeeded, so none is in flight.
    settled: bool,
    /// No `Armed` Lease about this boot exists or can appear.
    free: bool,
    started: Time,
    guarded: Time,
    serial: Time,
    /// When the current pause began, and its length.
    rest: (Time, Duration),
    backoff: Backoff,
    /// The last arming that the device refused, and when to try again.
    refused: Option<(ArmParams, Time)>,
    draft: Option<Draft>,
}

impl<W: World> Agent<W> {
    pub(super) async fn hold_lease(&self) {
        let now = self.world.now();
        let (lease, settled, free, serial, rest, backoff, refused, draft) = Default::default();
        let mut tenure = Tenure {
            agent: self,
            lease,
            settled,
            free,
            started: now,
            guarded: now,
            serial,
            rest,
            backoff,
            refused,
            draft,
        };
        let mut was_stopping = false;
        while !(was_stopping && tenure.may_end()) {
            self.next_pulse().await;
            let stopping = self.view().stopping;
            if stopping != was_stopping || tenure.rested() {
                tenure.attempt().await;
            }
            was_stopping = stopping;
        }
    }
}

impl<W: World> Tenure<'_, W> {
    fn may_end(&self) -> bool {
        let view = self.agent.view();
        // A keeper that was armed when last seen may be restarting, and must still be told.
        let given_up = view.keeper_lost.is_some_and(|since| self.agent.world.now().since(since) > RENEWAL);
        match view.last_duty {
            WatchdogState::Armed | WatchdogState::Starting | WatchdogState::Stopping => self.free && given_up,
            WatchdogState::Halted(_) => self.free,
            WatchdogState::Idle | WatchdogState::Held => {
                self.free || view.record.as_ref().is_none_or(|r| r.state != State::Armed)
            }
        }
    }

    /// A pause that began while the guardians answered must not outlast the permit once they do not.
    fn rested(&self) -> bool {
        self.agent.world.now() >= self.rest.0 + self.rest.1.min(self.interval())
    }

    fn rest(&mut self, first: Duration, longest: Duration) {
        self.rest = (self.agent.world.now(), self.backoff.next(first, longest));
    }

    async fn attempt(&mut self) {
        let mut result = self.step().await;
        if result == Err(ApiFailure::Conflict) {
            self.lease = None;
            result = self.step().await;
        }
        let now = self.agent.world.now();
        match result {
            Ok(()) => {}
            Err(ApiFailure::Conflict) => self.lease = None,
            Err(ApiFailure::Unknown(cause)) => {
                self.rest(Duration::from_millis(250), PATIENCE);
                let mut view = self.agent.view.borrow_mut();
                view.writes.failed(now);
                view.api_error = Some(cause);
            }
        }
    }

    /// How long after one write the next is due. When the permit rests on writes, several must fit in it.
    fn interval(&self) -> Duration {
        let view = self.agent.view();
        match (view.report.as_deref(), view.record.as_deref()) {
            (Some(report), _) if report.unanswered() && (report.duty == WatchdogState::Armed || report.rehearsing) => {
                report.timing.permit() / 6
            }
            (None, Some(record)) if record.state == State::Armed => record.timing.permit() / 6,
            _ => RENEWAL,
        }
        .min(RENEWAL)
    }

    async fn step(&mut self) -> Api<()> {
        if self.lease.is_none() {
            self.claim().await?;
        }
        let Some((lease, record)) = self.lease.clone() else { return Ok(()) };
        let Some(stance) = record.stance() else {
            self.found_fenced(&record).await;
            return Ok(());
        };
        let intent = self.decide(&record, stance).await;
        let mut draft = Draft::new(self.agent, &record, intent, self.started);
        let last_sent = self.agent.view().writes.last_sent;
        let renewal = last_sent.is_none_or(|sent| self.agent.world.now() >= sent + self.interval());
        if self.settled && !renewal && self.draft.as_ref() == Some(&draft) && self.keeper_agrees(&record, stance) {
            return Ok(());
        }
        if draft.stance == NodeMode::Armed && (stance != NodeMode::Armed || draft.guardians != record.guardians) {
            match self.prepare(&draft.guardians).await {
                Some(report) => draft.timing = report.timing,
                None if stance == NodeMode::Armed => draft.guardians = record.guardians.clone(),
                None => draft = Draft::new(self.agent, &record, Intent::Unarmed(UnarmedReason::Rearming), self.started),
            }
        }
        self.write(Some(&lease), draft.apply(&record, self.agent.world.now())).await?;
        draft.announce(self.agent, &record);
        self.draft = Some(draft);
        Ok(())
    }

    /// Whether the keeper has heard of the last write. It may have been away then.
    fn keeper_agrees(&self, record: &Record, stance: NodeMode) -> bool {
        self.agent.view().report.as_ref().is_none_or(|report| {
            report.sets == std::slice::from_ref(&record.guardians)
                && report.rehearsing == (stance == NodeMode::Rehearsing)
                && (stance == NodeMode::Armed || report.duty != WatchdogState::Armed)
        })
    }

    fn intent(&mut self, record: &Record, stance: NodeMode) -> Intent {
        let (view, world) = (self.agent.view(), &self.agent.world);
        self.guarded = view.report.as_ref().and_then(|report| report.promised).unwrap_or_default().max(self.guarded);
        let settings = &world.settings();
        intent(&Facts { now: world.now(), view: &view, settings, record, stance, guarded: self.guarded })
    }

    /// The intent, with the watchdog started if it calls for that.
    async fn decide(&mut self, record: &Record, stance: NodeMode) -> Intent {
        let intent = self.intent(record, stance);
        if intent != Intent::Arm {
            return intent;
        }
        let (now, terms) = (self.agent.world.now(), self.agent.world.settings().terms);
        let resting = self.refused.as_ref().is_some_and(|(refused, until)| *refused == terms && now < *until);
        if self.settled && !resting {
            let fault = self.order(Step::Arm(terms.clone())).await.and_then(|report| report.fault.clone());
            self.refused = fault.map(|fault| match fault.kind {
                WatchdogFaultKind::Missing | WatchdogFaultKind::Busy => (terms, now + Duration::from_secs(5)),
                // Finding these out may start the device for a moment.
                WatchdogFaultKind::StopsOnClose | WatchdogFaultKind::Unusable => {
                    (terms, now + Duration::from_secs(600))
                }
            });
        }
        match self.intent(record, stance) {
            Intent::Arm => {
                let fault = self.agent.report().and_then(|report| report.fault.clone());
                Intent::Unarmed(fault.map_or(UnarmedReason::Starting, UnarmedReason::Watchdog))
            }
            other => other,
        }
    }

    /// Makes sure that the watchdog runs, and that the permit depends on `guardians` from now on.
    async fn prepare(&mut self, guardians: &Guardians) -> Option<Rc<Report>> {
        let report = self.order(Step::Propose(guardians.clone())).await?;
        let speaks_for_me = report.identity.as_ref().is_some_and(|identity| identity.ward == self.agent.me);
        (report.duty == WatchdogState::Armed && report.saved && speaks_for_me && report.sets.contains(guardians))
            .then_some(report)
    }

    async fn write(&mut self, old: Option<&Lease>, record: Record) -> Api<()> {
        let (agent, timing) = (self.agent, record.timing);
        let stance = record.stance().unwrap_or(NodeMode::Unarmed);
        // An answer that comes later than this gives no permit, so a new connection is the better bet.
        let useful = timing.permit().saturating_sub(timing.watchdog());
        let deadline = if stance == NodeMode::Unarmed { PATIENCE } else { useful.min(PATIENCE) };
        let kept = Arc::new(record.clone());
        self.settled = false;
        self.free &= stance != NodeMode::Armed;
        let sent = agent.world.now();
        let lease = agent.world.write_lease(old, record, deadline).await?;
        (self.settled, self.free) = (true, stance != NodeMode::Armed);
        (self.rest, self.backoff) = Default::default();
        self.hold(lease, kept.clone());
        agent.view.borrow_mut().writes.succeeded(sent, agent.world.now());
        agent.view.borrow_mut().api_error = None;
        self.order(Step::Committed { sent, stance, guardians: kept.guardians.clone(), timing }).await;
        Ok(())
    }

    fn hold(&mut self, lease: Lease, record: Arc<Record>) {
        self.agent.view.borrow_mut().record = Some(record.clone());
        self.lease = Some((lease, record));
    }

    async fn order(&mut self, step: Step) -> Option<Rc<Report>> {
        self.serial = self.agent.world.now().max(self.serial + Duration::from_nanos(1));
        self.agent.tell(Order::Lease { ward: self.agent.me.clone(), serial: self.serial, step }).await
    }

    /// Reads the Lease, and makes it this boot's if it is not.
    async fn claim(&mut self) -> Api<()> {
        let (agent, world) = (self.agent, &self.agent.world);
        self.settled = false;
        let lease = world.lease(&agent.me.name).await?;
        let old = lease.as_ref().and_then(|lease| lease.record.clone());
        if let (Some(lease), Some(record)) = (&lease, old.clone().filter(|record| record.boot == agent.me.boot)) {
            self.hold(lease.clone(), record);
            return Ok(());
        }
        agent.view.borrow_mut().record = None;
        // `Armed` is only ever written over a Lease about this boot. A Lease that cannot be read may be one.
        if lease.is_none() || old.is_some() {
            self.free = true;
            let (stance, guardians, timing) = (NodeMode::Unarmed, Guardians::default(), world.settings().terms.timing);
            self.order(Step::Committed { sent: world.now(), stance, guardians, timing }).await;
        }
        let node = agent.view().node.clone().filter(|_| !(self.free && agent.view().stopping));
        // Only a write frees the keeper from a Lease that cannot be read, so that must not wait for a Node.
        // If another machine has taken the name, the Lease may be that one's.
        let stuck = !self.free && matches!(world.own_node(), WatchedNode::Gone);
        let known = || Some(agent.report().filter(|_| stuck)?.identity.as_ref()?.uid.clone());
        let Some(uid) = node.as_ref().map(|node| node.uid.clone()).or_else(known) else {
            self.rest(Duration::from_millis(100), Duration::from_secs(1));
            return Ok(());
        };
        let reset_reason = match old.as_ref().filter(|old| old.state != State::Unarmed) {
            Some(old) => world.reset_reason(&old.boot).await,
            None => None,
        };
        let record = draft::first_record(agent, &uid, node.as_deref(), old.as_deref(), reset_reason);
        let notice =
            record.last_reset.as_ref().map(|why| FenceEvent::about(&record, Kind::Rebooted, 0, why.to_string()));
        self.write(lease.as_ref(), record).await?;
        notice.into_iter().for_each(|notice| world.announce(notice));
        Ok(())
    }

    /// An assumption has failed. The Lease is left as it is, and the node goes down if it still can.
    async fn found_fenced(&mut self, record: &Record) {
        let message = "this boot was proven to be over, yet it runs: its watchdog did not fire, or the machine was \
                       paused; reboot it, and test the watchdog";
        self.agent.world.announce(FenceEvent::about(record, Kind::RunningWhileFenced, 0, message.into()));
        self.order(Step::FoundFenced).await;
        (self.lease, self.free) = (None, true);
        self.rest(RENEWAL, RENEWAL);
    }
}
