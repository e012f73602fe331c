//! What a node that can seal itself is spared.

use super::{require, source};
use crate::protocol::record::State as Lease;
use crate::world::{Disruption, State, index, nanos};

/// A node that is still sealed when its watchdog would have fired must have had as much cause as for a reset.
pub(super) fn stays_sealed(truth: &State, node: usize) -> Result<(), String> {
    let boot = &truth.hosts[node].boot;
    let excused = has_just_restarted(truth, node) || boot.granted.is_some() || has_failed_lately(truth, node);
    let source = source::of_permits(truth, node).filter(|_| !excused);
    source.map_or(Ok(()), |source| Err(format!("n{node} is sealed, although {source}")))
}

/// Judges a reset that nobody asked for. True if the seal accounts for it, whatever sources of permits there are now.
pub(super) fn accounts_for_reset(truth: &State, node: usize, fenced: bool) -> Result<bool, String> {
    let (host, boot) = (&truth.hosts[node], &truth.hosts[node].boot);
    let Some(params) = &host.settings.seal else { return Ok(fenced) };
    let sealed_for = boot.seal.since.map_or(0, |since| truth.now - since);
    // The limit counts from when the seal was due, and a keeper may be late by as much as it may stall.
    let at_limit = boot.seal.since.is_some() && sealed_for + boot.time_to_notice() >= nanos(params.limit) * 98 / 100;
    let complete = boot.seal.other_way.is_none() && !has_failed_lately(truth, node);

    let fit = complete && !host.machine.released && !host.machine.control_plane;
    let outage = truth.undisturbed && fit && !at_limit && can_wait_for(truth, node);
    require!(!outage, "n{node} resets after an outage of the whole network that was shorter than its seal's limit");

    let lease_stood = truth.api.entries[node].lease_lost.is_none_or(|at| at < boot.clock.started)
        && truth.api.record(node).is_some_and(|record| record.state == Lease::Armed);
    let able = complete && boot.seal.ordered.is_some_and(|at| at + 2 * boot.time_to_notice() < truth.now);
    let cause = fenced || at_limit || !lease_stood || source::is_impaired(truth, node);
    require!(!able || cause, "n{node} resets, although it could have stayed sealed");
    let stuck = at_limit
        && complete
        && lease_stood
        && source::could_write(truth, node, truth.now.saturating_sub(boot.time_to_notice()));
    require!(!stuck || fenced || source::is_impaired(truth, node), "n{node} stays sealed although the API is back");
    // By rule 15, guardians that return in that extra time cannot help a node that has tried to seal itself.
    let outlasted = has_just_restarted(truth, node) && has_failed_lately(truth, node);
    Ok(fenced || boot.seal.since.is_some() || outlasted)
}

/// Whether the node's guardians can tell an outage of the whole network from its silence. Those of the release cannot, and
/// neither can a sole guardian that has the API server on its own machine.
fn can_wait_for(truth: &State, node: usize) -> bool {
    let guardians =
        truth.api.record(node).iter().flat_map(|it| it.guardians.iter()).map(|it| index(&it.name)).collect::<Vec<_>>();
    let machine = |guardian: &usize| &truth.hosts[*guardian].machine;
    !guardians.iter().any(|it| machine(it).released) && !matches!(&guardians[..], [sole] if machine(sole).control_plane)
}

/// A restart feeds the watchdog, which then outlasts the permit.
fn has_just_restarted(truth: &State, node: usize) -> bool {
    let boot = &truth.hosts[node].boot;
    boot.keeper_started + boot.time_to_notice() >= truth.now
}

fn has_failed_lately(truth: &State, node: usize) -> bool {
    let lately = truth.now.saturating_sub(truth.hosts[node].boot.time_to_notice());
    truth.disruptions.any_between(lately, truth.now, |it| matches!(it, Disruption::SealFails(one) if *one == node))
}
