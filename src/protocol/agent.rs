//! The agent's part in fencing, as procedures that run side by side on one thread.
//!
//! One loop, the tick, asks the keeper for a report about once a heartbeat. The others look at the
//! state again after each tick, so none depends on having seen a transition, and a slow call in one
//! never holds up the renewal of the Lease in another.
//!
//! | Procedure in | Does |
//! |---|---|
//! | `ward/own_node` | writes the boot ID on the Node, rejoins, and says whether the node may arm |
//! | `ward/guardian_search` | finds guardians |
//! | `ward/own_lease` | runs `lease_writer`, which arms, renews and disarms |
//! | `ward/fence_request` | asks to be fenced |
//! | `ward/lapses` | tells operators of a seal, or of what observe mode has spared the node |
//! | `guardian/monitor` | notices wards that are silent or ask to be fenced, and starts the next two |
//! | `guardian/prove` | writes `Fenced`, and then runs `failover`, which taints and ends pods |
//! | `guardian/grant` | checks and grants a fence request |
//! | `key_rotation` | gives the keeper its keys and its port |

use std::cell::{Ref, RefCell};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{join3, join5, select};
use tokio::sync::Notify;

use super::command::{Command, Identity, Report, WatchdogState};
use super::control::{Reply, Request};
use super::ids::{NodeUid, Ward};
use super::node::Node;
use super::quorum::Guardians;
use super::record::NodeMode;
use super::time::Time;
use super::unarmed::UnarmedReason;
pub use super::ward::LeaseStatus;
use super::ward::isolation;
use super::world::{Base, BudgetApi, KeyApi, LeaseApi, OwnNodeApi, PodApi};

/// How often a Lease is renewed while its guardians answer.
pub const RENEWAL: Duration = Duration::from_secs(10);
/// The same, while its kubelet renews its own Lease too, and nobody waits for a write.
pub const RENEWAL_AT_REST: Duration = Duration::from_secs(60);

/// One run of an agent. No other may run on the node at the same time.
pub struct Agent<W> {
    pub(super) world: W,
    pub(super) me: Ward,
    pub(super) view: RefCell<View>,
    ticked: Notify,
}

/// What an agent's procedures know together.
#[derive(Default)]
pub struct View {
    /// The keeper's last reply, or `None` while it does not answer or is not this agent's.
    pub reply: Option<Reply>,
    /// Why there is none, and since when.
    pub keeper_lost: Option<(String, Time)>,
    /// Why the keeper was not this agent's when it last answered.
    pub foreign_keeper: Option<String>,
    /// The watchdog's state in the last report that came.
    pub last_watchdog: WatchdogState,
    /// The agent's Node, once it is known to be this machine's and bears this boot's ID.
    pub node: Option<Arc<Node>>,
    /// What the config and the Node allow, once the Node has been read.
    pub desired_mode: Option<Result<NodeMode, UnarmedReason>>,
    /// The guardians that the Lease should name, once a search has chosen them.
    pub chosen: Option<Guardians>,
    /// The last search found no other agent.
    pub alone: bool,
    /// Those of the chosen guardians that have a zone which none of the others has.
    pub alone_in_zone: Vec<NodeUid>,
    /// How many nodes had a Lease at the last search.
    pub nodes: usize,
    /// When it last gave a turn to a ward that was lost with many others.
    pub wide_loss: Option<Time>,
    /// The node's own Lease.
    pub lease: LeaseStatus,
    /// The agent has been told to end.
    pub stopping: bool,
}

impl View {
    /// The report in the keeper's last reply.
    pub fn report(&self) -> Option<&Report> {
        self.reply.as_ref().map(|reply| &*reply.report)
    }

    /// Whether the keeper has been away for longer than `span`.
    pub(super) fn keeper_lost_for(&self, span: Duration, now: Time) -> bool {
        self.keeper_lost.as_ref().is_some_and(|(_, since)| now.since(*since) > span)
    }
}

impl<W: Base + OwnNodeApi + LeaseApi + PodApi + BudgetApi + KeyApi> Agent<W> {
    /// Runs until [`Self::stop`] has been called and the node is disarmed, or is about to reset.
    pub async fn run(&self) {
        let as_ward = join3(self.maintain_own_node(), self.search_for_guardians(), self.report_lapses());
        let others = join5(self.tick(), as_ward, self.request_fences(), self.monitor_wards(), self.supply_keys());
        select(pin!(others), pin!(self.write_own_lease())).await;
    }
}

impl<W: Base> Agent<W> {
    /// An agent for this boot of this node.
    pub fn new(world: W, me: Ward) -> Self {
        Self { world, me, view: RefCell::default(), ticked: Notify::new() }
    }

    /// Tells the agent to disarm the node and end.
    pub fn stop(&self) {
        self.view.borrow_mut().stopping = true;
        self.ticked.notify_waiters();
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
    pub async fn next_tick(&self) {
        self.ticked.notified().await;
    }

    async fn tick(&self) {
        loop {
            let relying = self.view().stopping || self.view().lease.writes.failing_since.is_some();
            let routine = if relying { Command::RelyOnGuardians } else { Command::Report };
            let seal = || isolation::update(&self.view(), &self.world.settings(), &self.world.machine());
            let command = self.missing_identity().map(Command::Identify).or_else(seal).unwrap_or(routine);
            let report = self.command_keeper(command).await;
            self.ticked.notify_waiters();
            let now = self.world.now();
            let every = self.world.settings().params.timing.heartbeat();
            // A failover is timed from the first look at the ward's Lease, so wake as a late heartbeat goes missing.
            let missed = report.iter().flat_map(|report| {
                report
                    .wards
                    .iter()
                    .filter(|heard| heard.selected && report.now > heard.answered + heard.every)
                    .map(|heard| heard.missed_at())
                    .filter(|at| *at > report.now)
            });
            self.world.sleep_until(missed.fold(now + every, Time::min)).await;
        }
    }

    fn missing_identity(&self) -> Option<Identity> {
        let view = self.view();
        let (uid, known) = (&view.node.as_ref()?.uid, &view.report()?.identity);
        let right = known.as_ref().is_some_and(|known| known.uid == *uid && known.ward == self.me);
        (!right).then(|| Identity { ward: self.me.clone(), uid: uid.clone() })
    }

    /// Sends the keeper a command. With no report, the command may still be carried out later.
    pub(super) async fn command_keeper(&self, command: Command) -> Option<Arc<Report>> {
        Some(self.ask_keeper(&Request::Command(command)).await?.report)
    }

    /// Sends the keeper a request, and shares its reply with the other procedures.
    pub(super) async fn ask_keeper(&self, request: &Request) -> Option<Reply> {
        let result = self.call_own_keeper(request).await;
        let mut view = self.view.borrow_mut();
        match result {
            Ok(reply) => {
                if view.report().is_none_or(|old| old.now <= reply.report.now) {
                    // The keys are for the caller alone.
                    view.reply = Some(Reply { keys: Vec::new(), ..reply.clone() });
                    (view.last_watchdog, view.keeper_lost) = (reply.report.watchdog, None);
                }
                Some(reply)
            }
            Err(error) => {
                if view.reply.take().is_some_and(|old| !old.report.terminating) {
                    self.world.warn(&error);
                }
                let since = view.keeper_lost.take().map_or(self.world.now(), |(_, since)| since);
                view.keeper_lost = Some((error, since));
                None
            }
        }
    }

    /// Rules 3d and 3e: a keeper that is armed for someone else gets nothing but a request for its report.
    async fn call_own_keeper(&self, request: &Request) -> Result<Reply, String> {
        let check = |reply: &Reply| reply.check_owner(&self.me.name, self.world.cluster_id());
        let call = async |request| {
            let reply = self.world.call_keeper(request).await?;
            let verdict = check(&reply);
            self.view.borrow_mut().foreign_keeper = verdict.clone().err();
            verdict.map(|()| reply)
        };
        // Only this agent can arm the keeper, so one that was its own at the last reply still is.
        let known_as_own = self.view().reply.as_ref().is_some_and(|reply| check(reply).is_ok());
        let report = Request::Command(Command::Report);
        if !known_as_own {
            call(&report).await?;
        }
        let mut reply = call(request).await?;
        // A node arms only once its keeper has saved in which cluster.
        if reply.cluster.as_deref() != self.world.cluster_id() {
            Arc::make_mut(&mut reply.report).saved = false;
        }
        Ok(reply)
    }

    pub(super) fn report(&self) -> Option<Arc<Report>> {
        self.view().reply.as_ref().map(|reply| reply.report.clone())
    }

    pub(super) async fn sleep(&self, span: Duration) {
        self.world.sleep(span).await;
    }
}
