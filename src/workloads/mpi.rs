//! Kubeflow's MPIJob, from mpi-operator.

use super::{Claim, Framework, Layout, Position, Role, count, mark, number};
use crate::cluster::owners::{Owner, OwnerKind};
use crate::cluster::pods::Pod;

const TASK: &str = "training.kubeflow.org/job-role";

pub static MPI: Framework = Framework {
    name: "MPIJob",
    owner: OwnerKind { group: "kubeflow.org", version: "v2beta1", kind: "MPIJob", plural: "mpijobs" },
    task_label: Some(TASK),
    claim,
    position,
    layout,
};

/// By label, because the launcher's pod belongs to a Job and the workers to the MPIJob itself.
fn claim(pod: &Pod) -> Option<Claim> {
    mark(pod, "training.kubeflow.org/operator-name").filter(|operator| *operator == "mpi-operator")?;
    Some(Claim { name: pod.labels.get("training.kubeflow.org/job-name")?.clone(), ..Claim::default() })
}

fn position(pod: &Pod) -> Option<Position> {
    match mark(pod, TASK)? {
        "launcher" => Some(Position::new("launcher", 0)),
        role => Some(Position::new(role, number(pod, "training.kubeflow.org/replica-index")?)),
    }
}

fn layout(_: &Claim, owner: &Owner) -> Layout {
    let spec = &owner.body["spec"];
    let inside = spec["runLauncherAsWorker"] == true;
    let mut launcher = Role { onlooker: !inside, ..Role::new("launcher", 1) };
    if spec["launcherCreationPolicy"] == "WaitForWorkersReady" {
        launcher.after.push("worker".into());
    }
    // The operator numbers the workers from 1 when the launcher is one of them.
    let pods = count(&spec["mpiReplicaSpecs"]["Worker"]["replicas"]).unwrap_or(0);
    let workers = Role { first: inside.into(), ..Role::new("worker", pods) };
    let order = "launcherCreationPolicy WaitForWorkersReady makes the launcher, which runLauncherAsWorker puts in \
                 the group, only when the workers are Ready. Set it to AtStartup";
    Layout {
        roles: vec![launcher, workers],
        suspended: spec["runPolicy"]["suspend"] == true,
        slots: count(&spec["slotsPerWorker"]),
        order: Some(order),
    }
}
