//! Counts of the restarts that this agent has opened, so that each restart is counted once in a cluster.

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::Cause;
use super::record::CauseKind;

/// The restarts of groups whose lowest rank is on this node, since the agent started.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RestartStats {
    /// How many there were, for each kind of cause.
    pub causes: BTreeMap<CauseKind, u64>,
    /// The seconds that they took together, each from the end of one generation to the start of the next.
    pub recovery_seconds: f64,
    /// Upper bounds in seconds, each with the number of recoveries between the bound before and it.
    pub recovery_buckets: Vec<(f64, u64)>,
}

impl Default for RestartStats {
    fn default() -> Self {
        let causes = [CauseKind::Program, CauseKind::Pod, CauseKind::Node, CauseKind::Size].map(|kind| (kind, 0));
        let bounds = [0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 1800.0, f64::MAX];
        Self { causes: causes.into(), recovery_seconds: 0.0, recovery_buckets: bounds.map(|bound| (bound, 0)).into() }
    }
}

impl RestartStats {
    pub(super) fn count(&mut self, cause: &Cause, now: SystemTime) {
        let took = humantime::parse_rfc3339(&cause.at).ok().and_then(|at| now.duration_since(at).ok());
        let seconds = took.unwrap_or_default().as_secs_f64();
        *self.causes.entry(cause.kind).or_default() += 1;
        self.recovery_seconds += seconds;
        self.recovery_buckets
            .iter_mut()
            .filter(|(bound, _)| seconds <= *bound)
            .take(1)
            .for_each(|(_, count)| *count += 1);
    }
}
