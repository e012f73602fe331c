//! Breaks each rule in turn, and fails unless the checker objects: `mutants [SEEDS]`.
//!
//! With `SEEDS`, it also says which mutants that many random seeds find on their own.

// It compiles the simulator a second time, around the mutated copy, and uses only a part of both.
#![allow(dead_code, unused_imports, unfulfilled_lint_expectations)]

#[path = "../check/mod.rs"]
mod check;
mod patches;
#[path = "../plan.rs"]
mod plan;
#[path = "../scenarios/mod.rs"]
mod scenarios;
#[path = "../seed.rs"]
mod seed;
#[path = "../world/mod.rs"]
mod world;
include!(concat!(env!("OUT_DIR"), "/mutated.rs"));

use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering};

use self::patches::{MUTANTS, Mutant};

const NONE: usize = usize::MAX;
static SWITCHED_ON: AtomicUsize = AtomicUsize::new(NONE);

fn broken(number: usize) -> bool {
    SWITCHED_ON.load(Ordering::Relaxed) == number
}

fn main() -> ExitCode {
    let Ok(seeds) = std::env::args().nth(1).map_or(Ok(0), |word| word.parse()) else {
        eprintln!("usage: mutants [SEEDS]");
        return ExitCode::from(2);
    };
    std::panic::set_hook(Box::new(|_| {}));
    let mut escaped = 0;
    for (number, mutant) in MUTANTS.iter().enumerate() {
        let verdict = run_mutant(number, mutant);
        escaped += usize::from(verdict.is_err());
        let verdict = verdict.unwrap_or_else(|why| format!("NOT CAUGHT: {why}"));
        println!("rule {}, {}\n    {verdict}", mutant.rule, mutant.fault);
        if seeds > 0 {
            match seed::run_all(0..seeds, 1).failures.iter().min() {
                Some((seed, message)) => println!("    and in seed {seed}, {message}"),
                None => println!("    and in none of {seeds} seeds"),
            }
        }
    }
    println!("{} of {} mutants caught", MUTANTS.len() - escaped, MUTANTS.len());
    if escaped == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// The checker's objection. It leaves the mutant switched on.
fn run_mutant(number: usize, mutant: &Mutant) -> Result<String, String> {
    let (name, scenario) = scenarios::all().find(|(name, _)| *name == mutant.scenario).ok_or("no such scenario")?;
    SWITCHED_ON.store(NONE, Ordering::Relaxed);
    let intact = seed::attempt(scenario);
    SWITCHED_ON.store(number, Ordering::Relaxed);
    intact.map_err(|message| format!("{name} fails on the intact core: {message}"))?;
    match seed::attempt(scenario) {
        Err(message) if message.starts_with(check::VERDICT) && message.contains(mutant.objection) => Ok(message),
        Err(message) => Err(format!("{name} fails in another way: {message}")),
        Ok(()) => Err(format!("{name} passes")),
    }
}
