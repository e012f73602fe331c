//! The faults that show in a group's records alone. Pure.

use std::collections::HashMap;

use super::{Fault, Nic, NicError, PodNics};
use crate::config::{Config, PlaneMode};

/// Finds two `members` with one address, or with different MTUs, on one of `planes`. Pure, and linear in the group.
pub fn check_group<'a>(
    config: &Config,
    planes: &[String],
    members: impl IntoIterator<Item = PodNics<'a>>,
) -> Result<(), NicError> {
    let members: Vec<_> = members.into_iter().collect();
    for plane in planes {
        let shares_node_nic = config.plane(plane).is_some_and(|plane| plane.mode == PlaneMode::Host);
        let (mut first, mut holders) = (None, HashMap::new());
        for (pod, nic) in members.iter().filter_map(|member| Some((member.pod, member.nics.get(plane)?))) {
            same_mtu(plane, *first.get_or_insert((pod, nic)), (pod, nic))?;
            for ip in &nic.ips {
                if let Some((other, mac)) = holders.insert(ip, (pod, &nic.mac))
                    && other != pod
                    && !(shares_node_nic && *mac == nic.mac)
                {
                    let fix = "its IPAM must be cluster-wide, or have a range for each node";
                    return Err(Fault::DuplicateAddress
                        .on(plane, format!("duplicate address: {other} and {pod} both have {ip}; {fix}")));
                }
            }
        }
    }
    Ok(())
}

pub(super) fn same_mtu(plane: &str, (a, a_nic): (&str, &Nic), (b, b_nic): (&str, &Nic)) -> Result<(), NicError> {
    if a_nic.mtu == b_nic.mtu {
        return Ok(());
    }
    let fix = "give their NICs, or their nodes' parents, one MTU";
    Err(Fault::MtuMismatch.on(plane, format!("MTU mismatch: {a} has {} and {b} has {}; {fix}", a_nic.mtu, b_nic.mtu)))
}
