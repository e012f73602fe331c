//! The Node labels `belay.dev/plane-NAME`, which say whether the node's link on a plane is up.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;
use kube::api::ListParams;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::conditions::Condition;
use super::{ApiError, Cluster};
use crate::protocol::node::Node;

/// What the key of each such label starts with.
pub const PREFIX: &str = "belay.dev/plane-";
/// The value for a link that works.
pub const UP: &str = "up";
/// The value that keeps new pods off the node.
pub const DOWN: &str = "down";
/// What the type of each plane's condition starts with.
pub const CONDITION_PREFIX: &str = "belay.dev/Plane-";
/// That condition's reason on a node that none of the plane's pools selects.
pub const NO_POOL: &str = "NoPool";
/// A label's name has at most 63 characters, and `plane-` takes six.
const LONGEST_NAME: usize = 57;

/// A node that a plane's label keeps pods off.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AvoidedNode {
    /// Its name.
    pub node: String,
    /// What is wrong with its link. It names the plane.
    pub why: String,
}

/// The label of `plane`. A name that is too long ends in a dot, which no plane's name has, and a hash.
pub fn key(plane: &str) -> String {
    if plane.len() <= LONGEST_NAME {
        return format!("{PREFIX}{plane}");
    }
    let start: String = plane.chars().take(LONGEST_NAME - 9).collect();
    format!("{PREFIX}{start}.{}", hex::encode(&Sha256::digest(plane)[..4]))
}

/// Why a node whose label for `plane` says `down` is avoided, from its conditions.
pub fn why_down(plane: &str, conditions: &[Condition]) -> String {
    match conditions.iter().find(|it| it.kind.strip_prefix(CONDITION_PREFIX) == Some(plane)) {
        Some(link) if link.status == Some(true) => {
            format!("plane {plane}: its link is back, and has to stay up for a while")
        }
        Some(link) => link.message.clone(),
        None => format!("plane {plane}: its label says down"),
    }
}

/// For each plane's label that `pod` requires, a selector of the nodes that this label rules out.
pub(super) fn selectors_of_avoided_nodes(pod: &core::PodSpec) -> Vec<String> {
    let affinity = pod.affinity.as_ref().and_then(|it| it.node_affinity.as_ref());
    let required = affinity.and_then(|it| it.required_during_scheduling_ignored_during_execution.as_ref());
    let terms = required.iter().flat_map(|it| &it.node_selector_terms);
    let keys = terms.flat_map(|term| term.match_expressions.iter().flatten()).map(|it| &it.key);
    let (planes, others): (Vec<_>, Vec<_>) =
        pod.node_selector.iter().flatten().partition(|(key, _)| key.starts_with(PREFIX));
    let keys = keys.filter(|key| key.starts_with(PREFIX)).chain(planes.into_iter().map(|(key, _)| key));
    let others: String = others.into_iter().map(|(key, value)| format!(",{key}={value}")).collect();
    BTreeSet::from_iter(keys).into_iter().map(|key| format!("{key}={DOWN}{others}")).collect()
}

impl Cluster {
    /// Sets these labels of a Node, and removes those without a value.
    pub async fn label_node(&self, node: &Node, labels: &BTreeMap<String, Option<&str>>) -> Result<(), ApiError> {
        self.patch_node(&node.name, json!({"metadata": {"uid": node.uid, "labels": labels}})).await.map(drop)
    }

    /// At most `most` of the nodes that one of a pod's [`super::pods::Pod::avoided_nodes`] selects.
    pub async fn avoided_nodes(&self, selector: &str, most: u32) -> Result<Vec<AvoidedNode>, ApiError> {
        let (api, params) = (self.nodes(), ListParams::default().labels(selector).limit(most));
        let label = selector.split('=').next().unwrap_or_default();
        let avoided = |node: core::Node| {
            let conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
            let conditions: Vec<_> = conditions.filter_map(Condition::of_belay).collect();
            let mut planes = conditions.iter().filter_map(|it| it.kind.strip_prefix(CONDITION_PREFIX));
            let plane = planes.find(|plane| key(plane) == label).unwrap_or(label.trim_start_matches(PREFIX));
            AvoidedNode { node: node.name_any(), why: why_down(plane, &conditions) }
        };
        let page = self.call(format!("list the Nodes with {selector}"), api.list(&params)).await?;
        Ok(page.items.into_iter().map(avoided).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_plane_has_a_valid_label_of_its_own_that_never_changes() {
        assert_eq!(key("data"), "belay.dev/plane-data");
        assert_eq!(key(&"a".repeat(57)), format!("belay.dev/plane-{}", "a".repeat(57)));
        assert_eq!(key(&"a".repeat(63)), format!("belay.dev/plane-{}.7d3e74a0", "a".repeat(48)));
        let keys = BTreeSet::from_iter((56..=63).map(|length| key(&"a".repeat(length))));
        assert!(keys.len() == 8 && keys.iter().all(|key| key.len() <= "belay.dev/".len() + 63));
    }

    #[test]
    fn the_nodes_that_a_pod_avoids_are_those_that_it_could_otherwise_use() {
        let term = |key: &str| json!({"matchExpressions": [{"key": key, "operator": "NotIn", "values": ["down"]}]});
        let terms = ["belay.dev/plane-a", "belay.dev/plane-a", "zone"].map(term);
        let pod = json!({
            "containers": [],
            "nodeSelector": {"gpu": "yes", "belay.dev/plane-b": "up"},
            "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}},
        });
        let selectors = selectors_of_avoided_nodes(&serde_json::from_value(pod).unwrap());
        assert_eq!(selectors, ["belay.dev/plane-a=down,gpu=yes", "belay.dev/plane-b=down,gpu=yes"]);
    }
}
