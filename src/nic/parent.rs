//! Finds the node's NIC for a plane. Nodes differ, so a plane may name it in several ways.

use super::netlink::Netlink;
use super::observe::{Link, NetnsState};
use super::{Fault, Nic, NicError, list};
use crate::config::{Parent, Plane, PlaneMode};
use crate::sys::socket::bus_address;

/// Observes as much of the node as `planes` need. A node has a link for each pod, so names are looked up one by one.
pub(super) fn observe(netlink: &mut Netlink, planes: &[&Plane]) -> Result<NetnsState, NicError> {
    let by_name = |plane: &&Plane| match (plane.parent.first(), plane.vlan) {
        (Some(Parent::Name(name)), None) => {
            Link::named(netlink, name).ok().flatten().filter(|link| link.master.is_none())
        }
        _ => None,
    };
    match planes.iter().map(by_name).collect() {
        Some(links) => NetnsState::with_addresses(netlink, links),
        None => NetnsState::of_links(netlink),
    }
}

/// The link that serves `plane`, if it can now. Call it from the node's namespace.
pub(super) fn find<'a>(node: &'a NetnsState, plane: &Plane) -> Result<&'a Link, NicError> {
    has_pool(plane)?;
    let link = choose(node, plane, &|link| bus_address(&link.name).ok())?;
    let (name, refuse) = (&link.name, |fault: Fault, detail: String| Err(fault.on(&plane.name, detail)));
    let smallest = if plane.subnet.iter().any(|subnet| subnet.addr().is_ipv6()) { 1280 } else { 0 };
    let needed = plane.mtu.unwrap_or(smallest);
    if let Some(master) = aggregate(node, link).filter(|_| plane.mode.is_made()) {
        refuse(Fault::Parent, format!("parent {name} is a port of {0}; set `parent` to {0}", master.name))
    } else if needed > link.mtu {
        refuse(
            Fault::Parent,
            format!("it needs MTU {needed}, but parent {name} has {}; raise that on the node", link.mtu),
        )
    } else if !link.up {
        refuse(Fault::NotYet, format!("parent {name} is down; run `ip link set {name} up` on the node"))
    } else if !link.carrier {
        refuse(Fault::NotYet, format!("parent {name} has no carrier; check its cable and switch port"))
    } else {
        Ok(link)
    }
}

/// Refuses a plane that has pools, and none for this node. Its label may be yet to come.
pub(super) fn has_pool(plane: &Plane) -> Result<(), NicError> {
    let Some(first) = plane.pools.first().filter(|_| plane.subnet.is_empty()) else { return Ok(()) };
    let example = list(first.node_selector.iter().map(|(key, value)| format!("{key}={value}")));
    let fix = format!("give the Node the labels of one, such as {example}, or add a pool for it");
    Err(Fault::NoPool.on(&plane.name, format!("none of its pools selects this node; {fix}")))
}

/// The node's own NIC on `plane`. In a `host` plane it must have an address.
pub(super) fn record(node: &NetnsState, plane: &Plane) -> Result<Nic, NicError> {
    let (link, ranges) = (find(node, plane)?, plane.ranges().collect::<Vec<_>>());
    let addresses = node.addresses_in(link, &ranges);
    let ips: Vec<_> = addresses.iter().filter(|address| !address.tentative).map(|address| address.net.addr()).collect();
    let lacking = ranges.iter().find(|range| !ips.iter().any(|ip| range.contains(ip)));
    if plane.mode == PlaneMode::Host && (ips.is_empty() || lacking.is_some()) {
        let place = lacking.map(|range| format!(" in {range}")).unwrap_or_default();
        let settling = addresses.iter().any(|address| address.tentative && !address.duplicate);
        let fault = if settling { Fault::NotYet } else { Fault::Parent };
        return Err(fault.on(&plane.name, format!("the node has no address{place} on {}; give it one", link.name)));
    }
    Ok(link.record(ips))
}

fn choose<'a>(
    node: &'a NetnsState,
    plane: &Plane,
    bus: &dyn Fn(&Link) -> Option<String>,
) -> Result<&'a Link, NicError> {
    let refuse = |detail: String| Err(Fault::Parent.on(&plane.name, detail));
    let ways =
        if plane.parent.is_empty() { plane.ranges().map(Parent::Subnet).collect() } else { plane.parent.clone() };
    for way in &ways {
        let mut found = matching(node, way, bus);
        if let (Some(id), Some(base)) = (plane.vlan, found.first().copied()) {
            let on_found =
                |link: &Link| found.iter().any(|base| base.index == link.index || link.lower == Some(base.index));
            found = node.links.iter().filter(|link| link.vlan == Some(id) && on_found(link)).collect();
            if found.is_empty() {
                let command = format!("ip link add link {} name vlan{id} up type vlan id {id}", base.name);
                return refuse(format!("the node has no VLAN {id} on {}; make it, as with `{command}`", base.name));
            }
        }
        match found[..] {
            [] => {}
            [link] => return Ok(link),
            _ => {
                let names = list(found.iter().map(|link| &link.name));
                return refuse(format!("parent {way} matches several NICs ({names}); name one in `parent`"));
            }
        }
    }
    // The caller reads this, and the names of other pods' links are none of its business.
    let of_a_pod = |link: &Link| matches!(&*link.kind, "veth" | "netkit") && !link.name.starts_with("eth");
    let mut present: Vec<_> = node.links.iter().filter(|link| link.name != "lo" && !of_a_pod(link)).collect();
    present.sort_by_key(|link| !link.kind.is_empty());
    let present = list(present.iter().take(12).map(|link| &link.name));
    let more = if ways.len() > 4 { ", …" } else { "" };
    refuse(format!(
        "parent {}{more} is not on this node, which has {present}; correct `parent`",
        list(ways.iter().take(4))
    ))
}

fn matching<'a>(node: &'a NetnsState, way: &Parent, bus: &dyn Fn(&Link) -> Option<String>) -> Vec<&'a Link> {
    let links = node.links.iter();
    let mut found: Vec<_> = match way {
        Parent::Name(name) => return node.link(name).into_iter().collect(),
        Parent::Subnet(subnet) => {
            return links.filter(|link| !node.addresses_in(link, &[*subnet]).is_empty()).collect();
        }
        Parent::Mac(mac) => links.filter(|link| link.mac == mac || link.factory_mac == mac).collect(),
        Parent::Pci(pci) => links.filter(|link| link.kind.is_empty() && bus(link).as_ref() == Some(pci)).collect(),
    };
    // A VLAN or an ipvlan shares the MAC of the link below it, and a port's traffic belongs to its bond or bridge.
    let indexes: Vec<_> = found.iter().map(|link| link.index).collect();
    let stacked = |link: &Link| matches!(&*link.kind, "vlan" | "ipvlan" | "ipvtap");
    found.retain(|link| !stacked(link) || !link.lower.is_some_and(|lower| indexes.contains(&lower)));
    for link in &mut found {
        *link = std::iter::successors(Some(*link), |link| aggregate(node, link)).take(8).last().unwrap_or(link);
    }
    found.sort_by_key(|link| link.index);
    found.dedup_by_key(|link| link.index);
    found
}

/// The bond or bridge that takes all of the link's traffic.
fn aggregate<'a>(node: &'a NetnsState, link: &Link) -> Option<&'a Link> {
    node.link_at(link.master?).filter(|master| matches!(&*master.kind, "bond" | "bridge" | "team"))
}
