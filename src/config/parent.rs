//! The ways to name a node's NIC. No link name holds `:` or `/`, so the spelling tells them apart.

use std::fmt;
use std::str::FromStr;

use ipnet::IpNet;
use serde::Deserialize;

use super::values::{Subnet, check_link_name};

/// One way to find a node's NIC.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Parent {
    /// By its name: `eth1`.
    Name(String),
    /// By its MAC: `0c:42:a1:00:00:01`.
    Mac([u8; 6]),
    /// By its PCI address, in lower case and with the domain: `0000:3b:00.0`.
    Pci(String),
    /// By an address that the node has on it: `192.168.50.0/24`.
    Subnet(IpNet),
}

impl FromStr for Parent {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text.contains('/') {
            return Subnet::try_from(text.to_owned()).map(|subnet| Self::Subnet(subnet.into()));
        }
        if let Some(parent) = mac(text).map(Self::Mac).or_else(|| pci(text).map(Self::Pci)) {
            return Ok(parent);
        }
        if text.contains(':') || text.parse::<std::net::IpAddr>().is_ok() {
            return Err(format!(
                "`{text}` names no NIC; write a name (eth1), a MAC (0c:42:a1:00:00:01), \
                 a PCI address (0000:3b:00.0) or a subnet (192.168.50.0/24)"
            ));
        }
        check_link_name(text).map(|()| Self::Name(text.into()))
    }
}

impl TryFrom<String> for Parent {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Parent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(text) | Self::Pci(text) => f.write_str(text),
            Self::Mac(mac) => f.write_str(&mac.map(|byte| format!("{byte:02x}")).join(":")),
            Self::Subnet(subnet) => subnet.fmt(f),
        }
    }
}

fn is_hex(text: &str, digits: std::ops::RangeInclusive<usize>) -> bool {
    digits.contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn mac(text: &str) -> Option<[u8; 6]> {
    let bytes = text.split([':', '-']).map(|part| u8::from_str_radix(part, 16).ok().filter(|_| is_hex(part, 2..=2)));
    bytes.collect::<Option<Vec<_>>>()?.try_into().ok()
}

/// `lspci` leaves the domain out, and `nvidia-smi` gives it eight digits.
fn pci(text: &str) -> Option<String> {
    let (rest, function) = text.split_once('.')?;
    let (domain, bus, device) = match *rest.split(':').collect::<Vec<_>>() {
        [bus, device] => ("0000", bus, device),
        [domain, bus, device] => (domain, bus, device),
        _ => return None,
    };
    let domain = u32::from_str_radix(domain, 16).ok().filter(|_| is_hex(domain, 4..=8))?;
    let valid = is_hex(bus, 2..=2) && is_hex(device, 2..=2) && is_hex(function, 1..=1);
    valid.then(|| format!("{domain:04x}:{bus}:{device}.{function}").to_ascii_lowercase())
}
