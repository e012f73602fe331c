//! A watch that a group may or may not need.

use std::sync::Arc;

use tokio::sync::watch;

use crate::cluster::{Snapshot, Watched};

/// One that is off has listed nothing, and never changes.
pub struct OptionalWatch<T> {
    what: &'static str,
    watch: Option<(Watched<T>, watch::Receiver<Snapshot<T>>)>,
}

impl<T> OptionalWatch<T> {
    pub fn new(what: &'static str, watched: Option<Watched<T>>) -> Self {
        let watch = watched.map(|watched| {
            let snapshots = watched.subscribe();
            (watched, snapshots)
        });
        Self { what, watch }
    }

    pub fn is_on(&self) -> bool {
        self.watch.is_some()
    }

    /// Its objects, once it has listed them.
    pub fn read(&mut self, watch_error: &mut Option<String>) -> Option<Vec<Arc<T>>> {
        let Some((_, snapshots)) = &mut self.watch else { return Some(Vec::new()) };
        let snapshot = snapshots.borrow_and_update();
        if let Some(error) = &snapshot.error {
            watch_error.get_or_insert(format!("cannot watch the group's {} at the API server: {error}", self.what));
        }
        snapshot.listed.then(|| snapshot.items.values().cloned().collect())
    }

    pub async fn changed(&mut self) {
        if let Some((_, snapshots)) = &mut self.watch
            && snapshots.changed().await.is_ok()
        {
            return;
        }
        std::future::pending().await
    }
}
