//! This node's pods, from the one watch that the agent has on them, and the newest record of each.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

use super::reboot;
use super::record::{self, PodRecord};
use crate::cluster::pods::Pod;
use crate::cluster::{Cluster, Snapshot, Watched};
use crate::nic;

/// The pods that are bound to this node. Cheap to clone.
#[derive(Clone)]
pub struct LocalPods {
    /// The name of this node's Node object.
    pub node: Arc<str>,
    pub records: Records,
    watch: Arc<Watched<Pod>>,
}

/// The newest record of each pod, which the API server may not show yet. Cheap to clone.
#[derive(Clone, Default)]
pub struct Records(Arc<Mutex<HashMap<String, RecordLock>>>);

/// One pod's record, behind the lock that orders its writes.
type RecordLock = Arc<tokio::sync::Mutex<Option<PodRecord>>>;

impl LocalPods {
    /// Starts the watch, which needs no answer from the API server. Of a pod's annotations it keeps Belay's own,
    /// those that planes read, and `annotations`.
    pub fn watch(cluster: &Cluster, node: Arc<str>, annotations: Vec<&'static str>) -> Self {
        let watch = cluster.watch_node_pods(&node, move |mut pod| {
            let read = [&nic::ANNOTATIONS[..], &annotations, &[record::ANNOTATION]];
            pod.annotations.retain(|key, _| read.iter().any(|keys| keys.contains(&key.as_str())));
            pod
        });
        let records = Records::default();
        tokio::spawn(records.clone().forget_ended(watch.subscribe()));
        tokio::spawn(reboot::mark_stale_records(cluster.clone(), records.clone(), watch.subscribe()));
        Self { node, records, watch: Arc::new(watch) }
    }

    /// A receiver that wakes when a pod changes.
    pub fn subscribe(&self) -> watch::Receiver<Snapshot<Pod>> {
        self.watch.subscribe()
    }
}

impl Records {
    pub fn of(&self, uid: &str) -> RecordLock {
        self.0.lock().entry(uid.to_owned()).or_default().clone()
    }

    async fn forget_ended(self, mut pods: watch::Receiver<Snapshot<Pod>>) {
        while pods.changed().await.is_ok() {
            let pods = pods.borrow_and_update();
            let mut records = self.0.lock();
            records.retain(|uid, _| pods.items.get(uid).is_some_and(|pod| !pod.stage.is_final()));
        }
    }
}
