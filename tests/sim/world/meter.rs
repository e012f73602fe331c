//! What the agents and keepers have cost the API server and the network.

use std::collections::VecDeque;

use super::{Nanos, SEC};

/// The kinds of request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    Get,
    List,
    /// A create, a patch or a delete.
    Write,
}

/// Counts since it was last replaced.
#[derive(Default, PartialEq)]
pub struct Meter {
    pub requests: Count,
    pub lists: Count,
    pub writes: Count,
    pub leases_listed: u64,
    pub packets: u64,
}

#[derive(Default, PartialEq)]
pub struct Count {
    pub total: u64,
    /// The most in any one second.
    pub peak: usize,
    last_second: VecDeque<Nanos>,
}

impl Meter {
    pub(super) fn request(&mut self, now: Nanos, verb: Verb) {
        self.requests.note(now);
        match verb {
            Verb::Get => {}
            Verb::List => self.lists.note(now),
            Verb::Write => self.writes.note(now),
        }
    }
}

impl Count {
    fn note(&mut self, now: Nanos) {
        while self.last_second.front().is_some_and(|at| now - at >= SEC) {
            self.last_second.pop_front();
        }
        self.last_second.push_back(now);
        self.total += 1;
        self.peak = self.peak.max(self.last_second.len());
    }
}
