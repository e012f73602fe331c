//! Keeps the Node's label for each plane true to the node's link.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::link_damper::LinkDamper;
use crate::cluster::nodes::OwnNode;
use crate::cluster::plane_labels::{self, DOWN, PREFIX, UP};
use crate::cluster::pods::Pod;
use crate::cluster::{Cluster, Snapshot};
use crate::nic::Fault;
use crate::node::links::Links;
use crate::node::record::PodRecord;

/// The least time between two writes. Every write of a Node is sent to all who watch Nodes.
const MIN_INTERVAL: Duration = Duration::from_secs(1);
/// The pause before a failed write is tried again.
const RETRY: Duration = Duration::from_secs(5);

type Labels = BTreeMap<String, String>;

/// Each link's damper, by the key of its label.
#[derive(Default)]
struct Dampers(BTreeMap<String, LinkDamper>);

/// Keeps the labels until the agent ends, and then leaves them, since the next agent may be a second away.
pub async fn publish(
    cluster: Cluster,
    mut nodes: watch::Receiver<Snapshot<OwnNode>>,
    mut pods: watch::Receiver<Snapshot<Pod>>,
    mut links: watch::Receiver<Option<Links>>,
) {
    let (mut dampers, mut failing, mut next_write) = (Dampers::default(), false, Instant::now());
    loop {
        let own = nodes.borrow_and_update().items.values().next().cloned();
        let (found, listed) = (links.borrow_and_update().clone(), pods.borrow_and_update().listed);
        let mut due = None;
        if let (Some(own), Some(found), true) = (own, found, listed) {
            let in_use = if found.values().all(Result::is_ok) { BTreeSet::new() } else { used_planes(&pods.borrow()) };
            due = dampers.observe(&own.labels, &found, &in_use, Instant::now());
            let changes = dampers.changes(&own.labels);
            if !changes.is_empty() {
                if next_write <= Instant::now() {
                    let result = cluster.label_node(&own.node, &changes).await;
                    if let (Err(error), false) = (&result, failing) {
                        tracing::warn!("{error}");
                    }
                    failing = result.is_err();
                    next_write = Instant::now() + if failing { RETRY } else { MIN_INTERVAL };
                }
                due = Some(due.map_or(next_write, |due| due.min(next_write)));
            }
        }
        tokio::select! {
            Ok(()) = nodes.changed() => {}
            Ok(()) = links.changed() => {}
            Ok(()) = pods.changed(), if !listed || due.is_some() => {}
            () = tokio::time::sleep_until(due.unwrap_or(next_write).into()), if due.is_some() => {}
            else => return,
        }
    }
}

/// The planes on which some pod of this node has a NIC.
fn used_planes(pods: &Snapshot<Pod>) -> BTreeSet<String> {
    let records = pods.items.values().filter(|pod| !pod.stage.is_final()).filter_map(|pod| PodRecord::of(pod));
    records.flat_map(|record| record.planes.into_keys()).collect()
}

impl Dampers {
    /// Returns when to call again if nothing changes before.
    fn observe(&mut self, labels: &Labels, links: &Links, in_use: &BTreeSet<String>, now: Instant) -> Option<Instant> {
        let mut old = std::mem::take(&mut self.0);
        let observe = |(plane, link): (&String, &Result<_, crate::nic::NicError>)| {
            let key = plane_labels::key(plane);
            let damper = old.remove(&key).unwrap_or_else(|| LinkDamper::new(labels.get(&key).map(|it| it == UP)));
            let damper = self.0.entry(key).or_insert(damper);
            match link {
                // A check that failed says nothing about the link.
                Err(error) if error.fault == Fault::Kernel => None,
                _ => damper.observe(link.is_ok(), in_use.contains(plane), now),
            }
        };
        links.iter().filter_map(observe).min()
    }

    /// What has to be written to a Node with these labels.
    fn changes(&self, labels: &Labels) -> BTreeMap<String, Option<&'static str>> {
        let wanted = self.0.iter().filter_map(|(key, damper)| Some((key, if damper.label()? { UP } else { DOWN })));
        let wrong = wanted.filter(|(key, value)| labels.get(*key).is_none_or(|old| old != value));
        let left = labels.keys().filter(|key| key.starts_with(PREFIX) && !self.0.contains_key(*key));
        wrong.map(|(key, value)| (key.clone(), Some(value))).chain(left.map(|key| (key.clone(), None))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nic::Nic;

    #[test]
    fn only_labels_that_are_wrong_missing_or_left_over_are_written() {
        let labels = |pairs: &[(&str, &str)]| pairs.iter().map(|(key, it)| (key.to_string(), it.to_string())).collect();
        let nic = serde_json::json!({"interface": "eth1", "ips": [], "mac": "", "mtu": 1500});
        let links = Links::from([("data".into(), Ok(serde_json::from_value::<Nic>(nic).unwrap()))]);
        let (mut dampers, data) = (Dampers::default(), "belay.dev/plane-data");
        let mut changes = |labels: Labels| {
            dampers.observe(&labels, &links, &BTreeSet::new(), Instant::now());
            Vec::from_iter(dampers.changes(&labels))
        };
        assert_eq!(changes(labels(&[(data, UP), ("gpu", "yes")])), []);
        assert_eq!(changes(labels(&[])), [(data.into(), Some(UP))]);
        assert_eq!(changes(labels(&[(data, DOWN)])), [(data.into(), Some(UP))]);
        assert_eq!(changes(labels(&[(data, UP), ("belay.dev/plane-old", UP)])), [("belay.dev/plane-old".into(), None)]);
    }
}
