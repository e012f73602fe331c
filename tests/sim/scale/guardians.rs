//! How wards are spread over guardians, and guardians over zones.

use crate::table::{Column, percentile};
use sim::fleet;
use sim::protocol::ids::listed;
use sim::world::State;

pub fn spread(title: &str, state: &State) -> Column {
    let zone = |node: usize| state.hosts[node].machine.zone;
    let (mut two_and_two, mut at_home, mut crowded, mut few) = (0, 0, 0, 0);
    for ward in (0..state.hosts.len()).filter(|node| state.hosts[*node].boot.running) {
        let zones: Vec<_> = fleet::guardians(state, ward).map(zone).collect();
        let crowds = |one| one != zone(ward) && 2 * zones.iter().filter(|other| **other == one).count() > zones.len();
        if zones.len() < 4 {
            few += 1;
        } else if zones.iter().copied().any(crowds) {
            crowded += 1;
        } else if zones.contains(&zone(ward)) {
            at_home += 1;
        } else {
            two_and_two += 1;
        }
    }
    let (loads, mut column) = (fleet::loads(state), Column::new(title));
    let wards = [0, 50, 99, 100].into_iter().filter_map(|percent| percentile(&loads, percent));
    column.add("Wards of each: least, median, p99, most", listed(wards));
    column.add("Nodes with two guardians in each other zone", two_and_two);
    column.add("With some in their own zone", at_home);
    column.add("With three or more in one other zone", crowded);
    column.add("With fewer than four", few);
    column
}
