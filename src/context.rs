//! What the parts of one agent share.

use std::sync::Arc;

use tokio::sync::watch;

use crate::cluster::nodes::OwnNode;
use crate::cluster::{Cluster, Snapshot};
use crate::config::Config;
use crate::health::kubelet::KubeletHealth;
use crate::peers::Groups;

/// Handed to each part of the agent when it starts. Cheap to clone.
#[derive(Clone)]
pub struct Context {
    /// The name of this node's Node object.
    pub node: Arc<str>,
    /// The API server.
    pub cluster: Cluster,
    /// The config in force. Read it at each use, because it can be replaced.
    pub config: watch::Receiver<Arc<Config>>,
    /// The groups that have a pod on this node. It starts as `Groups::default()`, and the socket fills it.
    pub groups: Groups,
    /// This node's Node, as a watch shows it.
    pub own_node: watch::Receiver<Snapshot<OwnNode>>,
    /// The kubelet's last health check.
    pub kubelet: KubeletHealth,
}

impl Context {
    /// The config in force now.
    pub fn config(&self) -> Arc<Config> {
        self.config.borrow().clone()
    }
}
