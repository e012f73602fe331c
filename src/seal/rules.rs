//! What passes the seal.
//!
//! Ports and ICMP types are read at fixed distances from the IP header, because on the egress hook some kernels put
//! the transport header in the wrong place. A packet with IP options or extension headers is therefore dropped.

use std::net::IpAddr;

use ipnet::IpNet;
use nix::libc::{ETH_P_ARP, ETH_P_IP, ETH_P_IPV6, IPPROTO_ICMPV6, IPPROTO_TCP, IPPROTO_UDP};

use super::links::Links;
use crate::protocol::seal::SealAllow;
use crate::sys::nftables::{Chain, Field, Hook, Ip, Rule, Test, Verdict};
use crate::sys::pass::Pass;

/// The chain that each NIC's hook goes to.
const SEAL: &str = "seal";
/// For packets from a program's socket in the node's own network namespace.
const HOST_SOCKETS: &str = "host-sockets";
/// For the other IPv6 packets from one of the node's own addresses.
const DISCOVERY: &str = "discovery";

const ROUTER_SOLICITATION: u8 = 133;
const NEIGHBOUR_SOLICITATION: u8 = 135;
const NEIGHBOUR_ADVERTISEMENT: u8 = 136;
const MLD_REPORTS: [u8; 2] = [131, 143];

/// Every chain of the seal. One comes before those that go to it.
pub fn chains(links: &Links, pass: Pass, allows: &[SealAllow]) -> Vec<Chain> {
    let own = &links.own_addresses;
    // Told of each drop, TCP would end a connection within seconds. Loss, as in any outage, it bears for minutes.
    let mut chains = vec![
        Chain::new(HOST_SOCKETS, None, host_sockets(allows), Verdict::Lose),
        Chain::new(DISCOVERY, None, discovery(own), Verdict::Lose),
        Chain::new(SEAL, None, seal(pass, own), Verdict::Lose),
    ];
    for nic in links.nics() {
        let (name, hook) = (format!("link-{}", nic.index), Hook::Egress(nic.name.clone()));
        chains.push(Chain::new(&name, Some(hook), Vec::new(), Verdict::Goto(SEAL.into())));
    }
    // A link that appears has no hook until the next scan, so nothing is routed to it until then.
    let known = links.all.iter().map(|link| accept([Test::Is(Field::OutLink, link.index.to_ne_bytes().into())]));
    chains.push(Chain::new("known-links", Some(Hook::Postrouting), known.collect(), Verdict::Drop));
    chains
}

/// The later rules are for the kernel's own frames. A pod's raw socket can imitate those, so they leave no room for data.
fn seal(pass: Pass, own: &[IpAddr]) -> Vec<Rule> {
    let mut rules = vec![
        accept([Test::Is(Field::SocketGroup, pass.gid().to_ne_bytes().into())]),
        Rule { tests: vec![Test::Exists(Field::SocketGroup)], verdict: Verdict::Goto(HOST_SOCKETS.into()) },
    ];
    rules.extend(lacp_and_stp());
    rules.extend(own.iter().map(|address| match address {
        IpAddr::V4(address) => accept([
            protocol(ETH_P_ARP),
            // Ethernet and IPv4, with their address sizes, and the high byte of the operation.
            Test::Is(Field::Network(0), vec![0, 1, 8, 0, 6, 4, 0]),
            Test::Is(Field::Network(14), address.octets().into()),
            Test::AtMost(42),
        ]),
        IpAddr::V6(address) => {
            // The kernel gives these no flow label.
            let unlabelled = Test::Is(Field::Network(2), vec![0, 0]);
            let source = Test::Is(Field::Network(8), address.octets().into());
            Rule { tests: vec![protocol(ETH_P_IPV6), unlabelled, source], verdict: Verdict::Goto(DISCOVERY.into()) }
        }
    }));
    rules
}

fn discovery(own: &[IpAddr]) -> Vec<Rule> {
    let mut rules = vec![accept(icmpv6(ROUTER_SOLICITATION)), accept(icmpv6(NEIGHBOUR_SOLICITATION))];
    for address in own {
        if let IpAddr::V6(address) = address {
            let target = Test::Is(Field::Network(48), address.octets().into());
            rules.push(accept(icmpv6(NEIGHBOUR_ADVERTISEMENT).into_iter().chain([target])));
        }
    }
    // A switch that has restarted forwards no solicitation to the node until it has seen a report.
    rules.extend(MLD_REPORTS.map(|report| {
        let hop_by_hop_for_one_hop = Test::Is(Field::Network(6), vec![0, 1]);
        let router_alert = Test::Is(Field::Network(40), vec![IPPROTO_ICMPV6 as u8, 0, 5, 2, 0, 0, 1, 0, report]);
        accept([hop_by_hop_for_one_hop, router_alert])
    }));
    rules
}

fn host_sockets(allows: &[SealAllow]) -> Vec<Rule> {
    let (lldp, eapol) = (link_control(&[0x88, 0xcc]), link_control(&[0x88, 0x8e]));
    let dhcp = |ip, client: u16, server: u16| {
        accept(transport(ip, IPPROTO_UDP, 0, [client.to_be_bytes(), server.to_be_bytes()].as_flattened()))
    };
    let mut rules = vec![accept(lldp), accept(eapol), dhcp(Ip::V4, 68, 67), dhcp(Ip::V6, 546, 547)];
    rules.push(accept(icmpv6(ROUTER_SOLICITATION)));
    rules.extend(lacp_and_stp());
    rules.extend(allows.iter().flat_map(|allow| allowed(*allow)));
    rules
}

fn allowed(allow: SealAllow) -> Vec<Rule> {
    let either_port = |protocol, port: u16| {
        let ends = [(Ip::V4, 0), (Ip::V4, 2), (Ip::V6, 0), (Ip::V6, 2)];
        ends.map(|(ip, offset)| accept(transport(ip, protocol, offset, &port.to_be_bytes()))).into()
    };
    match allow {
        SealAllow::Tcp(port) => either_port(IPPROTO_TCP, port),
        SealAllow::Udp(port) => either_port(IPPROTO_UDP, port),
        SealAllow::Network(address, prefix) => IpNet::new(address, prefix).into_iter().map(to_network).collect(),
    }
}

fn to_network(network: IpNet) -> Rule {
    let (ether_type, offset, mask, value) = match network {
        IpNet::V4(network) => (ETH_P_IP, 16, network.netmask().octets().into(), network.network().octets().into()),
        IpNet::V6(network) => (ETH_P_IPV6, 24, network.netmask().octets().into(), network.network().octets().into()),
    };
    accept([protocol(ether_type), Test::Masked { field: Field::Network(offset), mask, value }])
}

fn lacp_and_stp() -> [Rule; 2] {
    let lacp = link_control(&[0x88, 0x09]).into_iter().chain([Test::AtMost(128)]);
    // In place of a type, STP's frames have a short length, and then an LLC header.
    let stp = link_control(&[0]).into_iter().chain([Test::Is(Field::Frame(14), vec![0x42, 0x42, 3])]);
    [accept(lacp), accept(stp)]
}

/// The address alone would not do: a switch without STP floods one of these, and hosts take the IP packet inside.
fn link_control(ether_type: &[u8]) -> [Test; 2] {
    let (mask, value) = (vec![0xff, 0xff, 0xff, 0xff, 0xff, 0xf0], vec![0x01, 0x80, 0xc2, 0, 0, 0]);
    [Test::Masked { field: Field::Frame(0), mask, value }, Test::Is(Field::Frame(12), ether_type.into())]
}

/// A message of neighbour discovery, with room for one address option.
fn icmpv6(kind: u8) -> Vec<Test> {
    let mut tests = transport(Ip::V6, IPPROTO_ICMPV6, 0, &[kind, 0]);
    tests.extend([Test::Is(Field::Network(7), vec![255]), Test::AtMost(86)]);
    tests
}

/// A packet of this transport, whose header has `value` at `offset`.
fn transport(ip: Ip, transport: i32, offset: u8, value: &[u8]) -> Vec<Test> {
    match ip {
        Ip::V4 => vec![
            protocol(ETH_P_IP),
            Test::Is(Field::Network(0), vec![0x45]),
            // Later fragments have data in the header's place.
            Test::Masked { field: Field::Network(6), mask: vec![0x1f, 0xff], value: vec![0, 0] },
            Test::Is(Field::Network(9), vec![transport as u8]),
            Test::Is(Field::Network(20 + offset), value.into()),
        ],
        Ip::V6 => vec![
            protocol(ETH_P_IPV6),
            Test::Is(Field::Network(6), vec![transport as u8]),
            Test::Is(Field::Network(40 + offset), value.into()),
        ],
    }
}

fn protocol(ether_type: i32) -> Test {
    Test::Is(Field::Protocol, (ether_type as u16).to_be_bytes().into())
}

fn accept(tests: impl IntoIterator<Item = Test>) -> Rule {
    Rule::new(tests, Verdict::Accept)
}
