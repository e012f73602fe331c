//! The state that a cluster must come to once faults have stopped.

use super::{power, require};
use crate::protocol::node::{Mode, Node, Taint};
use crate::protocol::quorum::Guardian;
use crate::protocol::record::{Record, State as Lease};
use crate::world::{Device, State, index};

/// How much is asked of an armed node's guardians.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Depth {
    /// Enough of them are alive for a permit.
    Permit,
    /// Every dead one has been replaced, which takes half a minute more.
    Full,
}

/// Fails with what has yet to happen, if anything has.
pub fn converged(truth: &State, depth: Depth) -> Result<(), String> {
    require!(truth.late_writes == 0, "a write is still on its way");
    let can_guard = |node: &usize| truth.hosts[*node].runs_belay() && !truth.hosts[*node].machine.newer;
    let guardians: Vec<_> = (0..truth.hosts.len()).filter(can_guard).take(2).collect();
    (0..truth.hosts.len()).try_for_each(|node| {
        let host = &truth.hosts[node];
        require!(host.boot.running || !host.boot.returns, "n{node} is yet to boot");
        power::converged(truth, node)?;
        match (truth.api.node(node), truth.api.record(node)) {
            (Some(object), record) if host.runs_belay() => {
                let record = record.filter(|record| record.boot == host.boot.id && record.uid == object.uid);
                let record = record.ok_or_else(|| format!("n{node} has no Lease for this boot and Node"))?;
                living(truth, node, object, record, guardians.iter().any(|other| *other != node), depth)
            }
            (None, _) if host.runs_belay() => Err(format!("n{node} is yet to register")),
            (Some(object), Some(record)) if !host.runs(&record.boot) => dead(truth, node, object, record),
            _ => Ok(()),
        }
    })
}

fn living(truth: &State, node: usize, object: &Node, record: &Record, peers: bool, depth: Depth) -> Result<(), String> {
    let host = &truth.hosts[node];
    require!(host.boot.keeper.is_some() && host.boot.agent.is_some(), "Belay is yet to start on n{node}");
    require!(*record.addresses == [host.address], "the Lease of n{node} has an old address");
    require!(host.keys.current().overlaps(truth.secret.set_of(truth.secret.key())), "n{node} lacks the newest key");
    let limit = host.settings.repeat_limit;
    let banned = limit > 0 && host.boots > limit && record.fences_in_a_row >= limit;
    require!(!truth.is_sealed(node), "n{node} is still sealed");
    require!(object.agent_boot.as_ref() == Some(&host.boot.id), "the Node of n{node} does not show its boot");
    if !(banned && truth.api.tainted(node)) {
        require!(matches!(object.taint, Taint::Absent | Taint::Foreign), "n{node} has {:?}", object.taint);
        let schedulable = object.no_schedule.is_none() || object.taint == Taint::Foreign;
        require!(schedulable, "n{node} is back, and keeps its NoSchedule taint");
        require!(truth.api.budget.slots.iter().all(|slot| slot.node != host.name), "n{node} holds a slot");
    }
    let annotated = object.mode.as_deref() == Some("taint");
    let needs_consent = host.machine.is_virtual || host.machine.device == Device::Nowayout;
    let wanted = match host.settings.mode {
        Mode::Observe => false,
        Mode::Annotated => annotated,
        Mode::Taint => annotated || (object.mode.is_none() && !object.control_plane && !needs_consent),
    };
    let able = !matches!(host.machine.device, Device::Missing | Device::Busy | Device::StopsOnClose);
    let power_only = object.power.status().is_some_and(|status| host.machine.is_virtual || !status.fails_over);
    let paused = object.disarmed_until.is_some_and(|until| until > truth.wall_clock(node));
    let allowed = object.enabled.as_deref() != Some("false") && object.taint == Taint::Absent && !banned && !paused;
    if !(wanted && able && allowed && peers && !power_only) {
        require!(record.state == Lease::Unarmed && record.why.is_some(), "n{node} should be unarmed, and say why");
        let stopped = host.boot.watchdog.deadline.is_none() || host.machine.device == Device::Nowayout;
        require!(stopped, "the watchdog of n{node} still runs");
        return Ok(());
    }
    require!(record.state == Lease::Armed, "n{node} should be armed, and says {:?}", record.why);
    require!(
        record.timing.heartbeat_ms == host.settings.params.timing.heartbeat_ms || !host.machine.real_time,
        "n{node} has an old profile"
    );
    let alive = record.guardians.iter().filter(|guardian| serves(truth, guardian)).count();
    let needed = if depth == Depth::Full { record.guardians.len() } else { record.guardians.len().div_ceil(2) };
    require!(alive >= needed, "n{node} has {alive} live guardians of {}", record.guardians.len());
    Ok(())
}

fn dead(truth: &State, node: usize, object: &Node, record: &Record) -> Result<(), String> {
    let alive = record.guardians.iter().filter(|guardian| serves(truth, guardian)).count();
    let provable = match record.state {
        Lease::Unarmed => false,
        Lease::Armed => 2 * alive > record.guardians.len(),
        Lease::Fenced => alive > 0,
    };
    if !provable || truth.hosts[node].machine.newer {
        return Ok(());
    }
    require!(record.state == Lease::Fenced, "{} is over, and is not Fenced", record.boot);
    let boot = Some(&record.boot);
    let same = object.uid == record.uid && object.kubelet_boot.as_ref() == boot && object.agent_boot.as_ref() == boot;
    if same && !matches!(object.taint, Taint::Foreign | Taint::Lifted(_)) {
        require!(truth.api.tainted(node), "n{node} is Fenced, and is not tainted");
        require!(truth.api.entries[node].pods.is_empty(), "n{node} is tainted, and keeps its pods");
    }
    Ok(())
}

/// Whether the guardian runs, as the Node and at the address that its ward's Lease gives.
fn serves(truth: &State, guardian: &Guardian) -> bool {
    let node = index(&guardian.name);
    let host = &truth.hosts[node];
    host.runs_belay()
        && guardian.addresses.contains(&host.address)
        && truth.api.node(node).is_some_and(|node| node.uid == guardian.uid)
}
