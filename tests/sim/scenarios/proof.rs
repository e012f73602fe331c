//! Ways to make guardians think that a live ward is dead (rules 6, 7 and 11).

use super::*;
use crate::world::MS;

scenarios![
    a_guardian_that_still_hears_the_ward_blocks_the_proof,
    a_restarted_guardian_does_not_attest_to_what_it_has_forgotten,
    silences_that_do_not_overlap_make_no_proof,
    answers_to_an_earlier_query_make_no_proof,
    a_proof_about_an_old_version_of_the_lease_fences_nobody,
    replayed_packets_cost_no_permit_and_keep_no_dead_node_alive,
    a_ward_that_arms_unheard_after_its_guardian_restarted_is_found_soon,
    a_ward_of_an_unknown_version_is_left_alone,
];

/// n0 lives on the promises of n2 alone, and n1 keeps asking whether it is dead.
fn hanging_by_one_guardian(timing: Timing) -> Sim {
    let mut sim = cluster(3, timing);
    sim.lose_api(0);
    sim.cut(0, &[1], FOREVER);
    sim.wait_for(10 * SEC, |state| state.coverage[Seen::Query] > 0);
    sim
}

fn a_guardian_that_still_hears_the_ward_blocks_the_proof() {
    let mut sim = hanging_by_one_guardian(Timing::FAST);
    sim.run_for(30 * SEC);
    sim.assert_nobody_fenced();
}

fn a_restarted_guardian_does_not_attest_to_what_it_has_forgotten() {
    let mut sim = hanging_by_one_guardian(Timing::FAST);
    sim.cut(0, &[2], 1_800 * MS);
    sim.inject(Fault::Keeper(2, ProcessFault::Kill(0)));
    sim.run_for(10 * SEC);
    sim.assert_nobody_fenced();
}

/// n1 is silent until it asks, and n2 has been silent for long enough only when the slow query reaches it.
fn silences_that_do_not_overlap_make_no_proof() {
    let mut survived = 0;
    for phase in 0..8 {
        let mut sim = hanging_by_one_guardian(Timing { watchdog_ms: 200, ..Timing::FAST });
        sim.link(Nodes::One(1), Nodes::One(2), LinkFault::Delay(1_500 * MS), FOREVER);
        sim.run_for(6 * SEC + phase * 400 * MS);
        sim.cut(0, &[2], FOREVER);
        sim.run_for(2 * SEC);
        let queries = sim.count(Seen::Query);
        if sim.run_until(600 * MS, |state| state.coverage[Seen::Query] > queries) {
            sim.inject(Fault::Heal);
            sim.lose_api(0);
            sim.cut(0, &[2], FOREVER);
            sim.run_for(10 * SEC);
            sim.assert_nobody_fenced();
            survived += 1;
        }
    }
    assert!(survived > 0, "no query fell into the gap");
}

fn answers_to_an_earlier_query_make_no_proof() {
    let mut sim = cluster(5, Timing::FAST);
    sim.lose_api(0);
    sim.cut(0, &[1], FOREVER);
    sim.cut(0, &[2], 15 * SEC);
    sim.link(Nodes::One(2), Nodes::One(1), LinkFault::Delay(15 * SEC), FOREVER);
    sim.run_for(16 * SEC);
    sim.cut(0, &[3], FOREVER);
    sim.run_for(20 * SEC);
    sim.assert_nobody_fenced();
}

fn a_proof_about_an_old_version_of_the_lease_fences_nobody() {
    for skip in 0..6 {
        let mut setup = Setup::new(2, Timing::FAST);
        // Unarmed, the prover can stall for long with no guardian.
        setup.machines[1].control_plane = true;
        let mut sim = settled(setup);
        sim.link(Nodes::One(0), Nodes::One(1), LinkFault::Cut, FOREVER);
        sim.trap(Moment::After, Call::ReadLease, skip, 1, ProcessFault::Stall(6 * SEC));
        sim.run_for(15 * SEC);
        sim.assert_nobody_fenced();
    }
}

fn replayed_packets_cost_no_permit_and_keep_no_dead_node_alive() {
    let mut sim = cluster(3, Timing::FAST);
    sim.api(Nodes::One(1), ApiFault::Hangs, FOREVER);
    sim.link(Nodes::All, Nodes::All, LinkFault::Replay(60 * SEC), FOREVER);
    for node in 0..3 {
        sim.run_for(5 * SEC);
        sim.inject(Fault::Keeper(node, ProcessFault::Kill(0)));
    }
    sim.run_for(5 * SEC);
    sim.assert_nobody_fenced();
    sim.inject(Fault::Crash(0, FOREVER));
    sim.wait_for_failover(0, 6 * SEC);
}

/// The write that says `Armed` is held up until the guardian has restarted and has listed its wards.
fn a_ward_that_arms_unheard_after_its_guardian_restarted_is_found_soon() {
    let mut sim = cluster(2, Timing::DEFAULT);
    (0..2).for_each(|node| sim.inject(Fault::Annotate(node, None, Some("false"))));
    sim.converge();
    sim.inject(Fault::Annotate(0, None, None));
    sim.trap(Moment::Before, Call::WriteOwnLease, 0, 1, ProcessFault::Stall(3 * SEC));
    sim.wait_for(2 * SEC, |state| state.hosts[0].boot.watchdog.deadline.is_some());
    sim.inject(Fault::Partition(vec![0], FOREVER));
    sim.inject(Fault::Keeper(1, ProcessFault::Kill(0)));
    sim.run_for(2 * SEC);
    assert_eq!(sim.lease(0), Lease::Unarmed);
    sim.wait_for(5 * SEC, |state| state.api.record(0).is_some_and(|record| record.state == Lease::Armed));
    sim.inject(Fault::Crash(0, FOREVER));
    sim.wait_for_failover(0, 110 * SEC);
}

fn a_ward_of_an_unknown_version_is_left_alone() {
    let mut setup = Setup::new(3, Timing::FAST);
    setup.machines[0].newer = true;
    let mut sim = settled(setup);
    let before = (sim.lease(0), sim.guardians(1));
    sim.inject(Fault::Crash(0, FOREVER));
    sim.run_for(30 * SEC);
    sim.assert_nobody_fenced();
    assert_eq!(before, (Lease::Armed, vec![2]));
}
