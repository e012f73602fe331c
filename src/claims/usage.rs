//! Who takes room in a pool, and whether a claim that no pod holds still does.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Claim, Member, Standing, Stored};
use crate::protocol::ids::listed;
use crate::text::first_few;

/// For how many seconds a job's rank keeps its address in a full pool. A Job's back-off ends at six minutes.
pub(super) const EXPECTED_FOR: i64 = 600;

/// The serial of the claim that each member's peers know it by, on each plane and in each family.
pub struct Newest<'s>(BTreeMap<(&'s str, &'s Member, bool), u64>);

impl<'s> Newest<'s> {
    /// From a list that has all of a member's claims on a plane, or none.
    pub fn of(listed: &'s [Stored]) -> Self {
        let mut newest = BTreeMap::new();
        for claim in listed.iter().filter_map(|stored| stored.claim.as_ref()) {
            let serial = newest.entry(key(claim)).or_insert(claim.serial);
            *serial = claim.serial.max(*serial);
        }
        Self(newest)
    }

    /// Whether `claim` is such a claim. Nobody will come back for any other.
    pub fn contains(&self, claim: &Claim) -> bool {
        self.0.get(&key(claim)) == Some(&claim.serial)
    }
}

impl Claim {
    /// For how many seconds nobody has held it, unless somebody does.
    pub(super) fn idle_for(&self, now: Duration) -> Option<i64> {
        self.holder.is_none().then(|| now.as_secs().cast_signed().saturating_sub(self.released_at.unwrap_or(0)))
    }
}

impl Standing {
    /// What it means for the member's newest claim: a job's rank is not expected for ever.
    pub(super) fn of_claim(self, claim: &Claim, now: Duration) -> Self {
        if matches!(self, Self::Expected | Self::Unknown) && claim.idle_for(now) > Some(EXPECTED_FOR) {
            Self::Idle
        } else {
            self
        }
    }

    /// Whether a full pool keeps the member's newest claim for it, and gives it to no other.
    pub fn keeps(self, claim: &Claim, now: Duration) -> bool {
        matches!(self.of_claim(claim, now), Self::Expected | Self::Reserved)
    }
}

/// Names the `most` owners with the most claims, given the member of each claim that can be read.
pub fn largest_owners<'m>(members: impl Iterator<Item = Option<&'m Member>>, most: usize) -> String {
    let mut owners = BTreeMap::<_, usize>::new();
    for member in members {
        *owners.entry(member.map_or("unreadable claims".into(), Member::owner)).or_default() += 1;
    }
    let mut owners = Vec::from_iter(owners);
    owners.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
    listed(first_few(owners.iter().map(|(owner, count)| format!("{owner} ({count})")), most))
}

fn key(claim: &Claim) -> (&str, &Member, bool) {
    (&claim.plane, &claim.member, claim.address.is_ipv4())
}
