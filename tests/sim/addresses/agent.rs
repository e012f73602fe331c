//! What `src/node/claims` and its callers do around `claims`: the watches, the calls of pods, and the releases.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use futures::future::join_all;

use super::executor::Process;
use super::owners::Pod;
use super::{Seen, Sim, State, number};
use crate::claims::{
    Claim, Claimer, Holder, Member, NodeState, PodClaims, PodState, Progress, Refusal, Scope, Standing, Stored, Want,
    World,
};
use crate::protocol::ids::{BootId, NodeName};
use crate::world::{MS, Nanos, SEC};

const RETRY: Nanos = 500 * MS;

/// One run of one machine's agent.
pub(super) struct Agent {
    pub process: Process,
    pub started: Nanos,
    machine: usize,
    node: usize,
    claimer: Claimer,
    view: RefCell<View>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Watch {
    Claims,
    Pods,
    Node,
}

/// What the watches show.
#[derive(Default)]
struct View {
    claims: Vec<Stored>,
    /// Those that have not ended, once they have been listed.
    pods: Option<BTreeMap<usize, Pod>>,
    boot: Option<BootId>,
    changes: u64,
}

#[derive(Clone)]
pub(super) struct AgentWorld {
    pub sim: Sim,
    pub agent: Rc<Agent>,
    /// The sandbox whose call this serves.
    pub caller: Option<usize>,
}

impl Watch {
    pub const ALL: [Self; 3] = [Self::Claims, Self::Pods, Self::Node];
}

impl Agent {
    pub fn sees(&self, pod: usize) -> Option<Pod> {
        self.view.borrow().pods.as_ref()?.get(&pod).cloned()
    }
}

impl Sim {
    /// Starts one, if the machine runs and has none.
    pub(super) fn start_agent(&self, machine: usize) {
        let host = &mut self.state_mut().machines[machine];
        let (Some(boot), None) = (host.boot.clone(), &host.agent) else { return };
        let (node, claimer) = (host.node, Claimer::new(format!("n{}", host.node).as_str().into(), boot));
        let (process, view) = Default::default();
        let agent = Rc::new(Agent { process, started: self.now(), machine, node, claimer, view });
        let world = AgentWorld { sim: self.clone(), agent: agent.clone(), caller: None };
        Watch::ALL.into_iter().for_each(|watch| self.spawn(agent.process.adopt(world.clone().follow(watch))));
        self.spawn(agent.process.adopt(world.release_ended()));
        host.agent = Some(agent);
    }

    pub(super) fn kill_agent(&self, machine: usize) {
        self.state_mut().machines[machine].agent.take().inspect(|agent| agent.process.kill());
    }
}

impl AgentWorld {
    /// Shows one past state after another. Each watch lags on its own.
    async fn follow(self, watch: Watch) {
        let (sim, Agent { machine, node, .. }, mut shown) = (&self.sim, &*self.agent, None);
        let (machine, node) = (*machine, *node);
        loop {
            sim.until(move |state| state.is_reachable(machine) && Some(state.nodes[node].revision) != shown).await;
            shown = Some(sim.state().nodes[node].revision);
            let show = snapshot(&sim.state(), node, watch);
            sim.sleep(sim.step_time(machine)).await;
            sim.until(move |state| !state.machines[machine].link.is_frozen[watch as usize]).await;
            let mut view = self.agent.view.borrow_mut();
            show(&mut view);
            view.changes += 1;
            sim.0.scheduler.note_change();
        }
    }

    async fn release_ended(self) {
        loop {
            let (agent, seen) = (self.agent.clone(), self.agent.view.borrow().changes);
            let mut due = agent.view.borrow().claims.clone();
            due.retain(|stored| agent.claimer.should_release(&self, stored));
            let results = join_all(due.iter().map(|stored| agent.claimer.release(&self, stored))).await;
            match results.iter().all(Result::is_ok) {
                true => self.sim.until(move |_| agent.view.borrow().changes != seen).await,
                false => self.sim.sleep(SEC).await,
            }
        }
    }

    /// The call of `belay wait`. It gives the addresses once the NICs have them and the pod's record shows them.
    pub async fn wait(&self, sandbox: usize) -> Option<Vec<IpAddr>> {
        let (sim, uid) = (&self.sim, self.sim.state().sandboxes[sandbox].pod);
        let pools: Vec<_> = sim.pools_in(sim.state().nodes[self.agent.node].rack).collect();
        let (mut progress, mut full_pause) = (vec![Progress::default(); pools.len()], RETRY / 2);
        let member = self.agent.sees(uid)?.member;
        loop {
            let pod = self.agent.sees(uid).filter(|_| sim.state().sandboxes[sandbox].is_live)?;
            let record = pod.record.filter(|(of, _)| *of == sandbox).map(|(_, ips)| ips).unwrap_or_default();
            let claims = self.open(sandbox).await?;
            let attempts = pools.iter().zip(&mut progress).map(|((_, pool), progress)| {
                let want = Want { plane: pool.plane, pool: &pool.addresses, member: &member, recorded: &record };
                claims.acquire(self, want, progress)
            });
            let results = join_all(attempts).await.into_iter().zip(&pools);
            let addresses = results.map(|(result, (pool, _))| result.map_err(|refusal| (*pool, refusal)));
            let addresses: Result<Vec<_>, _> = addresses.collect();
            sim.state_mut().sandboxes[sandbox].refusal = addresses.clone().err();
            let mut pause = RETRY;
            match addresses {
                Ok(addresses) if sim.configure(&self.agent, sandbox, &addresses).await => {
                    drop(claims);
                    let record = Some((sandbox, addresses.clone()));
                    if self.call(true, move |sim| sim.state_mut().pod_mut(uid).record = record).await.is_ok() {
                        return Some(addresses);
                    }
                }
                Ok(_) => drop(claims),
                Err((_, refusal)) => {
                    drop(claims);
                    trace!(sim, "s{sandbox}: {refusal}");
                    if let Refusal::Full(_) = refusal {
                        sim.note(Seen::PoolFull);
                        full_pause = (full_pause * 2).min(10 * SEC);
                        pause = full_pause;
                    }
                }
            }
            sim.sleep(pause).await;
        }
    }

    /// Puts back the NICs that a sandbox has lost, as the reconciler does. That starts from the watch on pods, and may
    /// still be at work when its pod has left that.
    pub async fn restore(&self, sandbox: usize, recorded: &[IpAddr]) {
        if self.agent.view.borrow().pods.is_none() {
            return;
        }
        let Some(claims) = self.open(sandbox).await else { return };
        let is_held = |address: &IpAddr| {
            let pool = &self.sim.0.pools[self.sim.pool_of(*address)];
            claims.held(self, pool.plane, &pool.addresses, recorded) == Some(*address)
        };
        if recorded.iter().all(is_held) && self.sim.configure(&self.agent, sandbox, recorded).await {
            self.sim.note(Seen::NicRestored);
        }
    }

    async fn open(&self, sandbox: usize) -> Option<PodClaims> {
        let uid = format!("p{}", self.sim.state().sandboxes[sandbox].pod);
        let claims = self.agent.claimer.open(self, &uid, &uid, &format!("s{sandbox}")).await;
        if claims.is_none() {
            self.sim.note(Seen::EndedPodRefused);
        }
        claims
    }

    async fn call<T: 'static>(&self, is_write: bool, serve: impl FnOnce(&Sim) -> T + 'static) -> Result<T, String> {
        self.sim.call(self.agent.machine, is_write, serve).await
    }

    async fn swap(&self, address: IpAddr, old: Option<&Stored>, new: Option<Claim>) -> Result<bool, String> {
        let (old, sent) = (old.map(|old| old.version.clone()), self.sim.now());
        self.call(true, move |sim| sim.swap_claim(address, old, new, sent)).await
    }
}

impl World for AgentWorld {
    async fn list(&self, scope: Scope<'_>) -> Result<Vec<Stored>, String> {
        let lasting = |plane| self.sim.0.pools.iter().map(|pool| pool.plane).find(|it| *it == plane).unwrap();
        let scope = match scope {
            Scope::Bucket(plane, bucket) => Scope::Bucket(lasting(plane), bucket),
            Scope::Plane(plane) => Scope::Plane(lasting(plane)),
            Scope::All => {
                self.sim.note(Seen::AllListed);
                Scope::All
            }
        };
        let (machine, caller) = (self.agent.machine, self.caller);
        self.call(false, move |sim| sim.list_claims(machine, caller, scope)).await
    }

    async fn write(&self, old: Option<&Stored>, claim: &Claim) -> Result<bool, String> {
        self.caller.inspect(|sandbox| self.sim.note_try(*sandbox, claim));
        self.swap(claim.address, old, Some(claim.clone())).await
    }

    async fn delete(&self, old: &Stored) -> Result<bool, String> {
        self.swap(old.address, Some(old), None).await
    }

    async fn node(&self, name: &NodeName) -> Result<Option<NodeState>, String> {
        let node = number(name.as_str());
        self.call(false, move |sim| sim.state().nodes[node].object.clone()).await
    }

    async fn pod(&self, _: &str, holder: &Holder) -> Result<PodState, String> {
        let pod = number(&holder.uid);
        self.call(false, move |sim| sim.state().pods[pod].state).await
    }

    async fn standing(&self, member: &Member) -> Result<Standing, String> {
        let member = member.clone();
        self.call(false, move |sim| sim.state().owner_of(&member).standing(&member)).await?
    }

    async fn remove_nics(&self, sandbox: &str) -> Result<(), String> {
        self.sim.remove_nics(self.agent.machine, number(sandbox)).await
    }

    fn held_by(&self, plane: &str, holder: &Holder) -> Vec<IpAddr> {
        let view = self.agent.view.borrow();
        let claims = view.claims.iter().flat_map(|stored| &stored.claim);
        claims.filter(|it| it.plane == plane && it.holder.as_ref() == Some(holder)).map(|it| it.address).collect()
    }

    fn published_boot(&self) -> Option<BootId> {
        let shown = self.agent.view.borrow().boot.clone();
        if self.caller.is_some() && shown != self.sim.state().machines[self.agent.machine].boot {
            self.sim.note(Seen::BootNotShownYet);
        }
        shown
    }

    fn has_ended(&self, uid: &str) -> bool {
        self.agent.view.borrow().pods.as_ref().is_some_and(|pods| !pods.contains_key(&number(uid)))
    }

    fn now(&self) -> Duration {
        let ahead = self.sim.state().machines[self.agent.machine].clock_ahead;
        Duration::from_secs(1_800_000_000) + Duration::from_nanos(self.sim.now() + ahead)
    }
}

/// What one watch will show of the present state.
fn snapshot(state: &State, node: usize, watch: Watch) -> Box<dyn FnOnce(&mut View)> {
    match watch {
        Watch::Claims => {
            let is_here = |stored: &&Stored| stored.holder().is_some_and(|it| number(it.node.as_str()) == node);
            let claims = state.claims.values().filter(is_here).cloned().collect();
            Box::new(|view| view.claims = claims)
        }
        Watch::Pods => {
            let pods = state.pods_on(node).map(|pod| (pod, state.pods[pod].clone())).collect();
            Box::new(|view| view.pods = Some(pods))
        }
        Watch::Node => {
            let boot = state.nodes[node].object.as_ref().and_then(|object| object.boot.clone());
            Box::new(|view| view.boot = boot)
        }
    }
}
