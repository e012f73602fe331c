//! Arming, renewing and disarming, once the Lease is this boot's.

use std::sync::Arc;
use std::time::Duration;

use super::{Action, Facts, Knowledge, LeaseWriter, OwnLease, Pause, State, Transition};
use crate::protocol::agent::RENEWAL;
use crate::protocol::command::{LeaseStep, Report, WatchdogState};
use crate::protocol::event::{EventReason, FenceEvent};
use crate::protocol::patience::USUAL_DEADLINE;
use crate::protocol::record::{self, Lease, NodeMode, Record};
use crate::protocol::time::Time;
use crate::protocol::unarmed::UnarmedReason;
use crate::protocol::ward::desired_state::{DesiredState, desired_state};
use crate::protocol::ward::next_record::NextRecord;

/// Outlasts the 10 s for which the API server waits by default for an admission webhook, whose pods may be sealed too.
const DEADLINE_WHILE_SEALED: Duration = Duration::from_secs(12);

impl LeaseWriter {
    pub(super) fn review(&mut self, facts: &Facts) -> Transition {
        let (Knowledge::Unconfirmed(own) | Knowledge::Confirmed(own, _)) = &self.knowledge else {
            return Some((State::Reading, Action::ReadLease));
        };
        let own = own.clone();
        if own.mode.is_none() {
            return self.found_fenced(facts, own);
        }
        let (desired, params) = (self.desired_state(facts, &own), &facts.settings.params);
        // A device that has only just appeared must first be looked at, since it may take the node's own consent.
        let missing = facts.machine.hardware.is_some_and(|hardware| hardware.watchdog_missing);
        let refused =
            self.refused.as_ref().is_some_and(|(refused, until)| refused == params && (facts.now < *until || missing));
        if desired == DesiredState::StartWatchdog && matches!(self.knowledge, Knowledge::Confirmed(..)) && !refused {
            if facts.view.report().is_some_and(|report| !report.watchdog.is_bound()) {
                self.armed_on = Some(own.lease.version.uid.clone());
            }
            let state = State::StartingWatchdog { own, params: params.clone(), sent: facts.now };
            return Some((state, self.command(facts, LeaseStep::Arm(params.clone()))));
        }
        self.prepare_write(facts, own, desired)
    }

    pub(super) fn desired_state(&mut self, facts: &Facts, own: &OwnLease) -> DesiredState {
        // A sealed node sends no heartbeats, so that time says nothing about its guardians.
        let answered = |report: &Report| if report.is_sealed() { Some(report.now) } else { report.promised };
        self.guarded = self.guarded.max(facts.view.report().and_then(answered).unwrap_or_default());
        match desired_state(facts, &own.record, self.guarded) {
            // One write may only have waited for the network. A disarming needs no haste, and lifts the seal too.
            DesiredState::Armed | DesiredState::Unchanged if self.late_writes >= 2 => {
                DesiredState::Unarmed(UnarmedReason::SlowApi)
            }
            desired => desired,
        }
    }

    pub(super) fn prepare_write(&mut self, facts: &Facts, own: OwnLease, desired: DesiredState) -> Transition {
        let next = NextRecord::new(facts, &own.record, desired, self.started);
        let unchanged = matches!(&self.knowledge, Knowledge::Confirmed(_, Some(written)) if *written == next);
        let renewed = self.status.writes.last_sent.is_some_and(|sent| facts.now < sent + self.write_interval(facts));
        if unchanged && renewed && facts.view.report().is_none_or(|report| own.is_known_to(report)) {
            return None;
        }
        // Rules 3b and 4: the keeper is bound before the write is sent.
        let binds_keeper = own.mode != Some(NodeMode::Armed) || next.guardians != own.record.guardians;
        if next.mode == NodeMode::Armed && binds_keeper {
            let action = self.command(facts, LeaseStep::Propose(next.guardians.clone()));
            return Some((State::Proposing { own, next }, action));
        }
        self.write_next(facts, own, next)
    }

    pub(super) fn proposed(
        &mut self,
        facts: &Facts,
        own: OwnLease,
        mut next: NextRecord,
        report: Option<Arc<Report>>,
    ) -> Transition {
        let is_bound = |report: &Arc<Report>| {
            let speaks_for_me = report.identity.as_ref().is_some_and(|identity| identity.ward == self.me);
            report.watchdog == WatchdogState::Armed
                && report.saved
                && speaks_for_me
                && report.sets.contains(&next.guardians)
        };
        match report.filter(is_bound) {
            Some(report) => next.timing = report.timing,
            None if own.mode == Some(NodeMode::Armed) => next.guardians = own.record.guardians.clone(),
            None => {
                next = NextRecord::new(facts, &own.record, DesiredState::Unarmed(UnarmedReason::Rearming), self.started)
            }
        }
        self.write_next(facts, own, next)
    }

    fn write_next(&mut self, facts: &Facts, own: OwnLease, next: NextRecord) -> Transition {
        let (record, event) = (next.apply(&own.record, facts.now), next.event(facts, &own.record));
        self.knowledge = Knowledge::Unconfirmed(own.clone());
        self.write(facts, Some(own.lease), record, Some(next), event)
    }

    pub(super) fn write(
        &mut self,
        facts: &Facts,
        old: Option<Lease>,
        record: Record,
        next: Option<NextRecord>,
        event: Option<FenceEvent>,
    ) -> Transition {
        self.may_be_armed |= record.state == record::State::Armed;
        self.status.surely_unarmed &= !self.may_be_armed;
        // An answer that comes later than this gives no permit, so a new connection is the better bet.
        let useful = record.timing.permit().saturating_sub(record.timing.watchdog());
        let deadline = match facts.view.report() {
            Some(report) if report.has_lapsed() => Some(DEADLINE_WHILE_SEALED),
            _ if record.mode() != Some(NodeMode::Unarmed) => Some(useful.min(USUAL_DEADLINE)),
            Some(report) if !report.watchdog.is_bound() => None,
            _ => Some(USUAL_DEADLINE),
        };
        // Rule 1: a permit counts from `sent`, which is no later than the write leaves.
        let state = State::Writing { record: Arc::new(record.clone()), sent: facts.now, next, event };
        Some((state, Action::WriteLease { old, record: Box::new(record), deadline }))
    }

    /// Rule 3c: apart from a Lease that is gone, only this releases the keeper.
    pub(super) fn commit(&mut self, facts: &Facts, own: OwnLease, sent: Time, next: Option<NextRecord>) -> Transition {
        let (mode, record) = (own.mode.unwrap_or(NodeMode::Unarmed), own.record.clone());
        // An earlier agent may have started the watchdog. A node arms only while its guardians answer, so before any proof.
        if mode == NodeMode::Armed {
            self.armed_on = Some(own.lease.version.uid.clone());
        }
        let unfenced = self.armed_on.as_ref() == Some(&own.lease.version.uid);
        let (guardians, timing) = (record.guardians.clone(), record.timing);
        let step = LeaseStep::Committed { sent, mode, guardians, timing, unfenced };
        let state = State::Committing { first_write: next.is_none() };
        self.knowledge = Knowledge::Confirmed(own, next);
        self.may_be_armed = mode == NodeMode::Armed;
        (self.status.surely_unarmed, self.withdrawn) = (!self.may_be_armed, false);
        self.pause = Pause::default();
        self.status.writes.succeeded(sent, facts.now);
        let late = facts.now + record.timing.watchdog() > sent + record.timing.permit();
        let in_vain = mode == NodeMode::Armed && late && facts.view.report().is_some_and(Report::has_lapsed);
        self.late_writes = if in_vain { self.late_writes + 1 } else { 0 };
        (self.status.record, self.status.api_error) = (Some(record), None);
        Some((state, self.command(facts, step)))
    }

    /// Rule 16: the Lease is left as it is, and the node goes down if it still can.
    fn found_fenced(&mut self, facts: &Facts, own: OwnLease) -> Transition {
        self.armed_on = None;
        let report = facts.view.report();
        if report.is_some_and(|report| !report.watchdog.is_bound()) {
            // Rule 3i: a node that has withdrawn cannot have been tainted, so the proof is void. So is one about a
            // Node that is gone.
            match &facts.view.node {
                Some(node) if node.shows_withdrawn(&self.me.boot) || node.uid != own.record.uid => {
                    return self.take_over(facts, Some(own.lease));
                }
                None if facts.now.since(self.started) < RENEWAL && !facts.view.stopping => return None,
                _ => {}
            }
        }
        if report.is_some_and(|report| !report.is_sealed()) {
            let message = "this boot was proven to be over, yet it runs: its watchdog did not fire, or the machine was \
                           paused; reboot it, and test the watchdog";
            self.events.push(FenceEvent::about(&own.record, EventReason::RunningWhileFenced, 0, message.into()));
        }
        Some((State::Halting, self.command(facts, LeaseStep::FoundFenced)))
    }
}
