//! ICMP echoes between two addresses, which the peer's kernel answers before any of its containers runs.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};

use socket2::{Domain, Protocol, Socket, Type};

use super::frames::checksum;
use crate::sys::socket::forbid_fragments;

/// The size of a small echo, IP header included.
pub(super) const SMALL: u32 = 64;

/// The echoes of one pair of addresses.
pub(super) struct IcmpEcho {
    pub socket: Socket,
    from: IpAddr,
    to: IpAddr,
    /// Tells our replies from those of other pods that share the namespace.
    token: [u8; 8],
    /// How many rounds of a small echo, sent after a full one, were answered.
    pub small_answers: u32,
    pub full_answered: bool,
    /// Why the last echo could not be sent.
    pub error: Option<io::Error>,
}

impl IcmpEcho {
    /// The socket is bound to an address and not to a link, so that the routing is tested too.
    pub fn open(from: IpAddr, to: IpAddr) -> io::Result<Self> {
        let (domain, protocol) =
            if from.is_ipv6() { (Domain::IPV6, Protocol::ICMPV6) } else { (Domain::IPV4, Protocol::ICMPV4) };
        let socket = Socket::new(domain, Type::RAW.nonblocking(), Some(protocol))?;
        socket.bind(&SocketAddr::new(from, 0).into())?;
        forbid_fragments(&socket, from.is_ipv6())?;
        // Connecting keeps other peers' replies out of the buffer. If there is no route, sending says so.
        let _ = socket.connect(&SocketAddr::new(to, 0).into());
        let token = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?.to_ne_bytes();
        Ok(Self { socket, from, to, token, small_answers: 0, full_answered: false, error: None })
    }

    /// Sends an echo that makes an IP packet of `size` bytes.
    pub fn send(&mut self, size: u32) {
        let (header, request) = if self.from.is_ipv6() { (40, 128) } else { (20, 8) };
        let mut packet = vec![0; size.clamp(SMALL, u16::MAX.into()) as usize - header];
        packet[0] = request;
        packet[7] = u8::from(size > SMALL);
        packet[8..16].copy_from_slice(&self.token);
        // The kernel sums ICMPv6 itself.
        if self.from.is_ipv4() {
            // The rest is zeros, which add nothing.
            let sum = checksum(&[&packet[..16]]);
            packet[2..4].copy_from_slice(&sum);
        }
        self.error = self.socket.send_to(&packet, &SocketAddr::new(self.to, 0).into()).err();
    }

    /// Takes in the replies that have come.
    pub fn receive(&mut self) {
        let mut buffer = [0; 80];
        for _ in 0..64 {
            let packet = match (&self.socket).read(&mut buffer) {
                Ok(length) => &buffer[..length],
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                // An ICMP error, which reading has cleared.
                Err(_) => continue,
            };
            let (header, reply) = match packet.first() {
                Some(first) if self.from.is_ipv4() => (usize::from(first & 0xf) * 4, 0),
                _ => (0, 129),
            };
            if let Some([kind, _, _, _, _, _, _, full, token @ ..]) = packet.get(header..header + 16)
                && *kind == reply
                && *token == self.token
            {
                self.full_answered |= *full == 1;
                self.small_answers += u32::from(*full == 0);
            }
        }
    }
}
