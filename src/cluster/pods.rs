//! Pods, with only the fields that Belay reads.

use std::collections::BTreeMap;
use std::net::IpAddr;

use k8s_openapi::api::core::v1 as core;
use kube::Api;
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher;

use super::owners::Controller;
use super::pages::Paging;
use super::plane_problem::PlaneProblem;
use super::readiness::PodReadiness;
use super::{ApiError, Cluster, Watched, optional, plane_labels};

/// The annotation in which an agent records that a pod has joined a group.
pub const MEMBER_ANNOTATION: &str = "belay.dev/member";
/// Pods in one page of a list. A page is parsed without a pause, on the thread that also renews the Lease.
const PAGE: u32 = 100;

/// What Belay keeps of a pod.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    /// Its UID.
    pub uid: String,
    /// Its name.
    pub name: String,
    /// Its namespace.
    pub namespace: String,
    /// When it was made, in seconds by the API server's clock.
    pub created: i64,
    /// Its labels.
    pub labels: BTreeMap<String, String>,
    /// Its annotations.
    pub annotations: BTreeMap<String, String>,
    /// The object that controls it.
    pub controller: Option<Controller>,
    /// `spec.hostname`.
    pub hostname: Option<String>,
    /// `spec.subdomain`.
    pub subdomain: Option<String>,
    /// The node that it is bound to.
    pub node: Option<String>,
    /// Its primary addresses, one for each family.
    pub ips: Vec<IpAddr>,
    /// Whether it runs in a user namespace of its own.
    pub user_namespace: bool,
    /// Whether it runs until it is deleted, because its containers are always restarted.
    pub restarts_always: bool,
    /// Whether it is being deleted.
    pub terminating: bool,
    /// When the grace period of its deletion ends, in seconds by the API server's clock.
    pub grace_ends: Option<i64>,
    /// The message of its `DisruptionTarget` condition, which says who is ending it.
    pub disruption: Option<String>,
    /// Whether a container must pass a probe before the pod is Ready.
    pub probed: bool,
    /// How far it has come.
    pub stage: Stage,
    /// Whether it is ready, and what that rests on.
    pub readiness: PodReadiness,
    /// Why it cannot use one of its planes, if its agent has said.
    pub plane_problem: Option<PlaneProblem>,
    /// While its node affinity leaves it unschedulable: label selectors for the nodes that planes' labels rule out.
    pub avoided_nodes: Vec<String>,
}

/// How far a pod has come, and what holds it there.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    /// These scheduling gates hold it.
    Gated(Vec<String>),
    /// The scheduler found no node, for this reason.
    Unschedulable(String),
    /// The scheduler has not placed it yet.
    #[default]
    Unscheduled,
    /// A container cannot start.
    Stuck {
        /// The container's name.
        container: String,
        /// The kubelet's reason, such as `ImagePullBackOff`.
        reason: String,
    },
    /// It is on a node, and nothing is known to be wrong.
    Scheduled,
    /// Every container has exited with 0.
    Succeeded,
    /// It has ended in some other way.
    Failed,
}

impl Stage {
    /// Whether the pod will never run again.
    pub fn is_final(&self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

impl Cluster {
    /// Watches the pods of one node, and keeps what `from_k8s` makes of each.
    pub fn watch_node_pods<T: PartialEq + Send + Sync + 'static>(
        &self,
        node: &str,
        from_k8s: impl Fn(Pod) -> T + Send + Sync + 'static,
    ) -> Watched<T> {
        let selector = watcher::Config::default().fields(&format!("spec.nodeName={node}")).page_size(PAGE);
        self.watch(Api::all, selector, move |pod: core::Pod| Some(from_k8s(pod.into())))
    }

    /// Watches the pods that a label selector picks in one namespace, and keeps what `from_k8s` makes of each.
    pub fn watch_selected_pods<T: PartialEq + Send + Sync + 'static>(
        &self,
        namespace: &str,
        labels: &str,
        from_k8s: impl Fn(Pod) -> Option<T> + Send + Sync + 'static,
    ) -> Watched<T> {
        let namespace = namespace.to_owned();
        let selector = watcher::Config::default().labels(labels).page_size(PAGE);
        self.watch(
            move |client| Api::namespaced(client, &namespace),
            selector,
            move |pod: core::Pod| from_k8s(pod.into()),
        )
    }

    /// The pods of one namespace, or of all, for which `keep` holds.
    pub async fn list_pods(&self, namespace: Option<&str>, keep: impl Fn(&Pod) -> bool) -> Result<Vec<Pod>, ApiError> {
        let api =
            namespace.map_or_else(|| Api::<core::Pod>::all(self.client()), |it| Api::namespaced(self.client(), it));
        self.pages("pods", api, Paging::of(PAGE), |pod| Some(Pod::from(pod)).filter(&keep)).await
    }

    /// Reads the pod that has this name, past any watch.
    pub async fn pod(&self, namespace: &str, name: &str) -> Result<Option<Pod>, ApiError> {
        let pods = Api::<core::Pod>::namespaced(self.client(), namespace);
        Ok(optional(self.call(format!("get pod {namespace}/{name}"), pods.get(name)).await)?.map(Pod::from))
    }

    /// Sets one annotation on `pod`, and never on a later pod of the same name.
    pub async fn annotate_pod(&self, pod: &Pod, key: &str, value: &str) -> Result<(), ApiError> {
        let pods = Api::<core::Pod>::namespaced(self.client(), &pod.namespace);
        let patch = Patch::Merge(serde_json::json!({"metadata": {"uid": pod.uid, "annotations": {key: value}}}));
        let what = format!("annotate pod {}/{}", pod.namespace, pod.name);
        self.call(what, pods.patch_metadata(&pod.name, &PatchParams::default(), &patch)).await.map(drop)
    }
}

#[cfg(test)]
impl Pod {
    /// From the JSON that the API server would send.
    pub fn from_json(pod: serde_json::Value) -> Self {
        serde_json::from_value::<core::Pod>(pod).unwrap().into()
    }
}

impl From<core::Pod> for Pod {
    fn from(pod: core::Pod) -> Self {
        let (meta, spec, status) = (pod.metadata, pod.spec.unwrap_or_default(), pod.status.unwrap_or_default());
        let mut conditions = status.conditions.iter().flatten();
        let disruption = conditions.find(|it| it.type_ == "DisruptionTarget" && it.status == "True");
        let mut containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
        let stage = stage(&spec, &status);
        // The default scheduler writes "node affinity/selector", and others "NodeAffinity".
        let by_affinity = matches!(&stage, Stage::Unschedulable(why) if why.to_lowercase().contains("affinity"));
        Self {
            plane_problem: PlaneProblem::of(&meta),
            avoided_nodes: if by_affinity { plane_labels::selectors_of_avoided_nodes(&spec) } else { Vec::new() },
            disruption: disruption.and_then(|it| it.message.clone()),
            probed: containers.any(|it| it.readiness_probe.is_some() || it.startup_probe.is_some()),
            stage,
            readiness: PodReadiness::of(&spec, &status),
            controller: Controller::of(&meta),
            uid: meta.uid.unwrap_or_default(),
            name: meta.name.unwrap_or_default(),
            namespace: meta.namespace.unwrap_or_default(),
            created: meta.creation_timestamp.map_or(0, |time| time.0.as_second()),
            labels: meta.labels.unwrap_or_default(),
            annotations: meta.annotations.unwrap_or_default(),
            hostname: spec.hostname.filter(|name| !name.is_empty()),
            subdomain: spec.subdomain.filter(|name| !name.is_empty()),
            node: spec.node_name.filter(|name| !name.is_empty()),
            ips: status.pod_ips.iter().flatten().filter_map(|ip| ip.ip.parse().ok()).collect(),
            user_namespace: spec.host_users == Some(false),
            restarts_always: spec.restart_policy.as_deref() == Some("Always") && spec.active_deadline_seconds.is_none(),
            terminating: meta.deletion_timestamp.is_some(),
            grace_ends: meta.deletion_timestamp.map(|time| time.0.as_second()),
        }
    }
}

fn stage(spec: &core::PodSpec, status: &core::PodStatus) -> Stage {
    match status.phase.as_deref() {
        Some("Succeeded") => return Stage::Succeeded,
        Some("Failed") => return Stage::Failed,
        _ => {}
    }
    let gates: Vec<String> = spec.scheduling_gates.iter().flatten().map(|gate| gate.name.clone()).collect();
    if !gates.is_empty() {
        return Stage::Gated(gates);
    }
    if spec.node_name.as_deref().unwrap_or_default().is_empty() {
        let mut conditions = status.conditions.iter().flatten();
        let refused = conditions.find(|it| it.type_ == "PodScheduled" && it.reason.as_deref() == Some("Unschedulable"));
        return refused.map_or(Stage::Unscheduled, |it| Stage::Unschedulable(it.message.clone().unwrap_or_default()));
    }
    let stuck = status.init_container_statuses.iter().flatten().find_map(|container| {
        let reason = container.state.as_ref()?.waiting.as_ref()?.reason.clone()?;
        let usual = matches!(reason.as_str(), "PodInitializing" | "ContainerCreating");
        (!usual).then(|| Stage::Stuck { container: container.name.clone(), reason })
    });
    stuck.unwrap_or(Stage::Scheduled)
}
