//! Guardians follow the cluster.

use super::*;
use crate::seed::{BRISK, COARSE};
use crate::world::Machine;

scenarios![
    a_dead_guardian_is_replaced,
    a_node_that_joins_beside_a_dead_one_finds_guardians,
    a_guardian_is_followed_to_its_new_address_or_node,
    the_load_is_even_after_nodes_join_and_roll_one_by_one,
    the_loss_of_a_zone_with_the_api_in_it_resets_nobody_else,
    fifty_nodes_fail_over_several_at_once,
];

fn a_dead_guardian_is_replaced() {
    let mut sim = cluster(7, BRISK);
    let dead = sim.guardians(0)[0];
    sim.inject(Fault::Crash(dead, FOREVER));
    sim.run_for(45 * SEC);
    for node in (0..7).filter(|node| *node != dead) {
        assert!(sim.guardians(node).len() == 4 && !sim.guardians(node).contains(&dead));
    }
    assert_eq!((sim.count(Seen::Disarming), sim.tainted(dead)), (0, true));
}

/// The survey waits for the dead node for longer than the keeper remembers those that answered.
fn a_node_that_joins_beside_a_dead_one_finds_guardians() {
    for timing in [Timing::PATIENT, COARSE] {
        let mut sim = cluster(3, timing);
        sim.inject(Fault::Annotate(2, None, Some("false")));
        sim.converge();
        sim.inject(Fault::Crash(2, FOREVER));
        sim.inject(Fault::Join(Machine::default()));
        sim.run_for(30 * SEC);
        assert_eq!((sim.lease(3), sim.guardians(3)), (Lease::Armed, vec![0, 1]));
    }
}

fn a_guardian_is_followed_to_its_new_address_or_node() {
    for (nodes, fault) in
        [2, 6].into_iter().flat_map(|n| [(n, Fault::ChangeAddress(1)), (n, Fault::DeleteNode(1, SEC))])
    {
        let mut sim = cluster(nodes, BRISK);
        sim.inject(fault);
        sim.converge();
        sim.assert_nobody_fenced();
        sim.inject(Fault::Crash(0, FOREVER));
        sim.wait_for_failover(0, 15 * SEC);
    }
}

fn the_load_is_even_after_nodes_join_and_roll_one_by_one() {
    const NODES: usize = 20;
    let assert_even = |sim: &Sim| {
        let mut load = [0; NODES];
        (0..NODES).flat_map(|node| sim.guardians(node)).for_each(|guardian| load[guardian] += 1);
        assert!(load.iter().sum::<usize>() == 4 * NODES && load.iter().all(|wards| *wards <= 8), "{load:?}");
    };
    let mut sim = cluster(1, COARSE);
    for _ in 1..NODES {
        sim.inject(Fault::Join(Machine::default()));
        sim.converge();
    }
    assert_even(&sim);
    for node in 0..NODES {
        sim.inject(Fault::Terminate(node, 5 * SEC));
        sim.run_for(8 * SEC);
        sim.converge();
    }
    assert_even(&sim);
    sim.assert_nobody_fenced();
}

fn the_loss_of_a_zone_with_the_api_in_it_resets_nobody_else() {
    for zones in ["abc", "aabb", "aaaabb", "aaabbbccc", "aaaaaaaaaaaabbbc"] {
        let mut setup = Setup::new(zones.len(), COARSE);
        setup.machines.iter_mut().enumerate().for_each(|(node, machine)| machine.zone = Some(&zones[node..=node]));
        let mut sim = settled(setup);
        sim.run_for(40 * SEC);
        (0..zones.len())
            .filter(|node| &zones[*node..=*node] == "a")
            .for_each(|it| sim.inject(Fault::Crash(it, FOREVER)));
        sim.api(Nodes::All, ApiFault::Hangs, FOREVER);
        sim.run_for(120 * SEC);
        sim.assert_nobody_fenced();
    }
}

fn fifty_nodes_fail_over_several_at_once() {
    let mut sim = cluster(50, COARSE);
    let mut dead: Vec<usize> = Vec::new();
    for node in 0..50 {
        let apart = |other: &usize| !sim.guardians(node).contains(other) && !sim.guardians(*other).contains(&node);
        if dead.len() < 5 && dead.iter().all(apart) {
            dead.push(node);
        }
    }
    dead.iter().for_each(|node| sim.inject(Fault::Crash(*node, 40 * SEC)));
    sim.run_for(30 * SEC);
    assert_eq!((0..50).filter(|node| sim.tainted(*node)).collect::<Vec<_>>(), dead);
    sim.converge();
    assert_eq!((sim.count(Seen::Rejoin), sim.resets()), (5, vec![0; 50]));
}
