//! Which pods a fenced node loses, and how long each is left to Kubernetes first (rules 8c and 8d).

use std::time::Duration;

use super::node::{NO_EXECUTE, NODE_SHUTDOWN, OUT_OF_SERVICE};

/// How long Kubernetes gets to mark a tainted node's pods for deletion, and how much more for each pod there. At its
/// default rate, the controller manager makes the three calls for one pod in 150 ms.
const HEAD_START: Duration = Duration::from_secs(2);
const FOR_EACH_POD: Duration = Duration::from_millis(150);
/// The controllers that give each new pod a new name.
const NEW_NAMES: [(&str, &str); 3] = [("apps/v1", "ReplicaSet"), ("apps/v1", "DaemonSet"), ("batch/v1", "Job")];

/// What fencing reads from a pod.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pod {
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// Its UID, which a replacement of the same name does not have.
    pub uid: String,
    /// The API version and the kind of its controller.
    pub controller: Option<(String, String)>,
    /// Its tolerations.
    pub tolerations: Vec<Toleration>,
}

/// A pod's toleration. A field that is not set is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Toleration {
    /// The taint's key.
    pub key: String,
    /// `Exists` or `Equal`.
    pub operator: String,
    /// The taint's value.
    pub value: String,
    /// The taint's effect.
    pub effect: String,
}

/// A pod that must go.
#[derive(Clone, Debug)]
pub struct Eviction {
    /// The pod.
    pub pod: Pod,
    /// How long after the list of pods Kubernetes may still take to mark it for deletion.
    pub head_start: Duration,
}

/// Those of a node's pods that do not tolerate the taint. The ones that can go at once come first.
///
/// Kubernetes' own taint eviction deletes by name alone. If a pod were gone before that, and its controller had made
/// another of the same name, Kubernetes would delete the new one. So it gets a head start wherever a name may come back.
pub fn evictions(mut pods: Vec<Pod>) -> Vec<Eviction> {
    pods.retain(|pod| !pod.tolerations.iter().any(Toleration::matches_the_taint));
    let wait = HEAD_START + FOR_EACH_POD * pods.len() as u32;
    let eviction = |pod: Pod| Eviction { head_start: if pod.name_may_return() { wait } else { Duration::ZERO }, pod };
    let mut evictions: Vec<_> = pods.into_iter().map(eviction).collect();
    evictions.sort_by_key(|eviction| eviction.head_start);
    evictions
}

impl Pod {
    fn name_may_return(&self) -> bool {
        self.controller.as_ref().is_none_or(|(version, kind)| !NEW_NAMES.contains(&(version, kind)))
    }
}

impl Toleration {
    /// A toleration with a time limit counts too: Kubernetes evicts that pod when its time is up.
    fn matches_the_taint(&self) -> bool {
        let empty_or = |field: &str, value: &str| field.is_empty() || field == value;
        let value = self.operator == "Exists" || (empty_or(&self.operator, "Equal") && self.value == NODE_SHUTDOWN);
        value && empty_or(&self.key, OUT_OF_SERVICE) && empty_or(&self.effect, NO_EXECUTE)
    }
}
