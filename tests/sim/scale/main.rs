//! Takes one large cluster through its life, under the checker, and prints what that costs: `scale [NODES]`.

mod guardians;
mod loss;
mod rollout;
mod steady;
mod table;

use std::process::ExitCode;

use self::loss::Cause;
use self::table::{Column, seconds};
use sim::check::Depth;
use sim::fleet;
use sim::protocol::time::Timing;
use sim::seed::converge;
use sim::world::{MS, Nanos, SEC, Sim, State};

/// The agents of a first install start within this time.
const INSTALL: Nanos = 60 * SEC;
const RACK: usize = 40;
/// A rack must fit in a zone, and an address has 16 bits for its node.
const NODES: std::ops::RangeInclusive<usize> = 3 * RACK..=1 << 16;

fn main() -> ExitCode {
    let nodes = std::env::args().nth(1).map_or(Some(5_000), |word| word.parse().ok());
    let Some(nodes) = nodes.filter(|nodes| NODES.contains(nodes)) else {
        eprintln!("usage: scale [NODES], from {} to {}", NODES.start(), NODES.end());
        return ExitCode::from(2);
    };
    let installed = |nodes| fleet::installed(nodes, Timing::DEFAULT, INSTALL);
    let mut sim = fleet::installing(nodes, Timing::DEFAULT, INSTALL);
    table::print("First install", &[install(&mut sim)]);
    let mut spread = vec![guardians::spread("Installed", &sim.state())];

    let smaller = [50, 500].into_iter().filter(|smaller| *smaller < nodes);
    let mut steady: Vec<_> = smaller.map(|nodes| steady::measure(&mut installed(nodes))).collect();
    steady.push(steady::measure(&mut sim));
    table::print("Steady state, each agent", &steady);
    spread.push(guardians::spread("Ten minutes later", &sim.state()));

    // One at a time, the default, takes hours in a large cluster.
    let rollouts = [rollout::roll(&mut installed(50), 1), rollout::roll(&mut sim, nodes.div_ceil(10))];
    table::print("Rollout", &rollouts);
    spread.push(guardians::spread("After the rollout", &sim.state()));

    let rack = loss::suffer("A rack loses power", &mut sim, 0..RACK, Cause::Power);
    let zone = loss::suffer("Then the rest of its zone", &mut sim, RACK..fleet::zone(0, nodes).end, Cause::Power);
    spread.push(guardians::spread("After a zone's loss", &sim.state()));
    let cut =
        loss::suffer("A zone is cut off, among 500 nodes", &mut installed(500), fleet::zone(0, 500), Cause::Partition);
    table::print("Loss", &[rack, zone, cut]);
    table::print("Guardians", &spread);
    ExitCode::SUCCESS
}

fn install(sim: &mut Sim) -> Column {
    let nodes = sim.state().hosts.len();
    let armed = |state: &State| (0..nodes).all(|node| fleet::guardians(state, node).next().is_some());
    let meter = fleet::metered(sim, |sim| {
        while !armed(&sim.state()) {
            assert!(sim.now() < 5 * INSTALL, "some nodes do not arm");
            sim.run_for(100 * MS);
        }
    });
    let mut column = Column::new(format!("{nodes} nodes"));
    column.add("Agents start within", seconds(INSTALL));
    column.add("All are armed after", seconds(sim.now()));
    column.add_cost(&meter, nodes);
    converge(sim, Depth::Full);
    column
}
