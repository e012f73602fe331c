//! Runs a [`NicReconciler`] for each of the node's pods that has planes or the readiness gate.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, broadcast, watch};
use tokio::task::JoinSet;

use super::nic_reconciler::{NicReconciler, Shared};
use crate::cluster::pods::Pod;
use crate::config::Config;
use crate::nic::{Changes, Place};
use crate::node::LocalPods;
use crate::node::events::EventRecorder;
use crate::node::links::Links;
use crate::node::record::PodRecord;

/// Pods that are looked at, and pods that are written to, at one time. Each takes a thread or a connection.
const AT_ONCE: usize = 8;
/// The pause between two batches of the kernel's notices. On a node that speaks BGP they never stop.
const REST: Duration = Duration::from_millis(10);
/// How often every pod is looked at while the kernel's notices cannot be had.
const POLL: Duration = Duration::from_secs(2);

/// Runs until the agent ends.
pub async fn tend(
    events: EventRecorder,
    config: watch::Receiver<Arc<Config>>,
    local: LocalPods,
    links: watch::Receiver<Option<Links>>,
) {
    let (kernel, api, changes) = (Semaphore::new(AT_ONCE), Semaphore::new(AT_ONCE), broadcast::Sender::new(64));
    let mut snapshots = local.subscribe();
    let (cluster, records) = (events.cluster.clone(), local.records.clone());
    let shared = Arc::new(Shared { cluster, events, config, records, links, changes, kernel, api });
    // A tender ends when its sender is dropped, and the relay when its set is.
    let mut tended = BTreeMap::<String, watch::Sender<Arc<Pod>>>::new();
    let mut relays = JoinSet::new();
    loop {
        let mut pods = snapshots.borrow_and_update().items.clone();
        pods.retain(|_, pod| !pod.stage.is_final() && (pod.readiness.gated || has_planes(pod)));
        tended.retain(|uid, _| pods.contains_key(uid));
        if !pods.values().any(|pod| has_planes(pod)) {
            relays = JoinSet::new();
        } else if relays.is_empty() {
            relays.spawn(relay(shared.changes.clone()));
        }
        for (uid, pod) in pods {
            let start = || {
                let (sender, pod) = watch::channel(pod.clone());
                tokio::spawn(NicReconciler::new(shared.clone(), pod).run());
                sender
            };
            tended.entry(uid).or_insert_with(start).send_if_modified(|old| std::mem::replace(old, pod) != *old);
        }
        if snapshots.changed().await.is_err() {
            return;
        }
    }
}

fn has_planes(pod: &Pod) -> bool {
    PodRecord::last_of(pod).is_some_and(|record| !record.planes.is_empty())
}

/// Passes the kernel's notices on to the tenders.
async fn relay(tenders: broadcast::Sender<Place>) {
    let mut warned = false;
    loop {
        let opened = Changes::of_pods().await;
        // Something may have changed while nobody listened.
        let _ = tenders.send(Place::Unknown);
        let pass_on = async {
            let mut changes = opened?;
            loop {
                // The node's own come through `links`, without its routes.
                for place in changes.next().await?.into_iter().filter(|place| *place != Place::Node) {
                    let _ = tenders.send(place);
                }
                tokio::time::sleep(REST).await;
            }
        };
        let Err::<std::convert::Infallible, crate::nic::NicError>(error) = pass_on.await;
        if !std::mem::replace(&mut warned, true) {
            tracing::warn!("{error}; polling instead");
        }
        tokio::time::sleep(POLL).await;
    }
}
