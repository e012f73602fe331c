//! Loading the watchdog's driver, if the config names one.

use std::time::Duration;

use super::world::KubeWorld;
use crate::blocking::blocking;
use crate::protocol::agent::Agent;
use crate::protocol::command::WatchdogFaultKind;
use crate::protocol::record::NodeMode;
use crate::protocol::world::Host;

pub(super) async fn load_when_missing(agent: &Agent<KubeWorld>) {
    let world = agent.world();
    loop {
        agent.next_tick().await;
        let fault = agent.view().report().and_then(|report| report.fault.as_ref().map(|fault| fault.kind));
        // A node that power fencing covers does not try a device that it sees to be missing.
        let covered = agent.view().node.as_ref().is_some_and(|node| node.power.is_covered());
        let untried = covered && world.machine().hardware.is_some_and(|it| it.watchdog_missing && !it.is_virtual);
        let needed = (fault == Some(WatchdogFaultKind::Missing) || untried)
            && agent.view().desired_mode == Some(Ok(NodeMode::Armed));
        if let Some(module) = world.config().fencing.watchdog_module.as_ref().filter(|_| needed).cloned() {
            let (host, name) = (world.host.clone(), module.clone());
            match blocking(move || host.load_module(&name)).await {
                Ok(()) => tracing::info!("loaded the kernel module {module}, because the watchdog was missing"),
                Err(error) => tracing::warn!(
                    "cannot load {module} with the host's modprobe: {error}; correct fencing.watchdogModule"
                ),
            }
            tokio::time::sleep(Duration::from_secs(60)).await;
        }
    }
}
