//! Asking to be fenced, and giving back the slot that a request took (rule 9).

use std::time::Duration;

use futures::future::join3;

use crate::protocol::agent::Agent;
use crate::protocol::budget::Slot;
use crate::protocol::command::{Command, WatchdogState};
use crate::protocol::message::{FenceReason, FenceRequest};
use crate::protocol::node::{Edit, Node, Taint};
use crate::protocol::patience::USUAL_DEADLINE;
use crate::protocol::time::Time;
use crate::protocol::world::{Api, Base, BudgetApi, NodeApi};

/// How long a fault lasts before the node asks to be fenced. The guardian then takes its own time.
const LOST_API_FOR: Duration = Duration::from_secs(2);
const DEAD_KUBELET_FOR: Duration = Duration::from_secs(10);
/// The kubelet has waited 30 s itself before it reports this.
const DEAD_RUNTIME_FOR: Duration = Duration::from_secs(30);

/// Since when something has been true without a break.
#[derive(Default)]
struct Streak(Option<Time>);

impl Streak {
    fn lasted(&mut self, holds: bool, now: Time, span: Duration) -> bool {
        self.0 = holds.then(|| self.0.unwrap_or(now));
        self.0.is_some_and(|since| now.since(since) >= span)
    }
}

impl<W: Base + NodeApi + BudgetApi> Agent<W> {
    pub(crate) async fn request_fences(&self) {
        join3(self.maintain_request(), self.drop_requests(), self.return_slots()).await;
    }

    async fn maintain_request(&self) {
        let [mut kubelet, mut runtime] = <[Streak; 2]>::default();
        let mut made = None;
        loop {
            self.next_tick().await;
            let Some(report) = self.report() else { continue };
            let (now, settings) = (self.world.now(), self.world.settings());
            let (node, failing) = (self.view().node.clone(), self.view().lease.writes.failing_since);
            let requested = node.as_ref().is_some_and(|node| self.is_requested(node));
            let runtime_down = node.is_some_and(|node| node.runtime_down);
            let reasons = [
                (FenceReason::Operator, requested),
                (FenceReason::LostApi, failing.is_some_and(|since| now.since(since) >= LOST_API_FOR)),
                (
                    FenceReason::DeadKubelet,
                    kubelet.lasted(settings.on_dead_kubelet && self.world.kubelet_down(), now, DEAD_KUBELET_FOR),
                ),
                (
                    FenceReason::DeadRuntime,
                    runtime.lasted(settings.on_dead_runtime && runtime_down, now, DEAD_RUNTIME_FOR),
                ),
            ];
            let may = !self.view().stopping && (report.watchdog == WatchdogState::Armed || report.observing);
            let reason = reasons.into_iter().find(|(_, holds)| may && *holds).map(|(reason, _)| reason);
            if let Some(old) = std::mem::replace(&mut made, reason).filter(|old| Some(*old) != reason) {
                self.command_keeper(Command::WithdrawRequest(old)).await;
            }
            if let Some(reason) = reason {
                self.command_keeper(Command::RequestFence(reason)).await;
            }
        }
    }

    fn is_requested(&self, node: &Node) -> bool {
        node.fence_request.as_ref().is_some_and(|request| request.stands(&self.me.boot, self.world.now()))
    }

    /// Removes an operator's request once it is stale, or about another boot.
    async fn drop_requests(&self) {
        loop {
            self.next_tick().await;
            let node = self.view().node.clone().filter(|node| node.fence_request.is_some());
            if let Some(node) = node.filter(|node| !self.is_requested(node)) {
                let _ = self
                    .edit_own(&node, |fresh| (fresh.fence_request == node.fence_request).then_some(Edit::DropRequest))
                    .await;
                self.sleep(Duration::from_secs(1)).await;
            }
        }
    }

    /// Looks at the budget once the node has joined, and after each fence request that came to nothing.
    async fn return_slots(&self) {
        // A guardian's write for a fence request that has ended can land until the API server gives up on it.
        const LATE_WRITE: Duration = Duration::from_secs(70);
        let now = self.world.now();
        let (mut looks, mut requested) = (vec![now + LATE_WRITE, now], None::<FenceRequest>);
        loop {
            self.next_tick().await;
            let Some(report) = self.report() else { continue };
            if std::mem::replace(&mut requested, report.request).is_some_and(|old| Some(old) != report.request) {
                looks = vec![report.now + LATE_WRITE, report.now];
            }
            let joined = self.view().node.as_ref().is_some_and(|node| !matches!(node.taint, Taint::Ours(_)));
            if joined && looks.last().is_some_and(|at| report.now >= *at) {
                match self.return_slot().await {
                    Ok(true) => drop(looks.pop()),
                    Ok(false) | Err(_) => self.sleep(USUAL_DEADLINE).await,
                }
            }
        }
    }

    async fn return_slot(&self) -> Api<bool> {
        let budget = self.world.budget().await?;
        if budget.slots.iter().all(|slot| slot.node != self.me.name) {
            return Ok(true);
        }
        // The report is taken after the read: a request that has ended by then can never be granted.
        let Some(report) = self.command_keeper(Command::Report).await else { return Ok(false) };
        let current =
            |slot: &Slot| report.request == Some(slot.request) || matches!(report.watchdog, WatchdogState::Halted(_));
        let keep = |slot: &&Slot| slot.node != self.me.name || (slot.boot == self.me.boot && current(slot));
        let slots: Vec<_> = budget.slots.iter().filter(keep).cloned().collect();
        if slots.len() < budget.slots.len() {
            self.world.write_budget(&budget, slots).await?;
        }
        Ok(true)
    }
}
