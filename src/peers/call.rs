//! One call from one pod: find its group, then wait for it or list it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{mpsc, watch};

use super::barrier::{Barrier, BarrierMode, BarrierState, group_of_one};
use super::group::GroupView;
use super::local_groups::{Groups, Membership};
use super::member::GroupMember;
use super::pod_setup::PodSetup;
use super::spec::GroupSpec;
use super::state::GroupState;
use super::{CallError, CallEvent, ErrorCode, GroupRequest, Table};
use crate::blocking::blocking;
use crate::cluster::pods::Pod;
use crate::cluster::{Cluster, Failure, Snapshot};
use crate::config::Config;
use crate::nic;
use crate::node::LocalPods;
use crate::node::record::PodRecord;
use crate::sys::process::Process;

/// How long a Service may be missing. Controllers and `kubectl apply` can make it just after the pod.
const SERVICE_GRACE: Duration = Duration::from_secs(10);
/// The pause before a failed step is tried again.
const RETRY: Duration = Duration::from_millis(500);
/// How often a wait looks again though nothing has changed, in case its record was taken off the pod.
const RECHECK: Duration = Duration::from_secs(2);
/// A watch idles this many times as long as each table took to make.
const IDLE_FACTOR: u32 = 4;

/// The peers half of the agent. Cheap to clone.
#[derive(Clone)]
pub struct Peers {
    pub(super) cluster: Cluster,
    pub(super) pods: LocalPods,
    config: watch::Receiver<Arc<Config>>,
    groups: Groups,
}

/// A call in progress. Dropping it ends the call, and leaves the pod's NICs whole.
pub struct Call {
    pub(super) peers: Peers,
    pub(super) process: Arc<Process>,
    uid: String,
    pods: watch::Receiver<Snapshot<Pod>>,
    events: mpsc::Sender<CallEvent>,
    membership: Option<Arc<Membership>>,
    last_reason: String,
}

impl Peers {
    /// Serves the pods of this node. It needs no answer from the API server.
    pub fn start(cluster: Cluster, config: watch::Receiver<Arc<Config>>, pods: LocalPods) -> Self {
        let peers = Self { cluster, config, pods, groups: Groups::default() };
        let (mut snapshots, groups) = (peers.pods.subscribe(), peers.groups.clone());
        tokio::spawn(async move {
            while snapshots.changed().await.is_ok() {
                let snapshot = snapshots.borrow_and_update();
                groups.retain(|uid| snapshot.items.get(uid).is_some_and(|pod| !pod.stage.is_final()));
            }
        });
        peers
    }

    /// The groups that have a pod on this node.
    pub fn groups(&self) -> Groups {
        self.groups.clone()
    }

    /// The config in force now.
    pub(super) fn config(&self) -> Arc<Config> {
        self.config.borrow().clone()
    }

    /// Opens a call from `process`, which runs in the pod with this UID. Its progress goes to `events`.
    pub fn call(&self, uid: String, process: Arc<Process>, events: mpsc::Sender<CallEvent>) -> Call {
        let pods = self.pods.subscribe();
        Call { peers: self.clone(), process, uid, pods, events, membership: None, last_reason: String::new() }
    }
}

impl Call {
    /// Configures the pod's planes, and gives the table once the barrier opens.
    pub async fn wait(mut self, request: GroupRequest) -> Result<Table, CallError> {
        let (pod, mut barrier) = self.begin(&request, BarrierMode::of(&request)).await?;
        if request.no_barrier && request.service.is_none() && pod.subdomain.is_none() {
            let record = PodSetup::new(&mut self, &barrier.planes).await?.record;
            let member =
                GroupMember { ips: record.ips.clone(), record: Some(record), ..GroupMember::new((*pod).clone(), None) };
            return Ok(group_of_one(&pod.namespace, member, &barrier.planes));
        }
        let mut views = self.join(&pod, &request).await?;
        // Before any NIC is made, so that a call that can never pass changes nothing.
        let (state, _) = self.state(&mut views).await?;
        let first = barrier.clone();
        blocking(move || first.check_possible(&state)).await?;
        let mut setup = PodSetup::new(&mut self, &barrier.planes).await?;
        loop {
            setup.refresh(&mut self).await?;
            barrier.record = Some(setup.record.clone());
            let (state, watch_error) = self.state(&mut views).await?;
            let reason = match (evaluate(&barrier, &state).await?, watch_error) {
                (BarrierState::Wait(reason), Some(watch_error)) => format!("{reason}; {watch_error}"),
                // A state that may be stale opens no barrier.
                (BarrierState::Wait(reason), None) | (BarrierState::Open(_), Some(reason)) => reason,
                (BarrierState::Open(quorum), None) => match setup.release(&self, &barrier, &quorum).await? {
                    Ok(()) => return Ok(blocking(move || quorum.table(&state, &barrier.planes)).await),
                    Err(reason) => {
                        self.report_waiting(format!("{} of {}; {reason}", quorum.members.len(), state.ranks.len()))
                            .await;
                        let _ = tokio::time::timeout(RETRY, views.changed()).await;
                        continue;
                    }
                },
            };
            self.report_waiting(reason).await;
            let _ = tokio::time::timeout(RECHECK, views.changed()).await;
        }
    }

    /// Gives the live peers as they are now. With `follow`, it sends each new table as an event and never returns one.
    pub async fn list(mut self, mut request: GroupRequest, follow: bool) -> Result<Table, CallError> {
        if request.planes.is_empty() {
            // Else files that a wait wrote with plane addresses would be rewritten with primary ones.
            request
                .planes
                .extend(PodRecord::of(&*self.await_pod().await).into_iter().flat_map(|it| it.planes.into_keys()));
        }
        let (pod, barrier) = self.begin(&request, BarrierMode::List).await?;
        let mut views = self.join(&pod, &request).await?;
        let mut last: Option<Arc<Table>> = None;
        loop {
            let (state, watch_error) = self.state(&mut views).await?;
            match (evaluate(&barrier, &state).await?, watch_error) {
                // A state that may be stale gives no table.
                (_, Some(reason)) | (BarrierState::Wait(reason), None) => self.report_waiting(reason).await,
                (BarrierState::Open(quorum), None) => {
                    self.stop_waiting();
                    let (planes, started) = (barrier.planes.clone(), Instant::now());
                    let changed;
                    (last, changed) = blocking(move || {
                        let table = quorum.table(&state, &planes);
                        if last.as_deref() == Some(&table) {
                            (last, None)
                        } else {
                            (Some(table.clone().into()), Some(table))
                        }
                    })
                    .await;
                    let rest = started.elapsed() * IDLE_FACTOR;
                    match changed {
                        Some(table) if !follow => return Ok(table),
                        Some(table) => self.send(CallEvent::Peers { table: table.into() }).await,
                        None => {}
                    }
                    tokio::time::sleep(rest).await;
                }
            }
            loop {
                tokio::select! {
                    changed = views.changed() => break changed.map_err(|_| gone())?,
                    Ok(()) = self.pods.changed() => self.check_pod()?,
                }
            }
        }
    }

    /// The calling pod, as the API last showed it.
    pub(super) fn pod(&self) -> Result<Arc<Pod>, CallError> {
        self.pods.borrow().items.get(&self.uid).cloned().ok_or_else(gone)
    }

    /// Ends the call if its pod has gone, or now means another group by the same request.
    fn check_pod(&self) -> Result<(), CallError> {
        let pod = self.pod()?;
        if self.membership.as_ref().is_some_and(|it| it.group.spec.is_outdated_for(&pod)) {
            return Err(ErrorCode::Busy.because("this pod has a new owner; call again"));
        }
        Ok(())
    }

    /// Says why a step failed, and returns when it is worth another try.
    pub(super) async fn pause(&mut self, reason: String) {
        self.report_waiting(reason).await;
        let _ = tokio::time::timeout(RETRY, self.pods.changed()).await;
    }

    async fn begin(&mut self, request: &GroupRequest, mode: BarrierMode) -> Result<(Arc<Pod>, Barrier), CallError> {
        request.validate()?;
        let (pod, config) = (self.await_pod().await, self.peers.config());
        let mut planes = request.planes.clone();
        let mut named = BTreeSet::new();
        planes.retain(|plane| named.insert(plane.clone()));
        // A NIC outlasts its plane's place in the config, and so does the right to list it.
        let kept =
            PodRecord::of(&pod).filter(|_| mode == BarrierMode::List).map(|record| record.planes).unwrap_or_default();
        let new: Vec<_> = planes.iter().filter(|plane| !kept.contains_key(*plane)).cloned().collect();
        nic::open_planes(&config, &pod.namespace, &new)?;
        Ok((pod, Barrier { uid: self.uid.clone(), planes, mode, record: None }))
    }

    async fn await_pod(&mut self) -> Arc<Pod> {
        loop {
            if let Ok(pod) = self.pod() {
                return pod;
            }
            let (error, node) = (self.pods.borrow().error.clone(), &self.peers.pods.node);
            let reason = match error {
                Some(error) => format!("cannot watch the pods of node {node} at the API server: {error}"),
                None => format!("the API server does not show this pod on node {node} yet"),
            };
            self.pause(reason).await;
        }
    }

    async fn join(&mut self, pod: &Pod, request: &GroupRequest) -> Result<watch::Receiver<GroupView>, CallError> {
        let Some(service) = request.service.as_ref().or(pod.subdomain.as_ref()) else {
            let fix = "pass --service, with a Service that selects its group";
            return Err(ErrorCode::NoService.because(format!("pod {} has no spec.subdomain; {fix}", pod.name)));
        };
        let (peers, mut missed) = (self.peers.clone(), None);
        let selects = loop {
            match peers.cluster.service_selector(&pod.namespace, service).await {
                Ok(selects) => break selects,
                Err(error) if error.failure == Failure::NotFound => {
                    let missing = format!("Service {}/{service} does not exist", pod.namespace);
                    if missed.get_or_insert_with(Instant::now).elapsed() > SERVICE_GRACE {
                        let fix = "create a headless Service that selects the group, or name another with --service";
                        return Err(ErrorCode::NoService.because(format!("{missing}; {fix}")));
                    }
                    self.report_waiting(missing).await;
                }
                // While the API server is away, nobody can make the Service either.
                Err(error) => {
                    missed = None;
                    self.report_waiting(error.to_string()).await;
                }
            }
            tokio::time::sleep(RETRY).await;
        };
        let pod = self.pod()?;
        let membership = peers.groups.join(&peers.cluster, &pod, GroupSpec::new(&pod, request, service, &selects)?)?;
        Ok(self.membership.insert(membership).group.view.clone())
    }

    /// The newest state, once there is one, and why it may be stale.
    async fn state(
        &mut self,
        views: &mut watch::Receiver<GroupView>,
    ) -> Result<(Arc<GroupState>, Option<String>), CallError> {
        loop {
            self.check_pod()?;
            let GroupView { state, watch_error } = views.borrow_and_update().clone();
            match (state, watch_error) {
                (Some(state), watch_error) => return Ok((state?, watch_error)),
                (None, Some(watch_error)) => self.report_waiting(watch_error).await,
                (None, None) => {}
            }
            if tokio::time::timeout(RECHECK, views.changed()).await.is_err() && views.borrow().watch_error.is_none() {
                self.report_waiting("the API server has not listed the group yet".into()).await;
            }
        }
    }

    async fn report_waiting(&mut self, message: String) {
        if self.last_reason != message {
            self.last_reason.clone_from(&message);
            self.send(CallEvent::Waiting { message }).await;
        }
    }

    async fn send(&mut self, event: CallEvent) {
        if let Some(membership) = &self.membership {
            membership.set_waiting(Some(self.last_reason.clone()).filter(|last_reason| !last_reason.is_empty()));
        }
        // If the caller has hung up, this whole call is about to be dropped.
        let _ = self.events.send(event).await;
    }

    fn stop_waiting(&mut self) {
        if let Some(membership) = self.membership.as_ref().filter(|_| !self.last_reason.is_empty()) {
            membership.set_waiting(None);
        }
        self.last_reason.clear();
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.stop_waiting();
    }
}

async fn evaluate(barrier: &Barrier, state: &Arc<GroupState>) -> Result<BarrierState, CallError> {
    let (barrier, state) = (barrier.clone(), state.clone());
    blocking(move || barrier.evaluate(&state)).await
}

fn gone() -> CallError {
    ErrorCode::Gone.because("the calling pod has been deleted")
}
