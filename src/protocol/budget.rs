//! The checks on a requested fence (rule 9): the cluster-wide budget, and the kubelet's own Lease.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::ids::{BootId, NodeName, NodeUid, Version};
use super::message::FenceRequest;
use super::time::Time;

/// How long a ward's kubelet Lease must stand still while its guardian's writes succeed.
pub const KUBELET_STALL: Duration = Duration::from_secs(60);
/// Two successful writes further apart than this do not show that the API was up between them.
const LONGEST_GAP: Duration = Duration::from_secs(20);

/// How many nodes may be fenced at their own request, or be switched off, at one time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Budget {
    /// This many. Zero refuses every request.
    Nodes(u32),
    /// This share of the cluster, rounded down, but at least one node unless the share is zero.
    Percent(u8),
}

impl std::str::FromStr for Budget {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let budget = match text.trim().strip_suffix('%') {
            Some(share) => share.trim().parse().ok().filter(|share| *share <= 100).map(Self::Percent),
            None => text.trim().parse().ok().map(Self::Nodes),
        };
        budget.ok_or_else(|| {
            format!("`{text}` is no budget; write a number of nodes such as 2, or a share up to 100% such as 10%")
        })
    }
}

impl Budget {
    /// The budget of a cluster that has set none.
    pub const DEFAULT: Self = Self::Percent(10);

    /// The number of slots in a cluster of `nodes`.
    pub fn slots(self, nodes: u32) -> u32 {
        match self {
            Self::Nodes(count) => count,
            Self::Percent(0) => 0,
            Self::Percent(share) => (nodes.saturating_mul(share.into()) / 100).max(1),
        }
    }
}

/// One version of the list of taken slots.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BudgetSlots {
    /// The version, or `None` if no slot was ever taken.
    pub version: Option<Version>,
    /// The taken slots.
    pub slots: Vec<Slot>,
}

/// A granted fence request. It counts against the budget until its node has rejoined.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slot {
    /// The node.
    pub node: NodeName,
    /// Its UID.
    #[serde(rename = "nodeUID")]
    pub uid: NodeUid,
    /// The boot that asked to be fenced.
    #[serde(rename = "bootID")]
    pub boot: BootId,
    /// Its fence request.
    #[serde(rename = "plea")]
    pub request: FenceRequest,
}

impl BudgetSlots {
    /// Whether `node` may have a slot out of `limit`. A node that holds one already needs no second.
    pub fn has_room_for(&self, node: &NodeUid, limit: u32) -> bool {
        let others: std::collections::BTreeSet<_> =
            self.slots.iter().map(|slot| &slot.uid).filter(|uid| *uid != node).collect();
        others.len() < limit as usize
    }
}

/// How an agent's writes to its own Lease have fared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Writes {
    /// Since when they have all succeeded, with no long gap.
    pub working_since: Option<Time>,
    /// When the last that succeeded was sent.
    pub last_sent: Option<Time>,
    /// Since when they have all failed.
    pub failing_since: Option<Time>,
}

impl Writes {
    /// Notes a write that was sent at `sent` and had succeeded by `now`.
    pub fn succeeded(&mut self, sent: Time, now: Time) {
        *self = Self { working_since: self.unbroken(now).or(Some(now)), last_sent: Some(sent), failing_since: None };
    }

    /// Notes a failure.
    pub fn failed(&mut self, now: Time) {
        self.working_since = None;
        self.failing_since.get_or_insert(now);
    }

    /// Since when they have all succeeded, if the last was recent.
    pub fn unbroken(&self, now: Time) -> Option<Time> {
        self.working_since.filter(|_| self.last_sent.is_some_and(|sent| now.since(sent) <= LONGEST_GAP))
    }
}

/// Watches a ward's kubelet Lease for a stall.
#[derive(Debug, Default)]
pub struct StallDetector(Option<(Version, Time)>);

impl StallDetector {
    /// Notes a read that showed `version`, or nothing, and had ended by `now`. `writes` is as it was
    /// before the read. True once that version has stood through [`STANDSTILL`] of successful writes.
    pub fn observe(&mut self, version: Option<Version>, writes: Writes, now: Time) -> bool {
        let same = self.0.take().filter(|(last, _)| Some(last) == version.as_ref());
        self.0 = same.or(version.map(|version| (version, now)));
        match (&self.0, writes.unbroken(now), writes.last_sent) {
            (Some((_, seen)), Some(working), Some(last)) => last.since(working.max(*seen)) >= KUBELET_STALL,
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first second at which a kubelet Lease that never changes is taken to stand still.
    fn stall_at(write: impl Fn(u64) -> Option<bool>) -> Option<u64> {
        let (mut writes, mut watch) = (Writes::default(), StallDetector::default());
        (0..200).find(|&second| {
            let now = Time(0) + Duration::from_secs(second);
            match write(second).filter(|_| second % 10 == 0) {
                Some(true) => writes.succeeded(now, now),
                Some(false) => writes.failed(now),
                None => {}
            }
            watch.observe(Some(Version { uid: "u".into(), revision: "1".into() }), writes, now)
        })
    }

    #[test]
    fn a_stall_takes_a_minute_of_successful_writes() {
        assert_eq!(stall_at(|_| Some(true)), Some(60));
        assert_eq!(stall_at(|_| Some(false)), None);
    }

    #[test]
    fn a_failed_write_or_a_long_gap_starts_the_minute_again() {
        assert_eq!(stall_at(|second| Some(second != 50)), Some(120));
        assert_eq!(stall_at(|second| (!(20..100).contains(&second)).then_some(true)), Some(160));
    }

    #[test]
    fn a_share_is_at_least_one_node() {
        assert_eq!([3, 19, 20, 5000].map(|nodes| Budget::Percent(10).slots(nodes)), [1, 1, 2, 500]);
        assert_eq!(Budget::Percent(0).slots(100), 0);
    }
}
