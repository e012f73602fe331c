//! Listing and deleting the pods of a fenced node, and finding its volume attachments.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1 as k8s;
use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::api::{DeleteParams, ListParams, Preconditions};
use kube::{Api, ResourceExt};
use sha2::{Digest, Sha256};

use super::{ApiError, Cluster, Failure, optional};
use crate::protocol::eviction::{Pod, Toleration};
use crate::protocol::ids::NodeName;

impl Cluster {
    /// The pods on a node.
    pub async fn pods_on(&self, node: &NodeName) -> Result<Vec<Pod>, ApiError> {
        let api = Api::<k8s::Pod>::all(self.client());
        let params = ListParams::default().fields(&format!("spec.nodeName={node}"));
        Ok(self.call(format!("list the pods of {node}"), api.list(&params)).await?.into_iter().map(from_k8s).collect())
    }

    /// Whether that very pod is gone, or has a `deletionTimestamp`.
    pub async fn is_marked_for_deletion(&self, pod: &Pod) -> Result<bool, ApiError> {
        let api = Api::<k8s::Pod>::namespaced(self.client(), &pod.namespace);
        let read = self.call(format!("read pod {}/{}", pod.namespace, pod.name), api.get_metadata(&pod.name)).await;
        let same = optional(read)?.map(|now| now.metadata).filter(|now| now.uid.as_ref() == Some(&pod.uid));
        Ok(same.is_none_or(|now| now.deletion_timestamp.is_some()))
    }

    /// Deletes that very pod with no grace period. One that is gone, or was replaced, is a success.
    pub async fn force_delete(&self, pod: &Pod) -> Result<(), ApiError> {
        let same_pod = Preconditions { uid: Some(pod.uid.clone()), resource_version: None };
        let params = DeleteParams::default().grace_period(0).preconditions(same_pod);
        let api = Api::<k8s::Pod>::namespaced(self.client(), &pod.namespace);
        match self.call(format!("delete pod {}/{}", pod.namespace, pod.name), api.delete(&pod.name, &params)).await {
            Err(error) if !matches!(error.failure, Failure::NotFound | Failure::Conflict) => Err(error),
            _ => Ok(()),
        }
    }

    /// The VolumeAttachments to a node that its kubelet does not use.
    pub async fn idle_attachments(&self, node: &NodeName) -> Result<Vec<String>, ApiError> {
        let status = self.get_node(node.as_str()).await?.and_then(|node| node.status);
        let volumes = status.and_then(|status| status.volumes_in_use).unwrap_or_default();
        let used: BTreeSet<_> = volumes.iter().filter_map(|volume| attachment_name(volume, node)).collect();
        // The API cannot select attachments by node. Only a node that rejoins pages through them.
        let (mut params, mut idle) = (ListParams::default().limit(500), Vec::new());
        loop {
            let api = Api::<VolumeAttachment>::all(self.client());
            let page = self.call("list VolumeAttachments".into(), api.list(&params)).await?;
            let here = page.iter().filter(|attachment| attachment.spec.node_name == node.as_str());
            idle.extend(here.map(ResourceExt::name_any).filter(|name| !used.contains(name)));
            match page.metadata.continue_.filter(|token| !token.is_empty()) {
                Some(token) => params = params.continue_token(&token),
                None => return Ok(idle),
            }
        }
    }
}

fn from_k8s(pod: k8s::Pod) -> Pod {
    let controller = pod.owner_references().iter().find(|owner| owner.controller == Some(true));
    let toleration = |toleration: k8s::Toleration| Toleration {
        key: toleration.key.unwrap_or_default(),
        operator: toleration.operator.unwrap_or_default(),
        value: toleration.value.unwrap_or_default(),
        effect: toleration.effect.unwrap_or_default(),
    };
    Pod {
        namespace: pod.namespace().unwrap_or_default(),
        name: pod.name_any(),
        uid: pod.uid().unwrap_or_default(),
        controller: controller.map(|owner| (owner.api_version.clone(), owner.kind.clone())),
        tolerations: pod.spec.and_then(|spec| spec.tolerations).into_iter().flatten().map(toleration).collect(),
    }
}

/// The name that Kubernetes gives the attachment of `kubernetes.io/csi/DRIVER^HANDLE` to a node.
fn attachment_name(volume: &str, node: &NodeName) -> Option<String> {
    let (driver, handle) = volume.strip_prefix("kubernetes.io/csi/")?.split_once('^')?;
    Some(format!("csi-{}", hex::encode(Sha256::digest(format!("{handle}{driver}{node}")))))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::protocol::eviction::evictions;
    use crate::protocol::node::OUT_OF_SERVICE;

    fn read(pod: Value) -> Pod {
        from_k8s(serde_json::from_value(pod).unwrap())
    }

    #[test]
    fn tolerations_match_as_in_kubernetes() {
        let cases = [
            (json!({"operator": "Exists"}), true),
            (json!({"operator": "Exists", "effect": "NoExecute"}), true),
            (json!({"key": OUT_OF_SERVICE, "value": "nodeshutdown", "tolerationSeconds": 5}), true),
            (json!({"operator": "Exists", "effect": "NoSchedule"}), false),
            (json!({"key": OUT_OF_SERVICE}), false),
            (json!({"key": "node.kubernetes.io/unreachable", "operator": "Exists", "effect": "NoExecute"}), false),
        ];
        for (toleration, expected) in cases {
            let pod = read(json!({"spec": {"containers": [], "tolerations": [toleration]}}));
            assert_eq!(evictions(vec![pod]).is_empty(), expected, "{toleration}");
        }
    }

    #[test]
    fn only_a_pod_whose_name_may_come_back_waits_for_kubernetes() {
        let pod = |version: &str, kind: &str| {
            let owner = json!({"apiVersion": version, "kind": kind, "name": "", "uid": "", "controller": true});
            read(json!({"metadata": {"name": version, "ownerReferences": [owner]}}))
        };
        let pods = vec![pod("apps/v1", "StatefulSet"), pod("batch.volcano.sh/v1alpha1", "Job"), pod("batch/v1", "Job")];
        let waits: Vec<_> = evictions(pods).into_iter().map(|it| (it.pod.name, it.head_start.as_millis())).collect();
        assert_eq!(
            waits,
            [("batch/v1".into(), 0), ("apps/v1".into(), 2450), ("batch.volcano.sh/v1alpha1".into(), 2450)]
        );
    }
}
