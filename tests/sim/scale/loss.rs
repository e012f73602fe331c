//! The loss of many nodes at one instant.

use std::ops::Range;

use crate::table::{Column, percentile, seconds};
use sim::fleet;
use sim::world::{ApiFault, Disruption, FOREVER, Fault, MS, Nodes, SEC, Sim, State};

pub enum Cause {
    Power,
    /// They reach each other, but no other node and not the API server.
    Partition,
}

/// Loses these nodes for good. They come before all that survive.
pub fn suffer(title: &str, sim: &mut Sim, lost: Range<usize>, cause: Cause) -> Column {
    let (survivors, began) = (lost.end..sim.state().hosts.len(), sim.now());
    let provable = |node: &usize| {
        let guardians: Vec<_> = fleet::guardians(&sim.state(), *node).collect();
        2 * guardians.iter().filter(|guardian| survivors.contains(guardian)).count() > guardians.len()
    };
    let mut pending: Vec<_> = lost.clone().filter(provable).collect();
    let unprovable = lost.len() - pending.len();
    let bereft = |state: &State, node: usize| fleet::guardians(state, node).any(|guardian| lost.contains(&guardian));
    let mut lacking: Vec<_> = survivors.clone().filter(|node| bereft(&sim.state(), *node)).collect();
    let (wards, mut taints, mut replaced) = (lacking.len(), Vec::new(), Vec::new());

    inject_fault(&mut sim.state_mut(), lost.clone().collect(), cause);
    let meter = fleet::metered(sim, |sim| {
        while !(pending.is_empty() && lacking.is_empty()) {
            sim.run_for(100 * MS);
            let (state, passed) = (sim.state(), sim.now() - began);
            assert!(passed < 300 * SEC, "{pending:?} are not tainted, and {lacking:?} keep lost guardians");
            taints.extend(pending.extract_if(.., |node| state.api.tainted(*node)).map(|_| passed));
            replaced.extend(lacking.extract_if(.., |node| !bereft(&state, *node)).map(|_| passed));
        }
    });

    let state = sim.state();
    let resets: usize = state.hosts[survivors].iter().map(|host| host.resets.len()).sum();
    assert_eq!(resets, 0, "no survivor resets");
    let times = |sorted| [50, 100].map(|it| percentile(sorted, it).map_or("never".into(), seconds)).join(", ");
    let mut column = Column::new(title);
    column.add("Nodes lost", lost.len());
    column.add("Tainted", lost.clone().filter(|node| state.api.tainted(*node)).count());
    column.add("After: median, worst", times(&taints));
    column.add("Unprovable: half of their guardians or more were lost too", unprovable);
    column.add("Survivors that reset", resets);
    column.add("Survivors that lost a guardian", wards);
    column.add("Replaced after: median, worst", times(&replaced));
    column.add_cost(&meter, state.hosts.len());
    column
}

fn inject_fault(state: &mut State, lost: Vec<usize>, cause: Cause) {
    match cause {
        Cause::Power => lost.into_iter().for_each(|node| state.inject(Fault::Crash(node, FOREVER))),
        Cause::Partition => {
            state.inject(Fault::Partition(lost.clone(), FOREVER));
            state.inject(Fault::Disrupt(Disruption::Api(Nodes::Among(lost), ApiFault::Hangs), FOREVER));
        }
    }
}
