//! Each plane against this machine's NICs and addresses.

use ipnet::IpNet;

use super::Finding;
use crate::config::{AddressPool, Plane, PlaneMode, overlap};
use crate::nic;
use crate::sys::host;
use crate::text::first_few;

pub(super) async fn check(plane: &Plane, here: bool) -> Vec<Finding> {
    let (name, mut line, mut found) = (format!("plane {}", plane.name), describe(plane), Vec::new());
    if here
        && plane.is_claimed()
        && let Err(error) = nic::can_claim()
    {
        return vec![Finding::from_error(&name, &error.to_string(), "run this again")];
    }
    if here && plane.mode != PlaneMode::Adopt {
        // Whether a pool selects this node is for the cluster's checks to say.
        match nic::find_parent(&Plane { pools: Vec::new(), ..plane.clone() }).await {
            Ok(parent) => {
                line += &format!("; here on {} with MTU {}", parent.interface, parent.mtu);
                found = overlaps(plane, &parent.interface, &host::networks());
            }
            Err(error) => {
                let error = error.to_string();
                let error = error.strip_prefix(&format!("{name}: ")).unwrap_or(&error);
                return vec![Finding::from_error(&name, error, "look at the node's links with `ip link`")];
            }
        }
    }
    if here && plane.is_isolated() {
        let refused = nic::can_isolate().await.err();
        found.extend(refused.map(|error| Finding::from_error(&name, &error.to_string(), "run this as root")));
    }
    let summary = match plane.namespaces.is_empty() {
        true => Finding::warn(&name, line, "list the namespaces that may join in `namespaces`"),
        false => Finding::ok(&name, line),
    };
    found.insert(0, summary);
    found
}

fn overlaps(plane: &Plane, parent: &str, networks: &[(String, IpNet)]) -> Vec<Finding> {
    let (name, pools) = (format!("plane {}", plane.name), plane.address_pools());
    let subnets: Vec<_> = plane.all_pools().into_iter().flat_map(|pool| pool.subnet).collect();
    let clash = |(link, network): &(String, IpNet)| {
        if let Some(AddressPool { range, .. }) = pools.iter().find(|pool| pool.contains(network.addr())) {
            let message = format!("{range} covers this node's {} on {link}, which a pod could get", network.addr());
            return Some(Finding::fail(&name, message, keep_hosts_out(plane)));
        }
        let subnet = subnets.iter().find(|subnet| overlap(subnet, network))?;
        let message = format!("{subnet} overlaps {} on {link}, which pods would seek on {parent}", network.trunc());
        (link != parent).then(|| Finding::warn(&name, message, "choose another subnet, unless both are one network"))
    };
    networks.iter().filter(|_| plane.mode.is_made()).filter_map(clash).take(super::NAMED).collect()
}

pub(super) fn keep_hosts_out(plane: &Plane) -> String {
    let or = if plane.is_claimed() { ", or list the hosts in `exclude`" } else { "" };
    format!("set `range` to a part of the subnet that no host uses{or}")
}

/// The plane as it was read, so that a slip in the file shows.
fn describe(plane: &Plane) -> String {
    fn part(label: &str, items: impl IntoIterator<Item = impl ToString>) -> Option<String> {
        let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
        (!items.is_empty()).then(|| format!("{label} {}", items.join(" ")))
    }
    let pools = if plane.is_claimed() { plane.address_pools() } else { Vec::new() };
    let pools = pools.iter().map(|pool| format!("{} ({} addresses)", pool.range, pool.size()));
    let parts = [
        part("mode", [plane.mode]),
        part("interface", plane.named_interface()),
        part("parent", &plane.parent),
        part("vlan", plane.vlan),
        part("network", &plane.network),
        part("subnet", &plane.subnet),
        part("range", &plane.range),
        part("gateway", &plane.gateway),
        part("claimed from", first_few(pools, super::NAMED)),
        part("isolation", (plane.mode.is_made() && !plane.is_isolated()).then_some("none")),
        part("routes to", plane.routes.iter().map(|route| route.to)),
        part("mtu", plane.mtu),
        part("open to", &plane.namespaces).or(Some("closed to every pod".into())),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::super::Level;
    use super::*;
    use crate::config::Config;

    #[test]
    fn a_host_may_share_the_subnet_on_the_parent_but_never_the_range() {
        let config = "{podCIDRs: [10.244.0.0/24], planes: [{name: d, mode: macvlan, parent: eth1, subnet: 172.20.0.0/16, range: 172.20.1.0/24}]}";
        let config = Config::parse(config.as_bytes()).unwrap();
        let level = |link: &str, network: &str| {
            overlaps(&config.planes[0], "eth1", &[(link.into(), network.parse().unwrap())]).pop().map(|it| it.level)
        };
        assert_eq!(level("eth1", "172.20.0.5/16"), None);
        assert_eq!(level("eth0", "10.0.0.5/8"), None);
        assert_eq!(level("eth1", "172.20.1.5/16"), Some(Level::Fail));
        assert_eq!(level("docker0", "172.20.0.1/24"), Some(Level::Warn));
        assert_eq!(level("eth0", "172.16.0.5/12"), Some(Level::Warn));
    }

    #[test]
    fn a_host_may_be_in_any_pools_range_where_it_is_excluded() {
        let config = "planes: [{name: d, mode: macvlan, parent: eth1, pools: [{subnet: 10.1.0.0/24, exclude: 10.1.0.1-10.1.0.9}]}]";
        let plane = &Config::parse(config.as_bytes()).unwrap().planes[0];
        let found = |network: &str| overlaps(plane, "eth1", &[("eth1".into(), network.parse().unwrap())]).pop();
        assert!(found("10.1.0.9/24").is_none());
        assert!(found("10.1.0.10/24").and_then(|it| it.fix).is_some_and(|fix| fix.contains("`exclude`")));
        assert!(describe(plane).contains("claimed from 10.1.0.0/24 (245 addresses)"));
    }
}
