//! One entry of `planes`: a secondary network that pods may join.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::values::{Gateway, Mtu, Subnet, Vlan};
use super::{Parent, fields};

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
        self.range.iter().copied().find(|range| subnet.contains(range)).unwrap_or(subnet)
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
    /// Whether Belay makes the NIC and derives its address.
    pub fn is_derived(self) -> bool {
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
