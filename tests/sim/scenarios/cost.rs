//! A Lease at rest, and an API server that is slow.

use super::*;
use crate::seed::BRISK;
use crate::world::MS;

scenarios![
    at_rest_an_agent_writes_under_a_fifth_as_often_as_its_kubelet,
    a_lease_stops_resting_before_the_power_controller_could_miss_its_kubelet,
    a_node_at_rest_that_loses_the_api_is_granted_its_fence_within_81_s,
    a_slow_api_server_still_gets_a_node_failed_over_and_back,
];

/// Runs `case` at several points between two renewals of a Lease that rests.
fn at_rest(case: impl Fn(Sim)) {
    for phase in 0..9 {
        let mut sim = cluster(3, Timing::DEFAULT);
        sim.run_for(30 * SEC + phase * 7 * SEC);
        case(sim);
    }
}

fn at_rest_an_agent_writes_under_a_fifth_as_often_as_its_kubelet() {
    let mut sim = cluster(5, BRISK);
    sim.run_for(60 * SEC);
    let before = sim.state().meter.writes.total;
    sim.run_for(600 * SEC);
    let writes = sim.state().meter.writes.total - before;
    assert!((5 * 9..=5 * 60 / 5).contains(&writes), "{writes} writes");
}

fn a_lease_stops_resting_before_the_power_controller_could_miss_its_kubelet() {
    at_rest(|mut sim| {
        sim.inject(Fault::Disrupt(Disruption::KubeletDown(0), FOREVER));
        let is_missed = |state: &State| {
            let entry = &state.api.entries[0];
            state.now - entry.lease_written.max(entry.kubelet_renewed.unwrap()) > 12_500 * MS
        };
        assert!(!sim.run_until(90 * SEC, is_missed), "a healthy node gives no sign of life");
    });
}

fn a_node_at_rest_that_loses_the_api_is_granted_its_fence_within_81_s() {
    at_rest(|mut sim| {
        sim.lose_api(0);
        sim.wait_for(81 * SEC, |state| !state.api.budget.slots.is_empty());
    });
}

fn a_slow_api_server_still_gets_a_node_failed_over_and_back() {
    for (takes, within) in [(7 * SEC, 240 * SEC), (25 * SEC, 900 * SEC)] {
        let mut sim = cluster(3, Timing::DEFAULT);
        sim.api(Nodes::All, ApiFault::Slow(takes), FOREVER);
        sim.inject(Fault::Crash(0, FOREVER));
        sim.wait_for_failover(0, within);
        sim.inject(Fault::PowerOn(0));
        sim.heal();
        assert_eq!(sim.resets()[1..], [0, 0]);
    }
}
