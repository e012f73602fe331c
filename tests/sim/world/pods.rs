//! Pods: what guardians write to them, and what Kubernetes' controllers do about that.

use super::{Nanos, Seen, State};
use crate::check::Fact;
use crate::protocol::eviction::{self, Mark, NODE_FENCED, Presence, Toleration};
use crate::protocol::ids::BootId;
use crate::protocol::world::{Api, ApiFailure};

/// The UID of the pod on each node that tolerates the taint.
const TOLERANT_POD: u64 = 0;

#[derive(Clone, Debug, Default)]
pub struct Pod {
    pub ordinal: usize,
    pub uid: u64,
    pub revision: u64,
    /// The boot that last started its containers, and the last one to say so in its status.
    pub started_by: Option<BootId>,
    pub reported_by: Option<BootId>,
    /// What a guardian has written in its status.
    pub status: Option<Mark>,
    /// It has a `deletionTimestamp`.
    pub marked: bool,
    pub force_deleted: bool,
    /// A controller removes it once the pod has failed and was deleted.
    pub finalizer: bool,
    /// A webhook keeps guardians' calls to delete it waiting.
    pub undeletable: bool,
    /// Its template names the node, so its replacement comes there at once, under any taint.
    pub pinned: bool,
    /// Its kubelet does not get round to removing it while the node is tainted.
    pub lingers: bool,
}

impl Pod {
    /// One in four has a finalizer.
    pub fn new(ordinal: usize, uid: u64) -> Self {
        Self { ordinal, uid, finalizer: ordinal % 4 == 1, ..Self::default() }
    }

    /// Whether it is a StatefulSet's, as two in three are. The others are a Job's.
    pub fn keeps_name(&self) -> bool {
        self.ordinal % 3 != 2
    }

    pub fn has_volume(&self) -> bool {
        self.keeps_name() && !self.pinned
    }

    pub fn tolerates(&self) -> bool {
        self.uid == TOLERANT_POD
    }

    /// Whether it has replaced a pinned pod, and has never run.
    pub fn is_stand_in(&self) -> bool {
        self.pinned && self.started_by.is_none()
    }

    /// What an agent reads of it.
    pub(super) fn as_read(&self, node: usize) -> eviction::Pod {
        let (version, kind) = match self.keeps_name() {
            _ if self.tolerates() => ("apps/v1", "DaemonSet"),
            true => ("apps/v1", "StatefulSet"),
            false => ("batch/v1", "Job"),
        };
        let toleration = || Toleration { operator: "Exists".into(), ..Toleration::default() };
        eviction::Pod {
            namespace: "default".into(),
            name: if self.tolerates() { "belay".into() } else { format!("app-{}", self.ordinal) },
            uid: format!("{node}/{}", self.uid),
            revision: Some(self.revision.to_string()),
            controller: Some((version.into(), kind.into())),
            tolerations: Vec::from_iter(self.tolerates().then(toleration)),
            finalizers: Vec::from_iter(self.finalizer.then(|| "example.com/hold".into())),
            grace_seconds: 30,
            member: false,
            finished: self.status == Some(Mark::Failed),
            unready: self.status.map(|_| NODE_FENCED.into()),
            terminating: self.marked,
            force_deleted: self.force_deleted,
        }
    }

    /// A kubelet's pass. It starts a pod first and reports that later, and starts none that is on its way out.
    pub(super) fn sync(&mut self, boot: &Option<BootId>) {
        if self.started_by == *boot && self.reported_by != *boot {
            (self.reported_by, self.status, self.revision) = (boot.clone(), None, self.revision + 1);
        } else if !self.marked && self.status != Some(Mark::Failed) {
            self.started_by = boot.clone();
        }
    }
}

/// The node and the number in the UID of a pod that an agent has read.
fn locate(pod: &eviction::Pod) -> (usize, u64) {
    let (node, uid) = pod.uid.split_once('/').expect("a UID from the list of pods");
    (node.parse().unwrap(), uid.parse().unwrap())
}

impl State {
    pub(super) fn find_pod(&self, read: &eviction::Pod) -> Option<&Pod> {
        let (node, uid) = locate(read);
        let entry = &self.api.entries[node];
        entry.pods.iter().chain([&entry.tolerant]).find(|pod| pod.uid == uid)
    }

    /// A controller makes a replacement as soon as its cache shows that the old pod is gone.
    pub(super) fn presence(&self, read: &eviction::Pod) -> Presence {
        let (node, uid) = locate(read);
        let cached = |(it, at): &(u64, Nanos)| *it == uid && self.now - at < self.setup.pod_cache_lag;
        match self.find_pod(read) {
            Some(pod) if pod.marked => Presence::Terminating,
            Some(_) => Presence::Present,
            None if self.api.entries[node].deleted_early.iter().any(cached) => Presence::Gone,
            None => Presence::Replaced,
        }
    }

    pub(super) fn note_mark_sent(&mut self, read: &eviction::Pod) {
        let (node, uid) = locate(read);
        self.api.entries[node].marks_sent.insert(uid);
    }

    pub(super) fn mark_pod(&mut self, by: usize, read: &eviction::Pod, mark: Mark) -> Api<eviction::Pod> {
        let (node, mut pod) = self.same_revision(read)?;
        trace!(self, by, "marks {pod:?} of n{node} {mark:?}");
        self.show_checker(Fact::PodMarked { node, pod: &pod, mark });
        if mark == Mark::Failed {
            self.coverage.note(Seen::PodFailed);
        }
        pod.status = pod.status.max(Some(mark));
        Ok(self.put_pod(node, pod).as_read(node))
    }

    pub(super) fn terminate_pod(&mut self, by: usize, read: &eviction::Pod) -> Api<()> {
        let (node, pod) = self.same_revision(read)?;
        trace!(self, by, "deletes {pod:?} of n{node} gracefully");
        self.show_checker(Fact::PodTerminated { node, pod: &pod });
        self.put_pod(node, Pod { marked: true, ..pod });
        Ok(())
    }

    pub(super) fn force_delete(&mut self, by: usize, read: &eviction::Pod) {
        let ((node, uid), Some(pod)) = (locate(read), self.find_pod(read).cloned()) else { return };
        trace!(self, by, "force-deletes {pod:?} of n{node}");
        self.show_checker(Fact::ForceDelete { node, pod: &pod });
        self.coverage.note(Seen::PodForceDeleted);
        if !self.api.tainted(node) {
            self.coverage.note(Seen::PodDeletedBeforeTaint);
            self.api.entries[node].deleted_early.push((uid, self.now));
        }
        match pod.finalizer {
            true => drop(self.put_pod(node, Pod { marked: true, force_deleted: true, ..pod })),
            false => self.remove_pods(node, |pod| pod.uid == uid),
        }
    }

    fn same_revision(&self, read: &eviction::Pod) -> Api<(usize, Pod)> {
        let unchanged = |pod: &&Pod| read.revision.as_ref().is_none_or(|it| *it == pod.revision.to_string());
        let pod = self.find_pod(read).filter(unchanged).ok_or(ApiFailure::Conflict)?;
        Ok((locate(read).0, pod.clone()))
    }

    fn put_pod(&mut self, node: usize, mut new: Pod) -> Pod {
        new.revision += 1;
        let (entry, uid) = (&mut self.api.entries[node], new.uid);
        *entry.pods.iter_mut().find(|pod| pod.uid == uid).unwrap_or(&mut entry.tolerant) = new.clone();
        if new.finalizer && new.force_deleted && new.status == Some(Mark::Failed) {
            self.after(self.setup.removes_finalizers_in, move |state| state.remove_pods(node, |pod| pod.uid == uid));
        }
        new
    }

    /// The volumes that are attached to a node, and that no pod of this boot uses.
    pub(super) fn unused_volumes(&self, node: usize) -> impl Iterator<Item = usize> {
        let (entry, boot) = (&self.api.entries[node], Some(&self.hosts[node].boot.id));
        let of_old_pods = entry.pods.iter().filter(move |pod| pod.has_volume() && pod.started_by.as_ref() != boot);
        of_old_pods.map(|pod| pod.ordinal).chain(entry.idle_volumes.iter().copied())
    }

    /// Kubernetes' own taint eviction.
    pub(super) fn mark_pods(&mut self, node: usize) {
        if self.api.tainted(node) {
            for pod in &mut self.api.entries[node].pods {
                (pod.marked, pod.revision) = (true, pod.revision + 1);
            }
        }
    }

    /// Its controller makes a new pod for each one that is gone.
    pub(super) fn remove_pods(&mut self, node: usize, which: impl Fn(&Pod) -> bool) {
        for pod in Vec::from_iter(self.api.entries[node].pods.extract_if(.., |pod| which(pod))) {
            self.api.entries[node].pods_changed = self.now;
            if pod.pinned {
                let uid = self.fresh_id();
                self.api.entries[node].pods.push(Pod { pinned: true, ..Pod::new(pod.ordinal, uid) });
            } else {
                self.api.entries[node].idle_volumes.extend(pod.has_volume().then_some(pod.ordinal));
                self.api.pending_pods.push(pod.ordinal);
            }
        }
    }
}
