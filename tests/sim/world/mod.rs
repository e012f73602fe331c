//! A cluster on virtual time: machines, a network and an API server around the production core.

/// Adds a line to the trace, if there is one.
macro_rules! trace {
    ($state:expr, $node:expr, $($words:tt)*) => {
        if $state.setup.trace > 0 {
            println!("{:10.4} n{:<2} {}", $state.now as f64 / 1e9, $node, format_args!($($words)*));
        }
    };
}

mod agent;
mod api;
mod coverage;
mod disruption;
mod executor;
mod fault;
mod host;
mod jobs;
mod keeper;
mod kubelet;
mod meter;
mod network;
mod pods;
mod seal;
mod secret;
mod time;
mod watchdog;

use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use fastrand::Rng;

pub use self::agent::{AgentTrap, Call, Misconfiguration, Role};
pub use self::api::{Store, index};
pub(crate) use self::coverage::seen;
pub use self::coverage::{Coverage, Seen};
pub use self::disruption::{ApiFault, Disruption, Disruptions, LinkFault, Nodes};
pub use self::executor::Sim;
pub use self::fault::{Fault, Moment, ProcessFault};
pub use self::host::{Host, Machine};
pub use self::jobs::{BmcFault, Job, JobPod};
pub use self::keeper::{KeeperTrap, Use};
pub use self::kubelet::LONG_PAUSE;
pub use self::meter::Meter;
use self::network::Packet;
pub use self::pods::Pod;
pub use self::secret::{KeySet, Secret};
pub use self::time::{FOREVER, MOST_DRIFT, MS, Nanos, Queue, SEC, nanos};
pub use self::watchdog::Device;
use crate::check::{Checker, Fact};
use crate::protocol::budget::Budget;
use crate::protocol::command::ArmParams;
use crate::protocol::event::FenceEvent;
use crate::protocol::message::Message;
use crate::protocol::node::Mode;
use crate::protocol::power::plan::Template;
use crate::protocol::seal::SealParams;
use crate::protocol::time::Timing;
use crate::protocol::world::Settings;

/// What a run starts from.
#[derive(Clone, Debug)]
pub struct Setup {
    pub seed: u64,
    pub machines: Vec<Machine>,
    pub settings: Settings,
    /// Commands take a moment to reach the keeper, so other things can come between.
    pub command_latency: bool,
    /// How long after a taint Kubernetes marks the node's pods for deletion.
    pub marks_pods_in: Nanos,
    /// How long the controllers' cache still holds a pod that a guardian has deleted.
    pub pod_cache_lag: Nanos,
    /// How long a controller takes to remove its finalizer from a pod.
    pub removes_finalizers_in: Nanos,
    /// Admission never lets guardians write pods' statuses, and is slow to say so.
    pub refuses_statuses: bool,
    pub power: Option<Power>,
    /// 1 prints what happens, and 2 each packet and each feed too.
    pub trace: u8,
}

/// The power controller.
#[derive(Clone, Debug)]
pub struct Power {
    /// The nodes on which it runs.
    pub replicas: Vec<usize>,
    pub budget: Budget,
    pub templates: Vec<Arc<Template>>,
    /// How long a machine stays off.
    pub off_for: Nanos,
}

impl Power {
    /// One whose template opts every worker in, has an after-hook, and leaves a machine off.
    pub fn on(replicas: &[usize]) -> Self {
        let mut fencing = Template { name: "fencing".into(), enabled: Some("true".into()), ..Template::default() };
        fencing.options.after_hook = Some("hook".into());
        let templates = vec![fencing.into(), Template { name: "hook".into(), ..Template::default() }.into()];
        Self { replicas: replicas.into(), budget: Budget::DEFAULT, templates, off_for: FOREVER }
    }

    /// The template that switches machines off.
    pub fn template(&mut self) -> &mut Template {
        Arc::make_mut(&mut self.templates[0])
    }
}

impl Setup {
    /// Plain workers that all should arm, and that reset when they are cut off.
    /// `TRACE` in the environment sets the trace.
    pub fn new(nodes: usize, timing: Timing) -> Self {
        let settings = Settings {
            mode: Mode::Taint,
            params: ArmParams { timing, device: "/dev/watchdog".into() },
            port: network::PORT,
            seal: None,
            budget: Budget::Percent(10),
            on_dead_kubelet: false,
            on_dead_runtime: false,
            repeat_limit: 3,
        };
        let trace = std::env::var("TRACE").ok().and_then(|level| level.parse().ok()).unwrap_or(0);
        Self {
            seed: 0,
            machines: vec![Machine::default(); nodes],
            settings,
            command_latency: false,
            marks_pods_in: 50 * MS,
            pod_cache_lag: 0,
            refuses_statuses: false,
            removes_finalizers_in: 0,
            power: None,
            trace,
        }
    }

    /// Makes them seal themselves, for this long at most.
    pub fn sealing(mut self, limit: Nanos) -> Self {
        self.settings.seal = Some(SealParams { limit: Duration::from_nanos(limit), allows: [].into() });
        self
    }
}

/// The ground truth: everything but the agents' own memory.
pub struct State {
    pub now: Nanos,
    pub setup: Setup,
    pub hosts: Vec<Host>,
    pub api: Store,
    pub secret: Secret,
    pub disruptions: Disruptions,
    pub coverage: Coverage,
    pub meter: Meter,
    pub events: Vec<FenceEvent>,
    /// Writes that their callers have given up on, and that have yet to reach the store.
    pub late_writes: usize,
    /// There has been no fault but outages of the whole network.
    pub undisturbed: bool,
    /// The answers that have come for the power controller's queries.
    answers: Vec<Message>,
    rng: Rng,
    queue: Queue<Event>,
    checker: Option<Box<Checker>>,
    agent_traps: Vec<AgentTrap>,
    /// Hosts whose processes the executor must look at.
    runnable: Vec<usize>,
    last_id: u64,
}

enum Event {
    Packet { to: SocketAddr, packet: Packet },
    KeeperTimer(usize),
    WatchdogTimer(usize),
    Wake(usize, Waker),
    Other(Box<dyn FnOnce(&mut State)>),
}

impl State {
    fn new(setup: Setup) -> Self {
        let mut state = Self {
            now: 0,
            rng: Rng::with_seed(setup.seed),
            setup,
            hosts: Vec::new(),
            api: Store::default(),
            secret: Secret::default(),
            disruptions: Disruptions::default(),
            coverage: Coverage::default(),
            meter: Meter::default(),
            events: Vec::new(),
            late_writes: 0,
            undisturbed: true,
            answers: Vec::new(),
            queue: Queue::default(),
            checker: Some(Box::default()),
            agent_traps: Vec::new(),
            runnable: Vec::new(),
            last_id: 0,
        };
        for machine in state.setup.machines.clone() {
            state.join(machine);
        }
        state
    }

    /// Carries out the next event, if one is due by `limit`.
    fn step(&mut self, limit: Nanos) -> bool {
        let Some((at, event)) = self.queue.pop(limit) else { return false };
        self.now = at.max(self.now);
        match event {
            Event::Packet { to, packet } => self.deliver(to, packet),
            Event::KeeperTimer(node) => self.drive_keeper(node),
            Event::WatchdogTimer(node) => self.watchdog_timer(node),
            Event::Wake(node, waker) => {
                waker.wake();
                self.runnable.push(node);
            }
            Event::Other(act) => act(self),
        }
        true
    }

    pub fn after(&mut self, delay: Nanos, act: impl FnOnce(&mut State) + 'static) {
        if delay < FOREVER {
            self.queue.push(self.now + delay, Event::Other(Box::new(act)));
        }
    }

    /// Like [`Self::after`], but only if the node's present boot still runs then.
    fn in_this_boot(&mut self, node: usize, delay: Nanos, act: impl FnOnce(&mut State) + 'static) {
        let boots = self.hosts[node].boots;
        self.after(delay, move |state| {
            if state.hosts[node].boots == boots && state.hosts[node].boot.running {
                act(state);
            }
        });
    }

    /// Shows the checker what is about to happen.
    fn show_checker(&mut self, fact: Fact) {
        let mut checker = self.checker.take().expect("the checker causes no facts");
        checker.judge(self, fact);
        self.checker = Some(checker);
    }

    fn fresh_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn chance(&mut self, percent: u8) -> bool {
        self.rng.u8(..100) < percent
    }

    /// A length up to `most`, with short ones likelier.
    fn up_to(&mut self, most: Nanos) -> Nanos {
        let bound = most >> self.rng.u8(..6);
        self.rng.u64(..=bound)
    }
}
