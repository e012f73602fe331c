//! The Secret that holds the key of the keepers' packets, and every key that it has held.

use super::Nanos;
use crate::protocol::wire::Key;

/// A keeper forgets one of more keys than this, and no seed should test that by chance.
const MOST_KEYS: usize = 4;

#[derive(Default)]
pub struct Secret {
    /// Each key, oldest first, and when it was made.
    made: Vec<(Key, Nanos)>,
    exists: bool,
    pub changed: Nanos,
}

/// Some of the Secret's keys: a bit for each, with the oldest lowest.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct KeySet(u8);

impl Secret {
    pub fn key(&self) -> Option<&Key> {
        self.made.last().filter(|_| self.exists).map(|(key, _)| key)
    }

    pub(super) fn create(&mut self, now: Nanos) {
        if !self.exists {
            self.made.push((Key::from_secret(&self.made.len().to_be_bytes()), now));
            (self.exists, self.changed) = (true, now);
        }
    }

    pub(super) fn delete(&mut self, now: Nanos) {
        if self.exists && self.made.len() < MOST_KEYS {
            (self.exists, self.changed) = (false, now);
        }
    }

    pub fn set_of<'a>(&self, keys: impl IntoIterator<Item = &'a Key>) -> KeySet {
        let bit = |key| 1 << self.made.iter().position(|(made, _)| made == key).expect("a key that the Secret held");
        KeySet(keys.into_iter().fold(0, |set, key| set | bit(key)))
    }

    /// When the newest of `keys` was made.
    pub fn newest_made(&self, keys: KeySet) -> Option<Nanos> {
        Some(self.made[keys.0.checked_ilog2()? as usize].1)
    }
}

impl KeySet {
    /// Whether a packet that is signed with one set passes with the other.
    pub fn overlaps(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub fn count(self) -> u32 {
        self.0.count_ones()
    }
}
