//! StatefulSet.

use super::fields::{count, label_number};
use super::{Framework, JobId, Layout, Position, Task, Warning, WorkloadKind};
use crate::cluster::owners::{Owner, ResourceType};
use crate::cluster::pods::Pod;
use crate::yaml::tree::Node;

pub const RESOURCE: ResourceType =
    ResourceType { group: "apps", version: "v1", kind: "StatefulSet", plural: "statefulsets" };

pub static KIND: WorkloadKind = WorkloadKind {
    warnings,
    framework: Some(Framework {
        keeps_quorum: true,
        ..Framework::new(RESOURCE, |pod| JobId::by_controller(pod, RESOURCE), position, layout)
    }),
    ..WorkloadKind::new(RESOURCE, |set| set.all_mut("spec.template.spec"))
};

fn position(pod: &Pod) -> Option<Position> {
    Some(Position::new("", label_number(pod, "apps.kubernetes.io/pod-index")?))
}

fn layout(_: &JobId, owner: &Owner) -> Layout {
    let spec = &owner.body["spec"];
    let task = Task {
        first_index: count(&spec["ordinals"]["start"]).unwrap_or(0),
        ordered_ready: spec["podManagementPolicy"] != "Parallel",
        ..Task::new("", count(&spec["replicas"]).unwrap_or(1))
    };
    let fix = "podManagementPolicy OrderedReady makes each pod only when the one before is Ready. \
               Set podManagementPolicy: Parallel";
    Layout { tasks: vec![task], order_fix: Some(fix), ..Layout::default() }
}

fn warnings(set: &Node) -> Vec<Warning> {
    let ordered = set.text_at("spec.podManagementPolicy") != Some("Parallel");
    Vec::from_iter(ordered.then_some(Warning::StartsInTurn("set podManagementPolicy: Parallel")))
}
