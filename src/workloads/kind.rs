//! What a kind's file fills in.

use super::{JobId, Layout, Position, Subgroup};
use crate::cluster::owners::{Owner, ResourceType};
use crate::cluster::pods::Pod;
use crate::yaml::tree::Node;

/// One kind of workload.
#[derive(Debug)]
pub struct WorkloadKind {
    /// Its name in messages.
    pub title: &'static str,
    pub resource: ResourceType,
    /// Whether only flags can give the size of its group. Without them, `belay inject` leaves it as it is.
    pub needs_size: bool,
    /// The `spec` of each pod template in a manifest that should get the init container.
    pub pod_specs: fn(&mut Node) -> Vec<&mut Node>,
    /// What in a manifest would keep its pods from passing the barrier.
    pub warnings: fn(&Node) -> Vec<Warning>,
    /// How its pods get ranks, unless they get none or get them from another kind.
    pub framework: Option<Framework>,
}

/// A reason why the pods of a manifest would not pass the barrier. `belay inject` knows which flags lift each.
#[derive(Clone, Copy, Debug)]
pub enum Warning {
    /// Some pods start only when others are Ready. The text is the fix.
    StartsInTurn(&'static str),
    /// Some pods start only when others have ended. The text is the fix.
    Queued(&'static str),
    /// The pods get no ranks. The text is the cause and the fix.
    NoRanks(&'static str),
    /// No Service will select the pods. The text is the cause and the fix.
    NoService(&'static str),
}

/// How a kind's controller labels its pods, and where it keeps the size and start-up order of a job.
#[derive(Debug)]
pub struct Framework {
    /// Its name in `peers.json`.
    pub name: &'static str,
    /// The object that describes a job. The agent watches it, so `daemonset/rbac.yaml` must allow that.
    pub owner: ResourceType,
    /// The job and attempt that a pod is part of, if it is this framework's.
    pub job_id: fn(&Pod) -> Option<JobId>,
    /// A pod's task and index.
    pub position: fn(&Pod) -> Option<Position>,
    /// A job's tasks and their order.
    pub layout: fn(&JobId, &Owner) -> Layout,
    /// The pod annotations that these functions read. The agent drops all others.
    pub annotations: &'static [&'static str],
    /// The label that names a pod's task, if jobs have tasks.
    pub task_label: Option<&'static str>,
    /// The label that picks the pods of one job, if its controller makes no Service. Then the job needs none.
    pub job_label: Option<&'static str>,
    /// Whether its pods are the members of a lasting service, which may go on with a majority once it has been whole.
    pub keeps_quorum: bool,
    /// Whether the layout has [`super::Task::restarts`]. Then the owner is watched even when flags give the ranks.
    pub owner_counts_restarts: bool,
    /// A second object to watch, if only that can tell the attempts of a [`Subgroup`] apart.
    pub subgroup_owner: Option<SubgroupOwner>,
    /// What to add to the output folder, from a task's name and its pods' addresses in the order of their ranks.
    pub task_output: fn(&str, &[String]) -> TaskOutput,
}

/// The object, named by [`Subgroup::owner`], that owns the pods of a subgroup's present attempt.
#[derive(Debug)]
pub struct SubgroupOwner {
    pub resource: ResourceType,
    /// Its name in messages, after "the group's".
    pub title: &'static str,
    /// For each pod that the call selects, whether it is of an earlier attempt, supposing that it is of this subgroup.
    /// The owner comes without its body, and the last argument says whether flags give the ranks.
    pub superseded: fn(&Subgroup, Option<&Owner>, &[SubgroupPod], bool) -> Vec<bool>,
}

/// What [`SubgroupOwner::superseded`] knows of a pod.
#[derive(Clone, Copy, Debug)]
pub struct SubgroupPod<'a> {
    pub name: &'a str,
    pub uid: &'a str,
    /// The UID of the object that controls it.
    pub controller: &'a str,
    /// Whether it has neither ended nor begun to terminate.
    pub active: bool,
}

/// A framework's own files and variables for one task. Their names must be safe in a path and in a shell.
#[derive(Debug, Default)]
pub struct TaskOutput {
    /// Each file's name and text.
    pub files: Vec<(String, String)>,
    /// Each variable of the file `env`, and its value.
    pub variables: Vec<(String, String)>,
}

impl WorkloadKind {
    /// A kind with pod templates and nothing else. Set the other fields with `..WorkloadKind::new(…)`.
    pub(super) const fn new(resource: ResourceType, pod_specs: fn(&mut Node) -> Vec<&mut Node>) -> Self {
        Self { title: resource.kind, resource, needs_size: false, pod_specs, warnings: |_| Vec::new(), framework: None }
    }
}

impl Framework {
    /// A framework with what every one needs. Set the other fields with `..Framework::new(…)`.
    pub(super) const fn new(
        owner: ResourceType,
        job_id: fn(&Pod) -> Option<JobId>,
        position: fn(&Pod) -> Option<Position>,
        layout: fn(&JobId, &Owner) -> Layout,
    ) -> Self {
        Self {
            name: owner.kind,
            owner,
            job_id,
            position,
            layout,
            annotations: &[],
            task_label: None,
            job_label: None,
            keeps_quorum: false,
            owner_counts_restarts: false,
            subgroup_owner: None,
            task_output: |_, _| TaskOutput::default(),
        }
    }
}

impl PartialEq for Framework {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Framework {}

impl std::hash::Hash for Framework {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}
