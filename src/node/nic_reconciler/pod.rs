//! Reconciles one pod: checks its NICs, and puts back what they lack.
//!
//! Each round starts from the pod's record and the kernel. Between rounds it holds nothing of the pod's namespace.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, broadcast, watch};
use tokio::time::Instant;

use super::{NicObserver, NicStatus};
use crate::cluster::Cluster;
use crate::cluster::pods::Pod;
use crate::config::Config;
use crate::nic::{self, NetnsId, Nic, NicError, NicProblem, Nics, Sandbox};
use crate::node::Records;
use crate::node::claims::NodeClaims;
use crate::node::events::EventRecorder;
use crate::node::links::Links;
use crate::node::record::PodRecord;
use crate::node::tenants::Tenants;
use crate::node::{rdma_record, sandbox};

/// The pause after a round. It doubles while rounds follow each other closely, as they do for a pod with `NET_ADMIN`
/// that keeps changing its routes, but leaves room to report a lost carrier within a second.
const INTERVAL: std::ops::Range<Duration> = Duration::from_millis(20)..Duration::from_millis(320);
/// The pause before a failed check, or a failure of the observer, is tried again.
const RETRY: Duration = Duration::from_secs(1);
/// The checks in a row that must fail before the observer hears of it. One may be the agent's own passing trouble.
const FAILURE_THRESHOLD: u32 = 3;
/// How often a pod is looked at though nothing was heard. Nothing announces a change to the ARP settings or the filter.
const RESYNC: Duration = Duration::from_secs(60);
/// The most Events about one pod in that time.
const MAX_EVENTS: usize = 8;

/// What the reconcilers of a node share.
pub struct NodeResources {
    pub cluster: Cluster,
    pub events: EventRecorder,
    pub config: watch::Receiver<Arc<Config>>,
    pub records: Records,
    pub claims: NodeClaims,
    pub tenants: Tenants,
    pub links: watch::Receiver<Option<Links>>,
    pub changes: broadcast::Sender<NetnsId>,
    /// Limits how many pods are checked at one time.
    pub kernel: Semaphore,
}

pub struct PodReconciler {
    shared: Arc<NodeResources>,
    pod: watch::Receiver<Arc<Pod>>,
    config: watch::Receiver<Arc<Config>>,
    links: watch::Receiver<Option<Links>>,
    changes: broadcast::Receiver<NetnsId>,
    /// A process that was in the sandbox last time.
    pid: Option<u32>,
    netns: Option<NetnsId>,
    failed_repairs: BTreeMap<String, FailedRepair>,
    /// Why the filter could not be put right last time.
    filter_error: Option<NicError>,
    /// Whether the filter waits for the list of the namespace's pods.
    filter_is_put_off: bool,
    /// When which NICs were last held against the config. It is forgotten when anything but the Pod object changes.
    restored: Option<(Instant, Nics)>,
    /// Whether the record's RDMA devices may be out of date. An earlier agent may have died during a repair.
    rdma_stale: bool,
    /// When each recent Event was recorded.
    event_times: Vec<Instant>,
}

/// A failed repair. Undoing one changes the namespace too, so without a pause it would set off the next for ever.
struct FailedRepair {
    problem: Option<NicProblem>,
    cause: String,
    pause: Duration,
    until: Instant,
}

impl PodReconciler {
    pub fn new(shared: Arc<NodeResources>, pod: watch::Receiver<Arc<Pod>>) -> Self {
        let (config, links, changes) = (shared.config.clone(), shared.links.clone(), shared.changes.subscribe());
        let record = PodRecord::last_of(&pod.borrow());
        Self {
            shared,
            pod,
            config,
            links,
            changes,
            pid: None,
            netns: None,
            failed_repairs: BTreeMap::new(),
            filter_error: None,
            filter_is_put_off: false,
            restored: None,
            rdma_stale: record.is_some_and(|record| record.planes.values().any(|nic| nic.rdma.is_some())),
            event_times: Vec::new(),
        }
    }

    /// Runs until the pod's sender is dropped.
    pub async fn run(mut self, mut observer: impl NicObserver) {
        let (mut interval, mut failures) = (INTERVAL.start, 0u32);
        while self.pod.has_changed().is_ok() {
            let pod = self.pod.borrow_and_update().clone();
            let status = self.reconcile(&pod).await.unwrap_or_else(NicStatus::Unknown);
            failures = if matches!(status, NicStatus::Unknown(_)) { failures.saturating_add(1) } else { 0 };
            if let (NicStatus::Unknown(cause), FAILURE_THRESHOLD) = (&status, failures) {
                self.record_event(&pod, "CheckFailed", format!("cannot check the pod's NICs: {cause}"));
            }
            let settled =
                !(1..FAILURE_THRESHOLD).contains(&failures) && observer.observe(&pod, &status).await && failures == 0;
            let settled =
                settled && !self.filter_is_put_off && !self.filter_error.as_ref().is_some_and(NicError::is_retryable);
            let ended = Instant::now();
            let retries = self.failed_repairs.values().map(|failed| failed.until).filter(|until| *until > ended);
            let resync = self.restored.as_ref().map_or(ended, |(at, _)| *at) + RESYNC;
            let due = retries.fold(if settled { resync } else { ended + RETRY }, Instant::min);
            tokio::time::sleep(interval).await;
            let _ = tokio::time::timeout_at(due, self.next_change()).await;
            interval = if ended.elapsed() < interval * 2 { (interval * 2).min(INTERVAL.end) } else { INTERVAL.start };
        }
    }

    /// Waits until something that bears on this pod has changed.
    async fn next_change(&mut self) {
        let restored = self.restored.take();
        let in_sandbox = async {
            // An error means that notifications were lost.
            while self.changes.recv().await.is_ok_and(|netns| netns != NetnsId::Unknown && Some(netns) != self.netns) {}
        };
        tokio::select! {
            _ = self.pod.changed() => self.restored = restored.filter(|_| self.changes.is_empty()),
            () = in_sandbox => {}
            Ok(()) = self.config.changed() => self.failed_repairs.clear(),
            Ok(()) = self.links.changed() => self.failed_repairs.clear(),
        }
        // The round that follows sees the outcome of every notification so far.
        self.changes = self.changes.resubscribe();
    }

    async fn reconcile(&mut self, pod: &Pod) -> Result<NicStatus, String> {
        let shared = self.shared.clone();
        // Under this lock, `belay wait` cannot give up a duplicate address only for it to be put back here.
        let mut newest = shared.records.of(&pod.uid).lock_owned().await;
        let record = newest.clone().or_else(|| PodRecord::last_of(pod)).filter(|record| !record.planes.is_empty());
        // A round that ends early leaves these unset.
        let restored = self.restored.take();
        self.filter_is_put_off = false;
        let Some(PodRecord { sandbox, planes: nics, .. }) = record else { return Ok(NicStatus::NoPlanes) };
        let _permit = shared.kernel.acquire().await;
        let found = sandbox::find(pod, &sandbox, &mut self.pid).await;
        let found = found.map_err(|error| format!("cannot find the pod's sandbox: {error}"))?;
        let Some(sandbox) = found else { return Ok(NicStatus::SandboxGone) };
        self.netns = Some(NetnsId::of(&sandbox).await.map_err(|error| error.to_string())?);

        let inspect = async || nic::inspect(&sandbox, &nics).await.map_err(|error| error.to_string());
        let before = inspect().await?;
        self.failed_repairs.retain(|plane, _| nics.contains_key(plane));
        // A pod's object changes several times as it starts, while its peers on this node may still be probing.
        self.restored = restored.filter(|(at, restored)| at.elapsed() < RESYNC && *restored == nics);
        if self.restored.is_none() || !before.is_empty() || !self.failed_repairs.is_empty() {
            for (plane, nic) in nics.iter().filter(|_| !sandbox.is_host()) {
                self.repair(pod, &sandbox, (plane, nic), before.get(plane).copied()).await;
            }
            self.restored = Some((Instant::now(), nics.clone()));
        }
        self.isolate(pod, &sandbox).await;
        let after = if before.values().all(|problem| *problem == NicProblem::NoCarrier) {
            before.clone()
        } else {
            inspect().await?
        };
        for (plane, problem) in
            before.iter().filter(|(plane, problem)| **problem != NicProblem::NoCarrier && !after.contains_key(*plane))
        {
            let message = format!("{}; it was put back", problem.describe(&nics, plane));
            self.record_event(pod, "NicRestored", message);
        }
        self.rdma_stale |= !before.is_empty();
        if self.rdma_stale && after.is_empty() {
            self.rdma_stale = !rdma_record::refresh(&shared.cluster, pod, &sandbox, &mut newest).await;
        }
        let with_cause = |(plane, problem): (String, NicProblem)| {
            let failed = self.failed_repairs.get(&plane).filter(|failed| failed.problem == Some(problem));
            (plane, (problem, failed.map(|failed| failed.cause.clone())))
        };
        let problems = after.into_iter().map(with_cause).collect();
        Ok(NicStatus::Checked(nics, problems))
    }

    /// Also for a NIC without a problem, which may still lack a setting or one of its routes.
    async fn repair(&mut self, pod: &Pod, sandbox: &Sandbox, (plane, nic): (&str, &Nic), problem: Option<NicProblem>) {
        let earlier = self.failed_repairs.get(plane).filter(|failed| failed.problem == problem);
        if problem == Some(NicProblem::NoCarrier) || earlier.is_some_and(|failed| failed.until > Instant::now()) {
            return;
        }
        let pause = earlier.map_or(RETRY, |failed| (failed.pause * 2).min(RESYNC));
        let is_new = earlier.is_none();
        let (cluster, config) = (&self.shared.cluster, self.config.borrow().clone());
        let restore = async {
            let cluster = cluster.identity().await?;
            let claimed = self.shared.claims.confirm(pod, sandbox.id(), config.plane(plane), &nic.ips).await;
            let pod = claimed.pod_info(pod);
            anyhow::Ok(nic::restore(sandbox, &config, cluster, &pod, (plane, nic)).await?)
        };
        match restore.await {
            Ok(()) => drop(self.failed_repairs.remove(plane)),
            Err(error) => {
                let cause = error.to_string();
                let cause = cause.strip_prefix(&format!("plane {plane}: ")).unwrap_or(&cause).to_owned();
                if let (Some(problem), true) = (problem, is_new) {
                    let message =
                        format!("plane {plane}: {} {problem}, and cannot be repaired: {cause}", nic.interface);
                    self.record_event(pod, "NicBroken", message);
                }
                self.failed_repairs
                    .insert(plane.into(), FailedRepair { problem, cause, pause, until: Instant::now() + pause });
            }
        }
    }

    /// A pod that cannot get its filter keeps its NICs, which work.
    async fn isolate(&mut self, pod: &Pod, sandbox: &Sandbox) {
        let (tenants, config) = (self.shared.tenants.clone(), self.config.borrow().clone());
        let isolate = async {
            let isolated = nic::isolate(sandbox, &config, &pod.namespace, tenants.addresses(&pod.namespace)).await?;
            match isolated.needs_peers {
                true => tenants.follow(pod, sandbox).restore(sandbox).await?,
                false => tenants.forget(pod),
            }
            Ok::<_, NicError>(isolated)
        };
        match isolate.await {
            Ok(isolated) => {
                (self.filter_error, self.filter_is_put_off) = (None, isolated.is_put_off);
                if isolated.was_missing {
                    let message = "the pod had no filter to keep other namespaces out; it has one now";
                    self.record_event(pod, "Isolated", message.into());
                }
            }
            Err(error) if self.filter_error.as_ref() == Some(&error) => {}
            Err(error) => {
                self.record_event(pod, "NotIsolated", error.to_string());
                self.filter_error = Some(error);
            }
        }
    }

    fn record_event(&mut self, pod: &Pod, reason: &str, message: String) {
        self.event_times.retain(|at| at.elapsed() < RESYNC);
        // A pod that is being torn down loses its NICs by design.
        if self.event_times.len() < MAX_EVENTS && !pod.terminating {
            self.event_times.push(Instant::now());
            self.shared.events.report(pod, reason, &message);
        }
    }
}
