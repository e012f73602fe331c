//! Volcano's Job.

use super::{Claim, Framework, Layout, Position, Role, count, items, mark, number, ordinal, text};
use crate::cluster::owners::{Owner, OwnerKind};
use crate::cluster::pods::Pod;

const KIND: OwnerKind = OwnerKind { group: "batch.volcano.sh", version: "v1alpha1", kind: "Job", plural: "jobs" };
const TASK: &str = "volcano.sh/task-spec";

pub const INDEX: &str = "volcano.sh/task-index";
pub const VERSION: &str = "volcano.sh/job-version";

pub static VOLCANO: Framework = Framework {
    name: "Volcano",
    owner: KIND,
    task_label: Some(TASK),
    claim,
    position: |pod| Some(Position::new(mark(pod, TASK)?, number(pod, INDEX).or_else(|| ordinal(pod))?)),
    layout,
};

/// The version moves whenever the whole job is killed. `volcano.sh/job-retry-count` also moves when one pod or task
/// is restarted, and its new pods must join the old ones, so it is no part of the attempt.
fn claim(pod: &Pod) -> Option<Claim> {
    let claim = Claim::by_controller(pod, KIND)?;
    Some(Claim { attempt: format!("{}/{}", claim.attempt, mark(pod, VERSION).unwrap_or_default()), ..claim })
}

fn layout(_: &Claim, owner: &Owner) -> Layout {
    let roles = items(&owner.body["spec"]["tasks"]).map(|task| Role {
        after: items(&task["dependsOn"]["name"]).map(text).collect(),
        after_any: task["dependsOn"]["iteration"] == "any",
        ..Role::new(task["name"].as_str().unwrap_or("default"), count(&task["replicas"]).unwrap_or(0))
    });
    Layout {
        roles: roles.collect(),
        suspended: matches!(owner.body["status"]["state"]["phase"].as_str(), Some("Aborting" | "Aborted")),
        slots: None,
        order: Some("dependsOn makes a task's pods only when this task is Ready. Remove it"),
    }
}
