//! A pod's readiness: the conditions that decide it, and the two that Belay writes.

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

use super::pods::Pod;
use super::{ApiError, Cluster};

/// The readiness gate, and the pod condition behind it.
pub const GATE: &str = "belay.dev/network-ready";

/// What a pod's status says about its readiness.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodReadiness {
    /// Whether it declares [`GATE`].
    pub gated: bool,
    /// The condition [`GATE`], if it has been written.
    pub gate: Option<Gate>,
    /// Whether its init containers are done.
    pub initialized: bool,
    /// Whether it runs, and both `ContainersReady` and the status of each container and sidecar say ready.
    pub containers_ready: bool,
    /// Whether every readiness gate that it declares is `True`.
    pub gates_ready: bool,
    /// The reason in its `Ready` condition, which may be empty, if that is `False`.
    pub unready: Option<String>,
}

/// The condition [`GATE`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gate {
    /// Whether it is `True`.
    pub open: bool,
    /// Why, in one word.
    pub reason: String,
    /// Why, for people.
    pub message: String,
}

/// The version of a pod that a write depends on.
#[derive(Debug)]
pub struct ResourceVersion(String);

impl Cluster {
    /// Writes the condition [`GATE`] and nothing else. `flipped` says that its status changes.
    pub async fn set_gate(&self, pod: &Pod, gate: &Gate, flipped: bool) -> Result<(), ApiError> {
        let status = if gate.open { "True" } else { "False" };
        let mut condition = json!({"type": GATE, "status": status, "reason": gate.reason, "message": gate.message});
        if flipped {
            condition["lastTransitionTime"] = json!(Time(Timestamp::now()));
        }
        self.patch_pod_condition(pod, json!({"uid": pod.uid}), condition).await
    }

    /// Reads the pod that now has the name of `pod`, past any watch.
    pub async fn reread_pod(&self, pod: &Pod) -> Result<(Pod, ResourceVersion), ApiError> {
        let pods = Api::<core::Pod>::namespaced(self.client(), &pod.namespace);
        let mut pod = self.call(format!("get pod {}/{}", pod.namespace, pod.name), pods.get(&pod.name)).await?;
        let version = ResourceVersion(pod.metadata.resource_version.take().unwrap_or_default());
        Ok((pod.into(), version))
    }

    /// Sets `Ready` to `True`, unless anything in the pod has changed since `version`.
    pub async fn mark_ready(&self, pod: &Pod, ResourceVersion(version): ResourceVersion) -> Result<(), ApiError> {
        let now = Time(Timestamp::now());
        let ready =
            json!({"type": "Ready", "status": "True", "reason": null, "message": null, "lastTransitionTime": now});
        self.patch_pod_condition(pod, json!({"uid": pod.uid, "resourceVersion": version}), ready).await
    }

    /// A strategic merge finds the condition by its type, and leaves the others alone.
    async fn patch_pod_condition(&self, pod: &Pod, metadata: Value, condition: Value) -> Result<(), ApiError> {
        let pods = Api::<core::Pod>::namespaced(self.client(), &pod.namespace);
        let what = format!("set the condition {} of pod {}/{}", condition["type"], pod.namespace, pod.name);
        let patch = Patch::Strategic(json!({"metadata": metadata, "status": {"conditions": [condition]}}));
        self.call(what, pods.patch_status(&pod.name, &PatchParams::default(), &patch)).await.map(drop)
    }
}

impl PodReadiness {
    pub(super) fn of(spec: &core::PodSpec, status: &core::PodStatus) -> Self {
        let find = |kind: &str| status.conditions.iter().flatten().find(|condition| condition.type_ == kind);
        let holds = |kind: &str| find(kind).is_some_and(|condition| condition.status == "True");
        let mut gates = spec.readiness_gates.iter().flatten().map(|gate| gate.condition_type.as_str());
        let sidecars =
            spec.init_containers.iter().flatten().filter(|it| it.restart_policy.as_deref() == Some("Always"));
        let statuses = status.container_statuses.iter().chain(&status.init_container_statuses).flatten();
        let is_ready = |container: &core::Container| statuses.clone().any(|it| it.name == container.name && it.ready);
        Self {
            gated: gates.clone().any(|gate| gate == GATE),
            gate: find(GATE).map(|condition| Gate {
                open: holds(GATE),
                reason: condition.reason.clone().unwrap_or_default(),
                message: condition.message.clone().unwrap_or_default(),
            }),
            initialized: holds("Initialized"),
            containers_ready: status.phase.as_deref() == Some("Running")
                && holds("ContainersReady")
                && spec.containers.iter().chain(sidecars).all(is_ready),
            gates_ready: gates.all(holds),
            unready: find("Ready").filter(|it| it.status == "False").map(|it| it.reason.clone().unwrap_or_default()),
        }
    }
}
