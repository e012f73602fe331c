//! The rules that keep pods' addresses unique, and planes out of the primary network's way.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;

use ipnet::IpNet;

use super::validate::Findings;
use super::{Config, Plane, PlaneMode, Pool};

/// What the config uses, kept so that no rule has to walk all of it for each plane or route.
struct InUse<'a> {
    /// The pod CIDRs, by their first address.
    pod_cidrs: BTreeMap<IpAddr, IpNet>,
    /// Each `gateway` and `via`, with the first plane that names it.
    routers: BTreeMap<IpAddr, &'a Plane>,
    /// The ranges of the planes that have been checked so far: at most two for each pool.
    ranges: Vec<(IpNet, &'a Plane)>,
}

impl<'a> InUse<'a> {
    fn new(config: &'a Config) -> Self {
        let mut routers = BTreeMap::new();
        for plane in &config.planes {
            let gateways = plane.pools.iter().flat_map(|pool| &pool.gateway).chain(&plane.gateway);
            for router in gateways.copied().chain(plane.next_hops()) {
                routers.entry(router).or_insert(plane);
            }
        }
        let pod_cidrs = config.pod_cidrs.iter().map(|cidr| (cidr.network(), *cidr)).collect();
        Self { pod_cidrs, routers, ranges: Vec::new() }
    }

    /// One comparison is enough, because pod CIDRs that overlap each other are refused.
    fn pod_cidr_overlapping(&self, net: &IpNet) -> Option<IpNet> {
        self.pod_cidrs.range(..=net.broadcast()).next_back().map(|(_, cidr)| *cidr).filter(|cidr| overlap(cidr, net))
    }
}

pub(super) fn validate(config: &Config, found: &mut Findings) {
    for (index, cidr) in config.pod_cidrs.iter().enumerate() {
        if let Some(other) = config.pod_cidrs[..index].iter().find(|other| overlap(cidr, other)) {
            found.add(format!("podCIDRs[{index}]"), format!("{cidr} overlaps {other}; list each address once"));
        }
    }
    if config.pod_cidrs.is_empty()
        && let Some(index) = config.planes.iter().position(|plane| plane.mode.is_made() && plane.is_derived())
    {
        let fix = "add the cluster's pod prefixes at the top level, as in `podCIDRs: [10.244.0.0/16]`";
        found.add(
            format!("planes[{index}].addresses"),
            format!("addresses are derived from podCIDRs, which is missing; {fix}"),
        );
    }
    let mut in_use = InUse::new(config);
    for (index, plane) in config.planes.iter().enumerate() {
        let mut report = |key: &str, message: String| found.add(format!("planes[{index}].{key}"), message);
        let (pools, next_hops) = (plane.all_pools(), plane.next_hops());
        if !super::racks::validate(plane, &mut report) {
            continue;
        }
        let mut valid = true;
        for (index, pool) in pools.iter().enumerate() {
            let place = if plane.pools.is_empty() { String::new() } else { format!("pools[{index}].") };
            let mut report = |key: &str, message: String| report(&format!("{place}{key}"), message);
            let gateways = pool.gateway.iter().copied().map(IpNet::from).collect();
            let repeated = [("subnet", &pool.subnet), ("range", &pool.range), ("gateway", &gateways)]
                .into_iter()
                .find(|(_, nets)| nets.len() > 2 || matches!(nets[..], [a, b] if same_family(a.addr(), b.addr())));
            if let Some((key, _)) = repeated {
                report(key, "two are of one address family; keep at most one IPv4 and one IPv6".into());
                valid = false;
                continue;
            }
            if subnets(&in_use, plane, pool, &mut report) {
                ranges(config, &in_use, plane, pool, &mut report);
                if plane.is_claimed() {
                    claimable(&in_use, pool, &next_hops, &mut report);
                }
            }
            for (index, gateway) in pool.gateway.iter().enumerate() {
                off_link(pool, *gateway).into_iter().for_each(|message| report(&format!("gateway[{index}]"), message));
            }
            in_use.ranges.extend(owned(plane, pool).into_iter().map(|range| (range, plane)));
        }
        if valid {
            routes(&in_use, plane, &pools, &mut report);
        }
    }
}

/// Whether the subnets are valid, and the ranges inside them.
fn subnets(in_use: &InUse, plane: &Plane, pool: &Pool, report: &mut impl FnMut(&str, String)) -> bool {
    let mut valid = true;
    for (index, subnet) in pool.subnet.iter().enumerate() {
        let ip = subnet.addr();
        let problem = if ip.is_unspecified() || ip.is_loopback() || ip.is_multicast() || is_link_local(ip) {
            format!("{subnet} holds no usable unicast addresses; choose one such as 172.20.0.0/16 or fd00:20::/64")
        } else if let Some(cidr) = in_use.pod_cidr_overlapping(subnet).filter(|_| plane.mode != PlaneMode::Host) {
            format!("{subnet} overlaps the pod CIDR {cidr}; choose a subnet outside podCIDRs")
        } else {
            continue;
        };
        report(&format!("subnet[{index}]"), problem);
        valid = false;
    }
    for (index, range) in pool.range.iter().enumerate() {
        if !pool.subnet.iter().any(|subnet| subnet.contains(range)) {
            report(&format!("range[{index}]"), format!("{range} is not inside `subnet`; correct one of them"));
            valid = false;
        }
    }
    valid
}

fn ranges(config: &Config, in_use: &InUse, plane: &Plane, pool: &Pool, report: &mut impl FnMut(&str, String)) {
    for range in owned(plane, pool) {
        let key = if pool.range.contains(&range) { "range" } else { "subnet" };
        if let Some((theirs, other)) = in_use.ranges.iter().find(|(theirs, _)| overlap(&range, theirs)) {
            let each = if other.name == plane.name { "pool" } else { "plane" };
            report(
                key,
                format!("{range} overlaps {theirs} of plane {}; give each {each} a `range` of its own", other.name),
            );
        }
        if !plane.mode.is_made() || !plane.is_derived() {
            continue;
        }
        let needed = host_bits_needed(config);
        if u32::from(range.max_prefix_len() - range.prefix_len()) < needed {
            let fix = match u32::from(range.max_prefix_len()).checked_sub(needed) {
                Some(bits) => format!("use a /{bits} or larger, or set `addresses: claimed`"),
                None => "use an IPv6 subnet".into(),
            };
            report(key, format!("{range} is too small to hold an address for each one in podCIDRs; {fix}"));
        }
        if let Some((router, other)) = in_use.routers.range(range.network()..=range.broadcast()).next() {
            let covers = format!("{range} covers the gateway {router} of plane {}, which a pod could get", other.name);
            report(key, format!("{covers}; set `range` to a part of the subnet that leaves it out"));
        }
    }
}

fn claimable(in_use: &InUse, pool: &Pool, next_hops: &[IpAddr], report: &mut impl FnMut(&str, String)) {
    for (index, span) in pool.exclude.iter().enumerate() {
        if !pool.subnet.iter().any(|subnet| subnet.contains(span.start()) && subnet.contains(span.end())) {
            report(
                &format!("exclude[{index}]"),
                format!("{} is not inside `subnet`; correct one of them", span.start()),
            );
        }
    }
    for addresses in pool.address_pools(next_hops) {
        let range = addresses.range;
        let key = if pool.range.contains(&range) { "range" } else { "subnet" };
        let mut routers = in_use.routers.range(range.network()..=range.broadcast());
        if addresses.size() == 0 {
            report(key, format!("{range} leaves no address for a pod; widen it, or exclude less"));
        } else if let Some((router, other)) = routers.find(|(router, _)| addresses.contains(**router)) {
            let covers = format!("{range} covers the gateway {router} of plane {}, which a pod could get", other.name);
            report(key, format!("{covers}; add it to `exclude`"));
        }
    }
}

fn routes(in_use: &InUse, plane: &Plane, pools: &[Pool], report: &mut impl FnMut(&str, String)) {
    // All pools of a plane have the same families, so any one will do.
    let pool = &pools[0];
    let mut seen: HashSet<_> = pools.iter().flat_map(|pool| pool.subnet.iter().chain(&pool.range)).copied().collect();
    for (index, route) in plane.routes.iter().enumerate() {
        let to = route.to;
        let (key, message) = if to.prefix_len() == 0 {
            ("to", "a default route would take the pod's other traffic; set `gateway` instead".into())
        } else if let Some(cidr) = in_use.pod_cidr_overlapping(&to) {
            ("to", format!("{to} overlaps the pod CIDR {cidr}, and would take its traffic; narrow the route"))
        } else if !has_family(pool, to.addr()) {
            ("to", format!("the plane has no subnet in the address family of {to}; add one, or remove the route"))
        } else if !seen.insert(to) {
            ("to", format!("the plane has a route to {to} already; remove this one"))
        } else if let Some(via) = route.via.filter(|via| !same_family(*via, to.addr())) {
            ("via", format!("{via} is not in the address family of {to}; write a router that is"))
        } else if let Some(message) = route.via.and_then(|via| off_link(pool, via)) {
            ("via", message)
        } else {
            continue;
        };
        report(&format!("routes[{index}].{key}"), message);
    }
}

/// The addresses that a plane owns. Where Belay assigns none, a subnet alone owns nothing.
fn owned(plane: &Plane, pool: &Pool) -> Vec<IpNet> {
    if plane.mode.is_made() { pool.ranges().collect() } else { pool.range.clone() }
}

/// How many host bits hold the pod CIDRs, laid end to end.
fn host_bits_needed(config: &Config) -> u32 {
    let size = |cidr: IpNet| 1u128.checked_shl((cidr.max_prefix_len() - cidr.prefix_len()).into());
    let total = config.offset_cidrs().try_fold(0u128, |total, cidr| total.checked_add(size(cidr)?));
    total.and_then(u128::checked_next_power_of_two).map_or(128, u128::trailing_zeros)
}

/// An adopted NIC may bring a subnet that the config does not state.
fn has_family(pool: &Pool, ip: IpAddr) -> bool {
    pool.subnet.is_empty() || pool.subnet.iter().any(|net| same_family(net.addr(), ip))
}

fn off_link(pool: &Pool, router: IpAddr) -> Option<String> {
    let near = pool.subnet.is_empty() || is_link_local(router) || pool.subnet.iter().any(|net| net.contains(&router));
    let message = || format!("{router} is not in `subnet`; write a router's address on this network");
    (!near || !has_family(pool, router)).then(message)
}

/// Whether two prefixes have an address in common.
pub(crate) fn overlap(a: &IpNet, b: &IpNet) -> bool {
    a.contains(b) || b.contains(a)
}

fn same_family(a: IpAddr, b: IpAddr) -> bool {
    a.is_ipv4() == b.is_ipv4()
}

pub(super) fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}
