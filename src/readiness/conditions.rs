//! The Node conditions for the kubelet, the container runtime, the config and each plane's link.

use std::time::{Duration, SystemTime};

use tokio::sync::watch;

use crate::cluster::conditions::Condition;
use crate::cluster::events::Event;
use crate::cluster::nodes::OwnNode;
use crate::cluster::plane_labels::{CONDITION_PREFIX, NO_POOL};
use crate::cluster::{ApiError, Snapshot};
use crate::config::reload::ConfigError;
use crate::nic::Fault;
use crate::node::events::{self, EventRecorder};
use crate::node::kubelet::KubeletHealth;
use crate::node::links::Links;
use crate::protocol::node::Node;

/// The least time between two writes. Every write of a Node is sent to all who watch Nodes.
const MIN_INTERVAL: Duration = Duration::from_secs(1);
/// The pause before a failed write is tried again.
const RETRY: Duration = Duration::from_secs(5);

/// Keeps the conditions on the Node equal to what is true now, until the agent ends.
pub async fn publish(
    events: EventRecorder,
    mut nodes: watch::Receiver<Snapshot<OwnNode>>,
    mut kubelet: KubeletHealth,
    mut links: watch::Receiver<Option<Links>>,
    mut config_error: watch::Receiver<ConfigError>,
) {
    let mut failing = false;
    loop {
        let own = nodes.borrow_and_update().items.values().next().cloned();
        let (health, found) = (kubelet.borrow_and_update().clone(), links.borrow_and_update().clone());
        let invalid = config_error.borrow_and_update().clone();
        if let (Some(own), Some(found)) = (own, found) {
            let wanted = wanted(&own.node, &health, &invalid, &found);
            let result = write(&events, &own, &wanted).await;
            if let (Err(error), false) = (&result, failing) {
                tracing::warn!("{error}");
            }
            failing = result.is_err();
            if !matches!(result, Ok(false)) {
                tokio::time::sleep(MIN_INTERVAL).await;
            }
        }
        tokio::select! {
            Ok(()) = nodes.changed() => {}
            Ok(()) = kubelet.changed() => {}
            Ok(()) = links.changed() => {}
            Ok(()) = config_error.changed() => {}
            () = tokio::time::sleep(RETRY), if failing => {}
            else => return,
        }
    }
}

/// True if there was anything to write.
async fn write(events: &EventRecorder, own: &OwnNode, wanted: &[Condition]) -> Result<bool, ApiError> {
    let of_planes = own.conditions.iter().filter(|old| old.kind.starts_with(CONDITION_PREFIX));
    let gone = of_planes.filter(|old| wanted.iter().all(|new| new.kind != old.kind));
    let gone: Vec<_> = gone.map(|old| old.kind.clone()).collect();
    let wrote = events.cluster.set_conditions(own, wanted, &gone).await?;
    let is_newly_invalid =
        |it: &&Condition| it.kind == "belay.dev/Config" && it.status == Some(false) && !own.conditions.contains(it);
    if let Some(broken) = wanted.iter().find(is_newly_invalid) {
        let event = Event {
            namespace: None,
            name: events.node.to_string(),
            uid: own.node.uid.to_string(),
            warning: true,
            reason: "ConfigInvalid".into(),
            message: broken.message.clone(),
            occasion: own.node.version.revision.to_string(),
            at: SystemTime::now(),
        };
        events.record(event);
    }
    Ok(wrote)
}

fn wanted(node: &Node, kubelet: &Result<(), String>, config_error: &ConfigError, links: &Links) -> Vec<Condition> {
    let unknown = |reason, message| Condition::unknown("ContainerRuntime", reason, message);
    let mut all = vec![
        match kubelet {
            Ok(()) => Condition::new("Kubelet", true, "Healthy", "the kubelet passes its health check"),
            Err(cause) => Condition::new("Kubelet", false, "HealthCheckFailed", cause),
        },
        if kubelet.is_err() {
            unknown("KubeletUnhealthy", "the kubelet, which reports on the runtime, is not healthy")
        } else if node.runtime_down {
            Condition::new("ContainerRuntime", false, "RuntimeDown", "the kubelet reports that the runtime is down")
        } else if node.ready {
            Condition::new("ContainerRuntime", true, "Running", "the kubelet reaches the runtime")
        } else {
            unknown("NodeNotReady", "the Node is not Ready, and the kubelet does not blame the runtime")
        },
        match config_error {
            None => Condition::new("Config", true, "Applied", "the config file is in force"),
            Some(cause) => Condition::new("Config", false, "Invalid", format!("the old config stays: {cause}")),
        },
    ];
    all.extend(links.iter().map(|(plane, link)| {
        let name = format!("Plane-{plane}");
        match link {
            Ok(nic) => Condition::new(&name, true, "LinkUp", format!("{} is up, with MTU {}", nic.interface, nic.mtu)),
            Err(error) if error.fault == Fault::NotYet => Condition::new(&name, false, "LinkDown", error.to_string()),
            Err(error) if error.fault == Fault::Parent => Condition::new(&name, false, "NoParent", error.to_string()),
            Err(error) if error.fault == Fault::NoPool => Condition::new(&name, false, NO_POOL, error.to_string()),
            Err(error) => Condition::unknown(&name, "CheckFailed", &error.to_string()),
        }
    }));
    for condition in &mut all {
        condition.message = events::truncate(&condition.message);
    }
    all
}
