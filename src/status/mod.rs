//! One node's state, as `/v1/status`, `/readyz`, the metrics and `belay status` give it, and the planes of all.

pub(crate) mod http;
pub mod metrics;
pub(crate) mod planes;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::config::Config;
use crate::fencing::StatusReader;
pub use crate::fencing::status::{FencingStatus, Peer};
use crate::node::claims::{NodeClaims, PlaneShare};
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
    /// Its part in each claimed plane.
    #[serde(default)]
    pub planes: Vec<PlaneShare>,
}

/// Asks each feature for its part of the status. Cheap to clone.
#[derive(Clone)]
pub(crate) struct StatusSource {
    pub fencing: StatusReader,
    pub groups: Groups,
    pub claims: NodeClaims,
    pub config: watch::Receiver<Arc<Config>>,
}

impl StatusSource {
    /// The status now, or `None` once the agent is ending.
    pub async fn status(&self) -> Option<Status> {
        let fencing = self.fencing.status().await?;
        let (groups, restarts) = (self.groups.list(), self.groups.restarts().clone());
        let planes = self.claims.shares(&self.config.borrow());
        Some(Status { version: 1, release: env!("CARGO_PKG_VERSION").into(), fencing, groups, restarts, planes })
    }
}
