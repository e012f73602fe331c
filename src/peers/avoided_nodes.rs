//! Finds the nodes that a plane's label keeps a group's unschedulable pods off. The scheduler only counts them.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::sync::watch;

use super::group::GroupView;
use super::state::GroupState;
use crate::cluster::Cluster;
use crate::cluster::plane_labels::AvoidedNode;

/// The most Nodes that one list returns.
const LISTED: u32 = 4;
/// The most lists in one look.
const LISTS: usize = 8;
/// The pause between looks, for each rank. Every agent of the group looks, and starts at a random point of that pause,
/// so together they look about once a second.
const PAUSE_PER_RANK: Duration = Duration::from_secs(1);
/// The pause doubles until it is at least this long.
const LONG_PAUSE: Duration = Duration::from_secs(30);

/// A few of those nodes. One that cannot be read is left out, since this only adds to a message.
pub async fn find(cluster: &Cluster, state: &GroupState) -> Vec<AvoidedNode> {
    let mut nodes = Vec::new();
    for selector in selectors(state).into_iter().take(LISTS) {
        nodes.extend(cluster.avoided_nodes(selector, LISTED).await.unwrap_or_default());
    }
    nodes
}

/// Keeps `found` up to date. It asks the API server only while the group has such a pod.
pub async fn follow(cluster: Cluster, mut views: watch::Receiver<GroupView>, found: watch::Sender<Vec<AvoidedNode>>) {
    let stuck = |view: &GroupView| view.state.clone()?.ok().filter(|state| !selectors(state).is_empty());
    while let Ok(Some(first)) = views.wait_for(|view| stuck(view).is_some()).await.map(|view| stuck(&view)) {
        let mut pause = PAUSE_PER_RANK * first.ranks.len() as u32;
        drop(first);
        let mut next = pause.mul_f64(f64::from(getrandom::u32().unwrap_or(0)) / f64::from(u32::MAX));
        loop {
            tokio::time::sleep(next).await;
            let Some(state) = stuck(&views.borrow()) else { break };
            found.send_replace(find(&cluster, &state).await);
            pause *= if pause < LONG_PAUSE { 2 } else { 1 };
            next = pause;
        }
        found.send_replace(Vec::new());
    }
}

/// The label selectors of those nodes.
pub fn selectors(state: &GroupState) -> BTreeSet<&String> {
    state.ranks.iter().filter_map(|rank| rank.pod()).flat_map(|pod| &pod.avoided_nodes).collect()
}
