//! Workloads, and the controllers and the scheduler that keep a pod for each of their ranks.

use std::net::IpAddr;
use std::ops::Range;

use super::{Sim, State};
use crate::claims::{Member, PodState, Standing};
use crate::world::{FOREVER, MS, Nanos, SEC};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    StatefulSet,
    /// It replaces a pod that is still terminating.
    Job,
    /// A label gives the ranks.
    Service,
    /// Its pods have no rank.
    Pod,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Phase {
    Active,
    Finished,
    Deleted,
    /// It has finished, and reading it fails.
    Unreadable,
}

pub(super) struct Owner {
    pub kind: Kind,
    pub phase: Phase,
    /// The last time at which it wanted no pods.
    pub idle_until: Nanos,
    /// Where its next pods may go.
    pub nodes: Range<usize>,
    /// Every pod that each rank has had.
    pub ranks: Vec<Vec<usize>>,
    name: String,
}

#[derive(Clone)]
pub(super) struct Pod {
    pub owner: usize,
    pub member: Member,
    pub node: usize,
    pub made: Nanos,
    pub state: PodState,
    /// A sandbox and its addresses.
    pub record: Option<(usize, Vec<IpAddr>)>,
}

impl Owner {
    pub fn standing(&self, member: &Member) -> Result<Standing, String> {
        Ok(match (self.kind, self.phase) {
            _ if !member.is_lasting() => Standing::Gone,
            (Kind::Service, _) => Standing::Unknown,
            (_, Phase::Unreadable) => return Err("its kind is not served".into()),
            (_, Phase::Deleted) => Standing::Gone,
            (_, Phase::Finished) => Standing::Idle,
            (Kind::StatefulSet, Phase::Active) => Standing::Reserved,
            (_, Phase::Active) => Standing::Expected,
        })
    }
}

impl Sim {
    pub(super) fn add_owner(&self, kind: Kind, ranks: usize, nodes: Range<usize>) -> usize {
        let owner = self.state().owners.len();
        // Names decide which addresses are tried first.
        let (name, pods) = (format!("o{owner}-{:x}", self.rng().u16(..)), vec![Vec::new(); ranks]);
        trace!(self, "api: {kind:?} {name} has {ranks} ranks");
        self.state_mut().owners.push(Owner { kind, phase: Phase::Active, idle_until: 0, nodes, ranks: pods, name });
        (0..ranks).for_each(|rank| self.spawn(self.clone().keep_a_pod(owner, rank)));
        owner
    }

    pub(super) fn set_phase(&self, owner: usize, phase: Phase) {
        {
            let owner = &mut self.state_mut().owners[owner];
            owner.phase = phase;
            owner.idle_until = if phase == Phase::Active { owner.idle_until.min(self.now()) } else { FOREVER };
        }
        if phase != Phase::Active {
            self.delete_pods_of(owner);
        }
    }

    async fn keep_a_pod(self, owner: usize, rank: usize) {
        let is_due = move |state: &State| {
            let it = &state.owners[owner];
            let has_left = |pod: &usize| match state.pods[*pod].state {
                PodState::Running => false,
                PodState::Terminating => it.kind == Kind::Job,
                PodState::Gone => true,
            };
            it.phase == Phase::Active && it.ranks[rank].iter().rev().all(has_left)
        };
        loop {
            self.until(is_due).await;
            self.sleep(self.delay(MS..100 * MS, 2 * SEC)).await;
            if is_due(&self.state()) {
                self.add_pod(owner, rank);
            }
        }
    }

    /// Makes a pod, if a Node can take it. That Node's machine may be silent or off.
    pub(super) fn add_pod(&self, owner: usize, rank: usize) {
        let mut state = self.state_mut();
        let (pod, Owner { kind, name, nodes, .. }) = (state.pods.len(), &state.owners[owner]);
        let nodes: Vec<_> = nodes.clone().filter(|node| state.is_in_service(*node)).collect();
        let Some(node) = self.rng().choice(nodes) else { return };
        let member = Member {
            namespace: "default".into(),
            kind: format!("{kind:?}"),
            name: name.clone(),
            group: if *kind == Kind::Pod { format!("p{pod}") } else { String::new() },
            index: rank as u32,
            ..Member::default()
        };
        trace!(self, "api: p{pod} is {member}, on n{node}");
        state.pods.push(Pod { owner, member, node, made: self.now(), state: PodState::Running, record: None });
        state.owners[owner].ranks[rank].push(pod);
        state.node_mut(node);
    }

    pub(super) fn delete_pod(&self, pod: usize) {
        if self.state().pods[pod].state == PodState::Running {
            trace!(self, "api: p{pod} is terminating");
            self.state_mut().pod_mut(pod).state = PodState::Terminating;
        }
    }

    pub(super) fn delete_pods_of(&self, owner: usize) {
        let pods = self.state().owners[owner].ranks.concat();
        pods.into_iter().for_each(|pod| self.delete_pod(pod));
    }

    /// Takes it out of the API, whatever its machine does.
    pub(super) fn end_pod(&self, pod: usize) {
        trace!(self, "api: p{pod} is gone");
        self.state_mut().pod_mut(pod).state = PodState::Gone;
    }

    pub(super) fn end_pods_on(&self, node: usize) {
        let pods: Vec<_> = self.state().pods_on(node).collect();
        pods.into_iter().for_each(|pod| self.end_pod(pod));
    }
}

impl State {
    pub(super) fn owner_of(&self, member: &Member) -> &Owner {
        self.owners.iter().find(|owner| owner.name == member.name).expect("owners stay in the list")
    }

    /// The pods that the API has on that node.
    pub(super) fn pods_on(&self, node: usize) -> impl Iterator<Item = usize> {
        (0..self.pods.len()).filter(move |pod| self.pods[*pod].node == node && self.pods[*pod].state != PodState::Gone)
    }

    /// Whether it has a Node, whose boot is not fenced.
    pub(super) fn is_in_service(&self, node: usize) -> bool {
        let object = self.nodes[node].object.as_ref();
        object.is_some_and(|object| object.boot.as_ref().is_some_and(|boot| !object.fenced.contains(boot)))
    }
}
