//! A large cluster in three zones.

use std::ops::Range;

use fastrand::Rng;

use crate::check::Depth;
use crate::protocol::record::State as Lease;
use crate::protocol::time::Timing;
use crate::seed::converge;
use crate::world::{Fault, Meter, Nanos, Setup, Sim, State, index};

const ZONES: [&str; 3] = ["a", "b", "c"];

/// The nodes of one zone.
pub fn zone(number: usize, nodes: usize) -> Range<usize> {
    number * nodes / ZONES.len()..(number + 1) * nodes / ZONES.len()
}

/// A cluster whose agents will start, in no order, within `span`.
pub fn installing(nodes: usize, timing: Timing, span: Nanos) -> Sim {
    let mut setup = Setup::new(nodes, timing);
    for (number, name) in ZONES.into_iter().enumerate() {
        for machine in &mut setup.machines[zone(number, nodes)] {
            (machine.zone, machine.belay) = (Some(name), false);
        }
    }
    let (mut sim, mut rng) = (Sim::new(setup), Rng::with_seed(0));
    for node in 0..nodes {
        sim.state_mut().after(rng.u64(..span), move |state| state.inject(Fault::Install(node, true)));
    }
    sim
}

/// Such a cluster, once it is at rest.
pub fn installed(nodes: usize, timing: Timing, span: Nanos) -> Sim {
    let mut sim = installing(nodes, timing, span);
    sim.run_for(span);
    converge(&mut sim, Depth::Full);
    sim
}

/// What `run` costs.
pub fn metered(sim: &mut Sim, run: impl FnOnce(&mut Sim)) -> Meter {
    sim.state_mut().meter = Meter::default();
    run(sim);
    std::mem::take(&mut sim.state_mut().meter)
}

/// The guardians that a node's Lease names, if it is armed.
pub fn guardians(state: &State, node: usize) -> impl Iterator<Item = usize> {
    let record = state.api.record(node).filter(|record| record.state == Lease::Armed);
    record.into_iter().flat_map(|record| record.guardians.iter()).map(|guardian| index(&guardian.name))
}

/// How many running wards each running node has, fewest first.
pub fn loads(state: &State) -> Vec<usize> {
    let running = || (0..state.hosts.len()).filter(|node| state.hosts[*node].boot.running);
    let mut wards = vec![0; state.hosts.len()];
    running().flat_map(|node| guardians(state, node)).for_each(|guardian| wards[guardian] += 1);
    let mut loads: Vec<_> = running().map(|node| wards[node]).collect();
    loads.sort_unstable();
    loads
}
