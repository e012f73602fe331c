//! Runs a range of seeds on every core: `soak fencing|claims FIRST COUNT`.

use std::fmt::Debug;
use std::ops::AddAssign;
use std::process::ExitCode;
use std::time::Instant;

use sim::{addresses, seed};

const BATCH: u64 = 50_000;
const MOST_FAILURES: usize = 20;

fn main() -> ExitCode {
    let numbers: Result<Vec<u64>, _> = std::env::args().skip(2).map(|word| word.parse()).collect();
    match (std::env::args().nth(1).as_deref(), numbers.as_deref()) {
        (Some(name @ "fencing"), Ok(&[first, count])) => soak(name, seed::fencing, first, count),
        (Some(name @ "claims"), Ok(&[first, count])) => soak(name, addresses::seed::claims, first, count),
        _ => {
            eprintln!("usage: soak fencing|claims FIRST COUNT");
            ExitCode::from(2)
        }
    }
}

fn soak<C>(name: &str, model: seed::Model<C>, first: u64, count: u64) -> ExitCode
where
    C: Debug + Default + Send + for<'a> AddAssign<&'a C>,
{
    // Each failure is printed below, with its seed.
    std::panic::set_hook(Box::new(|_| {}));
    let (began, end) = (Instant::now(), first.saturating_add(count));
    let (mut coverage, mut seconds) = (C::default(), 0);
    for from in (first..end).step_by(BATCH as usize) {
        let to = end.min(from.saturating_add(BATCH));
        let outcome = seed::run_all(model, from..to, MOST_FAILURES);
        for (seed, message) in &outcome.failures {
            println!("seed {seed}: {message}");
        }
        if let Some((seed, _)) = outcome.failures.first() {
            println!("FAILED. To see what happened: make replay OF={name} SEED={seed}");
            return ExitCode::FAILURE;
        }
        coverage += &outcome.coverage;
        seconds += outcome.virtual_seconds;
        println!("{} of {count} seeds passed in {:.0?}", to - first, began.elapsed());
    }
    println!("{:.1} days of cluster time reached: {coverage:#?}", seconds as f64 / 86_400.0);
    ExitCode::SUCCESS
}
