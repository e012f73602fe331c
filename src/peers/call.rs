//! One call from one pod: find its group, then wait for it or look at it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{mpsc, watch};

use super::barrier::{self, Ask, Rule, Verdict};
use super::enrol::Enrolment;
use super::group::View;
use super::local::{Groups, Membership};
use super::member::Member;
use super::roster::Roster;
use super::spec::Spec;
use super::{Code, Event, Refusal, Request, Table};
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
/// A watch rests this many times as long as each table took to make.
const REST: u32 = 4;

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
    events: mpsc::Sender<Event>,
    membership: Option<Arc<Membership>>,
    said: String,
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
    pub fn call(&self, uid: String, process: Arc<Process>, events: mpsc::Sender<Event>) -> Call {
        let pods = self.pods.subscribe();
        Call { peers: self.clone(), process, uid, pods, events, membership: None, said: String::new() }
    }
}

impl Call {
    /// Configures the pod's planes, and gives the table once the barrier opens.
    pub async fn wait(mut self, request: Request) -> Result<Table, Refusal> {
        let (pod, mut ask) = self.begin(&request, Rule::of(&request)).await?;
        if request.no_barrier && request.service.is_none() && pod.subdomain.is_none() {
            let record = Enrolment::new(&mut self, &ask.planes).await?.record;
            let member = Member { ips: record.ips.clone(), record: Some(record), ..Member::new((*pod).clone(), None) };
            return Ok(barrier::alone(&pod.namespace, member, &ask.planes));
        }
        let mut views = self.join(&pod, &request).await?;
        // Before any NIC is made, so that a call that can never pass changes nothing.
        let (roster, _) = self.roster(&mut views).await?;
        let first = ask.clone();
        blocking(move || first.check_possible(&roster)).await?;
        let mut enrolment = Enrolment::new(&mut self, &ask.planes).await?;
        loop {
            enrolment.refresh(&mut self).await?;
            ask.record = Some(enrolment.record.clone());
            let (roster, trouble) = self.roster(&mut views).await?;
            let reason = match (judge(&ask, &roster).await?, trouble) {
                (Verdict::Wait(reason), Some(trouble)) => format!("{reason}; {trouble}"),
                // A roster that may be stale opens no barrier.
                (Verdict::Wait(reason), None) | (Verdict::Open(_), Some(reason)) => reason,
                (Verdict::Open(quorum), None) => match enrolment.pass(&self, &ask, &quorum).await? {
                    Ok(()) => return Ok(blocking(move || quorum.table(&roster, &ask.planes)).await),
                    Err(reason) => {
                        self.say(format!("{} of {}; {reason}", quorum.members.len(), roster.seats.len())).await;
                        let _ = tokio::time::timeout(RETRY, views.changed()).await;
                        continue;
                    }
                },
            };
            self.say(reason).await;
            let _ = tokio::time::timeout(RECHECK, views.changed()).await;
        }
    }

    /// Gives the live peers as they are now. With `follow`, it sends each new table as an event and never returns one.
    pub async fn look(mut self, mut request: Request, follow: bool) -> Result<Table, Refusal> {
        if request.planes.is_empty() {
            // Else files that a wait wrote with plane addresses would be rewritten with primary ones.
            request
                .planes
                .extend(PodRecord::of(&*self.first_sight().await).into_iter().flat_map(|it| it.planes.into_keys()));
        }
        let (pod, ask) = self.begin(&request, Rule::Look).await?;
        let mut views = self.join(&pod, &request).await?;
        let mut last: Option<Arc<Table>> = None;
        loop {
            let (roster, trouble) = self.roster(&mut views).await?;
            match (judge(&ask, &roster).await?, trouble) {
                // A roster that may be stale gives no table.
                (_, Some(reason)) | (Verdict::Wait(reason), None) => self.say(reason).await,
                (Verdict::Open(quorum), None) => {
                    self.stop_waiting();
                    let (planes, started) = (ask.planes.clone(), Instant::now());
                    let changed;
                    (last, changed) = blocking(move || {
                        let table = quorum.table(&roster, &planes);
                        if last.as_deref() == Some(&table) {
                            (last, None)
                        } else {
                            (Some(table.clone().into()), Some(table))
                        }
                    })
                    .await;
                    let rest = started.elapsed() * REST;
                    match changed {
                        Some(table) if !follow => return Ok(table),
                        Some(table) => self.send(Event::Peers { table: table.into() }).await,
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
    pub(super) fn pod(&self) -> Result<Arc<Pod>, Refusal> {
        self.pods.borrow().items.get(&self.uid).cloned().ok_or_else(gone)
    }

    /// Ends the call if its pod has gone, or now means another group by the same request.
    fn check_pod(&self) -> Result<(), Refusal> {
        let pod = self.pod()?;
        if self.membership.as_ref().is_some_and(|it| it.group.spec.is_outdated_for(&pod)) {
            return Err(Code::Busy.because("this pod has a new owner; call again"));
        }
        Ok(())
    }

    /// Says why a step failed, and returns when it is worth another try.
    pub(super) async fn pause(&mut self, reason: String) {
        self.say(reason).await;
        let _ = tokio::time::timeout(RETRY, self.pods.changed()).await;
    }

    async fn begin(&mut self, request: &Request, rule: Rule) -> Result<(Arc<Pod>, Ask), Refusal> {
        request.validate()?;
        let (pod, config) = (self.first_sight().await, self.peers.config());
        let mut planes = request.planes.clone();
        let mut named = BTreeSet::new();
        planes.retain(|plane| named.insert(plane.clone()));
        // A NIC outlasts its plane's place in the config, and so does the right to look at it.
        let kept = PodRecord::of(&pod).filter(|_| rule == Rule::Look).map(|record| record.planes).unwrap_or_default();
        let new: Vec<_> = planes.iter().filter(|plane| !kept.contains_key(*plane)).cloned().collect();
        nic::open_planes(&config, &pod.namespace, &new)?;
        Ok((pod, Ask { uid: self.uid.clone(), planes, rule, record: None }))
    }

    async fn first_sight(&mut self) -> Arc<Pod> {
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

    async fn join(&mut self, pod: &Pod, request: &Request) -> Result<watch::Receiver<View>, Refusal> {
        let Some(service) = request.service.as_ref().or(pod.subdomain.as_ref()) else {
            let fix = "pass --service, with a Service that selects its group";
            return Err(Code::NoService.because(format!("pod {} has no spec.subdomain; {fix}", pod.name)));
        };
        let (peers, mut missed) = (self.peers.clone(), None);
        let selects = loop {
            match peers.cluster.service_selector(&pod.namespace, service).await {
                Ok(selects) => break selects,
                Err(error) if error.failure == Failure::NotFound => {
                    let missing = format!("Service {}/{service} does not exist", pod.namespace);
                    if missed.get_or_insert_with(Instant::now).elapsed() > SERVICE_GRACE {
                        let fix = "create a headless Service that selects the group, or name another with --service";
                        return Err(Code::NoService.because(format!("{missing}; {fix}")));
                    }
                    self.say(missing).await;
                }
                // While the API server is away, nobody can make the Service either.
                Err(error) => {
                    missed = None;
                    self.say(error.to_string()).await;
                }
            }
            tokio::time::sleep(RETRY).await;
        };
        let pod = self.pod()?;
        let membership = peers.groups.join(&peers.cluster, &pod, Spec::new(&pod, request, service, &selects)?)?;
        Ok(self.membership.insert(membership).group.view.clone())
    }

    /// The newest roster, once there is one, and why it may be stale.
    async fn roster(&mut self, views: &mut watch::Receiver<View>) -> Result<(Arc<Roster>, Option<String>), Refusal> {
        loop {
            self.check_pod()?;
            let View { roster, trouble } = views.borrow_and_update().clone();
            match (roster, trouble) {
                (Some(roster), trouble) => return Ok((roster?, trouble)),
                (None, Some(trouble)) => self.say(trouble).await,
                (None, None) => {}
            }
            if tokio::time::timeout(RECHECK, views.changed()).await.is_err() && views.borrow().trouble.is_none() {
                self.say("the API server has not listed the group yet".into()).await;
            }
        }
    }

    async fn say(&mut self, message: String) {
        if self.said != message {
            self.said.clone_from(&message);
            self.send(Event::Waiting { message }).await;
        }
    }

    async fn send(&mut self, event: Event) {
        if let Some(membership) = &self.membership {
            membership.set_waiting(Some(self.said.clone()).filter(|said| !said.is_empty()));
        }
        // If the caller has hung up, this whole call is about to be dropped.
        let _ = self.events.send(event).await;
    }

    fn stop_waiting(&mut self) {
        if let Some(membership) = self.membership.as_ref().filter(|_| !self.said.is_empty()) {
            membership.set_waiting(None);
        }
        self.said.clear();
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.stop_waiting();
    }
}

async fn judge(ask: &Ask, roster: &Arc<Roster>) -> Result<Verdict, Refusal> {
    let (ask, roster) = (ask.clone(), roster.clone());
    blocking(move || ask.judge(&roster)).await
}

fn gone() -> Refusal {
    Code::Gone.because("the calling pod has been deleted")
}
