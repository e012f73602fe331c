//! The agent's part in fencing, as procedures that run side by side on one thread.
//!
//! One loop, the pulse, asks the keeper for a report about once a heartbeat. The others look at the
//! state again after each pulse, so none depends on having seen a transition, and a slow call in one
//! never holds up the renewal of the Lease in another.
//!
//! | File | As | Does |
//! |---|---|---|
//! | `standing` | ward | enrols on its Node, rejoins, and says whether the node may arm |
//! | `scout` | ward | finds guardians |
//! | `tenure`, `intent`, `draft` | ward | writes the Lease: arms, renews, disarms |
//! | `plea` | ward | asks to be fenced |
//! | `guard` | guardian | notices wards that are silent or plead |
//! | `prove`, `failover` | guardian | writes `Fenced`, taints, deletes pods |
//! | `grant` | guardian | judges a plea |

mod draft;
mod failover;
mod grant;
mod guard;
mod intent;
mod plea;
mod prove;
mod scout;
mod standing;
mod tenure;
mod world;

use std::cell::{Ref, RefCell};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{join5, select};
use tokio::sync::Notify;

pub use self::world::{Api, ApiFailure, Settings, WatchedNode, World};
use super::budget::Writes;
use super::command::{Identity, Order, Report, WatchdogState};
use super::guardians::Guardians;
use super::ids::Ward;
use super::node::Node;
use super::record::{NodeMode, Record};
use super::time::Time;
use super::unarmed::UnarmedReason;

/// How often a Lease is renewed while its guardians answer.
pub const RENEWAL: Duration = Duration::from_secs(10);
/// The longest that a write may take when no permit waits for it.
const PATIENCE: Duration = Duration::from_secs(5);

/// One run of an agent. No other may run on the node at the same time.
pub struct Agent<W> {
    world: W,
    me: Ward,
    view: RefCell<View>,
    pulsed: Notify,
}

/// What an agent's procedures know together.
#[derive(Default)]
pub struct View {
    /// The keeper's last report, or `None` while it does not answer.
    pub report: Option<Rc<Report>>,
    /// The duty in the last report that came.
    pub last_duty: WatchdogState,
    /// Since when the keeper has not answered.
    pub keeper_lost: Option<Time>,
    /// The agent's Node, once it is known to be this machine's and bears this boot's ID.
    pub node: Option<Arc<Node>>,
    /// What the config and the Node allow, once the Node has been read.
    pub wish: Option<Result<NodeMode, UnarmedReason>>,
    /// The guardians that the Lease should name, once the scout has an opinion.
    pub chosen: Option<Guardians>,
    /// The last survey found no other agent.
    pub alone: bool,
    /// What the Lease said about this boot when it was last read or written.
    pub record: Option<Arc<Record>>,
    /// How writes to the Lease have fared.
    pub writes: Writes,
    /// Why the last one failed.
    pub api_error: Option<Arc<str>>,
    /// The agent has been told to end.
    pub stopping: bool,
}

impl<W: World> Agent<W> {
    /// An agent for this boot of this node.
    pub fn new(world: W, me: Ward) -> Self {
        Self { world, me, view: RefCell::default(), pulsed: Notify::new() }
    }

    /// Runs until [`Self::stop`] has been called and the node is disarmed, or is past saving.
    pub async fn run(&self) {
        let others = join5(self.pulse(), self.keep_standing(), self.scout(), self.plead(), self.guard());
        select(pin!(others), pin!(self.hold_lease())).await;
    }

    /// Tells the agent to disarm the node and end.
    pub fn stop(&self) {
        self.view.borrow_mut().stopping = true;
        self.pulsed.notify_waiters();
    }

    /// What the agent knows now. Do not hold it across an `await`.
    pub fn view(&self) -> Ref<'_, View> {
        self.view.borrow()
    }

    /// The world that it runs in.
    pub fn world(&self) -> &W {
        &self.world
    }

    /// Returns when the state is worth another look.
    pub async fn next_pulse(&self) {
        self.pulsed.notified().await;
    }

    async fn pulse(&self) {
        loop {
            let reliant = self.view().stopping || self.view().writes.failing_since.is_some();
            let routine = if reliant { Order::Rely } else { Order::Report };
            let order = self.missing_identity().map_or(routine, Order::Identify);
            let report = self.tell(order).await;
            self.pulsed.notify_waiters();
            let now = self.world.now();
            let every = self.world.settings().terms.timing.heartbeat();
            // A failover is timed from the first look at the ward's Lease, so wake as a late heartbeat goes missing.
            let missed = report.iter().flat_map(|report| {
                report
                    .wards
                    .iter()
                    .filter(|heard| heard.enlisted && report.now > heard.answered + heard.every)
                    .map(|heard| heard.missed_at())
                    .filter(|at| *at > report.now)
            });
            self.world.sleep_until(missed.fold(now + every, Time::min)).await;
        }
    }

    fn missing_identity(&self) -> Option<Identity> {
        let view = self.view();
        let (uid, known) = (&view.node.as_ref()?.uid, &view.report.as_ref()?.identity);
        let right = known.as_ref().is_some_and(|known| known.uid == *uid && known.ward == self.me);
        (!right).then(|| Identity { ward: self.me.clone(), uid: uid.clone() })
    }

    /// Gives the keeper an order, and shares its report.
    async fn tell(&self, order: Order) -> Option<Rc<Report>> {
        let report = self.world.keeper(order).await.map(Rc::new);
        let mut view = self.view.borrow_mut();
        match &report {
            Some(new) if view.report.as_ref().is_some_and(|old| old.now > new.now) => {}
            Some(new) => (view.report, view.last_duty, view.keeper_lost) = (report.clone(), new.duty, None),
            None => (view.report, view.keeper_lost) = (None, view.keeper_lost.or(Some(self.world.now()))),
        }
        report
    }

    fn report(&self) -> Option<Rc<Report>> {
        self.view().report.clone()
    }

    async fn sleep(&self, span: Duration) {
        self.world.sleep_until(self.world.now() + span).await;
    }
}
