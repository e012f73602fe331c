//! What a node's Lease says.

use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::VERSION;
use super::ids::{BootId, Epoch, NodeName, NodeUid, Version, Ward};
use super::message::FenceReason;
use super::node::Mode;
use super::quorum::{Guardian, Guardians, MOST_GUARDIANS};
use super::seal::OnIsolation;
use super::time::Timing;
use super::unarmed::UnarmedReason;

/// One version of a node's Lease.
#[derive(Clone, Debug, PartialEq)]
pub struct Lease {
    /// The version.
    pub version: Version,
    /// Its content, or `None` if that is damaged or of an unknown protocol version (rule 11).
    pub record: Option<Arc<Record>>,
}

impl Lease {
    /// That version of the Lease called `name`, which holds `record` if it holds anything that parses.
    pub fn new(name: &str, version: Version, record: Option<Arc<Record>>) -> Self {
        Self { version, record: record.filter(|record| record.is_sound(name)) }
    }
}

/// The content of a node's Lease.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    /// The protocol version.
    pub protocol: u8,
    /// Changes with each write, because the API server does not commit a write that changes nothing.
    pub counter: u64,
    /// The node's boot clock at its last write, in seconds. Only the node itself reads it, in a request that quotes it.
    #[serde(default)]
    pub uptime: u64,
    /// The node.
    pub node: NodeName,
    /// Its Node's UID.
    #[serde(rename = "nodeUID")]
    pub uid: NodeUid,
    /// The boot that the state is about.
    #[serde(rename = "bootID")]
    pub boot: BootId,
    /// The state.
    pub state: State,
    /// Unarmed in observe mode: all behave as if it were armed, but only report.
    #[serde(rename = "rehearsing", default, skip_serializing_if = "std::ops::Not::not")]
    pub observing: bool,
    /// Why it is unarmed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub why: Option<Why>,
    /// What it does when it is cut off, or would do if it were armed. A node that does not say resets.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub on_isolation: Option<OnIsolation>,
    /// Its `fencing.mode`, for the power controller. That leaves alone a node that does not say.
    #[serde(rename = "mode", default, skip_serializing_if = "Option::is_none")]
    pub mode_setting: Option<Mode>,
    /// New at each arming.
    pub epoch: Epoch,
    /// `T`, and the `W` read back from the device.
    pub timing: Timing,
    /// Where its keeper listens.
    pub addresses: Arc<[SocketAddr]>,
    /// Its failure domain.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub zone: Option<Arc<str>>,
    /// The fingerprint of the newest key that its keeper holds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<Arc<str>>,
    /// Its guardians.
    pub guardians: Guardians,
    /// The boots in a row that ended armed, with no long healthy run between them.
    #[serde(rename = "strikes", default)]
    pub fences_in_a_row: u32,
    /// The current or last fence.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fence: Option<Arc<Fence>>,
    /// Why the boot before this one ended, if it ended armed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_reset: Option<Arc<str>>,
    /// Fields of later releases, which a guardian's write must not lose.
    #[serde(flatten)]
    pub unknown: serde_json::Map<String, serde_json::Value>,
}

/// The state of a Lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    /// The node runs without a permit, and is never tainted.
    Unarmed,
    /// The node runs only while it holds a permit.
    Armed,
    /// The boot that the Lease names is proven to be over.
    Fenced,
}

/// What a running node can say of itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NodeMode {
    /// It keeps no permit.
    Unarmed,
    /// It keeps a permit, with no watchdog behind it.
    #[serde(rename = "Rehearsing")]
    Observing,
    /// It keeps a permit, and the watchdog runs.
    Armed,
}

/// Why a node is unarmed. Text, so that any release can show another's reasons.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Why {
    /// One word, for programs.
    pub reason: String,
    /// A sentence, for people.
    pub message: String,
}

/// The record of one fence.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Fence {
    /// The boot that was fenced.
    #[serde(rename = "bootID")]
    pub boot: BootId,
    /// The prover's wall clock just after the proof. Pods' conditions give it as the time by which they had stopped.
    pub at: String,
    /// The reason of its fence request, if it asked to be fenced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub requested: Option<FenceReason>,
    /// The guardian that made the proof, or the power controller.
    pub prover: NodeName,
    /// The guardians that attested.
    pub attested: Vec<NodeName>,
    /// The Job that switched the machine off, if that is the proof.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job: Option<Arc<str>>,
    /// How the failover ended, once it has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outcome: Option<Outcome>,
    /// The pods that keep it from ending, and what holds each.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remaining: Option<String>,
}

/// How a failover ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// The node is tainted and its pods are deleted.
    FailedOver,
    /// The node booted again, or was replaced or deleted, before that was done.
    Superseded,
}

impl Record {
    /// Whether an agent may act on it (rule 11): it is of this protocol version, is about the node whose Lease holds
    /// it, and has values that the protocol's arithmetic can use.
    fn is_sound(&self, lease_name: &str) -> bool {
        let Timing { permit_ms, watchdog_ms, heartbeat_ms } = self.timing;
        self.protocol == VERSION
            && self.node.as_str() == lease_name
            && self.guardians.len() <= MOST_GUARDIANS
            && permit_ms.min(watchdog_ms).min(heartbeat_ms) > 0
    }

    /// The boot that it is about.
    pub fn ward(&self) -> Ward {
        Ward { name: self.node.clone(), boot: self.boot.clone() }
    }

    /// The node as a guardian of others.
    pub fn guardian(&self) -> Guardian {
        Guardian { name: self.node.clone(), uid: self.uid.clone(), addresses: self.addresses.clone() }
    }

    /// What the node says of itself, or `None` once it is fenced.
    pub fn mode(&self) -> Option<NodeMode> {
        match self.state {
            State::Unarmed if self.observing => Some(NodeMode::Observing),
            State::Unarmed => Some(NodeMode::Unarmed),
            State::Armed => Some(NodeMode::Armed),
            State::Fenced => None,
        }
    }

    /// Whether guardians have, or may come to have, work to do for it.
    pub fn needs_guardians(&self) -> bool {
        match self.mode() {
            Some(mode) => mode != NodeMode::Unarmed,
            None => self.fence.as_ref().is_none_or(|fence| fence.outcome.is_none()),
        }
    }

    /// Whether Belay was stopped on the node in good order.
    pub fn is_stopped(&self) -> bool {
        self.why.as_ref().is_some_and(|why| why.reason == UnarmedReason::Stopping.reason())
    }

    /// Whether the boot that it is about has been tainted, and has lost its pods.
    pub fn has_failed_over(&self) -> bool {
        self.state == State::Fenced && self.fence.as_ref().is_some_and(|it| it.outcome == Some(Outcome::FailedOver))
    }

    /// Whether it is about another boot than `current`, and that boot never disarmed.
    pub fn ended_armed(&self, current: &BootId) -> bool {
        self.boot != *current && self.state != State::Unarmed
    }

    /// Whether the node has gone down armed too often in a row. A `limit` of zero is none.
    pub fn has_reached(&self, limit: u32) -> bool {
        limit > 0 && self.fences_in_a_row >= limit
    }

    /// A copy to change and write.
    pub fn successor(&self) -> Self {
        Self { counter: self.counter.wrapping_add(1), ..self.clone() }
    }
}

impl Fence {
    /// What the pods of `node` are told.
    pub fn pod_message(&self, node: &NodeName) -> String {
        format!("Belay has fenced node {node}, so this pod had stopped by {}", self.at)
    }

    /// Why, who and when, in words.
    pub fn summary(&self) -> String {
        let why = self.requested.map_or("it went silent".into(), |reason| format!("it asked to be fenced: {reason}"));
        if let Some(job) = &self.job {
            return format!("{why}; switched off by Job {job}, as seen at {}", self.at);
        }
        format!(
            "{why}; proven down at {} by {}, attested by {}",
            self.at,
            self.prover,
            super::ids::listed(&self.attested)
        )
    }
}
