//! What becomes of each pod of a fenced node, and in which order (rules 8c, 8d, 8f and 8g).

use std::time::Duration;

use super::node::{FENCED_TAINT, NO_EXECUTE, NO_SCHEDULE, NODE_SHUTDOWN, OUT_OF_SERVICE};

/// The reason of the conditions `Ready` and `DisruptionTarget` on a pod whose node is proven to be down.
pub const NODE_FENCED: &str = "NodeFenced";

/// How long Kubernetes gets to mark a tainted node's pods for deletion, and how much more for each pod there. At its
/// default rate, the controller manager makes the three calls for one pod in 150 ms.
const HEAD_START: Duration = Duration::from_secs(2);
const FOR_EACH_POD: Duration = Duration::from_millis(150);
/// The controllers that give each new pod a new name.
const NEW_NAMES: [(&str, &str); 4] =
    [("apps/v1", "ReplicaSet"), ("apps/v1", "DaemonSet"), ("batch/v1", "Job"), ("v1", "ReplicationController")];

/// What fencing reads from a pod.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pod {
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// Its UID, which a replacement of the same name does not have.
    pub uid: String,
    /// The `resourceVersion` on which a write depends. With none, the write depends on the UID alone.
    pub revision: Option<String>,
    /// The API version and the kind of its controller.
    pub controller: Option<(String, String)>,
    /// Its tolerations.
    pub tolerations: Vec<Toleration>,
    /// Its finalizers.
    pub finalizers: Vec<String>,
    /// Its `terminationGracePeriodSeconds`.
    pub grace_seconds: u32,
    /// It has joined a group, whose other members wait for it.
    pub member: bool,
    /// Its phase is `Succeeded` or `Failed`.
    pub finished: bool,
    /// The reason in its `Ready` condition, which may be empty, if that is `False`.
    pub unready: Option<String>,
    /// It has a `deletionTimestamp`.
    pub terminating: bool,
    /// It was deleted with no grace period, so only finalizers keep it.
    pub force_deleted: bool,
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

/// What a guardian writes in a pod's status. Each includes the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mark {
    /// `Ready` is `False`.
    Unready,
    /// `DisruptionTarget` is `True`.
    Disrupted,
    /// The phase is `Failed`.
    Failed,
}

/// What has become of a pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// It has no `deletionTimestamp`.
    Present,
    /// It has one.
    Terminating,
    /// No pod has its name.
    Gone,
    /// Another pod has its name.
    Replaced,
}

/// How long after a tainted node's pods were listed Kubernetes may still take to mark them for deletion (rule 8d). It
/// may have queued as many as `queued`, including pods that are gone by now.
pub fn head_start(pods: &[Pod], queued: u16) -> Duration {
    HEAD_START + FOR_EACH_POD * pods.iter().filter(|pod| pod.must_go()).count().max(queued.into()) as u32
}

impl Pod {
    /// Whether the taint evicts it at once. With a time limit on its toleration, Kubernetes evicts it when that is up.
    pub fn must_go(&self) -> bool {
        !self.tolerations.iter().any(|it| it.matches(OUT_OF_SERVICE, NODE_SHUTDOWN, NO_EXECUTE))
    }

    /// Whether a replacement may have its name. Kubernetes' own taint eviction deletes by name alone, so it could hit
    /// that replacement.
    pub fn name_may_return(&self) -> bool {
        self.controller.as_ref().is_none_or(|(version, kind)| !NEW_NAMES.contains(&(version, kind)))
    }

    /// Rule 8f: whether a controller waits for its name, and it can be gone before Kubernetes learns of the taint.
    pub fn goes_before_the_taint(&self) -> bool {
        let awaited = self.controller.as_ref().is_some_and(|(_, kind)| kind != "Node") && !self.finished;
        // Otherwise its replacement could be scheduled to the dead node. No toleration knows the taint's value.
        let kept_off = !self.tolerations.iter().any(|it| it.matches(FENCED_TAINT, "", NO_SCHEDULE));
        self.must_go() && self.name_may_return() && awaited && kept_off && self.finalizers.is_empty()
    }

    /// Rule 8g: what its status should say, unless it does already.
    pub fn missing_mark(&self) -> Option<Mark> {
        let mark = match self.must_go() {
            false => Mark::Unready,
            true if self.finalizers.is_empty() => Mark::Disrupted,
            // It outlasts its deletion, and a Job replaces it, and its volumes detach, only once its phase is terminal.
            true => Mark::Failed,
        };
        let written = self.finished || (mark != Mark::Failed && self.unready.as_deref() == Some(NODE_FENCED));
        (!written).then_some(mark)
    }

    /// Whether it is still there once the guardian has done all that it may.
    pub fn stays(&self) -> bool {
        !self.must_go() || !self.finalizers.is_empty()
    }

    /// Sorts first the pods for which most is lost by waiting, since controllers and the scheduler have rate limits.
    pub fn urgency(&self) -> impl Ord + use<> {
        (self.finished, !self.member, !self.stays(), !self.name_may_return())
    }
}

impl Toleration {
    fn matches(&self, key: &str, value: &str, effect: &str) -> bool {
        let empty_or = |field: &str, value: &str| field.is_empty() || field == value;
        let value = self.operator == "Exists" || (empty_or(&self.operator, "Equal") && self.value == value);
        value && empty_or(&self.key, key) && empty_or(&self.effect, effect)
    }
}
