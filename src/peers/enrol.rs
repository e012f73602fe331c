//! A waiting pod's own part: its NICs, its record and its probes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::BoxFuture;

use super::barrier::{Ask, Quorum, Rule};
use super::member::Member;
use super::{Call, Code, Peers, Refusal};
use crate::blocking::blocking;
use crate::cluster::pods::Pod;
use crate::nic::{self, Fault, NicError, Nics, Sandbox};
use crate::node::record::{self, PodRecord};

/// How long a written record may take to come back through the watch before it is written again.
const ECHO: Duration = Duration::from_secs(2);
const WRITE_AGAIN: Duration = Duration::from_secs(5);

/// The outcome of a step that may work later, with the reason why it has not yet.
type Attempt<T> = Result<Result<T, String>, Refusal>;

/// A pod whose planes are configured and recorded. It holds the pod's network namespace, for this call only.
pub struct Enrolment {
    pub record: PodRecord,
    sandbox: Sandbox,
    planes: Vec<String>,
    written: Instant,
    /// The membership with which a probe last found a lasting fault.
    suspect: Option<String>,
}

impl Enrolment {
    pub async fn new(call: &mut Call, planes: &[String]) -> Result<Self, Refusal> {
        let sandbox = open_sandbox(call, !planes.is_empty()).await?;
        let record = enrol(call, &sandbox, planes).await?;
        Ok(Self { record, sandbox, planes: planes.to_vec(), written: Instant::now(), suspect: None })
    }

    /// Enrols again if the pod has lost its record, or got another address.
    pub async fn refresh(&mut self, call: &mut Call) -> Result<(), Refusal> {
        let stands = PodRecord::of(&*call.pod()?).is_some_and(|seen| seen.covers(&self.record));
        if !stands && self.written.elapsed() >= ECHO {
            self.record = enrol(call, &self.sandbox, &self.planes).await?;
            self.written = Instant::now();
        }
        Ok(())
    }

    /// Checks the planes, and records the release. If the pod can end, the record comes before the answer, so that
    /// it is there for the other members however soon that is. Otherwise they can probe the pod itself.
    pub async fn pass(&mut self, call: &Call, ask: &Ask, quorum: &Quorum) -> Attempt<()> {
        if ask.rule == Rule::NoBarrier {
            return Ok(Ok(()));
        }
        if let Err(error) = self.preflight(call, ask, quorum).await {
            // Once could be the NIC of a pod that has just ended, or a lost packet.
            if error.is_retryable() || self.suspect.replace(quorum.digest.clone()).as_ref() != Some(&quorum.digest) {
                return Ok(Err(error.to_string()));
            }
            if error.fault == Fault::DuplicateAddress && self.record.released.is_none() {
                self.withdraw(call).await;
            }
            return Err(Code::Preflight.because(error.to_string()));
        }
        let release = |record: &mut PodRecord| record.released = Some(quorum.digest.clone());
        let pod = call.pod()?;
        let sending = amend(call, pod.clone(), &self.sandbox, release).await;
        if !pod.endless {
            return Ok(sending.await.map(drop));
        }
        tokio::spawn(insist(&call.peers, pod, sending));
        Ok(Ok(()))
    }

    async fn preflight(&self, call: &Call, ask: &Ask, quorum: &Quorum) -> Result<(), NicError> {
        if self.planes.is_empty() {
            return Ok(());
        }
        // A pod that has ended no longer holds its addresses.
        let running = quorum.members.iter().map(|(_, pod)| pod).filter(|pod| !pod.stage.is_final());
        let members: Vec<_> = running.chain(quorum.rank.is_none().then_some(&quorum.caller)).cloned().collect();
        let (config, planes) = (call.peers.config(), self.planes.clone());
        blocking(move || nic::check_group(&config, &planes, members.iter().filter_map(with_nics))).await?;

        let me = nic::Member { pod: &quorum.caller.name, nics: &self.record.planes };
        let sample = quorum.sample();
        let sample: Vec<_> = sample.iter().filter_map(with_nics).collect();
        let result = nic::probe(&self.sandbox, &self.planes, me, &sample).await;
        let (Err(error), Rule::AtLeast(min)) = (&result, ask.rule) else { return result };
        if error.fault != Fault::DeadPath {
            return result;
        }
        // A quorum can spare some dead peers, and a node that has died still shows its pods as live.
        let dead = sample.len() - self.answers(me, &sample).await;
        let mut cut_off = dead == sample.len() && min > 1;
        // The live peers may all have passed already. One of them will do, if it answers or has ended.
        let passed = quorum.passed();
        cut_off &= !passed.iter().any(|pod| pod.stage.is_final());
        let passed: Vec<_> = passed.iter().filter_map(with_nics).collect();
        let cut_off = cut_off && self.answers(me, &passed).await == 0;
        if !cut_off && quorum.members.len() - dead >= min as usize { Ok(()) } else { result }
    }

    /// How many of `peers` answer on every plane.
    async fn answers(&self, me: nic::Member<'_>, peers: &[nic::Member<'_>]) -> usize {
        let probes = peers.chunks(1).map(|peer| nic::probe(&self.sandbox, &self.planes, me, peer));
        futures::future::join_all(probes).await.iter().filter(|probe| probe.is_ok()).count()
    }

    /// Gives up the pod's addresses, so that whoever else holds one of them keeps its traffic.
    async fn withdraw(&self, call: &Call) {
        let mut nics = self.record.planes.clone();
        nics.retain(|plane, _| self.planes.contains(plane));
        let Ok(pod) = call.pod() else { return };
        let forget = |record: &mut PodRecord| record.planes.retain(|plane, _| !nics.contains_key(plane));
        let forgotten = write(call, pod.clone(), &self.sandbox, forget).await.map(drop);
        if let Err(error) = nic::unconfigure(&self.sandbox, &nics).await.map_err(|it| it.to_string()).and(forgotten) {
            tracing::warn!("pod {}/{} keeps a duplicate address: {error}", pod.namespace, pod.name);
        }
    }
}

async fn open_sandbox(call: &Call, for_planes: bool) -> Result<Sandbox, Refusal> {
    let sandbox = Sandbox::open(call.process.pid).await?;
    let (process, own_users) = (call.process.clone(), call.pod()?.own_users);
    let foreign = blocking(move || process.has_foreign_network(own_users));
    let foreign = foreign.await.map_err(|error| Code::Gone.because(format!("cannot inspect the caller: {error}")))?;
    // Any process may make a user and a network namespace, and would have every capability over a NIC in there.
    if foreign && for_planes {
        return Err(Code::Forbidden.because("the caller is in a network namespace of its own making, not its pod's"));
    }
    Ok(sandbox)
}

async fn enrol(call: &mut Call, sandbox: &Sandbox, planes: &[String]) -> Result<PodRecord, Refusal> {
    loop {
        let pod = call.pod()?;
        let recorded = match configure(call, &pod, sandbox, planes).await? {
            Ok(nics) => write(call, pod, sandbox, |record| record.planes.extend(nics)).await,
            Err(reason) => Err(reason),
        };
        match recorded {
            Ok(record) => return Ok(record),
            Err(reason) => call.pause(reason).await,
        }
    }
}

async fn configure(call: &Call, pod: &Pod, sandbox: &Sandbox, planes: &[String]) -> Attempt<Nics> {
    let peers = &call.peers;
    if pod.ips.is_empty() {
        return Ok(Err("the API server does not show this pod's IP yet".into()));
    }
    if planes.is_empty() {
        return Ok(Ok(Nics::new()));
    }
    let cluster = match peers.cluster.identity().await {
        Ok(cluster) => cluster,
        Err(error) => return Ok(Err(error.to_string())),
    };
    let pod = nic::Pod { namespace: pod.namespace.clone(), ips: pod.ips.clone(), annotations: pod.annotations.clone() };
    match nic::configure(sandbox, &peers.config(), cluster, &pod, planes).await {
        Ok(nics) => Ok(Ok(nics)),
        Err(error) if error.is_retryable() => Ok(Err(error.to_string())),
        Err(error) => Err(error.into()),
    }
}

async fn write(
    call: &Call,
    pod: Arc<Pod>,
    sandbox: &Sandbox,
    change: impl FnOnce(&mut PodRecord),
) -> Result<PodRecord, String> {
    amend(call, pod, sandbox, change).await.await
}

/// Changes the pod's record, and gives the write, for which later changes wait. Two containers of one pod may ask for
/// different planes, so changes add up.
async fn amend(
    call: &Call,
    pod: Arc<Pod>,
    sandbox: &Sandbox,
    change: impl FnOnce(&mut PodRecord),
) -> BoxFuture<'static, Result<PodRecord, String>> {
    let peers = &call.peers;
    let mut newest = peers.pods.records.of(&pod.uid).lock_owned().await;
    let blank = PodRecord::new(&pod, sandbox.id());
    let kept = newest.take().or_else(|| PodRecord::of(&pod)).filter(|record| record.covers(&blank));
    let record = newest.insert(kept.unwrap_or(blank));
    change(record);
    let (cluster, record) = (peers.cluster.clone(), record.clone());
    Box::pin(async move {
        let written = cluster.annotate_pod(&pod, record::ANNOTATION, &record.to_json()).await;
        drop(newest);
        written.map(|()| record).map_err(|it| it.to_string())
    })
}

/// Sees a write through that nobody waits for: after a failure it sends the newest record, until the pod is forgotten.
fn insist(
    peers: &Peers,
    pod: Arc<Pod>,
    first: BoxFuture<'static, Result<PodRecord, String>>,
) -> impl Future<Output = ()> + use<> {
    let (cluster, newest) = (peers.cluster.clone(), Arc::downgrade(&peers.pods.records.of(&pod.uid)));
    async move {
        let mut written = first.await.is_ok();
        while !written {
            tokio::time::sleep(WRITE_AGAIN).await;
            let Some(newest) = newest.upgrade() else { return };
            let newest = newest.lock().await;
            let Some(record) = newest.as_ref().map(PodRecord::to_json) else { return };
            let result = cluster.annotate_pod(&pod, record::ANNOTATION, &record).await;
            written = result.inspect_err(|error| tracing::debug!("{error}")).is_ok();
        }
    }
}

fn with_nics(pod: &Arc<Member>) -> Option<nic::Member<'_>> {
    Some(nic::Member { pod: &pod.name, nics: &pod.record.as_ref()?.planes })
}
