//! Named scenarios. Each runs under the checker, and asserts its own outcome besides.

/// Makes each function a test, and lists it for `make mutants`.
macro_rules! scenarios {
    ($($name:ident),* $(,)?) => {
        pub const ALL: &[super::Scenario] = &[$((stringify!($name), $name)),*];

        #[cfg(test)]
        mod test {
            $(#[test] fn $name() { super::$name() })*
        }
    };
}

mod arming;
mod failover;
mod fault_table;
mod guardians;
mod permit;
mod proof;
mod requests;

use crate::check::Depth;
use crate::protocol::event::Kind;
use crate::protocol::record::State as Lease;
use crate::protocol::time::Timing;
use crate::seed::come_to_rest;
use crate::world::{
    AgentTrap, ApiHarm, Blow, Call, FOREVER, Fault, LinkHarm, MOST_DRIFT, Moment, Nanos, Nodes, SEC, Seen, Setup, Sim,
    State, Trouble, index,
};

pub type Scenario = (&'static str, fn());

pub fn all() -> impl Iterator<Item = Scenario> {
    [arming::ALL, failover::ALL, fault_table::ALL, guardians::ALL, permit::ALL, proof::ALL, requests::ALL]
        .into_iter()
        .flatten()
        .copied()
}

/// A cluster at rest, in which each node has all the guardians that it can have.
fn cluster(nodes: usize, timing: Timing) -> Sim {
    settled(Setup::new(nodes, timing))
}

fn settled(setup: Setup) -> Sim {
    let mut sim = Sim::new(setup);
    sim.rest();
    sim.run_for(10 * SEC);
    sim
}

/// The worst clocks for a proof about n0: its own is slow, and all others are fast.
fn skewed(nodes: usize, timing: Timing) -> Setup {
    let mut setup = Setup::new(nodes, timing);
    setup.machines.iter_mut().for_each(|machine| machine.ppm = Some(MOST_DRIFT));
    setup.machines[0].ppm = Some(-MOST_DRIFT);
    setup
}

impl Sim {
    fn inject(&mut self, fault: Fault) {
        self.state_mut().inject(fault);
    }

    fn rest(&mut self) {
        come_to_rest(self, Depth::Full);
    }

    fn heal(&mut self) {
        self.inject(Fault::Heal);
        self.rest();
    }

    fn api(&mut self, nodes: Nodes, harm: ApiHarm, span: Nanos) {
        self.inject(Fault::Spell(Trouble::Api(nodes, harm), span));
    }

    fn lose_api(&mut self, node: usize) {
        self.api(Nodes::One(node), ApiHarm::Hangs, FOREVER);
    }

    fn link(&mut self, from: Nodes, to: Nodes, harm: LinkHarm, span: Nanos) {
        self.inject(Fault::Spell(Trouble::Link(from, to, harm), span));
    }

    /// Cuts the links between one node and some others.
    fn cut(&mut self, node: usize, others: &[usize], span: Nanos) {
        self.link(Nodes::One(node), Nodes::Among(others.to_vec()), LinkHarm::Cut, span);
        self.link(Nodes::Among(others.to_vec()), Nodes::One(node), LinkHarm::Cut, span);
    }

    /// Cuts these nodes off from the others and from the API.
    fn isolate(&mut self, side: &[usize], span: Nanos) {
        self.inject(Fault::Partition(side.to_vec(), span));
        self.api(Nodes::Among(side.to_vec()), ApiHarm::Hangs, span);
    }

    fn trap(&mut self, moment: Moment, call: Call, skip: usize, times: usize, blow: Blow) {
        self.inject(Fault::TrapAgents(AgentTrap { moment, call, skip, times, blow }));
    }

    #[track_caller]
    fn wait_for(&mut self, most: Nanos, reached: impl Fn(&State) -> bool) {
        assert!(self.run_until(most, reached), "not reached within {} ms", most / 1_000_000);
    }

    #[track_caller]
    fn wait_for_failover(&mut self, node: usize, most: Nanos) {
        self.wait_for(most, |state| state.api.tainted(node) && state.api.entries[node].pods.is_empty());
    }

    fn count(&self, seen: Seen) -> u64 {
        self.state().tally[seen]
    }

    fn tainted(&self, node: usize) -> bool {
        self.state().api.tainted(node)
    }

    fn lease(&self, node: usize) -> Lease {
        self.state().api.record(node).expect("a Lease").state
    }

    /// The reason that the node's Lease gives for being unarmed.
    fn why(&self, node: usize) -> String {
        self.state().api.record(node).and_then(|record| record.why.clone()).map(|why| why.reason).unwrap_or_default()
    }

    fn guardians(&self, node: usize) -> Vec<usize> {
        self.state().api.record(node).expect("a Lease").guardians.iter().map(|it| index(&it.name)).collect()
    }

    /// How often each node has reset itself.
    fn resets(&self) -> Vec<usize> {
        self.state().hosts.iter().map(|host| host.resets.len()).collect()
    }

    fn said(&self, kind: Kind, node: usize) -> bool {
        self.state().notices.iter().any(|notice| notice.kind == kind && index(&notice.node) == node)
    }

    #[track_caller]
    fn assert_nobody_fenced(&self) {
        assert!(self.resets().iter().all(|resets| *resets == 0), "resets: {:?}", self.resets());
        assert_eq!((self.count(Seen::Fence), self.count(Seen::Taint)), (0, 0));
    }
}
