//! The rows of the fault table in `docs/fencing.md`, and the figures of the profiles.

use super::*;
use crate::seed::BRISK;
use crate::world::{MS, nanos};

scenarios![
    nobody_fences_while_the_api_is_down_for_everyone,
    nobody_fences_while_peer_traffic_is_blocked,
    a_node_that_is_cut_off_hung_or_dead_stops_and_then_is_tainted,
    a_node_that_loses_only_the_api_requests_the_taint,
    a_node_that_is_cut_off_with_enough_guardians_keeps_running,
    a_node_that_dies_with_too_many_guardians_is_not_tainted,
    a_node_that_loses_the_api_and_its_guardians_resets_once,
    every_armed_node_resets_once_when_every_network_is_down,
    a_keeper_that_is_killed_for_good_resets_its_node,
    each_profile_survives_isolation_for_as_long_as_it_says,
    each_profile_taints_as_soon_as_it_says,
    wall_clocks_may_jump_by_hours,
];

/// Each profile, the isolation that it survives, and the time within which it taints.
const PROFILES: [(Timing, Nanos, Nanos); 3] =
    [(Timing::FAST, 2 * SEC, 6 * SEC), (Timing::DEFAULT, 18 * SEC, 32 * SEC), (Timing::PATIENT, 57 * SEC, 93 * SEC)];

fn nobody_fences_while_the_api_is_down_for_everyone() {
    for fault in [ApiFault::Refused, ApiFault::Hangs, ApiFault::ReadOnly, ApiFault::Flaky] {
        let mut sim = cluster(3, BRISK);
        sim.api(Nodes::All, fault, FOREVER);
        sim.run_for(900 * SEC);
        sim.heal();
        sim.run_for(90 * SEC);
        sim.assert_nobody_fenced();
    }
}

fn nobody_fences_while_peer_traffic_is_blocked() {
    for (nodes, timing) in PROFILES.into_iter().flat_map(|(timing, ..)| [(2, timing), (3, timing)]) {
        let mut sim = cluster(nodes, timing);
        sim.link(Nodes::All, Nodes::All, LinkFault::Cut, FOREVER);
        sim.run_for(50 * SEC);
        assert_eq!(sim.lease(0), Lease::Armed);
        sim.run_for(20 * SEC);
        assert_eq!(sim.why(0), "NoGuardian");
        sim.heal();
        sim.assert_nobody_fenced();
    }
}

fn a_node_that_is_cut_off_hung_or_dead_stops_and_then_is_tainted() {
    let faults: [fn(&mut Sim); 3] = [
        |sim| sim.isolate(&[0], FOREVER),
        |sim| sim.inject(Fault::Hang(0, 600 * SEC)),
        |sim| sim.inject(Fault::Crash(0, FOREVER)),
    ];
    for fault in faults {
        let mut sim = cluster(5, Timing::DEFAULT);
        assert!(!sim.state().api.entries[0].pods.is_empty());
        fault(&mut sim);
        sim.wait_for_failover(0, 33 * SEC);
        sim.wait_for(SEC, |state| outcome(state).is_some());
        sim.inject(Fault::PowerOn(0));
        sim.heal();
        assert!(
            sim.said(EventReason::FailedOver, 0)
                && sim.said(EventReason::Rebooted, 0)
                && sim.said(EventReason::Rejoined, 0)
        );
        assert_eq!((sim.lease(0), sim.count(Seen::Taint), &sim.resets()[1..]), (Lease::Armed, 1, &[0; 4][..]));
    }
}

fn a_node_that_loses_only_the_api_requests_the_taint() {
    let mut sim = cluster(3, Timing::DEFAULT);
    sim.lose_api(0);
    sim.run_for(60 * SEC);
    sim.assert_nobody_fenced();
    sim.wait_for_failover(0, 75 * SEC);
    assert!(sim.said(EventReason::FenceGranted, 0));
    assert_eq!((sim.resets(), sim.state().api.budget.slots.len()), (vec![1, 0, 0], 1));
    sim.inject(Fault::PowerOn(0));
    sim.heal();
    assert_eq!(sim.state().api.budget.slots, []);
}

fn a_node_that_is_cut_off_with_enough_guardians_keeps_running() {
    let mut sim = cluster(5, BRISK);
    sim.isolate(&[0, 1, 2], FOREVER);
    sim.run_for(300 * SEC);
    sim.heal();
    sim.assert_nobody_fenced();
}

fn a_node_that_dies_with_too_many_guardians_is_not_tainted() {
    let mut setup = Setup::new(6, BRISK);
    setup.machines.iter_mut().zip(["a", "a", "a", "b", "b", "b"]).for_each(|(machine, zone)| machine.zone = Some(zone));
    let mut sim = settled(setup);
    (0..3).for_each(|node| sim.inject(Fault::Crash(node, FOREVER)));
    sim.run_for(300 * SEC);
    sim.assert_nobody_fenced();
    assert!((0..3).all(|node| sim.said(EventReason::CannotProve, node)));
}

fn a_node_that_loses_the_api_and_its_guardians_resets_once() {
    let mut setup = Setup::new(2, Timing::DEFAULT);
    setup.machines[0].boots_in = 30 * SEC;
    let mut sim = settled(setup);
    sim.inject(Fault::Crash(1, FOREVER));
    sim.api(Nodes::All, ApiFault::Refused, FOREVER);
    sim.run_for(600 * SEC);
    assert_eq!((sim.resets(), sim.count(Seen::Taint)), (vec![1, 0], 0));
}

fn every_armed_node_resets_once_when_every_network_is_down() {
    let mut setup = Setup::new(4, BRISK);
    setup.machines.iter_mut().for_each(|machine| machine.boots_in = 20 * SEC);
    setup.machines[3].control_plane = true;
    let mut sim = settled(setup);
    sim.link(Nodes::All, Nodes::All, LinkFault::Cut, FOREVER);
    sim.api(Nodes::All, ApiFault::Hangs, FOREVER);
    sim.run_for(300 * SEC);
    sim.heal();
    assert_eq!(sim.resets(), [1, 1, 1, 0]);
}

fn a_keeper_that_is_killed_for_good_resets_its_node() {
    let mut sim = cluster(3, Timing::DEFAULT);
    sim.inject(Fault::Keeper(0, ProcessFault::Kill(FOREVER)));
    sim.run_for(5_100 * MS);
    assert_eq!(sim.resets(), [1, 0, 0]);
    sim.wait_for_failover(0, 40 * SEC);
}

/// Runs `case` with either extreme of drift, at several points between two heartbeats.
fn at_every_phase(timing: Timing, case: impl Fn(Sim)) {
    for phase in 0..8 {
        let mut setup = skewed(3, timing);
        setup.machines.iter_mut().for_each(|machine| machine.ppm = machine.ppm.map(|ppm| ppm * [1, -1][phase % 2]));
        let mut sim = settled(setup);
        sim.run_for(nanos(timing.heartbeat()) * phase as Nanos / 8);
        case(sim);
    }
}

fn each_profile_survives_isolation_for_as_long_as_it_says() {
    for (timing, survives, taints) in PROFILES {
        at_every_phase(timing, |mut sim| {
            sim.isolate(&[0], survives);
            sim.run_for(taints + survives);
            sim.assert_nobody_fenced();
        });
    }
}

fn each_profile_taints_as_soon_as_it_says() {
    for (timing, _, taints) in PROFILES {
        at_every_phase(timing, |mut sim| {
            sim.isolate(&[0], FOREVER);
            sim.wait_for(taints, |state| state.api.tainted(0));
        });
    }
}

fn wall_clocks_may_jump_by_hours() {
    let mut sim = cluster(3, BRISK);
    for hours in [5, -11, 48] {
        (0..3).for_each(|node| sim.inject(Fault::JumpWallClock(node, hours * 3_600 * (node as i64 - 1))));
        sim.run_for(30 * SEC);
    }
    sim.assert_nobody_fenced();
    sim.isolate(&[0], FOREVER);
    sim.wait_for_failover(0, 15 * SEC);
}
