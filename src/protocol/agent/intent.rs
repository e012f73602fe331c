//! What the node's Lease should say next (rule 3).

use std::time::Duration;

use super::super::command::{Report, WatchdogState};
use super::super::record::{NodeMode, Record};
use super::super::time::Time;
use super::super::unarmed::UnarmedReason;
use super::{Settings, View};

/// How long a node stays armed on the API alone.
const ALONE_FOR: Duration = Duration::from_secs(60);
/// How long a node looks for guardians before it reports their lack as a fault. Agents start one by one.
const SEARCH: Duration = Duration::from_secs(10);
/// How long a keeper may be away, as in a restart, before an unarmed node gives that as its reason.
const KEEPER_GRACE: Duration = Duration::from_secs(3);

/// What the Lease should say.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Intent {
    /// What it says now: too little is known to change it, or nothing may.
    Keep,
    Unarmed(UnarmedReason),
    Rehearsing,
    /// `Armed`, once the keeper has started the watchdog.
    Arm,
    Armed,
}

/// What an intent is decided on.
pub(super) struct Facts<'a> {
    pub now: Time,
    pub view: &'a View,
    pub settings: &'a Settings,
    pub record: &'a Record,
    pub stance: NodeMode,
    /// When the guardians were last known to answer, or the agent started.
    pub guarded: Time,
}

pub(super) fn intent(facts: &Facts) -> Intent {
    let Facts { now, view, record, stance, .. } = *facts;
    if let Some(report) = view.report.as_ref().filter(|report| matches!(report.duty, WatchdogState::Halted(_))) {
        // By now the node should be long gone. It is not, so no guardian may ever take it for gone.
        let outlived = report.permit.is_none_or(|end| report.now > end + report.timing.watchdog() * 3);
        return if outlived { Intent::Unarmed(UnarmedReason::WatchdogFailed) } else { Intent::Keep };
    }
    if view.stopping {
        return Intent::Unarmed(UnarmedReason::Stopping);
    }
    let Some(report) = &view.report else {
        // A dead keeper's watchdog resets the node, and the Lease must stay `Armed` for the taint to follow.
        let grace = if stance == NodeMode::Armed { record.timing.fence_delay() } else { KEEPER_GRACE };
        let gone = view.keeper_lost.is_some_and(|since| now.since(since) > grace);
        return if gone { Intent::Unarmed(UnarmedReason::NoKeeper) } else { Intent::Keep };
    };
    with_keeper(facts, report).unwrap_or_else(Intent::Unarmed)
}

fn with_keeper(facts: &Facts, report: &Report) -> Result<Intent, UnarmedReason> {
    let Facts { now, view, settings, record, stance, guarded } = *facts;
    if report.leaving {
        return Err(UnarmedReason::Stopping);
    }
    let watchdog_runs = report.duty == WatchdogState::Armed;
    if let Some(fault) = report.fault.clone().filter(|_| watchdog_runs) {
        return Err(UnarmedReason::Watchdog(fault));
    }
    let backed = watchdog_runs && report.timing == record.timing && report.sets.contains(&record.guardians);
    if stance == NodeMode::Armed && !backed {
        return Err(UnarmedReason::Rearming);
    }
    let Some(wish) = view.wish.clone() else { return Ok(Intent::Keep) };
    let wish = wish?;
    if view.node.as_ref().is_some_and(|node| node.uid != record.uid) {
        return Err(UnarmedReason::Rearming);
    }
    // Promises from any guardians but the Lease's are no ground to arm on.
    if stance != wish && !report.sets.contains(&record.guardians) {
        return Err(UnarmedReason::Starting);
    }
    let unguarded = if stance == wish { now.since(guarded) >= ALONE_FOR } else { report.unanswered() };
    if unguarded {
        return Err(match view.alone {
            _ if now.since(guarded) < SEARCH => UnarmedReason::Starting,
            true => UnarmedReason::Alone,
            false => UnarmedReason::NoGuardian,
        });
    }
    match wish {
        NodeMode::Rehearsing => Ok(Intent::Rehearsing),
        _ if stance != NodeMode::Armed && !report.saved => Err(UnarmedReason::CannotSave),
        _ if !watchdog_runs => Ok(Intent::Arm),
        _ if report.terms.as_ref() != Some(&settings.terms) => Err(UnarmedReason::Rearming),
        _ => Ok(Intent::Armed),
    }
}
