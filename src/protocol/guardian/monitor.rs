//! Noticing which wards need this guardian.
//!
//! No Lease is watched. While a ward heartbeats, it costs the API nothing here; its Lease is read once
//! it goes silent. A rare sweep finds the wards that went silent before this keeper could hear them.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use futures::future::{Either, join, select};
use futures::stream::FuturesUnordered;

use crate::protocol::agent::Agent;
use crate::protocol::command::{Report, WardStatus};
use crate::protocol::ids::{NodeName, Session, Ward};
use crate::protocol::message::FenceRequest;
use crate::protocol::patience::USUAL_DEADLINE;
use crate::protocol::record::Record;
use crate::protocol::time::{Backoff, Time};
use crate::protocol::world::{Base, BudgetApi, LeaseApi, NodeApi, PodApi};

const SWEEP_EVERY: Duration = Duration::from_secs(300);
/// A ward may arm on a promise of the keeper's previous run, and die before the new run hears it. Its write can land
/// after the first sweep, until the API server gives up on it. So the second sweep comes this soon.
const SECOND_SWEEP: Duration = Duration::from_secs(75);
/// When the Lease of a ward that only probed this guardian is first read.
const FIRST_READ_AFTER_PROBE: Duration = Duration::from_secs(16);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Task {
    Silence(NodeName),
    FenceRequest(Ward),
}

impl<W: Base + NodeApi + LeaseApi + PodApi + BudgetApi> Agent<W> {
    pub(crate) async fn monitor_wards(&self) {
        let swept = RefCell::new(Vec::new());
        join(self.sweep(&swept), self.dispatch(&swept)).await;
    }

    async fn dispatch(&self, swept: &RefCell<Vec<NodeName>>) {
        let mut work = FuturesUnordered::new();
        let mut open = BTreeSet::new();
        let mut looked = BTreeMap::new();
        loop {
            if work.is_empty() {
                self.next_tick().await;
            } else if let Either::Right((Some(closed), _)) = select(pin!(self.next_tick()), work.next()).await {
                open.remove(&closed);
                continue;
            }
            let Some(report) = self.report().filter(|report| report.identity.is_some()) else { continue };
            looked.retain(|ward, _| report.heard(ward).is_some_and(|heard| !heard.is_on_time(report.now)));
            let mut start = |task: Task, request: Option<FenceRequest>| {
                let new = open.insert(task.clone());
                if new {
                    work.push(self.handle(task, request));
                }
                new
            };
            for name in swept.take() {
                start(Task::Silence(name), None);
            }
            // Those probes would cost half as many reads as the failovers. A sweep finds a ward that needed one.
            let skips_probes = self.is_aftermath();
            for heard in report.wards.iter().filter(|heard| heard.selected || !skips_probes) {
                if is_lease_read_due(heard, &report, looked.get(&heard.ward)) {
                    if start(Task::Silence(heard.ward.name.clone()), None) {
                        looked.insert(heard.ward.clone(), report.now);
                    }
                } else if heard.request.is_some() && heard.selected && heard.is_on_time(report.now) {
                    start(Task::FenceRequest(heard.ward.clone()), heard.request);
                }
            }
        }
    }

    async fn handle(&self, task: Task, request: Option<FenceRequest>) -> Task {
        match (&task, request) {
            (Task::FenceRequest(ward), Some(request)) => self.handle_request(ward, request).await,
            (Task::FenceRequest(_), None) => {}
            (Task::Silence(name), _) => self.watch_silent_ward(name).await,
        }
        task
    }

    async fn sweep(&self, swept: &RefCell<Vec<NodeName>>) {
        let (mut next, mut pause) = (None::<(Session, Time)>, Backoff::default());
        loop {
            self.next_tick().await;
            let Some(report) = self.report() else { continue };
            let due = next.filter(|(session, _)| *session == report.session).map(|(_, at)| at);
            let fresh = due.is_some_and(|at| report.now < at);
            let Some(me) = report.identity.as_ref().filter(|_| !fresh) else { continue };
            let Ok(records) = self.world.ward_leases(&me.uid).await else {
                self.sleep(pause.next(Duration::from_secs(1), USUAL_DEADLINE * 2)).await;
                continue;
            };
            let is_well = |record: &Record| record.mode().is_some() && report.hears(&record.ward());
            let unwell = records.iter().filter(|record| record.needs_guardians() && !is_well(record));
            swept.borrow_mut().extend(unwell.map(|record| record.node.clone()));
            for record in records.iter().filter(|record| record.has_failed_over()) {
                self.tell_keeper_of_fence(record).await;
            }
            let wait = if due.is_some() { SWEEP_EVERY } else { SECOND_SWEEP };
            (next, pause) = (Some((report.session, report.now + wait)), Backoff::default());
        }
    }
}

/// A write that the ward sent before it went silent may land late and name this guardian after all.
/// So a Lease that gave no work is read again each time the silence has grown fourfold.
fn is_lease_read_due(heard: &WardStatus, report: &Report, looked: Option<&Time>) -> bool {
    let due = match looked {
        Some(looked) => heard.answered + looked.since(heard.answered) * 4,
        None if heard.selected => heard.missed_at(),
        None => heard.answered + FIRST_READ_AFTER_PROBE,
    };
    report.now >= due.max(heard.missed_at())
}
