//! Belay's conditions on a Node.

use k8s_openapi::api::core::v1::NodeCondition;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::nodes::{FENCING, OwnNode};
use super::{ApiError, Cluster};

/// One condition, without its times.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Condition {
    /// Its type, which begins with `belay.dev/`.
    #[serde(rename = "type")]
    pub kind: String,
    /// Whether it holds, if that is known.
    pub status: Option<bool>,
    /// Why, in one word.
    pub reason: String,
    /// Why, in a sentence.
    pub message: String,
}

impl Condition {
    /// The condition `belay.dev/{name}`.
    pub fn new(name: &str, status: bool, reason: &str, message: impl Into<String>) -> Self {
        Self { kind: format!("belay.dev/{name}"), status: Some(status), reason: reason.into(), message: message.into() }
    }

    /// The same, with the status `Unknown`.
    pub fn unknown(name: &str, reason: &str, message: &str) -> Self {
        Self { status: None, ..Self::new(name, false, reason, message) }
    }

    /// Its status, as Kubernetes spells it.
    pub fn status_word(&self) -> &'static str {
        self.status.map_or("Unknown", |holds| if holds { "True" } else { "False" })
    }

    pub(super) fn of_belay(condition: &NodeCondition) -> Option<Self> {
        condition.type_.starts_with("belay.dev/").then(|| Self {
            kind: condition.type_.clone(),
            status: (condition.status != "Unknown").then(|| condition.status == "True"),
            reason: condition.reason.clone().unwrap_or_default(),
            message: condition.message.clone().unwrap_or_default(),
        })
    }
}

impl Cluster {
    /// Writes those of `wanted` that the Node does not show, and removes the types in `unwanted`. It leaves
    /// every other condition alone. True if there was anything to write.
    pub async fn set_conditions(
        &self,
        own: &OwnNode,
        wanted: &[Condition],
        unwanted: &[String],
    ) -> Result<bool, ApiError> {
        let set = wanted.iter().filter(|new| !own.conditions.contains(new)).map(|new| entry(own, new));
        let entries: Vec<_> =
            set.chain(unwanted.iter().map(|kind| json!({"type": kind, "$patch": "delete"}))).collect();
        if entries.is_empty() {
            return Ok(false);
        }
        self.patch_conditions(own, json!({"uid": own.node.uid}), entries).await.map(|()| true)
    }

    /// Writes the annotation [`FENCING`] and these conditions, unless the Node has changed since `own`. So a write that
    /// lands late, even after its agent has ended, cannot undo a newer one.
    pub async fn publish_fencing(&self, own: &OwnNode, word: &str, conditions: &[Condition]) -> Result<(), ApiError> {
        let mut unchanged = json!({"uid": own.node.uid, "resourceVersion": *own.node.version.revision});
        if own.fencing.as_deref() != Some(word) {
            let mut patch = json!({"metadata": unchanged});
            patch["metadata"]["annotations"] = json!({FENCING: word});
            let annotated = self.patch_node(&own.node.name, patch).await?;
            unchanged["resourceVersion"] = json!(annotated.metadata.resource_version);
        }
        self.patch_conditions(own, unchanged, conditions.iter().map(|new| entry(own, new)).collect()).await
    }

    async fn patch_conditions(&self, own: &OwnNode, metadata: Value, entries: Vec<Value>) -> Result<(), ApiError> {
        let patch = Patch::Strategic(json!({"metadata": metadata, "status": {"conditions": entries}}));
        let (api, params, name) = (self.nodes(), PatchParams::default(), own.node.name.as_str());
        self.call(format!("set the conditions of Node {name}"), api.patch_status(name, &params, &patch)).await.map(drop)
    }
}

/// What a patch says to give the Node the condition `new`.
fn entry(own: &OwnNode, new: &Condition) -> Value {
    let (now, status) = (Time(Timestamp::now()), new.status_word());
    let mut entry = json!({"type": new.kind, "status": status, "reason": new.reason, "message": new.message, "lastHeartbeatTime": now});
    if !own.conditions.iter().any(|old| old.kind == new.kind && old.status == new.status) {
        entry["lastTransitionTime"] = json!(now);
    }
    entry
}
