//! Breaks each rule in turn, and fails unless the checker objects: `mutants [SEEDS]`.
//!
//! With `SEEDS`, it also says which mutants that many random seeds find on their own.

// It compiles the simulator a second time, around the mutated copy, and uses only a part of both.
#![allow(dead_code, unused_imports, unfulfilled_lint_expectations)]

#[path = "../addresses/mod.rs"]
mod addresses;
#[path = "../check/mod.rs"]
mod check;
mod claim_patches;
#[path = "../config.rs"]
mod config;
mod patches;
#[path = "../plan.rs"]
mod plan;
#[path = "../scenarios/mod.rs"]
mod scenarios;
#[path = "../seed.rs"]
mod seed;
#[path = "../../../src/text.rs"]
mod text;
#[path = "../world/mod.rs"]
mod world;
include!(concat!(env!("OUT_DIR"), "/mutated.rs"));

use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering};

use self::patches::Mutant;

/// How many seeds may be tried on a mutant of claims that has no scenario.
const MOST_SEEDS: u64 = 2_000;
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
    let (mut escaped, all) = (0, patches::MUTANTS.len() + claim_patches::MUTANTS.len());
    for (number, mutant) in patches::MUTANTS.iter().chain(claim_patches::MUTANTS).enumerate() {
        let verdict = match mutant.scenario {
            claim_patches::SEEDS => search_seeds(number, mutant),
            _ => run_scenario(number, mutant),
        };
        escaped += usize::from(verdict.is_err());
        let verdict = verdict.unwrap_or_else(|why| format!("NOT CAUGHT: {why}"));
        let is_fencing = number < patches::MUTANTS.len();
        println!("{} {}, {}\n    {verdict}", if is_fencing { "rule" } else { "claims" }, mutant.rule, mutant.fault);
        if seeds > 0 {
            let failures = match is_fencing {
                true => seed::run_all(seed::fencing, 0..seeds, 1).failures,
                false => seed::run_all(addresses::seed::claims, 0..seeds, 1).failures,
            };
            match failures.iter().min() {
                Some((seed, message)) => println!("    and in seed {seed}, {message}"),
                None => println!("    and in none of {seeds} seeds"),
            }
        }
    }
    println!("{} of {all} mutants caught", all - escaped);
    if escaped == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// The first seed in which the checker objects as it should. `cargo test` runs the first seeds on the intact code.
fn search_seeds(number: usize, mutant: &Mutant) -> Result<String, String> {
    SWITCHED_ON.store(number, Ordering::Relaxed);
    let shows_it = |seed| {
        let message = seed::attempt(|| addresses::seed::claims(seed)).err()?;
        is_objection(&message, mutant).then(|| format!("in seed {seed}, {message}"))
    };
    (0..MOST_SEEDS).find_map(shows_it).ok_or(format!("none of {MOST_SEEDS} seeds shows it"))
}

fn is_objection(message: &str, mutant: &Mutant) -> bool {
    message.starts_with(check::VERDICT) && message.contains(mutant.objection)
}

/// The checker's objection. It leaves the mutant switched on.
fn run_scenario(number: usize, mutant: &Mutant) -> Result<String, String> {
    let mut all = scenarios::all().chain(addresses::scenarios::ALL.iter().copied());
    let (name, scenario) = all.find(|(name, _)| *name == mutant.scenario).ok_or("no such scenario")?;
    SWITCHED_ON.store(NONE, Ordering::Relaxed);
    let intact = seed::attempt(scenario);
    SWITCHED_ON.store(number, Ordering::Relaxed);
    intact.map_err(|message| format!("{name} fails on the intact core: {message}"))?;
    match seed::attempt(scenario) {
        Err(message) if is_objection(&message, mutant) => Ok(message),
        Err(message) => Err(format!("{name} fails in another way: {message}")),
        Ok(()) => Err(format!("{name} passes")),
    }
}
