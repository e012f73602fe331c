//! The rules for a plane's `pools` as a whole: each node has one, and each reaches the others.

use std::collections::BTreeSet;

use super::Plane;
use super::addressing::{is_link_local, overlap};

/// Whether the pools fit together, so that each can be checked alone.
pub(super) fn validate(plane: &Plane, report: &mut impl FnMut(&str, String)) -> bool {
    let Some(first) = plane.pools.first() else { return true };
    let mut valid = true;
    let mut report = |key: &str, message: String| {
        valid = false;
        report(key, message);
    };
    let own = [plane.subnet.len(), plane.range.len(), plane.gateway.len(), plane.exclude.len()];
    for (key, _) in ["subnet", "range", "gateway", "exclude"].iter().zip(own).filter(|(_, count)| *count > 0) {
        report(key, format!("a plane with `pools` takes no `{key}`; move it into each pool"));
    }
    for (index, route) in plane.routes.iter().enumerate() {
        if route.via.is_some_and(|via| !is_link_local(via)) {
            let message = "a router is on one pool's subnet only; remove `via`, and each pool uses its gateway";
            report(&format!("routes[{index}].via"), message.into());
        }
    }
    let families = |subnets: &[ipnet::IpNet]| subnets.iter().map(|net| net.addr().is_ipv4()).collect::<Vec<_>>();
    let subnets: BTreeSet<_> = plane.pools.iter().flat_map(|pool| pool.subnet.iter().take(2)).collect();
    for (index, pool) in plane.pools.iter().enumerate() {
        let mut report = |key: &str, message: String| report(&format!("pools[{index}]{key}"), message);
        if let Some(earlier) = plane.pools[..index].iter().position(|other| other.selects(&pool.node_selector)) {
            let why = format!("pools[{earlier}] takes every node that this one selects, as the first match counts");
            report("", format!("{why}; give each a nodeSelector of its own, or put this one first"));
        }
        if pool.subnet.is_empty() {
            report("", "a pool needs a subnet; add a line such as `subnet: 10.1.0.0/24`".into());
        } else if !first.subnet.is_empty() && families(&pool.subnet) != families(&first.subnet) {
            report(".subnet", "pools[0] has other address families; give all pools the same, in one order".into());
        }
        for subnet in pool.subnet.iter().take(2) {
            let is_family = |ip: std::net::IpAddr| ip.is_ipv4() == subnet.addr().is_ipv4();
            let mut others = subnets.iter().filter(|other| **other != subnet && is_family(other.addr()));
            if let Some(other) = others.clone().find(|other| overlap(other, subnet)) {
                report(".subnet", format!("{subnet} overlaps {other} of another pool; make them equal, or separate"));
            } else if let Some(other) = others.next().filter(|_| !pool.gateway.iter().copied().any(is_family)) {
                report("", format!("pods in {subnet} need a router to reach {other}; add it as `gateway`"));
            }
        }
    }
    valid
}
