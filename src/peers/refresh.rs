//! Keeps the files of `belay wait` up to date, so that a container that restarts reads the present table.
//!
//! The agent does it from outside, in the pod's emptyDir. A sidecar would change the pod's requests or its QoS class.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::sync::{Semaphore, mpsc};
use tokio::task::{AbortHandle, JoinSet};

use super::folder::Refresh;
use super::spec::GroupSpec;
use super::{CallEvent, Peers};
use crate::blocking::blocking;
use crate::cluster::pods::Pod;
use crate::node::record::PodRecord;

/// The name of the emptyDir volume in which the agent looks.
pub const VOLUME: &str = "belay-peers";
const RETRY: Duration = Duration::from_secs(10);

/// One pod's files at a time, so that a disk that hangs holds one thread.
static DISK: Semaphore = Semaphore::const_new(1);

impl Peers {
    /// Follows the group of each local pod that asks for it, until the agent ends. `kubelet` is the kubelet's root folder.
    pub async fn refresh_files(self, kubelet: PathBuf) {
        let (mut snapshots, mut tasks) = (self.pods.subscribe(), JoinSet::new());
        let mut followed: HashMap<String, (PodRecord, AbortHandle)> = HashMap::new();
        loop {
            let pods = snapshots.borrow_and_update().items.clone();
            let wanted: HashMap<_, _> = pods.values().filter_map(|pod| Some((&pod.uid, passed(pod)?))).collect();
            // A new record may mean a new wait, with other flags.
            followed
                .extract_if(|uid, (record, _)| wanted.get(uid) != Some(record))
                .for_each(|(_, (_, task))| task.abort());
            for (uid, record) in wanted {
                followed.entry(uid.clone()).or_insert_with(|| {
                    let folder = kubelet.join(format!("pods/{uid}/volumes/kubernetes.io~empty-dir/{VOLUME}"));
                    (record, tasks.spawn(self.clone().follow(uid.clone(), folder)))
                });
            }
            while tasks.try_join_next().is_some() {}
            if snapshots.changed().await.is_err() {
                return;
            }
        }
    }

    async fn follow(self, uid: String, folder: PathBuf) {
        while let Some(refresh) = on_disk(&folder, Refresh::read).await {
            let (sender, mut events) = mpsc::channel(1);
            let call = self.call(uid.clone(), sender);
            if call.pod().is_ok_and(|pod| GroupSpec::is_alone(&pod, &refresh.request)) {
                return;
            }
            let listing = call.list_as_asked(&refresh.request, true);
            let writing = async {
                while let Some(event) = events.recv().await {
                    let CallEvent::Peers { table } = event else { continue };
                    if let Err(error) = on_disk(&folder, move |folder| Refresh::apply(folder, &table)).await {
                        return tracing::warn!("cannot refresh the files of pod {uid}: {error:#}");
                    }
                }
            };
            tokio::select! {
                Err(error) = listing => tracing::debug!("cannot follow the group of pod {uid}: {error}"),
                () = writing => {}
            }
            tokio::time::sleep(RETRY).await;
        }
    }
}

/// The record of a pod that is past its init containers, and so past a wait whose own files could overwrite newer ones.
fn passed(pod: &Pod) -> Option<PodRecord> {
    PodRecord::of(pod).filter(|_| pod.readiness.initialized && !pod.stage.is_final() && !pod.terminating)
}

async fn on_disk<T: Send + 'static>(folder: &Path, work: impl FnOnce(&Path) -> T + Send + 'static) -> T {
    let (turn, folder) = (DISK.acquire().await, folder.to_owned());
    blocking(move || (work(&folder), turn).0).await
}
