//! The fixed seeds of claimed addresses.

use crate::addresses::Seen;
use crate::addresses::seed::claims;
use crate::seed::run_all;

const FIXED_SEEDS: u64 = 500;

#[test]
fn the_fixed_seeds_pass_and_reach_every_kind_of_event() {
    let outcome = run_all(claims, 0..FIXED_SEEDS, 5);
    assert!(outcome.failures.is_empty(), "see one with `make replay OF=claims SEED=N`: {:#?}", outcome.failures);
    let missed: Vec<_> = Seen::ALL.iter().filter(|seen| outcome.coverage[**seen] == 0).collect();
    assert!(missed.is_empty(), "no seed reaches {missed:?}");
    println!("{} s of cluster time reached {:#?}", outcome.virtual_seconds, outcome.coverage);
}

#[test]
fn a_seed_replays_exactly() {
    (0..10).for_each(|seed| assert_eq!(claims(seed), claims(seed)));
}
