//! Rotating the key (rule K).

use super::*;
use crate::seed::BRISK;
use crate::world::Machine;

scenarios![
    a_rotation_during_an_api_outage_resets_nobody,
    an_armed_node_that_cannot_read_the_new_key_keeps_its_guardians,
    a_ward_keeps_the_answers_of_an_unarmed_guardian_that_is_behind,
    guardians_still_make_a_proof_with_one_that_is_behind,
    a_guardian_shows_the_new_key_only_once_its_keeper_has_saved_it,
    an_unarmed_node_that_guards_nobody_holds_up_no_rotation,
    an_agent_that_restarts_in_a_rotation_keeps_the_old_key,
    a_guardian_that_was_removed_holds_up_no_rotation,
];

/// How many keys each keeper holds.
fn keys(sim: &Sim) -> Vec<u32> {
    sim.state().hosts.iter().map(|host| host.keys.current().count()).collect()
}

/// The nodes from `first` on are control-plane nodes, which guard others and do not arm.
fn with_control_plane(nodes: usize, first: usize) -> Sim {
    let mut setup = Setup::new(nodes, BRISK);
    setup.machines[first..].fill(Machine { control_plane: true, ..Machine::default() });
    settled(setup)
}

/// Rotates the key while `node` cannot see that, and runs for longer than the others would wait without cause.
fn rotate_without(sim: &mut Sim, node: usize) {
    sim.inject(Fault::Disrupt(Disruption::StaleSecret(node), FOREVER));
    sim.inject(Fault::RotateKey);
    sim.run_for(120 * SEC);
}

/// Once the faults are over, the old key goes everywhere.
fn finish_rotation(sim: &mut Sim) {
    sim.heal();
    sim.wait_for(310 * SEC, |state| state.hosts.iter().all(|host| host.keys.current().count() == 1));
    sim.assert_nobody_fenced();
}

fn a_rotation_during_an_api_outage_resets_nobody() {
    let mut sim = cluster(5, BRISK);
    sim.inject(Fault::RotateKey);
    sim.wait_for(5 * SEC, |state| state.hosts.iter().any(|host| host.keys.current().count() == 2));
    sim.api(Nodes::All, ApiFault::Hangs, FOREVER);
    sim.run_for(120 * SEC);
    finish_rotation(&mut sim);
}

fn an_armed_node_that_cannot_read_the_new_key_keeps_its_guardians() {
    // With seven nodes, some guardian of n0 is not also its ward.
    let mut sim = with_control_plane(7, 1);
    rotate_without(&mut sim, 0);
    assert_eq!(keys(&sim), [1, 2, 2, 2, 2, 2, 2]);
    sim.lose_api(0);
    sim.run_for(30 * SEC);
    finish_rotation(&mut sim);
}

fn a_ward_keeps_the_answers_of_an_unarmed_guardian_that_is_behind() {
    let mut sim = with_control_plane(2, 1);
    rotate_without(&mut sim, 1);
    assert_eq!(keys(&sim), [2, 1]);
    sim.api(Nodes::All, ApiFault::Hangs, 60 * SEC);
    sim.run_for(60 * SEC);
    finish_rotation(&mut sim);
}

/// n0 has two guardians, and a proof takes both. The one that is behind is no guardian of the other.
fn guardians_still_make_a_proof_with_one_that_is_behind() {
    let mut sim = with_control_plane(3, 1);
    sim.cut(1, &[2], 100 * SEC);
    sim.run_for(60 * SEC);
    assert_eq!((sim.guardians(0), sim.guardians(1)), (vec![1, 2], vec![0]));
    rotate_without(&mut sim, 2);
    assert_eq!(keys(&sim), [2, 2, 1]);
    sim.inject(Fault::Crash(0, FOREVER));
    sim.wait_for_failover(0, 15 * SEC);
}

/// If the guardian's keeper restarted, it would have the old key alone.
fn a_guardian_shows_the_new_key_only_once_its_keeper_has_saved_it() {
    let mut sim = cluster(2, BRISK);
    sim.inject(Fault::Disrupt(Disruption::SavesFail(1), FOREVER));
    sim.inject(Fault::RotateKey);
    sim.run_for(8 * SEC);
    sim.inject(Fault::Agent(1, ProcessFault::Stall(60 * SEC)));
    sim.inject(Fault::Keeper(1, ProcessFault::Kill(0)));
    sim.run_for(50 * SEC);
    assert_eq!(keys(&sim), [2, 1]);
    finish_rotation(&mut sim);
}

fn an_unarmed_node_that_guards_nobody_holds_up_no_rotation() {
    let mut sim = with_control_plane(4, 3);
    sim.inject(Fault::Crash(3, FOREVER));
    sim.converge();
    sim.inject(Fault::RotateKey);
    sim.run_for(5 * SEC);
    assert_eq!(keys(&sim)[..3], [2, 2, 2]);
    sim.run_for(15 * SEC);
    assert_eq!(keys(&sim)[..3], [1, 1, 1]);
}

fn an_agent_that_restarts_in_a_rotation_keeps_the_old_key() {
    let mut sim = with_control_plane(2, 1);
    rotate_without(&mut sim, 1);
    sim.inject(Fault::Agent(0, ProcessFault::Kill(SEC)));
    sim.run_for(60 * SEC);
    assert_eq!(keys(&sim), [2, 1]);
    finish_rotation(&mut sim);
}

/// A compromised node's keeper may answer on after its Node and its Lease are deleted.
fn a_guardian_that_was_removed_holds_up_no_rotation() {
    let mut sim = with_control_plane(3, 2);
    sim.inject(Fault::Agent(2, ProcessFault::Kill(FOREVER)));
    sim.inject(Fault::DeleteNode(2, FOREVER));
    sim.inject(Fault::DeleteLease(2));
    sim.inject(Fault::RotateKey);
    sim.run_for(5 * SEC);
    assert_eq!(keys(&sim), [2, 2, 1]);
    sim.run_for(15 * SEC);
    assert_eq!(keys(&sim), [1, 1, 1]);
}
