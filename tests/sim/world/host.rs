//! Machines and their boots.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use super::agent::{AgentRun, Role};
use super::keeper::{KeeperRun, KeeperTrap, Obligation};
use super::seal::Seal;
use super::time::{Clock, History};
use super::watchdog::Watchdog;
use super::{Device, FOREVER, KeySet, MOST_DRIFT, MS, Misconfiguration, Nanos, SEC, Seen, State, network};
use crate::check::Fact;
use crate::protocol::control;
use crate::protocol::ids::{BootId, NodeName, NodeUid};
use crate::protocol::keeper::Saved;
use crate::protocol::message::FenceRequest;
use crate::protocol::node::Mode;
use crate::protocol::time::Timing;
use crate::protocol::world::Settings;

/// What stays the same about a machine from boot to boot, unless a fault changes it.
#[derive(Clone, Debug)]
pub struct Machine {
    pub device: Device,
    /// Its keeper can reset it by sysrq.
    pub sysrq: bool,
    pub zone: Option<&'static str>,
    pub control_plane: bool,
    /// Belay starts when it boots.
    pub belay: bool,
    /// It runs a later protocol version, so no other node can read its Lease.
    pub newer: bool,
    /// Belay behaves there as the last release does: it has no seal, and knows none of rules 3i and 12 to 17.
    pub released: bool,
    /// Its pods have a way out that no seal covers.
    pub other_way_out: bool,
    pub is_virtual: bool,
    /// Its keeper gets real-time priority.
    pub real_time: bool,
    /// What is wrong with the agents that start on it.
    pub misconfiguration: Option<Misconfiguration>,
    /// The error of its clock. `None` draws one for each boot.
    pub ppm: Option<i64>,
    /// From a reset to the next boot.
    pub boots_in: Nanos,
    /// From a boot to the start of Belay, and of the kubelet.
    pub belay_starts_in: Nanos,
    pub kubelet_starts_in: Nanos,
    /// From a boot until the kubelet has registered Belay's CSI driver.
    pub csi_registers_in: Nanos,
}

impl Default for Machine {
    fn default() -> Self {
        Self {
            device: Device::Plain,
            sysrq: false,
            zone: None,
            control_plane: false,
            belay: true,
            newer: false,
            released: false,
            other_way_out: false,
            is_virtual: false,
            real_time: true,
            misconfiguration: None,
            ppm: None,
            boots_in: FOREVER,
            belay_starts_in: 500 * MS,
            kubelet_starts_in: 0,
            csi_registers_in: 0,
        }
    }
}

pub struct Host {
    pub name: NodeName,
    pub machine: Machine,
    pub address: SocketAddr,
    pub settings: Settings,
    pub wall_clock_error: i64,
    pub boots: u32,
    /// The present boot, or the last.
    pub boot: Boot,
    /// When it reset itself.
    pub resets: Vec<Nanos>,
    /// As whom and where its keeper was able to answer.
    pub serving: History<Option<(NodeUid, SocketAddr)>>,
    /// The keys that its keeper holds, or last held.
    pub keys: History<KeySet>,
}

pub struct Boot {
    pub id: BootId,
    pub running: bool,
    /// It is over, and another will follow.
    pub returns: bool,
    pub clock: Clock,
    pub watchdog: Watchdog,
    pub seal: Seal,
    pub keeper: Option<KeeperRun>,
    pub agent: Option<AgentRun>,
    /// A replica of the power controller.
    pub controller: Option<AgentRun>,
    /// Until when it was last stalled.
    pub controller_stalled: Option<Nanos>,
    /// By guardian: since when it has answered this boot without a break, and when it last did.
    pub answered_by: BTreeMap<usize, (Nanos, Nanos)>,
    pub keeper_traps: Vec<KeeperTrap>,
    /// The file in `/run`, and whether the last write to its state and to its permit failed.
    pub saved: Saved,
    pub saved_setup: control::Setup,
    pub save_failed: [bool; 2],
    /// When a keeper last started from a file that a failed write had left out of date.
    pub stale_start: Option<Nanos>,
    pub frozen_until: Nanos,
    pub kubelet_from: Nanos,
    /// The kubelet has registered, and does not again until it restarts.
    pub registered: bool,
    pub keeper_works: History<bool>,
    pub agent_works: History<bool>,
    pub obligation: History<Obligation>,
    /// Each profile that has been configured, and whether any mode but observe has.
    pub profiles: Vec<Timing>,
    pub left_observe_mode: bool,
    /// A promise has reached its keeper.
    pub promised: bool,
    /// The fence request in the last heartbeat that left, and when a grant of it last arrived.
    pub request: Option<FenceRequest>,
    pub granted: Option<Nanos>,
    pub operator_asked: bool,
    /// The Node on which it has barred its taint, until it allows it again.
    pub withdrawn_from: Option<NodeUid>,
    /// When a keeper last started.
    pub keeper_started: Nanos,
}

impl Boot {
    fn new(id: BootId, clock: Clock, settings: &Settings) -> Self {
        Self {
            id,
            running: true,
            returns: false,
            clock,
            watchdog: Watchdog::default(),
            seal: Seal::default(),
            keeper: None,
            agent: None,
            controller: None,
            controller_stalled: None,
            answered_by: BTreeMap::new(),
            keeper_traps: Vec::new(),
            saved: Saved::default(),
            saved_setup: control::Setup::default(),
            save_failed: [false; 2],
            stale_start: None,
            frozen_until: 0,
            kubelet_from: FOREVER,
            registered: false,
            keeper_works: History::default(),
            agent_works: History::default(),
            obligation: History::default(),
            profiles: vec![settings.params.timing],
            left_observe_mode: settings.mode != Mode::Observe,
            promised: false,
            request: None,
            granted: None,
            operator_asked: false,
            withdrawn_from: None,
            keeper_started: 0,
        }
    }

    pub fn process(&mut self, role: Role) -> &mut Option<AgentRun> {
        match role {
            Role::Agent => &mut self.agent,
            Role::Controller => &mut self.controller,
        }
    }

    pub(super) fn note_answer(&mut self, guardian: usize, now: Nanos) {
        let (since, last) = self.answered_by.entry(guardian).or_insert((now, now));
        (*since, *last) = (if now - *last > 3 * SEC { now } else { *since }, now);
    }

    /// The longest that the node can run on after its keeper last saw cause to feed: a stall, a kill, and the timeout.
    pub fn time_to_notice(&self) -> Nanos {
        self.clock.true_length(3 * self.watchdog.timeout)
    }
}

impl Host {
    /// Whether this boot is the one that runs now.
    pub fn runs(&self, boot: &BootId) -> bool {
        self.boot.running && self.boot.id == *boot
    }

    /// Whether anyone can hear this boot's pods. No seal helps against a way out that opens under it, so that counts only
    /// once the node has had time to reset. A machine that is paused with its watchdog is heard again when it wakes.
    pub fn is_heard(&self, boot: &BootId, now: Nanos) -> bool {
        let (seal, paused) = (&self.boot.seal, self.machine.device == Device::Dud && self.boot.frozen_until > now);
        let leaks =
            |sealed| seal.other_way.is_some_and(|opened| opened <= sealed || opened + self.boot.time_to_notice() < now);
        self.runs(boot) && !paused && seal.since.is_none_or(leaks)
    }

    pub fn runs_belay(&self) -> bool {
        self.boot.running && self.machine.belay
    }
}

impl State {
    pub(super) fn join(&mut self, machine: Machine) {
        let (node, settings) = (self.hosts.len(), self.setup.settings.clone());
        let boot = Boot { running: false, ..Boot::new("".into(), Clock::default(), &settings) };
        self.hosts.push(Host {
            name: format!("n{node}").as_str().into(),
            machine,
            address: network::address(node, 0),
            settings,
            wall_clock_error: 0,
            boots: 0,
            boot,
            resets: Vec::new(),
            serving: History::default(),
            keys: History::default(),
        });
        self.api.add_machine(&self.hosts[node].name);
        self.power_on(node);
        let phase = self.up_to(10 * SEC);
        self.after(phase, move |state| state.kubernetes_round(node));
    }

    pub(super) fn power_on(&mut self, node: usize) {
        let drawn = [-MOST_DRIFT, MOST_DRIFT, self.rng.i64(-MOST_DRIFT..=MOST_DRIFT)][self.rng.usize(..3)];
        let (base, jitter) = (SEC + self.up_to(1_000 * SEC), self.rng.u64(..100 * MS));
        let host = &mut self.hosts[node];
        if host.boot.running {
            return;
        }
        host.boots += 1;
        host.keys.set(self.now, KeySet::default());
        let clock = Clock { started: self.now, base, ppm: host.machine.ppm.unwrap_or(drawn) };
        host.boot = Boot::new(format!("n{node}.boot{}", host.boots).as_str().into(), clock, &host.settings);
        host.boot.seal.other_way = host.machine.other_way_out.then_some(self.now);
        // A first boot is a machine that was in the cluster before Belay came.
        let (belay, kubelet) = match host.boots {
            1 => (MS, 0),
            _ => (host.machine.belay_starts_in, host.machine.kubelet_starts_in),
        };
        trace!(self, node, "boots as {}, {} ppm off", host.boot.id, clock.ppm);
        self.in_this_boot(node, kubelet, move |state| state.start_kubelet(node));
        self.in_this_boot(node, belay + jitter, move |state| state.start_belay(node));
        self.in_this_boot(node, kubelet + jitter, move |state| state.start_controller(node));
    }

    pub(super) fn start_belay(&mut self, node: usize) {
        self.start_keeper(node);
        self.start_agent(node);
    }

    /// The node resets itself.
    pub(super) fn reset(&mut self, node: usize, how: Seen) {
        trace!(self, node, "RESETS: {how:?}");
        self.show_checker(Fact::Resets(node));
        self.coverage.note(how);
        if self.hosts[node].boot.granted.is_some() {
            self.coverage.note(Seen::RequestedReset);
        }
        if self.is_sealed(node) {
            self.coverage.note(Seen::ResetWhileSealed);
        }
        self.hosts[node].resets.push(self.now);
        self.power_off(node, self.hosts[node].machine.boots_in);
    }

    pub(super) fn power_off(&mut self, node: usize, back_in: Nanos) {
        let boot = &mut self.hosts[node].boot;
        (boot.running, boot.returns, boot.keeper, boot.agent) = (false, back_in < FOREVER, None, None);
        boot.controller = None;
        self.note_health(node);
        self.after(back_in, move |state| state.power_on(node));
    }

    /// Records what works on the node now. Whatever changes that calls this.
    pub(super) fn note_health(&mut self, node: usize) {
        let (now, host) = (self.now, &mut self.hosts[node]);
        let keeper = host.boot.keeper.as_ref().filter(|run| run.stalled_until <= now);
        host.serving.set(now, keeper.and_then(|run| Some((run.uid.clone()?, host.address))));
        host.boot.keeper_works.set(now, keeper.is_some());
        host.boot.agent_works.set(now, host.boot.agent.as_ref().is_some_and(|run| run.stalled_until <= now));
        self.runnable.push(node);
    }
}
