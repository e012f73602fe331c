//! One node's state, as `/v1/status`, `/readyz`, the metrics and `belay status` give it.

pub(crate) mod http;
pub mod metrics;

use serde::{Deserialize, Serialize};

use crate::fencing::StatusReader;
pub use crate::fencing::status::{FencingStatus, Peer};
use crate::peers::{GroupStatus, Groups, RestartStats};

/// One node's state at one moment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// The version of this format.
    pub version: u32,
    /// The agent's release.
    pub release: String,
    /// Its Lease, its keeper and its conditions.
    #[serde(flatten)]
    pub fencing: FencingStatus,
    /// The groups that have a pod here.
    pub groups: Vec<GroupStatus>,
    /// The restarts of those whose lowest rank is here.
    #[serde(default)]
    pub restarts: RestartStats,
}

/// Asks each feature for its part of the status. Cheap to clone.
#[derive(Clone)]
pub(crate) struct StatusSource {
    pub fencing: StatusReader,
    pub groups: Groups,
}

impl StatusSource {
    /// The status now, or `None` once the agent is ending.
    pub async fn status(&self) -> Option<Status> {
        let fencing = self.fencing.status().await?;
        let (groups, restarts) = (self.groups.list(), self.groups.restarts().clone());
        Some(Status { version: 1, release: env!("CARGO_PKG_VERSION").into(), fencing, groups, restarts })
    }
}
