//! Belay's own kinds: a PeerGroup for a group of pods, and a PeerGroupMember for each pod in it.
//!
//! `peers` defines what their `spec` holds.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Api;
use kube::api::{DynamicObject, Patch, PatchParams, PostParams};
use kube::runtime::watcher;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::owners::{Controller, ResourceType};
use super::pods::Pod;
use super::{ApiError, Cluster, Watched, optional};

const GROUP: ResourceType = ResourceType { group: "belay.dev", version: "v1", kind: "PeerGroup", plural: "peergroups" };
const MEMBER: ResourceType = ResourceType { kind: "PeerGroupMember", plural: "peergroupmembers", ..GROUP };
/// The label with which a member names its PeerGroup.
const GROUP_LABEL: &str = "belay.dev/peer-group";

/// Names one PeerGroup.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PeerGroupKey {
    /// The namespace of the group's pods.
    pub namespace: String,
    /// Its name, which is also a label's value.
    pub name: String,
}

/// One version of a PeerGroup.
#[derive(Clone, Debug, PartialEq)]
pub struct PeerGroup<T> {
    /// Its `spec`, or why that cannot be read.
    pub spec: Result<T, String>,
    revision: Option<String>,
    owners: Option<Vec<OwnerReference>>,
}

impl Cluster {
    /// Reads a PeerGroup.
    pub async fn peer_group<T: DeserializeOwned>(&self, key: &PeerGroupKey) -> Result<Option<PeerGroup<T>>, ApiError> {
        let api = self.api(GROUP, &key.namespace);
        Ok(optional(self.call(format!("read PeerGroup {}", key.name), api.get(&key.name)).await)?.map(from_k8s))
    }

    /// Watches a PeerGroup.
    pub fn watch_peer_group<T>(&self, key: &PeerGroupKey) -> Watched<PeerGroup<T>>
    where
        T: DeserializeOwned + PartialEq + Send + Sync + 'static,
    {
        let only = watcher::Config::default().fields(&format!("metadata.name={}", key.name));
        self.watch(GROUP.api_in(&key.namespace), only, |object| Some(from_k8s(object)))
    }

    /// Writes a PeerGroup by compare-and-swap on `old`. Without `old` it creates one, which goes when `owner` does.
    pub async fn write_peer_group<T: Serialize>(
        &self,
        key: &PeerGroupKey,
        old: Option<&PeerGroup<T>>,
        spec: &T,
        owner: &Controller,
    ) -> Result<(), ApiError> {
        let (api, what) = (self.api(GROUP, &key.namespace), format!("write PeerGroup {}", key.name));
        let (mut object, params) = (object(GROUP, &key.name, spec, owner), PostParams::default());
        let Some(old) = old else { return self.call(what, api.create(&params, &object)).await.map(drop) };
        object.metadata.resource_version.clone_from(&old.revision);
        object.metadata.owner_references.clone_from(&old.owners);
        self.call(what, api.replace(&key.name, &params, &object)).await.map(drop)
    }

    /// Watches the members of a PeerGroup, and keeps each `spec` that can be read.
    pub fn watch_peer_group_members<T>(&self, key: &PeerGroupKey) -> Watched<T>
    where
        T: DeserializeOwned + PartialEq + Send + Sync + 'static,
    {
        let selector = watcher::Config::default().labels(&format!("{GROUP_LABEL}={}", key.name));
        self.watch(MEMBER.api_in(&key.namespace), selector, |object| from_k8s(object).spec.ok())
    }

    /// Writes the member for `pod`, which goes when the pod does. Its name is the pod's UID, which no replacement has.
    pub async fn write_peer_group_member(
        &self,
        key: &PeerGroupKey,
        pod: &Pod,
        spec: &impl Serialize,
    ) -> Result<(), ApiError> {
        let mut object = object(MEMBER, &pod.uid, spec, &Controller::for_pod(pod));
        object.metadata.labels = Some([(GROUP_LABEL.into(), key.name.clone())].into());
        let (api, params) = (self.api(MEMBER, &key.namespace), PatchParams::apply("belay").force());
        let what = format!("write the PeerGroupMember of pod {}", pod.name);
        self.call(what, api.patch(&pod.uid, &params, &Patch::Apply(object))).await.map(drop)
    }

    fn api(&self, kind: ResourceType, namespace: &str) -> Api<DynamicObject> {
        kind.api_in(namespace)(self.client())
    }
}

fn object(kind: ResourceType, name: &str, spec: &impl Serialize, owner: &Controller) -> DynamicObject {
    let Controller { api_version, kind: owner_kind, name: owner_name, uid } = owner.clone();
    let owner = OwnerReference { api_version, kind: owner_kind, name: owner_name, uid, ..OwnerReference::default() };
    let mut object = DynamicObject::new(name, &kind.resource()).data(json!({"spec": spec}));
    object.metadata.owner_references = Some(vec![owner]);
    object
}

fn from_k8s<T: DeserializeOwned>(mut object: DynamicObject) -> PeerGroup<T> {
    PeerGroup {
        spec: serde_json::from_value(object.data["spec"].take()).map_err(|error| error.to_string()),
        revision: object.metadata.resource_version,
        owners: object.metadata.owner_references,
    }
}
