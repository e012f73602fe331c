//! The agent's half of fencing: the protocol's procedures, joined to the real cluster, host and keeper.

mod events;
pub mod fleet;
mod keys;
mod publish;
mod softdog;
pub mod status;
mod world;

use std::sync::Arc;
use std::time::Duration;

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

/// How long the last Events may take once the node is disarmed.
const FAREWELL: Duration = Duration::from_secs(2);

/// The fencing of one node.
pub struct Fencing {
    agent: Agent<KubeWorld>,
    asks: mpsc::Receiver<oneshot::Sender<FencingStatus>>,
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
    /// Prepares it. The caller holds the agent's lock in the keeper's folder.
    pub fn new(
        name: Arc<str>,
        cluster: Cluster,
        config: watch::Receiver<Arc<Config>>,
        own_node: watch::Receiver<Snapshot<OwnNode>>,
        kubelet: KubeletHealth,
        paths: &HostPaths,
    ) -> anyhow::Result<(Self, StatusReader)> {
        let me = Ward { name: (*name).into(), boot: paths.host().boot_id()? };
        let (observer, asks) = mpsc::channel(8);
        Ok((
            Self { agent: Agent::new(KubeWorld::new(name, cluster, config, own_node, kubelet, paths), me), asks },
            StatusReader(observer),
        ))
    }

    /// Runs until `stop` has come and the node is disarmed. It fails if the keeper is not this agent's to disarm.
    pub async fn run(mut self, stop: impl Future<Output = ()>) -> Result<(), String> {
        let (agent, live) = (&self.agent, self.agent.world());
        let stop = async {
            stop.await;
            agent.stop();
            loop {
                agent.next_pulse().await;
                if let Some(refusal) = live.foreign_keeper.borrow().clone() {
                    break refusal;
                }
            }
        };
        let answer = async {
            while let Some(ask) = self.asks.recv().await {
                let _ = ask.send(FencingStatus::of(agent));
            }
        };
        let support = async {
            let notices = live.notices.deliver(&live.cluster, &live.name);
            tokio::join!(answer, notices, keys::supply(agent), publish::keep(agent), softdog::load_when_missing(agent));
        };
        tokio::select! {
            biased;
            () = agent.run() => {}
            refusal = stop => return Err(refusal),
            () = support => {}
        }
        // StatusReaders hear that fencing has ended, and do not wait for the last writes.
        drop(self.asks);
        let _ = tokio::join!(
            tokio::time::timeout(FAREWELL, live.notices.flush(&live.cluster, &live.name)),
            publish::last(agent)
        );
        live.foreign_keeper.take().map_or(Ok(()), Err)
    }
}
