//! The config's prefixes against the addresses that the cluster uses. Pure.

use std::net::IpAddr;

use ipnet::IpNet;

use super::planes::keep_hosts_out;
use super::{Finding, some_of};
use crate::cluster::node_list::ListedNode;
use crate::config::{Config, Plane, overlap};

const CHECK: &str = "addresses";

pub(super) fn check(config: &Config, members: &[ListedNode], services: &[IpAddr]) -> Vec<Finding> {
    let made: Vec<_> = config.planes.iter().filter(|plane| plane.mode.is_made()).collect();
    if made.is_empty() {
        return Vec::new();
    }
    let mut found = Vec::from_iter(pod_cidrs(config, members).filter(|_| made.iter().any(|plane| plane.is_derived())));
    for plane in made {
        let (pools, subnets) = (plane.address_pools(), plane.all_pools().into_iter().flat_map(|pool| pool.subnet));
        let subnets: Vec<_> = subnets.collect();
        let all = members.iter().flat_map(|it| it.node.addresses.iter().map(|ip| (&it.node.name, ip)));
        let covered = all.filter(|(_, ip)| pools.iter().any(|pool| pool.contains(**ip)));
        let covered: Vec<_> = covered.map(|(node, ip)| format!("{node} ({ip})")).collect();
        if !covered.is_empty() {
            let message = format!("plane {} could give a pod the address of {}", plane.name, some_of(&covered));
            found.push(Finding::fail(CHECK, message, keep_hosts_out(plane)));
        }
        found.extend(takes_pod_traffic(plane, &subnets, members));
        let has_pool = |node: &ListedNode| plane.pools.iter().any(|pool| pool.selects(&node.labels));
        let left_out = members.iter().filter(|node| !plane.pools.is_empty() && !has_pool(node));
        let left_out: Vec<_> = left_out.map(|it| &it.node.name).collect();
        if !left_out.is_empty() {
            let message = format!("no pool of plane {} selects {}", plane.name, some_of(&left_out));
            found.push(Finding::warn(CHECK, message, "label those Nodes or add a pool, if pods should join it there"));
        }
        if let Some(ip) = services.iter().find(|ip| subnets.iter().any(|subnet| subnet.contains(*ip))) {
            let message = format!("the subnet of plane {} covers the Service address {ip}", plane.name);
            found.push(Finding::fail(CHECK, message, "choose a subnet outside the cluster's Service range"));
        }
    }
    if found.is_empty() {
        let derives = config.planes.iter().any(|plane| plane.is_derived());
        let first = if derives { "podCIDRs holds every Node's prefix, and " } else { "" };
        found.push(Finding::ok(CHECK, format!("{first}no plane covers a node or the Service kubernetes")));
    }
    found
}

/// Only a warning, because some CNI plugins ignore `spec.podCIDRs`.
fn pod_cidrs(config: &Config, members: &[ListedNode]) -> Option<Finding> {
    let ours: Vec<_> = config.offset_cidrs().collect();
    let merged = IpNet::aggregate(&ours);
    let outside = members.iter().filter(|member| {
        !member.pod_cidrs.is_empty() && !member.pod_cidrs.iter().any(|cidr| merged.iter().any(|it| it.contains(cidr)))
    });
    let outside: Vec<_> = outside.map(|it| format!("{} ({})", it.node.name, it.pod_cidrs[0])).collect();
    (!outside.is_empty()).then(|| {
        let message = format!("podCIDRs leaves out the pods of {}, which could join no plane", some_of(&outside));
        Finding::warn(CHECK, message, "add their prefix at the end of podCIDRs, unless the CNI plugin uses another")
    })
}

/// A config need not have `podCIDRs`, and then only the Nodes show this. A warning, for the same reason.
fn takes_pod_traffic(plane: &Plane, subnets: &[IpNet], members: &[ListedNode]) -> Option<Finding> {
    let routed: Vec<_> = subnets.iter().chain(plane.routes.iter().map(|route| &route.to)).collect();
    let all = members.iter().flat_map(|it| it.pod_cidrs.iter().map(|cidr| (&it.node.name, cidr)));
    let taken = all.filter(|(_, cidr)| routed.iter().any(|net| overlap(net, cidr)));
    let taken: Vec<_> = taken.map(|(node, cidr)| format!("{node} ({cidr})")).collect();
    (!taken.is_empty()).then(|| {
        let message = format!("plane {} would take the traffic for the pods of {}", plane.name, some_of(&taken));
        Finding::warn(CHECK, message, "keep its subnets and routes out of the pod network")
    })
}

#[cfg(test)]
mod tests {
    use super::super::Level;
    use super::*;
    use crate::fencing::fleet::tests::member;

    fn levels(pods: &str, node: &str, service: &str) -> Vec<Level> {
        let config = "{podCIDRs: [10.244.0.0/17, 10.244.128.0/17], planes: [{name: d, mode: macvlan, parent: eth1, subnet: 172.20.0.0/16}]}";
        let mut member = member("a", &[], serde_json::Value::Null);
        (member.pod_cidrs, member.node.addresses) = (vec![pods.parse().unwrap()], vec![node.parse().unwrap()]);
        let found = check(&Config::parse(config.as_bytes()).unwrap(), &[member], &[service.parse().unwrap()]);
        found.iter().map(|finding| finding.level).collect()
    }

    #[test]
    fn planes_must_keep_clear_of_nodes_and_services_and_pods_lie_in_pod_cidrs() {
        assert_eq!(levels("10.244.0.0/16", "10.0.0.1", "10.96.0.1"), [Level::Ok]);
        assert_eq!(levels("10.245.1.0/24", "10.0.0.1", "10.96.0.1"), [Level::Warn]);
        assert_eq!(levels("10.244.1.0/24", "172.20.0.9", "172.20.0.1"), [Level::Fail, Level::Fail]);
        assert_eq!(levels("172.20.7.0/24", "10.0.0.1", "10.96.0.1"), [Level::Warn, Level::Warn]);
    }
}
