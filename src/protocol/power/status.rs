//! What power fencing reads from a Node, and what its controller keeps there.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::protocol::ids::BootId;
use crate::protocol::operator_request::OperatorRequest;
use crate::protocol::record::Why;

/// The key of the `NoSchedule` taint that keeps new pods off a node while a Job may still switch it off (rule 22).
pub const HOLD_TAINT: &str = "power.belay.dev/fencing";

/// A Node, as far as only power fencing cares.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodePower {
    /// The annotation `fencing/template`.
    pub template: Option<Arc<str>>,
    /// The annotations that the template has defaults for.
    pub options: Options,
    /// What the controller writes or removes.
    pub marks: Marks,
}

/// kube-fencing's annotations, on a Node or a PodTemplate.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Options {
    /// `fencing/id`.
    pub id: Option<Arc<str>>,
    /// `fencing/timeout`.
    pub timeout: Option<Arc<str>>,
    /// `fencing/after-hook`.
    pub after_hook: Option<Arc<str>>,
}

/// All that the controller changes on a Node, in one compare-and-swap.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Marks {
    /// The annotation `power.belay.dev/status`.
    pub status: Option<Arc<PowerStatus>>,
    /// The annotation `fencing/state`.
    pub state: Option<Arc<str>>,
    /// The annotation `power.belay.dev/request`, from `belay fence`. Agents cannot write it.
    pub request: Option<OperatorRequest>,
    /// It has the taint [`HOLD_TAINT`].
    pub held: bool,
}

/// What the controller says of a node that has opted in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PowerStatus {
    /// The version of this format.
    pub version: u8,
    /// The name of its PodTemplate.
    pub template: Arc<str>,
    /// Why no Job could be started for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<Why>,
    /// A fault that does not stand in the way of a fence: its after-hook has no template.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub warning: Option<Why>,
    /// A fence would end in a failover. With `fencing/mode=none` it does not.
    #[serde(rename = "failsOver")]
    pub fails_over: bool,
    /// The fence that is under way, or that the node has yet to come back from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fence: Option<PowerFence>,
}

/// One power fence of one boot, with all its attempts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PowerFence {
    /// No other fence has had it, or will.
    pub id: Arc<str>,
    /// The boot that the kubelet had reported.
    #[serde(rename = "bootID")]
    pub boot: BootId,
    /// The one that the agent had. It differs if the node was lost in the middle of its start.
    #[serde(rename = "agentBootID", default, skip_serializing_if = "Option::is_none")]
    pub agent_boot: Option<BootId>,
    /// How far it has come.
    pub phase: Phase,
    /// The same for people, with the cause of a refusal or a failure.
    pub message: String,
    /// How many fencing Jobs it has had.
    pub attempts: u32,
    /// Its latest Job, for as long as any of its Jobs may still run. No other may be started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job: Option<JobId>,
    /// An operator asked for the latest attempt.
    pub requested: bool,
    /// [`PowerStatus::fails_over`] as it was for the latest attempt.
    pub fails_over: bool,
    /// Its after-hook has been dealt with.
    pub hooked: bool,
}

/// How far a power fence has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// The node is lost, and no Job has been made yet.
    Pending,
    /// No Job may be made, for now.
    Refused,
    /// A Job is at work.
    Running,
    /// The last Job failed.
    Failing,
    /// It has had a Job, and has no cause any more.
    Cancelled,
    /// A Job has succeeded.
    Off,
}

/// One Job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobId {
    /// Its name.
    pub name: Arc<str>,
    /// Its UID.
    pub uid: Arc<str>,
}

impl NodePower {
    /// What the controller says of the node, if it has opted in.
    pub fn status(&self) -> Option<&PowerStatus> {
        self.marks.status.as_deref()
    }

    /// Its current fence.
    pub fn fence(&self) -> Option<&PowerFence> {
        self.status()?.fence.as_ref()
    }

    /// Whether the controller has found it fit to be switched off.
    pub fn is_covered(&self) -> bool {
        self.status().is_some_and(|status| status.problem.is_none())
    }
}

impl Phase {
    /// Every phase.
    pub const ALL: [Self; 6] = [Self::Pending, Self::Refused, Self::Running, Self::Failing, Self::Cancelled, Self::Off];

    /// kube-fencing's word for it, in `fencing/state`.
    pub fn state(self) -> Option<&'static str> {
        match self {
            Self::Pending | Self::Refused => Some("pending"),
            Self::Running => Some("started"),
            Self::Failing => Some("failed"),
            Self::Cancelled => None,
            Self::Off => Some("fenced"),
        }
    }
}
