//! The content of the node's next Lease.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use super::desired_state::DesiredState;
use super::isolation;
use super::lease_writer::Facts;
use crate::protocol::VERSION;
use crate::protocol::event::{EventReason, FenceEvent};
use crate::protocol::ids::{Epoch, NodeUid, Ward, listed};
use crate::protocol::message::FenceReason;
use crate::protocol::node::{Mode, Node, Taint};
use crate::protocol::quorum::{Guardians, MOST_ADDRESSES};
use crate::protocol::record::{NodeMode, Record, State};
use crate::protocol::seal::OnIsolation;
use crate::protocol::time::{Time, Timing};
use crate::protocol::unarmed::UnarmedReason;

/// After running untainted for this long, a node's earlier resets no longer count as "in a row".
const CLEAN_RUN: Duration = Duration::from_secs(600);

/// The parts of the Lease that its owner keeps current. A write is due when they change.
#[derive(Clone, PartialEq)]
pub(super) struct NextRecord {
    pub mode: NodeMode,
    pub guardians: Guardians,
    pub timing: Timing,
    /// `None` leaves the reason as it is.
    why: Option<UnarmedReason>,
    on_isolation: Option<OnIsolation>,
    mode_setting: Option<Mode>,
    uid: NodeUid,
    zone: Option<Arc<str>>,
    addresses: Arc<[SocketAddr]>,
    key: Option<Arc<str>>,
    fences_in_a_row: u32,
}

impl NextRecord {
    pub fn new(facts: &Facts, record: &Record, desired: DesiredState, started: Time) -> Self {
        let (view, settings) = (facts.view, &facts.settings);
        let keep = desired == DesiredState::Unchanged;
        let (mode, why) = match desired {
            DesiredState::Unchanged => (record.mode().unwrap_or(NodeMode::Unarmed), None),
            DesiredState::StartWatchdog => {
                let fault = view.report().and_then(|report| report.fault.clone());
                (NodeMode::Unarmed, Some(fault.map_or(UnarmedReason::Starting, UnarmedReason::Watchdog)))
            }
            DesiredState::Unarmed(why) => (NodeMode::Unarmed, Some(why)),
            DesiredState::Observing => (NodeMode::Observing, Some(UnarmedReason::ObserveMode)),
            DesiredState::Armed => (NodeMode::Armed, None),
        };
        let armed = mode == NodeMode::Armed;
        // One change of guardians is settled and saved before the next is proposed.
        let changing = view.report().is_none_or(|report| report.sets.len() > 1 || !report.saved);
        let chosen = view.chosen.clone().filter(|chosen| !(armed && (keep || changing || chosen.is_empty())));
        // A new UID is a new node to its guardians, so it is taken on only while unarmed.
        let node = view.node.as_ref().filter(|node| !armed || node.uid == record.uid);
        let forgiven = match (node.map(|node| &node.taint), record.has_reached(settings.repeat_limit)) {
            (Some(Taint::Absent | Taint::Lifted(_)), false) => facts.now.since(started) > CLEAN_RUN,
            // At the limit it takes an operator, who removes the taint or disarms the node.
            (Some(Taint::Lifted(_)), true) => true,
            (Some(Taint::Absent), true) => matches!(why, Some(UnarmedReason::Disabled(_) | UnarmedReason::Paused(_))),
            _ => false,
        };
        Self {
            mode,
            guardians: chosen.unwrap_or_else(|| record.guardians.clone()),
            timing: if armed { record.timing } else { settings.params.timing },
            why,
            on_isolation: isolation::forecast(view, settings, &facts.machine).or_else(|| record.on_isolation.clone()),
            // An agent that only disarms has no config.
            mode_setting: if view.stopping { record.mode_setting } else { Some(settings.mode) },
            uid: node.map_or(&record.uid, |node| &node.uid).clone(),
            zone: node.map_or(&record.zone, |node| &node.zone).clone(),
            // An agent that has just restarted must not withdraw the addresses that it has yet to find.
            addresses: node
                .filter(|_| facts.extra_addresses.is_some())
                .map_or_else(|| record.addresses.clone(), |node| keeper_addresses(facts, &node.addresses)),
            key: saved_key(facts).or_else(|| record.key.clone()),
            fences_in_a_row: if forgiven { 0 } else { record.fences_in_a_row },
        }
    }

    pub fn apply(&self, old: &Record, now: Time) -> Record {
        let armed = self.mode == NodeMode::Armed;
        Record {
            uptime: now.uptime(),
            state: if armed { State::Armed } else { State::Unarmed },
            observing: self.mode == NodeMode::Observing,
            why: self.why.as_ref().map(UnarmedReason::why).or_else(|| old.why.clone()).filter(|_| !armed),
            epoch: Epoch(old.epoch.0.wrapping_add((armed && old.state != State::Armed).into())),
            on_isolation: self.on_isolation.clone(),
            mode_setting: self.mode_setting,
            timing: self.timing,
            guardians: self.guardians.clone(),
            uid: self.uid.clone(),
            zone: self.zone.clone(),
            addresses: self.addresses.clone(),
            key: self.key.clone(),
            fences_in_a_row: self.fences_in_a_row,
            // What a later release wrote about this node would go stale under this one.
            unknown: Default::default(),
            ..old.successor()
        }
    }

    /// What operators are told once this is written over `old`.
    pub fn event(&self, facts: &Facts, old: &Record) -> Option<FenceEvent> {
        let (reason, message) = match (&self.why, old.state) {
            (None, State::Unarmed) if self.mode == NodeMode::Armed => (EventReason::Armed, self.arming_message(facts)),
            (Some(why), _) if why.is_fault() && old.why.as_ref().is_none_or(|old| old.reason != why.reason()) => {
                (EventReason::CannotArm, format!("{}: {why}", why.reason()))
            }
            (Some(why), State::Armed) => (EventReason::Disarmed, format!("{}: {why}", why.reason())),
            _ => return None,
        };
        Some(FenceEvent::about(old, reason, old.counter, message))
    }

    fn arming_message(&self, facts: &Facts) -> String {
        let (permit, watchdog) = (self.timing.permit(), self.timing.watchdog());
        let guardians = listed(self.guardians.iter().map(|guardian| &guardian.name));
        let mut message = format!("permit {permit:?}, watchdog {watchdog:?}, guardians {guardians}");
        let (asked, taint) = (facts.settings.params.timing, self.timing.fence_delay());
        if self.timing.heartbeat() != asked.heartbeat() {
            message += &format!(
                "; the keeper was refused real-time priority and keeps the default profile, so a taint takes {taint:.1?}"
            );
        } else if watchdog != asked.watchdog() {
            let asked = asked.watchdog();
            message += &format!(
                "; the device rounded its timeout from {asked:?}, or resets later than it says, so a taint takes {taint:.1?}"
            );
        }
        message.extend(self.on_isolation.as_ref().map(|forecast| format!("; if it is cut off, the node {forecast}")));
        if facts.view.report().is_some_and(|report| report.unstoppable) {
            message += "; the device cannot be stopped (nowayout), so belay-keeper must run until the next reboot";
        }
        message
    }
}

/// The first record of this boot, to replace `old`. `node` is missing if the Node that had this `uid` is gone.
pub(super) fn first_record(
    facts: &Facts,
    me: &Ward,
    uid: &NodeUid,
    node: Option<&Node>,
    old: Option<&Record>,
    reset_reason: Option<String>,
) -> Record {
    let old = old.filter(|old| old.uid == *uid);
    let fence = old.and_then(|old| old.fence.clone());
    let ended_armed = old.filter(|old| old.ended_armed(&me.boot));
    let fenced = fence.as_ref().filter(|_| ended_armed.is_some_and(|old| old.state == State::Fenced));
    // A node that boots faster than its guardians make a proof is never fenced, so its resets count too.
    let asked = fenced.is_some_and(|fence| fence.requested == Some(FenceReason::Operator))
        || reset_reason.as_ref().is_some_and(|note| note.contains(&FenceReason::Operator.to_string()));
    let counts = ended_armed.is_some() && !asked;
    let last_reset = ended_armed.map(|_| {
        if let Some(fence) = fenced.filter(|fence| fence.job.is_some()) {
            return format!("the last boot ended in a power fence: {}", fence.summary()).into();
        }
        let cause = reset_reason.as_deref().unwrap_or("it left no note, as after a crash, a hang or a power cut");
        let sequel = fenced.map_or("It was not fenced".into(), |fence| format!("It was fenced: {}", fence.summary()));
        format!("the last boot ended while armed: {cause}. {sequel}").into()
    });
    Record {
        protocol: VERSION,
        counter: old.map_or(0, |old| old.counter.wrapping_add(1)),
        uptime: facts.now.uptime(),
        node: me.name.clone(),
        uid: uid.clone(),
        boot: me.boot.clone(),
        state: State::Unarmed,
        observing: false,
        why: Some(UnarmedReason::Starting.why()),
        on_isolation: None,
        mode_setting: (!facts.view.stopping).then_some(facts.settings.mode),
        epoch: old.map(|old| old.epoch).unwrap_or_default(),
        timing: facts.settings.params.timing,
        addresses: keeper_addresses(facts, node.map_or(&[], |node| &node.addresses)),
        zone: node.and_then(|node| node.zone.clone()),
        key: saved_key(facts),
        guardians: Guardians::default(),
        fences_in_a_row: old.map_or(0, |old| old.fences_in_a_row).saturating_add(counts.into()),
        fence,
        last_reset,
        unknown: Default::default(),
    }
}

/// Where the keeper listens, given the Node's addresses.
fn keeper_addresses(facts: &Facts, node_addresses: &[IpAddr]) -> Arc<[SocketAddr]> {
    let listening = facts.view.reply.as_ref().and_then(|reply| reply.listening.as_ref().ok());
    let port = *listening.unwrap_or(&facts.settings.port);
    // The first address and the extra networks come first, because they fail apart.
    let (first, rest) = node_addresses.split_at(node_addresses.len().min(1));
    let mut addresses = Vec::new();
    for address in
        first.iter().chain(facts.extra_addresses.iter().flatten()).chain(rest).map(|ip| SocketAddr::new(*ip, port))
    {
        if !addresses.contains(&address) && addresses.len() < MOST_ADDRESSES {
            addresses.push(address);
        }
    }
    addresses.into()
}

/// The fingerprint of the keeper's newest key. Others drop their old keys on this word (rule K), so it is given only
/// once a keeper that restarted would have that key too.
fn saved_key(facts: &Facts) -> Option<Arc<str>> {
    facts.view.reply.as_ref().filter(|reply| reply.report.saved)?.fingerprints.first().cloned()
}
