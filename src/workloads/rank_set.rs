//! A set of ranks, in the notation of a Job's `completedIndexes`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Such as `0-2,7`. It is kept as runs, so its size follows that of its text.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct RankSet(Vec<(u32, u32)>);

impl RankSet {
    pub fn contains(&self, rank: u32) -> bool {
        self.0.get(self.0.partition_point(|(_, last)| *last < rank)).is_some_and(|(first, _)| *first <= rank)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// This set without `rank`.
    pub fn without(&self, rank: u32) -> Self {
        let split = |&(first, last): &(u32, u32)| {
            let below = (first < rank).then(|| (first, last.min(rank - 1)));
            below.into_iter().chain((last > rank).then(|| (first.max(rank + 1), last)))
        };
        Self(self.0.iter().flat_map(split).collect())
    }

    /// The ranks that are in either set.
    pub fn union(&self, other: &Self) -> Self {
        Self::of_runs(self.0.iter().chain(&other.0).copied().collect())
    }

    fn of_runs(mut runs: Vec<(u32, u32)>) -> Self {
        runs.sort_unstable();
        runs.dedup_by(|next, run| {
            let joins = next.0 <= run.1.saturating_add(1);
            run.1 = if joins { run.1.max(next.1) } else { run.1 };
            joins
        });
        Self(runs)
    }
}

impl FromIterator<u32> for RankSet {
    fn from_iter<I: IntoIterator<Item = u32>>(ranks: I) -> Self {
        Self::of_runs(ranks.into_iter().map(|rank| (rank, rank)).collect())
    }
}

impl FromStr for RankSet {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let run = |run: &str| {
            let (first, last) = run.split_once('-').unwrap_or((run, run));
            let ends = first.parse().ok().zip(last.parse().ok()).filter(|(first, last)| first <= last);
            ends.ok_or_else(|| format!("{run:?} is not a rank or a range of ranks"))
        };
        text.split_terminator(',').map(run).collect::<Result<_, _>>().map(Self::of_runs)
    }
}

impl fmt::Display for RankSet {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let run =
            |(first, last): &(u32, u32)| if first == last { first.to_string() } else { format!("{first}-{last}") };
        out.write_str(&self.0.iter().map(run).collect::<Vec<_>>().join(","))
    }
}

impl TryFrom<String> for RankSet {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<RankSet> for String {
    fn from(ranks: RankSet) -> Self {
        ranks.to_string()
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::btree_set;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn it_reads_and_prints_as_a_job_does() {
        assert_eq!("7,0-1,2,4294967295".parse::<RankSet>().unwrap().to_string(), "0-2,7,4294967295");
        assert!("".parse::<RankSet>().unwrap().is_empty());
        ["3-1", "a", "1-", ",1"].iter().for_each(|text| assert!(text.parse::<RankSet>().is_err(), "{text}"));
    }

    proptest! {
        #[test]
        fn it_is_a_set(one in btree_set(0..12u32, 0..9), two in btree_set(0..12u32, 0..9), gone in 0..12u32) {
            let [a, b] = [&one, &two].map(|ranks| ranks.iter().copied().collect::<RankSet>());
            let set = a.union(&b).without(gone);
            let expected: Vec<u32> = one.union(&two).copied().filter(|rank| *rank != gone).collect();
            prop_assert_eq!((0..13).filter(|rank| set.contains(*rank)).collect::<Vec<_>>(), expected);
            prop_assert_eq!(set.to_string().parse(), Ok(set));
        }
    }
}
