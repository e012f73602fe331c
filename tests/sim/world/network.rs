//! Packets between keepers. They travel as typed messages: `tests/wire.rs` covers the bytes.

use std::net::{IpAddr, SocketAddr};

use super::keeper::Input;
use super::{Event, LinkHarm, MS, Seen, State, Trouble};
use crate::protocol::message::{Body, Message};

pub const PORT: u16 = 7000;

/// A node's address after it has changed `moves` times.
pub fn address(node: usize, moves: u8) -> SocketAddr {
    SocketAddr::from(([10, moves, (node >> 8) as u8, node as u8], PORT))
}

pub fn node_at(address: SocketAddr) -> usize {
    let IpAddr::V4(ip) = address.ip() else { unreachable!("nodes have IPv4 addresses") };
    (ip.to_bits() & 0xffff) as usize
}

impl State {
    pub(super) fn send(&mut self, node: usize, to: SocketAddr, message: Message) {
        self.meter.packets += 1;
        match message.body {
            Body::Heartbeat { plea, .. } => self.hosts[node].boot.plea = plea,
            Body::Query => self.tally.note(Seen::Query),
            _ => {}
        }
        let (from, mut delay, mut replay) = (self.hosts[node].address, self.rng.u64(MS / 20..MS), None);
        for spell in self.troubles.active() {
            let Trouble::Link(senders, receivers, harm) = &spell.trouble else { continue };
            match *harm {
                _ if !senders.has(node) || !receivers.has(node_at(to)) => {}
                LinkHarm::Cut => return,
                LinkHarm::Loss(percent) if self.rng.u8(..100) < percent => return,
                LinkHarm::Loss(_) => {}
                LinkHarm::Delay(by) => delay += by,
                LinkHarm::Jitter(most) => delay += self.rng.u64(..=most),
                LinkHarm::Backlog(factor) => delay += (self.now - spell.from) * factor,
                LinkHarm::Replay(most) => replay = Some(most),
            }
        }
        while let Some(most) = replay.filter(|_| self.chance(40)) {
            let to = if self.chance(10) { self.hosts[self.rng.usize(..self.hosts.len())].address } else { to };
            let at = self.now + delay + self.up_to(most);
            self.queue.push(at, Event::Packet { to, from, message: message.clone() });
        }
        self.queue.push(self.now + delay, Event::Packet { to, from, message });
    }

    pub(super) fn deliver(&mut self, to: SocketAddr, from: SocketAddr, message: Message) {
        let node = node_at(to);
        if self.hosts[node].address == to {
            self.give_keeper(node, Input::Packet(from, message));
        }
    }
}
