//! The fixed set of seeds, and checks on the simulator itself.

mod claims;
mod rule_table;
mod scale;

use crate::world::Seen;
use crate::{scenarios, seed};

const FIXED_SEEDS: u64 = 1_000;

#[test]
fn the_fixed_seeds_pass_and_reach_every_kind_of_event() {
    let outcome = seed::run_all(seed::fencing, 0..FIXED_SEEDS, 5);
    assert!(outcome.failures.is_empty(), "see one with `make replay SEED=N`: {:#?}", outcome.failures);
    let missed: Vec<_> = Seen::ALL.iter().filter(|seen| outcome.coverage[**seen] == 0).collect();
    assert!(missed.is_empty(), "no seed reaches {missed:?}");
    println!("{} s of cluster time reached {:#?}", outcome.virtual_seconds, outcome.coverage);
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..10 {
        let [first, second] = [seed::run(seed), seed::run(seed)];
        let (first, second) = (first.state(), second.state());
        assert_eq!((first.now, &first.coverage, &first.events), (second.now, &second.coverage, &second.events));
    }
}

#[test]
fn every_scenario_has_a_name_of_its_own() {
    let names: std::collections::BTreeSet<_> = scenarios::all().map(|(name, _)| name).collect();
    assert_eq!(names.len(), scenarios::all().count());
}
