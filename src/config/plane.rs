//! One entry of `planes`: a secondary network that pods may join.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::pool::range_in;
use super::values::{Gateway, Mtu, Span, Subnet, Vlan};
use super::{AddressPool, Parent, Pool, fields};

/// A secondary network.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "`key: value` pairs, starting with name and mode")]
pub struct Plane {
    /// What `belay wait --plane` calls it.
    pub name: String,
    /// Where a pod's NIC comes from.
    pub mode: PlaneMode,
    /// The NIC's name in the pod, where the config gives one. See [`Plane::interface_name`].
    pub interface: Option<String>,
    /// Ways to find the node's NIC. The first that matches on a node counts.
    #[serde(default, deserialize_with = "fields::list::<_, Parent, _>")]
    pub parent: Vec<Parent>,
    /// Use the node's VLAN link with this ID on top of the parent.
    #[serde(default, deserialize_with = "fields::optional::<_, Vlan, _>")]
    pub vlan: Option<u16>,
    /// The Multus network to adopt, as `name` or `namespace/name`.
    pub network: Option<String>,
    /// The network's prefix: one, or one of each address family.
    #[serde(default, deserialize_with = "fields::list::<_, Subnet, _>")]
    pub subnet: Vec<IpNet>,
    /// The part of each subnet that this plane owns, where that is not all of it. See [`Plane::range_in`].
    #[serde(default, deserialize_with = "fields::list::<_, Subnet, _>")]
    pub range: Vec<IpNet>,
    /// The router for traffic from a plane address: at most one of each address family.
    #[serde(default, deserialize_with = "fields::list::<_, Gateway, _>")]
    pub gateway: Vec<IpAddr>,
    /// Where pods' addresses come from. Parsing fills in the default for the planes that Belay makes.
    pub addresses: Option<Addresses>,
    /// The addresses that no pod may claim.
    #[serde(default, deserialize_with = "fields::list::<_, Span, _>")]
    pub exclude: Vec<RangeInclusive<IpAddr>>,
    /// A subnet for each set of nodes. [`super::Config::on_node`] copies one into the fields above.
    #[serde(default, deserialize_with = "fields::list::<_, Pool, _>")]
    pub pools: Vec<Pool>,
    /// Who may talk to whom, where the config says. See [`Plane::is_isolated`].
    pub isolation: Option<Isolation>,
    /// Further prefixes that are reached over this plane.
    #[serde(default, deserialize_with = "fields::list::<_, Route, _>")]
    pub routes: Vec<Route>,
    /// The NIC's MTU, where it is not the parent's.
    #[serde(default, deserialize_with = "fields::optional::<_, Mtu, _>")]
    pub mtu: Option<u32>,
    /// The namespaces whose pods may join. `*` stands for all.
    #[serde(default, deserialize_with = "fields::list::<_, String, _>")]
    pub namespaces: Vec<String>,
}

/// Where a pod's NIC comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum PlaneMode {
    /// Belay makes it, with a MAC of its own.
    Macvlan,
    /// Belay makes it, with the parent's MAC.
    Ipvlan,
    /// Multus, SR-IOV or DRA made it. Belay adds the routing.
    Adopt,
    /// It is the node's own, in a `hostNetwork` pod. Belay changes nothing.
    Host,
}

/// Where a pod's addresses come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Addresses {
    /// Each is an object in the API, which lasts from one pod of a rank to the next.
    Claimed,
    /// They are computed from the pod's primary address.
    Derived,
}

/// Which pods may reach each other on a plane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Isolation {
    /// Those of one namespace.
    Namespace,
    /// All.
    None,
}

/// A prefix that is reached over a plane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "`key: value` pairs, with the keys to, via")]
pub struct Route {
    /// The destination.
    #[serde(deserialize_with = "fields::one::<_, Subnet, _>")]
    pub to: IpNet,
    /// The next hop, where it is not the plane's gateway.
    #[serde(default, deserialize_with = "fields::optional::<_, Gateway, _>")]
    pub via: Option<IpAddr>,
}

impl Plane {
    /// Whether pods of `namespace` may join.
    pub fn is_open_to(&self, namespace: &str) -> bool {
        self.namespaces.iter().any(|open| open == "*" || open == namespace)
    }

    /// Whether pods claim their addresses.
    pub fn is_claimed(&self) -> bool {
        self.addresses == Some(Addresses::Claimed)
    }

    /// Whether pods' addresses follow from their primary ones.
    pub fn is_derived(&self) -> bool {
        self.addresses == Some(Addresses::Derived)
    }

    /// Whether Belay keeps the pods of different namespaces apart.
    pub fn is_isolated(&self) -> bool {
        self.mode.is_made() && self.isolation != Some(Isolation::None)
    }

    /// Its `pools`, or else the one that its own keys describe.
    pub fn all_pools(&self) -> Vec<Pool> {
        if self.pools.is_empty() { vec![self.own_pool()] } else { self.pools.clone() }
    }

    /// The addresses that Belay may give to pods: one entry for each pool and family.
    pub fn address_pools(&self) -> Vec<AddressPool> {
        let (pools, routers) = (if self.mode.is_made() { self.all_pools() } else { Vec::new() }, self.next_hops());
        pools.iter().flat_map(|pool| pool.address_pools(&routers)).collect()
    }

    /// The same on this node alone: one for each of `subnet`.
    pub fn local_address_pools(&self) -> Vec<AddressPool> {
        self.own_pool().address_pools(&self.next_hops())
    }

    /// The plane as the node with these labels has it. If none of its pools is for that node, it has no subnet.
    pub(super) fn on_node(&self, labels: &BTreeMap<String, String>) -> Self {
        let Some(own) = self.pools.iter().find(|pool| pool.selects(labels)) else { return self.clone() };
        // The route to a range picks the rail, where rails share a subnet. That to the subnet reaches its hosts.
        let far = self.pools.iter().flat_map(|pool| pool.subnet.iter().map(move |subnet| (pool, *subnet)));
        let far = far.flat_map(|(pool, subnet)| [subnet, pool.range_in(subnet)]);
        let far: BTreeSet<_> = far.filter(|to| !own.subnet.iter().any(|near| near.contains(to))).collect();
        let routes = self.routes.iter().copied().chain(far.into_iter().map(|to| Route { to, via: None })).collect();
        let Pool { subnet, range, gateway, exclude, node_selector: _ } = own.clone();
        Self { subnet, range, gateway, exclude, routes, ..self.clone() }
    }

    pub(super) fn own_pool(&self) -> Pool {
        Pool {
            node_selector: BTreeMap::new(),
            subnet: self.subnet.clone(),
            range: self.range.clone(),
            gateway: self.gateway.clone(),
            exclude: self.exclude.clone(),
        }
    }

    /// Each `via`, once.
    pub(super) fn next_hops(&self) -> Vec<IpAddr> {
        Vec::from_iter(self.routes.iter().filter_map(|route| route.via).collect::<BTreeSet<_>>())
    }

    /// The name of a NIC that Belay makes. Adopted and host NICs keep theirs: read those from [`crate::nic::Nic`].
    pub fn interface_name(&self) -> &str {
        self.interface.as_deref().unwrap_or(&self.name)
    }

    /// The name that the pod's NIC must have, where the plane fixes one.
    pub fn named_interface(&self) -> Option<&str> {
        let found_otherwise = self.interface.is_none() && (self.network.is_some() || !self.subnet.is_empty());
        match self.mode {
            PlaneMode::Host => None,
            PlaneMode::Adopt if found_otherwise => None,
            _ => Some(self.interface_name()),
        }
    }

    /// The part of `subnet` that this plane owns.
    pub fn range_in(&self, subnet: IpNet) -> IpNet {
        range_in(&self.range, subnet)
    }

    /// The part of each subnet that this plane owns.
    pub fn ranges(&self) -> impl Iterator<Item = IpNet> {
        self.subnet.iter().map(|subnet| self.range_in(*subnet))
    }

    /// The gateway in the address family of `address`.
    pub fn gateway_for(&self, address: IpAddr) -> Option<IpAddr> {
        self.gateway.iter().copied().find(|gateway| gateway.is_ipv4() == address.is_ipv4())
    }
}

impl PlaneMode {
    /// Whether Belay makes the NIC and gives it its address.
    pub fn is_made(self) -> bool {
        matches!(self, Self::Macvlan | Self::Ipvlan)
    }
}

impl std::fmt::Display for PlaneMode {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Macvlan => "macvlan",
            Self::Ipvlan => "ipvlan",
            Self::Adopt => "adopt",
            Self::Host => "host",
        })
    }
}
