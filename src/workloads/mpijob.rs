//! Kubeflow's MPIJob, from mpi-operator.

use super::fields::{count, label, label_number};
use super::{Framework, JobId, Layout, Position, Task, Warning, WorkloadKind};
use crate::cluster::owners::{Owner, ResourceType};
use crate::cluster::pods::Pod;
use crate::yaml::tree::Node;

const RESOURCE: ResourceType =
    ResourceType { group: "kubeflow.org", version: "v2beta1", kind: "MPIJob", plural: "mpijobs" };
const TASK: &str = "training.kubeflow.org/job-role";

pub static KIND: WorkloadKind = WorkloadKind {
    warnings,
    framework: Some(Framework { task_label: Some(TASK), ..Framework::new(RESOURCE, job_id, position, layout) }),
    ..WorkloadKind::new(RESOURCE, |job| job.all_mut("spec.mpiReplicaSpecs.*.template.spec"))
};

/// By label, because the launcher's pod belongs to a Job and the workers to the MPIJob itself.
fn job_id(pod: &Pod) -> Option<JobId> {
    label(pod, "training.kubeflow.org/operator-name").filter(|operator| *operator == "mpi-operator")?;
    Some(JobId { name: label(pod, "training.kubeflow.org/job-name")?.to_owned(), ..JobId::default() })
}

fn position(pod: &Pod) -> Option<Position> {
    match label(pod, TASK)? {
        "launcher" => Some(Position::new("launcher", 0)),
        task => Some(Position::new(task, label_number(pod, "training.kubeflow.org/replica-index")?)),
    }
}

fn layout(_: &JobId, owner: &Owner) -> Layout {
    let spec = &owner.body["spec"];
    let inside = spec["runLauncherAsWorker"] == true;
    let mut launcher = Task { unranked: !inside, ..Task::new("launcher", 1) };
    if spec["launcherCreationPolicy"] == "WaitForWorkersReady" {
        launcher.depends_on.push("worker".into());
    }
    // The operator numbers the workers from 1 when the launcher is one of them.
    let pods = count(&spec["mpiReplicaSpecs"]["Worker"]["replicas"]).unwrap_or(0);
    let workers = Task { first_index: inside.into(), ..Task::new("worker", pods) };
    let fix = "launcherCreationPolicy WaitForWorkersReady makes the launcher, which runLauncherAsWorker puts in \
               the group, only when the workers are Ready. Set it to AtStartup";
    Layout {
        tasks: vec![launcher, workers],
        suspended: spec["runPolicy"]["suspend"] == true,
        slots: count(&spec["slotsPerWorker"]),
        order_fix: Some(fix),
        ..Layout::default()
    }
}

fn warnings(job: &Node) -> Vec<Warning> {
    let ordered = job.text_at("spec.launcherCreationPolicy") == Some("WaitForWorkersReady")
        && job.text_at("spec.runLauncherAsWorker") == Some("true");
    Vec::from_iter(ordered.then_some(Warning::StartsInTurn("set launcherCreationPolicy: AtStartup")))
}
