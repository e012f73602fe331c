//! The ward's side: heartbeats go out, and promises make a permit (rules 1 and 4).

use std::net::SocketAddr;
use std::time::Duration;

use arrayvec::ArrayVec;

use crate::protocol::choice::SHORTLIST;
use crate::protocol::command::GuardianStatus;
use crate::protocol::ids::{NodeName, NodeUid, Session, Ward};
use crate::protocol::message::{Body, FenceRequest, MOST_PATHS, Message, PacketRefusal};
use crate::protocol::quorum::{Guardian, Guardians};
use crate::protocol::time::{Time, Timing};

pub(super) struct Permit {
    /// Each set that the Lease may name: the committed one, and at most one proposed.
    sets: Vec<Guardians>,
    /// When the newest heartbeat or write that makes a permit was sent.
    permit_start: Option<Time>,
    probed: Vec<Guardian>,
    probe_until: Time,
    peers: Vec<Peer>,
}

struct Peer {
    name: NodeName,
    uid: NodeUid,
    addresses: ArrayVec<SocketAddr, MOST_PATHS>,
    selected: bool,
    session: Session,
    /// The newest stamp in any reply.
    replied: Option<Time>,
    /// The newest stamp promised, on each path.
    promised: [Option<Time>; MOST_PATHS],
    round_trip: Duration,
    load: u16,
}

impl Peer {
    fn new(guardian: &Guardian) -> Self {
        let (addresses, selected, session, replied, promised, round_trip, load) = Default::default();
        let (name, uid) = (guardian.name.clone(), guardian.uid.clone());
        Self { name, uid, addresses, selected, session, replied, promised, round_trip, load }
    }

    fn promised(&self) -> Option<Time> {
        self.promised.into_iter().max().flatten()
    }
}

impl Permit {
    pub fn new(sets: Vec<Guardians>, permit_start: Option<Time>) -> Self {
        let mut permit = Self { sets, permit_start, probed: Vec::new(), probe_until: Time(0), peers: Vec::new() };
        permit.align_peers();
        permit
    }

    pub fn sets(&self) -> &[Guardians] {
        &self.sets
    }

    pub fn permit_start(&self) -> Option<Time> {
        self.permit_start
    }

    pub fn extend(&mut self, sent: Time) {
        self.permit_start = self.permit_start.max(Some(sent));
    }

    /// When the newest heartbeat was sent that `P` of *every* set have answered.
    pub fn promised(&self) -> Option<Time> {
        let promised = |uid: &NodeUid| self.peers.iter().find(|peer| peer.uid == *uid)?.promised();
        self.sets.iter().map(|set| set.newest_promised(promised)).min().flatten()
    }

    /// Adds a set that a write is about to name. True if that changed anything.
    pub fn propose(&mut self, guardians: Guardians) -> bool {
        let new = self.sets.len() < 2 && !self.sets.contains(&guardians);
        if new {
            self.sets.push(guardians);
            self.align_peers();
        }
        new
    }

    /// Keeps only the set that a successful write named. True if that changed anything.
    pub fn settle(&mut self, guardians: Guardians) -> bool {
        let new = self.sets != std::slice::from_ref(&guardians);
        if new {
            self.sets = vec![guardians];
            self.align_peers();
        }
        new
    }

    pub fn probe(&mut self, mut candidates: Vec<Guardian>, until: Time) {
        candidates.truncate(SHORTLIST);
        (self.probed, self.probe_until) = (candidates, until);
        self.align_peers();
    }

    pub fn end_probe(&mut self, now: Time) {
        if !self.probed.is_empty() && now >= self.probe_until {
            self.probe(Vec::new(), now);
        }
    }

    /// One heartbeat for each address of each peer, or of `only` that one.
    pub fn heartbeats<'a>(
        &'a self,
        now: Time,
        ward: &'a Ward,
        timing: Timing,
        (request, relying): (Option<FenceRequest>, bool),
        only: Option<&'a NodeUid>,
    ) -> impl Iterator<Item = (SocketAddr, Message)> + 'a {
        self.peers.iter().filter(move |peer| only.is_none_or(|uid| peer.uid == *uid)).flat_map(move |peer| {
            (0..).zip(&peer.addresses).map(move |(path, address)| {
                let body =
                    Body::Heartbeat { path, every_ms: timing.heartbeat_ms, selected: peer.selected, relying, request };
                let (ward, guardian) = (ward.clone(), peer.uid.clone());
                (*address, Message { ward, guardian, stamp: now, session: peer.session, body })
            })
        })
    }

    pub fn challenged(&mut self, message: &Message) -> Result<(), PacketRefusal> {
        let peer = self.peer(&message.guardian)?;
        if Some(message.stamp) <= peer.replied || message.session == peer.session {
            return Err(PacketRefusal::Replayed);
        }
        (peer.session, peer.replied) = (message.session, Some(message.stamp));
        Ok(())
    }

    /// Takes a promise, and says whether it came from a guardian rather than a candidate.
    pub fn promise(&mut self, now: Time, message: &Message, path: u8, load: u16) -> Result<bool, PacketRefusal> {
        let peer = self.peer(&message.guardian)?;
        let stamp = Some(message.stamp);
        if stamp <= *peer.promised.get(usize::from(path)).ok_or(PacketRefusal::Malformed)? {
            return Err(PacketRefusal::Replayed);
        }
        if stamp > peer.promised() {
            (peer.round_trip, peer.load) = (now.since(message.stamp), load);
        }
        peer.promised[usize::from(path)] = stamp;
        peer.replied = peer.replied.max(stamp);
        Ok(peer.selected)
    }

    pub fn contacts(&self) -> Vec<GuardianStatus> {
        let contact = |peer: &Peer| GuardianStatus {
            name: peer.name.clone(),
            uid: peer.uid.clone(),
            promised: peer.promised(),
            round_trip: peer.round_trip,
            load: peer.load,
        };
        self.peers.iter().map(contact).collect()
    }

    fn peer(&mut self, uid: &NodeUid) -> Result<&mut Peer, PacketRefusal> {
        self.peers.iter_mut().find(|peer| peer.uid == *uid).ok_or(PacketRefusal::Stray)
    }

    /// Makes `peers` the guardians and candidates, keeping what is known of those that stay.
    fn align_peers(&mut self) {
        for peer in &mut self.peers {
            peer.addresses.clear();
            peer.selected = false;
        }
        let guardians = self.sets.iter().flat_map(|set| set.iter()).map(|guardian| (guardian, true));
        for (guardian, selected) in guardians.chain(self.probed.iter().map(|candidate| (candidate, false))) {
            let index = self.peers.iter().position(|peer| peer.uid == guardian.uid).unwrap_or_else(|| {
                self.peers.push(Peer::new(guardian));
                self.peers.len() - 1
            });
            let peer = &mut self.peers[index];
            peer.selected |= selected;
            for address in guardian.addresses.iter() {
                if !peer.addresses.contains(address) && !peer.addresses.is_full() {
                    peer.addresses.push(*address);
                }
            }
        }
        self.peers.retain(|peer| !peer.addresses.is_empty());
    }
}
