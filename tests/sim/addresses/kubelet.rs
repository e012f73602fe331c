//! A machine: its boots, its kubelet, and the sandboxes and NICs in its kernel.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;

use futures::channel::oneshot;
use tokio::sync::Mutex;

use super::agent::{Agent, AgentWorld};
use super::api::Link;
use super::executor::Process;
use super::{Seen, Sim, State};
use crate::claims::{PodState, Refusal};
use crate::protocol::ids::BootId;
use crate::world::{MS, Nanos, SEC};

/// How far apart clocks are that are kept in step. No pod starts sooner than twice this after it is made.
pub(super) const CLOCK_ERROR: Nanos = 250 * MS;

#[derive(Default)]
pub(super) struct Machine {
    pub node: usize,
    /// There is none while it is off.
    pub boot: Option<BootId>,
    pub agent: Option<Rc<Agent>>,
    pub link: Link,
    pub clock_ahead: Nanos,
    /// The time that it has spent in long partitions.
    pub time_away: Nanos,
    /// Whether another machine has its name now.
    pub is_replaced: bool,
    /// Its kubelet reports no boot before this.
    pub reports_at: Nanos,
    pub kubelet: Process,
}

#[derive(Default)]
pub(super) struct Sandbox {
    pub pod: usize,
    pub machine: usize,
    /// Whether it has processes. Its namespace may outlast them.
    pub is_live: bool,
    /// The addresses that its NICs have now.
    pub nics: Vec<IpAddr>,
    /// Those that they have ever had.
    pub given: Vec<IpAddr>,
    /// Why its last attempt got none, and in which pool.
    pub refusal: Option<(usize, Refusal)>,
    pub container: Process,
    /// Held for each change to its NICs.
    lock: Arc<Mutex<()>>,
}

impl Sim {
    pub(super) fn add_machine(&self, node: usize) {
        let (machine, clock_ahead) = (self.state().machines.len(), self.rng().u64(..CLOCK_ERROR));
        self.state_mut().machines.push(Machine { node, clock_ahead, ..Machine::default() });
        self.boot(machine);
    }

    /// Boots it, if it is off and still has its name.
    pub(super) fn boot(&self, machine: usize) {
        let boot = format!("b{}", self.state_mut().next_number());
        {
            let host = &mut self.state_mut().machines[machine];
            if host.boot.is_some() || host.is_replaced {
                return;
            }
            trace!(self, "m{machine} boots as n{}, {boot}", host.node);
            host.boot = Some(boot.as_str().into());
            self.spawn(host.kubelet.adopt(self.clone().start_pods(machine)));
        }
        self.register(machine);
        self.start_agent(machine);
    }

    /// The kubelet reports its boot, and makes its Node if need be. It may start pods before that.
    pub(super) fn register(&self, machine: usize) {
        let (sim, state) = (self.clone(), self.state());
        let Machine { boot: boot @ Some(_), is_replaced: false, node, kubelet, .. } = &state.machines[machine] else {
            return;
        };
        let (boot, node) = (boot.clone(), *node);
        self.spawn(kubelet.adopt(async move {
            let held_up = sim.state().machines[machine].reports_at.saturating_sub(sim.now());
            sim.sleep(held_up + sim.delay(MS..SEC, 15 * SEC)).await;
            sim.until(move |state| state.is_reachable(machine)).await;
            trace!(sim, "api: n{node} shows {boot:?}");
            sim.state_mut().node_mut(node).object.get_or_insert_default().boot = boot;
        }));
    }

    pub(super) fn power_off(&self, machine: usize) {
        self.stop_kubelet(machine);
        self.kill_agent(machine);
        let mut state = self.state_mut();
        state.machines[machine].boot = None;
        state.sandboxes.iter_mut().filter(|it| it.machine == machine).for_each(|sandbox| sandbox.nics.clear());
    }

    /// The NICs stay.
    pub(super) fn stop_kubelet(&self, machine: usize) {
        let mut state = self.state_mut();
        state.machines[machine].kubelet.kill();
        for sandbox in state.sandboxes.iter_mut().filter(|sandbox| sandbox.machine == machine) {
            sandbox.is_live = false;
            sandbox.container.kill();
        }
    }

    async fn start_pods(self, machine: usize) {
        let (node, mut started) = (self.state().machines[machine].node, BTreeSet::new());
        loop {
            let seen = self.state().pods.len();
            self.until(move |state| state.is_reachable(machine)).await;
            for pod in self.state().pods_on(node).filter(|pod| started.insert(*pod)) {
                self.spawn(self.state().machines[machine].kubelet.adopt(self.clone().run_pod(machine, pod)));
            }
            self.until(move |state| state.pods.len() != seen).await;
        }
    }

    /// It makes another sandbox if one breaks, and learns of a deletion only while it reaches the API server.
    async fn run_pod(self, machine: usize, pod: usize) {
        let must_stop = move |state: &State| state.pods[pod].state != PodState::Running && state.is_reachable(machine);
        loop {
            self.sleep(self.delay(2 * CLOCK_ERROR..SEC, 3 * SEC)).await;
            if must_stop(&self.state()) {
                return self.end_pod(pod);
            }
            let sandbox = self.state().sandboxes.len();
            trace!(self, "m{machine} makes s{sandbox} for p{pod}");
            self.state_mut().sandboxes.push(Sandbox { pod, machine, is_live: true, ..Sandbox::default() });
            self.start_container(sandbox);
            self.until(move |state| must_stop(state) || !state.sandboxes[sandbox].is_live).await;
            if self.state().sandboxes[sandbox].is_live {
                self.sleep(self.delay(MS..SEC, 30 * SEC)).await;
            }
            self.stop_sandbox(sandbox);
        }
    }

    /// A call that is under way, and the namespace with its NICs, may both go on for a while.
    fn stop_sandbox(&self, sandbox: usize) {
        trace!(self, "s{sandbox} stops");
        self.state_mut().sandboxes[sandbox].is_live = false;
        self.after(self.delay(0..MS, 10 * SEC), move |sim| sim.state().sandboxes[sandbox].container.kill());
        let sim = self.clone();
        self.spawn(async move {
            sim.sleep(sim.delay(MS..SEC, 300 * SEC)).await;
            let lock = sim.state().sandboxes[sandbox].lock.clone();
            let _lock = lock.lock().await;
            sim.state_mut().sandboxes[sandbox].nics.clear();
        });
    }

    /// It calls until it has its addresses. From then on, the agent puts back its NICs whenever they are missing.
    pub(super) fn start_container(&self, sandbox: usize) {
        let (sim, Sandbox { machine, container, .. }) = (self.clone(), &self.state().sandboxes[sandbox]);
        let machine = *machine;
        self.spawn(container.adopt(async move {
            let mut recorded: Option<Vec<_>> = None;
            while sim.state().sandboxes[sandbox].is_live {
                sim.until(move |state| state.machines[machine].agent.is_some()).await;
                let agent = sim.state().machines[machine].agent.clone().expect("it has just been seen");
                let world = AgentWorld { sim: sim.clone(), agent: agent.clone(), caller: Some(sandbox) };
                match &recorded {
                    Some(recorded) => agent.process.adopt(world.restore(sandbox, recorded)).await.unwrap_or_default(),
                    None => match agent.process.adopt(world.wait(sandbox)).await {
                        Ok(addresses) => recorded = addresses,
                        Err(_) => sim.note(Seen::CallDropped),
                    },
                }
                if recorded.is_some() {
                    sim.until(move |state| state.sandboxes[sandbox].nics.is_empty()).await;
                }
                sim.sleep(sim.delay(100 * MS..SEC, 3 * SEC)).await;
            }
        }));
    }

    /// Gives the NICs their addresses, if the sandbox still has its pod's IP. Once that has begun, it ends even if its
    /// caller is dropped.
    pub(super) async fn configure(&self, agent: &Agent, sandbox: usize, addresses: &[IpAddr]) -> bool {
        let lock = self.state().sandboxes[sandbox].lock.clone();
        let (lock, (thread, done)) = (lock.lock_owned().await, oneshot::channel());
        let Sandbox { is_live: true, machine, .. } = self.state().sandboxes[sandbox] else { return false };
        let given = self.state().sandboxes[sandbox].given.clone();
        if !given.is_empty() && given != addresses {
            // The wait fails, and says to delete the pod.
            self.judge_new_addresses(sandbox, &given, addresses);
            let pod = self.state().sandboxes[sandbox].pod;
            self.delete_pod(pod);
            return false;
        }
        let (sim, addresses) = (self.clone(), addresses.to_vec());
        self.spawn(agent.process.adopt(async move {
            sim.sleep(sim.step_time(machine)).await;
            trace!(sim, "s{sandbox} has {addresses:?}");
            sim.judge_nics(sandbox, &addresses);
            let sandbox = &mut sim.state_mut().sandboxes[sandbox];
            (sandbox.nics, sandbox.given) = (addresses.clone(), addresses);
            drop(lock);
            thread.send(())
        }));
        done.await.is_ok()
    }

    pub(super) async fn remove_nics(&self, machine: usize, sandbox: usize) -> Result<(), String> {
        let lock = self.state().sandboxes[sandbox].lock.clone();
        let _lock = lock.lock().await;
        self.sleep(self.step_time(machine)).await;
        if self.rng().u8(..200) < self.state().machines[machine].link.flakiness {
            return Err("the kernel is busy".into());
        }
        let found = &mut self.state_mut().sandboxes[sandbox];
        if found.machine == machine && !std::mem::take(&mut found.nics).is_empty() {
            trace!(self, "s{sandbox} loses its NICs");
            self.note(if found.is_live { Seen::LiveNicRemoved } else { Seen::LingeringNicRemoved });
        }
        Ok(())
    }

    /// How long a change in the kernel, or an event of a watch, takes on that machine.
    pub(super) fn step_time(&self, machine: usize) -> Nanos {
        let is_flaky = self.state().machines[machine].link.flakiness > 0;
        self.delay(MS..30 * MS, if is_flaky { 5 * SEC } else { 100 * MS })
    }
}

impl State {
    pub(super) fn is_reachable(&self, machine: usize) -> bool {
        self.machines[machine].link.cut_since.is_none()
    }

    pub(super) fn live_sandbox(&self, pod: usize) -> Option<usize> {
        self.sandboxes.iter().rposition(|sandbox| sandbox.pod == pod && sandbox.is_live)
    }
}
