//! Agents that run `claims` on virtual time, in a model of a cluster and its kernels.

/// Adds a line to the trace, if there is one.
macro_rules! trace {
    ($sim:expr, $($words:tt)*) => {
        if $sim.0.is_traced {
            println!("{:10.4} {}", $sim.now() as f64 / 1e9, format_args!($($words)*));
        }
    };
}

mod agent;
mod api;
mod check;
mod executor;
mod fault;
mod kubelet;
mod owners;
pub mod scenarios;
pub mod seed;

use std::cell::{Ref, RefCell, RefMut};
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::Range;
use std::rc::Rc;

use fastrand::Rng;

use self::api::Change;
use self::check::Checker;
use self::executor::Scheduler;
use self::kubelet::{Machine, Sandbox};
use self::owners::{Owner, Pod};
use crate::claims::{NodeState, Stored};
use crate::config::AddressPool;
use crate::world::{Nanos, seen};

seen! {
    Ipv4Nic, Ipv6Nic, NicRestored, RaceLost, RequestLost, ReplyLost, WriteLandedLate, SecondClaim, CallDropped,
    EndedPodRefused, BootNotShownYet, LiveNicRemoved, LingeringNicRemoved, PassedToNewSandbox, ReleasedForEarlierBoot,
    TakenAfterFence, TakenAfterReboot, TakenAfterNodeDeleted, KeptOnAnotherNode, TookAnother, ChangedRack,
    TakenFromAnotherRank, ForgottenReused, PoolFull, AllListed, ListLagged,
}

/// A handle on one run. Cheap to clone.
#[derive(Clone)]
struct Sim(Rc<Shared>);

struct Shared {
    scheduler: Scheduler,
    pools: Vec<Pool>,
    state: RefCell<State>,
    checker: RefCell<Checker>,
    rng: RefCell<Rng>,
    coverage: RefCell<Coverage>,
    is_traced: bool,
}

/// One family of one plane in one rack. Each pod needs an address in each pool of its rack.
struct Pool {
    plane: &'static str,
    rack: usize,
    addresses: AddressPool,
}

/// All that is true. Each thing is known by its place in its list, which for a pod is its UID.
#[derive(Default)]
struct State {
    claims: BTreeMap<IpAddr, Stored>,
    /// Every change to a claim, from which a list that lags is made.
    changes: Vec<Change>,
    /// Each claim's label for its bucket.
    buckets: BTreeMap<IpAddr, u8>,
    nodes: Vec<Node>,
    owners: Vec<Owner>,
    pods: Vec<Pod>,
    machines: Vec<Machine>,
    sandboxes: Vec<Sandbox>,
    /// The last number that was given to a version or a boot.
    counter: u64,
}

/// A node's name, which outlasts its Node and its machine.
#[derive(Default)]
struct Node {
    object: Option<NodeState>,
    rack: usize,
    /// Counts the changes that its agent's watches may show.
    revision: u64,
}

impl Sim {
    fn state(&self) -> Ref<'_, State> {
        self.0.state.borrow()
    }

    fn state_mut(&self) -> RefMut<'_, State> {
        self.0.scheduler.note_change();
        self.0.state.borrow_mut()
    }

    fn checker(&self) -> RefMut<'_, Checker> {
        self.0.checker.borrow_mut()
    }

    fn rng(&self) -> RefMut<'_, Rng> {
        self.0.rng.borrow_mut()
    }

    fn note(&self, seen: Seen) {
        self.0.coverage.borrow_mut().note(seen);
    }

    /// A time that is in `usual`, but one time in four anything up to `most`.
    fn delay(&self, usual: Range<Nanos>, most: Nanos) -> Nanos {
        let mut rng = self.rng();
        if rng.u8(..4) == 0 { rng.u64(usual.start..most) } else { rng.u64(usual) }
    }

    fn pool_of(&self, address: IpAddr) -> usize {
        let pool = self.0.pools.iter().position(|pool| pool.addresses.contains(address));
        pool.unwrap_or_else(|| self.object(format!("{address} is in no pool")))
    }

    fn pools_in(&self, rack: usize) -> impl Iterator<Item = (usize, &Pool)> {
        self.0.pools.iter().enumerate().filter(move |(_, pool)| pool.rack == rack)
    }
}

impl State {
    fn next_number(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }

    /// For a change that the node's agent is to see.
    fn node_mut(&mut self, node: usize) -> &mut Node {
        self.nodes[node].revision += 1;
        &mut self.nodes[node]
    }

    fn pod_mut(&mut self, pod: usize) -> &mut Pod {
        self.node_mut(self.pods[pod].node);
        &mut self.pods[pod]
    }
}

/// The number in a name such as `n3`.
fn number(name: &str) -> usize {
    name[1..].parse().expect("the simulator made this name")
}
