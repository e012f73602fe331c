//! The agent's Prometheus metrics, all derived from its status at the moment of the scrape.
//!
//! Anyone on the node's network can read them, so they name no namespace, pod or group.

use std::sync::atomic::AtomicU64;
use std::time::UNIX_EPOCH;

use prometheus_client::encoding::{EncodeMetric, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use serde::Serialize;

use super::{Peer, Status};
use crate::cluster::plane_labels::NO_POOL;
use crate::peers::RestartStats;
use crate::protocol::message::PacketRefusal;
use crate::protocol::quorum::attestations_needed_of;
use crate::protocol::record::State;

/// The media type of [`render`]'s text.
pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Events whose count is there from the start, so that the first one shows as an increase.
const EVENTS: [&str; 12] = [
    "Fenced",
    "FailedOver",
    "PodsRemain",
    "NotTainted",
    "CannotProve",
    "FenceRefused",
    "WouldFence",
    "WouldReset",
    "WouldSeal",
    "Unsealed",
    "Rejoined",
    "RunningWhileFenced",
];
/// The same for refused packets.
const REFUSALS: [PacketRefusal; 6] = [
    PacketRefusal::Malformed,
    PacketRefusal::Oversized,
    PacketRefusal::UnknownVersion,
    PacketRefusal::Forged,
    PacketRefusal::Replayed,
    PacketRefusal::Stray,
];

/// The metrics as text.
pub fn render(status: &Status) -> String {
    let mut registry = Registry::with_prefix("belay");
    levels(&mut registry, status);
    labelled_levels(&mut registry, status);
    counts(&mut registry, status);
    pools(&mut registry, status);
    encode(&registry)
}

pub(crate) fn encode(registry: &Registry) -> String {
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = prometheus_client::encoding::text::encode(&mut text, registry);
    text
}

fn levels(registry: &mut Registry, status: &Status) {
    let flag = |holds: bool| Some(f64::from(holds));
    let count = |count: usize| Some(count as f64);
    let answering = |peers: &[Peer]| count(peers.iter().filter(|peer| peer.answering).count());
    let fenced_at = status.fencing.last_fence.as_ref().and_then(|fence| humantime::parse_rfc3339(&fence.at).ok());
    let fenced_at = fenced_at.and_then(|at| at.duration_since(UNIX_EPOCH).ok()).map(|since| since.as_secs_f64());
    let waiting = status.groups.iter().filter(|group| group.waiting.is_some()).count();
    let gauges = [
        ("ready", "1 if /readyz passes", flag(status.fencing.problems.is_empty())),
        ("armed", "1 if the node's Lease says Armed", flag(status.fencing.state == Some(State::Armed))),
        ("sealed", "1 while the node is sealed", flag(status.fencing.sealed)),
        ("keeper_up", "1 if the keeper answers the agent", flag(status.fencing.keeper)),
        ("guardians", "The node's guardians", count(status.fencing.guardians.len())),
        ("guardians_answering", "The guardians that answer", answering(&status.fencing.guardians)),
        (
            "guardians_needed",
            "The guardians that make a proof",
            count(attestations_needed_of(status.fencing.guardians.len())),
        ),
        ("wards", "The nodes that heartbeat to this one", answering(&status.fencing.wards)),
        ("permit_seconds", "The length of a whole permit", Some(status.fencing.timing.permit().as_secs_f64())),
        (
            "permit_remaining_seconds",
            "What is left of the permit, while there is one",
            status.fencing.permit_seconds_left,
        ),
        ("lease_age_seconds", "Time since the Lease was last written", status.fencing.renewed_seconds_ago),
        ("fence_requested", "1 while the node asks to be fenced", flag(status.fencing.request.is_some())),
        ("last_fence_timestamp_seconds", "When the node was last fenced, if ever", fenced_at),
        ("groups", "The groups that have a pod here", count(status.groups.len())),
        ("groups_waiting", "The groups for which a pod waits here", count(waiting)),
    ];
    for (name, help, value) in gauges {
        value.into_iter().for_each(|value| registry.register(name, help, ConstGauge::new(value)));
    }
}

fn labelled_levels(registry: &mut Registry, status: &Status) {
    let info = [([status.fencing.node.clone(), status.release.clone(), word(status.fencing.mode)], 1.0)];
    registry.register("info", "The node, the release and fencing.mode", gauges(["node", "release", "mode"], info));
    let why = status.fencing.why.iter().map(|why| ([why.reason.clone()], 1.0));
    registry.register("unarmed", "1, with the reason, while the node is not armed", gauges(["reason"], why));
    // The reason is left out, since it can name a pod's volume.
    let action = status.fencing.on_isolation.iter().map(|plan| ([word(plan.action)], 1.0));
    registry.register("on_isolation", "1, with what the node would do if it were cut off", gauges(["action"], action));
    let trips = status.fencing.guardians.iter().filter(|peer| peer.answering);
    let trips = trips.filter_map(|peer| Some(([peer.name.clone()], peer.round_trip_seconds?)));
    registry.register("guardian_round_trip_seconds", "The last heartbeat's round trip", gauges(["guardian"], trips));
    let known = status
        .fencing
        .conditions
        .iter()
        // A plane's pools may leave a node out on purpose, so that must raise no alert.
        .filter(|it| it.reason != NO_POOL)
        .filter_map(|it| Some(([it.kind.replacen("belay.dev/", "", 1)], f64::from(it.status?))));
    registry.register("condition", "1 if that condition of the Node is True, 0 if False", gauges(["type"], known));
}

fn counts(registry: &mut Registry, status: &Status) {
    let events = EVENTS.map(|reason| (reason.to_owned(), 0)).into_iter().chain(status.fencing.events.clone());
    registry.register("events", "Fencing Events that this agent was the first to record", counters("reason", events));
    let refused = REFUSALS.map(|why| (why, 0)).into_iter().chain(status.fencing.packets.refused.clone());
    let refused = refused.map(|(why, count)| (word(why), count));
    registry.register("packets_refused", "Packets that the keeper refused", counters("reason", refused));
    let packets = [("sent".into(), status.fencing.packets.sent), ("received".into(), status.fencing.packets.accepted)];
    registry.register("packets", "Packets that the keeper sent or accepted", counters("direction", packets));
    let restarts = status.restarts.causes.iter().map(|(cause, count)| (word(cause), *count));
    registry.register("group_restarts", "Restarts of groups whose lowest rank is here", counters("cause", restarts));
    let help = "Time from the end of such a group's generation to the start of the next";
    registry.register("group_recovery_seconds", help, Recoveries(status.restarts.clone()));
}

fn pools(registry: &mut Registry, status: &Status) {
    let pools = status.planes.iter().flat_map(|plane| plane.pools.iter().map(move |pool| (&plane.name, pool)));
    let sizes = pools.clone().map(|(plane, pool)| ([plane.clone(), pool.range.to_string()], pool.size as f64));
    registry.register("pool_size", "The addresses in a claimed pool", gauges(["plane", "pool"], sizes));
    let used = pools.flat_map(|(plane, pool)| {
        [("held", pool.held), ("kept", pool.kept)]
            .map(|(state, count)| ([plane.clone(), pool.range.to_string(), state.into()], count as f64))
    });
    let help = "Those that this node's pods hold, or held last and are kept for their ranks";
    registry.register("pool_addresses", help, gauges(["plane", "pool", "state"], used));
    let refusals = status.planes.iter().map(|plane| (plane.name.clone(), plane.refusals));
    registry.register("pool_refusals", "Times that a pod here found its pool full", counters("plane", refusals));
}

#[derive(Debug)]
struct Recoveries(RestartStats);

impl EncodeMetric for Recoveries {
    fn encode(&self, mut encoder: MetricEncoder) -> std::fmt::Result {
        let (sum, buckets) = (self.0.recovery_seconds, &self.0.recovery_buckets);
        encoder.encode_histogram::<NoLabelSet>(sum, buckets.iter().map(|(_, count)| count).sum(), buckets, None)
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Histogram
    }
}

pub(crate) fn word(value: impl Serialize) -> String {
    serde_json::json!(value).as_str().unwrap_or_default().into()
}

type Labels = Vec<(&'static str, String)>;

pub(crate) fn gauges<const N: usize>(
    names: [&'static str; N],
    levels: impl IntoIterator<Item = ([String; N], f64)>,
) -> Family<Labels, Gauge<f64, AtomicU64>> {
    let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
    for (values, level) in levels {
        family.get_or_create(&names.into_iter().zip(values).collect()).set(level);
    }
    family
}

pub(crate) fn counters(
    label: &'static str,
    counts: impl IntoIterator<Item = (String, u64)>,
) -> Family<Labels, Counter> {
    let family = Family::<Labels, Counter>::default();
    for (value, count) in counts {
        family.get_or_create(&vec![(label, value)]).inc_by(count);
    }
    family
}
