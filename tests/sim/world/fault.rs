//! Everything that can be done to a cluster.

use std::fmt;
use std::time::{Duration, SystemTime};

use super::disruption::Period;
use super::keeper::Input;
use super::{
    AgentTrap, ApiFault, Device, Disruption, FOREVER, KeeperTrap, LinkFault, MS, Machine, Nanos, Nodes, Role, SEC,
    State, network,
};
use crate::protocol::node::{Mode, Taint};
use crate::protocol::operator_request::OperatorRequest;
use crate::protocol::record::Lease;
use crate::protocol::time::Timing;

/// From SIGTERM to SIGKILL.
const GRACE: Nanos = 30 * SEC;

/// A fault. Each length is in true time, and `FOREVER` is allowed.
#[derive(Clone, Debug)]
pub enum Fault {
    /// A disruption, for this long.
    Disrupt(Disruption, Nanos),
    /// No packet passes between these nodes and the others, for this long.
    Partition(Vec<usize>, Nanos),
    /// Every network is down for this long. A control-plane node still has the API server, which runs on it.
    Outage(Nanos),
    /// The node's pods get a way out that no seal covers.
    OpenOtherWay(usize),
    /// Whether the Belay that next starts on the node is the last release.
    Release(usize, bool),
    /// `belay disarm`, for this long.
    Pause(usize, Nanos),
    /// Every disruption ends, and every trap is taken away.
    Heal,
    /// The power fails, and is back after this long.
    Crash(usize, Nanos),
    PowerOn(usize),
    /// Nothing runs on the machine for this long, but for its watchdog.
    Hang(usize, Nanos),
    Keeper(usize, ProcessFault),
    Agent(usize, ProcessFault),
    Controller(usize, ProcessFault),
    TrapKeeper(usize, KeeperTrap),
    TrapAgents(AgentTrap),
    /// For this long, just before the watchdog would fire, the keeper is killed, or started if it is dead.
    RestartAtDeadline(usize, Nanos),
    /// SIGTERM to agent and keeper, then SIGKILL. They start again this long after they have ended.
    Terminate(usize, Nanos),
    /// SIGTERM to the agent alone, or the keeper alone, which starts again after this long.
    TerminateAgent(usize, Nanos),
    TerminateKeeper(usize, Nanos),
    /// Whether Belay starts on the node from now on.
    Install(usize, bool),
    Join(Machine),
    /// The kubelet restarts after this long, and registers a new Node.
    DeleteNode(usize, Nanos),
    DeleteLease(usize),
    DamageLease(usize),
    /// The key's Secret is deleted, so that an agent makes a new key.
    RotateKey,
    ChangeAddress(usize),
    /// A missing or busy watchdog becomes usable.
    FreeDevice(usize),
    /// Sets `fencing/mode` and `fencing/enabled`.
    Annotate(usize, Option<&'static str>, Option<&'static str>),
    Configure(Nodes, Mode, Timing),
    RequestFence(usize),
    /// `belay fence` on a node that power fencing covers.
    RequestPowerFence(usize),
    /// Someone else's out-of-service taint, for this long.
    ForeignTaint(usize, Nanos),
    /// An operator removes Belay's taint, if the node's pods are gone.
    LiftTaint(usize),
    /// The node's pods end, and others take their names.
    ReplacePods(usize),
    /// The wall clock jumps by this many seconds.
    JumpWallClock(usize, i64),
}

/// What happens to a process.
#[derive(Clone, Copy, Debug)]
pub enum ProcessFault {
    Stall(Nanos),
    /// It stalls until just before the watchdog fires.
    StallToDeadline,
    /// It is killed, and starts again after this long.
    Kill(Nanos),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Moment {
    Before,
    After,
}

impl fmt::Display for ProcessFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Stall(span) => write!(f, "stalls for {} ms", span / MS),
            Self::StallToDeadline => write!(f, "stalls until the watchdog is about to fire"),
            Self::Kill(FOREVER) => write!(f, "killed for good"),
            Self::Kill(span) => write!(f, "killed, back in {} ms", span / MS),
        }
    }
}

impl State {
    pub fn inject(&mut self, fault: Fault) {
        if self.setup.trace > 0 {
            println!("{:10.4} --- {fault:?}", self.now as f64 / 1e9);
        }
        self.undisturbed &= matches!(fault, Fault::Outage(_) | Fault::Heal);
        match fault {
            Fault::Outage(span) => {
                let hosts_api = (0..self.hosts.len()).find(|node| self.hosts[*node].machine.control_plane);
                self.begin(Disruption::Link(Nodes::All, Nodes::All, LinkFault::Cut), span);
                self.begin(Disruption::Api(Nodes::Except(hosts_api.into_iter().collect()), ApiFault::Hangs), span);
            }
            Fault::OpenOtherWay(node) => self.open_other_way(node),
            Fault::Release(node, released) => self.hosts[node].machine.released = released,
            Fault::Pause(node, span) => {
                let until = self.wall_clock(node) + Duration::from_nanos(span);
                self.change_node(node, |node| node.disarmed_until = Some(until));
            }
            Fault::Disrupt(disruption, span) => self.begin(disruption, span),
            Fault::Partition(side, span) => {
                let (inside, outside) = (Nodes::Among(side.clone()), Nodes::Except(side));
                self.begin(Disruption::Link(inside.clone(), outside.clone(), LinkFault::Cut), span);
                self.begin(Disruption::Link(outside, inside, LinkFault::Cut), span);
            }
            Fault::Heal => {
                self.disruptions.end(self.now, |_| true);
                self.agent_traps.clear();
                self.hosts.iter_mut().for_each(|host| host.boot.keeper_traps.clear());
            }
            Fault::Crash(node, back_in) if self.hosts[node].boot.running => self.power_off(node, back_in),
            Fault::Crash(..) => {}
            Fault::PowerOn(node) => self.power_on(node),
            Fault::Hang(node, span) => {
                let boot = &mut self.hosts[node].boot;
                boot.frozen_until = boot.frozen_until.max(self.now + span);
                self.hit_keeper(node, ProcessFault::Stall(span));
                self.hit_agent(node, ProcessFault::Stall(span));
                self.hit(node, Role::Controller, ProcessFault::Stall(span));
            }
            Fault::Keeper(node, process_fault) => self.hit_keeper(node, process_fault),
            Fault::Agent(node, process_fault) => self.hit_agent(node, process_fault),
            Fault::Controller(node, process_fault) => self.hit(node, Role::Controller, process_fault),
            Fault::TrapKeeper(node, trap) => self.hosts[node].boot.keeper_traps.push(trap),
            Fault::TrapAgents(trap) => self.agent_traps.push(trap),
            Fault::RestartAtDeadline(node, span) => self.restart_at_deadline(node, self.now + span),
            Fault::Terminate(node, gap) => self.terminate(node, [true, true], gap),
            Fault::TerminateAgent(node, gap) => self.terminate(node, [true, false], gap),
            Fault::TerminateKeeper(node, gap) => self.terminate(node, [false, true], gap),
            Fault::Install(node, installed) => {
                self.hosts[node].machine.belay = installed;
                self.start_belay(node);
            }
            Fault::Join(machine) => self.join(machine),
            Fault::DeleteNode(node, back_in) => {
                self.put_node(node, None);
                self.remove_pods(node, |_| true);
                self.in_this_boot(node, back_in, move |state| state.start_kubelet(node));
            }
            Fault::DeleteLease(node) => {
                (self.api.entries[node].lease, self.api.entries[node].lease_lost) = (None, Some(self.now));
            }
            Fault::DamageLease(node) => {
                self.api.entries[node].lease_lost = Some(self.now);
                let old = self.api.entries[node].lease.take();
                self.api.entries[node].lease =
                    old.map(|old| Lease { version: self.next_version(Some(&old.version)), record: None });
            }
            Fault::RotateKey => self.secret.delete(self.now),
            Fault::ChangeAddress(node) => {
                self.hosts[node].address = network::address(node, self.rng.u8(1..));
                self.note_health(node);
            }
            Fault::FreeDevice(node) => {
                let device = &mut self.hosts[node].machine.device;
                if matches!(device, Device::Missing | Device::Busy) {
                    *device = Device::Plain;
                }
            }
            Fault::Annotate(node, mode, enabled) => self
                .change_node(node, |node| (node.mode, node.enabled) = (mode.map(Into::into), enabled.map(Into::into))),
            Fault::Configure(nodes, mode, timing) => {
                for (_, host) in self.hosts.iter_mut().enumerate().filter(|(node, _)| nodes.has(*node)) {
                    (host.settings.mode, host.settings.params.timing) = (mode, timing);
                    host.boot.profiles.push(timing);
                    host.boot.left_observe_mode |= mode != Mode::Observe;
                }
            }
            Fault::RequestFence(node) => {
                let Some(record) = self.api.record(node) else { return };
                let (request, boot) = (OperatorRequest::about(record), record.boot.clone());
                self.hosts[node].boot.operator_asked |= boot == self.hosts[node].boot.id;
                self.change_node(node, |node| node.fence_request = Some(request));
            }
            Fault::RequestPowerFence(node) => {
                let request = self.api.record(node).map(OperatorRequest::about);
                self.api.entries[node].power_asked = true;
                self.change_node(node, |node| node.power.marks.request = request);
            }
            Fault::ForeignTaint(node, span) => {
                self.swap_taint(node, Taint::Absent, Taint::Foreign);
                self.after(span, move |state| state.swap_taint(node, Taint::Foreign, Taint::Absent));
            }
            Fault::LiftTaint(node) => {
                if let Some(Taint::Ours(boot)) = self.api.node(node).map(|node| node.taint.clone())
                    && self.api.entries[node].pods.is_empty()
                {
                    self.swap_taint(node, Taint::Ours(boot.clone()), Taint::Lifted(boot));
                }
            }
            Fault::ReplacePods(node) if self.kubelet_runs(node) => self.remove_pods(node, |_| true),
            Fault::ReplacePods(_) => {}
            Fault::JumpWallClock(node, seconds) => self.hosts[node].wall_clock_error += seconds,
        }
    }

    pub fn wall_clock(&self, node: usize) -> SystemTime {
        let start = 1_000_000_000 + self.hosts[node].wall_clock_error;
        SystemTime::UNIX_EPOCH + Duration::from_secs(start as u64) + Duration::from_nanos(self.now)
    }

    fn begin(&mut self, disruption: Disruption, span: Nanos) {
        let until = self.now + span;
        self.disruptions.begin(Period { disruption, from: self.now, until });
        self.after(span, move |state| state.disruptions.end(until, |period| period.until <= until));
    }

    fn swap_taint(&mut self, node: usize, old: Taint, new: Taint) {
        if self.api.node(node).is_some_and(|node| node.taint == old) {
            self.change_node(node, |node| node.taint = new);
        }
    }

    fn restart_at_deadline(&mut self, node: usize, until: Nanos) {
        let time_left =
            |state: &State| state.hosts[node].boot.watchdog.deadline.map(|at| at.saturating_sub(state.now + MS));
        if self.now >= until {
            return self.start_keeper(node);
        }
        if time_left(self) == Some(0) {
            match self.hosts[node].boot.keeper {
                Some(_) => self.hit_keeper(node, ProcessFault::Kill(FOREVER)),
                None => self.start_keeper(node),
            }
        }
        let next = time_left(self).filter(|left| *left > 0).unwrap_or(SEC).min(until - self.now);
        self.in_this_boot(node, next, move |state| state.restart_at_deadline(node, until));
    }

    fn terminate(&mut self, node: usize, [agent, keeper]: [bool; 2], gap: Nanos) {
        let boot = &mut self.hosts[node].boot;
        let agent = boot.agent.as_mut().filter(|_| agent).map(|run| {
            run.sigterm = true;
            run.id
        });
        let keeper = boot.keeper.as_ref().filter(|_| keeper).map(|run| run.id);
        self.runnable.push(node);
        if keeper.is_some() {
            self.give_keeper(node, Input::Sigterm);
        }
        self.await_end(node, [agent, keeper], self.now + GRACE, gap);
    }

    fn await_end(&mut self, node: usize, runs: [Option<u64>; 2], kill_at: Nanos, gap: Nanos) {
        let boot = &self.hosts[node].boot;
        let agent = boot.agent.as_ref().is_some_and(|run| Some(run.id) == runs[0]);
        let keeper = boot.keeper.as_ref().is_some_and(|run| Some(run.id) == runs[1]);
        if (agent || keeper) && self.now < kill_at {
            return self.in_this_boot(node, SEC / 2, move |state| state.await_end(node, runs, kill_at, gap));
        }
        if agent {
            self.hit_agent(node, ProcessFault::Kill(FOREVER));
        }
        if keeper {
            self.hit_keeper(node, ProcessFault::Kill(FOREVER));
        }
        self.in_this_boot(node, gap, move |state| state.start_belay(node));
    }
}
