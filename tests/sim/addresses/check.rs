//! The checker. It judges by the simulated world, and never by a serial or by what an agent has concluded.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::api::Change;
use super::kubelet::Sandbox;
use super::owners::{Kind, Phase};
use super::{Seen, Sim, State, number};
use crate::check::VERDICT;
use crate::claims::{Claim, Holder, Member, PodState, Refusal, Stored};
use crate::world::{Nanos, SEC};

/// A rank on one plane, in IPv4 or not.
type Key = (Member, &'static str, bool);

#[derive(Default)]
pub(super) struct Checker {
    /// Each machine whose Node has been deleted, and when.
    pub deleted_nodes: Vec<(usize, Nanos)>,
    /// From then on, a rank need not keep its address.
    pub has_wrong_clocks: bool,
    /// Whether all faults are long over, so that the end of each NIC must be reported in time.
    pub is_calm: bool,
    ranks: BTreeMap<Key, Rank>,
    /// By sandbox.
    waits: BTreeMap<usize, Wait>,
    pools_that_filled: BTreeSet<usize>,
}

#[derive(Default)]
struct Rank {
    last: Option<LastNic>,
    tries: Vec<Try>,
}

/// The rank's newest NIC, whose address its peers know.
struct LastNic {
    address: IpAddr,
    pod: usize,
    at: Nanos,
    /// Whether the address has gone to another rank since.
    is_taken: bool,
}

/// A write that was sent to claim an address.
struct Try {
    address: IpAddr,
    pod: usize,
    at: Nanos,
    /// Whether its pod has waited in vain, or has been misled.
    is_excused: bool,
}

struct Wait {
    /// By a clock that stands still in a long partition.
    since: Nanos,
    /// How long it has to wait, if it has found another NIC in its way.
    limit: Option<Nanos>,
    /// Whether a list has lacked a claim of its rank, of which its agent could not know.
    was_misled: bool,
}

impl Rank {
    /// Whether something has happened after which the rank may get another address than its last.
    fn may_move(&self, sim: &Sim) -> bool {
        let Some(last) = self.last.as_ref().filter(|last| !last.is_taken) else { return true };
        self.tries.iter().filter(|it| it.address != last.address).any(|it| {
            let has_reason = it.is_excused || sim.pool_of(it.address) != sim.pool_of(last.address);
            let is_rival = last.is_shared_with(&sim.state(), it.pod) && it.at >= sim.state().pods[last.pod].made;
            is_rival || (it.at > last.at && has_reason)
        })
    }
}

impl LastNic {
    /// Whether `pod` is another that was there before this NIC. If it still asks, two pods have the rank at once.
    fn is_shared_with(&self, state: &State, pod: usize) -> bool {
        pod != self.pod && state.pods[pod].made <= self.at
    }
}

impl Sim {
    pub(super) fn object(&self, objection: String) -> ! {
        panic!("{VERDICT} at {:.4} s: {objection}", self.now() as f64 / 1e9)
    }

    /// The sandbox's NICs are about to get these addresses.
    pub(super) fn judge_nics(&self, sandbox: usize, addresses: &[IpAddr]) {
        let state = self.state();
        let new = &state.sandboxes[sandbox];
        for (other, old) in state.sandboxes.iter().enumerate().filter(|(other, _)| *other != sandbox) {
            if let Some(address) = old.nics.iter().find(|address| addresses.contains(address))
                && !self.is_written_off(old)
                && !self.is_written_off(new)
            {
                self.object(format!("{address} is on two NICs, in s{other} and s{sandbox}"));
            }
        }
        if new.given.is_empty() {
            addresses.iter().for_each(|address| self.judge_first_nic(new.pod, *address));
        }
    }

    /// A sandbox's call has come to other addresses than its NICs have had.
    pub(super) fn judge_new_addresses(&self, sandbox: usize, old: &[IpAddr], new: &[IpAddr]) {
        let checker = self.checker();
        if !checker.has_wrong_clocks && !checker.waits.get(&sandbox).is_some_and(|wait| wait.was_misled) {
            self.object(format!("s{sandbox} has had {old:?}, and is now given {new:?}"));
        }
    }

    /// Whether an operator has said that its machine is gone, by deleting the Node, and Kubernetes has acted on that.
    fn is_written_off(&self, sandbox: &Sandbox) -> bool {
        let state = self.state();
        let pod = &state.pods[sandbox.pod];
        let is_since = |(machine, at): &(usize, Nanos)| *machine == sandbox.machine && *at >= pod.made;
        self.checker().deleted_nodes.iter().any(is_since)
            && (pod.state == PodState::Gone || state.machines[sandbox.machine].is_replaced)
    }

    fn judge_first_nic(&self, pod: usize, address: IpAddr) {
        self.note(if address.is_ipv4() { Seen::Ipv4Nic } else { Seen::Ipv6Nic });
        let (state, mut checker) = (self.state(), self.checker());
        let (member, is_bound) = (&state.pods[pod].member, !checker.has_wrong_clocks);
        let rank = checker.ranks.entry(self.key(member, address)).or_default();
        match rank.last.as_ref().filter(|_| member.is_lasting()) {
            None => {}
            Some(last) if last.address == address && state.pods[last.pod].node == state.pods[pod].node => {}
            Some(last) if last.address == address => self.note(Seen::KeptOnAnotherNode),
            Some(last) if self.pool_of(last.address) != self.pool_of(address) => self.note(Seen::ChangedRack),
            Some(last) if is_bound && !rank.may_move(self) && !last.is_shared_with(&state, pod) => {
                self.object(format!("{member} needlessly moves from {} to {address}", last.address))
            }
            Some(_) => self.note(Seen::TookAnother),
        }
        rank.last = Some(LastNic { address, pod, at: self.now(), is_taken: false });
    }

    /// The API server answers a list for this sandbox, which does not show the `hidden` changes.
    pub(super) fn note_asking(&self, sandbox: usize, listed: &[Stored], hidden: &[Change]) {
        let (state, mut checker) = (self.state(), self.checker());
        let Sandbox { pod, machine, .. } = state.sandboxes[sandbox];
        let own = listed.iter().flat_map(|it| &it.claim).filter(|it| it.member == state.pods[pod].member);
        let in_the_way = own.flat_map(|claim| &claim.holder).filter(|holder| {
            let is_own = number(&holder.uid) == pod && Some(&holder.boot) == state.machines[machine].boot.as_ref();
            !is_own && !checker.is_calm && state.proof_about(holder).is_none()
        });
        let limits = in_the_way.map(|holder| match state.pods[number(&holder.uid)].state {
            PodState::Running => 5 * SEC,
            PodState::Terminating => 120 * SEC,
            PodState::Gone => 30 * SEC,
        });
        let (limit, since) = (limits.min(), self.now() - state.machines[machine].time_away);
        let wait = checker.waits.entry(sandbox).or_insert(Wait { since, limit, was_misled: false });
        wait.limit = wait.limit.into_iter().chain(limit).min();
        let started = state.machines[machine].agent.as_ref().map_or(0, |agent| agent.started);
        for Change { at, after, .. } in hidden {
            let own = after.as_ref().filter(|claim| claim.member == state.pods[pod].member);
            let Some(holder) = own.and_then(|claim| claim.holder.as_ref()) else { continue };
            self.note(Seen::ListLagged);
            wait.was_misled |= number(&holder.sandbox) != sandbox || *at <= started;
        }
    }

    /// The sandbox's agent sends a write that would give it this claim.
    pub(super) fn note_try(&self, sandbox: usize, claim: &Claim) {
        let (state, mut checker, at) = (self.state(), self.checker(), self.now());
        let (Sandbox { pod, machine, .. }, address) = (&state.sandboxes[sandbox], claim.address);
        let is_over = |since, limit| since + limit + state.machines[*machine].time_away <= at;
        let has_excuse = |wait: &Wait| wait.was_misled || wait.limit.is_some_and(|limit| is_over(wait.since, limit));
        let is_excused = checker.waits.get(&sandbox).is_some_and(has_excuse);
        trace!(self, "s{sandbox} tries {address}");
        let rank = checker.ranks.entry(self.key(&claim.member, address)).or_default();
        rank.tries.push(Try { address, pod: *pod, at, is_excused });
    }

    /// The claim on `address` is about to change.
    pub(super) fn judge_change(&self, address: IpAddr, old: Option<&Claim>, new: Option<&Claim>) {
        let (state, pool) = (self.state(), self.pool_of(address));
        let others = || self.claims_in(&state, pool).filter(|claim| claim.address != address);
        if others().count() as u128 + 1 == self.0.pools[pool].addresses.size() {
            self.checker().pools_that_filled.insert(pool);
        }
        match (old.and_then(|old| old.holder.as_ref()), new.and_then(|new| new.holder.as_ref())) {
            (_, Some(new)) if others().any(|claim| claim.holder.as_ref() == Some(new)) => self.note(Seen::SecondClaim),
            (Some(old), Some(new)) if old.boot != new.boot => {
                state.proof_about(old).into_iter().for_each(|it| self.note(it))
            }
            (Some(old), Some(new)) if old != new => self.note(Seen::PassedToNewSandbox),
            (Some(old), None) if state.proof_about(old) == Some(Seen::TakenAfterReboot) => {
                self.note(Seen::ReleasedForEarlierBoot)
            }
            _ => {}
        }
        if let Some(old) = old.filter(|old| old.member.is_lasting() && new.is_none_or(|new| new.member != old.member)) {
            self.judge_loss(old, pool);
        }
    }

    /// A rank is about to lose a claim to another.
    fn judge_loss(&self, Claim { member, address, .. }: &Claim, pool: usize) {
        let (state, mut checker) = (self.state(), self.checker());
        let (has_filled, is_bound) = (checker.pools_that_filled.contains(&pool), !checker.has_wrong_clocks);
        self.note(if has_filled { Seen::TakenFromAnotherRank } else { Seen::ForgottenReused });
        let rank = checker.ranks.entry(self.key(member, *address)).or_default();
        let may_move = rank.may_move(self);
        let Some(last) = rank.last.as_mut().filter(|last| last.address == *address) else { return };
        let (owner, age) = (state.owner_of(member), self.now() - last.at + SEC);
        let is_spare = owner.idle_until >= last.at || owner.kind == Kind::Service;
        let is_spare = is_spare || may_move || (owner.kind == Kind::Job && age > 600 * SEC);
        if is_bound && !(is_spare && (has_filled || age > 24 * 3600 * SEC)) {
            self.object(format!("{member} needlessly loses {address} to another rank"));
        }
        last.is_taken = true;
    }

    /// What is still to happen, now that the faults have stopped.
    pub(super) fn converged(&self) -> Result<(), String> {
        let state = self.state();
        for holder in state.claims.values().filter_map(|stored| stored.holder()) {
            let has_ended = state.pods[number(&holder.uid)].state == PodState::Gone;
            if state.is_in_service(number(holder.node.as_str())) && (has_ended || state.proof_about(holder).is_some()) {
                return Err(format!("{} keeps a claim for {}, which has ended", holder.node, holder.sandbox));
            }
        }
        for owner in &state.owners {
            for pods in &owner.ranks {
                let left: Vec<_> = pods.iter().filter(|pod| state.pods[**pod].state != PodState::Gone).collect();
                match (&left[..], owner.phase == Phase::Active) {
                    ([], false) => {}
                    ([pod], true) if state.pods[**pod].state == PodState::Running => self.is_served(**pod)?,
                    _ => return Err(format!("a rank has the pods {left:?}")),
                }
            }
        }
        Ok(())
    }

    /// The pod has its NICs, or says truly that a pool is full, and who has the most of it.
    fn is_served(&self, pod: usize) -> Result<(), String> {
        let state = self.state();
        let sandbox = &state.sandboxes[state.live_sandbox(pod).ok_or(format!("p{pod} has no sandbox"))?];
        let (pool, text) = match &sandbox.refusal {
            _ if !sandbox.nics.is_empty() => return Ok(()),
            Some((pool, Refusal::Full(text))) => (*pool, text),
            refusal => return Err(format!("p{pod} has no NIC: {refusal:?}")),
        };
        let needed = self.claims_in(&state, pool).filter(|claim| self.is_needed(claim)).count();
        if (needed as u128) < self.0.pools[pool].addresses.size() {
            return Err(format!("p{pod} waits though the pool can serve it: {text}"));
        }
        let mut shares = BTreeMap::<_, usize>::new();
        for Claim { member, .. } in self.claims_in(&state, pool) {
            *shares.entry(format!("{} {}/{}", member.kind, member.namespace, member.name)).or_default() += 1;
        }
        let largest = shares.iter().filter(|(_, share)| Some(*share) == shares.values().max());
        let is_named = largest.into_iter().any(|(owner, share)| text.contains(&format!("{owner} ({share})")));
        if is_named { Ok(()) } else { Err(format!("p{pod} does not name who holds the pool: {text}")) }
    }

    /// Whether a pod holds it, or it is kept for a rank that still wants a pod.
    fn is_needed(&self, claim: &Claim) -> bool {
        let (state, checker) = (self.state(), self.checker());
        let owner = state.owner_of(&claim.member);
        let is_wanted = owner.phase == Phase::Active && matches!(owner.kind, Kind::StatefulSet | Kind::Job);
        let rank = &checker.ranks[&self.key(&claim.member, claim.address)];
        let is_known = rank.may_move(self) || rank.last.as_ref().is_some_and(|last| last.address == claim.address);
        claim.holder.as_ref().is_some_and(|holder| state.pods[number(&holder.uid)].state != PodState::Gone)
            || (is_wanted && (is_known || checker.has_wrong_clocks))
    }

    fn claims_in<'s>(&'s self, state: &'s State, pool: usize) -> impl Iterator<Item = &'s Claim> {
        let range = self.0.pools[pool].addresses.range;
        state.claims.range(range.network()..=range.broadcast()).flat_map(|(_, stored)| &stored.claim)
    }

    fn key(&self, member: &Member, address: IpAddr) -> Key {
        (member.clone(), self.0.pools[self.pool_of(address)].plane, address.is_ipv4())
    }
}

impl State {
    /// How the API shows that the holder's boot is over, if it does.
    fn proof_about(&self, holder: &Holder) -> Option<Seen> {
        match &self.nodes[number(holder.node.as_str())].object {
            None => (self.pods[number(&holder.uid)].state == PodState::Gone).then_some(Seen::TakenAfterNodeDeleted),
            Some(node) if node.boot.as_ref() != Some(&holder.boot) => Some(Seen::TakenAfterReboot),
            Some(node) => node.fenced.contains(&holder.boot).then_some(Seen::TakenAfterFence),
        }
    }
}
