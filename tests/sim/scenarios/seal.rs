//! Nodes that seal themselves (rules 12 to 17).

use super::*;
use crate::check::object;
use crate::protocol::seal::IsolationAction;
use crate::seed::{BRISK, COARSE};
use crate::world::{Device, KeeperTrap, MS, Use, nanos};

scenarios![
    each_profile_stays_unsealed_for_as_long_as_it_says,
    an_outage_of_every_network_resets_nobody,
    a_control_plane_that_kept_the_api_fences_nobody_after_an_outage,
    the_other_node_of_two_is_not_fenced_by_a_guardian_that_was_cut_off_too,
    a_guardian_that_is_sealed_for_longer_attests_nothing,
    a_sealed_node_is_tainted_as_soon_as_one_that_resets_and_then_rejoins,
    a_node_with_another_way_out_says_so_and_resets,
    a_way_out_that_opens_under_the_seal_resets_the_node,
    a_seal_that_cannot_be_made_leaves_the_node_to_its_watchdog,
    a_restart_only_delays_the_reset_of_a_node_whose_seal_fails,
    a_keeper_that_restarts_under_the_seal_keeps_it,
    a_seal_that_a_dead_keeper_left_is_lifted,
    a_lift_that_fails_as_the_node_disarms_is_made_later,
    a_late_promise_does_not_unseal_a_fenced_node,
    a_sealed_node_that_reaches_only_its_guardians_is_failed_over,
    a_sealed_node_whose_lease_is_lost_resets,
    a_sealed_node_whose_lease_is_lost_before_any_failover_runs_on,
    a_webhook_on_a_sealed_node_does_not_keep_the_seals_from_lifting,
    an_agent_that_finishes_another_ones_arming_can_lift_the_seal,
    a_node_resets_at_the_limit_of_its_seal,
    a_paused_machine_is_told_that_it_is_fenced,
    a_node_that_is_stopped_during_an_outage_disarms_afterwards,
    an_armed_control_plane_node_resets,
    nodes_of_the_release_guard_a_node_that_seals,
    observe_mode_tells_a_seal_from_a_reset,
];

const LIMIT: Nanos = 600 * SEC;

fn sealing(nodes: usize, timing: Timing) -> Setup {
    Setup::new(nodes, timing).sealing(LIMIT)
}

/// Three nodes, of which n0 has been cut off and failed over, and is still sealed.
fn failed_over() -> Sim {
    let mut sim = settled(sealing(3, BRISK));
    sim.isolate(&[0], FOREVER);
    sim.wait_for_failover(0, 15 * SEC);
    assert!(sim.state().is_sealed(0));
    sim
}

fn forecast(sim: &Sim, node: usize) -> IsolationAction {
    sim.state().api.record(node).unwrap().on_isolation.as_ref().unwrap().action
}

/// Objects unless n0 resets within this time.
fn must_reset(sim: &mut Sim, within: Nanos, why: &str) {
    if !sim.run_until(within, |state| !state.hosts[0].resets.is_empty()) {
        object(&sim.state(), &format!("n0 runs on although {why}"));
    }
}

fn each_profile_stays_unsealed_for_as_long_as_it_says() {
    for (timing, span) in [(Timing::FAST, 1_700 * MS), (Timing::DEFAULT, 14 * SEC), (Timing::PATIENT, 42 * SEC)] {
        for phase in 0..8 {
            let mut setup = sealing(3, timing);
            setup.machines[0].ppm = Some(MOST_DRIFT);
            let mut sim = settled(setup);
            sim.run_for(nanos(timing.heartbeat()) * phase / 8);
            sim.isolate(&[0], span);
            sim.run_for(2 * span);
            assert_eq!(sim.count(Seen::Sealed), 0, "{timing:?}");
        }
    }
}

fn an_outage_of_every_network_resets_nobody() {
    for (timing, span) in [(Timing::FAST, 30), (Timing::DEFAULT, 30), (Timing::DEFAULT, 480), (Timing::PATIENT, 480)] {
        let mut sim = settled(sealing(3, timing));
        assert_eq!(forecast(&sim, 0), IsolationAction::Seal);
        let disarmings = sim.count(Seen::Disarming);
        sim.inject(Fault::Outage(span * SEC));
        sim.run_for(span * SEC - MS);
        assert!((0..3).all(|node| sim.state().is_sealed(node)));
        sim.converge();
        sim.run_for(100 * SEC);
        sim.assert_nobody_fenced();
        assert!(sim.count(Seen::Disarming) == disarmings && sim.said(EventReason::Unsealed, 0));
    }
}

/// The guardians of n0 are the control plane, which has watched its Lease all through, and a worker.
fn a_control_plane_that_kept_the_api_fences_nobody_after_an_outage() {
    for (armed, phase) in [true, false].into_iter().flat_map(|armed| (0..8).map(move |phase| (armed, phase))) {
        let mut setup = sealing(3, BRISK);
        (setup.machines[1].is_virtual, setup.machines[2].control_plane) = (!armed, true);
        let mut sim = settled(setup);
        sim.inject(Fault::Outage((60 + phase) * SEC));
        sim.run_for(100 * SEC);
        sim.assert_nobody_fenced();
    }
}

fn the_other_node_of_two_is_not_fenced_by_a_guardian_that_was_cut_off_too() {
    for armed in [true, false] {
        let mut setup = sealing(2, BRISK);
        setup.machines[1].is_virtual = !armed;
        let mut sim = settled(setup);
        // The guardian reads the Lease before it loses the API too, and has that back first.
        sim.isolate(&[0], 68 * SEC);
        sim.run_for(3 * SEC);
        sim.api(Nodes::One(1), ApiFault::Refused, 60 * SEC);
        if sim.run_until(100 * SEC, |state| state.coverage[Seen::Fence] > 0) {
            object(&sim.state(), "a guardian takes its own isolation for its ward's silence");
        }
        sim.assert_nobody_fenced();
    }
}

/// The control plane is back in touch with the workers long before they have the API server again.
fn a_guardian_that_is_sealed_for_longer_attests_nothing() {
    let mut setup = sealing(3, BRISK);
    setup.machines[2].control_plane = true;
    let mut sim = settled(setup);
    sim.inject(Fault::Outage(30 * SEC));
    sim.api(Nodes::Except(vec![2]), ApiFault::Refused, 90 * SEC);
    if sim.run_until(120 * SEC, |state| state.coverage[Seen::Fence] > 0) {
        object(&sim.state(), "a guardian takes its own isolation for its ward's silence");
    }
    sim.assert_nobody_fenced();
}

fn a_sealed_node_is_tainted_as_soon_as_one_that_resets_and_then_rejoins() {
    for (timing, taints) in [(Timing::FAST, 6 * SEC), (Timing::DEFAULT, 32 * SEC), (Timing::PATIENT, 93 * SEC)] {
        let mut setup = skewed(3, timing).sealing(LIMIT);
        setup.machines[0].boots_in = 10 * SEC;
        let mut sim = settled(setup);
        sim.isolate(&[0], FOREVER);
        sim.wait_for(taints, |state| state.api.tainted(0));
        sim.run_for(20 * SEC);
        assert_eq!(sim.resets(), [0; 3]);
        sim.inject(Fault::Heal);
        must_reset(&mut sim, 30 * SEC, "it can read that it is fenced");
        sim.converge();
        assert!(sim.said(EventReason::Rejoined, 0) && !sim.said(EventReason::RunningWhileFenced, 0));
    }
}

fn a_node_with_another_way_out_says_so_and_resets() {
    let mut setup = skewed(3, BRISK).sealing(LIMIT);
    setup.machines[0].other_way_out = true;
    let mut sim = settled(setup);
    assert_eq!(forecast(&sim, 0), IsolationAction::Reset);
    sim.isolate(&[0], FOREVER);
    sim.wait_for_failover(0, 15 * SEC);
    assert_eq!(sim.resets(), [1, 0, 0]);
}

fn a_way_out_that_opens_under_the_seal_resets_the_node() {
    let mut sim = failed_over();
    sim.inject(Fault::OpenOtherWay(0));
    sim.run_for(10 * SEC);
    assert_eq!(sim.resets(), [1, 0, 0]);
}

fn a_seal_that_cannot_be_made_leaves_the_node_to_its_watchdog() {
    let mut sim = settled(skewed(3, BRISK).sealing(LIMIT));
    sim.inject(Fault::Disrupt(Disruption::SealFails(0), FOREVER));
    sim.isolate(&[0], FOREVER);
    sim.wait_for_failover(0, 15 * SEC);
    assert_eq!(sim.resets(), [1, 0, 0]);
}

fn a_restart_only_delays_the_reset_of_a_node_whose_seal_fails() {
    let mut sim = settled(sealing(3, COARSE));
    sim.inject(Fault::Disrupt(Disruption::SealFails(0), FOREVER));
    sim.inject(Fault::Partition(vec![0], FOREVER));
    sim.lose_api(0);
    sim.run_for(12 * SEC);
    let deadline = sim.state().hosts[0].boot.watchdog.deadline.unwrap();
    sim.run_for(deadline - sim.now() - MS);
    sim.inject(Fault::Keeper(0, ProcessFault::Kill(0)));
    // The permit is over by the time that the guardians are back.
    sim.run_for(2 * SEC);
    sim.inject(Fault::Heal);
    sim.lose_api(0);
    sim.inject(Fault::Disrupt(Disruption::SealFails(0), FOREVER));
    sim.run_for(3 * SEC);
    assert_eq!(sim.resets(), [1, 0, 0]);
}

fn a_keeper_that_restarts_under_the_seal_keeps_it() {
    let mut sim = failed_over();
    sim.inject(Fault::Keeper(0, ProcessFault::Kill(100 * MS)));
    sim.run_for(30 * SEC);
    assert!(sim.state().is_sealed(0) && sim.resets() == [0; 3]);
}

fn a_seal_that_a_dead_keeper_left_is_lifted() {
    let mut sim = settled(sealing(3, BRISK));
    sim.inject(Fault::TrapKeeper(0, KeeperTrap(Moment::After, Use::Seal, ProcessFault::Stall(MS))));
    sim.inject(Fault::TrapKeeper(0, KeeperTrap(Moment::Before, Use::Unseal, ProcessFault::Kill(10 * MS))));
    sim.inject(Fault::Outage(20 * SEC));
    sim.run_for(40 * SEC);
    sim.converge();
    sim.assert_nobody_fenced();
}

fn a_lift_that_fails_as_the_node_disarms_is_made_later() {
    for killed in [false, true] {
        let mut sim = settled(sealing(3, BRISK));
        sim.inject(Fault::Outage(20 * SEC));
        sim.run_for(10 * SEC);
        sim.inject(Fault::Terminate(0, FOREVER));
        sim.wait_for(20 * SEC, |state| state.api.record(0).is_some_and(|record| record.state == Lease::Unarmed));
        sim.inject(Fault::Disrupt(Disruption::SealFails(0), 10 * SEC));
        sim.run_for(5 * SEC);
        assert!(sim.state().is_sealed(0));
        if killed {
            sim.inject(Fault::Keeper(0, ProcessFault::Kill(0)));
        }
        sim.wait_for(10 * SEC, |state| !state.is_sealed(0));
    }
}

/// The last heartbeats arrive only once the guardian has attested, and its write lands later still.
fn a_late_promise_does_not_unseal_a_fenced_node() {
    let mut sim = settled(sealing(2, BRISK));
    sim.trap(Moment::Before, Call::WriteFenced, 0, 1, ProcessFault::Stall(4 * SEC));
    sim.lose_api(0);
    sim.link(Nodes::One(0), Nodes::All, LinkFault::Cut, 6 * SEC);
    sim.run_for(6 * SEC);
    sim.link(Nodes::One(0), Nodes::All, LinkFault::Delay(7_500 * MS), FOREVER);
    sim.wait_for(20 * SEC, |state| state.coverage[Seen::AgentCaughtMidCall] > 0);
    sim.inject(Fault::Heal);
    sim.lose_api(0);
    sim.wait_for_failover(0, 10 * SEC);
}

fn a_sealed_node_that_reaches_only_its_guardians_is_failed_over() {
    let mut sim = settled(sealing(3, BRISK));
    sim.lose_api(0);
    sim.inject(Fault::Partition(vec![0], 9 * SEC));
    if !sim.run_until(15 * SEC, |state| state.api.tainted(0)) {
        object(&sim.state(), "n0 is sealed, and its heartbeats keep it from being failed over");
    }
}

fn a_sealed_node_whose_lease_is_lost_resets() {
    for loss in [Fault::DeleteLease(0), Fault::DamageLease(0)] {
        let mut sim = failed_over();
        sim.inject(loss);
        sim.inject(Fault::Heal);
        must_reset(&mut sim, 15 * SEC, "it may have been fenced");
    }
}

fn a_sealed_node_whose_lease_is_lost_before_any_failover_runs_on() {
    let mut sim = settled(sealing(3, BRISK));
    sim.inject(Fault::Outage(60 * SEC));
    sim.run_for(30 * SEC);
    sim.inject(Fault::DeleteLease(0));
    sim.inject(Fault::DamageLease(1));
    sim.run_for(30 * SEC);
    sim.converge();
    sim.assert_nobody_fenced();
}

fn a_webhook_on_a_sealed_node_does_not_keep_the_seals_from_lifting() {
    for wait in [3 * SEC, 10 * SEC] {
        let mut sim = settled(sealing(3, Timing::FAST));
        sim.inject(Fault::Outage(30 * SEC));
        sim.api(Nodes::All, ApiFault::SlowWrites(wait), FOREVER);
        sim.run_for(30 * SEC);
        sim.wait_for(40 * SEC, |state| !state.is_sealed(0));
        sim.heal();
        sim.assert_nobody_fenced();
    }
}

fn an_agent_that_finishes_another_ones_arming_can_lift_the_seal() {
    let mut sim = Sim::new(sealing(3, BRISK));
    sim.wait_for(20 * SEC, |state| state.hosts[0].boot.watchdog.deadline.is_some());
    sim.inject(Fault::Agent(0, ProcessFault::Kill(0)));
    sim.converge();
    sim.inject(Fault::Outage(30 * SEC));
    sim.run_for(60 * SEC);
    sim.assert_nobody_fenced();
}

fn a_node_resets_at_the_limit_of_its_seal() {
    let mut sim = failed_over();
    sim.run_for(LIMIT - 20 * SEC);
    assert_eq!(sim.resets(), [0; 3]);
    must_reset(&mut sim, 30 * SEC, "it has been sealed for longer than the limit");
}

/// Its watchdog does not fire during the pause, and it cannot reach the API server afterwards.
fn a_paused_machine_is_told_that_it_is_fenced() {
    let mut setup = Setup::new(3, BRISK);
    setup.machines[0].device = Device::Dud;
    let mut sim = settled(setup);
    sim.lose_api(0);
    sim.inject(Fault::Hang(0, 30 * SEC));
    sim.run_for(30 * SEC + 50 * MS);
    assert!(sim.tainted(0));
    if !sim.state().is_sealed(0) {
        object(&sim.state(), "n0 is heard after its guardians could have told it that it is fenced");
    }
}

fn a_node_that_is_stopped_during_an_outage_disarms_afterwards() {
    let mut sim = settled(sealing(3, Timing::FAST));
    sim.inject(Fault::Outage(20 * SEC));
    sim.inject(Fault::Terminate(0, FOREVER));
    sim.run_for(40 * SEC);
    sim.assert_nobody_fenced();
    assert!(sim.why(0) == "Stopping" && !sim.state().is_sealed(0));
}

fn an_armed_control_plane_node_resets() {
    let mut setup = sealing(3, BRISK);
    setup.machines[0].control_plane = true;
    let mut sim = settled(setup);
    sim.inject(Fault::Annotate(0, Some("taint"), None));
    sim.converge();
    assert_eq!(forecast(&sim, 0), IsolationAction::Reset);
    sim.isolate(&[0], FOREVER);
    sim.wait_for_failover(0, 15 * SEC);
    assert_eq!((sim.resets(), sim.count(Seen::Sealed)), (vec![1, 0, 0], 0));
}

fn nodes_of_the_release_guard_a_node_that_seals() {
    let mut setup = sealing(3, BRISK);
    setup.machines[1..].iter_mut().for_each(|machine| machine.released = true);
    let mut sim = settled(setup);
    sim.isolate(&[0], FOREVER);
    sim.wait_for_failover(0, 15 * SEC);
    sim.inject(Fault::Heal);
    must_reset(&mut sim, 15 * SEC, "it can read that it is fenced");
}

fn observe_mode_tells_a_seal_from_a_reset() {
    let mut setup = sealing(3, BRISK);
    (setup.settings.mode, setup.machines[1].other_way_out) = (crate::protocol::node::Mode::Observe, true);
    let mut sim = settled(setup);
    let said = |sim: &Sim, node| [EventReason::WouldSeal, EventReason::WouldReset].map(|kind| sim.said(kind, node));
    sim.inject(Fault::Outage(FOREVER));
    sim.run_for(60 * SEC);
    assert_eq!([said(&sim, 0), said(&sim, 1)], [[true, false], [false, true]]);
    sim.run_for(LIMIT);
    assert_eq!((said(&sim, 0), sim.count(Seen::Sealed)), ([true, true], 0));
}
