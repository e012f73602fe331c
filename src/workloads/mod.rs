//! How each framework marks its pods, and where it keeps the size of a job.

mod batch;
mod jobset;
mod layout;
mod lws;
mod mpi;
mod statefulset;
mod volcano;

use serde_json::Value;

use crate::cluster::owners::{Owner, OwnerKind};
use crate::cluster::pods::Pod;

pub use layout::{Layout, Place, Position, Role};

/// A framework's own kinds come first, because their pods also belong to a StatefulSet or a Job.
static FRAMEWORKS: [&Framework; 6] =
    [&lws::LWS, &jobset::JOBSET, &volcano::VOLCANO, &mpi::MPI, &statefulset::STATEFULSET, &batch::JOB];

/// The annotations that some framework reads.
pub const ANNOTATIONS: [&str; 5] = [batch::INDEX, lws::SIZE, lws::LEADER, volcano::VERSION, volcano::INDEX];

pub use statefulset::STATEFULSET;
pub use volcano::VOLCANO;

/// One framework's rules.
#[derive(Debug)]
pub struct Framework {
    /// Its name in `peers.json`.
    pub name: &'static str,
    /// The object that describes a job.
    pub owner: OwnerKind,
    /// The label that names a pod's task, if jobs have tasks.
    pub task_label: Option<&'static str>,
    /// Which job and attempt a pod is part of, if it is this framework's.
    claim: fn(&Pod) -> Option<Claim>,
    position: fn(&Pod) -> Option<Position>,
    layout: fn(&Claim, &Owner) -> Layout,
}

/// What all pods of one attempt of one job have in common.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Claim {
    /// The name of the object that describes the job.
    pub name: String,
    /// Differs between attempts, and between two jobs that had one name.
    attempt: String,
    /// Which of the object's groups this is, if it has several.
    pub part: Option<Part>,
}

/// One group of a LeaderWorkerSet.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Part {
    /// The label that picks the group's pods, and its value.
    pub label: (&'static str, String),
    /// The name of the leader, and of the StatefulSet of workers that the leader owns.
    pub leader: String,
    size: u32,
}

/// One attempt of one job.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Job {
    pub framework: &'static Framework,
    pub claim: Claim,
}

impl Job {
    pub fn of(pod: &Pod) -> Option<Self> {
        FRAMEWORKS.into_iter().find_map(|framework| Some(Self { framework, claim: (framework.claim)(pod)? }))
    }

    pub fn includes(&self, pod: &Pod) -> bool {
        (self.framework.claim)(pod).as_ref() == Some(&self.claim)
    }

    /// Whether `pod` is of this same job, but of another attempt.
    pub fn is_other_attempt(&self, pod: &Pod) -> bool {
        let claim = (self.framework.claim)(pod);
        claim.is_some_and(|claim| claim.name == self.claim.name && claim.attempt != self.claim.attempt)
    }

    /// Whether `pod` is of this job, and of this group if the job has several, in whichever attempt.
    pub fn is_same_group(&self, pod: &Pod) -> bool {
        let group = |claim: &Claim| claim.part.as_ref().map(|part| part.label.1.clone());
        let claim = (self.framework.claim)(pod);
        claim.is_some_and(|claim| claim.name == self.claim.name && group(&claim) == group(&self.claim))
    }

    /// Whether only the owner can tell that some of its pods have been superseded.
    pub fn owner_counts_restarts(&self) -> bool {
        *self.framework == jobset::JOBSET
    }

    pub fn position(&self, pod: &Pod) -> Option<Position> {
        (self.framework.position)(pod)
    }

    pub fn layout(&self, owner: &Owner) -> Layout {
        (self.framework.layout)(&self.claim, owner)
    }
}

impl std::fmt::Display for Job {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{} {}", self.framework.owner.kind, self.claim.name)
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

impl Claim {
    /// The claim of a pod that an object of `kind` controls directly.
    fn by_controller(pod: &Pod, kind: OwnerKind) -> Option<Self> {
        let controller = pod.controller.as_ref().filter(|controller| controller.is(kind))?;
        Some(Self { name: controller.name.clone(), attempt: controller.uid.clone(), part: None })
    }
}

/// A label, or else the annotation of that name, where older releases of a framework put it.
fn mark<'a>(pod: &'a Pod, key: &str) -> Option<&'a str> {
    pod.labels.get(key).or_else(|| pod.annotations.get(key)).map(String::as_str)
}

fn number(pod: &Pod, key: &str) -> Option<u32> {
    mark(pod, key)?.parse().ok()
}

/// The number at the end of a name such as `train-3`.
fn ordinal(pod: &Pod) -> Option<u32> {
    pod.name.rsplit_once('-')?.1.parse().ok()
}

fn count(value: &Value) -> Option<u32> {
    value.as_u64().map(|count| u32::try_from(count).unwrap_or(u32::MAX))
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}
