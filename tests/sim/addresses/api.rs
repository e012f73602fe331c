//! The API server's claims, and what becomes of a call on its way there and back.

use std::collections::BTreeMap;
use std::net::IpAddr;

use futures::channel::oneshot;

use super::{Seen, Sim, number};
use crate::claims::{Claim, Scope, Stored};
use crate::protocol::ids::Version;
use crate::world::{MS, Nanos, SEC};

const DEADLINE: Nanos = 5 * SEC;
/// The most by which a list lags without a fault.
const USUAL_LAG: Nanos = 50 * MS;
/// The longest that the API server works on a request.
pub(super) const LATEST_WRITE: Nanos = 60 * SEC;

/// One machine's way to the API server.
#[derive(Clone, Copy, Default)]
pub(super) struct Link {
    pub cut_since: Option<Nanos>,
    /// The percentage of calls that fail or are slow. Such a machine's watches and kernel are slow too.
    pub flakiness: u8,
    /// What becomes of each write, if that is not left to chance.
    pub writes: Option<Fate>,
    /// The most by which its lists lag.
    pub list_lag: Nanos,
    /// Which of the agent's watches show nothing new.
    pub is_frozen: [bool; 3],
}

pub(super) struct Change {
    pub at: Nanos,
    pub after: Option<Claim>,
    address: IpAddr,
    /// With its bucket.
    before: Option<(Stored, u8)>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Fate {
    /// It takes this long each way.
    Answered(Nanos, Nanos),
    Lost,
    /// The caller gets an error, and the call takes effect after this long.
    Unanswered(Nanos),
}

impl Sim {
    /// A request that has been sent arrives whether or not its caller still waits.
    pub(super) async fn call<T: 'static>(
        &self,
        machine: usize,
        is_write: bool,
        serve: impl FnOnce(&Sim) -> T + 'static,
    ) -> Result<T, String> {
        match self.draw_fate(machine, is_write) {
            Fate::Answered(there, back) => {
                let (server, answer) = oneshot::channel();
                self.after(there, move |sim| sim.answer(back, server, serve(sim)));
                return answer.await.map_err(|error| error.to_string());
            }
            Fate::Unanswered(delay) if is_write => {
                self.note(Seen::ReplyLost);
                self.after(delay, move |sim| drop(serve(sim)));
            }
            Fate::Unanswered(_) | Fate::Lost => self.note(Seen::RequestLost),
        }
        let is_reset = self.rng().u8(..3) == 0;
        self.sleep(if is_reset { 10 * MS } else { DEADLINE }).await;
        Err("the API server did not answer".into())
    }

    fn answer<T: 'static>(&self, delay: Nanos, server: oneshot::Sender<T>, answer: T) {
        self.after(delay, |_| drop(server.send(answer)));
    }

    fn draw_fate(&self, machine: usize, is_write: bool) -> Fate {
        let (link, mut rng) = (self.state().machines[machine].link, self.rng());
        match link.writes {
            _ if link.cut_since.is_some() => Fate::Lost,
            Some(fate) if is_write => fate,
            _ if rng.u8(..100) >= link.flakiness => Fate::Answered(rng.u64(MS..20 * MS), rng.u64(MS..20 * MS)),
            _ => match rng.u8(..6) {
                0 => Fate::Lost,
                1 if is_write => Fate::Unanswered(rng.u64(MS..SEC)),
                2 | 3 if is_write => Fate::Unanswered(rng.u64(SEC..LATEST_WRITE)),
                _ => Fate::Answered(rng.u64(MS..DEADLINE / 2), rng.u64(MS..DEADLINE / 2)),
            },
        }
    }

    /// The claims as they were a while ago.
    pub(super) fn list_claims(&self, machine: usize, caller: Option<usize>, scope: Scope) -> Vec<Stored> {
        let state = self.state();
        let lag = self.rng().u64(..=USUAL_LAG.max(state.machines[machine].link.list_lag));
        let hidden = &state.changes[state.changes.partition_point(|change| change.at + lag <= self.now())..];
        let mut claims: BTreeMap<_, _> = state.claims.values().map(|it| (it.address, Some(it))).collect();
        let mut buckets = state.buckets.clone();
        for Change { address, before, .. } in hidden.iter().rev() {
            claims.insert(*address, before.as_ref().map(|(stored, _)| stored));
            buckets.extend(before.as_ref().map(|(_, bucket)| (*address, *bucket)));
        }
        let is_selected = |claim: &Claim| match scope {
            Scope::Bucket(plane, bucket) => claim.plane == plane && buckets[&claim.address] == bucket,
            Scope::Plane(plane) => claim.plane == plane,
            Scope::All => true,
        };
        let claims = claims.into_values().flatten().filter(|it| it.claim.as_ref().is_some_and(is_selected));
        let claims: Vec<_> = claims.cloned().collect();
        caller.inspect(|sandbox| self.note_asking(*sandbox, &claims, hidden));
        claims
    }

    /// Creates, replaces or deletes a claim, if it still has the version `old`.
    pub(super) fn swap_claim(&self, address: IpAddr, old: Option<Version>, new: Option<Claim>, sent: Nanos) -> bool {
        let before = self.state().claims.get(&address).cloned();
        if before.as_ref().map(|stored| &stored.version) != old.as_ref() {
            self.note(Seen::RaceLost);
            return false;
        }
        match &new {
            Some(new) => trace!(self, "api: {address} is for {}, serial {}, {:?}", new.member, new.serial, new.holder),
            None => trace!(self, "api: the claim on {address} is deleted"),
        }
        if self.now() - sent > DEADLINE {
            self.note(Seen::WriteLandedLate);
        }
        let undo = before.clone().map(|stored| (stored, self.state().buckets[&address]));
        let before = before.and_then(|stored| stored.claim);
        self.judge_change(address, before.as_ref(), new.as_ref());
        let mut state = self.state_mut();
        for holder in [&before, &new].into_iter().flatten().flat_map(|claim| &claim.holder) {
            state.node_mut(number(holder.node.as_str()));
        }
        state.changes.push(Change { at: self.now(), after: new.clone(), address, before: undo });
        state.buckets.extend(new.as_ref().map(|new| (address, new.member.bucket())));
        let revision = state.next_number().to_string().into();
        let version = Version { uid: old.map_or(Clone::clone(&revision), |old| old.uid), revision };
        match new {
            Some(_) => state.claims.insert(address, Stored { address, version, claim: new }),
            None => state.claims.remove(&address),
        };
        true
    }
}
