//! A pod's plane addresses, computed from its primary address unless it has claimed them, and the MAC that follows.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use sha2::{Digest, Sha256};

use super::{Fault, NicError, PodInfo, parent};
use crate::config::{Config, Plane, PlaneMode, number};

/// What a pod gets on a `macvlan` or `ipvlan` plane.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Derived {
    /// One address in each of the plane's subnets, with that subnet's prefix length.
    pub addresses: Vec<IpNet>,
    /// A macvlan's MAC. An ipvlan has its parent's.
    pub mac: Option<[u8; 6]>,
}

/// Computes what `pod` gets on a plane that Belay makes. Pure: every agent finds the same.
pub fn derive(config: &Config, plane: &Plane, cluster: &str, pod: &PodInfo) -> Result<Derived, NicError> {
    let addresses = if plane.is_claimed() { claimed(plane, pod)? } else { from_primary(config, plane, &pod.ips)? };
    let first = addresses.first().filter(|_| plane.mode == PlaneMode::Macvlan);
    Ok(Derived { mac: first.map(|first| mac(cluster, &plane.name, first.addr())), addresses })
}

fn claimed(plane: &Plane, pod: &PodInfo) -> Result<Vec<IpNet>, NicError> {
    parent::has_pool(plane)?;
    let in_subnet = |subnet: &IpNet| {
        let address = pod.claimed.get(&plane.name).into_iter().flatten().find(|address| subnet.contains(*address));
        let address = address.and_then(|address| IpNet::new(*address, subnet.prefix_len()).ok());
        address.ok_or_else(|| Fault::NotYet.on(&plane.name, format!("the pod has no claim on an address in {subnet}")))
    };
    plane.subnet.iter().map(in_subnet).collect()
}

fn from_primary(config: &Config, plane: &Plane, primary: &[IpAddr]) -> Result<Vec<IpNet>, NicError> {
    let incompatible = |detail: String| Fault::Incompatible.on(&plane.name, detail);
    if primary.is_empty() {
        return Err(Fault::NotYet.on(&plane.name, "the pod's IP has not reached the API yet"));
    }
    let Some((ip, offset)) = primary.iter().find_map(|ip| Some((ip, offset(config, *ip)?))) else {
        let (ips, cidrs) = (super::list(primary), super::list(config.offset_cidrs()));
        return Err(incompatible(format!(
            "the pod's IP {ips} is outside podCIDRs ({cidrs}); add its prefix to the end of them"
        )));
    };
    let address = |subnet: &IpNet| {
        let range = plane.range_in(*subnet);
        let address = nth(range, offset).ok_or_else(|| incompatible(format!("{range} has no room for pod IP {ip}")))?;
        if address == subnet.network() || (address.is_ipv4() && address == subnet.broadcast()) {
            return Err(incompatible(format!(
                "pod IP {ip} maps to {address}, which {subnet} reserves; delete the pod so that it gets another IP"
            )));
        }
        Ok(IpNet::new(address, subnet.prefix_len()).unwrap_or(address.into()))
    };
    plane.subnet.iter().map(address).collect()
}

/// The position of `ip` in the pod CIDRs, laid end to end.
fn offset(config: &Config, ip: IpAddr) -> Option<u128> {
    let mut before = 0u128;
    for cidr in config.offset_cidrs() {
        if cidr.contains(&ip) {
            return before.checked_add(number(ip) - number(cidr.network()));
        }
        before = before.checked_add(number(cidr.hostmask()))?.checked_add(1)?;
    }
    None
}

fn nth(range: IpNet, offset: u128) -> Option<IpAddr> {
    let number = number(range.network()).checked_add(offset)?;
    let address = match range {
        IpNet::V4(_) => Ipv4Addr::from_bits(number.try_into().ok()?).into(),
        IpNet::V6(_) => Ipv6Addr::from_bits(number).into(),
    };
    range.contains(&address).then_some(address)
}

/// A locally administered unicast MAC. Running pods keep theirs through an upgrade, so this must never change.
///
/// The address's low 32 bits are added to a hash of the rest, so that two pods of an IPv4 plane never share a MAC.
fn mac(cluster: &str, plane: &str, address: IpAddr) -> [u8; 6] {
    let number = number(address);
    let hash = Sha256::digest(format!("{cluster}\0{plane}\0{:x}", number >> 32));
    let low = u32::from_be_bytes([hash[2], hash[3], hash[4], hash[5]]).wrapping_add(number as u32).to_be_bytes();
    [hash[0] & 0xfc | 0x02, hash[1], low[0], low[1], low[2], low[3]]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn derived(pod_cidrs: &str, plane: &str, cluster: &str, primary: &[&str]) -> Derived {
        let text = format!("podCIDRs: [{pod_cidrs}]\nplanes: [{{mode: macvlan, parent: eth1, {plane}}}]");
        let config = Config::parse(text.as_bytes()).unwrap();
        let pod = PodInfo { ips: primary.iter().map(|ip| ip.parse().unwrap()).collect(), ..PodInfo::default() };
        derive(&config, &config.planes[0], cluster, &pod).unwrap()
    }

    #[test]
    fn pod_cidrs_are_laid_end_to_end_in_the_range() {
        let address = |cidrs, primary: &[&str]| {
            let plane = "name: a, subnet: [172.16.0.0/12, fd00:20::/64], range: 172.20.0.0/15";
            super::super::list(derived(cidrs, plane, "c", primary).addresses)
        };
        assert_eq!(address("10.244.0.0/16", &["10.244.3.7"]), "172.20.3.7/12, fd00:20::307/64");
        assert_eq!(address("10.9.0.0/24, 10.1.0.0/16", &["10.1.3.7"]), "172.20.4.7/12, fd00:20::407/64");
        assert_eq!(
            address("fd00:10::/56, 10.244.0.0/16", &["fd00:10::9", "10.244.3.7"]),
            "172.20.3.7/12, fd00:20::307/64"
        );
    }

    #[test]
    fn the_mac_is_fixed_by_cluster_plane_and_address() {
        let mac = |cluster, name| {
            derived("10.244.0.0/16", &format!("name: {name}, subnet: 172.20.0.0/16"), cluster, &["10.244.1.2"]).mac
        };
        assert_eq!(mac("cluster", "data"), Some([0x56, 0x0a, 0xc7, 0xa1, 0xb7, 0xcb]));
        assert_ne!(mac("cluster", "data"), mac("other", "data"));
        assert_ne!(mac("cluster", "data"), mac("cluster", "rail"));
    }

    proptest! {
        #[test]
        fn two_pods_share_no_address_and_no_mac(a in 1..1280u32, step in 1..1279u32, cluster in ".{0,8}") {
            let [a, b] = [a, (a - 1 + step) % 1279 + 1].map(|n| {
                let ip = Ipv4Addr::from_bits(if n < 256 { 0x0a09_0000 + n } else { 0x0a01_0000 + n - 256 }).to_string();
                derived("10.9.0.0/24, 10.1.0.0/22", "name: a, subnet: 172.20.0.0/21", &cluster, &[&ip])
            });
            prop_assert!(a.addresses != b.addresses && a.mac != b.mac);
            prop_assert_eq!(a.mac.unwrap()[0] & 3, 2);
        }
    }
}
