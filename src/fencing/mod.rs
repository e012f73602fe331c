//! The agent's half of fencing: the protocol's procedures, joined to the real cluster, host and keeper.

mod added_problem;
mod addresses;
mod events;
pub mod fleet;
pub mod kube_api;
mod machine;
pub mod operator;
pub mod pause;
mod pod_access;
pub mod power_cover;
pub mod power_request;
mod publish;
pub mod status;
mod watchdog_module;
mod world;

pub use self::machine::on_isolation;

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot, watch};

use self::status::FencingStatus;
use self::world::KubeWorld;
use crate::cluster::nodes::OwnNode;
use crate::cluster::{Cluster, Snapshot};
use crate::config::Config;
use crate::keeper::HostPaths;
use crate::node::kubelet::KubeletHealth;
use crate::protocol::agent::Agent;
use crate::protocol::ids::Ward;

/// The fencing of one node.
pub struct Fencing {
    agent: Agent<KubeWorld>,
    status_requests: mpsc::Receiver<oneshot::Sender<FencingStatus>>,
}

/// Gets the node's status from other tasks. Cheap to clone.
#[derive(Clone)]
pub struct StatusReader(mpsc::Sender<oneshot::Sender<FencingStatus>>);

impl StatusReader {
    /// The status now, or `None` once fencing has ended.
    pub async fn status(&self) -> Option<FencingStatus> {
        let (sender, status) = oneshot::channel();
        self.0.send(sender).await.ok()?;
        status.await.ok()
    }
}

impl Fencing {
    /// Prepares it. The caller holds the agent's lock in the keeper's folder. `csi` says whether the kubelet has
    /// registered the CSI driver, or why not.
    pub fn new(
        name: Arc<str>,
        cluster: Cluster,
        config: watch::Receiver<Arc<Config>>,
        own_node: watch::Receiver<Snapshot<OwnNode>>,
        kubelet: KubeletHealth,
        csi: watch::Receiver<Result<(), String>>,
        paths: &HostPaths,
    ) -> anyhow::Result<(Self, StatusReader)> {
        let me = Ward { name: (*name).into(), boot: paths.host().boot_id()? };
        let (reader, status_requests) = mpsc::channel(8);
        Ok((
            Self {
                agent: Agent::new(KubeWorld::new(name, cluster, config, own_node, kubelet, csi, paths)?, me),
                status_requests,
            },
            StatusReader(reader),
        ))
    }

    /// Runs until `stop` has come and the node is disarmed. It fails if the keeper is not this agent's to disarm.
    pub async fn run(mut self, stop: impl Future<Output = ()>) -> Result<(), String> {
        let (agent, world) = (&self.agent, self.agent.world());
        let stop = async {
            stop.await;
            agent.stop();
            loop {
                agent.next_tick().await;
                if let Some(refusal) = agent.view().foreign_keeper.clone() {
                    break refusal;
                }
            }
        };
        let answer = async {
            while let Some(request) = self.status_requests.recv().await {
                let _ = request.send(FencingStatus::of(agent));
            }
        };
        let support = async {
            let events = world.api.deliver_events(&world.name);
            let revoke = pod_access::revoke_after_each_fence(agent);
            tokio::join!(answer, events, revoke, publish::keep(agent), watchdog_module::load_when_missing(agent));
        };
        tokio::select! {
            biased;
            () = agent.run() => {}
            refusal = stop => return Err(refusal),
            () = support => {}
        }
        // Readers of the status hear that fencing has ended, and do not wait for the last writes.
        drop(self.status_requests);
        tokio::join!(world.api.flush_events(&world.name), publish::last(agent));
        agent.view().foreign_keeper.clone().map_or(Ok(()), Err)
    }
}
