//! What the node's Lease should say next (rules 3a and 3f).

use std::time::Duration;

use super::lease_writer::Facts;
use crate::protocol::command::{Report, WatchdogState};
use crate::protocol::node::{Node, Taint};
use crate::protocol::record::{NodeMode, Record, State};
use crate::protocol::time::Time;
use crate::protocol::unarmed::UnarmedReason;
use crate::protocol::world::Hardware;

/// How long a node stays armed on the API alone.
const ALONE_FOR: Duration = Duration::from_secs(60);
/// How long a node looks for guardians before it reports their lack as a fault. Agents start one by one.
const SEARCH: Duration = Duration::from_secs(10);
/// How long a keeper may be away, as in a restart, before an unarmed node gives that as its reason.
const KEEPER_GRACE: Duration = Duration::from_secs(3);

/// What the Lease should say.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum DesiredState {
    /// What it says now: too little is known to change it, or nothing may.
    Unchanged,
    Unarmed(UnarmedReason),
    Observing,
    /// `Unarmed` until the keeper has started the watchdog.
    StartWatchdog,
    Armed,
}

/// `record` is what the Lease says now. `guarded` is when the guardians were last known to answer, or the agent started.
pub(super) fn desired_state(facts: &Facts, record: &Record, guarded: Time) -> DesiredState {
    let view = facts.view;
    if let Some(report) = view.report()
        && let WatchdogState::Halted(why) = report.watchdog
    {
        // By now the node should be long gone. It is not, so no guardian may ever take it for gone.
        let outlived = report.permit.is_none_or(|end| report.now > end + report.timing.watchdog() * 3);
        return if outlived && !why.is_sealed() {
            DesiredState::Unarmed(UnarmedReason::WatchdogFailed)
        } else {
            DesiredState::Unchanged
        };
    }
    if view.stopping {
        return DesiredState::Unarmed(UnarmedReason::Stopping);
    }
    let Some(report) = view.report() else {
        // A dead keeper's watchdog resets the node, and the Lease must stay `Armed` for the taint to follow.
        let grace = if record.state == State::Armed { record.timing.fence_delay() } else { KEEPER_GRACE };
        let gone = view.keeper_lost_for(grace, facts.now);
        return if gone { DesiredState::Unarmed(UnarmedReason::NoKeeper) } else { DesiredState::Unchanged };
    };
    with_keeper(facts, record, guarded, report).unwrap_or_else(DesiredState::Unarmed)
}

fn with_keeper(facts: &Facts, record: &Record, guarded: Time, report: &Report) -> Result<DesiredState, UnarmedReason> {
    let (now, view, armed) = (facts.now, facts.view, record.state == State::Armed);
    if report.terminating {
        return Err(UnarmedReason::Stopping);
    }
    let watchdog_runs = report.watchdog == WatchdogState::Armed;
    if let Some(fault) = report.fault.clone().filter(|_| watchdog_runs) {
        return Err(UnarmedReason::Watchdog(fault));
    }
    let backed = watchdog_runs && report.timing == record.timing && report.sets.contains(&record.guardians);
    if armed && !backed {
        return Err(UnarmedReason::Rearming);
    }
    let Some(desired_mode) = view.desired_mode.clone() else { return Ok(DesiredState::Unchanged) };
    if let Some((node, hardware)) = view.node.as_ref().zip(facts.machine.hardware)
        && is_power_only(node, hardware, &desired_mode)
    {
        return Err(UnarmedReason::PowerOnly);
    }
    let desired_mode = desired_mode?;
    if view.node.as_ref().is_some_and(|node| node.uid != record.uid) {
        return Err(UnarmedReason::Rearming);
    }
    if desired_mode == NodeMode::Armed {
        let (Some(node), Some(hardware)) = (&view.node, facts.machine.hardware) else {
            return Ok(DesiredState::Unchanged);
        };
        check_fit_to_arm(facts, record, node, hardware)?;
    }
    // A node must not arm on promises from any guardians but the Lease's.
    let entering = record.mode() != Some(desired_mode);
    if entering && !report.sets.contains(&record.guardians) {
        return Err(UnarmedReason::Starting);
    }
    let unguarded = if entering { report.unanswered() } else { now.since(guarded) >= ALONE_FOR };
    if unguarded {
        return Err(match view.alone {
            _ if now.since(guarded) < SEARCH => UnarmedReason::Starting,
            true => UnarmedReason::Alone,
            false => UnarmedReason::NoGuardian,
        });
    }
    match desired_mode {
        NodeMode::Observing => Ok(DesiredState::Observing),
        _ if !armed && !report.saved => Err(UnarmedReason::CannotSave),
        _ if !watchdog_runs => Ok(DesiredState::StartWatchdog),
        _ if report.params.as_ref() != Some(&facts.settings.params) => Err(UnarmedReason::Rearming),
        _ => Ok(DesiredState::Armed),
    }
}

/// Rule 24: whether the node leaves its fencing to the power controller.
fn is_power_only(node: &Node, hardware: Hardware, desired_mode: &Result<NodeMode, UnarmedReason>) -> bool {
    let covered = node.power.is_covered();
    match desired_mode {
        // kube-fencing's `fencing/mode=taint` is no consent to a watchdog that pauses, even while the template is missing.
        Ok(_) if hardware.is_virtual => node.power.status().is_some() || node.power.template.is_some(),
        // The mode `none` may come from the template, and rules a failover out as it does on the Node.
        Ok(_) => covered && (hardware.watchdog_missing || node.power.status().is_some_and(|it| !it.fails_over)),
        Err(UnarmedReason::NotAnnotated) => covered && (hardware.is_virtual || hardware.watchdog_missing),
        Err(UnarmedReason::UnknownMode(_)) => covered,
        Err(_) => false,
    }
}

/// What stands against arming this machine, although the config and the Node ask for it.
fn check_fit_to_arm(facts: &Facts, record: &Record, node: &Node, hardware: Hardware) -> Result<(), UnarmedReason> {
    let repeated = record.state != State::Armed && record.has_reached(facts.settings.repeat_limit);
    match &node.mode {
        None if hardware.is_virtual => Err(UnarmedReason::VirtualMachine),
        None if hardware.nowayout => Err(UnarmedReason::Nowayout),
        // An operator has removed the taint, and this write forgets the count.
        _ if repeated && matches!(node.taint, Taint::Lifted(_)) => Err(UnarmedReason::Starting),
        _ if repeated => Err(UnarmedReason::ResetRepeatedly(record.fences_in_a_row)),
        _ => Ok(()),
    }
}
