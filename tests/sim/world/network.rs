//! Packets between keepers. They travel as typed messages: `tests/wire.rs` covers the bytes.

use std::net::{IpAddr, SocketAddr};

use super::keeper::Input;
use super::{Disruption, Event, KeySet, LinkFault, MS, Seen, State};
use crate::protocol::message::{Body, Message};

pub const PORT: u16 = 7000;
const CONTROLLER_PORT: u16 = 7001;

#[derive(Clone)]
pub struct Packet {
    pub from: SocketAddr,
    /// The keys that it is signed with.
    pub keys: KeySet,
    pub message: Message,
}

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
            Body::Heartbeat { request, .. } => self.hosts[node].boot.request = request,
            Body::Query => self.coverage.note(Seen::Query),
            Body::Promise { .. } => {
                let (now, ward) = (self.now, &mut self.hosts[node_at(to)].boot);
                if ward.id == message.ward.boot {
                    ward.note_answer(node, now);
                }
            }
            _ => {}
        }
        let packet = Packet { from: self.hosts[node].address, keys: *self.hosts[node].keys.current(), message };
        self.transmit(node, to, packet);
    }

    pub(super) fn send_as_controller(&mut self, node: usize, to: SocketAddr, message: Message) {
        let from = SocketAddr::new(self.hosts[node].address.ip(), CONTROLLER_PORT);
        self.transmit(node, to, Packet { from, keys: self.secret.set_of(self.secret.key()), message });
    }

    fn transmit(&mut self, node: usize, to: SocketAddr, packet: Packet) {
        let (mut delay, mut replay) = (self.rng.u64(MS / 20..MS), None);
        for period in self.disruptions.active() {
            let Disruption::Link(senders, receivers, fault) = &period.disruption else { continue };
            match *fault {
                _ if !senders.has(node) || !receivers.has(node_at(to)) => {}
                LinkFault::Cut => return,
                LinkFault::Loss(percent) if self.rng.u8(..100) < percent => return,
                LinkFault::Loss(_) => {}
                LinkFault::Delay(by) => delay += by,
                LinkFault::Jitter(most) => delay += self.rng.u64(..=most),
                LinkFault::Backlog(factor) => delay += (self.now - period.from) * factor,
                LinkFault::Replay(most) => replay = Some(most),
            }
        }
        while let Some(most) = replay.filter(|_| self.chance(40)) {
            let to = if self.chance(10) { self.hosts[self.rng.usize(..self.hosts.len())].address } else { to };
            let at = self.now + delay + self.up_to(most);
            self.queue.push(at, Event::Packet { to, packet: packet.clone() });
        }
        self.queue.push(self.now + delay, Event::Packet { to, packet });
    }

    pub(super) fn deliver(&mut self, to: SocketAddr, packet: Packet) {
        let node = node_at(to);
        if self.hosts[node].address == to {
            self.give_keeper(node, Input::Packet(packet));
        } else if to.port() == CONTROLLER_PORT {
            self.answers.push(packet.message);
        }
    }
}
