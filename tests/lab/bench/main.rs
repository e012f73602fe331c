//! The program behind `make bench`. `docs/performance.md` gives each part's method.
//!
//! A part fails if Belay does something wrong, never because it is slow.

#[allow(dead_code)]
#[path = "../../nic/cni.rs"]
mod cni;
#[path = "../cli/job.rs"]
mod job;
#[allow(dead_code)]
#[path = "../../nic/net.rs"]
mod net;
#[allow(dead_code)]
#[path = "../cli/scenario.rs"]
mod scenario;

mod barrier;
mod caller;
mod claims;
mod figures;
mod fleet;
mod gate;
mod group;
mod idle;
mod isolation;
mod nics;
mod power;
mod recovery;
mod restart;
mod seal;
mod stress;

use std::fs;
use std::time::Duration;

use clap::{Parser, ValueEnum};

/// Measures Belay beside its baselines. Each part prints its tables, and keeps them in target/bench/.
#[derive(Parser)]
#[command(name = "bench")]
struct Args {
    /// The parts to run [default: all]
    parts: Vec<Part>,
    /// How often each timing is taken
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    /// How often stock Kubernetes recovers from the loss of a node, which takes it over a minute
    #[arg(long, default_value_t = 1)]
    stock_runs: usize,
    /// The faults to recover from [default: all]
    #[arg(long, value_delimiter = ',')]
    faults: Vec<recovery::Fault>,
    /// The numbers of agents whose group restarts, with five ranks each
    #[arg(long, value_delimiter = ',', default_value = "10,50,100", value_parser = clap::value_parser!(u8).range(2..=240))]
    agents: Vec<u8>,
    /// The largest size of the fleet
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u8).range(60..=240))]
    nodes: u8,
    /// How long the fleet has no API server
    #[arg(long, default_value = "5m", value_parser = humantime::parse_duration)]
    outage: Duration,
    /// How long the nodes are short of CPU and memory
    #[arg(long, default_value = "20m", value_parser = humantime::parse_duration)]
    stress: Duration,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    /// From a crash or a node's loss until a job works again, beside stock Kubernetes
    #[value(alias = "failover")]
    Recovery,
    /// From a cut until a power fence, beside the moment that kube-fencing waits for
    Power,
    /// The time and the API traffic of a restart of up to 500 ranks
    Restart,
    /// From the last pod's call to every pod's release, beside DNS loops
    Barrier,
    /// Configuring NICs, beside the CNI plugins
    Nics,
    /// TCP throughput and the setup of NICs, with and without the filter between namespaces
    Isolation,
    /// Claiming addresses, beside bare creates and derived addresses
    Claims,
    /// Installing and checking the seal on a node with 110 pods
    Seal,
    /// From a change of carrier to the pod's readiness
    Gate,
    /// Memory, CPU and image size, beside the kubelet
    Idle,
    /// Groups of 500 and 5,000 peers
    Group,
    /// Many real agents and keepers
    Fleet,
    /// Resets on nodes that are short of CPU and memory
    Stress,
}

fn main() {
    let args = Args::parse();
    let (runs, folder) = (args.runs.into(), lab::repo("target/bench"));
    fs::create_dir_all(&folder).unwrap();
    for part in if args.parts.is_empty() { Part::value_variants() } else { &args.parts } {
        let name = part.to_possible_value().unwrap().get_name().to_owned();
        scenario::step(format!("## {name}"));
        let tables = match part {
            Part::Recovery => recovery::run(&args.faults, runs, args.stock_runs, &folder.join("failover.svg")),
            Part::Power => power::run(args.runs),
            Part::Restart => restart::run(&args.agents, runs.min(3)),
            Part::Barrier => barrier::run(runs),
            Part::Nics => nics::run(runs * 3),
            Part::Isolation => isolation::run(runs),
            Part::Claims => claims::run(runs),
            Part::Seal => seal::run(args.runs.saturating_mul(4)),
            Part::Gate => gate::run(runs * 2),
            Part::Idle => idle::run(),
            Part::Group => group::run(runs),
            Part::Fleet => fleet::run(args.nodes.into(), args.outage),
            Part::Stress => stress::run(args.stress),
        };
        println!("\n{tables}");
        fs::write(folder.join(format!("{name}.md")), tables).unwrap();
    }
}
