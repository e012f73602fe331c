//! What the agent keeps for the pods of its own node. All of it goes with the pod.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::generation::{RestartStats, RunSlot};
use super::group::Group;
use super::plane_problems::PlaneRequest;
use super::spec::GroupSpec;
use super::state::RankState;
use super::{CallError, ErrorCode};
use crate::cluster::Cluster;
use crate::cluster::pods::Pod;

/// The groups that are kept for one pod. One more pushes out the one that it joined first.
const GROUPS_PER_POD: usize = 4;
/// A pod may start this many groups at once, and then one every `START_INTERVAL`. Each start lists a whole group.
const START_BURST: u32 = 4;
const START_INTERVAL: Duration = Duration::from_secs(5);

/// The groups that have a pod on this node. Cheap to clone.
#[derive(Clone, Default)]
pub struct Groups {
    pods: Arc<Mutex<HashMap<String, PodGroups>>>,
    restarts: Arc<Mutex<RestartStats>>,
    plane_request_changes: watch::Sender<()>,
}

/// One group, for `belay status`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupStatus {
    /// Its name, as in `peers.json`.
    pub group: String,
    /// Its number of ranks, if known.
    pub size: Option<u32>,
    /// How many ranks have a live pod that has called.
    pub present: u32,
    /// Its pods on this node.
    pub pods: Vec<String>,
    /// What one of those pods waits for, if any does.
    pub waiting: Option<String>,
}

#[derive(Default)]
struct PodGroups {
    name: String,
    memberships: Vec<Arc<Membership>>,
    run: RunSlot,
    planes: PlaneRequest,
    /// A token bucket, kept as the time at which it will be full again.
    bucket_full_at: Option<Instant>,
}

/// One local pod in one group.
pub(super) struct Membership {
    pub group: Arc<Group>,
    waiting: Mutex<Option<String>>,
}

impl Groups {
    /// Every local group, by name. It makes no call to the API server.
    pub fn list(&self) -> Vec<GroupStatus> {
        let mut groups = BTreeMap::new();
        for local in self.pods.lock().values() {
            for membership in &local.memberships {
                let group = &membership.group;
                let status = groups.entry((group.spec.name(), Arc::as_ptr(group))).or_insert_with(|| status(group));
                status.pods.push(local.name.clone());
                status.pods.sort_unstable();
                status.waiting = status.waiting.take().or_else(|| membership.waiting.lock().clone());
            }
        }
        groups.into_values().collect()
    }

    /// The restarts that this agent has opened.
    pub fn restarts(&self) -> MutexGuard<'_, RestartStats> {
        self.restarts.lock()
    }

    pub(super) fn run_slot(&self, pod: &Pod) -> RunSlot {
        self.pods.lock().entry(pod.uid.clone()).or_default().run.clone()
    }

    pub(super) fn plane_request(&self, uid: &str) -> PlaneRequest {
        self.pods.lock().get(uid).map(|local| local.planes.clone()).unwrap_or_default()
    }

    pub(super) fn change_plane_request(&self, uid: &str, change: impl FnOnce(&mut PlaneRequest)) {
        let old = self.plane_request(uid);
        let mut new = old.clone();
        change(&mut new);
        if new != old {
            self.pods.lock().entry(uid.to_owned()).or_default().planes = new;
            self.plane_request_changes.send_replace(());
        }
    }

    /// A receiver that wakes when any pod's [`PlaneRequest`] changes.
    pub(super) fn plane_request_changes(&self) -> watch::Receiver<()> {
        self.plane_request_changes.subscribe()
    }

    /// Puts `pod` in the group that `spec` names, and starts that group if no local pod is in it yet.
    pub(super) fn join(&self, cluster: &Cluster, pod: &Pod, spec: GroupSpec) -> Result<Arc<Membership>, CallError> {
        let mut pods = self.pods.lock();
        let mut all = pods.values().flat_map(|local| &local.memberships);
        let running = all.find(|it| *it.group.spec == spec).map(|it| it.group.clone());
        let local = pods.entry(pod.uid.clone()).or_default();
        local.name.clone_from(&pod.name);
        local.memberships.retain(|it| !it.group.spec.is_outdated_for(pod));
        let group = match running {
            Some(group) => group,
            None => local.take_start_token(Instant::now()).map(|()| Arc::new(Group::start(cluster, spec)))?,
        };
        if let Some(membership) = local.memberships.iter().find(|it| Arc::ptr_eq(&it.group, &group)) {
            return Ok(membership.clone());
        }
        if local.memberships.len() == GROUPS_PER_POD {
            local.memberships.remove(0);
        }
        let membership = Arc::new(Membership { group, waiting: Mutex::default() });
        local.memberships.push(membership.clone());
        Ok(membership)
    }

    /// Forgets every pod whose UID `keep` turns down, and with the last pod of a group, the group.
    pub(super) fn retain(&self, keep: impl Fn(&str) -> bool) {
        self.pods.lock().retain(|uid, _| keep(uid));
    }
}

impl PodGroups {
    fn take_start_token(&mut self, now: Instant) -> Result<(), CallError> {
        let bucket_full_at = self.bucket_full_at.map_or(now, |until| until.max(now)) + START_INTERVAL;
        if bucket_full_at > now + START_INTERVAL * START_BURST {
            let limit = format!("a pod may start {START_BURST} at once, and then one every {START_INTERVAL:?}");
            return Err(ErrorCode::Busy.because(format!("too many new groups: {limit}")));
        }
        self.bucket_full_at = Some(bucket_full_at);
        Ok(())
    }
}

impl Membership {
    pub fn set_waiting(&self, reason: Option<String>) {
        *self.waiting.lock() = reason;
    }
}

fn status(group: &Group) -> GroupStatus {
    let mut status = GroupStatus { group: group.spec.name(), ..GroupStatus::default() };
    if let Some(Ok(state)) = &group.view.borrow().state {
        let present =
            state.ranks.iter().filter(|rank_state| matches!(rank_state, RankState::Live(pod) if pod.record.is_some()));
        (status.size, status.present) = (state.size, present.count() as u32);
    }
    status
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_starts_four_groups_at_once_and_then_one_every_five_seconds() {
        let (mut local, now) = (PodGroups::default(), Instant::now());
        let mut started =
            |at| (0..50).filter(|_| local.take_start_token(now + Duration::from_secs(at)).is_ok()).count();
        assert_eq!([0, 4, 5, 600].map(&mut started), [4, 0, 1, 4]);
    }
}
