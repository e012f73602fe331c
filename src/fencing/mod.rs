//! The agent's half of fencing: the protocol's procedures, joined to the real cluster, host and keeper.

pub mod fleet;
mod keys;
mod live;
mod notices;
mod publish;
mod softdog;
pub mod status;

use std::time::Duration;

use tokio::sync::{mpsc, oneshot};

use self::live::Live;
use self::status::Status;
use crate::context::Context;
use crate::keeper::Place;
use crate::protocol::agent::Agent;
use crate::protocol::ids::Ward;

/// How long the last Events may take once the node is disarmed.
const FAREWELL: Duration = Duration::from_secs(2);

/// The fencing of one node.
pub struct Fencing {
    agent: Agent<Live>,
    asks: mpsc::Receiver<oneshot::Sender<Status>>,
}

/// Gets the node's status from other tasks. Cheap to clone.
#[derive(Clone)]
pub struct Observer(mpsc::Sender<oneshot::Sender<Status>>);

impl Observer {
    /// The status now, or `None` once fencing has ended.
    pub async fn status(&self) -> Option<Status> {
        let (sender, status) = oneshot::channel();
        self.0.send(sender).await.ok()?;
        status.await.ok()
    }
}

impl Fencing {
    /// Prepares it. The caller holds the agent's lock in the keeper's folder.
    pub fn new(context: Context, place: &Place) -> anyhow::Result<(Self, Observer)> {
        let me = Ward { name: (*context.node).into(), boot: place.host().boot_id()? };
        let (observer, asks) = mpsc::channel(8);
        Ok((Self { agent: Agent::new(Live::new(context, place), me), asks }, Observer(observer)))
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
                let _ = ask.send(Status::of(agent));
            }
        };
        let support = async {
            let notices = live.notices.deliver(&live.context);
            tokio::join!(answer, notices, keys::supply(agent), publish::keep(agent), softdog::load_when_missing(agent));
        };
        tokio::select! {
            biased;
            () = agent.run() => {}
            refusal = stop => return Err(refusal),
            () = support => {}
        }
        // Observers hear that fencing has ended, and do not wait for the last writes.
        drop(self.asks);
        let _ = tokio::join!(tokio::time::timeout(FAREWELL, live.notices.flush(&live.context)), publish::last(agent));
        live.foreign_keeper.take().map_or(Ok(()), Err)
    }
}
