//! The config's addresses and numbers, each with an error that says what to write.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use serde::Deserialize;

/// A prefix with no host bits set.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Subnet(IpNet);

impl TryFrom<String> for Subnet {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let text = text.trim();
        // `IpNet` alone would take 010.0.0.0, which some tools read as octal.
        let parsed = text.split_once('/').and_then(|(ip, bits)| IpNet::new(ip.parse().ok()?, bits.parse().ok()?).ok());
        match parsed {
            Some(net) if net == net.trunc() => Ok(Self(net)),
            Some(net) => Err(format!("`{text}` has host bits set; write {}", net.trunc())),
            None => Err(format!("`{text}` is no prefix; write one such as 172.20.0.0/16 or fd00:20::/64")),
        }
    }
}

impl From<Subnet> for IpNet {
    fn from(subnet: Subnet) -> Self {
        subnet.0
    }
}

/// A router's address.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Gateway(IpAddr);

impl TryFrom<String> for Gateway {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let address = text.trim().parse().ok().filter(|ip: &IpAddr| !ip.is_unspecified() && !ip.is_multicast());
        address.map(Self).ok_or_else(|| format!("`{text}` is no router's address; write one such as 172.20.0.1"))
    }
}

impl From<Gateway> for IpAddr {
    fn from(gateway: Gateway) -> Self {
        gateway.0
    }
}

/// A run of addresses: one, a prefix, or the first and the last with a dash between them.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Span(RangeInclusive<IpAddr>);

impl TryFrom<String> for Span {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.contains('/') {
            return Subnet::try_from(text).map(|Subnet(net)| Self(net.network()..=net.broadcast()));
        }
        let (first, last) = text.split_once('-').unwrap_or((&text, &text));
        match (first.trim().parse::<IpAddr>(), last.trim().parse::<IpAddr>()) {
            (Ok(first), Ok(last)) if first <= last && first.is_ipv4() == last.is_ipv4() => Ok(Self(first..=last)),
            _ => Err(format!("`{text}` names no addresses; write 10.1.0.9, 10.1.0.8/29 or 10.1.0.1-10.1.0.20")),
        }
    }
}

impl From<Span> for RangeInclusive<IpAddr> {
    fn from(span: Span) -> Self {
        span.0
    }
}

/// An MTU that IPv4 allows.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Mtu(u16);

impl TryFrom<String> for Mtu {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let mtu = text.trim().parse().ok().filter(|mtu| *mtu >= 576).map(Self);
        mtu.ok_or_else(|| format!("`{text}` is no MTU; write a number of bytes from 576 to 65535, such as 9000"))
    }
}

impl From<Mtu> for u32 {
    fn from(mtu: Mtu) -> Self {
        mtu.0.into()
    }
}

/// An 802.1Q VLAN ID.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Vlan(u16);

impl TryFrom<String> for Vlan {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let id = text.trim().parse().ok().filter(|id| (1..=4094).contains(id)).map(Self);
        id.ok_or_else(|| format!("`{text}` is no VLAN ID; write a number from 1 to 4094"))
    }
}

impl From<Vlan> for u16 {
    fn from(vlan: Vlan) -> Self {
        vlan.0
    }
}

/// Refuses what the kernel would, and what would need quoting in the files that name the NIC.
pub(super) fn check_link_name(name: &str) -> Result<(), String> {
    let plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
    if name.len() > 15 {
        Err(format!("`{name}` is too long for an interface name; use at most 15 characters"))
    } else if !name.starts_with(|c: char| c.is_ascii_alphanumeric()) || !name.chars().all(plain) {
        Err(format!(
            "`{name}` is no interface name; use letters, digits, `-`, `_` and `.`, with a letter or digit first"
        ))
    } else if matches!(name, "lo" | "all" | "default") {
        Err(format!("the kernel reserves the interface name `{name}`; choose another"))
    } else {
        Ok(())
    }
}
