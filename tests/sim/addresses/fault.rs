//! What can go wrong, and what operators do.

use super::agent::Watch;
use super::api::{Fate, Link};
use super::owners::{Kind, Phase, Pod};
use super::{Sim, State};
use crate::claims::PodState;
use crate::world::{MS, Nanos, SEC};

/// A partition counts against a waiting pod's patience for no longer than this.
const SHORT_PARTITION: Nanos = 10 * SEC;

/// Each is about a machine, a pod or an owner. A time says how long it lasts.
#[derive(Clone, Copy, Debug)]
pub(super) enum Fault {
    Partition(usize, Nanos),
    /// The same, and its pods are force-deleted.
    Abandon(usize, Nanos),
    /// Every machine loses the API server.
    Outage(Nanos),
    Flaky(usize, u8, Nanos),
    /// Each of its writes has this fate.
    Writes(usize, Fate, Nanos),
    /// Its lists lag by up to the first time.
    LagLists(usize, Nanos, Nanos),
    FreezeWatch(usize, Watch, Nanos),
    CrashAgent(usize, Nanos),
    PowerOff(usize, Nanos),
    /// It boots again at once, and runs pods for that time before its kubelet reports the boot.
    RebootUnreported(usize, Nanos),
    /// The machine is sealed or off, which are the same to others. Its Node then shows that, and loses its pods.
    Fence(usize, Nanos),
    /// The machine may run on. After that time its kubelet registers again.
    DeleteNode(usize, Nanos),
    /// Its Node is deleted, and after that time another machine takes the name. The old agent runs on.
    ReplaceMachine(usize, Nanos),
    SetClockAhead(usize, Nanos),
    DeletePod(usize),
    ForceDeletePod(usize),
    /// Another pod has the same rank for that time. Then one of them is deleted.
    Twin(usize, Nanos),
    BreakSandbox(usize),
    LoseNics(usize),
    /// Its container is killed, with any call that it makes, and calls again.
    RestartContainer(usize),
    DeleteAllPods(usize),
    SetPhase(usize, Phase),
    AddOwner(Kind, usize),
}

impl Sim {
    pub(super) fn inject(&self, fault: Fault) {
        trace!(self, "FAULT {fault:?}");
        let sandbox_of = |pod| self.state().live_sandbox(pod);
        match fault {
            Fault::Partition(machine, span) => {
                self.state_mut().machines[machine].link.cut_since.get_or_insert(self.now());
                self.after(span, move |sim| sim.reconnect(machine));
            }
            Fault::Abandon(machine, span) => {
                self.inject(Fault::Partition(machine, span));
                let node = self.state().machines[machine].node;
                self.end_pods_on(node);
            }
            Fault::Outage(span) => self.machines().for_each(|machine| self.inject(Fault::Partition(machine, span))),
            Fault::Flaky(machine, percent, span) => {
                self.state_mut().machines[machine].link.flakiness = percent;
                self.after(span, move |sim| sim.state_mut().machines[machine].link.flakiness = 0);
            }
            Fault::Writes(machine, fate, span) => {
                self.state_mut().machines[machine].link.writes = Some(fate);
                self.after(span, move |sim| sim.state_mut().machines[machine].link.writes = None);
            }
            Fault::LagLists(machine, lag, span) => {
                self.state_mut().machines[machine].link.list_lag = lag;
                self.after(span, move |sim| sim.state_mut().machines[machine].link.list_lag = 0);
            }
            Fault::FreezeWatch(machine, watch, span) => {
                let freeze = move |sim: &Sim, on| sim.state_mut().machines[machine].link.is_frozen[watch as usize] = on;
                freeze(self, true);
                self.after(span, move |sim| freeze(sim, false));
            }
            Fault::CrashAgent(machine, span) => {
                self.kill_agent(machine);
                self.after(span, move |sim| sim.start_agent(machine));
            }
            Fault::PowerOff(machine, span) => {
                self.power_off(machine);
                self.after(span, move |sim| sim.boot(machine));
            }
            Fault::RebootUnreported(machine, span) => {
                self.state_mut().machines[machine].reports_at = self.now() + span;
                self.inject(Fault::PowerOff(machine, 0));
            }
            Fault::Fence(machine, span) => self.fence(machine, span),
            Fault::DeleteNode(machine, span) => {
                self.delete_node(machine);
                self.after(span, move |sim| sim.register(machine));
            }
            Fault::ReplaceMachine(machine, span) => {
                self.delete_node(machine);
                self.after(span, move |sim| sim.replace(machine));
            }
            Fault::SetClockAhead(machine, ahead) => {
                self.checker().has_wrong_clocks = true;
                self.state_mut().machines[machine].clock_ahead = ahead;
            }
            Fault::DeletePod(pod) => self.delete_pod(pod),
            Fault::ForceDeletePod(pod) => self.end_pod(pod),
            Fault::Twin(pod, span) => self.add_twin(pod, span),
            Fault::BreakSandbox(pod) => {
                sandbox_of(pod).inspect(|sandbox| self.state_mut().sandboxes[*sandbox].is_live = false);
            }
            Fault::LoseNics(pod) => {
                sandbox_of(pod).inspect(|sandbox| self.state_mut().sandboxes[*sandbox].nics.clear());
            }
            Fault::RestartContainer(pod) => {
                let Some(sandbox) = sandbox_of(pod) else { return };
                self.state().sandboxes[sandbox].container.kill();
                self.start_container(sandbox);
            }
            Fault::DeleteAllPods(owner) => self.delete_pods_of(owner),
            Fault::SetPhase(owner, phase) => self.set_phase(owner, phase),
            Fault::AddOwner(kind, ranks) => {
                let nodes = self.state().nodes.len();
                self.add_owner(kind, ranks, 0..nodes);
            }
        }
    }

    /// Ends every fault. A machine that is off and out of service stays so, unless it is among the first `kept` nodes.
    pub(super) fn heal(&self, kept: usize) {
        trace!(self, "HEAL");
        for machine in self.machines() {
            self.reconnect(machine);
            self.state_mut().machines[machine].link = Link::default();
            let node = self.state().machines[machine].node;
            if self.state().machines[machine].is_replaced {
                self.power_off(machine);
            } else if node < kept || self.state().is_in_service(node) {
                self.boot(machine);
            }
            self.register(machine);
            self.start_agent(machine);
        }
    }

    fn machines(&self) -> std::ops::Range<usize> {
        0..self.state().machines.len()
    }

    fn reconnect(&self, machine: usize) {
        let host = &mut self.state_mut().machines[machine];
        let Some(since) = host.link.cut_since.take() else { return };
        host.time_away += (self.now() - since).saturating_sub(SHORT_PARTITION);
    }

    fn add_twin(&self, pod: usize, span: Nanos) {
        let Pod { owner, member, state: PodState::Running, .. } = self.state().pods[pod].clone() else { return };
        self.add_pod(owner, member.index as usize);
        self.after(span, move |sim| {
            let mut pods = sim.state().owners[owner].ranks[member.index as usize].clone();
            pods.retain(|pod| sim.state().pods[*pod].state == PodState::Running);
            sim.rng().shuffle(&mut pods);
            pods.into_iter().skip(1).for_each(|pod| sim.delete_pod(pod));
        });
    }

    fn fence(&self, machine: usize, span: Nanos) {
        let Some(node) = self.state().node_of(machine) else { return };
        self.inject(Fault::PowerOff(machine, span));
        let mut state = self.state_mut();
        let Some(object) = &mut state.node_mut(node).object else { return };
        // The mark stays when the node is back, as it does until its agent removes it.
        object.fenced = Vec::from_iter(object.boot.clone());
        self.after(self.delay(MS..SEC, 5 * SEC), move |sim| sim.end_pods_on(node));
    }

    fn delete_node(&self, machine: usize) {
        let Some(node) = self.state().node_of(machine) else { return };
        self.checker().deleted_nodes.push((machine, self.now()));
        self.state_mut().node_mut(node).object = None;
        self.after(self.delay(SEC..10 * SEC, 60 * SEC), move |sim| {
            if sim.state().nodes[node].object.is_none() {
                sim.end_pods_on(node);
            }
        });
    }

    fn replace(&self, machine: usize) {
        let node = self.state().node_of(machine);
        let Some(node) = node.filter(|node| self.state().nodes[*node].object.is_none()) else { return };
        self.stop_kubelet(machine);
        self.state_mut().machines[machine].is_replaced = true;
        self.add_machine(node);
    }
}

impl State {
    fn node_of(&self, machine: usize) -> Option<usize> {
        Some(&self.machines[machine]).filter(|machine| !machine.is_replaced).map(|machine| machine.node)
    }
}
