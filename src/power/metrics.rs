//! A replica's readiness and its Prometheus metrics.

use std::collections::BTreeMap;

use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use super::world::ControllerWorld;
use crate::protocol::power::Controller;
use crate::protocol::power::status::Phase;
use crate::status::metrics::{counters, encode, gauges, word};

/// Events whose count is there from the start, so that the first one shows as an increase.
const EVENTS: [&str; 11] = [
    "PowerPending",
    "PowerStarted",
    "PowerFailed",
    "PowerRefused",
    "PowerCancelled",
    "SwitchedOff",
    "WouldSwitchOff",
    "HookFailed",
    "Fenced",
    "FailedOver",
    "PodsRemain",
];

/// One replica at one moment.
#[derive(Default)]
pub struct Summary {
    /// It leads. Only then does it count nodes and fences, so that a sum over the replicas counts each once.
    pub leads: bool,
    pub(super) problem: Option<String>,
    outage: bool,
    ready: usize,
    unfit: usize,
    fences: BTreeMap<Phase, usize>,
    events: BTreeMap<String, u64>,
}

impl Summary {
    pub(super) fn of(controller: &Controller<ControllerWorld>) -> Self {
        let world = controller.world();
        let no_contact = || (!controller.has_contact()).then(|| "cannot use the Lease belay-power; see the log".into());
        let mut summary = Self {
            leads: controller.leads(),
            outage: controller.is_outage(),
            problem: world.fleet.problem().or_else(no_contact),
            events: world.api.recorded_events(),
            ..Self::default()
        };
        for status in controller.members().values().filter_map(|member| member.node.power.status()) {
            *if status.problem.is_none() { &mut summary.ready } else { &mut summary.unfit } += 1;
            status.fence.iter().for_each(|fence| *summary.fences.entry(fence.phase).or_default() += 1);
        }
        summary
    }

    /// The metrics as text.
    pub fn render(&self) -> String {
        let mut registry = Registry::with_prefix("belay_power");
        registry.register("leader", "1 if this replica leads", ConstGauge::new(f64::from(self.leads)));
        if self.leads {
            let help =
                "1 in and just after an outage of the API server or of most workers, which holds power fences back";
            registry.register("outage", help, ConstGauge::new(f64::from(self.outage)));
            let nodes = [(["ready".into()], self.ready as f64), (["unfit".into()], self.unfit as f64)];
            let help = "The nodes that have opted in, by whether a Job could be made for them";
            registry.register("nodes", help, gauges(["state"], nodes));
            let fences = Phase::ALL.map(|phase| ([word(phase)], *self.fences.get(&phase).unwrap_or(&0) as f64));
            registry.register("fences", "Power fences, by their phase", gauges(["phase"], fences));
        }
        let events = EVENTS.map(|reason| (reason.to_owned(), 0)).into_iter().chain(self.events.clone());
        registry.register("events", "Events that this replica was the first to record", counters("reason", events));
        encode(&registry)
    }
}
