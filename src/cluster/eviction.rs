//! Listing, marking and deleting the pods of a fenced node, and finding its volume attachments.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1 as k8s;
use k8s_openapi::api::storage::v1::VolumeAttachment;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, Preconditions};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::pages::Paging;
use super::pods::MEMBER_ANNOTATION;
use super::{ApiError, Cluster, Failure, optional};
use crate::protocol::eviction::{Mark, NODE_FENCED, Pod, Presence, Toleration};
use crate::protocol::ids::NodeName;
use crate::protocol::record::Fence;

impl Cluster {
    /// The pods on a node.
    pub async fn pods_on(&self, node: &NodeName) -> Result<Vec<Pod>, ApiError> {
        let api = Api::<k8s::Pod>::all(self.client());
        let params = ListParams::default().fields(&format!("spec.nodeName={node}"));
        Ok(self.call(format!("list the pods of {node}"), api.list(&params)).await?.into_iter().map(from_k8s).collect())
    }

    /// What has become of that very pod.
    pub async fn presence(&self, pod: &Pod) -> Result<Presence, ApiError> {
        let api = Api::<k8s::Pod>::namespaced(self.client(), &pod.namespace);
        let read = self.call(format!("read pod {}/{}", pod.namespace, pod.name), api.get_metadata(&pod.name)).await;
        Ok(match optional(read)?.map(|now| now.metadata) {
            None => Presence::Gone,
            Some(now) if now.uid.as_ref() != Some(&pod.uid) => Presence::Replaced,
            Some(now) if now.deletion_timestamp.is_some() => Presence::Terminating,
            Some(_) => Presence::Present,
        })
    }

    /// Writes that very pod's status, if the pod is still that revision.
    pub async fn mark_pod(&self, pod: &Pod, mark: Mark, node: &NodeName, fence: &Fence) -> Result<Pod, ApiError> {
        let (api, params) = (Api::<k8s::Pod>::namespaced(self.client(), &pod.namespace), PatchParams::default());
        // A prover whose clock is ahead must not lengthen a Job's back-off.
        let stopped = fence.at.parse().unwrap_or(Timestamp::MAX).min(Timestamp::now());
        let patch = Patch::Strategic(status_patch(pod, mark, &fence.pod_message(node), stopped));
        let what = format!("write the status of pod {}/{}", pod.namespace, pod.name);
        self.call(what, api.patch_status(&pod.name, &params, &patch)).await.map(from_k8s)
    }

    /// Deletes that very pod, if it is still that revision. It stays until its kubelet, or a force-delete, removes it.
    pub async fn terminate(&self, pod: &Pod) -> Result<(), ApiError> {
        self.delete_pod(pod, pod.revision.clone(), pod.grace_seconds.max(1)).await
    }

    /// Deletes that very pod with no grace period. One that is gone, or was replaced, is a success.
    pub async fn force_delete(&self, pod: &Pod) -> Result<(), ApiError> {
        match self.delete_pod(pod, None, 0).await {
            Err(error) if !matches!(error.failure, Failure::NotFound | Failure::Conflict) => Err(error),
            _ => Ok(()),
        }
    }

    async fn delete_pod(&self, pod: &Pod, resource_version: Option<String>, grace: u32) -> Result<(), ApiError> {
        let same_pod = Preconditions { uid: Some(pod.uid.clone()), resource_version };
        let params = DeleteParams::default().grace_period(grace).preconditions(same_pod);
        let api = Api::<k8s::Pod>::namespaced(self.client(), &pod.namespace);
        self.call(format!("delete pod {}/{}", pod.namespace, pod.name), api.delete(&pod.name, &params)).await.map(drop)
    }

    /// The VolumeAttachments to a node that its kubelet does not use.
    pub async fn idle_attachments(&self, node: &NodeName) -> Result<Vec<String>, ApiError> {
        let status = self.get_node(node.as_str()).await?.and_then(|node| node.status);
        let volumes = status.and_then(|status| status.volumes_in_use).unwrap_or_default();
        let used: BTreeSet<_> = volumes.iter().filter_map(|volume| attachment_name(volume, node)).collect();
        // The API cannot select attachments by node. Only a node that rejoins pages through them.
        let idle = |attachment: VolumeAttachment| {
            Some(attachment.name_any())
                .filter(|name| attachment.spec.node_name == node.as_str() && !used.contains(name))
        };
        self.pages("VolumeAttachments", Api::all(self.client()), Paging { size: 500, deadline: None }, idle).await
    }
}

/// The containers' statuses stay as they are, since nobody knows an exit code, and a Job's `podFailurePolicy` would act
/// on one that was made up. The Job controller then counts its back-off from when `Ready` turned `False`.
fn status_patch(pod: &Pod, mark: Mark, message: &str, stopped: Timestamp) -> Value {
    let condition = |kind: &str, status: &str, changes: bool| {
        let mut condition = json!({"type": kind, "status": status, "reason": NODE_FENCED, "message": message});
        if changes {
            condition["lastTransitionTime"] = json!(Time(stopped));
        }
        condition
    };
    let mut conditions = vec![condition("Ready", "False", pod.unready.is_none())];
    conditions.extend((mark >= Mark::Disrupted).then(|| condition("DisruptionTarget", "True", true)));
    let mut patch = json!({"metadata": {"uid": pod.uid}, "status": {"conditions": conditions}});
    if let Some(revision) = &pod.revision {
        patch["metadata"]["resourceVersion"] = revision.as_str().into();
    }
    if mark == Mark::Failed {
        patch["status"]["phase"] = "Failed".into();
    }
    patch
}

fn from_k8s(pod: k8s::Pod) -> Pod {
    let controller = pod.owner_references().iter().find(|owner| owner.controller == Some(true));
    let toleration = |toleration: k8s::Toleration| Toleration {
        key: toleration.key.unwrap_or_default(),
        operator: toleration.operator.unwrap_or_default(),
        value: toleration.value.unwrap_or_default(),
        effect: toleration.effect.unwrap_or_default(),
    };
    let status = pod.status.as_ref();
    let ready = status.iter().flat_map(|status| status.conditions.iter().flatten()).find(|it| it.type_ == "Ready");
    let grace = pod.spec.as_ref().and_then(|spec| spec.termination_grace_period_seconds).unwrap_or_default();
    Pod {
        revision: pod.resource_version(),
        finalizers: pod.finalizers().to_vec(),
        grace_seconds: grace.try_into().unwrap_or(u32::MAX),
        member: pod.annotations().contains_key(MEMBER_ANNOTATION),
        finished: matches!(status.and_then(|status| status.phase.as_deref()), Some("Succeeded" | "Failed")),
        unready: ready.filter(|it| it.status == "False").map(|it| it.reason.clone().unwrap_or_default()),
        terminating: pod.metadata.deletion_timestamp.is_some(),
        force_deleted: pod.metadata.deletion_grace_period_seconds == Some(0) && !pod.finalizers().is_empty(),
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
    use super::*;
    use crate::protocol::eviction::head_start;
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
            assert_eq!(!pod.must_go(), expected, "{toleration}");
        }
    }

    fn owned_by(version: &str, kind: &str) -> Value {
        let owner = json!({"apiVersion": version, "kind": kind, "name": "", "uid": "", "controller": true});
        json!({"metadata": {"uid": "u", "ownerReferences": [owner]}, "spec": {"containers": []}})
    }

    #[test]
    fn only_a_pod_whose_name_may_come_back_waits_for_kubernetes() {
        let owners = [("apps/v1", "StatefulSet"), ("batch.volcano.sh/v1alpha1", "Job"), ("batch/v1", "Job")];
        let pods = owners.map(|(version, kind)| read(owned_by(version, kind)));
        assert_eq!(pods.each_ref().map(Pod::name_may_return), [true, true, false]);
        assert_eq!(head_start(&pods, 0).as_millis(), 2450);
    }

    #[test]
    fn a_pod_goes_before_the_taint_only_if_it_is_awaited_and_can_be_gone_at_once() {
        assert!(read(owned_by("apps/v1", "StatefulSet")).goes_before_the_taint());
        assert!(!read(owned_by("apps/v1", "ReplicaSet")).goes_before_the_taint());
        assert!(!read(owned_by("v1", "Node")).goes_before_the_taint());
        for (part, field, value) in [
            ("metadata", "ownerReferences", json!([])),
            ("metadata", "finalizers", json!(["example.com/hold"])),
            ("spec", "tolerations", json!([{"operator": "Exists", "effect": "NoSchedule"}])),
            ("spec", "tolerations", json!([{"operator": "Exists", "effect": "NoExecute"}])),
            ("status", "phase", json!("Succeeded")),
        ] {
            let mut pod = owned_by("apps/v1", "StatefulSet");
            pod[part][field] = value;
            assert!(!read(pod.clone()).goes_before_the_taint(), "{pod}");
        }
    }

    #[test]
    fn a_pod_that_has_finished_keeps_its_status_and_one_that_never_started_fails() {
        let mark = |phase: &str| {
            read(json!({"metadata": {"finalizers": ["example.com/hold"]}, "status": {"phase": phase}})).missing_mark()
        };
        let failed = Some(Mark::Failed);
        assert_eq!(["Pending", "Running", "Succeeded", "Failed"].map(mark), [failed, failed, None, None]);
    }

    #[test]
    fn ready_turns_false_at_the_time_of_the_proof_unless_it_was_false_before() {
        let time = "2026-01-02T03:04:05Z";
        let transition = |ready: &str| {
            let pod = read(json!({"status": {"conditions": [{"type": "Ready", "status": ready}]}}));
            let patch = status_patch(&pod, Mark::Unready, "", time.parse().unwrap());
            patch["status"]["conditions"][0]["lastTransitionTime"].clone()
        };
        assert_eq!(["True", "False"].map(transition), [json!(time), Value::Null]);
    }
}
