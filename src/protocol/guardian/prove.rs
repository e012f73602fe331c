//! Watching one silent ward, until it speaks again or is failed over (rule 7).

use std::sync::Arc;
use std::time::Duration;

use crate::protocol::agent::{Agent, RENEWAL};
use crate::protocol::command::Command;
use crate::protocol::event::{EventReason, FenceEvent};
use crate::protocol::failover::{Evictor, Failover, Next};
use crate::protocol::ids::{NodeName, listed};
use crate::protocol::proof::{Attestations, SeenVersion};
use crate::protocol::record::{Fence, Lease, NodeMode, Record, State};
use crate::protocol::time::{Backoff, SHORTEST_ISOLATION, Time};
use crate::protocol::world::{Api, ApiFailure, Base, BudgetApi, LeaseApi, NodeApi, PodApi};

/// How long a query waits for answers.
const ANSWER_WITHIN: Duration = Duration::from_secs(2);
/// How many queries in a row must lack guardians before operators are told.
const UNPROVABLE_AFTER: u32 = 2;

#[derive(Default)]
struct ProofTask {
    read: Option<Arc<Record>>,
    seen: Option<SeenVersion>,
    /// Queries in a row that too few guardians answered.
    lacking: u32,
    failover: Option<Failover>,
}

impl ProofTask {
    fn provable_at(&self) -> Option<Time> {
        Some(self.seen.as_ref()?.provable_at(self.read.as_ref()?))
    }
}

impl<W: Base + NodeApi + LeaseApi + PodApi + BudgetApi> Agent<W> {
    pub(super) async fn watch_silent_ward(&self, name: &NodeName) {
        let (mut task, mut pause) = (ProofTask::default(), Backoff::default());
        let (mut conflicts, mut failing_since, mut turn) = (0, None, None);
        self.await_own_guardians(name).await;
        loop {
            turn = turn.or_else(|| self.turn_of(name));
            if let Some(turn) = turn {
                let to_prove = task.read.as_ref().filter(|it| it.mode().is_some()).zip(task.provable_at());
                let to_prove = to_prove.map(|(record, provable)| turn.to_prove(record, &self.me.name).max(provable));
                self.await_turn(name, to_prove.unwrap_or(turn.0)).await;
            }
            let since = *failing_since.get_or_insert(self.world.now());
            let next = match self.world.lease(name).await {
                Ok(Some(lease)) => {
                    failing_since = None;
                    if let Some(record) = lease.record.as_ref().filter(|record| record.has_failed_over()) {
                        self.tell_keeper_of_fence(record).await;
                    }
                    // Rule 11: a Lease of another version has no record, and gives no work.
                    let Some(record) = lease.record.clone().filter(|record| self.is_guardian_of(record)) else {
                        return;
                    };
                    let seen = SeenVersion::after(task.seen.take(), &lease.version, self.world.now());
                    (task.seen, task.read) = (Some(seen.clone()), Some(record.clone()));
                    self.try_to_prove(&lease, &record, &seen, &mut task).await
                }
                Ok(None) => return,
                Err(failure) => {
                    // Rule 17: with neither the API server nor its own guardians, this node is the one that is cut off.
                    let lasting = self.world.now().since(since) >= SHORTEST_ISOLATION;
                    if lasting && self.report().is_some_and(|report| report.unanswered()) {
                        task.seen = None;
                    }
                    Err(failure)
                }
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
            let timing = task.read.as_ref().map_or(self.world.settings().params.timing, |record| record.timing);
            let held_up = task.failover.as_ref().is_some_and(|failover| failover.held_up);
            let longest = if task.lacking > UNPROVABLE_AFTER || held_up { RENEWAL } else { timing.permit() / 3 };
            let later = now + pause.next(timing.heartbeat(), longest).max(Duration::from_millis(50));
            let provable = task.provable_at().filter(|provable| *provable > now);
            self.world.sleep_until(provable.map_or(later, |provable| provable.min(later))).await;
        }
    }

    async fn try_to_prove(
        &self,
        lease: &Lease,
        record: &Record,
        seen: &SeenVersion,
        task: &mut ProofTask,
    ) -> Api<Next> {
        let Some(mode) = record.mode() else {
            let evictor = Evictor { world: &self.world, name: &self.me.name };
            return evictor.fail_over(lease, record, &mut task.failover, self.tell_keeper_of_fence(record)).await;
        };
        let Some(report) = self.report() else { return Ok(Next::Later) };
        if report.hears(&record.ward()) {
            return Ok(Next::Done);
        }
        if self.world.now() < seen.provable_at(record) {
            return Ok(Next::Later);
        }
        let Some(attestations) = self.poll_guardians(record, seen).await else { return Ok(Next::Later) };
        task.lacking = if !attestations.proven() && attestations.denied.is_empty() { task.lacking + 1 } else { 0 };
        if task.lacking == UNPROVABLE_AFTER {
            let message = format!(
                "the node is silent but is not tainted: a proof takes {} guardians, and only {} attested; no answer from {}. \
                 If you know that it is off, taint it by hand",
                attestations.needed,
                listed(&attestations.attested),
                listed(&attestations.absent)
            );
            self.world.announce(FenceEvent::about(record, EventReason::CannotProve, record.counter, message));
        }
        if !attestations.proven() {
            return Ok(Next::Later);
        }
        if mode == NodeMode::Observing {
            let message = format!(
                "armed, this node would have been tainted: it went silent; attested by {}",
                listed(&attestations.attested)
            );
            self.world.announce(FenceEvent::about(record, EventReason::WouldFence, record.counter, message));
            return Ok(Next::Done);
        }
        self.write_fenced(lease, record, attestations).await?;
        Ok(Next::Now)
    }

    /// Sends one fresh query, and weighs its answers.
    async fn poll_guardians(&self, record: &Record, seen: &SeenVersion) -> Option<Attestations> {
        let ward = record.ward();
        let mut report =
            self.command_keeper(Command::Query { ward: ward.clone(), guardians: record.guardians.clone() }).await?;
        let mut pause = Backoff::default();
        loop {
            let query = report.queries.iter().find(|query| query.ward == ward)?;
            let attestations = seen.count_attestations(record, query);
            if !attestations.open() || report.now.since(query.sent) > ANSWER_WITHIN {
                return Some(attestations);
            }
            self.sleep(pause.next(Duration::from_millis(2), ANSWER_WITHIN / 4)).await;
            report = self.command_keeper(Command::Report).await?;
        }
    }

    /// The compare-and-swap fails if the ward has written since, and with that write it has a permit.
    async fn write_fenced(&self, lease: &Lease, record: &Record, attestations: Attestations) -> Api<()> {
        let slots = self.world.budget().await.map(|budget| budget.slots).unwrap_or_default();
        let slot = slots.iter().find(|slot| slot.uid == record.uid && slot.boot == record.boot);
        let fence = Fence {
            boot: record.boot.clone(),
            at: humantime::format_rfc3339_millis(self.world.wall_clock()).to_string(),
            requested: slot.map(|slot| slot.request.reason),
            prover: self.me.name.clone(),
            attested: attestations.attested,
            job: None,
            outcome: None,
            remaining: None,
        };
        let fenced = Record { state: State::Fenced, fence: Some(Arc::new(fence)), ..record.successor() };
        self.world.write_lease(Some(lease), fenced, None).await.map(drop)
    }
}
