//! What the keeper's folder shows while no keeper answers.

use std::fs::File;
use std::io;

use serde::Deserialize;

use crate::keeper::HostPaths;
use crate::protocol::command::WatchdogState;
use crate::protocol::control::Setup;
use crate::protocol::keeper::Saved;
use crate::sys::host::try_lock;

/// The state of the watchdog that the next keeper would take over.
pub fn saved_watchdog(paths: &HostPaths) -> WatchdogState {
    read(paths).map_or(WatchdogState::Idle, |state| state.keeper.watchdog.state)
}

/// The UDP port that an earlier agent of this boot gave the keeper.
pub fn saved_port(paths: &HostPaths) -> Option<u16> {
    read(paths).map(|state| state.setup.port)
}

/// Whether no keeper runs, though there is a watchdog to feed or a seal to lift.
pub fn is_abandoned(paths: &HostPaths) -> bool {
    // Closing would not be enough: a child that another thread has just forked shares the lock.
    let is_free = try_lock(&paths.keeper_lock()).is_ok_and(|lock| lock.map(|it| it.unlock()).is_some());
    is_free
        && read(paths)
            .is_some_and(|State { keeper, .. }| keeper.watchdog.state != WatchdogState::Idle || keeper.seal_left)
}

/// Blocks for as long as a keeper runs.
pub fn await_free_lock(paths: &HostPaths) -> io::Result<()> {
    let lock = File::open(paths.keeper_lock())?;
    lock.lock().and_then(|()| lock.unlock())
}

#[derive(Deserialize)]
struct State {
    setup: Setup,
    keeper: Saved,
}

fn read(paths: &HostPaths) -> Option<State> {
    serde_json::from_slice(&std::fs::read(paths.keeper_dir.join("state.json")).ok()?).ok()
}
