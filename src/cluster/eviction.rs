//! The pods and volume attachments that a fenced node must lose.

use std::collections::BTreeSet;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Pod, Toleration};
use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::api::{DeleteParams, ListParams, ObjectMeta, Preconditions};
use kube::{Api, ResourceExt};
use sha2::{Digest, Sha256};

use super::nodes::{NO_EXECUTE, NODE_SHUTDOWN, OUT_OF_SERVICE};
use super::{ApiError, Cluster, Failure, optional};
use crate::protocol::ids::NodeName;
use crate::protocol::node::DoomedPod;
use crate::protocol::time::Backoff;

/// How long Kubernetes gets to mark a tainted node's pods for deletion, and how much more for each pod there. At its
/// default rate, the controller manager makes the three calls for one pod in 150 ms.
const HEAD_START: Duration = Duration::from_secs(2);
const FOR_EACH_POD: Duration = Duration::from_millis(150);
/// The controllers that give each new pod a new name.
const NEW_NAMES: [(&str, &str); 3] = [("apps/v1", "ReplicaSet"), ("apps/v1", "DaemonSet"), ("batch/v1", "Job")];

impl Cluster {
    /// The pods on a node that do not tolerate the taint. Those that can go at once come first.
    pub async fn doomed_pods(&self, node: &NodeName) -> Result<Vec<DoomedPod>, ApiError> {
        let (api, params) =
            (Api::<Pod>::all(self.client()), ListParams::default().fields(&format!("spec.nodeName={node}")));
        Ok(doomed(self.call(format!("list the pods of {node}"), api.list(&params)).await?.items))
    }

    /// Kubernetes' taint eviction deletes by name alone. If a pod were gone before that, and its controller had
    /// made another of the same name, Kubernetes would delete that one.
    async fn await_eviction(&self, pod: &DoomedPod) {
        let mut pause = Backoff::default();
        loop {
            let api = Api::<Pod>::namespaced(self.client(), &pod.namespace);
            let read = self.call(format!("read pod {}/{}", pod.namespace, pod.name), api.get_metadata(&pod.name)).await;
            let is_unmarked = |now: ObjectMeta| now.uid.as_ref() == Some(&pod.uid) && now.deletion_timestamp.is_none();
            if optional(read).is_ok_and(|now| !now.is_some_and(|now| is_unmarked(now.metadata))) {
                return;
            }
            tokio::time::sleep(pause.next(Duration::from_millis(5), HEAD_START / 4)).await;
        }
    }

    /// Deletes that very pod with no grace period. One that is gone, or was replaced, is a success.
    pub async fn force_delete(&self, pod: &DoomedPod) -> Result<(), ApiError> {
        if !pod.head_start.is_zero() {
            let _ = tokio::time::timeout(pod.head_start, self.await_eviction(pod)).await;
        }
        let same_pod = Preconditions { uid: Some(pod.uid.clone()), resource_version: None };
        let params = DeleteParams::default().grace_period(0).preconditions(same_pod);
        let api = Api::<Pod>::namespaced(self.client(), &pod.namespace);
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

fn doomed(mut pods: Vec<Pod>) -> Vec<DoomedPod> {
    pods.retain(|pod| !pod.spec.iter().flat_map(|spec| spec.tolerations.iter().flatten()).any(tolerates));
    let from_k8s = |pod: &Pod| {
        let mut controller = pod.owner_references().iter().filter(|owner| owner.controller == Some(true));
        let renamed = controller.any(|owner| NEW_NAMES.contains(&(&owner.api_version, &owner.kind)));
        DoomedPod {
            namespace: pod.namespace().unwrap_or_default(),
            name: pod.name_any(),
            uid: pod.uid().unwrap_or_default(),
            head_start: if renamed { Duration::ZERO } else { HEAD_START + FOR_EACH_POD * pods.len() as u32 },
        }
    };
    let mut doomed: Vec<_> = pods.iter().map(from_k8s).collect();
    doomed.sort_by_key(|pod| pod.head_start);
    doomed
}

/// A toleration with a time limit counts too: Kubernetes evicts that pod when its time is up.
fn tolerates(toleration: &Toleration) -> bool {
    let blank_or =
        |field: &Option<String>, value: &str| field.as_deref().is_none_or(|field| field.is_empty() || field == value);
    let value = match toleration.operator.as_deref() {
        Some("Exists") => true,
        _ => blank_or(&toleration.operator, "Equal") && toleration.value.as_deref() == Some(NODE_SHUTDOWN),
    };
    value && blank_or(&toleration.key, OUT_OF_SERVICE) && blank_or(&toleration.effect, NO_EXECUTE)
}

/// The name that Kubernetes gives the attachment of `kubernetes.io/csi/DRIVER^HANDLE` to a node.
fn attachment_name(volume: &str, node: &NodeName) -> Option<String> {
    let (driver, handle) = volume.strip_prefix("kubernetes.io/csi/")?.split_once('^')?;
    Some(format!("csi-{}", hex::encode(Sha256::digest(format!("{handle}{driver}{node}")))))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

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
            assert_eq!(tolerates(&serde_json::from_value(toleration.clone()).unwrap()), expected, "{toleration}");
        }
    }

    #[test]
    fn only_a_pod_whose_name_may_come_back_waits_for_kubernetes() {
        let pod = |version: &str, kind: &str| {
            let owner =
                serde_json::json!({"apiVersion": version, "kind": kind, "name": "", "uid": "", "controller": true});
            serde_json::from_value(serde_json::json!({"metadata": {"name": version, "ownerReferences": [owner]}}))
                .unwrap()
        };
        let pods = vec![pod("apps/v1", "StatefulSet"), pod("batch.volcano.sh/v1alpha1", "Job"), pod("batch/v1", "Job")];
        let waits: Vec<_> = doomed(pods).into_iter().map(|pod| (pod.name, pod.head_start.as_millis())).collect();
        assert_eq!(
            waits,
            [("batch/v1".into(), 0), ("apps/v1".into(), 2450), ("batch.volcano.sh/v1alpha1".into(), 2450)]
        );
    }
}
