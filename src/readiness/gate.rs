//! Keeps each pod's readiness gate true to the state of its NICs.

use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::cluster::pods::Pod;
use crate::cluster::readiness::Gate;
use crate::cluster::{Cluster, Failure};
use crate::nic::NicProblem;
use crate::node::events::truncate;
use crate::node::nic_reconciler::{NicObserver, NicStatus};
use crate::text::first_few;

/// The most planes that a message names.
const NAMED: usize = 8;
/// Pods that are written to at one time. Each takes a connection.
const CONCURRENT_WRITES: usize = 8;

/// Writes one pod's gate. Its clones share a limit on concurrent writes.
#[derive(Clone)]
pub struct GateWriter {
    cluster: Cluster,
    writes: Arc<Semaphore>,
    /// The last gate that was sent, and whether the API server confirmed it.
    sent: Option<(Gate, bool)>,
}

impl GateWriter {
    pub fn new(cluster: Cluster) -> Self {
        Self { cluster, writes: Arc::new(Semaphore::new(CONCURRENT_WRITES)), sent: None }
    }
}

impl NicObserver for GateWriter {
    fn is_interested_in(&self, pod: &Pod) -> bool {
        pod.readiness.gated
    }

    /// Writes the gate if that is needed, and says whether it is now up to date.
    async fn observe(&mut self, pod: &Pod, status: &NicStatus) -> bool {
        let gate = gate(status, pod.readiness.initialized);
        // The watch may be behind, so what it shows counts only if nothing else was sent since.
        let seen = pod.readiness.gate.as_ref();
        let up_to_date = seen == Some(&gate) && self.sent.as_ref().is_none_or(|(sent, done)| *done && *sent == gate);
        if up_to_date || !pod.readiness.gated {
            return true;
        }
        let flipped = seen.is_none_or(|seen| seen.open != gate.open)
            || self.sent.as_ref().is_some_and(|(sent, _)| sent.open != gate.open);
        let _permit = self.writes.acquire().await;
        let result = self.cluster.set_gate(pod, &gate, flipped).await;
        let failed_before = self.sent.replace((gate, result.is_ok())).is_some_and(|(_, done)| !done);
        match result {
            Ok(()) => true,
            Err(error) => {
                if !failed_before && error.failure != Failure::NotFound {
                    tracing::warn!("{error}");
                }
                false
            }
        }
    }
}

/// The gate of a pod whose init containers are done, or not.
fn gate(status: &NicStatus, initialized: bool) -> Gate {
    let (open, reason, message) = match status {
        NicStatus::NoPlanes if initialized => (true, "NoPlanes", "the pod has joined no plane".into()),
        NicStatus::NoPlanes => (false, "Initializing", "the pod has joined no plane yet".into()),
        NicStatus::SandboxGone => {
            (false, "SandboxGone", "the pod's NICs went with its sandbox; `belay wait` must run again".into())
        }
        NicStatus::Unknown(cause) => (false, "CheckFailed", cause.clone()),
        NicStatus::Checked(nics, problems) if problems.is_empty() => {
            (true, "PlanesUp", join_first_few(nics.keys().cloned(), ", "))
        }
        NicStatus::Checked(nics, problems) => {
            let describe = |(plane, (problem, failure)): (&String, &(NicProblem, Option<String>))| {
                let failure = failure.as_ref().map(|cause| format!(", and cannot be repaired ({cause})"));
                problem.describe(nics, plane) + &failure.unwrap_or_default()
            };
            let cables = problems.values().all(|(problem, _)| *problem == NicProblem::NoCarrier);
            (false, if cables { "NoCarrier" } else { "NicBroken" }, join_first_few(problems.iter().map(describe), "; "))
        }
    };
    Gate { open, reason: reason.into(), message: truncate(&message) }
}

fn join_first_few(items: impl ExactSizeIterator<Item = String>, separator: &str) -> String {
    first_few(items, NAMED).collect::<Vec<_>>().join(separator)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nic::Nic;

    fn seen(planes: usize, problems: &[(&str, NicProblem, Option<&str>)]) -> Gate {
        let nic =
            |index| Nic { interface: format!("net{index}"), ips: vec![], mac: String::new(), mtu: 1500, rdma: None };
        let nics = (0..planes).map(|index| (format!("p{index}"), nic(index))).collect();
        let problems =
            problems.iter().map(|(plane, problem, failure)| (plane.to_string(), (*problem, failure.map(String::from))));
        gate(&NicStatus::Checked(nics, problems.collect()), true)
    }

    #[test]
    fn one_problem_closes_the_gate_and_the_message_names_each() {
        let unplugged = seen(2, &[("p1", NicProblem::NoCarrier, None)]);
        assert_eq!((unplugged.open, &*unplugged.reason), (false, "NoCarrier"));
        let broken = seen(2, &[("p0", NicProblem::Missing, Some("no parent")), ("p1", NicProblem::NoCarrier, None)]);
        assert_eq!((broken.open, &*broken.reason), (false, "NicBroken"));
        let message = "plane p0: net0 is missing, and cannot be repaired (no parent); plane p1: net1 has no carrier";
        assert_eq!(broken.message, message);
    }

    #[test]
    fn a_pod_without_planes_passes_once_it_is_initialized_and_one_that_cannot_be_seen_never_does() {
        assert!(gate(&NicStatus::NoPlanes, true).open && !gate(&NicStatus::NoPlanes, false).open);
        assert!(!gate(&NicStatus::SandboxGone, true).open && !gate(&NicStatus::Unknown("EIO".into()), true).open);
    }

    #[test]
    fn messages_are_bounded() {
        assert_eq!(seen(10, &[]).message, "p0, p1, p2, p3, p4, p5, p6, p7, 2 more");
        assert_eq!(seen(1, &[("p0", NicProblem::Down, Some(&"é".repeat(5000)))]).message.chars().count(), 1000);
    }
}
