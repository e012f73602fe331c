//! Who holds each rank of a group: slices, pods and owner, joined. Pure, and linear in the group.

use std::collections::HashSet;
use std::sync::Arc;

use super::member::Member;
use super::request::too_large;
use super::spec::{Ranking, Spec};
use super::{Code, MAX_GROUP_SIZE, Refusal};
use crate::cluster::services::Slice;
use crate::workloads::{Layout, Place};

/// What the API says about a group.
#[derive(Clone, Debug, Default)]
pub struct Seen {
    pub pods: Vec<Arc<Member>>,
    pub slices: Vec<Arc<Slice>>,
    /// The owner's. When flags give the ranks, only its restarts count.
    pub layout: Arc<Layout>,
    /// In a LeaderWorkerSet, the workers' StatefulSet.
    pub workers: Option<Arc<Workers>>,
}

/// The StatefulSet that holds the workers of one attempt of a LeaderWorkerSet group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Workers {
    pub uid: String,
    /// The UID of the leader pod that owns it.
    pub leader: String,
}

/// A group at one moment.
#[derive(Debug)]
pub struct Roster {
    pub spec: Arc<Spec>,
    pub layout: Arc<Layout>,
    /// The number of ranks, if anything says.
    pub size: Option<u32>,
    /// By rank. There are more than `size` only when too many pods are ranked by name.
    pub seats: Vec<Seat>,
    /// Every pod, seated or not.
    places: Vec<(Arc<Member>, Place)>,
}

/// The state of one rank, with the pod that has the best claim to it.
#[derive(Clone, Debug, PartialEq)]
pub enum Seat {
    Empty,
    Terminating(Arc<Member>),
    Finished(Arc<Member>),
    /// Its pod is in no slice, as is any pod without an address.
    Unlisted(Arc<Member>),
    Live(Arc<Member>),
    /// Two pods claim it, and neither is on its way out.
    Contested(Arc<Member>, Arc<Member>),
}

impl Roster {
    pub fn new(spec: Arc<Spec>, mut seen: Seen) -> Result<Self, Refusal> {
        let size = spec.size.map(u64::from).or_else(|| spec.job().map(|_| seen.layout.size()));
        let mut claims = claims(&seen);
        let superseded = superseded(&spec, &seen, &claims);
        claims.iter_mut().zip(&superseded).filter(|(_, out)| **out).for_each(|(claim, _)| *claim = Seat::Empty);
        if spec.job().is_none() {
            seen.layout = Arc::default();
        }
        seen.layout.check_tasks().map_err(|cause| Code::TooLarge.because(cause))?;
        let mut places = match spec.ranking {
            Ranking::Framework => by_framework(&seen),
            Ranking::Label(_) => {
                let rank = |pod: &Arc<Member>| pod.position.as_ref().map(|position| Place::Rank(position.index));
                seen.pods.iter().map(|pod| rank(pod).unwrap_or(Place::Nowhere)).collect()
            }
            Ranking::Name => by_name(&seen.pods, &claims, spec.size),
        };
        places.iter_mut().zip(superseded).filter(|(_, out)| *out).for_each(|(place, _)| *place = Place::Superseded);
        let used = places.iter().filter_map(|place| place.rank()).max().map_or(0, |rank| u64::from(rank) + 1);
        let seats = if spec.ranking == Ranking::Name { used.max(size.unwrap_or(0)) } else { size.unwrap_or(used) };
        if seats.max(seen.layout.size()) > MAX_GROUP_SIZE.into() {
            return Err(too_large(seats.max(seen.layout.size())));
        }
        let mut seats = vec![Seat::Empty; seats as usize];
        for (place, claim) in places.iter_mut().zip(claims) {
            match place.rank().map(|rank| seats.get_mut(rank as usize)) {
                Some(Some(seat)) => *seat = std::mem::replace(seat, Seat::Empty).against(claim),
                Some(None) => *place = Place::Nowhere,
                None => {}
            }
        }
        let size = size.and_then(|size| size.try_into().ok());
        Ok(Self { spec, layout: seen.layout, size, seats, places: seen.pods.into_iter().zip(places).collect() })
    }

    /// The pod with this UID and its place, if the watch has seen it.
    pub fn find(&self, uid: &str) -> Option<&(Arc<Member>, Place)> {
        self.places.iter().find(|(pod, _)| pod.uid == uid)
    }
}

impl Seat {
    fn active(&self) -> Option<&Arc<Member>> {
        match self {
            Self::Unlisted(pod) | Self::Live(pod) | Self::Contested(pod, _) => Some(pod),
            _ => None,
        }
    }

    /// Whether a pod that may yet run holds it.
    pub fn is_taken(&self) -> bool {
        self.active().is_some()
    }

    /// Settles two claims to one rank, the same way on every node.
    fn against(self, other: Self) -> Self {
        if let (Some(one), Some(two)) = (self.active(), other.active()) {
            return Self::Contested(one.clone(), two.clone());
        }
        if other.weight() > self.weight() { other } else { self }
    }

    fn weight(&self) -> (u8, i64) {
        match self {
            Self::Empty => (0, 0),
            Self::Terminating(pod) => (1, pod.created),
            Self::Finished(pod) => (2, pod.created),
            Self::Unlisted(_) | Self::Live(_) | Self::Contested(..) => (3, 0),
        }
    }
}

/// The seat that each pod would make of a rank that it had to itself.
fn claims(seen: &Seen) -> Vec<Seat> {
    let listed: HashSet<&String> = seen.slices.iter().flat_map(|slice| &slice.listed).collect();
    let terminating: HashSet<&String> = seen.slices.iter().flat_map(|slice| &slice.terminating).collect();
    let claim = |pod: &Arc<Member>| match pod.clone() {
        // A pod that was deleted while it ran ends as Failed or Succeeded too, and must not pass for one that finished.
        pod if pod.terminating || terminating.contains(&pod.uid) => Seat::Terminating(pod),
        // Ahead of the slices, which can go on listing a pod that has finished.
        pod if pod.stage.is_final() => Seat::Finished(pod),
        pod if listed.contains(&pod.uid) && !pod.ips.is_empty() => Seat::Live(pod),
        pod => Seat::Unlisted(pod),
    };
    seen.pods.iter().map(claim).collect()
}

/// For each pod, whether a later attempt has taken its place though its labels do not say so.
fn superseded(spec: &Spec, seen: &Seen, claims: &[Seat]) -> Vec<bool> {
    let placer = seen.layout.placer();
    let leader = spec.part().map(|part| &part.leader);
    let live_leader = claims.iter().filter_map(Seat::active).find(|pod| Some(&pod.name) == leader);
    // Flags may select the workers alone.
    let unselected = spec.job().is_none() && !seen.pods.iter().any(|pod| Some(&pod.name) == leader);
    let workers = seen.workers.as_ref().filter(|it| unselected || live_leader.is_some_and(|pod| pod.uid == it.leader));
    let is_superseded = |pod: &Arc<Member>| {
        let Some(position) = &pod.in_job else { return false };
        let is_worker = leader.is_some_and(|leader| pod.name != *leader);
        placer(position) == Place::Superseded || (is_worker && workers.is_none_or(|it| it.uid != pod.controller))
    };
    seen.pods.iter().map(is_superseded).collect()
}

fn by_framework(seen: &Seen) -> Vec<Place> {
    let placer = seen.layout.placer();
    seen.pods.iter().map(|pod| pod.position.as_ref().map_or(Place::Nowhere, &placer)).collect()
}

/// Pods that passed and exited keep their turn, unless replacements have left no room for them.
fn by_name(pods: &[Arc<Member>], claims: &[Seat], size: Option<u32>) -> Vec<Place> {
    let passed = |seat: &Seat| matches!(seat, Seat::Finished(pod) if pod.released().is_some());
    let room = size.is_some_and(|size| claims.iter().filter(|it| it.is_taken() || passed(it)).count() <= size as usize);
    let ranked = claims.iter().zip(pods).enumerate().filter(|(_, (seat, _))| seat.is_taken() || (room && passed(seat)));
    let mut order: Vec<_> = ranked.map(|(at, (_, pod))| (pod.name_order(), at)).collect();
    order.sort_unstable();
    let mut places = vec![Place::Nowhere; pods.len()];
    for (rank, (_, at)) in (0..).zip(order) {
        places[at] = Place::Rank(rank);
    }
    places
}
