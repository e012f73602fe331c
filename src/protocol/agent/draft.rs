//! The content of the node's next Lease.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::super::VERSION;
use super::super::event::{FenceEvent, Kind};
use super::super::guardians::Guardians;
use super::super::ids::{Epoch, NodeUid, listed};
use super::super::message::FenceReason;
use super::super::node::{Node, Taint};
use super::super::record::{NodeMode, Record, State};
use super::super::time::{Time, Timing};
use super::super::unarmed::UnarmedReason;
use super::intent::Intent;
use super::{Agent, World};

/// After running untainted for this long, a node's earlier fences no longer count as "in a row".
const CLEAN_RUN: Duration = Duration::from_secs(600);

/// The parts of the Lease that its owner keeps current. A write is due when they change.
#[derive(Clone, PartialEq)]
pub(super) struct Draft {
    pub stance: NodeMode,
    pub guardians: Guardians,
    pub timing: Timing,
    /// `None` leaves the reason as it is.
    why: Option<UnarmedReason>,
    uid: NodeUid,
    zone: Option<Arc<str>>,
    addresses: Arc<[SocketAddr]>,
    key: Option<Arc<str>>,
    strikes: u32,
}

impl Draft {
    pub fn new<W: World>(agent: &Agent<W>, record: &Record, intent: Intent, started: Time) -> Self {
        let (view, world) = (agent.view(), &agent.world);
        let settings = world.settings();
        let keep = intent == Intent::Keep;
        let (stance, why) = match intent {
            Intent::Keep | Intent::Arm => (record.stance().unwrap_or(NodeMode::Unarmed), None),
            Intent::Unarmed(why) => (NodeMode::Unarmed, Some(why)),
            Intent::Rehearsing => (NodeMode::Rehearsing, Some(UnarmedReason::ObserveMode)),
            Intent::Armed => (NodeMode::Armed, None),
        };
        let armed = stance == NodeMode::Armed;
        // One change of guardians is settled and saved before the next is proposed.
        let changing = view.report.as_ref().is_none_or(|report| report.sets.len() > 1 || !report.saved);
        let chosen = view.chosen.clone().filter(|chosen| !(armed && (keep || changing || chosen.is_empty())));
        // A new UID is a new node to its guardians, so it is taken on only while unarmed.
        let node = view.node.as_ref().filter(|node| !armed || node.uid == record.uid);
        let untainted = node.is_some_and(|node| matches!(node.taint, Taint::Absent | Taint::Lifted(_)));
        let pardoned = settings.repeat_limit > 0 && record.strikes >= settings.repeat_limit;
        Self {
            stance,
            guardians: chosen.unwrap_or_else(|| record.guardians.clone()),
            timing: if armed { record.timing } else { settings.terms.timing },
            why,
            uid: node.map_or(&record.uid, |node| &node.uid).clone(),
            zone: node.map_or(&record.zone, |node| &node.zone).clone(),
            addresses: node.map_or_else(|| record.addresses.clone(), |node| world.endpoints(&node.addresses)),
            key: world.key().or_else(|| record.key.clone()),
            strikes: if untainted && (pardoned || world.now().since(started) > CLEAN_RUN) { 0 } else { record.strikes },
        }
    }

    pub fn apply(&self, old: &Record, now: Time) -> Record {
        let armed = self.stance == NodeMode::Armed;
        Record {
            uptime: now.uptime(),
            state: if armed { State::Armed } else { State::Unarmed },
            rehearsing: self.stance == NodeMode::Rehearsing,
            why: self.why.as_ref().map(UnarmedReason::why).or_else(|| old.why.clone()).filter(|_| !armed),
            epoch: Epoch(old.epoch.0.wrapping_add((armed && old.state != State::Armed).into())),
            timing: self.timing,
            guardians: self.guardians.clone(),
            uid: self.uid.clone(),
            zone: self.zone.clone(),
            addresses: self.addresses.clone(),
            key: self.key.clone(),
            strikes: self.strikes,
            // What a later release wrote about this node would go stale under this one.
            unknown: Default::default(),
            ..old.successor()
        }
    }

    /// Tells operators what the write of this draft over `old` changed.
    pub fn announce<W: World>(&self, agent: &Agent<W>, old: &Record) {
        let (kind, message) = match (&self.why, old.state) {
            (None, State::Unarmed) if self.stance == NodeMode::Armed => (Kind::Armed, self.arming(agent)),
            (Some(why), _) if why.is_fault() && old.why.as_ref().is_none_or(|old| old.reason != why.reason()) => {
                (Kind::CannotArm, format!("{}: {why}", why.reason()))
            }
            (Some(why), State::Armed) => (Kind::Disarmed, format!("{}: {why}", why.reason())),
            _ => return,
        };
        agent.world.announce(FenceEvent::about(old, kind, old.counter, message));
    }

    fn arming<W: World>(&self, agent: &Agent<W>) -> String {
        let (permit, watchdog) = (self.timing.permit(), self.timing.watchdog());
        let guardians = listed(self.guardians.iter().map(|guardian| &guardian.name));
        let mut message = format!("permit {permit:?}, watchdog {watchdog:?}, guardians {guardians}");
        let asked = agent.world.settings().terms.timing.watchdog();
        if watchdog != asked {
            let taint = self.timing.fence_delay();
            message += &format!("; the device rounded its timeout from {asked:?}, so a taint takes {taint:.1?}");
        }
        if agent.report().is_some_and(|report| report.unstoppable) {
            message += "; the device cannot be stopped (nowayout), so belay-keeper must run until the next reboot";
        }
        message
    }
}

/// The first record of this boot, to replace `old`. `node` is missing if the Node that had this `uid` is gone.
pub(super) fn first_record<W: World>(
    agent: &Agent<W>,
    uid: &NodeUid,
    node: Option<&Node>,
    old: Option<&Record>,
    reset_reason: Option<String>,
) -> Record {
    let old = old.filter(|old| old.uid == *uid);
    let fence = old.and_then(|old| old.fence.clone());
    let fenced = fence.as_ref().filter(|_| old.is_some_and(|old| old.state == State::Fenced));
    let strike = fenced.is_some_and(|fence| fence.requested != Some(FenceReason::Operator));
    let last_reset = old.filter(|old| old.state != State::Unarmed).map(|_| {
        let cause = reset_reason.as_deref().unwrap_or("it left no note, as after a crash, a hang or a power cut");
        let sequel = fenced.map_or("It was not fenced".into(), |fence| format!("It was fenced: {}", fence.story()));
        format!("the last boot ended while armed: {cause}. {sequel}").into()
    });
    Record {
        protocol: VERSION,
        counter: old.map_or(0, |old| old.counter.wrapping_add(1)),
        uptime: agent.world.now().uptime(),
        node: agent.me.name.clone(),
        uid: uid.clone(),
        boot: agent.me.boot.clone(),
        state: State::Unarmed,
        rehearsing: false,
        why: Some(UnarmedReason::Starting.why()),
        epoch: old.map(|old| old.epoch).unwrap_or_default(),
        timing: agent.world.settings().terms.timing,
        addresses: agent.world.endpoints(node.map_or(&[], |node| &node.addresses)),
        zone: node.and_then(|node| node.zone.clone()),
        key: agent.world.key(),
        guardians: Guardians::default(),
        strikes: old.map_or(0, |old| old.strikes).saturating_add(strike.into()),
        fence,
        last_reset,
        unknown: Default::default(),
    }
}
