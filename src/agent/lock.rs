//! The agent's lock. Only its holder writes the node's Lease and sends commands to the keeper.

use std::fs::File;
use std::time::Duration;

use anyhow::Context as _;

use crate::keeper::HostPaths;
use crate::sys::host::try_lock;

/// The pause between two tries for the lock.
pub const POLL: Duration = Duration::from_millis(50);

/// The lock, or `None` if another agent holds it.
pub fn try_take(paths: &HostPaths) -> anyhow::Result<Option<File>> {
    let path = paths.keeper_dir.join("agent.lock");
    try_lock(&path).with_context(|| format!("cannot lock {}", path.display()))
}

/// Waits for the lock.
pub async fn take(paths: &HostPaths) -> anyhow::Result<File> {
    let mut warned = false;
    loop {
        if let Some(lock) = try_take(paths)? {
            return Ok(lock);
        }
        if !std::mem::replace(&mut warned, true) {
            tracing::warn!("waiting for the other agent on this node to end");
        }
        tokio::time::sleep(POLL).await;
    }
}
