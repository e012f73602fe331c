//! Taking back the guardians' right to write the status of this node's pods, once the node is no longer fenced.

use std::time::{Duration, Instant};

use super::world::KubeWorld;
use crate::cluster::Failure;
use crate::protocol::agent::Agent;
use crate::protocol::node::Taint;
use crate::protocol::world::{OwnNodeApi, Reporter, Watched};

const RETRY: Duration = Duration::from_secs(5);
/// The manifests may be those of a release that has no such right.
const RETRY_IF_DENIED: Duration = Duration::from_secs(600);
/// A grant that was admitted under the taint can be committed after it. The API server ends a request after a minute.
const IN_FLIGHT: Duration = Duration::from_secs(75);

pub(super) async fn revoke_after_each_fence(agent: &Agent<KubeWorld>) {
    let world = agent.world();
    // An earlier run may have ended between the rejoin and this.
    let (mut due, mut settled) = (Some(Instant::now()), Instant::now());
    loop {
        agent.next_tick().await;
        let Watched::Seen(node) = world.own_node() else { continue };
        let now = Instant::now();
        if matches!(node.taint, Taint::Ours(_)) || node.no_schedule.is_some() {
            (due, settled) = (Some(now), now + IN_FLIGHT);
        } else if due.is_some_and(|due| due <= now) {
            match world.api.cluster.revoke_pod_access(&node.name).await {
                Err(error) if error.failure == Failure::Denied => tokio::time::sleep(RETRY_IF_DENIED).await,
                Err(error) => {
                    world.warn_rarely(&error.to_string());
                    tokio::time::sleep(RETRY).await;
                }
                Ok(()) => due = (settled > now).then_some(settled),
            }
        }
    }
}
