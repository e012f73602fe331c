//! LeaderWorkerSet. Each of its groups is one leader pod, which owns a StatefulSet of workers with the leader's name.

use super::fields::{annotation, label, label_number};
use super::{
    Framework, JobId, Layout, Position, Subgroup, SubgroupOwner, SubgroupPod, Task, Warning, WorkloadKind, statefulset,
};
use crate::cluster::owners::{Owner, ResourceType};
use crate::cluster::pods::Pod;
use crate::yaml::tree::Node;

const RESOURCE: ResourceType = ResourceType {
    group: "leaderworkerset.x-k8s.io",
    version: "v1",
    kind: "LeaderWorkerSet",
    plural: "leaderworkersets",
};
const GROUP: &str = "leaderworkerset.sigs.k8s.io/group-index";
const INDEX: &str = "leaderworkerset.sigs.k8s.io/worker-index";
const SIZE: &str = "leaderworkerset.sigs.k8s.io/size";
const LEADER: &str = "leaderworkerset.sigs.k8s.io/leader-name";

pub static KIND: WorkloadKind = WorkloadKind {
    warnings,
    framework: Some(Framework {
        annotations: &[SIZE, LEADER],
        subgroup_owner: Some(SubgroupOwner {
            resource: statefulset::RESOURCE,
            title: "workers' StatefulSet",
            superseded,
        }),
        ..Framework::new(RESOURCE, job_id, position, layout)
    }),
    ..WorkloadKind::new(RESOURCE, |set| set.all_mut("spec.leaderWorkerTemplate.*.spec"))
};

fn job_id(pod: &Pod) -> Option<JobId> {
    let name = label(pod, "leaderworkerset.sigs.k8s.io/name")?.to_owned();
    let leader = if label_number(pod, INDEX)? == 0 { &pod.name } else { annotation(pod, LEADER)? };
    // The size is the pod's, because the set's own changes first in a rolling update.
    let size = annotation(pod, SIZE)?.parse().ok()?;
    let subgroup = Subgroup { label: GROUP, value: label(pod, GROUP)?.to_owned(), owner: leader.to_owned(), size };
    Some(JobId { name, attempt: String::new(), subgroup: Some(subgroup) })
}

fn position(pod: &Pod) -> Option<Position> {
    label_number(pod, INDEX).map(|index| Position::new(if index == 0 { "leader" } else { "worker" }, index))
}

fn layout(id: &JobId, owner: &Owner) -> Layout {
    let mut workers = Task::new("worker", id.subgroup.as_ref().map_or(0, |group| group.size.saturating_sub(1)));
    workers.first_index = 1;
    if owner.body["spec"]["startupPolicy"] == "LeaderReady" {
        workers.depends_on.push("leader".into());
    }
    let fix = "startupPolicy LeaderReady makes the workers only when the leader is Ready. Set it to LeaderCreated";
    Layout { tasks: vec![Task::new("leader", 1), workers], order_fix: Some(fix), ..Layout::default() }
}

/// No label tells one attempt of a group from the next: the group key is a hash of the leader's name. So a worker
/// counts only if the present leader pod owns its StatefulSet.
fn superseded(group: &Subgroup, workers: Option<&Owner>, pods: &[SubgroupPod], by_flags: bool) -> Vec<bool> {
    let is_leader = |pod: &SubgroupPod| pod.name == group.owner;
    let leader = pods.iter().find(|pod| is_leader(pod) && pod.active);
    // Flags may select the workers alone.
    let leader_unselected = by_flags && !pods.iter().any(is_leader);
    let is_leaders = |set: &Owner| set.controller.as_ref().zip(leader).is_some_and(|(it, leader)| it.uid == leader.uid);
    let workers = workers.filter(|set| leader_unselected || is_leaders(set));
    pods.iter().map(|pod| !is_leader(pod) && workers.is_none_or(|set| set.uid != pod.controller)).collect()
}

fn warnings(set: &Node) -> Vec<Warning> {
    let ordered = set.text_at("spec.startupPolicy") == Some("LeaderReady");
    Vec::from_iter(ordered.then_some(Warning::StartsInTurn("set startupPolicy: LeaderCreated")))
}
