//! Loading the kernel's software watchdog, if the operator has opted in.

use std::time::Duration;

use super::world::KubeWorld;
use crate::protocol::agent::Agent;
use crate::protocol::command::WatchdogFaultKind;
use crate::protocol::record::NodeMode;

pub(super) async fn load_when_missing(agent: &Agent<KubeWorld>) {
    let live = agent.world();
    loop {
        agent.next_pulse().await;
        let fault = agent.view().report.as_ref().and_then(|report| report.fault.as_ref().map(|fault| fault.kind));
        let needed = fault == Some(WatchdogFaultKind::Missing) && agent.view().wish == Some(Ok(NodeMode::Armed));
        if needed && live.config().fencing.load_softdog {
            let host = live.host.clone();
            match tokio::task::spawn_blocking(move || host.load_module("softdog"))
                .await
                .unwrap_or_else(|error| Err(error.into()))
            {
                Ok(()) => tracing::info!("loaded softdog; it cannot reset a hung kernel or a paused machine"),
                Err(error) => tracing::warn!("cannot load softdog with the host's modprobe: {error}"),
            }
            tokio::time::sleep(Duration::from_secs(60)).await;
        }
    }
}
