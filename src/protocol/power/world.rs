//! What the power controller needs from outside, beside the traits that it shares with agents.

#![expect(async_fn_in_trait, reason = "the controller runs on one thread")]

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::plan::{Plan, Template};
use super::status::{JobId, Marks, PowerFence};
use crate::protocol::budget::Budget;
use crate::protocol::ids::{NodeName, Version};
use crate::protocol::node::Node;
use crate::protocol::record::{Lease, Record};
use crate::protocol::world::{Api, Clock, LeaseApi, NodeApi, PodApi, Reporter};

/// All that the controller uses.
pub trait PowerWorld: Clock + Reporter + NodeApi + LeaseApi + PodApi + FleetApi + JobApi + ControllerApi {}

impl<W: Clock + Reporter + NodeApi + LeaseApi + PodApi + FleetApi + JobApi + ControllerApi> PowerWorld for W {}

/// The nodes and their templates.
pub trait FleetApi {
    /// Every node as watches last showed it, once they and the templates' watch have all listed.
    fn members(&self) -> Option<Vec<Member>>;
    /// A PodTemplate, as a watch last showed it.
    fn template(&self, name: &str) -> Option<Arc<Template>>;
    /// Asks the record's guardians for their silence about it, and gives the answers that have come within `wait`.
    async fn ask_guardians(&self, record: &Record, wait: Duration) -> Vec<Duration>;
    /// Gives a Node these marks, if it is still that version.
    async fn mark_node(&self, node: &Node, marks: &Marks) -> Api<()>;
}

/// Fencing Jobs and after-hooks.
pub trait JobApi {
    /// A node's Jobs, and what is left of their pods. The pods are listed after the Jobs.
    async fn jobs(&self, node: &Node) -> Api<Jobs>;
    /// Creates a Job, suspended.
    async fn create_job(&self, order: JobOrder<'_>) -> Api<JobId>;
    /// Lets that very Job run, unless it has been deleted.
    async fn start_job(&self, job: &Job) -> Api<()>;
    /// Deletes a suspended Job, if it is still that version.
    async fn delete_job(&self, job: &Job) -> Api<()>;
    /// Has Kubernetes end a Job that runs, as if its time were up.
    async fn stop_job(&self, job: &Job) -> Api<()>;
}

/// The controller's own objects.
pub trait ControllerApi {
    /// The version of the leader's Lease, and the node of the replica that holds it.
    async fn leader(&self) -> Api<Option<(Version, NodeName)>>;
    /// Writes that Lease, if it is still that version, or creates it if there is no `old`.
    async fn write_leader(&self, old: Option<&Version>, holder: &NodeName) -> Api<()>;
    /// The budget in force, or what is wrong with it.
    async fn power_budget(&self) -> Api<Result<Budget, String>>;
    /// The taken slots, and their version unless none was ever taken.
    async fn power_slots(&self) -> Api<(Option<Version>, Vec<PowerSlot>)>;
    /// Replaces them, if they are still that version.
    async fn write_power_slots(&self, old: Option<&Version>, slots: Vec<PowerSlot>) -> Api<()>;
}

/// A node and its two Leases.
#[derive(Clone, Debug)]
pub struct Member {
    /// Its Node.
    pub node: Arc<Node>,
    /// Its agent's Lease.
    pub lease: Option<Lease>,
    /// The version of its kubelet's Lease.
    pub kubelet: Option<Version>,
    /// The time between that Lease's renewals.
    pub renewal: Duration,
}

/// A fence's place in the budget.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PowerSlot {
    /// The node.
    pub node: NodeName,
    /// The fence's ID.
    pub fence: Arc<str>,
}

/// What a new Job is for.
pub struct JobOrder<'a> {
    /// The node that it is about.
    pub node: &'a Node,
    /// The fence, as it is before this Job.
    pub fence: &'a PowerFence,
    /// How that node is fenced.
    pub plan: &'a Plan,
    /// The after-hook's template, if it is that and not the fence itself.
    pub hook: Option<&'a Template>,
    /// The nodes on which it must not run.
    pub avoid: Vec<NodeName>,
}

/// The Jobs about one node.
#[derive(Clone, Debug, Default)]
pub struct Jobs {
    /// Those that exist.
    pub jobs: Vec<Job>,
    /// A pod of theirs, or of one that was deleted, has not finished.
    pub pod_left: bool,
}

/// One version of a Job.
#[derive(Clone, Debug)]
pub struct Job {
    /// Its name.
    pub name: Arc<str>,
    /// The version.
    pub version: Version,
    /// It is an after-hook.
    pub is_hook: bool,
    /// What has come of it.
    pub state: JobState,
}

/// What has come of a Job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum JobState {
    /// It has never been started.
    Suspended,
    /// It has been, and its pod is doing this.
    Running(String),
    /// Its pod has succeeded.
    Succeeded,
    /// It has failed for this reason, and will get no more pods. One may still run.
    Failed(String),
}

impl Member {
    /// Its Lease's content, unless that is unreadable or left from an earlier Node of this name.
    pub fn record(&self) -> Option<&Record> {
        self.lease.as_ref()?.record.as_deref().filter(|record| record.uid == self.node.uid)
    }
}

impl Jobs {
    /// The Job with that ID, unless it has been deleted.
    pub fn find(&self, id: &JobId) -> Option<&Job> {
        self.jobs.iter().find(|job| job.version.uid == id.uid)
    }

    /// Whether none of them can switch a machine off any more.
    pub fn have_ended(&self) -> bool {
        !self.pod_left && self.jobs.iter().all(|job| matches!(job.state, JobState::Succeeded | JobState::Failed(_)))
    }
}
