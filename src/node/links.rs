//! The node's link on each plane, as it is now.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::config::{Config, PlaneMode};
use crate::nic::{self, NetlinkMonitor, Nic, NicError};

/// The least time between two looks. Every pod that starts or ends changes the node's links several times.
const MIN_INTERVAL: Duration = Duration::from_millis(50);
/// How often the links are read though the kernel has said nothing.
const RESYNC: Duration = Duration::from_secs(60);
/// The same, while the kernel's notifications cannot be had.
const POLL: Duration = Duration::from_millis(500);

/// Each plane's link, or why it cannot serve. An `adopt` plane has none on the node, and is left out.
pub type Links = BTreeMap<String, Result<Nic, NicError>>;

/// Keeps `links` true to the kernel and the config. It is `None` until the first look.
pub async fn follow(mut config: watch::Receiver<Arc<Config>>, links: watch::Sender<Option<Links>>) {
    let (mut changes, mut warned) = (None, false);
    loop {
        let current = config.borrow_and_update().clone();
        let planes: Vec<_> = current.planes.iter().filter(|plane| plane.mode != PlaneMode::Adopt).collect();
        if planes.is_empty() {
            changes = None;
        } else if changes.is_none() {
            match NetlinkMonitor::of_node().await {
                Ok(opened) => changes = Some(opened),
                Err(error) if !std::mem::replace(&mut warned, true) => tracing::warn!("{error}; polling instead"),
                Err(_) => {}
            }
        }
        let mut found = Links::new();
        for plane in &planes {
            found.insert(plane.name.clone(), nic::find_parent(plane).await);
        }
        links.send_if_modified(|old| old.replace(found) != *old);
        tokio::time::sleep(MIN_INTERVAL).await;

        let due = async {
            match &mut changes {
                Some(open) => {
                    if let Ok(Err(_)) = tokio::time::timeout(RESYNC, open.next()).await {
                        changes = None;
                    }
                }
                None => tokio::time::sleep(if planes.is_empty() { RESYNC } else { POLL }).await,
            }
        };
        tokio::select! {
            Ok(()) = config.changed() => {}
            () = due => {}
        }
    }
}
