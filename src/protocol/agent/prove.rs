//! Attending to one silent ward, until it speaks again or is failed over (rule 7).

use std::sync::Arc;
use std::time::Duration;

use super::super::command::Order;
use super::super::event::{FenceEvent, Kind};
use super::super::ids::{NodeName, Version, listed};
use super::super::proof::{SeenVersion, Tally};
use super::super::record::{Fence, Lease, NodeMode, Record, State};
use super::super::time::Backoff;
use super::{Agent, Api, ApiFailure, PATIENCE, RENEWAL, World};

/// How long a query waits for answers.
const ANSWER_WITHIN: Duration = Duration::from_secs(2);
/// How many queries in a row must lack guardians before operators are told.
const UNPROVABLE_AFTER: u32 = 2;

#[derive(Default)]
struct ProofTask {
    sighting: Option<SeenVersion>,
    /// Queries in a row that too few guardians answered.
    lacking: u32,
    /// The Lease version under which someone else's taint was reported.
    reported: Option<Version>,
}

pub(super) enum Next {
    Done,
    /// Look again at once.
    Now,
    Later,
}

impl<W: World> Agent<W> {
    pub(super) async fn attend(&self, name: &NodeName) {
        let (mut vigil, mut pause) = (ProofTask::default(), Backoff::default());
        let (mut timing, mut ripe) = (self.world.settings().terms.timing, None);
        let mut conflicts = 0;
        loop {
            let next = match self.world.lease(name).await {
                Ok(Some(lease)) => {
                    // Rule 11: a record of another version does not parse, and gives no work.
                    let Some(record) = lease.record.clone().filter(|record| self.is_guardian_of(record)) else {
                        return;
                    };
                    let sighting = SeenVersion::after(vigil.sighting.take(), &lease.version, self.world.now());
                    (timing, ripe) = (record.timing, Some(sighting.provable_at(&record)));
                    vigil.sighting = Some(sighting.clone());
                    self.look(&lease, &record, &sighting, &mut vigil).await
                }
                Ok(None) => return,
                Err(setback) => Err(setback),
            };
            match next {
                Ok(Next::Done) => return,
                Ok(Next::Now) => {
                    pause = Backoff::default();
                    continue;
                }
                // Guardians race to the same writes, and the loser carries on from the winner's.
                Err(ApiFailure::Conflict) if conflicts < 3 => {
                    conflicts += 1;
                    continue;
                }
                Ok(Next::Later) | Err(_) => conflicts = 0,
            }
            let now = self.world.now();
            let longest = if vigil.lacking > UNPROVABLE_AFTER { RENEWAL } else { timing.permit() / 3 };
            let later = now + pause.next(timing.heartbeat(), longest).max(Duration::from_millis(50));
            self.world.sleep_until(ripe.filter(|ripe| *ripe > now).map_or(later, |ripe| ripe.min(later))).await;
        }
    }

    pub(super) fn is_guardian_of(&self, record: &Record) -> bool {
        let me = self.view().node.as_ref().map(|node| node.uid.clone());
        let me = me.or_else(|| Some(self.report()?.identity.as_ref()?.uid.clone()));
        record.needs_guardians() && me.is_some_and(|me| record.guardians.includes(&me))
    }

    async fn look(&self, lease: &Lease, record: &Record, sighting: &SeenVersion, vigil: &mut ProofTask) -> Api<Next> {
        let Some(stance) = record.stance() else { return self.fail_over(lease, record, &mut vigil.reported).await };
        let Some(report) = self.report() else { return Ok(Next::Later) };
        let heard = report.heard(&record.ward());
        if heard.is_some_and(|heard| report.now < heard.missed_at()) {
            return Ok(Next::Done);
        }
        if self.world.now() < sighting.provable_at(record) {
            return Ok(Next::Later);
        }
        let Some(tally) = self.poll_guardians(record, sighting).await else { return Ok(Next::Later) };
        vigil.lacking = if !tally.proven() && tally.denied.is_empty() { vigil.lacking + 1 } else { 0 };
        if vigil.lacking == UNPROVABLE_AFTER {
            let message = format!(
                "the node is silent but is not tainted: a proof takes {} guardians, and only {} attested; no answer from {}. \
                 If you know that it is off, taint it by hand",
                tally.needed,
                listed(&tally.attested),
                listed(&tally.absent)
            );
            self.world.announce(FenceEvent::about(record, Kind::CannotProve, record.counter, message));
        }
        if !tally.proven() {
            return Ok(Next::Later);
        }
        if stance == NodeMode::Rehearsing {
            let message = format!(
                "armed, this node would have been tainted: it went silent; attested by {}",
                listed(&tally.attested)
            );
            self.world.announce(FenceEvent::about(record, Kind::WouldFence, record.counter, message));
            return Ok(Next::Done);
        }
        self.write_fenced(lease, record, tally).await?;
        Ok(Next::Now)
    }

    /// Sends one fresh query, and weighs its answers.
    async fn poll_guardians(&self, record: &Record, sighting: &SeenVersion) -> Option<Tally> {
        let ward = record.ward();
        let mut report = self.tell(Order::Query { ward: ward.clone(), guardians: record.guardians.clone() }).await?;
        let mut pause = Backoff::default();
        loop {
            let inquiry = report.queries.iter().find(|inquiry| inquiry.ward == ward)?;
            let tally = sighting.weigh(record, inquiry);
            if !tally.open() || report.now.since(inquiry.sent) > ANSWER_WITHIN {
                return Some(tally);
            }
            self.sleep(pause.next(Duration::from_millis(2), ANSWER_WITHIN / 4)).await;
            report = self.tell(Order::Report).await?;
        }
    }

    /// The compare-and-swap fails if the ward has written since, and with that write it has a permit.
    async fn write_fenced(&self, lease: &Lease, record: &Record, tally: Tally) -> Api<()> {
        let slots = self.world.ledger().await.map(|ledger| ledger.slots).unwrap_or_default();
        let slot = slots.iter().find(|slot| slot.uid == record.uid && slot.boot == record.boot);
        let fence = Fence {
            boot: record.boot.clone(),
            at: self.world.wall_clock(),
            requested: slot.map(|slot| slot.plea.ground),
            prover: self.me.name.clone(),
            attested: tally.attested,
            outcome: None,
        };
        let fenced = Record { state: State::Fenced, fence: Some(Arc::new(fence)), ..record.successor() };
        self.world.write_lease(Some(lease), fenced, PATIENCE).await.map(drop)
    }
}
