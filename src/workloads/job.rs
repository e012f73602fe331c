//! Indexed Job.

use serde_json::Value;

use super::fields::{count, label_number, text};
use super::{Framework, JobId, Layout, Position, Task, Warning, WorkloadKind};
use crate::cluster::owners::{Owner, ResourceType};
use crate::cluster::pods::Pod;
use crate::yaml::tree::Node;

const RESOURCE: ResourceType = ResourceType { group: "batch", version: "v1", kind: "Job", plural: "jobs" };

pub const INDEX: &str = "batch.kubernetes.io/job-completion-index";
pub const LOW_PARALLELISM: &str =
    "parallelism is less than completions, so some pods start only when others end. Make the two equal";

pub static KIND: WorkloadKind = WorkloadKind {
    warnings: |job| job.at("spec").map(warnings).unwrap_or_default(),
    framework: Some(Framework {
        job_label: Some("batch.kubernetes.io/controller-uid"),
        ..Framework::new(RESOURCE, job_id, position, layout)
    }),
    ..WorkloadKind::new(RESOURCE, |job| job.all_mut("spec.template.spec"))
};

fn job_id(pod: &Pod) -> Option<JobId> {
    position(pod).and(JobId::by_controller(pod, RESOURCE))
}

fn position(pod: &Pod) -> Option<Position> {
    Some(Position::new("", label_number(pod, INDEX)?))
}

fn layout(_: &JobId, owner: &Owner) -> Layout {
    let spec = &owner.body["spec"];
    let indexes = |key: &str| text(&owner.body["status"][key]).parse().unwrap_or_default();
    Layout {
        tasks: vec![task(String::new(), spec)],
        suspended: spec["suspend"] == true,
        order_fix: Some(LOW_PARALLELISM),
        needs_every_rank: spec["successPolicy"].is_null(),
        completed: indexes("completedIndexes"),
        abandoned: indexes("failedIndexes"),
        ..Layout::default()
    }
}

/// The pods of one Job, from its `spec`.
pub fn task(name: String, spec: &Value) -> Task {
    let parallelism = count(&spec["parallelism"]).unwrap_or(1);
    let pods = count(&spec["completions"]).unwrap_or(parallelism);
    Task { parallelism: (parallelism < pods).then_some(parallelism), ..Task::new(name, pods) }
}

/// The warnings about a Job's `spec`.
pub fn warnings(spec: &Node) -> Vec<Warning> {
    let mut warnings = Vec::from_iter(parallelism_warning(spec));
    let indexed = spec.text_at("completionMode") == Some("Indexed");
    if !indexed {
        warnings.push(Warning::NoRanks("its pods have no ranks; set completionMode: Indexed, or pass --size"));
    }
    let needs_service = !indexed || spec.text_at("manualSelector") == Some("true");
    if needs_service && spec.at("template.spec.subdomain").is_none() {
        warnings.push(Warning::NoService("its pods name no Service; set subdomain in the template, or pass --service"));
    }
    warnings
}

/// The warning for a Job's `spec` that has more completions than pods at a time.
pub fn parallelism_warning(spec: &Node) -> Option<Warning> {
    let number = |key: &str| spec.text_at(key)?.parse::<u64>().ok();
    (number("completions")? > number("parallelism").unwrap_or(1))
        .then_some(Warning::Queued("make parallelism equal completions"))
}
