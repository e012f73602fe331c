//! Carries out a plan over netlink, and keeps what it takes to go back.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use ipnet::IpNet;
use netlink_packet_route::address::{AddressHeaderFlags, AddressMessage};
use netlink_packet_route::link::{IpVlanMode, LinkAttribute, LinkMessage, MacVlanMode};
use netlink_packet_route::route::{RouteAttribute, RouteFlags, RouteMessage, RouteProtocol, RouteScope, RouteType};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Request};
use nix::errno::Errno;
use rtnetlink::packet_core::Parseable;
use rtnetlink::{AddressMessageBuilder, LinkIpVlan, LinkMacVlan, LinkMessageBuilder, LinkUnspec};

use super::netlink::{Netlink, NetlinkError};
use super::observe::{Link, MARK, Route};
use super::plan::Step;
use super::{Fault, NicError, Sandbox};

/// After the local table's rule, and before the main table's.
const RULE_PRIORITY: u32 = 1000;
/// What a link is called for a moment when its own name is taken on the node.
const INTERIM_NAME: &str = "belay-new";

/// The two namespaces that a change involves.
pub(super) struct Kernel<'a> {
    pub node: Netlink,
    pub pod: Netlink,
    pub sandbox: &'a Sandbox,
}

impl<'a> Kernel<'a> {
    /// Moves the calling thread into `sandbox`. `node` was opened before.
    pub fn enter(node: Netlink, sandbox: &'a Sandbox) -> Result<Self, NicError> {
        sandbox.enter()?;
        Ok(Self { node, pod: Netlink::open().map_err(NicError::kernel("open a netlink socket"))?, sandbox })
    }

    /// Takes one step on `link`, and returns the step that takes it back. A new link gets its index.
    pub fn apply(&mut self, link: &mut Link, step: &Step) -> Result<Option<Step>, NetlinkError> {
        let (index, pod) = (link.index, &mut self.pod);
        let this_link = || LinkUnspec::new_with_index(index);
        let (result, back) = match *step {
            Step::CreateLink => (self.create(link), Some(Step::DeleteLink)),
            Step::DeleteLink => (pod.change(Request::DelLink(this_link().build())), None),
            Step::SetMtu { from, to } => {
                (pod.change(Request::SetLink(this_link().mtu(to).build())), Some(Step::SetMtu { from: to, to: from }))
            }
            Step::SetUp(up) => {
                let message = if up { this_link().up() } else { this_link().down() };
                (pod.change(Request::SetLink(message.build())), Some(Step::SetUp(!up)))
            }
            Step::SetAlias => {
                let alias = LinkAttribute::IfAlias(self.sandbox.id().into());
                (pod.change(Request::SetLink(this_link().append_extra_attribute(alias).build())), None)
            }
            Step::Sysctl { family, key, value } => {
                return Ok(sysctl(family, &link.name, key, value)?.map(|value| Step::Sysctl { family, key, value }));
            }
            // A larger value is the pod's own choice, and is stricter.
            Step::OwnArpOnly(_) if read_sysctl("ipv4", "all", "arp_ignore")? > 1 => return Ok(None),
            Step::OwnArpOnly(on) => {
                return Ok(sysctl("ipv4", "all", "arp_ignore", on.into())?.map(|_| Step::OwnArpOnly(!on)));
            }
            Step::AddAddress(net) => {
                (pod.create(Request::NewAddress(address(index, net))), Some(Step::DeleteAddress(net)))
            }
            Step::DeleteAddress(net) => (pod.change(Request::DelAddress(address(index, net))), None),
            Step::AddRoute(it) => (pod.create(Request::NewRoute(route(index, it))), Some(Step::DeleteRoute(it))),
            Step::DeleteRoute(it) => (pod.change(Request::DelRoute(route(index, it))), Some(Step::AddRoute(it))),
            Step::AddRule { from, table } => {
                (pod.create(Request::NewRule(rule(from, table))), Some(Step::DeleteRule { from, table }))
            }
            Step::DeleteRule { from, table } => (pod.change(Request::DelRule(rule(from, table))), None),
        };
        result.map(|()| back)
    }

    /// Makes the link straight in the pod, because moving one there waits for every CPU.
    fn create(&mut self, link: &mut Link) -> Result<(), NetlinkError> {
        let mut made_as = link.name.as_str();
        match self.node.create(Request::NewLink(self.new_link(link, made_as))) {
            // Older kernels look for the name on the node, though the link will never be there.
            Err(error) if error.errno() == Errno::EEXIST => {
                made_as = INTERIM_NAME;
                if let Some(leftover) = Link::named(&mut self.pod, made_as)?.filter(|leftover| leftover.ours) {
                    self.pod.change(Request::DelLink(LinkUnspec::new_with_index(leftover.index).build()))?;
                }
                self.node.create(Request::NewLink(self.new_link(link, made_as)))?;
            }
            result => result?,
        }
        let named = Link::named(&mut self.pod, made_as).and_then(|made| {
            let index = made.ok_or(io::Error::from(Errno::ENODEV))?.index;
            if made_as != link.name {
                self.pod.change(Request::SetLink(LinkUnspec::new_with_index(index).name(&link.name).build()))?;
            }
            Ok(index)
        });
        if named.is_err() {
            let _ = self.pod.change(Request::DelLink(LinkUnspec::new_with_name(made_as).build()));
        }
        named.map(|index| link.index = index)
    }

    fn new_link(&self, link: &Link, name: &str) -> LinkMessage {
        fn finish<T>(builder: LinkMessageBuilder<T>, link: &Link, sandbox: &Sandbox) -> LinkMessage {
            builder.mtu(link.mtu).link_group(MARK.into()).setns_by_fd(sandbox.netns().as_fd().as_raw_fd()).build()
        }
        let parent = link.lower.unwrap_or_default();
        match link.kind.as_str() {
            "ipvlan" => finish(LinkIpVlan::new(name, parent, IpVlanMode::L2), link, self.sandbox),
            _ => finish(
                LinkMacVlan::new(name, parent, MacVlanMode::Bridge).address(link.mac.clone()),
                link,
                self.sandbox,
            ),
        }
    }

    /// Waits until packets to `ip` are delivered. The kernel adds an IPv6 address's local route from a work queue.
    pub fn settle(&mut self, ip: IpAddr) -> Result<(), NicError> {
        let mut request = RouteMessage::default();
        request.header.address_family = family(ip);
        request.header.destination_prefix_length = IpNet::from(ip).prefix_len();
        request.attributes.push(RouteAttribute::Destination(ip.into()));
        let kind = |payload: &[u8]| Some(RouteMessage::parse(payload).ok()?.header.kind);
        let (started, mut pause) = (Instant::now(), Duration::from_micros(50));
        while !matches!(self.pod.get(Request::GetRoute(request.clone()), kind), Ok(Some(RouteType::Local))) {
            if started.elapsed() > Duration::from_secs(2) {
                return Err(Fault::NotYet.because(format!("the kernel has not brought up the address {ip}")));
            }
            std::thread::sleep(pause);
            pause = (pause * 2).min(Duration::from_millis(20));
        }
        Ok(())
    }
}

/// Says which step failed, and what usually lies behind that error.
pub(super) fn explain(plane: &str, link: &Link, step: &Step, error: &NetlinkError) -> NicError {
    let (name, kind) = (&link.name, &link.kind);
    let what = match step {
        Step::CreateLink => format!("create the {kind} {name}"),
        Step::DeleteLink => format!("delete {name}"),
        Step::SetMtu { to, .. } => format!("set the MTU of {name} to {to}"),
        Step::SetUp(up) => format!("bring {name} {}", if *up { "up" } else { "down" }),
        Step::SetAlias => format!("set the alias of {name}"),
        Step::Sysctl { family, key, .. } => format!("set net.{family}.conf.{name}.{key}"),
        Step::OwnArpOnly(_) => "set net.ipv4.conf.all.arp_ignore".into(),
        Step::AddAddress(net) => format!("add {net} to {name}"),
        Step::DeleteAddress(net) => format!("remove {net} from {name}"),
        Step::AddRoute(route) => format!("add the route to {} over {name}", route.to),
        Step::DeleteRoute(route) => format!("remove the route to {} over {name}", route.to),
        Step::AddRule { from, .. } => format!("add the rule for {from}"),
        Step::DeleteRule { from, .. } => format!("remove the rule for {from}"),
    };
    let (fault, advice) = match (step, error.errno()) {
        (Step::CreateLink | Step::SetUp(_) | Step::AddAddress(_), Errno::EADDRINUSE | Errno::EADDRNOTAVAIL) => {
            (Fault::NotYet, "; an earlier pod with this IP still holds its NIC".into())
        }
        (Step::CreateLink, Errno::EOPNOTSUPP) => (Fault::Kernel, format!("; run `modprobe {kind}` on the node")),
        (Step::CreateLink, Errno::EBUSY) => {
            (Fault::Parent, "; a parent serves macvlans, or ipvlans, or one bridge or bond, but no mix of them".into())
        }
        (Step::CreateLink, Errno::EINVAL) => (Fault::Parent, "; the parent must be an Ethernet NIC".into()),
        (Step::AddAddress(IpNet::V6(_)), Errno::EOPNOTSUPP) => {
            (Fault::Kernel, "; turn on IPv6 in the node's kernel".into())
        }
        (_, Errno::EPERM | Errno::EROFS) => (Fault::Kernel, "; the agent must run privileged".into()),
        (_, Errno::ENODEV | Errno::ENETDOWN | Errno::ENOMEM | Errno::ENOBUFS) => (Fault::NotYet, String::new()),
        _ => (Fault::Kernel, String::new()),
    };
    fault.on(plane, format!("cannot {what}: {error}{advice}"))
}

/// Returns the earlier value, if it differed.
fn sysctl(family: &str, link: &str, key: &str, value: i32) -> io::Result<Option<i32>> {
    match read_sysctl(family, link, key) {
        // IPv6 is off, or the MTU is too small for it. If the plane needs it, adding the address says so.
        Err(error) if family == "ipv6" && error.kind() == io::ErrorKind::NotFound => Ok(None),
        Ok(earlier) if earlier == value => Ok(None),
        Ok(earlier) => std::fs::write(sysctl_path(family, link, key), value.to_string()).map(|()| Some(earlier)),
        Err(error) => Err(error),
    }
}

fn read_sysctl(family: &str, link: &str, key: &str) -> io::Result<i32> {
    std::fs::read_to_string(sysctl_path(family, link, key))?.trim().parse().map_err(io::Error::other)
}

/// `/proc/sys/net` shows the namespace of the thread that opens it.
fn sysctl_path(family: &str, link: &str, key: &str) -> String {
    format!("/proc/sys/net/{family}/conf/{link}/{key}")
}

fn family(ip: IpAddr) -> AddressFamily {
    if ip.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

fn address(link: u32, net: IpNet) -> AddressMessage {
    match net.addr() {
        IpAddr::V4(ip) => AddressMessageBuilder::<Ipv4Addr>::new().index(link).address(ip, net.prefix_len()).build(),
        IpAddr::V6(ip) => {
            let mut message =
                AddressMessageBuilder::<Ipv6Addr>::new().index(link).address(ip, net.prefix_len()).build();
            message.header.flags = AddressHeaderFlags::Nodad;
            message
        }
    }
}

fn route(link: u32, route: Route) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header.address_family = family(route.to.addr());
    message.header.destination_prefix_length = route.to.prefix_len();
    message.header.protocol = RouteProtocol::Other(MARK);
    message.header.kind = RouteType::Unicast;
    match route.via {
        // The router is on this link, even where the table has no route that says so.
        Some(_) => message.header.flags = RouteFlags::Onlink,
        None => message.header.scope = RouteScope::Link,
    }
    message.attributes = vec![
        RouteAttribute::Table(route.table),
        RouteAttribute::Destination(route.to.addr().into()),
        RouteAttribute::Oif(link),
        RouteAttribute::Priority(route.metric),
    ];
    message.attributes.extend(route.via.map(|via| RouteAttribute::Gateway(via.into())));
    message.attributes.extend(route.source.map(|source| RouteAttribute::PrefSource(source.into())));
    message
}

fn rule(from: IpAddr, table: u32) -> RuleMessage {
    let mut message = RuleMessage::default();
    message.header.family = family(from);
    message.header.src_len = IpNet::from(from).prefix_len();
    message.header.action = RuleAction::ToTable;
    message.attributes = vec![
        RuleAttribute::Source(from),
        RuleAttribute::Table(table),
        RuleAttribute::Priority(RULE_PRIORITY),
        RuleAttribute::Protocol(RouteProtocol::Other(MARK)),
    ];
    message
}
