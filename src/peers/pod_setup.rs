//! A waiting pod's own part: its NICs, its record and its probes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::barrier::{Barrier, BarrierMode, Quorum};
use super::member::GroupMember;
use super::spec::GroupSpec;
use super::{Call, CallError, ErrorCode, GroupRequest, Peers};
use crate::blocking::blocking;
use crate::claims::Member;
use crate::cluster::pods::Pod;
use crate::nic::{self, Fault, NicError, Nics, Sandbox};
use crate::node::claims::{Search, member_of};
use crate::node::record::{self, PodRecord};
use crate::node::tenants::Tenant;
use crate::sys::process::Process;

/// How long a written record may take to come back through the watch before it is written again.
const WATCH_DELAY: Duration = Duration::from_secs(2);
/// How long a release that nobody waits for is held back. Each one wakes every agent of the group, and the others
/// may still be busy with the same barrier.
const WRITE_LATER: Duration = Duration::from_millis(200);
const WRITE_RETRY: Duration = Duration::from_secs(5);

/// The outcome of a step that may work later, with the reason why it has not yet.
type Retryable<T> = Result<Result<T, String>, CallError>;

/// A pod whose planes are configured and recorded. It holds the pod's network namespace, for this call only.
pub struct PodSetup {
    pub record: PodRecord,
    process: Arc<Process>,
    sandbox: Sandbox,
    planes: Vec<String>,
    search: Search,
    /// What the record says of the call.
    request: serde_json::Value,
    runs: bool,
    written: Instant,
    /// The digest with which a probe last found a lasting fault.
    failed_digest: Option<String>,
}

impl PodSetup {
    pub async fn new(
        call: &mut Call,
        process: &Arc<Process>,
        request: &GroupRequest,
        barrier: &Barrier,
    ) -> Result<Self, CallError> {
        let sandbox = open_sandbox(call, process, !barrier.planes.is_empty()).await?;
        let mut setup = Self {
            record: PodRecord::new(&*call.pod()?, sandbox.id()),
            process: process.clone(),
            sandbox,
            planes: barrier.planes.clone(),
            search: Search::new(member(&*call.pod()?, request)),
            request: serde_json::json!(request),
            runs: barrier.run.is_some(),
            written: Instant::now(),
            failed_digest: None,
        };
        setup.configure_and_record(call).await?;
        Ok(setup)
    }

    async fn configure_and_record(&mut self, call: &mut Call) -> Result<(), CallError> {
        loop {
            let pod = call.pod()?;
            // The API server lists the namespace while the NICs are made.
            let tenant = self.watch_tenant(&call.peers, &pod);
            let describe = |nics: Nics| {
                |record: &mut PodRecord| {
                    record.planes.extend(nics);
                    record.request = Some(self.request.clone());
                    record.runs |= self.runs;
                }
            };
            let recorded =
                match configure(call, &pod, (&self.process, &self.sandbox), &self.planes, &mut self.search).await? {
                    Ok(nics) => {
                        let written = write(call, pod.clone(), &self.sandbox, describe(nics));
                        let (record, admitted) = tokio::join!(written, self.admit(&call.peers, &pod, tenant));
                        admitted.and(record)
                    }
                    Err(reason) => Err(reason),
                };
            match recorded {
                Ok(record) => {
                    (self.record, self.written) = (record, Instant::now());
                    return Ok(());
                }
                Err(reason) => call.pause(reason).await,
            }
        }
    }

    /// The watch of the pod's namespace, if its filter needs one.
    fn watch_tenant(&self, peers: &Peers, pod: &Pod) -> Option<Arc<Tenant>> {
        let config = peers.config();
        let planes = nic::open_planes(&config, &pod.namespace, &self.planes).ok()?;
        nic::needs_peers(&config, &pod.namespace, &planes).then(|| peers.tenants.watch(&pod.namespace))
    }

    /// Opens the pod's filter to the pods of its namespace.
    async fn admit(&self, peers: &Peers, pod: &Pod, tenant: Option<Arc<Tenant>>) -> Result<(), String> {
        let Some(tenant) = tenant else { return Ok(()) };
        let filter = peers.tenants.follow(pod, &self.sandbox);
        tenant.listed().await?;
        filter.restore(&self.sandbox).await.map_err(|error| error.to_string())
    }

    /// Configures and records the planes again if the pod has lost its record, or got another address.
    pub async fn refresh(&mut self, call: &mut Call) -> Result<(), CallError> {
        let is_recorded = PodRecord::of(&*call.pod()?).is_some_and(|seen| seen.covers(&self.record));
        if !is_recorded && self.written.elapsed() >= WATCH_DELAY {
            self.configure_and_record(call).await?;
        }
        Ok(())
    }

    /// Checks that the planes reach the pod's peers.
    pub async fn verify(&mut self, call: &Call, barrier: &Barrier, quorum: &Quorum) -> Retryable<()> {
        if let Err(error) = self.preflight(call, barrier, quorum).await {
            // Once could be the NIC of a pod that has just ended, or a lost packet.
            if error.is_retryable()
                || self.failed_digest.replace(quorum.digest.clone()).as_ref() != Some(&quorum.digest)
            {
                return Ok(Err(error.to_string()));
            }
            if error.fault == Fault::DuplicateAddress && self.record.released.is_none() {
                self.remove_nics(call).await;
            }
            return Err(ErrorCode::Preflight.because(error.to_string()));
        }
        Ok(Ok(()))
    }

    /// Tells the other members whether they should go on without this pod.
    pub async fn record_cut_off(&self, call: &Call, cut_off: bool) -> Retryable<()> {
        Ok(write(call, call.pod()?, &self.sandbox, |record| record.cut_off = cut_off).await.map(drop))
    }

    /// Checks the planes, and records the release. If the pod can end, the record comes before the answer, so that
    /// it is there for the other members however soon that is. Otherwise they can probe the pod itself.
    pub async fn release(&mut self, call: &Call, barrier: &Barrier, quorum: &Quorum) -> Retryable<()> {
        if barrier.mode == BarrierMode::NoBarrier {
            return Ok(Ok(()));
        }
        if let Err(reason) = self.verify(call, barrier, quorum).await? {
            return Ok(Err(reason));
        }
        let release = |record: &mut PodRecord| record.released = Some(quorum.digest.clone());
        let pod = call.pod()?;
        if !pod.restarts_always {
            return Ok(write(call, pod, &self.sandbox, release).await.map(drop));
        }
        write_later(call, pod, &self.sandbox, release).await;
        Ok(Ok(()))
    }

    async fn preflight(&self, call: &Call, barrier: &Barrier, quorum: &Quorum) -> Result<(), NicError> {
        if self.planes.is_empty() {
            return Ok(());
        }
        // A pod that has ended no longer holds its addresses.
        let running = quorum.members.iter().map(|(_, pod)| pod).filter(|pod| !pod.stage.is_final());
        let members: Vec<_> = running.chain(quorum.rank.is_none().then_some(&quorum.caller)).cloned().collect();
        let (config, planes) = (call.peers.config(), self.planes.clone());
        blocking(move || nic::check_group(&config, &planes, members.iter().filter_map(with_nics))).await?;

        let me = nic::PodNics { pod: &quorum.caller.name, nics: &self.record.planes };
        let sample = quorum.sample();
        let sample: Vec<_> = sample.iter().filter_map(with_nics).collect();
        let result = nic::probe(&self.sandbox, &self.planes, me, &sample).await;
        let (Err(error), BarrierMode::AtLeast(min)) = (&result, barrier.mode) else { return result };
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
    async fn answers(&self, me: nic::PodNics<'_>, peers: &[nic::PodNics<'_>]) -> usize {
        let probes = peers.chunks(1).map(|peer| nic::probe(&self.sandbox, &self.planes, me, peer));
        futures::future::join_all(probes).await.iter().filter(|probe| probe.is_ok()).count()
    }

    /// Gives up the pod's addresses, so that whoever else holds one of them keeps its traffic.
    async fn remove_nics(&self, call: &Call) {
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

fn member(pod: &Pod, request: &GroupRequest) -> Member {
    let (service, selector) = (GroupSpec::service_of(pod, request), request.selector.as_deref().unwrap_or_default());
    member_of(pod, service.zip(request.rank_label.as_deref()).map(|(service, label)| (service, selector, label)))
}

async fn open_sandbox(call: &Call, process: &Arc<Process>, for_planes: bool) -> Result<Sandbox, CallError> {
    let sandbox = Sandbox::open(process.pid).await?;
    let (process, user_namespace) = (process.clone(), call.pod()?.user_namespace);
    let foreign = blocking(move || process.has_foreign_network(user_namespace));
    let foreign =
        foreign.await.map_err(|error| ErrorCode::Gone.because(format!("cannot inspect the caller: {error}")))?;
    // Any process may make a user and a network namespace, and would have every capability over a NIC in there.
    if foreign && for_planes {
        return Err(
            ErrorCode::Forbidden.because("the caller is in a network namespace of its own making, not its pod's")
        );
    }
    Ok(sandbox)
}

async fn configure(
    call: &Call,
    pod: &Pod,
    (process, sandbox): (&Process, &Sandbox),
    planes: &[String],
    search: &mut Search,
) -> Retryable<Nics> {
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
    let config = peers.config();
    // A hostNetwork pod is refused below, and must claim nothing first.
    let to_claim = if sandbox.is_host() { Vec::new() } else { nic::open_planes(&config, &pod.namespace, planes)? };
    if to_claim.iter().any(|plane| plane.is_claimed()) {
        nic::can_claim()?;
        // A connection can outlive its sandbox, and must not take the claims back from the pod's next one.
        if process.has_exited() {
            return Err(ErrorCode::Gone.because("the calling process has ended"));
        }
    }
    let claimed = match peers.claims.acquire(search, pod, sandbox.id(), &to_claim).await {
        Ok(claimed) => claimed,
        Err(reason) => return Ok(Err(reason)),
    };
    let pod = claimed.pod_info(pod);
    let configured =
        async { nic::with_rdma(sandbox, nic::configure(sandbox, &config, cluster, &pod, planes).await?).await };
    match configured.await {
        Ok(nics) => Ok(Ok(nics)),
        Err(error) if error.is_retryable() => Ok(Err(error.to_string())),
        Err(error) => Err(error.into()),
    }
}

/// Changes the pod's record and writes it. Later changes wait for that.
async fn write(
    call: &Call,
    pod: Arc<Pod>,
    sandbox: &Sandbox,
    change: impl FnOnce(&mut PodRecord),
) -> Result<PodRecord, String> {
    let mut newest = call.peers.pods.records.of(&pod.uid).lock_owned().await;
    let (record, is_new) = update(&mut newest, &pod, sandbox, change);
    if is_new {
        let written = call.peers.cluster.annotate_pod(&pod, record::ANNOTATION, &record.to_json()).await;
        written.map_err(|error| error.to_string())?;
    }
    Ok(record)
}

/// Like [`write`], but nobody waits for the write. It sends the newest record, until that works or the pod is forgotten.
async fn write_later(call: &Call, pod: Arc<Pod>, sandbox: &Sandbox, change: impl FnOnce(&mut PodRecord)) {
    let newest = call.peers.pods.records.of(&pod.uid);
    let (_, is_new) = update(&mut *newest.lock().await, &pod, sandbox, change);
    if !is_new {
        return;
    }
    let (cluster, newest) = (call.peers.cluster.clone(), Arc::downgrade(&newest));
    tokio::spawn(async move {
        for pause in std::iter::once(WRITE_LATER).chain(std::iter::repeat(WRITE_RETRY)) {
            tokio::time::sleep(pause).await;
            let Some(newest) = newest.upgrade() else { return };
            let newest = newest.lock().await;
            let Some(record) = newest.as_ref().map(PodRecord::to_json) else { return };
            match cluster.annotate_pod(&pod, record::ANNOTATION, &record).await {
                Ok(()) => return,
                Err(error) => tracing::debug!("{error}"),
            }
        }
    });
}

/// Changes `newest`, and says whether it must be written. Two containers of one pod may ask for different planes, so
/// changes add up.
fn update(
    newest: &mut Option<PodRecord>,
    pod: &Pod,
    sandbox: &Sandbox,
    change: impl FnOnce(&mut PodRecord),
) -> (PodRecord, bool) {
    let blank = PodRecord::new(pod, sandbox.id());
    let kept = newest.take().or_else(|| PodRecord::of(pod)).filter(|record| record.covers(&blank));
    let record = newest.insert(kept.clone().unwrap_or(blank));
    change(record);
    // `belay run` calls again for each generation, and has nothing new to say.
    (record.clone(), kept.as_ref() != Some(record) || PodRecord::of(pod) != kept)
}

fn with_nics(pod: &Arc<GroupMember>) -> Option<nic::PodNics<'_>> {
    Some(nic::PodNics { pod: &pod.name, nics: &pod.record.as_ref()?.planes })
}
