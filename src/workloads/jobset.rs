//! JobSet. Its own labels count Jobs; the Job's completion index counts the pods of each.

use std::collections::{HashMap, HashSet};

use super::fields::{annotation, count, items, label, label_number, text};
use super::{Framework, JobId, Layout, Position, Task, Warning, WorkloadKind, job};
use crate::cluster::owners::{Owner, ResourceType};
use crate::cluster::pods::Pod;
use crate::yaml::tree::Node;

const RESOURCE: ResourceType =
    ResourceType { group: "jobset.x-k8s.io", version: "v1alpha2", kind: "JobSet", plural: "jobsets" };
const TASK: &str = "jobset.sigs.k8s.io/replicatedjob-name";
const JOB_RESTART: &str = "jobset.sigs.k8s.io/job-restart-attempt";

const IN_ORDER: &str = "startupPolicyOrder InOrder makes each replicated job only when the one before is Ready. \
                        Set it to AnyOrder";
const DEPENDS_ON: &str = "dependsOn makes a replicated job only when this one is Ready or Complete. Remove it";

pub static KIND: WorkloadKind = WorkloadKind {
    warnings,
    framework: Some(Framework {
        annotations: &[JOB_RESTART],
        task_label: Some(TASK),
        owner_counts_restarts: true,
        ..Framework::new(RESOURCE, job_id, position, layout)
    }),
    ..WorkloadKind::new(RESOURCE, pod_specs)
};

fn job_id(pod: &Pod) -> Option<JobId> {
    let name = label(pod, "jobset.sigs.k8s.io/jobset-name")?.to_owned();
    let attempt = ["jobset.sigs.k8s.io/jobset-uid", "jobset.sigs.k8s.io/restart-attempt"];
    Some(JobId { name, attempt: attempt.map(|key| label(pod, key).unwrap_or_default()).join("/"), subgroup: None })
}

fn position(pod: &Pod) -> Option<Position> {
    let restart = label(pod, JOB_RESTART).or(annotation(pod, JOB_RESTART));
    Some(Position {
        task: label(pod, TASK)?.to_owned(),
        replica: label_number(pod, "jobset.sigs.k8s.io/job-index")?,
        // A Job that is not Indexed can still give one pod a rank.
        index: label_number(pod, job::INDEX).unwrap_or(0),
        restart: restart.and_then(|restart| restart.parse().ok()).unwrap_or(0),
    })
}

fn layout(_: &JobId, owner: &Owner) -> Layout {
    let spec = &owner.body["spec"];
    let in_order = spec["startupPolicy"]["startupPolicyOrder"] == "InOrder";
    let needs = items(&spec["replicatedJobs"]).flat_map(|job| items(&job["dependsOn"]));
    let first: HashSet<_> = needs.filter(|need| need["status"] == "Complete").map(|need| &need["name"]).collect();
    let statuses = items(&owner.body["status"]["replicatedJobsStatus"]);
    let statuses: HashMap<_, _> = statuses.map(|status| (&status["name"], status)).collect();
    let mut tasks: Vec<Task> = Vec::new();
    for job in items(&spec["replicatedJobs"]) {
        let mut depends_on: Vec<String> = items(&job["dependsOn"]).map(|other| text(&other["name"])).collect();
        depends_on.extend(tasks.last().filter(|_| in_order).map(|before| before.name.clone()));
        let restarts = statuses.get(&job["name"]).into_iter().flat_map(|status| items(&status["jobRestarts"]));
        tasks.push(Task {
            replicas: count(&job["replicas"]).unwrap_or(1),
            depends_on,
            completes_first: first.contains(&job["name"]),
            restarts: restarts.map(|restarts| count(restarts).unwrap_or(0)).collect(),
            ..job::task(text(&job["name"]), &job["template"]["spec"])
        });
    }
    let fix = match in_order {
        _ if tasks.iter().any(|task| task.parallelism.is_some()) => job::LOW_PARALLELISM,
        true => IN_ORDER,
        false => DEPENDS_ON,
    };
    let success = &spec["successPolicy"];
    let needs_every_rank = success["operator"] != "Any"
        && items(&success["targetReplicatedJobs"]).next().is_none()
        && items(&spec["replicatedJobs"]).all(|job| job["template"]["spec"]["successPolicy"].is_null());
    Layout { tasks, suspended: spec["suspend"] == true, order_fix: Some(fix), needs_every_rank, ..Layout::default() }
}

fn pod_specs(set: &mut Node) -> Vec<&mut Node> {
    let in_group = group_filter(set);
    let jobs = set.all_mut("spec.replicatedJobs.*").into_iter().filter(|job| in_group(job));
    jobs.flat_map(|job| job.all_mut("template.spec.template.spec")).collect()
}

fn warnings(set: &Node) -> Vec<Warning> {
    let mut warnings = Vec::new();
    if set.text_at("spec.startupPolicy.startupPolicyOrder") == Some("InOrder") {
        warnings.push(Warning::StartsInTurn("set startupPolicyOrder: AnyOrder"));
    }
    if dependencies(set, "Ready").next().is_some() {
        warnings.push(Warning::StartsInTurn("remove dependsOn"));
    }
    let in_group = group_filter(set);
    let mut jobs = set.items_at("spec.replicatedJobs").iter().filter(|job| in_group(job));
    warnings.extend(jobs.find_map(|job| job::parallelism_warning(job.at("template.spec")?)));
    warnings
}

/// Says whether a replicated job is part of the group. One that must complete before another starts is not.
fn group_filter(set: &Node) -> impl Fn(&Node) -> bool + use<> {
    let first = dependencies(set, "Complete").filter_map(|need| need.text_at("name"));
    let first: HashSet<String> = first.map(str::to_owned).collect();
    move |job| !job.text_at("name").is_some_and(|name| first.contains(name))
}

/// The entries of every `dependsOn` that wait for `status`.
fn dependencies<'a>(set: &'a Node, status: &'a str) -> impl Iterator<Item = &'a Node> {
    let needs = set.items_at("spec.replicatedJobs").iter().flat_map(|job| job.items_at("dependsOn"));
    needs.filter(move |need| need.text_at("status") == Some(status))
}
