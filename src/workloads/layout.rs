//! The shape of a job, in terms that fit every framework.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;

use super::RankSet;

/// The most tasks that a job may have, and that one task may depend on. A task without pods adds no rank, so the
/// limit on ranks does not bound them.
pub const MAX_TASKS: usize = 256;

/// A job's tasks. Ranks run through them in order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layout {
    pub tasks: Vec<Task>,
    pub suspended: bool,
    /// Processes for each pod.
    pub slots: Option<u32>,
    /// The setting that starts some pods only after others, and how to change it.
    pub order_fix: Option<&'static str>,
    /// Whether the job ends only when every rank has. Then a rank that has finished can wait for the rest.
    pub needs_every_rank: bool,
    /// How many ranks the job is meant to run without, if the cluster has no room for them. [`Task::spare`] holds too.
    pub spare: u32,
    /// Whether a pod that has succeeded gets no successor, where [`Self::completed`] does not say so.
    pub keeps_succeeded: bool,
    /// The ranks that have succeeded, and will get no other pod.
    pub completed: RankSet,
    /// The ranks that have failed, and will get no other pod.
    pub abandoned: RankSet,
    /// The UID of the object that describes the job.
    pub owner_uid: String,
}

/// One task of a job: `replicas` sets of `pods` pods each.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Task {
    pub name: String,
    pub replicas: u32,
    pub pods: u32,
    /// The index of each replica's first pod.
    pub first_index: u32,
    /// How many of its pods the job can do without.
    pub spare: u32,
    /// Whether its pods have no rank. They may still wait for those that have.
    pub unranked: bool,
    /// Whether each pod starts only when the one before is Ready.
    pub ordered_ready: bool,
    /// How many pods of a replica may run at once, if not all.
    pub parallelism: Option<u32>,
    /// The tasks that must be Ready before this one starts.
    pub depends_on: Vec<String>,
    /// Whether one of `depends_on` is enough.
    pub depends_on_any: bool,
    /// Those of `depends_on` that must have run to their end.
    pub follows: Vec<String>,
    /// Whether its pods carry no index, and take their turn by name. More of them than `pods` make the task larger.
    pub by_name: bool,
    /// Whether its template asks the admission webhook for Belay.
    pub labelled: bool,
    /// How often each replica has been restarted alone.
    pub restarts: Vec<u32>,
}

/// Where a pod's labels put it in a [`Layout`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Position {
    pub task: String,
    pub replica: u32,
    pub index: u32,
    /// The restart of its replica that it was made for.
    pub restart: u32,
}

/// The rank that a [`Position`] has in its group, or why it has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    Rank(u32),
    /// It has no rank, but may wait for those that have.
    Unranked,
    /// A later attempt has taken its place.
    Superseded,
    /// The job has no such position.
    OutOfRange,
}

impl Task {
    pub fn new(name: impl Into<String>, pods: u32) -> Self {
        Self { name: name.into(), replicas: 1, pods, ..Self::default() }
    }

    pub fn ranks(&self) -> u64 {
        if self.unranked { 0 } else { u64::from(self.replicas) * u64::from(self.pods) }
    }
}

impl Position {
    pub fn new(task: impl Into<String>, index: u32) -> Self {
        Self { task: task.into(), index, ..Self::default() }
    }
}

impl Placement {
    pub fn rank(self) -> Option<u32> {
        if let Self::Rank(rank) = self { Some(rank) } else { None }
    }
}

impl Layout {
    /// Pods that are all alike, and of which any number may run.
    pub fn of_replicas(pods: u32) -> Self {
        Self {
            tasks: vec![Task { by_name: true, spare: u32::MAX, ..Task::new("", pods) }],
            spare: u32::MAX,
            ..Self::default()
        }
    }

    pub fn size(&self) -> u64 {
        self.tasks.iter().fold(0, |size, task| size.saturating_add(task.ranks()))
    }

    /// How many of the `absent` ranks, which are in order, the job can do without.
    pub fn spare_among(&self, absent: &[u32]) -> u32 {
        let below = |end: u32| absent.partition_point(|rank| *rank < end) as u32;
        self.spans()
            .map(|(task, span)| task.spare.min(below(span.end) - below(span.start)))
            .sum::<u32>()
            .min(self.spare)
    }

    /// Refuses a job with too many tasks for [`Self::narrow`] and [`Self::blocked_by`], which are more than linear.
    pub fn check_tasks(&self) -> Result<(), String> {
        let tasks = self.tasks.iter().map(|task| task.depends_on.len()).fold(self.tasks.len(), usize::max);
        if tasks > MAX_TASKS {
            let limit = format!("a job may have at most {MAX_TASKS} tasks, and this one names {tasks}");
            return Err(format!("{limit}; pass --rank-label and --size"));
        }
        Ok(())
    }

    /// For each task, those that have run to their end before it starts.
    pub fn stages(&self) -> HashMap<&str, BTreeSet<&str>> {
        let mut stages: HashMap<&str, BTreeSet<&str>> = HashMap::new();
        // A task can follow only those that are listed before it.
        for task in &self.tasks {
            let mut ended: BTreeSet<_> = task.follows.iter().map(String::as_str).collect();
            let mut earlier: Vec<_> = task.depends_on.iter().filter_map(|name| stages.get(name.as_str())).collect();
            earlier.dedup();
            ended.extend(earlier.into_iter().flatten());
            stages.insert(&task.name, ended);
        }
        stages
    }

    /// Takes the ranks from every task that `wanted` turns down, or that the webhook leaves out. A task never runs
    /// beside those that follow it, so it loses its ranks too if one of them is wanted.
    pub fn narrow(&mut self, wanted: impl Fn(&str) -> bool) {
        let by_label = self.tasks.iter().any(|task| task.labelled);
        let is_wanted = |task: &Task| wanted(&task.name) && (task.labelled || !by_label);
        let stages = self.stages();
        let ended = self.tasks.iter().filter(|task| is_wanted(task)).flat_map(|task| &stages[task.name.as_str()]);
        let ended: HashSet<String> = ended.map(|name| (*name).to_owned()).collect();
        for task in &mut self.tasks {
            task.unranked |= !is_wanted(task) || ended.contains(&task.name);
        }
    }

    /// The tasks that have ranks, where tasks have names.
    pub fn ranked_tasks(&self) -> Vec<String> {
        self.tasks.iter().filter(|task| !task.unranked && !task.name.is_empty()).map(|task| task.name.clone()).collect()
    }

    /// A function that places any position in constant time.
    pub fn placer(&self) -> impl Fn(&Position) -> Placement + use<> {
        let spans: HashMap<_, _> = self.spans().map(|(task, span)| (task.name.clone(), (task.clone(), span))).collect();
        move |position| {
            let Some((task, span)) = spans.get(&position.task) else { return Placement::OutOfRange };
            if task.unranked {
                return Placement::Unranked;
            }
            if task.restarts.get(position.replica as usize).is_some_and(|restarts| position.restart < *restarts) {
                return Placement::Superseded;
            }
            let index = position.index.checked_sub(task.first_index).filter(|index| *index < task.pods);
            let offset = index.map(|index| position.replica.saturating_mul(task.pods).saturating_add(index));
            let rank = offset.map(|offset| span.start.saturating_add(offset)).filter(|rank| span.contains(rank));
            rank.map_or(Placement::OutOfRange, Placement::Rank)
        }
    }

    /// The ranks whose pods will not be made while a pod of task `own` and of rank `waiter` waits, `ready` or not.
    pub fn blocked_by(&self, own: &str, waiter: Option<u32>, ready: bool) -> Vec<u32> {
        let mut unready = HashSet::from([own]);
        while let Some(next) = self.tasks.iter().find(|task| {
            let mut waits = task.depends_on.iter().map(|name| unready.contains(name.as_str()));
            let blocked = if task.depends_on_any { waits.all(|it| it) } else { waits.any(|it| it) };
            blocked && !task.depends_on.is_empty() && !unready.contains(task.name.as_str())
        }) {
            unready.insert(&next.name);
        }
        let (mut blocked, stages) = (Vec::new(), self.stages());
        for (task, span) in self.spans() {
            let follows = task.name != own && unready.contains(task.name.as_str());
            let next_stage = stages[task.name.as_str()].contains(own);
            let queued = |rank: u32| {
                next_stage || task.parallelism.is_some_and(|parallelism| (rank - span.start) % task.pods >= parallelism)
            };
            let later = |rank: u32| task.ordered_ready && Some(rank) > waiter;
            blocked.extend(span.clone().filter(|rank| queued(*rank) || (!ready && (follows || later(*rank)))));
        }
        blocked
    }

    /// Those of [`Self::blocked_by`] that are made as soon as the waiting pod is Ready.
    pub fn held_back_by(&self, own: &str, waiter: Option<u32>) -> Vec<u32> {
        let (mut held, for_good) = (self.blocked_by(own, waiter, false), self.blocked_by(own, waiter, true));
        held.retain(|rank| for_good.binary_search(rank).is_err());
        held
    }

    /// Each task, and its ranks.
    pub fn spans(&self) -> impl Iterator<Item = (&Task, Range<u32>)> {
        self.tasks.iter().scan(0u32, |next, task| {
            let start = *next;
            *next = start.saturating_add(u32::try_from(task.ranks()).unwrap_or(u32::MAX));
            Some((task, start..*next))
        })
    }
}
