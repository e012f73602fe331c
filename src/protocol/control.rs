//! The requests and replies on the keeper's control socket. Their JSON is a released format.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::command::{Command, Report};
use super::ids::NodeName;
use super::message::PacketRefusal;
use super::wire::Key;

/// What the keeper is asked.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Use this port and these keys from now on.
    Setup(Setup),
    /// A command of the protocol.
    #[serde(rename = "Order")]
    Command(Command),
    /// Give the keys back, for an agent that has restarted in the middle of a rotation.
    Keys,
}

/// What the keeper needs to speak to others.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Setup {
    /// The UDP port, or zero before the first setup.
    pub port: u16,
    /// The keys, newest first.
    pub keys: Vec<Key>,
    /// The identity of the cluster whose Lease it keeps.
    pub cluster: Option<Arc<str>>,
}

/// What the keeper answers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reply {
    /// Its state.
    pub report: Arc<Report>,
    /// The port that it listens on, or why it does not.
    pub listening: Result<u16, String>,
    /// The fingerprints of its keys, newest first.
    pub fingerprints: Arc<[Arc<str>]>,
    /// Its keys, if they were asked for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub keys: Vec<Key>,
    /// Its packets since it started.
    pub packets: Packets,
    /// The cluster of its last setup.
    pub cluster: Option<Arc<str>>,
}

impl Reply {
    /// Fails if the keeper is armed for another Lease than that of `node` in `cluster` (rules 3d and 3e). What one
    /// Lease says must never release a keeper from another.
    pub fn check_owner(&self, node: &NodeName, cluster: Option<&str>) -> Result<(), String> {
        let Some(name) = self.report.bound_to().map(|ward| &ward.name) else { return Ok(()) };
        if self.cluster.as_deref().zip(cluster).is_some_and(|(its, ours)| its != ours) {
            return Err("the keeper is armed in another cluster; restart the agent with that cluster's credentials \
                        to disarm it, or reset the machine"
                .into());
        }
        if name != node {
            return Err(format!("the keeper is armed as node {name}; restart the agent to disarm it"));
        }
        Ok(())
    }
}

/// Counts of packets.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Packets {
    /// Sent.
    pub sent: u64,
    /// Received and acted on.
    pub accepted: u64,
    /// Received and refused, by cause.
    pub refused: BTreeMap<PacketRefusal, u64>,
}
