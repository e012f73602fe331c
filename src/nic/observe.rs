//! What a network namespace holds, in Belay's own types.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope};
use netlink_packet_route::link::{LinkAttribute, LinkExtentMask, LinkFlags, LinkHeader, LinkMessage};
use netlink_packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage};
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteProtocol, RouteType};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Request};
use nix::libc;
use rtnetlink::packet_core::Parseable;

use super::netlink::{Netlink, NetlinkError, attributes, text};
use super::{Fault, Nic, NicError};

/// Marks what Belay made: it is the group of its links, and the protocol of its routes and rules.
pub(super) const MARK: u8 = 177;
pub(super) const MAIN_TABLE: u32 = 254;

#[derive(Clone, Debug, Default)]
pub(super) struct NetnsState {
    pub links: Vec<Link>,
    pub addresses: Vec<Address>,
    pub routes: Vec<Route>,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Link {
    pub index: u32,
    pub name: String,
    pub other_names: Vec<String>,
    pub alias: String,
    /// Such as `macvlan`. Empty for hardware.
    pub kind: String,
    pub mac: Vec<u8>,
    pub factory_mac: Vec<u8>,
    pub mtu: u32,
    pub up: bool,
    pub carrier: bool,
    /// The link that this one is stacked on.
    pub lower: Option<u32>,
    /// The bond or bridge of which this is a port.
    pub master: Option<u32>,
    pub vlan: Option<u16>,
    pub ours: bool,
}

/// An address of global scope.
#[derive(Clone, Copy, Debug)]
pub(super) struct Address {
    pub link: u32,
    pub net: IpNet,
    /// Duplicate detection is still running.
    pub tentative: bool,
    /// Duplicate detection found one.
    pub duplicate: bool,
}

/// A unicast route with one next hop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Route {
    pub table: u32,
    pub to: IpNet,
    pub link: u32,
    pub via: Option<IpAddr>,
    pub source: Option<IpAddr>,
    pub metric: u32,
    pub ours: bool,
}

/// A rule that picks a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Rule {
    /// The source prefix, if the rule asks for that and nothing else.
    pub from: Option<IpNet>,
    pub table: u32,
    pub ours: bool,
}

impl NetnsState {
    /// Links and addresses, without the routing.
    pub fn of_links(netlink: &mut Netlink) -> Result<Self, NicError> {
        let links = netlink.list(Request::GetLink(link_request(None)), link).map_err(failed("links"))?;
        Self::with_addresses(netlink, links)
    }

    /// The given links, and every address.
    pub fn with_addresses(netlink: &mut Netlink, links: Vec<Link>) -> Result<Self, NicError> {
        let addresses = netlink.list(Request::GetAddress(AddressMessage::default()), address);
        Ok(Self { links, addresses: addresses.map_err(failed("addresses"))?, ..Self::default() })
    }

    pub fn of_everything(netlink: &mut Netlink) -> Result<Self, NicError> {
        Ok(Self {
            routes: netlink.list(Request::GetRoute(RouteMessage::default()), route).map_err(failed("routes"))?,
            rules: netlink.list(Request::GetRule(RuleMessage::default()), rule).map_err(failed("rules"))?,
            ..Self::of_links(netlink)?
        })
    }

    pub fn link(&self, name: &str) -> Option<&Link> {
        self.links.iter().find(|link| link.name == name || link.other_names.iter().any(|other| other == name))
    }

    pub fn link_at(&self, index: u32) -> Option<&Link> {
        self.links.iter().find(|link| link.index == index)
    }

    pub fn addresses_of(&self, link: &Link) -> impl Iterator<Item = Address> + Clone {
        let index = link.index;
        self.addresses.iter().copied().filter(move |address| address.link == index)
    }

    /// The link's addresses in `ranges`, in their order; with no ranges, all of them, IPv4 first.
    pub fn addresses_in(&self, link: &Link, ranges: &[IpNet]) -> Vec<Address> {
        let position = |address: &Address| match ranges {
            [] => Some(usize::from(address.net.addr().is_ipv6())),
            _ => ranges.iter().position(|range| range.contains(&address.net.addr())),
        };
        let mut found: Vec<_> = self.addresses_of(link).filter(|address| position(address).is_some()).collect();
        found.sort_by_key(position);
        found
    }
}

impl Link {
    /// The link called `name`, if there is one.
    pub fn named(netlink: &mut Netlink, name: &str) -> Result<Option<Self>, NetlinkError> {
        match netlink.get(Request::GetLink(link_request(Some(name))), link) {
            Err(error) if error.errno() == nix::Error::ENODEV => Ok(None),
            result => result,
        }
    }

    /// The link with this index.
    pub fn at(netlink: &mut Netlink, index: u32) -> Result<Option<Self>, NetlinkError> {
        let mut request = link_request(None);
        request.header.index = index;
        netlink.get(Request::GetLink(request), link)
    }

    /// The links of the namespace that has this nsid.
    pub fn all_in(netlink: &mut Netlink, nsid: i32) -> Result<Vec<Self>, NetlinkError> {
        let mut request = link_request(None);
        request.attributes.push(LinkAttribute::IfNetnsId(nsid));
        netlink.list(Request::GetLink(request), link)
    }

    pub fn record(&self, ips: impl IntoIterator<Item = IpAddr>) -> Nic {
        Nic {
            interface: self.name.clone(),
            ips: ips.into_iter().collect(),
            mac: mac_text(&self.mac),
            mtu: self.mtu,
            rdma: None,
        }
    }
}

/// Whether the kernel is known to have no neighbour entry for `ip` on this link, in any state.
pub(super) fn lacks_neighbor(netlink: &mut Netlink, link: u32, ip: IpAddr) -> bool {
    let mut request = NeighbourMessage::default();
    let (family, address) = match ip {
        IpAddr::V4(ip) => (AddressFamily::Inet, NeighbourAddress::Inet(ip)),
        IpAddr::V6(ip) => (AddressFamily::Inet6, NeighbourAddress::Inet6(ip)),
    };
    (request.header.family, request.header.ifindex) = (family, link);
    request.attributes.push(NeighbourAttribute::Destination(address));
    netlink.get(Request::GetNeighbour(request), |_| Some(())).is_err_and(|error| error.errno() == nix::Error::ENOENT)
}

pub(super) fn mac_text(mac: &[u8]) -> String {
    mac.iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(":")
}

/// The prefix that holds every address in the family of `ip`.
pub(super) fn default_prefix(ip: IpAddr) -> IpNet {
    if ip.is_ipv4() { IpNet::V4(Default::default()) } else { IpNet::V6(Default::default()) }
}

fn failed(what: &str) -> impl FnOnce(NetlinkError) -> NicError {
    move |error| {
        let fault = if error.errno() == nix::Error::EAGAIN { Fault::NotYet } else { Fault::Kernel };
        fault.because(format!("cannot list {what}: {error}"))
    }
}

fn link_request(name: Option<&str>) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.attributes.push(LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]));
    message.attributes.extend(name.map(|name| LinkAttribute::IfName(name.into())));
    message
}

/// Picks out a few attributes. A full parse fails on a link with any attribute newer than the parser.
fn link(payload: &[u8]) -> Option<Link> {
    let header = LinkHeader::parse(payload).ok()?;
    let (up, carrier) = (header.flags.contains(LinkFlags::Up), header.flags.contains(LinkFlags::LowerUp));
    let mut link = Link { index: header.index, up, carrier, ..Link::default() };
    for (kind, value) in attributes(payload.get(16..)?) {
        let number = value.first_chunk().copied().map(u32::from_ne_bytes);
        match kind {
            libc::IFLA_IFNAME => link.name = text(value),
            libc::IFLA_PROP_LIST => link.other_names = attributes(value).map(|(_, name)| text(name)).collect(),
            libc::IFLA_IFALIAS => link.alias = text(value),
            libc::IFLA_ADDRESS => link.mac = value.into(),
            libc::IFLA_PERM_ADDRESS => link.factory_mac = value.into(),
            libc::IFLA_MTU => link.mtu = number?,
            libc::IFLA_LINK => link.lower = number,
            libc::IFLA_MASTER => link.master = number,
            libc::IFLA_GROUP => link.ours = number == Some(MARK.into()),
            libc::IFLA_LINKINFO => {
                const IFLA_VLAN_ID: u16 = 1;
                let find = |bytes, wanted| attributes(bytes).find(|(kind, _)| *kind == wanted).map(|(_, value)| value);
                link.kind = find(value, libc::IFLA_INFO_KIND).map(text).unwrap_or_default();
                let data = find(value, libc::IFLA_INFO_DATA).filter(|_| link.kind == "vlan");
                link.vlan =
                    data.and_then(|data| find(data, IFLA_VLAN_ID)?.first_chunk().copied()).map(u16::from_ne_bytes);
            }
            _ => {}
        }
    }
    Some(link)
}

fn address(payload: &[u8]) -> Option<Address> {
    let AddressMessage { header, attributes, .. } = AddressMessage::parse(payload).ok()?;
    let mut ip = None;
    for attribute in attributes {
        match attribute {
            // On a point-to-point link, `Address` is the far end's.
            AddressAttribute::Local(local) => ip = Some(local),
            AddressAttribute::Address(address) => ip = ip.or(Some(address)),
            _ => {}
        }
    }
    matches!(header.scope, AddressScope::Universe | AddressScope::Site).then_some(Address {
        link: header.index,
        net: IpNet::new(ip?, header.prefix_len).ok()?,
        tentative: header.flags.contains(AddressHeaderFlags::Tentative),
        duplicate: header.flags.contains(AddressHeaderFlags::Dadfailed),
    })
}

fn route(payload: &[u8]) -> Option<Route> {
    let RouteMessage { header, attributes, .. } = RouteMessage::parse(payload).ok()?;
    let mut to: IpAddr = match header.address_family {
        AddressFamily::Inet => Ipv4Addr::UNSPECIFIED.into(),
        AddressFamily::Inet6 => Ipv6Addr::UNSPECIFIED.into(),
        _ => return None,
    };
    let ip = |address| match address {
        RouteAddress::Inet(ip) => Some(IpAddr::V4(ip)),
        RouteAddress::Inet6(ip) => Some(IpAddr::V6(ip)),
        _ => None,
    };
    let (mut table, mut link, mut via, mut source, mut metric) = (header.table.into(), None, None, None, 0);
    for attribute in attributes {
        match attribute {
            RouteAttribute::Table(id) => table = id,
            RouteAttribute::Destination(address) => to = ip(address)?,
            RouteAttribute::Oif(index) => link = Some(index),
            RouteAttribute::Gateway(address) => via = ip(address),
            RouteAttribute::PrefSource(address) => source = ip(address),
            RouteAttribute::Priority(priority) => metric = priority,
            RouteAttribute::Via(_) => return None,
            _ => {}
        }
    }
    let (to, ours) =
        (IpNet::new(to, header.destination_prefix_length).ok()?, header.protocol == RouteProtocol::Other(MARK));
    (header.kind == RouteType::Unicast).then_some(Route { table, to, link: link?, via, source, metric, ours })
}

fn rule(payload: &[u8]) -> Option<Rule> {
    let RuleMessage { header, attributes, .. } = RuleMessage::parse(payload).ok()?;
    let mut rule = Rule { from: None, table: header.table.into(), ours: false };
    let mut plain = header.tos == 0 && header.flags.is_empty();
    for attribute in attributes {
        match attribute {
            RuleAttribute::Source(ip) => rule.from = IpNet::new(ip, header.src_len).ok(),
            RuleAttribute::Table(id) => rule.table = id,
            RuleAttribute::Protocol(protocol) => rule.ours = protocol == RouteProtocol::Other(MARK),
            RuleAttribute::Priority(_) | RuleAttribute::SuppressPrefixLen(u32::MAX) | RuleAttribute::Other(_) => {}
            _ => plain = false,
        }
    }
    (header.action == RuleAction::ToTable).then_some(Rule { from: rule.from.filter(|_| plain), ..rule })
}
