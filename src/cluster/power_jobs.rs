//! Fencing Jobs and after-hooks, made from PodTemplates as kube-fencing makes them.

use k8s_openapi::api::batch::v1 as batch;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::nodes::{MODE, owned_by};
use super::power_marks::{AFTER_HOOK, ID, POWER_NAMESPACE, TEMPLATE, TIMEOUT};
use super::{ApiError, Cluster, version_of};
use crate::protocol::ids::NodeName;
use crate::protocol::node::Node;
use crate::protocol::power::status::JobId;
use crate::protocol::power::world::{Job, JobOrder, JobState, Jobs};

/// kube-fencing's label on a Job, and its value on an after-hook.
const KIND: &str = "fencing";
const HOOK: &str = "after-hook";
const NODE_UID: &str = "power.belay.dev/node-uid";
/// How long a Job may take, unless its template sets `activeDeadlineSeconds`.
const SECONDS_TO_RUN: i64 = 120;
/// How long a finished Job, and its log, are kept.
const SECONDS_KEPT: i32 = 7 * 24 * 3600;
const LONGEST_LABEL: usize = 63;

impl Cluster {
    /// A node's Jobs, and then their pods.
    pub async fn power_jobs(&self, node: &Node) -> Result<Jobs, ApiError> {
        let params = ListParams::default().labels(&format!("{NODE_UID}={}", node.uid));
        let jobs = self.call(format!("list the Jobs about {}", node.name), self.jobs().list(&params)).await?;
        let api = Api::<core::Pod>::namespaced(self.client(), POWER_NAMESPACE);
        let pods = self.call(format!("list the pods of the Jobs about {}", node.name), api.list(&params)).await?.items;
        let finished = |pod: &core::Pod| matches!(phase(pod), "Succeeded" | "Failed");
        Ok(Jobs { jobs: jobs.iter().map(|job| from_k8s(job, &pods)).collect(), pod_left: !pods.iter().all(finished) })
    }

    /// Creates a suspended Job.
    pub async fn create_power_job(&self, order: JobOrder<'_>) -> Result<JobId, ApiError> {
        let name = &order.hook.unwrap_or(&order.plan.template).name;
        let api = Api::<core::PodTemplate>::namespaced(self.client(), POWER_NAMESPACE);
        let template = self.call(format!("read PodTemplate {name}"), api.get(name)).await?;
        let (job, api) = (to_k8s(&order, template.template.unwrap_or_default()), self.jobs());
        let what = format!("create a Job from PodTemplate {name}");
        let job = self.call(what, api.create(&PostParams::default(), &job)).await?;
        Ok(JobId { name: job.name_any().into(), uid: version_of(&job.metadata).uid })
    }

    /// Lets a suspended Job run. Its UID stands for its version, since only this or a deletion ends that state, and
    /// Kubernetes writes the status of a new Job at the same moment.
    pub async fn start_power_job(&self, job: &Job) -> Result<(), ApiError> {
        self.patch_job("start", job, json!({"suspend": false})).await
    }

    /// Has the Job controller end a Job. Unlike a deletion, that cannot cross its creation of a pod.
    pub async fn stop_power_job(&self, job: &Job) -> Result<(), ApiError> {
        self.patch_job("stop", job, json!({"activeDeadlineSeconds": 0})).await
    }

    /// Deletes a Job, if it is still that version.
    pub async fn delete_power_job(&self, job: &Job) -> Result<(), ApiError> {
        let (uid, resource_version) = (Some(job.version.uid.to_string()), Some(job.version.revision.to_string()));
        let params = DeleteParams::background().preconditions(Preconditions { uid, resource_version });
        self.call(format!("delete Job {}", job.name), self.jobs().delete(&job.name, &params)).await.map(drop)
    }

    async fn patch_job(&self, verb: &str, job: &Job, spec: Value) -> Result<(), ApiError> {
        let patch = Patch::Merge(json!({"metadata": {"uid": job.version.uid}, "spec": spec}));
        let (api, params) = (self.jobs(), PatchParams::default());
        self.call(format!("{verb} Job {}", job.name), api.patch(&job.name, &params, &patch)).await.map(drop)
    }

    fn jobs(&self) -> Api<batch::Job> {
        Api::namespaced(self.client(), POWER_NAMESPACE)
    }
}

fn to_k8s(order: &JobOrder, mut pod: core::PodTemplateSpec) -> batch::Job {
    let (node, plan, is_hook) = (order.node, order.plan, order.hook.is_some());
    let kind = if is_hook { HOOK } else { "fence" };
    let metadata = pod.metadata.get_or_insert_default();
    let mut told = vec![
        ("fencing/node", node.name.to_string()),
        (ID, plan.id.to_string()),
        (MODE, plan.mode.to_string()),
        (TEMPLATE, plan.template.name.clone()),
        (TIMEOUT, plan.timeout.as_secs().to_string()),
    ];
    told.extend(plan.after_hook.as_ref().map(|hook| (AFTER_HOOK, hook.to_string())));
    metadata.annotations.get_or_insert_default().extend(told.into_iter().map(|(key, value)| (key.into(), value)));
    metadata.labels.get_or_insert_default().insert(NODE_UID.into(), node.uid.to_string());
    let mut labels = vec![(NODE_UID, node.uid.as_str()), (KIND, kind)];
    labels.extend(Some(("node", node.name.as_str())).filter(|(_, name)| name.len() <= LONGEST_LABEL));
    let stem = format!("{}-{}", metadata.name.take().as_deref().unwrap_or(kind), node.name).replace('.', "-");
    let digest = Sha256::digest(format!("{}/{}/{}/{kind}", node.uid, order.fence.id, order.fence.attempts));
    let metadata = ObjectMeta {
        // Kubernetes puts the name in a label.
        name: Some(format!("{stem:.54}-{}", hex::encode(&digest[..4]))),
        labels: Some(labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect()),
        annotations: metadata.annotations.clone(),
        owner_references: Some(vec![owned_by(node)]),
        ..Default::default()
    };
    let spec = pod.spec.get_or_insert_default();
    keep_off(spec, &order.avoid);
    // On the pod too, so that a kubelet which is cut off ends it.
    let seconds = *spec.active_deadline_seconds.get_or_insert(SECONDS_TO_RUN);
    // The controller looks at the node again before each attempt, so Kubernetes must make none of its own.
    if !is_hook || spec.restart_policy.as_deref() != Some("OnFailure") {
        spec.restart_policy = Some("Never".into());
    }
    if !is_hook {
        // A fence agent that is its container's first process ignores SIGTERM, and must not go on once it is stopped.
        spec.termination_grace_period_seconds = Some(1);
    }
    let spec = batch::JobSpec {
        suspend: Some(true),
        backoff_limit: (!is_hook).then_some(0),
        active_deadline_seconds: Some(seconds),
        ttl_seconds_after_finished: Some(SECONDS_KEPT),
        template: pod,
        ..Default::default()
    };
    batch::Job { metadata, spec: Some(spec), status: None }
}

/// A node may match any one term, so each gets the exclusions. They go by name, since a kubelet sets its own labels.
fn keep_off(spec: &mut core::PodSpec, nodes: &[NodeName]) {
    let affinity = spec.affinity.get_or_insert_default().node_affinity.get_or_insert_default();
    let terms =
        &mut affinity.required_during_scheduling_ignored_during_execution.get_or_insert_default().node_selector_terms;
    if terms.is_empty() {
        terms.push(Default::default());
    }
    let not_on = |node: &NodeName| core::NodeSelectorRequirement {
        key: "metadata.name".into(),
        operator: "NotIn".into(),
        values: Some(vec![node.to_string()]),
    };
    terms.iter_mut().for_each(|term| term.match_fields.get_or_insert_default().extend(nodes.iter().map(not_on)));
}

fn from_k8s(job: &batch::Job, pods: &[core::Pod]) -> Job {
    let (version, status) = (version_of(&job.metadata), job.status.clone().unwrap_or_default());
    let pod = pods.iter().find(|pod| pod.owner_references().iter().any(|owner| owner.uid == *version.uid));
    let mut conditions = status.conditions.iter().flatten().filter(|it| it.status == "True");
    let failed = conditions.find(|it| it.type_ == "Failed" || it.type_ == "FailureTarget");
    let suspended = job.spec.as_ref().is_some_and(|spec| spec.suspend == Some(true));
    let state = match (failed.map(|it| it.reason.as_deref()), pod) {
        _ if status.succeeded > Some(0) => JobState::Succeeded,
        (Some(Some("DeadlineExceeded")), _) => JobState::Failed("did not end in time".into()),
        (Some(_), Some(pod)) => JobState::Failed(activity(pod)),
        (Some(_), None) => JobState::Failed("lost its pod".into()),
        (None, None) if suspended && status.start_time.is_none() => JobState::Suspended,
        (None, None) => JobState::Running("has no pod yet; if that lasts, see its Events".into()),
        (None, Some(pod)) => JobState::Running(activity(pod)),
    };
    Job {
        name: job.name_any().into(),
        version,
        is_hook: job.labels().get(KIND).is_some_and(|kind| kind == HOOK),
        state,
    }
}

fn phase(pod: &core::Pod) -> &str {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or_default()
}

/// What a Job's pod is doing. Its output is left out, since that may hold a password and all agents can read a Node.
fn activity(pod: &core::Pod) -> String {
    let Some(host) = pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref()) else {
        return "has a pod that waits for a node".into();
    };
    let status = pod.status.clone().unwrap_or_default();
    let containers = [status.init_container_statuses, status.container_statuses].into_iter().flatten().flatten();
    let states: Vec<_> = containers.filter_map(|container| container.state).collect();
    let exit = states.iter().find_map(|state| state.terminated.as_ref().filter(|it| it.exit_code != 0));
    let waiting = states.iter().find_map(|state| state.waiting.as_ref()?.reason.as_ref());
    match (exit, status.reason.as_ref().or(waiting)) {
        (Some(exit), _) => {
            format!(
                "exited with {} on {host}; see `kubectl -n {POWER_NAMESPACE} logs {}`",
                exit.exit_code,
                pod.name_any()
            )
        }
        (None, Some(reason)) => format!("is in the state {reason} on {host}"),
        (None, None) => format!("runs on {host}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_of_a_templates_own_node_terms_excludes_the_nodes_that_are_down() {
        let term = |zone: &str| json!({"matchExpressions": [{"key": "zone", "operator": "In", "values": [zone]}]});
        let required =
            json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term("a"), term("b")]}});
        let mut spec =
            serde_json::from_value(json!({"containers": [], "affinity": {"nodeAffinity": required}})).unwrap();
        keep_off(&mut spec, &["n1".into(), "n2".into()]);
        let not_on = |node: &str| json!({"key": "metadata.name", "operator": "NotIn", "values": [node]});
        let expected = ["a", "b"].map(|zone| {
            json!({"matchExpressions": term(zone)["matchExpressions"], "matchFields": [not_on("n1"), not_on("n2")]})
        });
        let affinity = &json!(spec)["affinity"]["nodeAffinity"];
        assert_eq!(affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"], json!(expected));
    }

    #[test]
    fn only_a_pod_that_succeeded_makes_a_success_and_only_a_job_that_never_ran_is_suspended() {
        let state = |suspend: bool, status: Value| {
            let job = json!({"metadata": {}, "spec": {"suspend": suspend, "template": {}}, "status": status});
            from_k8s(&serde_json::from_value(job).unwrap(), &[]).state
        };
        let failure =
            |status| json!({"conditions": [{"type": "FailureTarget", "status": status, "reason": "DeadlineExceeded"}]});
        assert_eq!(state(true, json!({})), JobState::Suspended);
        assert_eq!(state(false, json!({"succeeded": 1})), JobState::Succeeded);
        assert!(matches!(state(false, failure("True")), JobState::Failed(_)));
        assert!(matches!(state(false, failure("False")), JobState::Running(_)));
        assert!(matches!(state(true, json!({"startTime": "2026-01-02T03:04:05Z"})), JobState::Running(_)));
    }
}
