//! Looks after one pod: puts back what its NICs lack, and keeps its readiness gate true to them.
//!
//! Each round starts from the pod's record and the kernel. Between rounds it holds nothing of the pod's namespace.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, broadcast, watch};
use tokio::time::Instant;

use super::gate::{self, Finding};
use crate::cluster::pods::Pod;
use crate::cluster::readiness::Gate;
use crate::cluster::{Cluster, Failure};
use crate::config::Config;
use crate::nic::{self, Flaw, Nic, Place, Sandbox};
use crate::node::Records;
use crate::node::events::EventRecorder;
use crate::node::links::Links;
use crate::node::record::PodRecord;
use crate::node::sandbox;

/// The pause after a round. It doubles while rounds follow each other closely, as they do for a pod with `NET_ADMIN`
/// that keeps changing its routes, but leaves room to report a lost carrier within a second.
const REST: std::ops::Range<Duration> = Duration::from_millis(20)..Duration::from_millis(320);
/// The pause before a failed write or check is tried again.
const RETRY: Duration = Duration::from_secs(1);
/// The checks in a row that must fail before that closes the gate. One may be the agent's own passing trouble.
const FAILURES: u32 = 3;
/// How often a pod is looked at though nothing was heard. The kernel announces no change to the ARP settings.
const RESYNC: Duration = Duration::from_secs(60);
/// The most Events about one pod in that time.
const REPORTS: usize = 8;

/// What the tenders of a node share.
pub struct Shared {
    pub cluster: Cluster,
    pub events: EventRecorder,
    pub config: watch::Receiver<Arc<Config>>,
    pub records: Records,
    pub links: watch::Receiver<Option<Links>>,
    pub changes: broadcast::Sender<Place>,
    /// Turns to look at a pod.
    pub kernel: Semaphore,
    /// Turns to write to one.
    pub api: Semaphore,
}

pub struct NicReconciler {
    shared: Arc<Shared>,
    pod: watch::Receiver<Arc<Pod>>,
    config: watch::Receiver<Arc<Config>>,
    links: watch::Receiver<Option<Links>>,
    changes: broadcast::Receiver<Place>,
    /// A process that was in the sandbox last time.
    pid: Option<u32>,
    place: Option<Place>,
    setbacks: BTreeMap<String, Setback>,
    /// The last gate that was sent, and whether the API server confirmed it.
    sent: Option<(Gate, bool)>,
    reports: Vec<Instant>,
}

/// A failed repair. Undoing one changes the namespace too, so without a pause it would set off the next for ever.
struct Setback {
    flaw: Option<Flaw>,
    cause: String,
    pause: Duration,
    until: Instant,
}

impl NicReconciler {
    pub fn new(shared: Arc<Shared>, pod: watch::Receiver<Arc<Pod>>) -> Self {
        let (config, links, changes) = (shared.config.clone(), shared.links.clone(), shared.changes.subscribe());
        Self {
            shared,
            pod,
            config,
            links,
            changes,
            pid: None,
            place: None,
            setbacks: BTreeMap::new(),
            sent: None,
            reports: Vec::new(),
        }
    }

    /// Runs until the pod's sender is dropped.
    pub async fn run(mut self) {
        let (mut rest, mut failures) = (REST.start, 0u32);
        while self.pod.has_changed().is_ok() {
            let pod = self.pod.borrow_and_update().clone();
            let finding = self.examine(&pod).await.unwrap_or_else(Finding::Unknown);
            failures = if matches!(finding, Finding::Unknown(_)) { failures.saturating_add(1) } else { 0 };
            if let (Finding::Unknown(cause), FAILURES) = (&finding, failures) {
                self.report(&pod, "CheckFailed", format!("cannot check the pod's NICs: {cause}"));
            }
            let settled = !(1..FAILURES).contains(&failures) && self.publish(&pod, &finding).await && failures == 0;
            let ended = Instant::now();
            let retries = self.setbacks.values().map(|setback| setback.until).filter(|until| *until > ended);
            let due = retries.fold(ended + if settled { RESYNC } else { RETRY }, Instant::min);
            tokio::time::sleep(rest).await;
            let _ = tokio::time::timeout_at(due, self.news()).await;
            rest = if ended.elapsed() < rest * 2 { (rest * 2).min(REST.end) } else { REST.start };
        }
    }

    /// Waits until something that bears on this pod has changed.
    async fn news(&mut self) {
        let in_sandbox = async {
            // An error means that notices were lost.
            while self.changes.recv().await.is_ok_and(|place| place != Place::Unknown && Some(place) != self.place) {}
        };
        tokio::select! {
            _ = self.pod.changed() => {}
            () = in_sandbox => {}
            Ok(()) = self.config.changed() => self.setbacks.clear(),
            Ok(()) = self.links.changed() => self.setbacks.clear(),
        }
        // The round that follows sees the outcome of every notice so far.
        self.changes = self.changes.resubscribe();
    }

    async fn examine(&mut self, pod: &Pod) -> Result<Finding, String> {
        let shared = self.shared.clone();
        // Under this lock, `belay wait` cannot give up a duplicate address only for it to be put back here.
        let newest = shared.records.of(&pod.uid).lock_owned().await;
        let record = newest.clone().or_else(|| PodRecord::last_of(pod)).filter(|record| !record.planes.is_empty());
        let Some(PodRecord { sandbox, planes: nics, .. }) = record else { return Ok(Finding::NoPlanes) };
        let _turn = shared.kernel.acquire().await;
        let found = sandbox::find(pod, &sandbox, &mut self.pid).await;
        let found = found.map_err(|error| format!("cannot find the pod's sandbox: {error}"))?;
        let Some(sandbox) = found else { return Ok(Finding::SandboxGone) };
        self.place = Some(Place::of(&sandbox).await.map_err(|error| error.to_string())?);

        let inspect = async || nic::inspect(&sandbox, &nics).await.map_err(|error| error.to_string());
        let before = inspect().await?;
        self.setbacks.retain(|plane, _| nics.contains_key(plane));
        for (plane, nic) in nics.iter().filter(|_| !sandbox.is_host()) {
            self.repair(pod, &sandbox, (plane, nic), before.get(plane).copied()).await;
        }
        let after =
            if before.values().all(|flaw| *flaw == Flaw::NoCarrier) { before.clone() } else { inspect().await? };
        for (plane, flaw) in
            before.iter().filter(|(plane, flaw)| **flaw != Flaw::NoCarrier && !after.contains_key(*plane))
        {
            let message = format!("{}; it was put back", gate::describe(&nics, plane, *flaw));
            self.report(pod, "NicRestored", message);
        }
        let with_cause = |(plane, flaw): (String, Flaw)| {
            let setback = self.setbacks.get(&plane).filter(|setback| setback.flaw == Some(flaw));
            (plane, (flaw, setback.map(|setback| setback.cause.clone())))
        };
        let flaws = after.into_iter().map(with_cause).collect();
        Ok(Finding::Seen(nics, flaws))
    }

    /// Also for a NIC without a flaw, which may still lack a setting or one of its routes.
    async fn repair(&mut self, pod: &Pod, sandbox: &Sandbox, (plane, nic): (&str, &Nic), flaw: Option<Flaw>) {
        let earlier = self.setbacks.get(plane).filter(|setback| setback.flaw == flaw);
        if flaw == Some(Flaw::NoCarrier) || earlier.is_some_and(|setback| setback.until > Instant::now()) {
            return;
        }
        let pause = earlier.map_or(RETRY, |setback| (setback.pause * 2).min(RESYNC));
        let is_new = earlier.is_none();
        let (cluster, config) = (&self.shared.cluster, self.config.borrow().clone());
        let restore = async {
            let cluster = cluster.identity().await?;
            let (namespace, ips, annotations) = (pod.namespace.clone(), pod.ips.clone(), pod.annotations.clone());
            let pod = nic::Pod { namespace, ips, annotations };
            anyhow::Ok(nic::restore(sandbox, &config, cluster, &pod, (plane, nic)).await?)
        };
        match restore.await {
            Ok(()) => drop(self.setbacks.remove(plane)),
            Err(error) => {
                let cause = error.to_string();
                let cause = cause.strip_prefix(&format!("plane {plane}: ")).unwrap_or(&cause).to_owned();
                if let (Some(flaw), true) = (flaw, is_new) {
                    let message = format!("plane {plane}: {} {flaw}, and cannot be repaired: {cause}", nic.interface);
                    self.report(pod, "NicBroken", message);
                }
                self.setbacks.insert(plane.into(), Setback { flaw, cause, pause, until: Instant::now() + pause });
            }
        }
    }

    fn report(&mut self, pod: &Pod, reason: &str, message: String) {
        self.reports.retain(|at| at.elapsed() < RESYNC);
        // A pod that is being torn down loses its NICs by design.
        if self.reports.len() < REPORTS && !pod.terminating {
            self.reports.push(Instant::now());
            self.shared.events.report(pod, reason, &message);
        }
    }

    /// Writes the gate if that is needed, and says whether it now stands.
    async fn publish(&mut self, pod: &Pod, finding: &Finding) -> bool {
        let gate = gate::gate(finding, pod.readiness.initialized);
        // The watch may be behind, so what it shows counts only if nothing else was sent since.
        let seen = pod.readiness.gate.as_ref();
        let stands = seen == Some(&gate) && self.sent.as_ref().is_none_or(|(sent, done)| *done && *sent == gate);
        if stands || !pod.readiness.gated {
            return true;
        }
        let flipped = seen.is_none_or(|seen| seen.open != gate.open)
            || self.sent.as_ref().is_some_and(|(sent, _)| sent.open != gate.open);
        let _turn = self.shared.api.acquire().await;
        let result = self.shared.cluster.set_gate(pod, &gate, flipped).await;
        let failed_before = self.sent.replace((gate, result.is_ok())).is_some_and(|(_, done)| !done);
        match result {
            Ok(()) => true,
            Err(error) => {
                if !failed_before && error.failure != Failure::NotFound {
                    tracing::warn!("{error}");
                }
                false
            }
        }
    }
}
