//! Volcano's Job.

use super::fields::{annotation, count, items, label, label_number, text};
use super::{Framework, JobId, Layout, Position, Task, TaskOutput, Warning, WorkloadKind};
use crate::cluster::owners::{Owner, ResourceType};
use crate::cluster::pods::Pod;
use crate::yaml::tree::Node;

const RESOURCE: ResourceType =
    ResourceType { group: "batch.volcano.sh", version: "v1alpha1", kind: "Job", plural: "jobs" };
const TASK: &str = "volcano.sh/task-spec";
const VERSION: &str = "volcano.sh/job-version";

pub static KIND: WorkloadKind = WorkloadKind {
    title: "Volcano's Job",
    warnings,
    framework: Some(Framework {
        name: "Volcano",
        annotations: &[VERSION],
        task_label: Some(TASK),
        task_output,
        ..Framework::new(RESOURCE, job_id, position, layout)
    }),
    ..WorkloadKind::new(RESOURCE, |job| job.all_mut("spec.tasks.*.template.spec"))
};

/// The version moves whenever the whole job is killed. `volcano.sh/job-retry-count` also moves when one pod or task
/// is restarted, and its new pods must join the old ones, so it is no part of the attempt.
fn job_id(pod: &Pod) -> Option<JobId> {
    let id = JobId::by_controller(pod, RESOURCE)?;
    Some(JobId { attempt: format!("{}/{}", id.attempt, annotation(pod, VERSION).unwrap_or_default()), ..id })
}

/// Whether the index label is there depends on Volcano's release. The pod's name always ends in the index.
fn position(pod: &Pod) -> Option<Position> {
    let index = label_number(pod, "volcano.sh/task-index").or_else(|| pod.name.rsplit_once('-')?.1.parse().ok());
    Some(Position::new(label(pod, TASK)?, index?))
}

fn layout(_: &JobId, owner: &Owner) -> Layout {
    let tasks = items(&owner.body["spec"]["tasks"]).map(|task| Task {
        depends_on: items(&task["dependsOn"]["name"]).map(text).collect(),
        depends_on_any: task["dependsOn"]["iteration"] == "any",
        ..Task::new(task["name"].as_str().unwrap_or("default"), count(&task["replicas"]).unwrap_or(0))
    });
    Layout {
        tasks: tasks.collect(),
        suspended: matches!(owner.body["status"]["state"]["phase"].as_str(), Some("Aborting" | "Aborted")),
        order_fix: Some("dependsOn makes a task's pods only when this task is Ready. Remove it"),
        ..Layout::default()
    }
}

/// The file and the variables of Volcano's `svc` plugin, with addresses in place of names.
fn task_output(task: &str, addresses: &[String]) -> TaskOutput {
    // Volcano writes `_` for `-`. Doing so for every other sign keeps the name a file's and a variable's.
    let name = task.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
    let variable = |suffix: &str| format!("VC_{}_{suffix}", name.to_uppercase());
    TaskOutput {
        files: vec![(format!("{name}.host"), addresses.join("\n"))],
        variables: vec![(variable("HOSTS"), addresses.join(",")), (variable("NUM"), addresses.len().to_string())],
    }
}

fn warnings(job: &Node) -> Vec<Warning> {
    let mut warnings = Vec::new();
    if job.items_at("spec.tasks").iter().any(|task| task.at("dependsOn").is_some()) {
        warnings.push(Warning::StartsInTurn("remove dependsOn"));
    }
    if job.at("spec.plugins.svc").is_none() {
        warnings.push(Warning::NoService("it has no Service; add plugins: {svc: []}"));
    }
    warnings
}
