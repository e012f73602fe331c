//! AddressClaims: one cluster-wide object for each claimed address, named after it.

use std::net::IpAddr;

use kube::Api;
use kube::api::{DeleteParams, DynamicObject, ListParams, PostParams, Preconditions, VersionMatch};
use kube::runtime::watcher;
use serde_json::json;

use super::owners::ResourceType;
use super::pages::Paging;
use super::{ApiError, Cluster, Failure, Watched, version_of};
use crate::claims::{Claim, Scope, Stored};
use crate::protocol::ids::NodeName;

const CLAIM: ResourceType =
    ResourceType { group: "belay.dev", version: "v1", kind: "AddressClaim", plural: "addressclaims" };
const PLANE: &str = "belay.dev/plane";
const BUCKET: &str = "belay.dev/bucket";
/// The node that holds a claim, or held it last.
const NODE: &str = "belay.dev/node";
/// Marks a write that takes a claim from another node. Only such a write pays for the policy that reads Nodes.
const TAKEN_OVER: &str = "belay.dev/taken-over";
/// Claims in one page of a list. A page is parsed without a pause, on the thread that also renews the Lease.
const PAGE: u32 = 500;

impl Cluster {
    /// Lists claims from the API server's cache, which may lag. For a consistent list, many servers decode every claim
    /// from etcd, whatever the selector, and a large job's start then brings them down.
    pub async fn claims(&self, scope: Scope<'_>) -> Result<Vec<Stored>, ApiError> {
        let params = match scope {
            Scope::Bucket(plane, bucket) => ListParams::default().labels(&format!("{PLANE}={plane},{BUCKET}={bucket}")),
            Scope::Plane(plane) => ListParams::default().labels(&format!("{PLANE}={plane}")),
            Scope::All => ListParams::default(),
        };
        // Any version will do, and 0 would rule out pages.
        let params = params.at("1").matching(VersionMatch::NotOlderThan);
        // Kubernetes 1.30 passes any list in pages on to etcd, and a bucket is short.
        if let Scope::Bucket(..) = scope {
            let listed = self.call("list AddressClaims".into(), api(self.client()).list(&params)).await?;
            return Ok(listed.into_iter().filter_map(from_k8s).collect());
        }
        self.selected_pages("AddressClaims", api(self.client()), params, Paging::of(PAGE), from_k8s).await
    }

    /// Watches the claims that one node holds, or held last.
    pub fn watch_node_claims(&self, node: &NodeName) -> Watched<Stored> {
        let (selector, node) = (watcher::Config::default().labels(&format!("{NODE}={}", label_of(node))), node.clone());
        self.watch(api, selector, move |object| {
            from_k8s(object).filter(|stored| stored.holder().is_none_or(|holder| holder.node == node))
        })
    }

    /// Writes `claim` by compare-and-swap on `old`, or creates it. `false` means that another write came first.
    pub async fn write_claim(&self, old: Option<&Stored>, claim: &Claim) -> Result<bool, ApiError> {
        let (api, params, object) = (api(self.client()), PostParams::default(), to_k8s(old, claim));
        let what = format!("write the AddressClaim for {}", claim.address);
        match old {
            Some(_) => came_first(self.call(what, api.replace(&name_of(claim.address), &params, &object)).await),
            // Here `NotFound` is about the kind.
            None => match self.call(what, api.create(&params, &object)).await {
                Err(error) if error.failure == Failure::Conflict => Ok(false),
                result => result.map(|_| true),
            },
        }
    }

    /// Deletes that version of a claim. `false` means that another write came first.
    pub async fn delete_claim(&self, old: &Stored) -> Result<bool, ApiError> {
        let only = Preconditions {
            uid: Some(old.version.uid.to_string()),
            resource_version: Some(old.version.revision.to_string()),
        };
        let (api, params) = (api(self.client()), DeleteParams::default().preconditions(only));
        let what = format!("delete the AddressClaim for {}", old.address);
        came_first(self.call(what, api.delete(&name_of(old.address), &params)).await)
    }
}

fn api(client: kube::Client) -> Api<DynamicObject> {
    Api::all_with(client, &CLAIM.resource())
}

fn came_first<T>(result: Result<T, ApiError>) -> Result<bool, ApiError> {
    match result {
        Err(error) if matches!(error.failure, Failure::Conflict | Failure::NotFound) => Ok(false),
        result => result.map(|_| true),
    }
}

/// An IPv6 address is written with all eight groups, and dashes for its colons.
fn name_of(address: IpAddr) -> String {
    match address {
        IpAddr::V4(address) => address.to_string(),
        IpAddr::V6(address) => address.segments().map(|group| format!("{group:x}")).join("-"),
    }
}

/// A Node's name may be longer than a label's value.
fn label_of(node: &NodeName) -> &str {
    node.as_str().get(..63).unwrap_or(node.as_str()).trim_end_matches(['-', '.'])
}

fn to_k8s(old: Option<&Stored>, claim: &Claim) -> DynamicObject {
    let mut labels = vec![(PLANE, claim.plane.clone()), (BUCKET, claim.member.bucket().to_string())];
    if let Some(holder) = claim.holder.as_ref().or(old.and_then(Stored::holder)) {
        labels.push((NODE, label_of(&holder.node).into()));
        if old.and_then(Stored::holder).is_some_and(|old| old.node != holder.node) {
            labels.push((TAKEN_OVER, "true".into()));
        }
    }
    let mut object = DynamicObject::new(&name_of(claim.address), &CLAIM.resource()).data(json!({"spec": claim}));
    object.metadata.labels = Some(labels.into_iter().map(|(key, value)| (key.into(), value)).collect());
    object.metadata.uid = old.map(|old| old.version.uid.to_string());
    object.metadata.resource_version = old.map(|old| old.version.revision.to_string());
    object
}

fn from_k8s(mut object: DynamicObject) -> Option<Stored> {
    let name = object.metadata.name.as_deref()?;
    let address = name.replace('-', ":").parse().ok().filter(|address| name_of(*address) == name)?;
    let claim = serde_json::from_value::<Claim>(object.data["spec"].take()).ok();
    let claim = claim.filter(|claim| claim.version == Claim::VERSION && claim.address == address);
    Some(Stored { address, version: version_of(&object.metadata), claim })
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn version_1() -> Value {
        json!({
            "apiVersion": "belay.dev/v1",
            "kind": "AddressClaim",
            "metadata": {
                "name": "fd00-50-0-0-0-0-0-46",
                "labels": {"belay.dev/plane": "storage", "belay.dev/bucket": "23", "belay.dev/node": "n1"},
            },
            "spec": {
                "version": 1, "address": "fd00:50::46", "plane": "storage", "serial": 3,
                "member": {"namespace": "default", "kind": "StatefulSet", "name": "db", "replica": 0, "index": 2},
                "holder": {"node": "n1", "bootID": "b", "pod": "db-2", "uid": "u", "sandbox": "s"},
            },
        })
    }

    fn read(object: Value) -> Option<Stored> {
        from_k8s(serde_json::from_value(object).unwrap())
    }

    #[test]
    fn a_claim_of_version_1_stays_as_it_is() {
        let claim = read(version_1()).unwrap().claim.unwrap();
        assert_eq!(json!(to_k8s(None, &claim)), version_1());
    }

    #[test]
    fn a_claim_that_cannot_be_read_still_takes_its_address() {
        for (key, value) in [("version", json!(2)), ("address", json!("10.0.0.1")), ("holder", json!("damaged"))] {
            let mut object = version_1();
            object["spec"][key] = value;
            let stored = read(object).unwrap();
            assert_eq!((stored.address.to_string().as_str(), stored.claim), ("fd00:50::46", None));
        }
    }
}
