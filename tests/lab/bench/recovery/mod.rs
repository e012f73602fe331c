//! From a fault until a job works again: with Belay, and on stock Kubernetes with the taint put on by hand.

mod faults;
mod rig;
mod timeline;
mod workloads;

use std::fs;
use std::path::Path;

use clap::ValueEnum;

use self::faults::{CROWD, HEADLINE};
use self::rig::{CAP, Rig};
pub use self::workloads::indexed_job;
use crate::figures::{Sample, table};
use crate::scenario::{note, step};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Fault {
    /// A rank's program is killed
    Crash,
    /// A node with a rank of a StatefulSet and a rank of a Job loses power
    Node,
    /// A node with a rank and 60 other pods loses power
    Crowded,
    /// A node with a rank of a PyTorch job loses power
    Pytorch,
}

/// The named times of one run, in seconds. One that has outlasted [`CAP`] is infinite.
type Times = Vec<(String, f64)>;

pub fn run(faults: &[Fault], runs: usize, stock_runs: usize, drawing: &Path) -> String {
    let faults = if faults.is_empty() { Fault::value_variants() } else { faults };
    let mut rig = Rig::boot(faults.contains(&Fault::Pytorch));
    let stock = measure(&rig, faults, |fault| if fault == Fault::Crash { runs } else { stock_runs });
    rig.install_belay();
    let belay =
        measure(&rig, faults, |fault| if matches!(fault, Fault::Crash | Fault::Node) { runs } else { runs.min(3) });

    let tables = faults.iter().zip(belay.iter().zip(&stock)).map(|(fault, (belay, stock))| {
        if *fault == Fault::Crowded {
            fs::write(drawing, draw(belay, stock)).unwrap();
        }
        let head = format!("{fault:?} | Belay, runs: {} | Stock Kubernetes, runs: {}", belay.len(), stock.len());
        table(&head, belay[0].iter().map(|(name, _)| format!("{name} | {} | {}", cell(belay, name), cell(stock, name))))
    });
    tables.collect::<Vec<_>>().join("\n")
}

fn measure(rig: &Rig, faults: &[Fault], runs: impl Fn(Fault) -> usize) -> Vec<Vec<Times>> {
    let once = |fault: Fault, run: usize| {
        step(format!("{fault:?}, {} Belay, run {}", if rig.has_belay { "with" } else { "without" }, run + 1));
        let times = match fault {
            Fault::Crash => faults::crash(rig, run),
            Fault::Node => faults::node(rig, run),
            Fault::Crowded => faults::crowded(rig, run),
            Fault::Pytorch => faults::pytorch(rig, run),
        };
        times.iter().for_each(|(name, seconds)| note(format!("{seconds:6.2} s  {name}")));
        times
    };
    faults.iter().map(|fault| (0..runs(*fault)).map(|run| once(*fault, run)).collect()).collect()
}

fn sample(runs: &[Times], name: &str) -> Option<Sample> {
    let values: Vec<_> = runs.iter().flatten().filter(|(it, _)| it == name).map(|(_, seconds)| *seconds).collect();
    (!values.is_empty()).then(|| values.into_iter().collect())
}

fn cell(runs: &[Times], name: &str) -> String {
    match sample(runs, name) {
        None => String::new(),
        Some(sample) if !sample.worst().is_finite() => format!("not within {CAP:?}"),
        Some(sample) if runs.len() == 1 => format!("{:.2} s", sample.median()),
        Some(sample) => sample.show(2, "s"),
    }
}

fn draw(belay: &[Times], stock: &[Times]) -> String {
    let ends = |runs| HEADLINE.map(|name| sample(runs, name).map_or(0.0, |it| it.median()));
    let lanes = [("Stock Kubernetes, tainted by hand at once", ends(stock)), ("Belay", ends(belay))];
    let recovered: Vec<_> = lanes.into_iter().filter(|(_, ends)| ends[3].is_normal()).collect();
    timeline::draw(&format!("From the loss of a node with {CROWD} other pods until the job's next step"), &recovered)
}
