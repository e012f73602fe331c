//! The peer table: what `peers.json` holds.

use std::collections::HashSet;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::nic::Nics;

/// A group, as one of its pods sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Table {
    /// The format's version. Fields may be added without a new one.
    pub version: u32,
    /// `NAMESPACE/SERVICE`, and then the group's index if its owner describes several groups.
    pub group: String,
    /// The number of ranks, present or not.
    pub size: u32,
    /// The caller's rank. A pod that only launches the others may have none.
    pub rank: Option<u32>,
    /// The same for all who see the same membership.
    pub digest: String,
    /// The planes that were asked for, in that order.
    #[serde(default)]
    pub planes: Vec<String>,
    /// The framework that gave the ranks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub framework: Option<String>,
    /// The job's tasks, in the order of their ranks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tasks: Vec<String>,
    /// Processes for each pod, where the framework says.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slots: Option<u32>,
    /// The NICs of a caller that has no rank, and so is not in `peers`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub own: Option<Nics>,
    /// The ranks that are present, in order.
    pub peers: Vec<Peer>,
}

/// One pod of a group.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    /// Its rank, from 0.
    pub rank: u32,
    /// Its name.
    pub pod: String,
    /// Its UID.
    pub uid: String,
    /// `HOSTNAME.SUBDOMAIN`, or the bare host name of a pod with no subdomain.
    pub host: String,
    /// Its node.
    pub node: String,
    /// Its primary address.
    pub ip: IpAddr,
    /// Its primary address in each family.
    #[serde(default)]
    pub ips: Vec<IpAddr>,
    /// Its task, in a job that has tasks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<String>,
    /// Its NIC on each plane that was asked for.
    pub planes: Nics,
}

impl Table {
    /// The version that this release writes.
    pub const VERSION: u32 = 1;

    /// Whether every rank is present.
    pub fn is_whole(&self) -> bool {
        self.peers.len() == self.size as usize
    }

    /// Whether more than half of the ranks are present.
    pub(super) fn has_majority(&self) -> bool {
        self.peers.len() > self.size as usize / 2
    }

    /// This whole table, with the entries that `partial` has for its ranks. `None` if they change nothing, or do not fit.
    pub(super) fn patched_with(mut self, partial: &Self) -> Option<Self> {
        let mut changed = false;
        for peer in &partial.peers {
            let Some(entry) = self.peers.get_mut(peer.rank as usize).filter(|entry| *entry != peer) else { continue };
            (*entry, changed) = (peer.clone(), true);
        }
        // Ranks that come from names shift when a pod goes.
        let pods: HashSet<_> = self.peers.iter().map(|peer| &peer.uid).collect();
        let fits = pods.len() == self.peers.len() && (&self.group, &self.planes) == (&partial.group, &partial.planes);
        (changed && fits).then(|| {
            let digest = hex::encode(&Sha256::digest(serde_json::json!(self.peers).to_string())[..16]);
            Self { size: self.size, digest, peers: self.peers, ..partial.clone() }
        })
    }
}
