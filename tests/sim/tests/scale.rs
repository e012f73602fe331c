//! What must hold as a cluster grows. `make scale` gives the figures for 5,000 nodes.

use crate::check::Depth;
use crate::fleet;
use crate::seed::{COARSE, converge};
use crate::world::{FOREVER, Fault, SEC};

const NODES: usize = 240;

#[test]
fn an_agents_cost_and_its_wards_do_not_grow_with_the_cluster() {
    let [small, large] = [NODES / 4, NODES].map(|nodes| {
        let mut sim = fleet::installed(nodes, COARSE, 10 * SEC);
        // An agent makes each of its periodic lists when it starts, so a short run sees them too.
        let listed = sim.state().meter.leases_listed as usize / nodes;
        assert!(listed <= 100, "each of {nodes} agents lists {listed} Leases");
        let steady = fleet::metered(&mut sim, |sim| sim.run_for(20 * SEC));
        let loads = fleet::loads(&sim.state());
        assert!(loads.iter().sum::<usize>() == 4 * nodes && loads[nodes - 1] <= 20, "{loads:?}");
        [steady.requests.total, steady.packets].map(|total| total as f64 / nodes as f64)
    });
    assert!(small.iter().zip(large).all(|(small, large)| large <= small * 1.2), "{small:?} grows to {large:?}");
}

#[test]
fn the_survivors_of_a_zone_take_turns_to_replace_their_guardians() {
    let mut sim = fleet::installed(NODES, COARSE, SEC);
    let lost = fleet::zone(0, NODES);
    lost.clone().for_each(|node| sim.state_mut().inject(Fault::Crash(node, FOREVER)));
    sim.run_for(28 * SEC);
    assert!(lost.clone().all(|node| sim.state().api.tainted(node)));
    let began = sim.now();
    let meter = fleet::metered(&mut sim, |sim| converge(sim, Depth::Full));
    assert!(meter.lists.peak < NODES / 2, "{} lists in one second", meter.lists.peak);
    assert!(sim.now() - began <= 20 * SEC && sim.state().hosts.iter().all(|host| host.resets.is_empty()));
}
