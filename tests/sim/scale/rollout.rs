//! A DaemonSet's rolling update.

use fastrand::Rng;

use crate::table::{Column, seconds};
use sim::check::Depth;
use sim::fleet;
use sim::seed::converge;
use sim::world::{Fault, MS, Nanos, SEC, Seen, Sim, State};

/// From the end of the old pod to the start of the new one, whose image is on the node.
const POD_START: Nanos = 3 * SEC;
/// A new agent is ready within a second, and the kubelet finds that out at the next probe.
const PROBE: Nanos = 2 * SEC;

struct Replacement {
    node: usize,
    old_agent: Option<u64>,
    /// When a probe will find the new agent ready.
    ready_at: Option<Nanos>,
}

/// Replaces every pod, in no order, with at most `at_once` unavailable.
pub fn roll(sim: &mut Sim, at_once: usize) -> Column {
    let (nodes, began, mut rng) = (sim.state().hosts.len(), sim.now(), Rng::with_seed(0));
    let mut waiting: Vec<_> = (0..nodes).collect();
    rng.shuffle(&mut waiting);
    let (mut under_way, mut took) = (Vec::<Replacement>::new(), 0);
    let meter = fleet::metered(sim, |sim| {
        while !(waiting.is_empty() && under_way.is_empty()) {
            while let Some(node) = waiting.pop_if(|_| under_way.len() < at_once) {
                under_way.push(Replacement { node, old_agent: agent(&sim.state(), node), ready_at: None });
                sim.state_mut().inject(Fault::Terminate(node, POD_START));
            }
            sim.run_for(100 * MS);
            let state = sim.state();
            for one in &mut under_way {
                if agent(&state, one.node).is_some_and(|new| Some(new) != one.old_agent) {
                    one.ready_at.get_or_insert_with(|| state.now + SEC + rng.u64(..PROBE));
                }
            }
            under_way.retain(|one| one.ready_at.is_none_or(|at| state.now < at));
        }
        took = sim.now() - began;
        converge(sim, Depth::Full);
    });
    let state = sim.state();
    let resets: usize = state.hosts.iter().map(|host| host.resets.len()).sum();
    assert_eq!((resets, state.coverage[Seen::Taint]), (0, 0), "a rollout resets and taints nobody");
    let mut column = Column::new(format!("{nodes} nodes, {at_once} at a time"));
    column.add("Takes", seconds(took));
    column.add_cost(&meter, nodes);
    column.add("Resets, taints", format!("{resets}, {}", state.coverage[Seen::Taint]));
    column
}

fn agent(state: &State, node: usize) -> Option<u64> {
    state.hosts[node].boot.agent.as_ref().map(|run| run.id)
}
