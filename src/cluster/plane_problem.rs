//! The pod annotation in which an agent says why one of its pods cannot use a plane.

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::Api;
use kube::api::{Patch, PatchParams};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::pods::Pod;
use super::{ApiError, Cluster};

const ANNOTATION: &str = "belay.dev/plane-problem";
const VERSION: u32 = 1;
const MAX_MESSAGE_CHARS: usize = 400;

/// Why a pod cannot use a plane. It is only shown, and decides nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PlaneProblem {
    version: u32,
    uid: String,
    /// The plane, the cause and the fix.
    pub message: String,
    /// The request with which the pod called. A pod that is held up before it has its NICs has no record to say that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<Value>,
}

impl PlaneProblem {
    /// For the pod with this UID.
    pub fn new(uid: &str, message: &str, request: Option<Value>) -> Self {
        let message = message.chars().filter(|letter| !letter.is_control()).take(MAX_MESSAGE_CHARS).collect();
        Self { version: VERSION, uid: uid.into(), message, request }
    }

    /// The pod's own, unless it is unreadable or a copy from another pod.
    pub(super) fn of(pod: &ObjectMeta) -> Option<Self> {
        let read: Self = serde_json::from_str(pod.annotations.as_ref()?.get(ANNOTATION)?).ok()?;
        let is_own = read.version == VERSION && Some(&read.uid) == pod.uid.as_ref();
        is_own.then(|| Self::new(&read.uid, &read.message, read.request))
    }
}

impl Cluster {
    /// Sets or removes the annotation on `pod`, and never on a later pod of the same name.
    pub async fn set_plane_problem(&self, pod: &Pod, problem: Option<&PlaneProblem>) -> Result<(), ApiError> {
        let pods = Api::<core::Pod>::namespaced(self.client(), &pod.namespace);
        let value = problem.map(|problem| json!(problem).to_string());
        let patch = Patch::Merge(json!({"metadata": {"uid": pod.uid, "annotations": {ANNOTATION: value}}}));
        let what = format!("annotate pod {}/{}", pod.namespace, pod.name);
        self.call(what, pods.patch_metadata(&pod.name, &PatchParams::default(), &patch)).await.map(drop)
    }
}
