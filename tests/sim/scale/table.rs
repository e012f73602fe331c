//! Markdown tables.

use std::fmt::Display;

use sim::world::{Meter, Nanos, SEC};

/// An armed node's Lease as the API server returns it, with `managedFields` and names of 40 characters.
const LEASE_BYTES: u64 = 2_500;

/// One run's figures. The columns of a table have the same rows.
pub struct Column {
    title: String,
    rows: Vec<(&'static str, String)>,
}

impl Column {
    pub fn new(title: impl Display) -> Self {
        Self { title: title.to_string(), rows: Vec::new() }
    }

    pub fn add(&mut self, label: &'static str, value: impl Display) {
        self.rows.push((label, value.to_string()));
    }

    /// Adds what the API server had to do in a cluster of this many nodes.
    pub fn add_cost(&mut self, meter: &Meter, nodes: usize) {
        let each = |total: u64| format!("{total} ({:.1})", total as f64 / nodes as f64);
        self.add("Requests (for each node)", each(meter.requests.total));
        self.add("Writes among them", each(meter.writes.total));
        self.add("Leases listed", each(meter.leases_listed));
        self.add("Their size", format!("{} MB", meter.leases_listed * LEASE_BYTES / 1_000_000));
        self.add_peaks(meter);
    }

    pub fn add_peaks(&mut self, meter: &Meter) {
        let peaks = format!("{}, {}, {}", meter.requests.peak, meter.writes.peak, meter.lists.peak);
        self.add("Most in one second: requests, writes, lists", peaks);
    }
}

pub fn print(heading: &str, columns: &[Column]) {
    let line = |label: &str, cell: &dyn Fn(&Column) -> &str| {
        println!("| {label} | {} |", columns.iter().map(cell).collect::<Vec<_>>().join(" | "));
    };
    line(heading, &|column| &column.title);
    println!("|{}", "---|".repeat(columns.len() + 1));
    for (row, (label, _)) in columns[0].rows.iter().enumerate() {
        line(label, &|column| &column.rows[row].1);
    }
    println!();
}

pub fn seconds(span: Nanos) -> String {
    format!("{:.1} s", span as f64 / SEC as f64)
}

/// The value that this percentage of `sorted` does not exceed.
pub fn percentile<T: Copy>(sorted: &[T], percent: usize) -> Option<T> {
    sorted.get((sorted.len() * percent).div_ceil(100).saturating_sub(1)).copied()
}
