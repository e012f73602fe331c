//! What an agent costs while nothing happens.

use crate::table::Column;
use sim::fleet;
use sim::world::{Nanos, SEC, Sim};

/// The longest period of anything that an agent does.
const SPAN: Nanos = 600 * SEC;

pub fn measure(sim: &mut Sim) -> Column {
    let nodes = sim.state().hosts.len();
    let meter = fleet::metered(sim, |sim| sim.run_for(SPAN));
    let rate = |total: u64| total as f64 / nodes as f64 / (SPAN / SEC) as f64;
    let (writes, lists) = (meter.writes.total, meter.lists.total);
    let mut column = Column::new(format!("{nodes} nodes"));
    column.add("Patches a second", format!("{:.4}", rate(writes)));
    column.add("Gets a second", format!("{:.4}", rate(meter.requests.total - writes - lists)));
    column.add("Lists a second", format!("{:.4}", rate(lists)));
    column.add("Leases listed a second", format!("{:.3}", rate(meter.leases_listed)));
    column.add("Packets sent a second", format!("{:.1}", rate(meter.packets)));
    column.add_peaks(&meter);
    column
}
