//! From what a pod's namespace holds and what it should, to the steps between them. Pure.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;

use super::observe::{Link, MAIN_TABLE, NetnsState, Route, Rule, default_prefix};
use super::{Fault, Nic, NicError};
use crate::config::{Plane, PlaneMode, Pool};

/// Belay's tables count up from here. The `sbr` plugin's count up from 100.
const FIRST_TABLE: u32 = 1000;

/// The NIC that a pod should have on one plane.
pub(super) struct DesiredNic<'a> {
    pub plane: &'a Plane,
    /// The link as it should be. If Belay is to make it, it is `ours`, and `lower` is its parent on the node.
    pub link: Link,
    pub addresses: Vec<IpNet>,
}

/// One change to the link that a plan is about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Step {
    CreateLink,
    DeleteLink,
    SetMtu {
        from: u32,
        to: u32,
    },
    SetUp(bool),
    /// Names the sandbox in the link's alias, by which [`super::remove_claimed`] knows it.
    SetAlias,
    /// Sets `/proc/sys/net/<family>/conf/<link>/<key>`, unless it has that value.
    Sysctl {
        family: &'static str,
        key: &'static str,
        value: i32,
    },
    /// Sets `arp_ignore` under `all` from 0 to 1, or back.
    OwnArpOnly(bool),
    AddAddress(IpNet),
    DeleteAddress(IpNet),
    /// The route's own `link` is ignored, since a link has no index before it is made.
    AddRoute(Route),
    DeleteRoute(Route),
    AddRule {
        from: IpAddr,
        table: u32,
    },
    DeleteRule {
        from: IpAddr,
        table: u32,
    },
}

/// The steps for each of `desired`, in order.
pub(super) fn plan(state: &NetnsState, desired: &[DesiredNic]) -> Result<Vec<Vec<Step>>, NicError> {
    let taken = |id: &u32| {
        state.rules.iter().any(|rule| rule.table == *id) || state.routes.iter().any(|route| route.table == *id)
    };
    let mut free = (FIRST_TABLE..).filter(|id| !taken(id));
    let mut plans = Vec::new();
    for (index, nic) in desired.iter().enumerate() {
        if let Some(other) = desired[..index].iter().find(|other| other.link.name == nic.link.name) {
            let detail = format!("plane {} uses {} too; ask for only one of them", other.plane.name, nic.link.name);
            return Err(Fault::Incompatible.on(&nic.plane.name, detail));
        }
        let present = state.link(&nic.link.name);
        let mut steps = link_steps(state, nic, present)?;
        let own_table = state.rules.iter().find(|rule| rule.ours && nic.ips().any(|ip| selects(rule, ip)));
        let own_table = own_table.map(|rule| rule.table).or_else(|| free.next()).unwrap_or(FIRST_TABLE);
        for ipv4 in [true, false] {
            let family: Vec<_> = nic.addresses.iter().copied().filter(|net| net.addr().is_ipv4() == ipv4).collect();
            routing_steps(state, nic.plane, present, &family, own_table, &mut steps);
        }
        plans.push(steps);
    }
    Ok(plans)
}

/// The steps that take away what Belay added for `nic`.
pub(super) fn teardown(state: &NetnsState, nic: &Nic) -> Vec<Step> {
    let ours = state.rules.iter().filter(|rule| rule.ours);
    let rules = ours.filter_map(|rule| Some((nic.ips.iter().find(|ip| selects(rule, **ip))?, rule.table)));
    let mut steps: Vec<_> = rules.map(|(ip, table)| Step::DeleteRule { from: *ip, table }).collect();
    match state.link(&nic.interface) {
        Some(link) if link.ours => steps.push(Step::DeleteLink),
        Some(link) => {
            let routes = state.routes.iter().filter(|route| route.ours && route.link == link.index);
            steps.extend(routes.copied().map(Step::DeleteRoute));
        }
        None => {}
    }
    steps
}

impl DesiredNic<'_> {
    pub fn ips(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses.iter().map(IpNet::addr)
    }
}

fn link_steps(state: &NetnsState, nic: &DesiredNic, present: Option<&Link>) -> Result<Vec<Step>, NicError> {
    let (name, mut steps) = (&nic.link.name, Vec::new());
    let sysctl = |family, key, value| Step::Sysctl { family, key, value };
    // With several NICs on one subnet, each must answer and ask for its own address alone, and take replies that the
    // main table would have routed over another. The kernel uses the larger of these values and those under `all`.
    // Any other NIC of the pod may be on the same segment, and would answer for this one's address too.
    let shared_subnet = [
        sysctl("ipv4", "arp_ignore", 1),
        sysctl("ipv4", "arp_announce", 2),
        sysctl("ipv4", "rp_filter", 2),
        Step::OwnArpOnly(true),
    ];
    if !nic.link.ours {
        return Ok(shared_subnet.into());
    }
    let held: Vec<_> = present.iter().flat_map(|link| state.addresses_of(link)).map(|address| address.net).collect();
    match present {
        None => steps.push(Step::CreateLink),
        Some(link) if !link.ours => {
            let fix = "set `interface` to a free name, or use mode adopt";
            return Err(
                Fault::Incompatible.on(&nic.plane.name, format!("the pod has a link called {name} already; {fix}"))
            );
        }
        Some(link) => {
            let readdressed = !held.is_empty() && !nic.addresses.iter().any(|net| held.contains(net));
            if link.kind != nic.link.kind || readdressed || (link.kind == "macvlan" && link.mac != nic.link.mac) {
                let detail =
                    format!("{name} was set up from a different config; delete the pod so that it starts anew");
                return Err(Fault::Incompatible.on(&nic.plane.name, detail));
            }
            steps.extend((link.mtu != nic.link.mtu).then_some(Step::SetMtu { from: link.mtu, to: nic.link.mtu }));
        }
    }
    steps
        .extend((nic.plane.is_claimed() && present.is_none_or(|link| link.alias.is_empty())).then_some(Step::SetAlias));
    steps.extend(shared_subnet);
    // A router on the plane must not become the pod's default route. The probes look for duplicates.
    steps.extend([sysctl("ipv6", "accept_ra", 0), sysctl("ipv6", "accept_dad", 0)]);
    if nic.ips().any(|ip| ip.is_ipv6()) {
        // The filter knows the link-local address only if the kernel makes it from the MAC.
        steps.extend(nic.plane.is_isolated().then_some(sysctl("ipv6", "addr_gen_mode", 0)));
        steps.push(sysctl("ipv6", "disable_ipv6", 0));
    }
    if nic.plane.mode == PlaneMode::Ipvlan || nic.plane.is_claimed() {
        // Hosts and switches may remember the address on another node, so announce it.
        steps.extend([sysctl("ipv4", "arp_notify", 1), sysctl("ipv6", "ndisc_notify", 1)]);
    }
    // The kernel announces only the addresses that a link has as it comes up.
    steps.extend(nic.addresses.iter().copied().filter(|net| !held.contains(net)).map(Step::AddAddress));
    steps.extend((!present.is_some_and(|link| link.up)).then_some(Step::SetUp(true)));
    Ok(steps)
}

/// Plans the routes and rules for a NIC's `addresses` of one family.
fn routing_steps(
    state: &NetnsState,
    plane: &Plane,
    link: Option<&Link>,
    addresses: &[IpNet],
    own_table: u32,
    steps: &mut Vec<Step>,
) {
    let Some(&first) = addresses.first() else { return };
    let (ip, subnet) = (first.addr(), first.trunc());
    let on_link =
        |route: &&Route| Some(route.link) == link.map(|link| link.index) && default_prefix(ip).contains(&route.to);
    let present: Vec<_> = state.routes.iter().filter(on_link).copied().collect();

    // Where `sbr` or a DRA driver has made a rule and a table for this NIC, add to that table.
    let is_theirs = |rule: &&Rule| {
        !rule.ours
            && rule.table != MAIN_TABLE
            && selects(rule, ip)
            && present.iter().any(|route| route.table == rule.table)
    };
    let table = state.rules.iter().find(is_theirs).map_or(own_table, |rule| rule.table);

    // An adopted NIC may reach even its own subnet through a router, so its table starts from the routes it came with.
    let came_with =
        |route: &&Route| !route.ours && [table, MAIN_TABLE].contains(&route.table) && !is_link_local(route.to);
    let mut base: BTreeMap<_, _> = match plane.mode {
        PlaneMode::Adopt => present.iter().filter(came_with).rev().map(|route| (route.to, route.via)).collect(),
        _ => BTreeMap::new(),
    };
    if base.is_empty() {
        base.insert(subnet, None);
    }
    let mut routes: BTreeMap<_, _> = base.iter().map(|(to, via)| ((table, *to), *via)).collect();
    let gateway = plane.gateway_for(ip);
    routes.extend(gateway.map(|gateway| ((table, default_prefix(ip)), Some(gateway))));

    // A socket that is not bound consults only the main table. A route to the range sends it over this rail.
    let range = plane.ranges().find(|range| range.contains(&ip)).unwrap_or(subnet);
    let kernel_adds_it =
        range == subnet && steps.iter().any(|step| [Step::AddAddress(first), Step::SetUp(true)].contains(step));
    if !kernel_adds_it && range.prefix_len() < range.max_prefix_len() {
        let closest = base.iter().filter(|(to, _)| to.contains(&range)).max_by_key(|(to, _)| to.prefix_len());
        routes.insert((MAIN_TABLE, range), closest.map_or(gateway, |(_, via)| *via));
    }
    let on_this_subnet = plane.pools.iter().flat_map(Pool::ranges).filter(|it| subnet.contains(it) && *it != range);
    routes.extend(on_this_subnet.map(|other_range| ((MAIN_TABLE, other_range), None)));
    for route in plane.routes.iter().filter(|route| default_prefix(ip).contains(&route.to)) {
        routes.extend([table, MAIN_TABLE].map(|table| ((table, route.to), route.via.or(gateway))));
    }

    // An IPv6 route outlives its source address, but forgets it.
    let is_right = |route: &Route| routes.get(&(route.table, route.to)) == Some(&route.via) && route.source == Some(ip);
    let (kept, stale): (Vec<Route>, Vec<Route>) = present.iter().partition(|route| !route.ours || is_right(route));
    steps.extend(stale.into_iter().map(Step::DeleteRoute));
    routes.retain(|key, _| !kept.iter().any(|route| (route.table, route.to) == *key));
    // Rails may share a destination in the main table. A metric each keeps the kernel from merging or refusing them.
    let route = |((id, to), via)| Route { table: id, to, link: 0, via, source: Some(ip), metric: table, ours: true };
    steps.extend(routes.into_iter().map(route).map(Step::AddRoute));

    for from in addresses.iter().map(IpNet::addr) {
        if !state.rules.iter().any(|rule| rule.table == table && selects(rule, from)) {
            steps.push(Step::AddRule { from, table });
        }
    }
}

fn selects(rule: &Rule, ip: IpAddr) -> bool {
    rule.from.is_some_and(|from| from.contains(&ip))
}

fn is_link_local(net: IpNet) -> bool {
    matches!(net.addr(), IpAddr::V6(ip) if ip.is_unicast_link_local())
}
