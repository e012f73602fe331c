//! LeaderWorkerSet.
//!
//! No label tells one attempt of a group from the next: the group key is a hash of the leader's name. The roster
//! asks instead which leader pod owns the workers' StatefulSet.

use super::{Claim, Framework, Layout, Part, Position, Role, number};
use crate::cluster::owners::{Owner, OwnerKind};
use crate::cluster::pods::Pod;

const GROUP: &str = "leaderworkerset.sigs.k8s.io/group-index";
const INDEX: &str = "leaderworkerset.sigs.k8s.io/worker-index";

pub const SIZE: &str = "leaderworkerset.sigs.k8s.io/size";
pub const LEADER: &str = "leaderworkerset.sigs.k8s.io/leader-name";

pub static LWS: Framework = Framework {
    name: "LeaderWorkerSet",
    owner: OwnerKind {
        group: "leaderworkerset.x-k8s.io",
        version: "v1",
        kind: "LeaderWorkerSet",
        plural: "leaderworkersets",
    },
    task_label: None,
    claim,
    position: |pod| number(pod, INDEX).map(|index| Position::new(if index == 0 { "leader" } else { "worker" }, index)),
    layout,
};

fn claim(pod: &Pod) -> Option<Claim> {
    let name = pod.labels.get("leaderworkerset.sigs.k8s.io/name")?.clone();
    let leader = if number(pod, INDEX)? == 0 { &pod.name } else { pod.annotations.get(LEADER)? };
    // The size is the pod's, because the set's own changes first in a rolling update.
    let part =
        Part { label: (GROUP, pod.labels.get(GROUP)?.clone()), leader: leader.clone(), size: number(pod, SIZE)? };
    Some(Claim { name, attempt: String::new(), part: Some(part) })
}

fn layout(claim: &Claim, owner: &Owner) -> Layout {
    let mut workers = Role::new("worker", claim.part.as_ref().map_or(0, |part| part.size.saturating_sub(1)));
    workers.first = 1;
    if owner.body["spec"]["startupPolicy"] == "LeaderReady" {
        workers.after.push("leader".into());
    }
    let order = "startupPolicy LeaderReady makes the workers only when the leader is Ready. Set it to LeaderCreated";
    Layout { roles: vec![Role::new("leader", 1), workers], order: Some(order), ..Layout::default() }
}
