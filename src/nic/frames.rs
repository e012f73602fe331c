//! ARP and neighbour discovery, to learn every MAC that claims an address. The kernel's own table keeps only one.

use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use socket2::{Domain, SockFilter, Socket, Type};

use crate::sys::socket::bind_to_link;

pub(super) type Mac = [u8; 6];

const ARP: u16 = 0x0806;
const IPV6: u16 = 0x86dd;
const ICMPV6: u8 = 58;
const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;

/// Asks who holds addresses of one family on one link. Closing it takes milliseconds.
pub(super) struct NeighborProbe {
    pub socket: Socket,
    mac: Mac,
    ip: IpAddr,
}

impl NeighborProbe {
    pub fn open(link: u32, mac: Mac, ip: IpAddr) -> io::Result<Self> {
        let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)?;
        // Keeps the frames with one byte as given: an ARP reply's operation, or an advertisement's ICMPv6 type.
        let (ether_type, offset, byte) = if ip.is_ipv4() { (ARP, 21, 2) } else { (IPV6, 54, ADVERTISEMENT) };
        let (load_byte, skip_unless_equal, keep_bytes) = (0x30, 0x15, 0x06);
        socket.attach_filter(&[
            SockFilter::new(load_byte, 0, 0, offset),
            SockFilter::new(skip_unless_equal, 0, 1, byte.into()),
            SockFilter::new(keep_bytes, 0, 0, 128),
            SockFilter::new(keep_bytes, 0, 0, 0),
        ])?;
        bind_to_link(&socket, link, ether_type)?;
        Ok(Self { socket, mac, ip })
    }

    /// Asks who holds `target`. A question that is lost is asked again in the next round.
    pub fn solicit(&self, target: IpAddr) {
        // A host ignores a question that seems to come from itself, so we ask for our own address from none.
        let own = target == self.ip;
        let frame = match (self.ip, target) {
            (IpAddr::V4(ip), IpAddr::V4(target)) => {
                arp_request(self.mac, if own { Ipv4Addr::UNSPECIFIED } else { ip }, target)
            }
            (IpAddr::V6(ip), IpAddr::V6(target)) => {
                solicitation(self.mac, if own { Ipv6Addr::UNSPECIFIED } else { ip }, target)
            }
            _ => return,
        };
        let _ = self.socket.send(&frame);
    }

    /// The replies that have come: an address, and the MAC that claims it.
    pub fn replies(&self) -> impl Iterator<Item = (IpAddr, Mac)> {
        let mut frame = [0; 128];
        let read = move || (&self.socket).read(&mut frame).ok().map(|length| parse_reply(&frame[..length]));
        std::iter::from_fn(read).take(256).flatten()
    }
}

fn arp_request(mac: Mac, from: Ipv4Addr, target: Ipv4Addr) -> Vec<u8> {
    let ethernet_ipv4_request = [0, 1, 8, 0, 6, 4, 0, 1];
    [&[0xff; 6][..], &mac, &ARP.to_be_bytes(), &ethernet_ipv4_request, &mac, &from.octets(), &[0; 6], &target.octets()]
        .concat()
}

fn solicitation(mac: Mac, from: Ipv6Addr, target: Ipv6Addr) -> Vec<u8> {
    let [.., a, b, c] = target.octets();
    let group = [0xff, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0xff, a, b, c];
    let mut message = [&[SOLICITATION, 0, 0, 0, 0, 0, 0, 0][..], &target.octets()].concat();
    if !from.is_unspecified() {
        let source_mac_option = [1, 1];
        message.extend(source_mac_option.into_iter().chain(mac));
    }
    let length = message.len() as u8;
    let sum = checksum(&[&from.octets(), &group, &[0, length, 0, ICMPV6], &message]);
    message[2..4].copy_from_slice(&sum);
    let header = [0x60, 0, 0, 0, 0, length, ICMPV6, 255];
    [&[0x33, 0x33, 0xff, a, b, c][..], &mac, &IPV6.to_be_bytes(), &header, &from.octets(), &group, &message].concat()
}

/// The address that an ARP reply or a neighbour advertisement claims, and for which MAC.
fn parse_reply(frame: &[u8]) -> Option<(IpAddr, Mac)> {
    fn at<const N: usize>(frame: &[u8], offset: usize) -> Option<[u8; N]> {
        frame.get(offset..)?.first_chunk().copied()
    }
    match u16::from_be_bytes(at(frame, 12)?) {
        ARP if at(frame, 20)? == [0, 2] => Some((at::<4>(frame, 28)?.into(), at(frame, 22)?)),
        IPV6 if at(frame, 20)? == [ICMPV6] && at(frame, 54)? == [ADVERTISEMENT] => {
            let has_target_mac_option = at(frame, 78) == Some([2, 1]);
            Some((at::<16>(frame, 62)?.into(), at(frame, if has_target_mac_option { 80 } else { 6 })?))
        }
        _ => None,
    }
}

/// The Internet checksum of `parts`, of which only the last may have an odd length.
pub(super) fn checksum(parts: &[&[u8]]) -> [u8; 2] {
    let words = parts.iter().flat_map(|part| part.chunks(2));
    let mut sum: u64 = words.map(|word| u64::from(word[0]) << 8 | u64::from(word.get(1).copied().unwrap_or(0))).sum();
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    (!(sum as u16)).to_be_bytes()
}
