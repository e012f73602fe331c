//! Events.

use k8s_openapi::api::core::v1 as k8s;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::PostParams;
use sha2::{Digest, Sha256};

use super::{ApiError, Cluster, Failure};

/// An Event about a Node or a pod.
#[derive(Clone, Debug)]
pub struct Event {
    /// The pod's namespace, or `None` for a Node.
    pub namespace: Option<String>,
    /// The object's name.
    pub name: String,
    /// The object's UID.
    pub uid: String,
    /// Whether an operator should look.
    pub warning: bool,
    /// What happened, in one word.
    pub reason: String,
    /// The detail.
    pub message: String,
    /// Events with the same object, reason and occasion are recorded once, whoever sends them how often.
    pub occasion: String,
    /// When it happened.
    pub at: std::time::SystemTime,
}

impl Cluster {
    /// Records an Event for the agent on `node`. False if it was recorded already.
    pub async fn record_event(&self, node: &str, event: &Event) -> Result<bool, ApiError> {
        let digest = Sha256::digest([event.uid.as_str(), &event.reason, &event.occasion].join("\n"));
        let stem: String = event.name.chars().take(200).collect();
        let at = Timestamp::try_from(event.at).ok().map(Time);
        let object = k8s::Event {
            metadata: ObjectMeta {
                name: Some(format!("{}.{}", stem.trim_end_matches(['.', '-']), hex::encode(&digest[..8]))),
                ..Default::default()
            },
            involved_object: k8s::ObjectReference {
                api_version: Some("v1".into()),
                kind: Some(if event.namespace.is_some() { "Pod" } else { "Node" }.into()),
                namespace: event.namespace.clone(),
                name: Some(event.name.clone()),
                uid: Some(event.uid.clone()),
                ..Default::default()
            },
            type_: Some(if event.warning { "Warning" } else { "Normal" }.into()),
            reason: Some(event.reason.clone()),
            message: Some(event.message.clone()),
            source: Some(k8s::EventSource { component: Some("belay".into()), host: Some(node.into()) }),
            first_timestamp: at.clone(),
            last_timestamp: at,
            count: Some(1),
            ..Default::default()
        };
        let api = Api::namespaced(self.client(), event.namespace.as_deref().unwrap_or("default"));
        match self.call(format!("record Event {}", event.reason), api.create(&PostParams::default(), &object)).await {
            Ok(_) => Ok(true),
            Err(error) if error.failure == Failure::Conflict => Ok(false),
            Err(error) => Err(error),
        }
    }
}
