//! Taking measurements, and setting them out as Markdown.

use std::fs;
use std::time::{Duration, SystemTime};

use lab::Process;

/// Several measurements of one thing.
#[derive(Clone, Debug)]
pub struct Sample(Vec<f64>);

impl FromIterator<f64> for Sample {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        let mut values = Vec::from_iter(values);
        assert!(!values.is_empty(), "nothing was measured");
        values.sort_by(f64::total_cmp);
        Self(values)
    }
}

impl Sample {
    pub fn of<T>(runs: &[T], value: impl Fn(&T) -> f64) -> Self {
        runs.iter().map(value).collect()
    }

    /// Of an even number, the upper of the middle two.
    pub fn median(&self) -> f64 {
        self.0[self.0.len() / 2]
    }

    pub fn worst(&self) -> f64 {
        self.0[self.0.len() - 1]
    }

    /// The median, and the worst in brackets.
    pub fn show(&self, decimals: usize, unit: &str) -> String {
        format!("{:.decimals$} ({:.decimals$}) {unit}", self.median(), self.worst()).trim_end().into()
    }
}

/// A Markdown table. The cells of `head` and of each row are joined by ` | `.
pub fn table(head: &str, rows: impl IntoIterator<Item = String>) -> String {
    let rows: String = rows.into_iter().map(|row| format!("| {row} |\n")).collect();
    format!("| {head} |\n|{}\n{rows}", "---|".repeat(head.split('|').count()))
}

/// The seconds from `start` to `end`, negative if `end` came first.
pub fn seconds(start: SystemTime, end: SystemTime) -> f64 {
    end.duration_since(start).map_or_else(|early| -early.duration().as_secs_f64(), |span| span.as_secs_f64())
}

/// The CPU time of a process so far, with that of its ended threads.
pub fn cpu(process: Process) -> Duration {
    nix::time::clock_getcpuclockid(process.pid).and_then(|clock| clock.now()).expect("the process has ended").into()
}

/// A size in a process's status, such as `VmRSS`, in MiB.
pub fn mebibytes(process: Process, field: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{}/status", process.pid)).expect("the process has ended");
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap();
    line.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.0
}

/// The sum of those series of a Prometheus metric whose labels contain `label`.
pub fn metric(metrics: &str, name: &str, label: &str) -> f64 {
    let series = metrics.lines().filter_map(|line| line.strip_prefix(name)?.rsplit_once(' '));
    let wanted = series.filter(|(labels, _)| (labels.is_empty() || labels.starts_with('{')) && labels.contains(label));
    wanted.map(|(_, value)| value.parse::<f64>().unwrap()).sum()
}

/// The API server's count of the requests from ServiceAccounts, which in a lab are Belay's agents. Those of fencing
/// have schemas of their own.
pub fn agents_requests(metrics: &str) -> f64 {
    let schemas = [r#"flow_schema="service-accounts""#, r#"flow_schema="belay-"#];
    schemas.iter().map(|schema| metric(metrics, "apiserver_flowcontrol_dispatched_requests_total", schema)).sum()
}
