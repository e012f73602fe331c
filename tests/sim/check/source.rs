//! Whether a node had a source of permits. This goes by what the world offered it, not by what it
//! obtained, so a core that fails to ask is not excused.

use std::collections::BTreeSet;

use crate::protocol::quorum::{Guardian, Guardians};
use crate::protocol::time::Timing;
use crate::world::{Disruption, KeySet, LinkFault, MS, Nanos, SEC, State, index};

/// Covers the latency of a healthy network and API.
const SLACK: Nanos = 30 * MS;
/// A write that was sent into an outage may take its whole deadline, and the pause after it as long.
const API_RECOVERY: Nanos = 10 * SEC;

/// Why the node should not reset now, in words, or `None` if it had cause to.
pub fn of_permits(truth: &State, node: usize) -> Option<String> {
    // After a change of profile, either may be in force.
    let sources: Option<Vec<_>> = truth.hosts[node].boot.profiles.iter().map(|it| under(truth, node, *it)).collect();
    sources?.pop()
}

/// Whether the keeper could not have fed the watchdog, with a permit or a seal.
pub fn is_impaired(truth: &State, node: usize) -> bool {
    truth.hosts[node].boot.profiles.iter().any(|timing| time_away(truth, node, *timing).is_none())
}

/// Whether the agent could write its Lease, and tell its keeper, all through the time that it may need for that before `by`.
pub fn could_write(truth: &State, node: usize, by: Nanos) -> bool {
    has_api(truth, node, by.saturating_sub(2 * API_RECOVERY), by)
}

fn has_api(truth: &State, node: usize, from: Nanos, to: Nanos) -> bool {
    let faults = |disruption: &Disruption| match disruption {
        Disruption::Api(nodes, _) => nodes.has(node),
        Disruption::SlowCommands(one) => *one == node,
        _ => false,
    };
    truth.hosts[node].boot.agent_works.throughout(from, to, |works| *works)
        && !truth.disruptions.any_between(from, to, faults)
}

fn lengths(timing: Timing) -> [Nanos; 3] {
    [timing.permit_ms, timing.watchdog_ms, timing.heartbeat_ms].map(|ms| Nanos::from(ms) * MS)
}

/// For how long the keeper has been away lately. No source helps one that is away for as long as the watchdog waits, or
/// cannot use it, and that gives `None`.
fn time_away(truth: &State, node: usize, timing: Timing) -> Option<Nanos> {
    let (now, boot, [permit, watchdog, beat]) = (truth.now, &truth.hosts[node].boot, lengths(timing));
    let lately = now.saturating_sub(permit + 3 * boot.watchdog.timeout.max(watchdog)).max(boot.clock.started);
    let spans =
        boot.keeper_works.between(lately, now).skip_while(|(works, _)| lately == boot.clock.started && !**works);
    let away: Nanos = spans.filter(|(works, _)| !**works).map(|(_, span)| span).sum();
    if away + beat + SLACK + watchdog / 100 >= watchdog
        || boot.stale_start.is_some_and(|at| at >= lately)
        || truth.disruptions.any_between(lately, now, |it| matches!(it, Disruption::DeviceFails(one) if *one == node))
    {
        return None;
    }
    Some(away)
}

fn under(truth: &State, node: usize, timing: Timing) -> Option<String> {
    let (now, boot, [permit, _, beat]) = (truth.now, &truth.hosts[node].boot, lengths(timing));
    let (slack, away) = (SLACK + permit / 100, time_away(truth, node, timing)?);
    if !boot.obligation.current().armed && boot.granted.is_none() {
        return Some("it is unarmed".into());
    }

    // A source that was there until `end` leaves a permit that began at most `lag` earlier, and the
    // last feed under that permit comes at most one heartbeat early.
    let last_offer = |lag: Nanos, warm_up: Nanos, offered: &dyn Fn(Nanos, Nanos) -> bool| {
        // An offer that was taken under another profile says nothing about this one.
        let same_profile = |from| boot.profiles.len() == 1 || boot.obligation.throughout(from, now, |it| it.armed);
        let covered = permit.checked_sub(lag + beat + away + slack)?;
        let ends = (0..=covered).step_by(beat as usize / 2).filter_map(|ago| now.checked_sub(ago));
        ends.filter_map(|end| Some((end.checked_sub(warm_up + slack)?, end)))
            // Nor does one that was made while the node was sealed, and could not take it.
            .filter(|&(from, _)| same_profile(from) && from >= boot.seal.lifted)
            .find(|&(from, to)| boot.keeper_works.throughout(from, to, |works| *works) && offered(from, to))
            .map(|(_, end)| (now - end) / MS)
    };
    let guardians = |from, to| {
        let enough = |set: &Guardians| {
            let there = set.iter().filter(|guardian| reachable(truth, node, guardian, from, to)).count();
            there > 0 && 2 * there >= set.len()
        };
        boot.obligation.throughout(from, to, |it| !it.sets.is_empty() && it.sets.iter().all(enough))
    };
    let api = |from, to| has_api(truth, node, from, to);
    // Writes come often only once three heartbeats have gone unanswered, and then six to a permit.
    let api_lag = (beat * 9 / 2).max(permit / 6 + beat);
    let by_guardians = last_offer(beat, beat, &guardians).map(|ago| format!("its guardians were there {ago} ms ago"));
    by_guardians.or_else(|| {
        last_offer(api_lag, API_RECOVERY + 2 * beat, &api).map(|ago| format!("the API was there {ago} ms ago"))
    })
}

/// Whether a guardian was up, under the UID and at the address that the ward has, on a clean link and with a key in
/// common.
fn reachable(truth: &State, ward: usize, guardian: &Guardian, from: Nanos, to: Nanos) -> bool {
    let peer = index(&guardian.name);
    let faults = |disruption: &Disruption| match disruption {
        Disruption::Link(_, _, LinkFault::Replay(_)) => false,
        Disruption::Link(a, b, _) => (a.has(ward) && b.has(peer)) || (a.has(peer) && b.has(ward)),
        _ => false,
    };
    let shares_key = |ours: &KeySet| truth.hosts[peer].keys.throughout(from, to, |theirs| ours.overlaps(*theirs));
    // An answer that is on its way to the ward's old address is lost.
    let own = truth.hosts[ward].serving.between(from, to).filter_map(|(serving, _)| Some(serving.as_ref()?.1));
    BTreeSet::from_iter(own).len() <= 1
        && truth.hosts[ward].keys.throughout(from, to, shares_key)
        && truth.hosts[peer].serving.throughout(from, to, |serving| {
            serving.as_ref().is_some_and(|(uid, address)| *uid == guardian.uid && guardian.addresses.contains(address))
        })
        && !truth.disruptions.any_between(from, to, faults)
}
