//! What NCCL and UCX are told about a pod's RDMA devices.

use ipnet::IpNet;

use super::environment::Fallback;
use super::{Peer, Table};
use crate::nic::{Nics, Rdma};

const NCCL_DEVICES: &str = "NCCL_IB_HCA";
const NCCL_INDEX: &str = "NCCL_IB_GID_INDEX";
const NCCL_FAMILY: &str = "NCCL_IB_ADDR_FAMILY";
const NCCL_RANGE: &str = "NCCL_IB_ADDR_RANGE";
const NCCL_VERSION: &str = "NCCL_IB_ROCE_VERSION_NUM";
const UCX_DEVICES: &str = "UCX_NET_DEVICES";
const UCX_INDEX: &str = "UCX_IB_GID_INDEX";
const UCX_SUBNETS: &str = "UCX_IB_ROCE_SUBNETS";

/// Each setting in the order of filling in, with those that rule it out. Belay's GID is right only for Belay's devices,
/// NCCL's index overrides its other ways to choose a GID, and UCX refuses an index together with subnets.
const SETTINGS: [(&str, &[&str]); 8] = [
    (NCCL_INDEX, &[NCCL_DEVICES, NCCL_FAMILY, NCCL_RANGE, NCCL_VERSION]),
    (NCCL_FAMILY, &[NCCL_DEVICES, NCCL_INDEX, NCCL_RANGE]),
    (NCCL_RANGE, &[]),
    (NCCL_VERSION, &[]),
    (NCCL_DEVICES, &[]),
    (UCX_INDEX, &[UCX_DEVICES, UCX_SUBNETS]),
    (UCX_SUBNETS, &[UCX_DEVICES, UCX_INDEX]),
    (UCX_DEVICES, &[]),
];

/// The settings of the pod `me`, or of a caller that has no rank.
pub(super) fn settings(table: &Table, me: Option<&Peer>) -> Vec<(&'static str, Option<Fallback>)> {
    let nics = me.map(|peer| &peer.planes).or(table.own.as_ref());
    let (mut values, files) = nics.and_then(|nics| values_for(&table.planes, nics)).unwrap_or_default();
    // Launchers pass their own `NCCL_` and `UCX_` variables to all ranks, some of them unasked.
    if me.is_none_or(|peer| peer.task.as_deref() == Some("launcher")) {
        for peer in &table.peers {
            let (theirs, _) = values_for(&table.planes, &peer.planes).unwrap_or_default();
            let same_devices = values.first() == theirs.first();
            values.retain(|value| same_devices && theirs.contains(value));
        }
    }
    let fallback = |name: &str, unless| {
        let (_, text) = values.iter().find(|(known, _)| *known == name)?;
        Some(Fallback::TextIf { text: text.clone(), unless, files: files.clone() })
    };
    SETTINGS.into_iter().map(|(name, unless)| (name, fallback(name, unless))).collect()
}

type Values = Vec<(&'static str, String)>;

/// The values for one pod, with NCCL's devices first, and the device files without which they would do harm.
fn values_for(planes: &[String], nics: &Nics) -> Option<(Values, Vec<String>)> {
    let nics: Vec<_> = planes.iter().filter_map(|plane| nics.get(plane)).collect();
    // Both libraries use one GID on a port. Of two planes that share one, the first gives it.
    let mut ports: Vec<(&Rdma, IpNet)> = Vec::new();
    for (rdma, ip) in nics.iter().filter_map(|nic| nic.rdma.as_ref().zip(nic.ips.first())) {
        if !ports.iter().any(|(known, _)| (&known.device, known.port) == (&rdma.device, rdma.port)) {
            ports.push((rdma, IpNet::from(*ip)));
        }
    }
    let index = ports.first()?.0.gid_index;
    // NCCL cannot use InfiniBand and RoCE together, and only the user knows which is meant.
    if ports.iter().any(|(rdma, _)| rdma.gid_index.is_some() != index.is_some()) {
        return None;
    }
    let files = ports.iter().map(|(rdma, _)| rdma.device_file.clone()).collect::<Option<_>>()?;
    let devices = commas(ports.iter().map(|(rdma, _)| format!("{}:{}", rdma.device, rdma.port)));
    let interfaces = commas(nics.iter().map(|nic| nic.interface.clone()));
    // Without the `=`, `mlx5_1` would mean `mlx5_10` too. Without the interfaces, UCX could not fall back on TCP.
    let mut values = vec![(NCCL_DEVICES, format!("={devices}")), (UCX_DEVICES, format!("{devices},{interfaces}"))];
    let Some(index) = index else { return Some((values, files)) };
    if ports.iter().all(|(rdma, _)| rdma.gid_index == Some(index)) {
        values.extend([NCCL_INDEX, UCX_INDEX].map(|name| (name, index.to_string())));
    } else {
        values.push((UCX_SUBNETS, commas(ports.iter().map(|(_, address)| address.to_string()))));
    }
    // Where it has no index, NCCL looks for an IPv4 address.
    if ports.iter().all(|(_, address)| address.addr().is_ipv6()) {
        values.push((NCCL_FAMILY, "AF_INET6".into()));
    }
    Some((values, files))
}

fn commas(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(",")
}
