//! Keeps the NICs of this node's running pods as they were recorded, and tells an observer how they are.

mod pod;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, broadcast, watch};
use tokio::task::JoinSet;

use self::pod::{NodeResources, PodReconciler};
use crate::cluster::pods::Pod;
use crate::config::Config;
use crate::nic::{NetlinkMonitor, NetnsId, NicProblem, Nics};
use crate::node::LocalPods;
use crate::node::claims::NodeClaims;
use crate::node::events::EventRecorder;
use crate::node::links::Links;
use crate::node::record::PodRecord;
use crate::node::tenants::Tenants;

/// Pods that are checked at one time. Each takes a thread.
const CONCURRENT_CHECKS: usize = 8;
/// The pause between two batches of netlink notifications. On a node that speaks BGP they never stop.
const MIN_INTERVAL: Duration = Duration::from_millis(10);
/// How often every pod is looked at while the kernel's notifications cannot be had.
const POLL: Duration = Duration::from_secs(2);

/// The state of a pod's NICs, after any repair.
#[derive(Debug)]
pub enum NicStatus {
    /// It has recorded none.
    NoPlanes,
    /// The sandbox in which they were set up is gone.
    SandboxGone,
    /// They could not be checked, for this reason.
    Unknown(String),
    /// Its NICs, and the problems that remain by plane, each with the reason why a repair failed, if one did.
    Checked(Nics, BTreeMap<String, (NicProblem, Option<String>)>),
}

/// Acts on the state of pods' NICs. Each pod gets a clone of its own.
pub trait NicObserver: Clone + Send + 'static {
    /// Whether it wants to hear of `pod` even while that has no planes.
    fn is_interested_in(&self, pod: &Pod) -> bool;

    /// Takes the result of one check. If it returns false, the pod is checked again soon.
    fn observe(&mut self, pod: &Pod, status: &NicStatus) -> impl Future<Output = bool> + Send;
}

/// Runs one reconciler for each pod that needs it, until the agent ends.
pub async fn run(
    events: EventRecorder,
    config: watch::Receiver<Arc<Config>>,
    local: LocalPods,
    claims: NodeClaims,
    tenants: Tenants,
    links: watch::Receiver<Option<Links>>,
    observer: impl NicObserver,
) {
    let (kernel, changes) = (Semaphore::new(CONCURRENT_CHECKS), broadcast::Sender::new(64));
    let mut snapshots = local.subscribe();
    let (cluster, records) = (events.cluster.clone(), local.records.clone());
    let shared = Arc::new(NodeResources { cluster, events, config, records, claims, tenants, links, changes, kernel });
    // A reconciler ends when its sender is dropped, and the relay when its set is.
    let mut running = BTreeMap::<String, watch::Sender<Arc<Pod>>>::new();
    let mut relays = JoinSet::new();
    loop {
        let mut pods = snapshots.borrow_and_update().items.clone();
        pods.retain(|_, pod| !pod.stage.is_final() && (observer.is_interested_in(pod) || has_planes(pod)));
        running.retain(|uid, _| pods.contains_key(uid));
        if !pods.values().any(|pod| has_planes(pod)) {
            relays = JoinSet::new();
        } else if relays.is_empty() {
            relays.spawn(relay(shared.changes.clone()));
        }
        for (uid, pod) in pods {
            let start = || {
                let (sender, pod) = watch::channel(pod.clone());
                tokio::spawn(PodReconciler::new(shared.clone(), pod).run(observer.clone()));
                sender
            };
            running.entry(uid).or_insert_with(start).send_if_modified(|old| std::mem::replace(old, pod) != *old);
        }
        if snapshots.changed().await.is_err() {
            return;
        }
    }
}

fn has_planes(pod: &Pod) -> bool {
    PodRecord::last_of(pod).is_some_and(|record| !record.planes.is_empty())
}

/// Passes the kernel's notifications on to the reconcilers.
async fn relay(reconcilers: broadcast::Sender<NetnsId>) {
    let mut warned = false;
    loop {
        let opened = NetlinkMonitor::of_pods().await;
        // Something may have changed while nobody listened.
        let _ = reconcilers.send(NetnsId::Unknown);
        let pass_on = async {
            let mut changes = opened?;
            loop {
                // The node's own come through `links`, without its routes.
                for netns in changes.next().await?.into_iter().filter(|netns| *netns != NetnsId::Node) {
                    let _ = reconcilers.send(netns);
                }
                tokio::time::sleep(MIN_INTERVAL).await;
            }
        };
        let Err::<std::convert::Infallible, crate::nic::NicError>(error) = pass_on.await;
        if !std::mem::replace(&mut warned, true) {
            tracing::warn!("{error}; polling instead");
        }
        tokio::time::sleep(POLL).await;
    }
}
