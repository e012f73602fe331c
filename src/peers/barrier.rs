//! Whether a roster lets one caller through. Pure, and linear in the group.

use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::member::Member;
use super::roster::{Roster, Seat};
use super::spec::Ranking;
use super::{Code, Peer, Refusal, Request, Table, explain};
use crate::nic::Nics;
use crate::node::record::PodRecord;
use crate::workloads::Place;

/// The most peers that one pod probes, which also bounds its neighbour entries.
const SAMPLE: usize = 8;

/// What one caller needs of its group.
#[derive(Clone, Debug)]
pub struct Ask {
    pub uid: String,
    pub planes: Vec<String>,
    pub rule: Rule,
    /// The record that the caller's agent wrote, and that the roster must show.
    pub record: Option<PodRecord>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// Every rank.
    All,
    /// This many ranks, the caller's among them.
    AtLeast(u32),
    /// Only the caller.
    NoBarrier,
    /// Whoever is live, whether it has called or not.
    Look,
}

#[derive(Debug)]
pub enum Verdict {
    /// Not yet, for this reason.
    Wait(String),
    Open(Quorum),
}

/// The pods with which a caller may start.
#[derive(Debug)]
pub struct Quorum {
    pub caller: Arc<Member>,
    pub rank: Option<u32>,
    /// In the order of their ranks.
    pub members: Vec<(u32, Arc<Member>)>,
    pub digest: String,
}

impl Rule {
    /// The rule of a wait.
    pub fn of(request: &Request) -> Self {
        if request.no_barrier { Self::NoBarrier } else { request.min.map_or(Self::All, Self::AtLeast) }
    }
}

impl Ask {
    /// Refuses a barrier that no amount of waiting would open.
    pub fn check_possible(&self, roster: &Roster) -> Result<(), Refusal> {
        let spec = &roster.spec;
        let Some((caller, place)) = roster.find(&self.uid).filter(|(pod, _)| !pod.terminating) else { return Ok(()) };
        if let (Place::Nowhere, Some(size), false) = (place, spec.size, spec.ranking == Ranking::Name) {
            return Err(Code::NoRank.because(format!("pod {} has no rank below --size {size}", caller.name)));
        }
        let needed = match (self.rule, roster.size) {
            (Rule::NoBarrier | Rule::Look, _) => return Ok(()),
            (Rule::AtLeast(min), _) => min as usize,
            (Rule::All, Some(size)) => size as usize,
            (Rule::All, None) => return Err(explain::no_size(roster, caller)),
        };
        let (Some(job), Some(position)) = (spec.job(), &caller.position) else { return Ok(()) };
        let mut held = roster.layout.held_by(&position.role, place.rank());
        // Order holds back only pods that are still to be made, so a replacement in a running group may pass.
        held.retain(|rank| roster.seats.get(*rank as usize).is_some_and(|seat| !seat.is_taken()));
        let hopeless = !held.is_empty() && roster.seats.len() - held.len() < needed;
        let counts = matches!(place, Place::Rank(_) | Place::Onlooker) && !roster.layout.suspended;
        if hopeless && counts { Err(explain::impossible(roster, job, &position.role, &held)) } else { Ok(()) }
    }

    pub fn judge(&self, roster: &Roster) -> Result<Verdict, Refusal> {
        self.check_possible(roster)?;
        let Some((caller, place)) = roster.find(&self.uid) else {
            return Ok(Verdict::Wait(format!("Service {} does not show this pod yet", roster.spec.service)));
        };
        if let Some(why) = explain::unplaced(roster, caller, *place).filter(|_| self.rule != Rule::Look) {
            return Ok(Verdict::Wait(why));
        }
        let mut members = self.present(roster, true);
        let mut digest = digest_of(roster, &members);
        let is_live = |rank: u32| matches!(roster.seats.get(rank as usize), Some(Seat::Live(_)));
        // A pod that has left the slices counts only towards the very membership with which it passed.
        if members.iter().any(|(rank, pod)| !is_live(*rank) && pod.released() != Some(&digest)) {
            members = self.present(roster, false);
            digest = digest_of(roster, &members);
        }
        let seated = *place == Place::Onlooker || members.iter().any(|(_, pod)| pod.uid == self.uid);
        let enough = match self.rule {
            Rule::All => {
                members.len() == roster.seats.len() && roster.size.map(|it| it as usize) == Some(members.len())
            }
            Rule::AtLeast(min) => members.len() >= min as usize,
            Rule::NoBarrier | Rule::Look => true,
        };
        if !enough || !(seated || self.rule == Rule::Look) {
            return Ok(Verdict::Wait(explain::progress(roster, self, &members)));
        }
        if self.record.as_ref().is_some_and(|ours| !caller.record.as_ref().is_some_and(|seen| seen.covers(ours))) {
            return Ok(Verdict::Wait("the API server does not show this pod's NICs yet".into()));
        }
        Ok(Verdict::Open(Quorum { caller: caller.clone(), rank: place.rank(), members, digest }))
    }

    fn present(&self, roster: &Roster, with_departed: bool) -> Vec<(u32, Arc<Member>)> {
        let present = (0..).zip(&roster.seats).filter_map(|(rank, seat)| {
            let pod = match seat {
                Seat::Live(pod) if pod.record.is_some() || self.rule == Rule::Look => pod,
                Seat::Finished(pod) | Seat::Unlisted(pod) if with_departed && pod.released().is_some() => pod,
                _ => return None,
            };
            pod.lacks(&self.planes).is_none().then(|| (rank, pod.clone()))
        });
        present.collect()
    }
}

impl Quorum {
    /// The peers to probe: the caller's neighbours in rank, so that every pod is probed by some other, and a few
    /// from across the group. One that has passed with this digest may have exited, and is left out.
    pub fn sample(&self) -> Vec<Arc<Member>> {
        let count = self.members.len();
        let start = self.members.iter().position(|(_, pod)| pod.uid == self.caller.uid).unwrap_or(0);
        let mut steps: Vec<usize> = match count <= SAMPLE + 1 {
            true => (0..count).collect(),
            // Each step is taken both ways, so those who probe a pod are those whom it probes, and add no neighbours.
            false => {
                let ahead = (0..SAMPLE / 2).map(|nth| (nth * count / (SAMPLE - 1)).max(1));
                ahead.flat_map(|step| [step, count - step]).collect()
            }
        };
        steps.sort_unstable();
        steps.dedup();
        let picked = steps.into_iter().map(|step| &self.members[(start + step) % count].1);
        picked.filter(|pod| pod.uid != self.caller.uid && pod.released() != Some(&self.digest)).cloned().collect()
    }

    /// A few of the peers that [`Self::sample`] leaves out for having passed, those that have ended first.
    pub fn passed(&self) -> Vec<Arc<Member>> {
        let others = self.members.iter().map(|(_, pod)| pod).filter(|pod| pod.uid != self.caller.uid);
        let passed = others.filter(|pod| pod.released() == Some(&self.digest));
        let ended = passed.clone().filter(|pod| pod.stage.is_final());
        ended.chain(passed.filter(|pod| !pod.stage.is_final())).take(SAMPLE).cloned().collect()
    }

    pub fn table(&self, roster: &Roster, planes: &[String]) -> Table {
        let tasks = roster.layout.tasks();
        let peers = self.members.iter().filter_map(|(rank, pod)| {
            let task = pod.position.as_ref().map(|position| position.role.clone()).filter(|task| !task.is_empty());
            peer(*rank, pod, task, planes)
        });
        Table {
            version: Table::VERSION,
            group: roster.spec.name(),
            size: roster.seats.len() as u32,
            rank: self.rank,
            digest: self.digest.clone(),
            planes: planes.to_vec(),
            framework: roster.spec.job().map(|job| job.framework.name.to_owned()),
            tasks,
            slots: roster.layout.slots,
            own: self.rank.is_none().then(|| nics(&self.caller, planes)),
            peers: peers.collect(),
        }
    }
}

/// The table of a pod that has no Service, and so is a group of one.
pub fn alone(namespace: &str, pod: Member, planes: &[String]) -> Table {
    let (group, pod) = (format!("{namespace}/{}", pod.name), Arc::new(pod));
    Table {
        version: Table::VERSION,
        digest: digest(&group, 1, &[(0, pod.clone())]),
        group,
        size: 1,
        rank: Some(0),
        planes: planes.to_vec(),
        framework: None,
        tasks: Vec::new(),
        slots: None,
        own: None,
        peers: peer(0, &pod, None, planes).into_iter().collect(),
    }
}

fn peer(rank: u32, pod: &Member, task: Option<String>, planes: &[String]) -> Option<Peer> {
    Some(Peer {
        rank,
        pod: pod.name.clone(),
        uid: pod.uid.clone(),
        host: pod.host.clone(),
        node: pod.node.clone(),
        ip: *pod.ips.first()?,
        ips: pod.ips.clone(),
        task,
        planes: nics(pod, planes),
    })
}

fn nics(pod: &Member, planes: &[String]) -> Nics {
    let recorded = pod.record.iter().flat_map(|record| &record.planes);
    recorded.filter(|(plane, _)| planes.contains(plane)).map(|(plane, nic)| (plane.clone(), nic.clone())).collect()
}

fn digest_of(roster: &Roster, members: &[(u32, Arc<Member>)]) -> String {
    digest(&roster.spec.name(), roster.seats.len(), members)
}

/// Agents of different releases compare digests, so this must never change. It leaves out the planes, because two
/// members of one group may ask for different ones.
fn digest(group: &str, size: usize, members: &[(u32, Arc<Member>)]) -> String {
    let mut hash = Sha256::new();
    hash.update(format!("{group} {size}\n"));
    for (rank, pod) in members {
        let ip = pod.ips.first().map(ToString::to_string).unwrap_or_default();
        let sandbox = pod.record.as_ref().map_or("", |record| &record.sandbox);
        hash.update(format!("{rank} {} {ip} {sandbox}\n", pod.uid));
    }
    hex::encode(&hash.finalize()[..16])
}
