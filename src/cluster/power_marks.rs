//! The annotations and the taint of power fencing on a Node.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1 as k8s;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::nodes::taints;
use super::{ApiError, Cluster};
use crate::protocol::VERSION;
use crate::protocol::node::{NO_SCHEDULE, Node};
use crate::protocol::power::status::{HOLD_TAINT, Marks, NodePower, Options, PowerStatus};

/// The namespace of the power controller, its templates and its Jobs.
pub const POWER_NAMESPACE: &str = "belay-power";
/// The annotation in which an operator names a boot to be switched off.
pub const POWER_REQUEST: &str = "power.belay.dev/request";
pub(super) const TEMPLATE: &str = "fencing/template";
pub(super) const ID: &str = "fencing/id";
pub(super) const TIMEOUT: &str = "fencing/timeout";
pub(super) const AFTER_HOOK: &str = "fencing/after-hook";
const STATE: &str = "fencing/state";
const STATUS: &str = "power.belay.dev/status";

impl Cluster {
    /// Gives a Node these marks, by compare-and-swap on the version given.
    pub async fn mark_node(&self, node: &Node, marks: &Marks) -> Result<(), ApiError> {
        let mut patch = annotations(marks);
        if marks.held != node.power.marks.held {
            // Taints are one list, which a patch replaces whole. If it has changed since `node`, the swap fails.
            let current = self.get_node(node.name.as_str()).await?.unwrap_or_default();
            patch["spec"]["taints"] = json!(with_hold(&current, marks.held));
        }
        self.swap_node(node, patch).await
    }
}

fn annotations(marks: &Marks) -> Value {
    let status = marks.status.as_ref().map(|status| json!(status).to_string());
    let request = marks.request.as_ref().map(ToString::to_string);
    json!({"metadata": {"annotations": {STATUS: status, STATE: marks.state, POWER_REQUEST: request}}})
}

fn with_hold(node: &k8s::Node, held: bool) -> Vec<k8s::Taint> {
    let hold = held.then(|| k8s::Taint { key: HOLD_TAINT.into(), effect: NO_SCHEDULE.into(), ..Default::default() });
    taints(node).filter(|taint| taint.key != HOLD_TAINT).cloned().chain(hold).collect()
}

pub(super) fn text(annotations: &BTreeMap<String, String>, key: &str) -> Option<Arc<str>> {
    annotations.get(key).map(|value| value.as_str().into())
}

pub(super) fn options(annotations: &BTreeMap<String, String>) -> Options {
    let text = |key| text(annotations, key);
    Options { id: text(ID), timeout: text(TIMEOUT), after_hook: text(AFTER_HOOK) }
}

pub(super) fn from_k8s(node: &k8s::Node) -> NodePower {
    let annotations = node.annotations();
    let status = annotations.get(STATUS).and_then(|text| serde_json::from_str::<PowerStatus>(text).ok());
    let marks = Marks {
        status: status.filter(|status| status.version == VERSION).map(Arc::new),
        state: text(annotations, STATE),
        request: annotations.get(POWER_REQUEST).map(|text| text.as_str().into()),
        held: taints(node).any(|taint| taint.key == HOLD_TAINT),
    };
    NodePower { template: text(annotations, TEMPLATE), options: options(annotations), marks }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_status_of_version_1_stays_as_it_is() {
        let fence = json!({
            "id": "7", "bootID": "b1", "phase": "running", "message": "m", "attempts": 1,
            "job": {"name": "j", "uid": "u"}, "requested": false, "failsOver": true, "hooked": false,
        });
        let status = json!({"version": 1, "template": "fencing", "failsOver": true, "fence": fence}).to_string();
        let node = json!({"metadata": {"annotations": {"power.belay.dev/status": status}}});
        let marks = from_k8s(&serde_json::from_value(node).unwrap()).marks;
        assert_eq!(annotations(&marks)["metadata"]["annotations"][STATUS], status);
    }

    #[test]
    fn the_hold_is_added_and_removed_beside_other_taints() {
        let node = |taints: Value| serde_json::from_value(json!({"spec": {"taints": taints}})).unwrap();
        let others = json!([{"key": "gpu", "effect": "NoSchedule"}]);
        let held = node(json!(with_hold(&node(others.clone()), true)));
        assert!(from_k8s(&held).marks.held);
        assert_eq!(json!(with_hold(&held, false)), others);
    }
}
