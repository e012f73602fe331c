//! The shape of a job, in terms that fit every framework.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

/// The most tasks that a job may have, and that one task may depend on. A task without pods adds no rank, so the
/// limit on ranks does not bound them.
const MAX_TASKS: usize = 256;

/// A job's tasks. Ranks run through them in order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layout {
    pub roles: Vec<Role>,
    pub suspended: bool,
    /// Processes for each pod.
    pub slots: Option<u32>,
    /// The setting that starts some pods only after others, and how to change it.
    pub order: Option<&'static str>,
}

/// One task: `copies` sets of `pods` pods each.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Role {
    pub name: String,
    pub copies: u32,
    pub pods: u32,
    /// The index of each copy's first pod.
    pub first: u32,
    /// Whether its pods only look on, and have no rank.
    pub onlooker: bool,
    /// Whether each pod starts only when the one before is Ready.
    pub one_by_one: bool,
    /// How many pods of a copy may run at once, if not all.
    pub at_once: Option<u32>,
    /// The tasks that must be Ready before this one starts.
    pub after: Vec<String>,
    /// Whether one of `after` is enough.
    pub after_any: bool,
    /// Whether it must run to its end before some other task starts.
    pub prelude: bool,
    /// How often each copy has been restarted alone.
    pub restarts: Vec<u32>,
}

/// Where a pod's labels put it in a [`Layout`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Position {
    pub role: String,
    pub copy: u32,
    pub index: u32,
    /// The restart of its copy that it was made for.
    pub restart: u32,
}

/// What a [`Position`] comes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Rank(u32),
    /// It has no rank, but may wait for those that have.
    Onlooker,
    /// A later attempt has taken its place.
    Superseded,
    /// The job has no such position.
    Nowhere,
}

impl Role {
    pub fn new(name: impl Into<String>, pods: u32) -> Self {
        Self { name: name.into(), copies: 1, pods, ..Self::default() }
    }

    fn ranks(&self) -> u64 {
        if self.onlooker { 0 } else { u64::from(self.copies) * u64::from(self.pods) }
    }
}

impl Position {
    pub fn new(role: impl Into<String>, index: u32) -> Self {
        Self { role: role.into(), index, ..Self::default() }
    }
}

impl Place {
    pub fn rank(self) -> Option<u32> {
        if let Self::Rank(rank) = self { Some(rank) } else { None }
    }
}

impl Layout {
    pub fn size(&self) -> u64 {
        self.roles.iter().fold(0, |size, role| size.saturating_add(role.ranks()))
    }

    /// Refuses a job with too many tasks for [`Self::narrow`] and [`Self::held_by`], which are more than linear.
    pub fn check_tasks(&self) -> Result<(), String> {
        let tasks = self.roles.iter().map(|role| role.after.len()).fold(self.roles.len(), usize::max);
        if tasks > MAX_TASKS {
            let limit = format!("a job may have at most {MAX_TASKS} tasks, and this one names {tasks}");
            return Err(format!("{limit}; pass --rank-label and --size"));
        }
        Ok(())
    }

    /// Takes the ranks from every task that `wanted` turns down. A prelude never runs beside the tasks that
    /// follow it, so it keeps its ranks only if nothing but preludes is wanted.
    pub fn narrow(&mut self, wanted: impl Fn(&str) -> bool) {
        let only_preludes = self.roles.iter().all(|role| role.prelude || !wanted(&role.name));
        for role in &mut self.roles {
            role.onlooker |= !wanted(&role.name) || (role.prelude && !only_preludes);
        }
    }

    /// The tasks that have ranks, where tasks have names.
    pub fn tasks(&self) -> Vec<String> {
        self.roles.iter().filter(|role| !role.onlooker && !role.name.is_empty()).map(|role| role.name.clone()).collect()
    }

    /// A function that places any position in constant time.
    pub fn placer(&self) -> impl Fn(&Position) -> Place {
        let spans: HashMap<&str, _> = self.spans().map(|(role, span)| (role.name.as_str(), (role, span))).collect();
        move |position| {
            let Some((role, span)) = spans.get(position.role.as_str()) else { return Place::Nowhere };
            if role.onlooker {
                return Place::Onlooker;
            }
            if role.restarts.get(position.copy as usize).is_some_and(|restarts| position.restart < *restarts) {
                return Place::Superseded;
            }
            let index = position.index.checked_sub(role.first).filter(|index| *index < role.pods);
            let offset = index.map(|index| position.copy.saturating_mul(role.pods).saturating_add(index));
            let rank = offset.map(|offset| span.start.saturating_add(offset)).filter(|rank| span.contains(rank));
            rank.map_or(Place::Nowhere, Place::Rank)
        }
    }

    /// The ranks whose pods will not be made while a pod of task `own` and of rank `waiter` is not Ready.
    pub fn held_by(&self, own: &str, waiter: Option<u32>) -> Vec<u32> {
        let mut unready = HashSet::from([own]);
        while let Some(next) = self.roles.iter().find(|role| {
            let mut waits = role.after.iter().map(|name| unready.contains(name.as_str()));
            let held = if role.after_any { waits.all(|it| it) } else { waits.any(|it| it) };
            held && !role.after.is_empty() && !unready.contains(role.name.as_str())
        }) {
            unready.insert(&next.name);
        }
        let mut held = Vec::new();
        for (role, span) in self.spans() {
            let follows = role.name != own && unready.contains(role.name.as_str());
            let queued = |rank: u32| role.at_once.is_some_and(|at_once| (rank - span.start) % role.pods >= at_once);
            let later = |rank: u32| role.one_by_one && Some(rank) > waiter;
            held.extend(span.clone().filter(|rank| follows || queued(*rank) || later(*rank)));
        }
        held
    }

    fn spans(&self) -> impl Iterator<Item = (&Role, Range<u32>)> {
        self.roles.iter().scan(0u32, |next, role| {
            let start = *next;
            *next = start.saturating_add(u32::try_from(role.ranks()).unwrap_or(u32::MAX));
            Some((role, start..*next))
        })
    }
}
