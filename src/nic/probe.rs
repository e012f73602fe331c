//! Preflight: full-MTU echoes to peers, and a search for other holders of the same addresses.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};

use super::configure::open_netlink;
use super::echo::{IcmpEcho, SMALL};
use super::frames::{Mac, NeighborProbe};
use super::group::same_mtu;
use super::netlink::Netlink;
use super::observe::{Link, lacks_neighbor, mac_text};
use super::sandbox::off_thread_then_drop;
use super::{Fault, Nic, NicError, PodNics, Sandbox};

/// How long each round waits for its answers, in milliseconds.
const ROUNDS: [u64; 8] = [20, 30, 50, 100, 200, 200, 200, 200];
/// How soon an echo of the first round is repeated. The peer's filter may hear of this pod a moment after the echo.
const EARLY_REPEAT: Duration = Duration::from_millis(2);
/// How long to listen for a second holder of an address, when all else is well.
const LISTEN: Duration = Duration::from_millis(5);
/// In how many rounds a lasting fault must show. Loss, or a NIC that is just going away, must not fail a job.
const CONFIRMATIONS: u32 = 6;

/// Sends full-MTU probes from the sandbox to each of `peers` on each of `planes`, and listens for duplicate addresses.
///
/// Give it a bounded sample of the group. It takes a few milliseconds when all is well, and about a second when not.
pub async fn probe(
    sandbox: &Sandbox,
    planes: &[String],
    me: PodNics<'_>,
    peers: &[PodNics<'_>],
) -> Result<(), NicError> {
    let mut specs = Vec::new();
    for plane in planes {
        let nic_of = |member: &PodNics| {
            let nic = member.nics.get(plane).cloned().map(|nic| (member.pod.to_owned(), nic));
            nic.ok_or_else(|| Fault::NotYet.on(plane, format!("{} has no NIC on it yet", member.pod)))
        };
        let (pod, nic) = nic_of(&me)?;
        let peers = peers.iter().filter(|peer| peer.pod != me.pod).map(nic_of).collect::<Result<Vec<_>, _>>()?;
        for (peer, theirs) in &peers {
            same_mtu(plane, (&pod, &nic), (peer, theirs))?;
            if !nic.ips.iter().any(|ip| in_family(theirs, *ip).is_some()) {
                return Err(Fault::Incompatible.on(plane, format!("{pod} and {peer} have no address family in common")));
            }
        }
        for ipv4 in [true, false] {
            let Some(&ip) = nic.ips.iter().find(|ip| ip.is_ipv4() == ipv4) else { continue };
            let endpoint = |pod: &String, ip, nic: &Nic| Endpoint {
                pod: pod.clone(),
                ip,
                mac: hex::decode(nic.mac.replace(':', "")).unwrap_or_default(),
            };
            let peers = peers.iter().filter_map(|(peer, theirs)| Some(endpoint(peer, in_family(theirs, ip)?, theirs)));
            specs.push(ProbeSpec {
                plane: plane.clone(),
                me: endpoint(&pod, ip, &nic),
                peers: peers.collect(),
                nic: nic.clone(),
            });
        }
    }
    if specs.is_empty() {
        return Ok(());
    }
    let sandbox = sandbox.clone();
    off_thread_then_drop(move |probes: &mut Vec<Probe>| {
        sandbox.enter()?;
        let mut netlink = open_netlink()?;
        for spec in specs {
            probes.push(Probe::open(spec, sandbox.is_host(), &mut netlink)?);
        }
        run(probes, &mut netlink)
    })
    .await
}

/// What to probe on one plane, in one address family.
struct ProbeSpec {
    plane: String,
    nic: Nic,
    me: Endpoint,
    peers: Vec<Endpoint>,
}

struct Endpoint {
    pod: String,
    ip: IpAddr,
    mac: Vec<u8>,
}

/// A [`ProbeSpec`] in progress.
struct Probe {
    spec: ProbeSpec,
    /// The index of its NIC.
    link: u32,
    /// One for each peer.
    echoes: Vec<IcmpEcho>,
    neighbors: Option<NeighborProbe>,
    /// The peers for which the kernel is expected to ask, and for which nobody has answered yet.
    left_to_kernel: Vec<IpAddr>,
    /// For each MAC that answers for one of the probed addresses, a bit for each round in which it was heard.
    replies: BTreeMap<(IpAddr, Mac), u32>,
}

fn run(probes: &mut [Probe], netlink: &mut Netlink) -> Result<(), NicError> {
    probes.iter_mut().for_each(|probe| probe.begin(netlink));
    for (round, wait) in ROUNDS.into_iter().enumerate() {
        if round > 0 {
            probes.iter_mut().for_each(Probe::send_again);
        }
        if listen(probes, round, Duration::from_millis(wait)) {
            return Ok(());
        }
    }
    // A fault that will last says more than one that may pass.
    probes.iter().flat_map(Probe::faults).min_by_key(NicError::is_retryable).map_or(Ok(()), Err)
}

/// Takes in the answers of one round, and says whether every probe has passed.
fn listen(probes: &mut [Probe], round: usize, wait: Duration) -> bool {
    let sent = Instant::now();
    let (mut asked, mut end, mut answered) = (sent, sent + wait, 0);
    let mut repeat = (round == 0).then_some(sent + EARLY_REPEAT);
    loop {
        // The clock is read first, so that answers which came while this thread was held up still count.
        let now = Instant::now();
        receive(probes, round, Duration::ZERO);
        for probe in probes.iter_mut() {
            if probe.ask_in_kernels_place() {
                asked = Instant::now();
            }
        }
        // While answers keep coming, the rest are only queued, and a second round would lengthen that queue.
        let count = probes.iter().flat_map(|probe| &probe.echoes).filter(|echo| echo.full_answered).count();
        if round == 0 && count > answered {
            (answered, end) = (count, now + wait);
        }
        let passed = probes.iter().all(Probe::has_passed);
        let until = if passed { asked + LISTEN } else { end };
        if now > until {
            return passed;
        }
        if repeat.is_some_and(|due| now >= due) {
            probes.iter_mut().for_each(Probe::repeat_echoes);
            repeat = Some(now + (now - sent));
        }
        receive(probes, round, repeat.map_or(until, |due| due.min(until)) - now + Duration::from_millis(1));
    }
}

/// Takes in what has come, or else what comes first within `timeout`.
fn receive(probes: &mut [Probe], round: usize, timeout: Duration) {
    let mut sockets: Vec<_> =
        probes.iter().flat_map(Probe::sockets).map(|it| PollFd::new(it, PollFlags::POLLIN)).collect();
    let _ = poll(&mut sockets, timeout.as_millis() as u16);
    let ready: Vec<_> = sockets.iter().map(|socket| socket.any() != Some(false)).collect();
    let mut ready = ready.into_iter();
    probes.iter_mut().for_each(|probe| probe.receive(round, || ready.next() == Some(true)));
}

impl Probe {
    fn open(mut spec: ProbeSpec, on_host: bool, netlink: &mut Netlink) -> Result<Self, NicError> {
        let (plane, me) = (&spec.plane, &spec.me);
        // Two hostNetwork pods on one node have no path between them to test.
        spec.peers.retain(|peer| !on_host || peer.ip != me.ip || peer.mac != me.mac);
        if let Some(peer) = spec.peers.iter().find(|peer| peer.ip == me.ip) {
            return Err(Fault::DuplicateAddress
                .on(plane, format!("duplicate address: {} and {} both have {}", me.pod, peer.pod, me.ip)));
        }
        let failed = |error: &dyn std::fmt::Display| {
            Fault::NotYet.on(plane, format!("cannot probe from {} ({}): {error}", me.pod, me.ip))
        };
        let echoes = spec.peers.iter().map(|peer| IcmpEcho::open(me.ip, peer.ip)).collect::<Result<_, _>>();
        let echoes = echoes.map_err(|error| failed(&error))?;
        let link = Link::named(netlink, &spec.nic.interface).map_err(|error| failed(&error))?;
        let link = link.ok_or_else(|| failed(&"its NIC is gone"))?;
        // A node answers for its address from all of its NICs, and InfiniBand has frames of its own.
        let mac = Mac::try_from(link.mac).ok().filter(|_| !on_host);
        let neighbors =
            mac.map(|mac| NeighborProbe::open(link.index, mac, me.ip)).transpose().map_err(|error| failed(&error))?;
        Ok(Self { spec, link: link.index, echoes, neighbors, left_to_kernel: Vec::new(), replies: BTreeMap::new() })
    }

    fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        std::iter::once(&self.spec.me).chain(&self.spec.peers)
    }

    /// Sends the first round. Every NIC on the segment must handle each question, so each is asked only once: an echo
    /// to a peer whose MAC the kernel does not know makes the kernel ask, and the answers are heard here too.
    fn begin(&mut self, netlink: &mut Netlink) {
        self.neighbors.iter().for_each(|neighbors| neighbors.solicit(self.spec.me.ip));
        for (peer, echo) in self.spec.peers.iter().zip(&mut self.echoes) {
            match &self.neighbors {
                Some(_) if lacks_neighbor(netlink, self.link, peer.ip) => self.left_to_kernel.push(peer.ip),
                Some(neighbors) => neighbors.solicit(peer.ip),
                None => {}
            }
            echo.send(self.spec.nic.mtu);
        }
    }

    /// Asks for each peer that has answered an echo though the kernel seems not to have asked. Says if there was one.
    fn ask_in_kernels_place(&mut self) -> bool {
        let mut asked = false;
        for (peer, _) in self.spec.peers.iter().zip(&self.echoes).filter(|(_, echo)| echo.full_answered) {
            if self.left_to_kernel.extract_if(.., |ip| *ip == peer.ip).count() > 0 {
                self.neighbors.iter().for_each(|neighbors| neighbors.solicit(peer.ip));
                asked = true;
            }
        }
        asked
    }

    /// Repeats each unanswered echo, unless the kernel still holds it for want of the peer's MAC.
    fn repeat_echoes(&mut self) {
        for (peer, echo) in self.spec.peers.iter().zip(&mut self.echoes) {
            if !echo.full_answered && !self.left_to_kernel.contains(&peer.ip) {
                echo.send(self.spec.nic.mtu);
            }
        }
    }

    /// Sends a later round.
    fn send_again(&mut self) {
        self.left_to_kernel.clear();
        if let Some(neighbors) = &self.neighbors {
            self.endpoints().for_each(|endpoint| neighbors.solicit(endpoint.ip));
        }
        for echo in self.echoes.iter_mut().filter(|echo| !echo.full_answered) {
            echo.send(self.spec.nic.mtu);
            echo.send(SMALL);
        }
    }

    fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.echoes
            .iter()
            .map(|echo| echo.socket.as_fd())
            .chain(self.neighbors.iter().map(|neighbors| neighbors.socket.as_fd()))
    }

    /// Asks `is_ready` about each of [`Self::sockets`] in turn, and reads those that are.
    fn receive(&mut self, round: usize, mut is_ready: impl FnMut() -> bool) {
        self.echoes.iter_mut().filter(|_| is_ready()).for_each(IcmpEcho::receive);
        for reply in self.neighbors.iter().filter(|_| is_ready()).flat_map(NeighborProbe::replies) {
            if self.endpoints().any(|endpoint| endpoint.ip == reply.0) && self.replies.len() < 1024 {
                self.left_to_kernel.retain(|ip| *ip != reply.0);
                *self.replies.entry(reply).or_default() |= 1 << round;
            }
        }
    }

    /// Another holder's silence in one round may be loss, so once one is heard, every round is used.
    fn has_passed(&self) -> bool {
        self.echoes.iter().all(|echo| echo.full_answered) && self.other_holders().next().is_none()
    }

    /// Each MAC that claims a pod's address and is not that pod's, with the rounds in which it did.
    fn other_holders(&self) -> impl Iterator<Item = (&Endpoint, Mac, u32)> {
        self.replies.iter().filter_map(|(&(ip, mac), &rounds)| {
            let endpoint =
                self.endpoints().find(|endpoint| endpoint.ip == ip).filter(|endpoint| endpoint.mac != mac)?;
            // A fabric that answers for others, by proxy ARP, claims more than one address, or hides the holder.
            let is_proxy = self.replies.keys().any(|(other, by)| *by == mac && *other != ip);
            let holder_heard =
                ip == self.spec.me.ip || self.replies.keys().any(|(of, by)| *of == ip && endpoint.mac == by);
            (holder_heard && !is_proxy).then_some((endpoint, mac, rounds))
        })
    }

    fn faults(&self) -> impl Iterator<Item = NicError> {
        let ProbeSpec { plane, me, peers, nic } = &self.spec;
        let still_heard = |rounds: u32| rounds >> (ROUNDS.len() - 2) != 0;
        let duplicates = self.other_holders().filter(move |(_, _, rounds)| still_heard(*rounds)).map(
            move |(endpoint, mac, rounds)| {
                let fault = if rounds.count_ones() >= CONFIRMATIONS { Fault::DuplicateAddress } else { Fault::NotYet };
                let pair = if endpoint.pod == me.pod {
                    String::new()
                } else {
                    format!(" between {} and {}", me.pod, endpoint.pod)
                };
                let holders = format!(
                    "{} of {} ({}) is also held by {}",
                    endpoint.ip,
                    endpoint.pod,
                    mac_text(&endpoint.mac),
                    mac_text(&mac)
                );
                fault
                    .on(plane, format!("duplicate address{pair}: {holders}; keep other hosts out of the plane's range"))
            },
        );
        let unanswered = peers.iter().zip(&self.echoes).filter(|(_, echo)| !echo.full_answered);
        duplicates.chain(unanswered.map(move |(peer, echo)| {
            let pair = format!("from {} ({}) to {} ({})", me.pod, me.ip, peer.pod, peer.ip);
            if echo.small_answers >= CONFIRMATIONS {
                let fix = "raise the MTU of the switches between their nodes, or lower the plane's";
                Fault::MtuMismatch
                    .on(plane, format!("MTU mismatch {pair}: small packets pass, but none of {} bytes; {fix}", nic.mtu))
            } else {
                let cause = echo.error.as_ref().map_or("no answer to ICMP echoes".into(), ToString::to_string);
                Fault::DeadPath
                    .on(plane, format!("dead path {pair}: {cause}; check the cabling, VLAN and port security"))
            }
        }))
    }
}

fn in_family(nic: &Nic, like: IpAddr) -> Option<IpAddr> {
    nic.ips.iter().copied().find(|ip| ip.is_ipv4() == like.is_ipv4())
}
