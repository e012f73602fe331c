//! Judging a ward's plea to be fenced (rule 9).

use std::time::Duration;

use super::super::budget::{BudgetSlots, Slot, Standstill};
use super::super::command::Order;
use super::super::event::{FenceEvent, Kind};
use super::super::ids::Ward;
use super::super::message::{FenceReason, FenceRequest};
use super::super::record::{NodeMode, Record};
use super::{Agent, Api, ApiFailure, World};

const LOOK_EVERY: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Undecided,
    NoSlot,
    /// Granted, or reported in observe mode.
    Upheld,
}

impl<W: World> Agent<W> {
    /// Returns when the ward no longer makes this plea.
    pub(super) async fn judge(&self, ward: &Ward, plea: FenceRequest) {
        let session = self.report().map(|report| report.session);
        let (mut standstill, mut verdict) = (Standstill::default(), Verdict::Undecided);
        while self.report().is_some_and(|report| {
            let heard = report.heard(ward).filter(|heard| report.now.since(heard.answered) < heard.every * 10);
            Some(report.session) == session && heard.is_some_and(|heard| heard.plea == Some(plea))
        }) {
            // When the API is down for all, all plead. A guardian that cannot write has nothing to ask.
            if verdict != Verdict::Upheld && self.view().writes.failing_since.is_none() {
                match self.weigh_plea(ward, plea, &mut standstill, verdict).await {
                    Ok(new) => verdict = new,
                    Err(ApiFailure::Conflict) => {}
                    Err(ApiFailure::Unknown(_)) => standstill = Standstill::default(),
                }
            }
            self.sleep(LOOK_EVERY).await;
        }
    }

    async fn weigh_plea(
        &self,
        ward: &Ward,
        plea: FenceRequest,
        standstill: &mut Standstill,
        last: Verdict,
    ) -> Api<Verdict> {
        let founded = match plea.ground {
            FenceReason::Operator => true,
            FenceReason::DeadRuntime => self.world.node(&ward.name).await?.is_some_and(|node| node.runtime_down),
            // The ward's own word is not enough: its agent may only have a bad credential.
            FenceReason::LostApi | FenceReason::DeadKubelet => {
                let writes = self.view().writes;
                let version = self.world.kubelet_lease(&ward.name).await?;
                standstill.observe(version, writes, self.world.now())
            }
        };
        if !founded {
            return Ok(Verdict::Undecided);
        }
        let record = self.world.lease(&ward.name).await?.and_then(|lease| lease.record);
        let Some(record) = record.filter(|record| record.boot == ward.boot && self.is_guardian_of(record)) else {
            return Ok(Verdict::Undecided);
        };
        let announce = |kind, message| self.world.announce(FenceEvent::about(&record, kind, plea.id.0, message));
        let ground = plea.ground;
        match record.stance() {
            Some(NodeMode::Rehearsing) => {
                announce(
                    Kind::WouldFence,
                    format!("armed, and within the budget, this node would have been fenced: {ground}"),
                );
            }
            Some(NodeMode::Armed) => match self.take_slot(&record, plea).await? {
                Ok(()) => {
                    if self.tell(Order::Grant { ward: ward.clone(), plea: plea.id }).await.is_none() {
                        return Ok(Verdict::Undecided);
                    }
                    announce(Kind::FenceGranted, format!("the node may reset itself, because {ground}"));
                }
                Err(limit) => {
                    if last != Verdict::NoSlot {
                        let spent =
                            format!("the budget of {limit} (fencing.budget) is spent until a fenced node rejoins");
                        announce(
                            Kind::FenceRefused,
                            format!("the node asks to be fenced because {ground}, but {spent}"),
                        );
                    }
                    return Ok(Verdict::NoSlot);
                }
            },
            Some(NodeMode::Unarmed) | None => return Ok(Verdict::Undecided),
        }
        Ok(Verdict::Upheld)
    }

    /// Takes a slot for this plea, or gives the limit that is reached.
    async fn take_slot(&self, record: &Record, plea: FenceRequest) -> Api<Result<(), u32>> {
        let slot = Slot { node: record.node.clone(), uid: record.uid.clone(), boot: record.boot.clone(), plea };
        let mut ledger = self.world.ledger().await?;
        if ledger.slots.contains(&slot) {
            return Ok(Ok(()));
        }
        let limit = self.world.settings().budget.slots(self.world.count_nodes().await?);
        if !ledger.has_room_for(&slot.uid, limit) {
            self.forget_deleted_nodes(&mut ledger).await?;
        }
        if !ledger.has_room_for(&slot.uid, limit) {
            return Ok(Err(limit));
        }
        let earlier = |old: &Slot| old.uid == slot.uid && old.boot == slot.boot && old.plea.id < plea.id;
        let mut slots: Vec<_> = ledger.slots.iter().filter(|old| !earlier(old)).cloned().collect();
        slots.push(slot);
        self.world.write_ledger(&ledger, slots).await.map(Ok)
    }

    /// A deleted Node never rejoins to give its slot back. Each look checks a few, in turn.
    async fn forget_deleted_nodes(&self, ledger: &mut BudgetSlots) -> Api<()> {
        const AT_ONCE: usize = 4;
        let turn = (self.world.now().0 / LOOK_EVERY.as_nanos() as u64) as usize * AT_ONCE;
        let count = ledger.slots.len();
        let checked: Vec<_> =
            ledger.slots.iter().cycle().skip(turn % count.max(1)).take(count.min(AT_ONCE)).cloned().collect();
        for slot in checked {
            if self.world.node(&slot.node).await?.is_none_or(|node| node.uid != slot.uid) {
                ledger.slots.retain(|other| other.uid != slot.uid);
            }
        }
        Ok(())
    }
}
