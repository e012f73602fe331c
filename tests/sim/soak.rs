//! Runs a range of seeds on every core: `soak FIRST COUNT`.

use std::process::ExitCode;
use std::time::Instant;

use sim::{seed, world};

const BATCH: u64 = 50_000;
const MOST_FAILURES: usize = 20;

fn main() -> ExitCode {
    let numbers: Result<Vec<u64>, _> = std::env::args().skip(1).map(|word| word.parse()).collect();
    let Ok(&[first, count]) = numbers.as_deref() else {
        eprintln!("usage: soak FIRST COUNT");
        return ExitCode::from(2);
    };
    // Each failure is printed below, with its seed.
    std::panic::set_hook(Box::new(|_| {}));
    let (began, end) = (Instant::now(), first.saturating_add(count));
    let (mut coverage, mut seconds) = (world::Coverage::default(), 0);
    for from in (first..end).step_by(BATCH as usize) {
        let to = end.min(from.saturating_add(BATCH));
        let outcome = seed::run_all(from..to, MOST_FAILURES);
        for (seed, message) in &outcome.failures {
            println!("seed {seed}: {message}");
        }
        if let Some((seed, _)) = outcome.failures.first() {
            println!("FAILED. To see what happened: make replay SEED={seed}");
            return ExitCode::FAILURE;
        }
        coverage += &outcome.coverage;
        seconds += outcome.virtual_seconds;
        println!("{} of {count} seeds passed in {:.0?}", to - first, began.elapsed());
    }
    println!("{:.1} days of cluster time reached: {coverage:#?}", seconds as f64 / 86_400.0);
    ExitCode::SUCCESS
}
