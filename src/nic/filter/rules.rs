//! What a filtered NIC may send and receive. Pure.
//!
//! A packet socket chooses what the kernel takes for a frame's protocol and for its headers' places, so the egress
//! rules read the frame at fixed distances from its start, as a receiver will. They accept only what they recognise.

use std::net::IpAddr;

use nix::libc::{
    ETH_P_ARP, ETH_P_IP, ETH_P_IPV6, IPPROTO_HOPOPTS, IPPROTO_ICMPV6, IPPROTO_IGMP, IPPROTO_TCP, IPPROTO_UDP,
};

use crate::nic::frames::Mac;
use crate::sys::nftables::Field::{Frame, Network};
use crate::sys::nftables::Verdict::{Accept, Drop, Goto};
use crate::sys::nftables::{Chain, Field, Hook, Ip, Rule, Test};

/// The set of the pod's own addresses.
pub const OWN: &str = "own";
/// The set of the ranges in which a pod of another namespace may have an address.
pub const GUARDED: &str = "guarded";
/// The set of the addresses in those that pods of the pod's own namespace have.
pub const PEERS: &str = "peers";

const SEND_IPV4: &str = "send4";
const SEND_IPV6: &str = "send6";
const TO_IPV4: &str = "to4";
const TO_IPV6: &str = "to6";

const ICMPV6: u8 = IPPROTO_ICMPV6 as u8;
const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const MLD_REPORTS: [u8; 3] = [131, 132, 143];
/// Hosts believe neighbour discovery, routers' advertisements and redirects only with this hop limit.
const UNROUTED: u8 = 255;
/// The first byte of an IPv4 header of the least size.
const NO_OPTIONS: u8 = 0x45;
const DHCP_CLIENT: u16 = 68;

/// Where a frame has each field.
mod at {
    use super::Field::{self, Frame};

    pub const SOURCE_MAC_AND_TYPE: Field = Frame(6);

    pub const ARP_FORMAT: Field = Frame(14);
    pub const ARP_SENDER_MAC: Field = Frame(22);
    pub const ARP_SENDER: Field = Frame(28);
    pub const ARP_TARGET: Field = Frame(38);

    pub const VERSION_AND_SIZE: Field = Frame(14);
    pub const FRAGMENT_OFFSET: Field = Frame(20);
    pub const PROTOCOL: Field = Frame(23);
    pub const SOURCE4: Field = Frame(26);
    pub const DESTINATION4: Field = Frame(30);
    pub const DESTINATION_PORT4: Field = Frame(36);

    pub const PAYLOAD_LENGTH: Field = Frame(18);
    pub const NEXT_HEADER: Field = Frame(20);
    pub const HOP_LIMIT: Field = Frame(21);
    pub const SOURCE6: Field = Frame(22);
    pub const DESTINATION6: Field = Frame(38);
    pub const PAYLOAD6: Field = Frame(54);
    pub const DISCOVERY_TARGET: Field = Frame(62);
}

/// A NIC that gets the filter.
pub struct FilteredNic<'a> {
    pub index: u32,
    pub name: &'a str,
    pub mac: Mac,
    pub ips: &'a [IpAddr],
}

/// Every chain of the filter. One comes before those that go to it. Only `with_peers` does it use [`PEERS`].
pub fn chains(nics: &[FilteredNic], with_peers: bool) -> Vec<Chain> {
    let mut chains = vec![
        by_destination(TO_IPV4, (at::DESTINATION4, Ip::V4), with_peers),
        by_destination(TO_IPV6, (at::DESTINATION6, Ip::V6), with_peers),
        send_ipv4(),
        send_ipv6(),
    ];
    for nic in nics {
        let mut rules = Vec::from_iter(nic.ips.iter().map(|ip| nic.tcp_from(*ip)));
        rules.push(Rule::new([nic.sends(ETH_P_IP), own(at::SOURCE4, Ip::V4)], Goto(SEND_IPV4.into())));
        if nic.ips.iter().any(IpAddr::is_ipv6) {
            let discovery = nic.discovery();
            rules.extend(nic.ipv6(&discovery.name));
            chains.push(discovery);
        }
        rules.extend(nic.arp());
        let (egress, ingress) = (Hook::Egress(nic.name.into()), Hook::Ingress(nic.name.into()));
        chains.push(Chain::new(&egress_chain(nic.index), Some(egress), rules, Drop));
        chains.push(Chain::new(&format!("in-{}", nic.index), Some(ingress), receive(with_peers), Accept));
    }
    chains
}

/// The name of a chain that only a filtered link has.
pub fn egress_chain(index: u32) -> String {
    format!("out-{index}")
}

/// It goes by addresses, because a packet from another rack has the router's MAC. ARP and neighbour discovery pass
/// from anyone, so that the probes find a duplicate in another namespace, and so that neither waits for [`PEERS`].
fn receive(with_peers: bool) -> Vec<Rule> {
    let is = |ether_type: i32| Test::Is(Field::Protocol, (ether_type as u16).to_be_bytes().into());
    let ipv4_from = |set| [is(ETH_P_IP), Test::In(Network(12), Ip::V4, set)];
    let ipv6_from = |set| [is(ETH_P_IPV6), Test::In(Network(8), Ip::V6, set)];
    let mut rules = Vec::new();
    if with_peers {
        rules.extend([Rule::new(ipv4_from(PEERS), Accept), Rule::new(ipv6_from(PEERS), Accept)]);
    }
    rules.extend([Rule::new(ipv4_from(GUARDED), Drop), Rule::new([is(ETH_P_IP)], Accept)]);
    rules.extend([SOLICITATION, ADVERTISEMENT].map(|kind| {
        let (header, kind) = (Test::Is(Network(6), vec![ICMPV6, UNROUTED]), Test::Is(Network(40), vec![kind]));
        Rule::new([header, kind, is(ETH_P_IPV6)], Accept)
    }));
    rules.push(Rule::new(ipv6_from(GUARDED), Drop));
    rules
}

/// The receiver checks too. This keeps data that TCP sends again from the next holder of a peer's address.
fn by_destination(name: &str, (field, ip): (Field, Ip), with_peers: bool) -> Chain {
    let to_peer = with_peers.then(|| Rule::new([Test::In(field, ip, PEERS)], Accept));
    let rules = to_peer.into_iter().chain([Rule::new([Test::In(field, ip, GUARDED)], Drop)]);
    Chain::new(name, None, rules.collect(), Accept)
}

fn send_ipv4() -> Chain {
    let protocol = |number: i32| Test::Is(at::PROTOCOL, vec![number as u8]);
    let first_fragment = Test::Masked { field: at::FRAGMENT_OFFSET, mask: vec![0x1f, 0xff], value: vec![0, 0] };
    let to_client = Test::Is(at::DESTINATION_PORT4, DHCP_CLIENT.to_be_bytes().into());
    let rules = vec![
        Rule::new([protocol(IPPROTO_UDP), first_fragment, to_client], Drop),
        // Options would move the port, and can name another destination.
        Rule::new([Test::Is(at::VERSION_AND_SIZE, vec![NO_OPTIONS])], Goto(TO_IPV4.into())),
        Rule::new([protocol(IPPROTO_IGMP)], Goto(TO_IPV4.into())),
    ];
    Chain::new(SEND_IPV4, None, rules, Drop)
}

/// A DHCPv6 client listens on its link-local address, and any header in front could hide the port.
fn send_ipv6() -> Chain {
    let link_local = Test::Masked { field: at::DESTINATION6, mask: vec![0xff, 0xc0], value: vec![0xfe, 0x80] };
    Chain::new(SEND_IPV6, None, vec![Rule::new([link_local], Drop)], Goto(TO_IPV6.into()))
}

impl FilteredNic<'_> {
    fn sends(&self, ether_type: i32) -> Test {
        Test::Is(at::SOURCE_MAC_AND_TYPE, [&self.mac[..], &(ether_type as u16).to_be_bytes()].concat())
    }

    /// A short cut for most of the traffic, which saves a lookup in [`OWN`].
    fn tcp_from(&self, ip: IpAddr) -> Rule {
        let tcp = |field| Test::Is(field, vec![IPPROTO_TCP as u8]);
        match ip {
            IpAddr::V4(ip) => {
                let start = [&self.mac[..], &(ETH_P_IP as u16).to_be_bytes(), &[NO_OPTIONS]].concat();
                let (start, source) =
                    (Test::Is(at::SOURCE_MAC_AND_TYPE, start), Test::Is(at::SOURCE4, ip.octets().into()));
                Rule::new([start, tcp(at::PROTOCOL), source], Goto(TO_IPV4.into()))
            }
            IpAddr::V6(ip) => {
                let source = Test::Is(at::SOURCE6, ip.octets().into());
                Rule::new([self.sends(ETH_P_IPV6), tcp(at::NEXT_HEADER), source], Goto(TO_IPV6.into()))
            }
        }
    }

    /// A question about one of its own addresses comes from none.
    fn arp(&self) -> [Rule; 2] {
        let ethernet_and_ipv4 = Test::Is(at::ARP_FORMAT, vec![0, 1, 8, 0, 6, 4]);
        let arp = [self.sends(ETH_P_ARP), ethernet_and_ipv4, Test::Is(at::ARP_SENDER_MAC, self.mac.into())];
        let from_none = vec![Test::Is(at::ARP_SENDER, vec![0; 4]), own(at::ARP_TARGET, Ip::V4)];
        [vec![own(at::ARP_SENDER, Ip::V4)], from_none].map(|who| Rule::new(arp.iter().cloned().chain(who), Accept))
    }

    /// Any header in front of it could hide neighbour discovery, so all that has its hop limit goes to `discovery`.
    fn ipv6(&self, discovery: &str) -> Vec<Rule> {
        let rule = |tests: &[Test], verdict| Rule::new([&[self.sends(ETH_P_IPV6)], tests].concat(), verdict);
        let (global, link_local) = (own(at::SOURCE6, Ip::V6), self.link_local(at::SOURCE6));
        let (from_none, unrouted) = (Test::Is(at::SOURCE6, vec![0; 16]), Test::Is(at::HOP_LIMIT, vec![UNROUTED]));
        let solicits = Test::Is(at::PAYLOAD6, vec![SOLICITATION]);
        let mut rules = vec![
            rule(&[unrouted, global.clone()], Goto(discovery.into())),
            rule(&[global], Goto(SEND_IPV6.into())),
            rule(&[from_none.clone(), icmpv6_of(24), solicits, own(at::DISCOVERY_TARGET, Ip::V6)], Accept),
        ];
        // A switch forwards no solicitation to a NIC that has not reported its groups.
        for (source, report) in MLD_REPORTS.iter().flat_map(|it| [(&link_local, *it), (&from_none, *it)]) {
            let for_one_hop = Test::Is(at::NEXT_HEADER, vec![IPPROTO_HOPOPTS as u8, 1]);
            let router_alert = Test::Is(at::PAYLOAD6, vec![ICMPV6, 0, 5, 2, 0, 0, 1, 0, report]);
            rules.push(rule(&[for_one_hop, router_alert, source.clone()], Accept));
        }
        rules.push(rule(&[link_local], Goto(discovery.into())));
        rules
    }

    fn discovery(&self) -> Chain {
        // The size of the one option, which is 8 bytes, and the MAC in it.
        let names_own_mac = Test::Is(Frame(79), [&[1][..], &self.mac].concat());
        let kind = |kind| Test::Is(at::PAYLOAD6, vec![kind]);
        let mut rules = Vec::new();
        for form in [vec![icmpv6_of(24)], vec![icmpv6_of(32), names_own_mac]] {
            let targets = [own(at::DISCOVERY_TARGET, Ip::V6), self.link_local(at::DISCOVERY_TARGET)];
            let advertisements = targets.map(|target| vec![kind(ADVERTISEMENT), target]);
            let messages = advertisements.into_iter().chain([vec![kind(SOLICITATION)]]);
            rules.extend(messages.map(|message| Rule::new([form.clone(), message].concat(), Accept)));
        }
        // Multicast DNS uses the same hop limit.
        let udp = Test::Is(at::NEXT_HEADER, vec![IPPROTO_UDP as u8]);
        rules.push(Rule::new([udp, own(at::SOURCE6, Ip::V6)], Goto(SEND_IPV6.into())));
        Chain::new(&format!("discovery-{}", self.index), None, rules, Drop)
    }

    /// The kernel makes the address from the MAC. An ipvlan has a number in the middle, and does not flip a bit.
    fn link_local(&self, field: Field) -> Test {
        let [a, b, c, d, e, f] = self.mac;
        let mask = [[0xff; 8], [!2, 0xff, 0xff, 0, 0, 0xff, 0xff, 0xff]].concat();
        Test::Masked { field, mask, value: vec![0xfe, 0x80, 0, 0, 0, 0, 0, 0, a & !2, b, c, 0, 0, d, e, f] }
    }
}

fn own(field: Field, ip: Ip) -> Test {
    Test::In(field, ip, OWN)
}

/// A message of this length, straight after the IP header. A receiver ignores what a frame has beyond it.
fn icmpv6_of(length: u8) -> Test {
    Test::Is(at::PAYLOAD_LENGTH, vec![0, length, ICMPV6, UNROUTED])
}
