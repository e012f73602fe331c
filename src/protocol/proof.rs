//! When a ward is proven to be down (rule 7).

use super::command::SentQuery;
use super::ids::{NodeName, Version};
use super::record::Record;
use super::time::{Time, with_drift};

/// One version of a ward's Lease, and since when this guardian has known it.
#[derive(Clone, Debug)]
pub struct SeenVersion {
    version: Version,
    since: Time,
}

impl SeenVersion {
    /// What is known after a read that showed `version` and had ended by `now`.
    pub fn after(last: Option<Self>, version: &Version, now: Time) -> Self {
        last.filter(|last| last.version == *version).unwrap_or_else(|| Self { version: version.clone(), since: now })
    }

    /// From when a query counts. By then every permit is over that came from a write, or from
    /// guardians whom this version no longer names.
    pub fn provable_at(&self, record: &Record) -> Time {
        self.since + record.timing.fence_delay()
    }

    /// What the answers to one query show about `record`, which is the version seen.
    pub fn count_attestations(&self, record: &Record, query: &SentQuery) -> Attestations {
        let counts = query.ward == record.ward() && query.sent >= self.provable_at(record);
        let mut attestations =
            Attestations { needed: record.guardians.attestations_needed(), ..Attestations::default() };
        for guardian in record.guardians.iter() {
            let group = match query.answers.iter().find(|answer| counts && answer.guardian == guardian.uid) {
                // The round trip is taken off so that all attestations cover one and the same span:
                // the `D` before the query was sent.
                Some(answer) => match answer.silence.saturating_sub(with_drift(answer.round_trip)) {
                    silence if silence >= record.timing.fence_delay() => &mut attestations.attested,
                    _ => &mut attestations.denied,
                },
                None => &mut attestations.absent,
            };
            group.push(guardian.name.clone());
        }
        attestations
    }
}

/// A ward's guardians, by their answers to one query.
#[derive(Clone, Debug, Default)]
pub struct Attestations {
    /// How many attestations make a proof.
    pub needed: usize,
    /// Those that have been silent for long enough.
    pub attested: Vec<NodeName>,
    /// Those that have not.
    pub denied: Vec<NodeName>,
    /// Those that have not answered.
    pub absent: Vec<NodeName>,
}

impl Attestations {
    /// Whether the ward is down.
    pub fn proven(&self) -> bool {
        self.attested.len() >= self.needed
    }

    /// Whether more answers could still change that.
    pub fn open(&self) -> bool {
        !self.proven() && self.attested.len() + self.absent.len() >= self.needed
    }
}
