//! The pod annotation in which an agent tells other agents about one of its pods.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

pub use crate::cluster::pods::MEMBER_ANNOTATION as ANNOTATION;
use crate::cluster::pods::Pod;
use crate::nic::Nics;

const VERSION: u32 = 1;

/// Says that a pod has called, what it was given, and whether it was let go.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodRecord {
    version: u32,
    uid: String,
    /// The network namespace that holds `planes`. Only the pod's own agent can check it.
    pub sandbox: String,
    /// The sandbox's primary addresses, by which other agents tell it from an earlier one.
    pub ips: Vec<IpAddr>,
    pub planes: Nics,
    /// The digest with which the pod passed the barrier.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub released: Option<String>,
    /// The request with which it called, from which `belay groups` finds its group.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<serde_json::Value>,
    /// Whether it has called with `belay run`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub runs: bool,
    /// Whether it runs under `--min`, and its last probes of its planes have failed.
    #[serde(default, rename = "cutOff", skip_serializing_if = "std::ops::Not::not")]
    pub cut_off: bool,
    /// Whether the node has restarted since, which `ips` cannot show if the pod keeps its address.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stale: bool,
}

impl PodRecord {
    pub fn new(pod: &Pod, sandbox: &str) -> Self {
        let (uid, ips) = (pod.uid.clone(), pod.ips.clone());
        Self {
            version: VERSION,
            uid,
            sandbox: sandbox.to_owned(),
            ips,
            planes: Nics::new(),
            released: None,
            request: None,
            runs: false,
            cut_off: false,
            stale: false,
        }
    }

    /// The pod's record, unless it is unreadable, a copy from another pod, or left from an earlier sandbox.
    pub fn of(pod: &Pod) -> Option<Self> {
        let record = Self::last_of(pod)?;
        // A pod that has ended may have lost its addresses.
        let current = record.ips.first() == pod.ips.first() || (pod.ips.is_empty() && pod.stage.is_final());
        (current && !record.stale).then_some(record)
    }

    /// The same, but it may be from an earlier sandbox.
    pub fn last_of(pod: &Pod) -> Option<Self> {
        let record: Self = serde_json::from_str(pod.annotations.get(ANNOTATION)?).ok()?;
        let whole = !record.ips.is_empty() && record.planes.values().all(|nic| !nic.ips.is_empty());
        (record.version == VERSION && record.uid == pod.uid && whole).then_some(record)
    }

    /// Whether this says all that `earlier` said about the NICs and about `belay run`.
    pub fn covers(&self, earlier: &Self) -> bool {
        let same_nics = earlier.planes.iter().all(|(plane, nic)| self.planes.get(plane) == Some(nic));
        self.sandbox == earlier.sandbox && self.ips == earlier.ips && same_nics && (self.runs || !earlier.runs)
    }

    pub fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn the_annotation_of_version_1_stays_as_it_is() {
        let nic = json!({"interface": "data", "ips": ["172.20.1.2"], "mac": "02:00:00:00:00:01", "mtu": 1500});
        let golden = json!({
            "version": 1, "uid": "u", "sandbox": "s", "ips": ["10.244.1.2"], "planes": {"data": nic}, "released": "d",
        });
        let read = |key: &str, value: Value| {
            let mut record = golden.clone();
            record[key] = value;
            let annotations = [("belay.dev/member".into(), record.to_string())].into();
            let pod = Pod { uid: "u".into(), ips: vec![[10, 244, 1, 2].into()], annotations, ..Pod::default() };
            PodRecord::of(&pod).map(|record| record.to_json())
        };
        assert_eq!(read("later", json!(1)), Some(golden.to_string()));
        let mut with_rdma = golden["planes"].clone();
        with_rdma["data"]["rdma"] = json!({"device": "mlx5_0", "port": 1, "gidIndex": 3, "deviceFile": "/dev/x"});
        assert!(read("planes", with_rdma.clone()).unwrap().contains(&with_rdma.to_string()));
        assert_eq!(read("stale", json!(true)), None);
        assert_eq!(read("version", json!(2)), None);
    }
}
