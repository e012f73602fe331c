//! Every group as the API server shows it, for `belay groups`. It reads what the agents read, and asks none of them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use futures::{StreamExt, stream};
use serde::Serialize;

use super::barrier::{Barrier, BarrierMode, RunTerms};
use super::generation::{Cause, GroupRecord, MemberRecord, MemberState, Phase};
use super::group::{Group, GroupView};
use super::member::GroupMember;
use super::optional_watch::OptionalWatch;
use super::spec::GroupSpec;
use super::state::GroupState;
use super::{GroupRequest, avoided_nodes, explain};
use crate::cluster::plane_labels::AvoidedNode;
use crate::cluster::pods::{Pod, Stage};
use crate::cluster::{ApiError, Cluster, Failure};
use crate::node::record::PodRecord;
use crate::workloads::is_cleanup;

const AT_ONCE: usize = 8;
const RUNNING: &str = "running";
const FINISHED: &str = "finished";
const WAITING: &str = "waiting";
const UNREADY: &str = "not ready to start";

/// One group.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GroupSummary {
    pub namespace: String,
    /// Its name in `peers.json`, without the namespace.
    pub name: String,
    /// The job that gives it its ranks, such as `StatefulSet train`.
    pub workload: Option<String>,
    pub state: Activity,
    pub size: Option<u32>,
    pub present: u32,
    /// The rest are set only under `belay run`.
    pub generation: Option<u32>,
    pub restarts: Option<u32>,
    /// How many of the restarts count towards `--max-restarts`.
    pub failures: Option<u32>,
    pub last_restart: Option<Cause>,
    pub waits_for: Option<String>,
    pub ranks: Vec<RankSummary>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Activity {
    /// Some pod is held at the barrier.
    Waiting,
    Running,
    Finished,
    Failed,
    /// The group cannot be read.
    #[default]
    Unknown,
}

/// One rank of a group.
#[derive(Debug, Serialize)]
pub struct RankSummary {
    pub rank: u32,
    pub pod: Option<String>,
    pub node: Option<String>,
    /// On the first plane, or the primary one in a group without planes.
    pub address: Option<IpAddr>,
    pub present: bool,
    /// What it does, or why it is not present.
    pub state: String,
}

/// A pod that has called, by which its group is found.
struct Sample {
    request: GroupRequest,
    runs: bool,
}

/// The groups in `namespace`, or in all, of which some pod has called its agent. `wanted` picks them by name.
pub async fn survey(
    cluster: &Cluster,
    namespace: Option<&str>,
    wanted: impl Fn(&str) -> bool,
) -> Result<Vec<GroupSummary>, ApiError> {
    let mut pods = cluster.list_pods(namespace, |pod| Sample::of(pod).is_some() && !is_cleanup(pod)).await?;
    // The newest pod speaks for its group, since it has the newest flags. One whose `belay run` has died must not.
    pods.sort_by_cached_key(|pod| (PodRecord::last_of(pod).is_some_and(|record| record.runs), pod.created));
    let (mut selectors, mut jobs, mut samples) = (HashMap::new(), HashMap::new(), HashMap::new());
    for (pod, sample) in pods.iter().filter_map(|pod| Some((pod, Sample::of(pod)?))) {
        let spec = match GroupSpec::service_of(pod, &sample.request) {
            None => {
                let key = (pod.controller.as_ref().map(|it| it.uid.clone()), sample.request.selector.is_some());
                if !jobs.contains_key(&key) || key.0.is_none() {
                    jobs.insert(key.clone(), GroupSpec::job_labels(cluster, pod, &sample.request).await?);
                }
                let Some(selects) = &jobs[&key] else { continue };
                GroupSpec::without_service(pod, &sample.request, selects)
            }
            Some(service) => {
                let key = (pod.namespace.clone(), service.to_owned());
                if !selectors.contains_key(&key) {
                    selectors.insert(key.clone(), selector(cluster, &key).await?);
                }
                GroupSpec::new(pod, &sample.request, service, &selectors[&key])
            }
        };
        samples.extend(spec.ok().filter(|spec| wanted(&short_name(spec))).map(|spec| (spec, sample)));
    }
    let summaries = stream::iter(samples).map(|(spec, sample)| summarise(cluster, spec, sample));
    let mut summaries: Vec<_> = summaries.buffer_unordered(AT_ONCE).collect().await;
    summaries.sort_by(|one, two| {
        (&one.namespace, &one.name, &one.workload).cmp(&(&two.namespace, &two.name, &two.workload))
    });
    Ok(summaries)
}

impl Sample {
    fn of(pod: &Pod) -> Option<Self> {
        let Some(record) = PodRecord::last_of(pod) else {
            let request: GroupRequest = serde_json::from_value(pod.plane_problem.as_ref()?.request.clone()?).ok()?;
            return request.validate().is_ok().then_some(Self { request, runs: false });
        };
        let request = record.request.and_then(|request| serde_json::from_value(request).ok());
        let request = request
            .unwrap_or_else(|| GroupRequest { planes: record.planes.into_keys().collect(), ..GroupRequest::default() });
        request.validate().is_ok().then_some(Self { request, runs: record.runs })
    }
}

/// A Service that has gone selects nothing, and its pods are no group.
async fn selector(
    cluster: &Cluster,
    (namespace, service): &(String, String),
) -> Result<BTreeMap<String, String>, ApiError> {
    match cluster.service_selector(namespace, service).await {
        Err(error) if error.failure == Failure::NotFound => Ok(BTreeMap::new()),
        result => result,
    }
}

fn short_name(spec: &GroupSpec) -> String {
    spec.name().split_off(spec.namespace.len() + 1)
}

async fn summarise(cluster: &Cluster, spec: GroupSpec, sample: Sample) -> GroupSummary {
    let (namespace, name, workload) = (spec.namespace.clone(), short_name(&spec), spec.job().map(ToString::to_string));
    let summary = read(cluster, spec, sample).await;
    let summary = summary.unwrap_or_else(|error| GroupSummary { waits_for: Some(error), ..GroupSummary::default() });
    GroupSummary { namespace, name, workload, ..summary }
}

async fn read(cluster: &Cluster, spec: GroupSpec, sample: Sample) -> Result<GroupSummary, String> {
    let mut group = Group::start(cluster, spec);
    let view = group.view.wait_for(|view| view.state.is_some() || view.watch_error.is_some()).await;
    let GroupView { state, watch_error } = view.map_err(|error| error.to_string())?.clone();
    let state = state.ok_or(watch_error.unwrap_or_default())?.map_err(|error| error.message)?;
    let avoided = avoided_nodes::find(cluster, &state).await;
    if !sample.runs {
        return Ok(describe(&state, sample, None, &[], &avoided));
    }
    let key = state.spec.key(&state.layout);
    let stored = cluster.peer_group(&key).await.map_err(|error| error.to_string())?;
    let record: GroupRecord = stored.map_or(Ok(GroupRecord::default()), |group| group.spec)?;
    let mut members = OptionalWatch::new("PeerGroupMembers", Some(cluster.watch_peer_group_members(&key)));
    loop {
        let mut watch_error = None;
        match (members.read(&mut watch_error), watch_error) {
            (_, Some(error)) => return Err(error),
            (Some(members), None) => return Ok(describe(&state, sample, Some(record), &members, &avoided)),
            (None, None) => members.changed().await,
        }
    }
}

fn describe(
    state: &GroupState,
    sample: Sample,
    record: Option<GroupRecord>,
    members: &[Arc<MemberRecord>],
    avoided: &[AvoidedNode],
) -> GroupSummary {
    let request = sample.request;
    let run = record.as_ref().map(|record| RunTerms { ready: false, exited: record.exited.clone() });
    let barrier =
        Barrier { uid: String::new(), mode: BarrierMode::of(&request), planes: request.planes, record: None, run };
    let present = barrier.present(state, true);
    let current = members.iter().filter(|member| record.as_ref().is_some_and(|it| it.generation == member.generation));
    let told: HashMap<&str, MemberState> = current.map(|member| (member.uid.as_str(), member.state)).collect();
    let missing: HashSet<u32> = barrier.missing(state, &present).map(|(rank, _)| rank).collect();
    let doing = |rank: u32, pod: Option<&Arc<GroupMember>>| match (&record, pod) {
        (Some(record), _) if record.exited.contains(rank) || record.phase == Phase::Finished => Some(FINISHED),
        (Some(record), _) if record.phase == Phase::Failed => Some("failed"),
        _ if missing.contains(&rank) => None,
        (_, None) => Some(FINISHED),
        (_, Some(pod)) if pod.stage == Stage::Succeeded => Some(FINISHED),
        (_, Some(pod)) if told.get(pod.uid.as_str()).is_some_and(|it| *it != MemberState::Prepared) => Some(FINISHED),
        (Some(record), _) if record.phase == Phase::Running => Some(RUNNING),
        (Some(_), Some(pod)) if told.contains_key(pod.uid.as_str()) || !missing.is_empty() => Some(WAITING),
        (Some(_), _) => Some(UNREADY),
        (None, Some(pod)) if pod.released().is_some() || barrier.mode == BarrierMode::NoBarrier => Some(RUNNING),
        (None, _) => Some(WAITING),
    };
    let ranks = (0..).zip(&state.ranks).map(|(rank, held)| RankSummary {
        rank,
        pod: held.pod().map(|pod| pod.name.clone()),
        node: held.pod().map(|pod| pod.node.clone()).filter(|node| !node.is_empty()),
        address: held.pod().and_then(|pod| address(pod, barrier.planes.first())),
        present: present.binary_search_by_key(&rank, |(rank, _)| *rank).is_ok(),
        state: doing(rank, held.pod()).map_or_else(|| explain::cause(held, &barrier), Into::into),
    });
    let ranks: Vec<_> = ranks.collect();
    let in_state = |word: &str| ranks.iter().filter(|it| it.state == word).map(|it| it.rank).collect::<Vec<_>>();
    let activity = match record.as_ref().map(|record| record.phase) {
        Some(Phase::Gathering) => Activity::Waiting,
        Some(Phase::Running) => Activity::Running,
        Some(Phase::Finished) => Activity::Finished,
        Some(Phase::Failed) => Activity::Failed,
        None if in_state(FINISHED).len() == ranks.len() => Activity::Finished,
        None if has_failed(state) => Activity::Failed,
        None if in_state(WAITING).is_empty() && !in_state(RUNNING).is_empty() => Activity::Running,
        None => Activity::Waiting,
    };
    let waits_for = match (activity, in_state(UNREADY)) {
        (Activity::Finished | Activity::Failed, _) => None,
        _ if !missing.is_empty() => Some(explain::progress(state, &barrier, &present)),
        (_, late) if !late.is_empty() => Some(format!("{} {UNREADY}", explain::ranks(&late))),
        (Activity::Waiting, _) => Some("all ranks are present; the pods' logs say what holds them".into()),
        _ => None,
    };
    let waits_for = waits_for.map(|message| explain::with_links(message, state, avoided));
    GroupSummary {
        state: activity,
        size: state.size,
        present: present.len() as u32,
        generation: record.as_ref().map(|record| record.generation),
        // The generation at which a group gives up never starts.
        restarts: record.as_ref().map(|it| it.generation.saturating_sub(if it.phase == Phase::Failed { 2 } else { 1 })),
        failures: record.as_ref().map(|record| record.failures),
        last_restart: record.and_then(|record| record.cause),
        waits_for,
        ranks,
        ..GroupSummary::default()
    }
}

/// Whether a pod has failed, and none is left that could still run.
fn has_failed(state: &GroupState) -> bool {
    let mut pods = state.placements.iter().map(|(pod, _)| pod);
    pods.clone().all(|pod| pod.stage.is_final()) && pods.any(|pod| pod.stage == Stage::Failed)
}

fn address(pod: &GroupMember, plane: Option<&String>) -> Option<IpAddr> {
    plane.map_or(pod.ips.first(), |plane| pod.record.as_ref()?.planes.get(plane)?.ips.first()).copied()
}
