//! The table in `docs/protocol.md` names, for each rule, functions that exist and exactly the mutants that break it.

#[allow(dead_code, reason = "only each mutant's rule and fault matter here")]
#[path = "../mutants/patches.rs"]
mod patches;

use std::fs;
use std::path::Path;

const PAGE: &str = include_str!("../../../docs/protocol.md");

/// The rule, the functions and the mutants of each row.
fn rows() -> Vec<[&'static str; 3]> {
    let table = PAGE.lines().skip_while(|line| !line.starts_with("| Rule | Kept by")).skip(2);
    let cells = |line: &'static str| Vec::from_iter(line.trim_matches('|').split('|').map(str::trim));
    table.take_while(|line| line.starts_with('|')).map(|line| cells(line).try_into().unwrap()).collect()
}

#[test]
fn every_rule_has_a_row() {
    let stated = PAGE.lines().filter_map(|line| Some(line.strip_prefix("- **")?.split_once(".** ")?.0));
    let rules: Vec<_> = stated.filter(|rule| rule.len() <= 3).collect();
    assert!(!rules.is_empty());
    assert_eq!(Vec::from_iter(rows().iter().map(|[rule, ..]| *rule)), rules);
}

#[test]
fn each_row_names_functions_that_exist() {
    let protocol = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../src/protocol");
    for [rule, kept_by, _] in rows() {
        let (mut source, mut functions) = (String::new(), 0);
        for name in kept_by.split('`').skip(1).step_by(2) {
            if name.ends_with(".rs") {
                source = fs::read_to_string(protocol.join(name)).unwrap_or_else(|error| panic!("{name}: {error}"));
            } else {
                assert!(source.contains(&format!("fn {name}(")), "rule {rule}: there is no function {name}");
                functions += 1;
            }
        }
        assert!(functions > 0, "rule {rule} names no function");
    }
}

#[test]
fn each_row_lists_the_mutants_of_its_rule() {
    let listed = rows().into_iter().flat_map(|[rule, _, faults]| faults.split("; ").map(move |fault| (rule, fault)));
    let mutants = patches::MUTANTS.iter().map(|mutant| (mutant.rule, mutant.fault));
    assert_eq!(Vec::from_iter(listed), Vec::from_iter(mutants));
}
