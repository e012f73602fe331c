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

use super::super::command::{Report, WardStatus};
use super::super::ids::{NodeName, Ward};
use super::super::message::FenceRequest;
use super::super::time::{Backoff, Time};
use super::{Agent, PATIENCE, World};

const SWEEP_EVERY: Duration = Duration::from_secs(300);
/// When the Lease of a ward that only tried this guardian out is first read.
const FIRST_LOOK_AT_STRANGER: Duration = Duration::from_secs(16);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Case {
    Silence(NodeName),
    FenceRequest(Ward),
}

impl<W: World> Agent<W> {
    pub(super) async fn guard(&self) {
        let swept = RefCell::new(Vec::new());
        join(self.sweep(&swept), self.dispatch(&swept)).await;
    }

    async fn dispatch(&self, swept: &RefCell<Vec<NodeName>>) {
        let mut work = FuturesUnordered::new();
        let mut open = BTreeSet::new();
        let mut looked = BTreeMap::new();
        loop {
            if work.is_empty() {
                self.next_pulse().await;
            } else if let Either::Right((Some(closed), _)) = select(pin!(self.next_pulse()), work.next()).await {
                open.remove(&closed);
                continue;
            }
            let Some(report) = self.report().filter(|report| report.identity.is_some()) else { continue };
            looked.retain(|ward, _| report.heard(ward).is_some_and(|heard| report.now >= heard.missed_at()));
            let mut start = |case: Case, plea: Option<FenceRequest>| {
                let new = open.insert(case.clone());
                if new {
                    work.push(self.handle(case, plea));
                }
                new
            };
            for name in swept.take() {
                start(Case::Silence(name), None);
            }
            for heard in &report.wards {
                if worth_a_look(heard, &report, looked.get(&heard.ward)) {
                    if start(Case::Silence(heard.ward.name.clone()), None) {
                        looked.insert(heard.ward.clone(), report.now);
                    }
                } else if heard.plea.is_some() && heard.enlisted && report.now < heard.missed_at() {
                    start(Case::FenceRequest(heard.ward.clone()), heard.plea);
                }
            }
        }
    }

    async fn handle(&self, case: Case, plea: Option<FenceRequest>) -> Case {
        match (&case, plea) {
            (Case::FenceRequest(ward), Some(plea)) => self.judge(ward, plea).await,
            (Case::FenceRequest(_), None) => {}
            (Case::Silence(name), _) => self.attend(name).await,
        }
        case
    }

    async fn sweep(&self, swept: &RefCell<Vec<NodeName>>) {
        let (mut last, mut pause) = (None, Backoff::default());
        loop {
            self.next_pulse().await;
            let Some(report) = self.report() else { continue };
            let fresh =
                last.is_some_and(|(session, at)| session == report.session && report.now.since(at) < SWEEP_EVERY);
            let Some(me) = report.identity.as_ref().filter(|_| !fresh) else { continue };
            let Ok(records) = self.world.ward_leases(&me.uid).await else {
                self.sleep(pause.next(Duration::from_secs(1), PATIENCE * 2)).await;
                continue;
            };
            swept.borrow_mut().extend(records.iter().filter(|record| record.needs_guardians()).map(|r| r.node.clone()));
            (last, pause) = (Some((report.session, report.now)), Backoff::default());
        }
    }
}

/// A write that the ward sent before it went silent may land late and name this guardian after all.
/// So a Lease that gave no work is read again each time the silence has grown fourfold.
fn worth_a_look(heard: &WardStatus, report: &Report, looked: Option<&Time>) -> bool {
    let due = match looked {
        Some(looked) => heard.answered + looked.since(heard.answered) * 4,
        None if heard.enlisted => heard.missed_at(),
        None => heard.answered + FIRST_LOOK_AT_STRANGER,
    };
    report.now >= due.max(heard.missed_at())
}
