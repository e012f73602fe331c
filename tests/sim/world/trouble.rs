//! Faults that last for a while, and the record of when each did.

use super::Nanos;

#[derive(Clone, Debug)]
pub enum Trouble {
    /// Harms packets from the first group to the second.
    Link(Nodes, Nodes, LinkHarm),
    /// Harms these nodes' calls to the API server.
    Api(Nodes, ApiHarm),
    /// Orders to the keeper are delayed, some past their deadline.
    SlowOrders(usize),
    /// The keeper cannot write to `/run`.
    SavesFail(usize),
    /// It cannot even rewrite its permit in place.
    BasisSavesFail(usize),
    /// Every use of the watchdog fails.
    DeviceFails(usize),
    /// The watch on the node's own Node delivers nothing.
    StaleWatch(usize),
    KubeletDown(usize),
    RuntimeDown(usize),
}

#[derive(Clone, Debug)]
pub enum Nodes {
    All,
    One(usize),
    Among(Vec<usize>),
    Except(Vec<usize>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LinkHarm {
    Cut,
    /// Loses this percentage.
    Loss(u8),
    /// Delays each by this much.
    Delay(Nanos),
    /// Delays each by up to this much, which reorders them.
    Jitter(Nanos),
    /// Delays each by this many times the age of the trouble, as a queue does that keeps growing.
    Backlog(u64),
    /// Delivers each as usual, and copies of it up to this much later, some to the wrong node.
    Replay(Nanos),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ApiHarm {
    /// Calls fail at once.
    Refused,
    /// Calls get no answer.
    Hangs,
    /// Reads are answered. Writes hang, and some are committed when the trouble ends.
    ReadOnly,
    /// Requests and answers are slow or lost, and writes are committed long after their deadline.
    Flaky,
    /// The agent's calls fail at once, and the kubelet's succeed.
    BadCredential,
}

#[derive(Clone)]
pub struct Spell {
    pub trouble: Trouble,
    pub from: Nanos,
    pub until: Nanos,
}

#[derive(Default)]
pub struct Troubles {
    active: Vec<Spell>,
    past: Vec<Spell>,
}

impl Nodes {
    pub fn has(&self, node: usize) -> bool {
        match self {
            Self::All => true,
            Self::One(one) => *one == node,
            Self::Among(some) => some.contains(&node),
            Self::Except(some) => !some.contains(&node),
        }
    }
}

impl Troubles {
    pub fn active(&self) -> &[Spell] {
        &self.active
    }

    pub fn any(&self, is: impl Fn(&Trouble) -> bool) -> bool {
        self.active.iter().any(|spell| is(&spell.trouble))
    }

    /// Whether such a trouble held at any moment between two times.
    pub fn any_between(&self, from: Nanos, to: Nanos, is: impl Fn(&Trouble) -> bool) -> bool {
        self.active.iter().chain(&self.past).any(|spell| spell.from <= to && spell.until >= from && is(&spell.trouble))
    }

    /// What harms this node's calls to the API, and until when.
    pub fn api(&self, node: usize) -> impl Iterator<Item = (ApiHarm, Nanos)> {
        self.active.iter().filter_map(move |spell| match &spell.trouble {
            Trouble::Api(nodes, harm) if nodes.has(node) => Some((*harm, spell.until)),
            _ => None,
        })
    }

    /// Whether nothing of this kind passes between the node and the API.
    pub fn api_blocked(&self, node: usize, write: bool) -> bool {
        self.api(node)
            .any(|(harm, _)| matches!(harm, ApiHarm::Refused | ApiHarm::Hangs) || (write && harm == ApiHarm::ReadOnly))
    }

    pub(super) fn begin(&mut self, spell: Spell) {
        self.active.push(spell);
    }

    /// Ends those that `over` picks.
    pub(super) fn end(&mut self, now: Nanos, over: impl Fn(&Spell) -> bool) {
        self.past.extend(self.active.extract_if(.., |spell| over(spell)).map(|spell| Spell { until: now, ..spell }));
    }
}
