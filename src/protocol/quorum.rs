//! A ward's guardians, and how many of them make a permit or a proof.

use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::ids::{NodeName, NodeUid};
use super::time::Time;

/// The most guardians that a ward has.
pub const MOST_GUARDIANS: usize = 4;
/// The most addresses that a node is reached on.
pub const MOST_ADDRESSES: usize = 4;

/// A set of distinct guardians, in the order of their names.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<Guardian>")]
pub struct Guardians(Arc<[Guardian]>);

/// Another node's keeper.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Guardian {
    /// Its node's name.
    pub name: NodeName,
    /// Its node's UID.
    pub uid: NodeUid,
    /// Where it listens.
    pub addresses: Arc<[SocketAddr]>,
}

impl Guardians {
    /// `P`, the promises that make a permit.
    pub fn promises_needed(&self) -> usize {
        self.len().div_ceil(2).max(1)
    }

    /// `n - P + 1`, the attestations that make a proof: any such group shares a member with any `P`.
    pub fn attestations_needed(&self) -> usize {
        attestations_needed_of(self.len())
    }

    /// Whether the node with this UID is one of them.
    pub fn includes(&self, uid: &NodeUid) -> bool {
        self.iter().any(|guardian| guardian.uid == *uid)
    }

    /// When the newest heartbeat that `P` of them have answered was sent (rule 1). `promised` gives
    /// that time for one guardian, whose answer covers every earlier heartbeat too.
    pub fn newest_promised(&self, promised: impl Fn(&NodeUid) -> Option<Time>) -> Option<Time> {
        let mut times: arrayvec::ArrayVec<Time, MOST_GUARDIANS> =
            self.iter().filter_map(|guardian| promised(&guardian.uid)).take(MOST_GUARDIANS).collect();
        times.sort_unstable_by(|a, b| b.cmp(a));
        times.get(self.promises_needed() - 1).copied()
    }
}

/// [`Guardians::attestations_needed`] for a set of this size.
pub fn attestations_needed_of(guardians: usize) -> usize {
    guardians / 2 + 1
}

impl From<Vec<Guardian>> for Guardians {
    fn from(mut guardians: Vec<Guardian>) -> Self {
        guardians.sort_by(|a, b| a.uid.cmp(&b.uid));
        guardians.dedup_by(|a, b| a.uid == b.uid);
        guardians.sort_by(|a, b| a.name.cmp(&b.name));
        Self(guardians.into())
    }
}

impl Deref for Guardians {
    type Target = [Guardian];

    fn deref(&self) -> &[Guardian] {
        &self.0
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn guardian(number: u8) -> Guardian {
        let name = format!("g{number}");
        let addresses = [SocketAddr::from(([127, 0, 0, number], 1))].into();
        Guardian { name: name.as_str().into(), uid: name.as_str().into(), addresses }
    }

    pub fn set(numbers: impl IntoIterator<Item = u8>) -> Guardians {
        numbers.into_iter().map(guardian).collect::<Vec<_>>().into()
    }

    #[test]
    fn a_permit_and_a_proof_always_share_a_guardian() {
        let needed: Vec<_> =
            (1..=4).map(|n| set(0..n)).map(|g| (g.promises_needed(), g.attestations_needed())).collect();
        assert_eq!(needed, [(1, 1), (1, 2), (2, 2), (2, 3)]);
    }

    #[test]
    fn no_guardians_make_neither() {
        assert_eq!(set([]).newest_promised(|_| Some(Time(1))), None);
        assert_eq!(set([]).attestations_needed(), 1);
    }

    #[test]
    fn a_guardian_listed_twice_counts_once() {
        assert_eq!(set([1, 2, 1]), set([2, 1]));
    }
}
