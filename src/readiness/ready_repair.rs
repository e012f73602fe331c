//! Marks Ready again the pods that a partition left NotReady.
//!
//! The node controller sets only a pod's `Ready` condition to `False`, and gives no reason. A kubelet derives `Ready`
//! from the containers and the gates, and writes all of them together. So where those are ready and `Ready` is not,
//! the kubelet has missed a write of somebody else's.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use crate::cluster::nodes::OwnNode;
use crate::cluster::pods::Pod;
use crate::cluster::{ApiError, Cluster, Failure, Snapshot};
use crate::config::Config;
use crate::node::events::EventRecorder;
use crate::node::kubelet::KubeletHealth;

/// How often the node and the kubelet are checked while any pod is stuck unready.
const CHECK: Duration = Duration::from_secs(3);
/// The reasons with which a kubelet holds a pod unready for its containers' sake.
const KUBELET_REASONS: [&str; 5] =
    ["ContainersNotReady", "ContainersNotInitialized", "UnknownContainerStatuses", "PodCompleted", "PodFailed"];

/// Runs until the agent ends. It makes no call while no pod is stuck unready.
pub async fn repair(
    events: EventRecorder,
    config: watch::Receiver<Arc<Config>>,
    own_node: watch::Receiver<Snapshot<OwnNode>>,
    kubelet: KubeletHealth,
    mut snapshots: watch::Receiver<Snapshot<Pod>>,
) {
    let mut timers = GraceTimers::default();
    loop {
        let stuck: Vec<_> =
            snapshots.borrow_and_update().items.values().filter(|pod| is_stuck_unready(pod)).cloned().collect();
        if stuck.is_empty() {
            timers = GraceTimers::default();
            if snapshots.changed().await.is_err() {
                return;
            }
            continue;
        }
        let healthy = is_node_healthy(&events.cluster, &own_node, &kubelet).await;
        let grace = config.borrow().readiness.repair_after;
        let checked = Instant::now();
        for pod in timers.overdue(checked, grace, healthy, stuck) {
            // The rest wait for a fresh check.
            if checked.elapsed() > CHECK {
                break;
            }
            match mark_ready(&events, &pod, grace).await {
                Err(error) if !matches!(error.failure, Failure::Conflict | Failure::NotFound) => {
                    tracing::warn!("{error}");
                    timers.since.remove(&pod.uid);
                }
                Err(_) => {}
                Ok(()) => drop(timers.since.remove(&pod.uid)),
            }
        }
        tokio::time::sleep(CHECK).await;
    }
}

/// Whether nothing but its `Ready` condition keeps the pod unready.
fn is_stuck_unready(pod: &Pod) -> bool {
    let readiness = &pod.readiness;
    let unexplained = readiness.unready.as_deref().is_some_and(|reason| !KUBELET_REASONS.contains(&reason));
    unexplained && readiness.containers_ready && readiness.gates_ready && !pod.terminating
}

/// Decides on a fresh copy, and writes only if that is still the newest.
async fn mark_ready(events: &EventRecorder, seen: &Pod, grace: Duration) -> Result<(), ApiError> {
    let (pod, version) = events.cluster.reread_pod(seen).await?;
    if pod.uid == seen.uid && is_stuck_unready(&pod) {
        events.cluster.mark_ready(&pod, version).await?;
        let message = format!(
            "Ready stayed False for {} though the node, the kubelet, the containers and the readiness gates were \
             ready; set it to True",
            humantime::format_duration(grace)
        );
        events.report(&pod, "ReadyRepaired", &message);
    }
    Ok(())
}

/// Whether the kubelet is healthy and the Node is Ready. After a partition a watch could be stale, so this asks.
async fn is_node_healthy(
    cluster: &Cluster,
    own_node: &watch::Receiver<Snapshot<OwnNode>>,
    kubelet: &KubeletHealth,
) -> bool {
    let Some(own) = own_node.borrow().items.values().find(|own| own.node.ready).cloned() else { return false };
    let healthy = kubelet.borrow().is_ok();
    healthy && matches!(cluster.node(&own.node.name).await, Ok(Some(node)) if node.ready)
}

/// For how long each pod has been stuck unready on a node that was healthy all the while. Pure.
#[derive(Default)]
struct GraceTimers {
    since: BTreeMap<String, Instant>,
}

impl GraceTimers {
    fn overdue(&mut self, now: Instant, grace: Duration, healthy: bool, mut stuck: Vec<Arc<Pod>>) -> Vec<Arc<Pod>> {
        let mut earlier = std::mem::take(&mut self.since);
        if !healthy {
            return Vec::new();
        }
        self.since = stuck.iter().map(|pod| (pod.uid.clone(), earlier.remove(&pod.uid).unwrap_or(now))).collect();
        stuck.retain(|pod| self.since.get(&pod.uid).is_some_and(|since| now - *since >= grace));
        stuck
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// A pod as the node controller leaves it, with `value` put at `pointer`.
    fn pod_with(pointer: &str, value: Value) -> Pod {
        let status = |name| json!([{"name": name, "ready": true, "image": "", "imageID": "", "restartCount": 0}]);
        let mut pod = json!({
            "metadata": {"uid": "u", "deletionTimestamp": null},
            "spec": {
                "containers": [{"name": "main"}],
                "initContainers": [{"name": "sidecar", "restartPolicy": "Always"}],
                "readinessGates": [{"conditionType": "example.com/gate"}],
            },
            "status": {
                "phase": "Running",
                "conditions": [
                    {"type": "Ready", "status": "False", "reason": null},
                    {"type": "ContainersReady", "status": "True"},
                    {"type": "example.com/gate", "status": "True"},
                ],
                "containerStatuses": status("main"),
                "initContainerStatuses": status("sidecar"),
            },
        });
        *pod.pointer_mut(pointer).unwrap() = value;
        Pod::from_json(pod)
    }

    #[test]
    fn only_a_pod_that_nothing_else_holds_unready_is_stuck() {
        let reason = "/status/conditions/0/reason";
        assert!(is_stuck_unready(&pod_with(reason, Value::Null)));
        assert!(is_stuck_unready(&pod_with(reason, json!("ReadinessGatesNotReady"))), "the gates are ready by now");
        let held = [
            (reason, json!("ContainersNotReady")),
            ("/status/conditions/0/status", json!("True")),
            ("/status/conditions/1/status", json!("False")),
            ("/status/conditions/2/status", json!("False")),
            ("/status/conditions/2/type", json!("example.com/other")),
            ("/status/containerStatuses/0/ready", json!(false)),
            ("/status/containerStatuses", json!([])),
            ("/status/initContainerStatuses/0/ready", json!(false)),
            ("/status/phase", json!("Failed")),
            ("/metadata/deletionTimestamp", json!("2026-01-01T00:00:00Z")),
        ];
        for (pointer, value) in held {
            assert!(!is_stuck_unready(&pod_with(pointer, value.clone())), "{pointer}: {value}");
        }
    }

    #[test]
    fn the_grace_period_starts_again_whenever_the_node_the_kubelet_or_the_pod_was_otherwise() {
        let start = Instant::now();
        let is_overdue_after = |checks: &[(u64, bool, usize)]| {
            let mut timers = GraceTimers::default();
            let check = |(second, healthy, pods): &(u64, bool, usize)| {
                timers
                    .overdue(
                        start + Duration::from_secs(*second),
                        Duration::from_secs(30),
                        *healthy,
                        vec![Arc::default(); *pods],
                    )
                    .len()
            };
            checks.iter().map(check).sum::<usize>() > 0
        };
        assert!(is_overdue_after(&[(0, true, 1), (30, true, 1)]));
        assert!(!is_overdue_after(&[(0, true, 1), (29, true, 1)]));
        assert!(!is_overdue_after(&[(0, false, 1), (60, false, 1), (62, true, 1), (91, true, 1)]));
        assert!(!is_overdue_after(&[(0, true, 1), (10, false, 1), (12, true, 1), (41, true, 1)]));
        assert!(!is_overdue_after(&[(0, true, 1), (10, true, 0), (30, true, 1)]));
    }
}
