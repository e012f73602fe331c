//! From what was found in a pod to its readiness gate. Pure.

use std::collections::BTreeMap;

use crate::cluster::readiness::Gate;
use crate::nic::{Flaw, Nics};
use crate::node::events::bounded;
use crate::text::first_few;

/// The most planes that a message names.
const NAMED: usize = 8;

/// The state of a pod's planes.
#[derive(Debug)]
pub enum Finding {
    /// It has recorded none.
    NoPlanes,
    /// The sandbox in which they were set up is gone.
    SandboxGone,
    /// They could not be looked at, for this reason.
    Unknown(String),
    /// Its NICs, and the flaws that remain, each with the reason why a repair failed, if one did.
    Seen(Nics, BTreeMap<String, (Flaw, Option<String>)>),
}

/// The gate of a pod whose init containers are done, or not.
pub fn gate(finding: &Finding, initialized: bool) -> Gate {
    let (open, reason, message) = match finding {
        Finding::NoPlanes if initialized => (true, "NoPlanes", "the pod has joined no plane".into()),
        Finding::NoPlanes => (false, "Initializing", "the pod has joined no plane yet".into()),
        Finding::SandboxGone => {
            (false, "SandboxGone", "the pod's NICs went with its sandbox; `belay wait` must run again".into())
        }
        Finding::Unknown(cause) => (false, "CheckFailed", cause.clone()),
        Finding::Seen(nics, flaws) if flaws.is_empty() => (true, "PlanesUp", name_some(nics.keys().cloned(), ", ")),
        Finding::Seen(nics, flaws) => {
            let describe = |(plane, (flaw, failure)): (&String, &(Flaw, Option<String>))| {
                let failure = failure.as_ref().map(|cause| format!(", and cannot be repaired ({cause})"));
                describe(nics, plane, *flaw) + &failure.unwrap_or_default()
            };
            let cables = flaws.values().all(|(flaw, _)| *flaw == Flaw::NoCarrier);
            (false, if cables { "NoCarrier" } else { "NicBroken" }, name_some(flaws.iter().map(describe), "; "))
        }
    };
    Gate { open, reason: reason.into(), message: bounded(&message) }
}

/// Such as "plane data: net1 is down".
pub fn describe(nics: &Nics, plane: &str, flaw: Flaw) -> String {
    format!("plane {plane}: {} {flaw}", nics.get(plane).map_or("its NIC", |nic| &nic.interface))
}

fn name_some(items: impl ExactSizeIterator<Item = String>, separator: &str) -> String {
    first_few(items, NAMED).collect::<Vec<_>>().join(separator)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nic::Nic;

    fn seen(planes: usize, flaws: &[(&str, Flaw, Option<&str>)]) -> Gate {
        let nic = |index| Nic { interface: format!("net{index}"), ips: vec![], mac: String::new(), mtu: 1500 };
        let nics = (0..planes).map(|index| (format!("p{index}"), nic(index))).collect();
        let flaws = flaws.iter().map(|(plane, flaw, failure)| (plane.to_string(), (*flaw, failure.map(String::from))));
        gate(&Finding::Seen(nics, flaws.collect()), true)
    }

    #[test]
    fn one_flaw_closes_the_gate_and_the_message_names_each() {
        let unplugged = seen(2, &[("p1", Flaw::NoCarrier, None)]);
        assert_eq!((unplugged.open, &*unplugged.reason), (false, "NoCarrier"));
        let broken = seen(2, &[("p0", Flaw::Missing, Some("no parent")), ("p1", Flaw::NoCarrier, None)]);
        assert_eq!((broken.open, &*broken.reason), (false, "NicBroken"));
        let message = "plane p0: net0 is missing, and cannot be repaired (no parent); plane p1: net1 has no carrier";
        assert_eq!(broken.message, message);
    }

    #[test]
    fn a_pod_without_planes_passes_once_it_is_initialized_and_one_that_cannot_be_seen_never_does() {
        assert!(gate(&Finding::NoPlanes, true).open && !gate(&Finding::NoPlanes, false).open);
        assert!(!gate(&Finding::SandboxGone, true).open && !gate(&Finding::Unknown("EIO".into()), true).open);
    }

    #[test]
    fn messages_are_bounded() {
        assert_eq!(seen(10, &[]).message, "p0, p1, p2, p3, p4, p5, p6, p7, 2 more");
        assert_eq!(seen(1, &[("p0", Flaw::Down, Some(&"é".repeat(5000)))]).message.chars().count(), 1000);
    }
}
