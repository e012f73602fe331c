//! What the agent keeps for one pod between the calls of its `belay run`, and what it does when that process dies.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use super::loss::Roster;
use super::{GroupRecord, MemberRecord};
use crate::cluster::peer_groups::{PeerGroup, PeerGroupKey};
use crate::node::record::{ANNOTATION, PodRecord};
use crate::peers::call::RETRY;
use crate::peers::local_groups::Membership;
use crate::peers::optional_watch::OptionalWatch;
use crate::peers::{CallError, ErrorCode, GroupRequest, Peers};
use crate::sys::process::Process;

/// The process that made the last call, and the number of that call.
type LastCall = Option<(Arc<Process>, u64)>;

/// One pod's `belay run`. Cheap to clone.
#[derive(Clone, Default)]
pub struct RunSlot {
    last: Arc<Mutex<LastCall>>,
    kept: Arc<tokio::sync::Mutex<Kept>>,
}

/// None of it is needed. It saves requests, and makes causes more exact.
#[derive(Default)]
pub struct Kept {
    pub joined: Option<(GroupRequest, Arc<Membership>)>,
    pub roster: Option<Arc<Roster>>,
    pub watches: Option<Watches>,
}

pub struct Watches {
    pub key: PeerGroupKey,
    pub group: OptionalWatch<PeerGroup<GroupRecord>>,
    /// Only while the pod has the lowest rank.
    pub members: OptionalWatch<MemberRecord>,
}

/// Held for the length of one call. Once it is dropped, the caller must call again or count as dead.
pub struct CallGuard {
    slot: RunSlot,
    peers: Peers,
    uid: String,
    call: u64,
    /// The caller is about to exit in good order.
    pub dismissed: bool,
}

impl RunSlot {
    /// Waits for the caller's last call to end. Two callers in one pod would end each other's generations for ever.
    pub async fn take(
        &self,
        process: &Arc<Process>,
        peers: &Peers,
        uid: &str,
    ) -> Result<(OwnedMutexGuard<Kept>, CallGuard), CallError> {
        let call = {
            let mut last = self.last.lock();
            if last.as_ref().is_some_and(|(other, _)| other.pid != process.pid && other.check_running().is_ok()) {
                return Err(
                    ErrorCode::Forbidden.because("another belay run is active in this pod, which may have only one")
                );
            }
            let call = last.as_ref().map_or(0, |(_, call)| call + 1);
            *last = Some((process.clone(), call));
            call
        };
        let guard = CallGuard { slot: self.clone(), peers: peers.clone(), uid: uid.into(), call, dismissed: false };
        Ok((self.kept.clone().lock_owned().await, guard))
    }

    /// If the process that made this call dies before it makes another, takes `runs` out of the pod's record. The
    /// other ranks then know, although the pod may stay as it is for as long as the kubelet backs off.
    async fn report_death(self, call: u64, peers: Peers, uid: String) {
        loop {
            let pod = peers.pods.subscribe().borrow().items.get(&uid).cloned();
            let Some(pod) = pod.filter(|pod| !pod.terminating && !pod.stage.is_final()) else { return };
            // Held across the write, so that the record of the next container comes after it.
            let mut newest = peers.pods.records.of(&uid).lock_owned().await;
            let Some((process, _)) = self.last.lock().clone().filter(|(_, last)| *last == call) else { return };
            if process.has_exited() {
                let Some(mut record) = newest.clone().or_else(|| PodRecord::of(&pod)) else { return };
                record.runs = false;
                if peers.cluster.annotate_pod(&pod, ANNOTATION, &newest.insert(record).to_json()).await.is_ok() {
                    return;
                }
            }
            drop(newest);
            tokio::time::sleep(RETRY).await;
        }
    }
}

impl Drop for CallGuard {
    fn drop(&mut self) {
        if !self.dismissed {
            tokio::spawn(self.slot.clone().report_death(self.call, self.peers.clone(), self.uid.clone()));
        }
    }
}
