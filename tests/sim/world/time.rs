//! True time, the clocks that drift from it, and the queue of what is to happen.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use crate::protocol::time::Time;

/// A point in true time, or a length of it.
pub type Nanos = u64;
pub const MS: Nanos = 1_000_000;
pub const SEC: Nanos = 1_000 * MS;
/// Later than any run ends.
pub const FOREVER: Nanos = 1 << 60;
/// With this error either way, in parts per million, two clocks differ in rate by just under 1%.
pub const MOST_DRIFT: i64 = 4_975;

pub fn nanos(span: Duration) -> Nanos {
    span.as_nanos() as Nanos
}

/// One boot's `CLOCK_BOOTTIME`.
#[derive(Clone, Copy, Default)]
pub struct Clock {
    pub started: Nanos,
    /// What it read then.
    pub base: Nanos,
    pub ppm: i64,
}

impl Clock {
    pub fn read(self, now: Nanos) -> Time {
        let passed = (now - self.started) as i64;
        Time(self.base + (passed + passed * self.ppm / 1_000_000) as Nanos)
    }

    /// The true time at which it first reads `time` or more.
    pub fn reaches(self, time: Time) -> Nanos {
        let mut at = self.started + self.true_length(time.0.saturating_sub(self.base));
        while self.read(at) < time {
            at += 1;
        }
        at
    }

    /// How long it takes to count `span`.
    pub fn true_length(self, span: Nanos) -> Nanos {
        (span as f64 / (1.0 + self.ppm as f64 / 1e6)) as Nanos
    }
}

/// Events by time, and in the order of their scheduling within one instant.
pub struct Queue<E> {
    heap: BinaryHeap<Reverse<(Nanos, u32, u32)>>,
    slots: Vec<Option<E>>,
    free: Vec<u32>,
    pushed: u32,
}

impl<E> Default for Queue<E> {
    fn default() -> Self {
        Self { heap: BinaryHeap::new(), slots: Vec::new(), free: Vec::new(), pushed: 0 }
    }
}

impl<E> Queue<E> {
    pub fn push(&mut self, at: Nanos, event: E) {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() as u32 - 1
        });
        self.slots[slot as usize] = Some(event);
        self.pushed = self.pushed.wrapping_add(1);
        self.heap.push(Reverse((at, self.pushed, slot)));
    }

    /// The next event, if it is due by `limit`.
    pub fn pop(&mut self, limit: Nanos) -> Option<(Nanos, E)> {
        let Reverse((at, _, slot)) = *self.heap.peek().filter(|next| next.0.0 <= limit)?;
        self.heap.pop();
        self.free.push(slot);
        Some((at, self.slots[slot as usize].take()?))
    }
}

/// Each value that something has had, and from when.
pub struct History<T>(Vec<(Nanos, T)>);

impl<T: Default> Default for History<T> {
    fn default() -> Self {
        Self(vec![(0, T::default())])
    }
}

impl<T: PartialEq> History<T> {
    pub fn current(&self) -> &T {
        &self.0[self.0.len() - 1].1
    }

    pub fn set(&mut self, now: Nanos, value: T) {
        if *self.current() != value {
            self.0.push((now, value));
        }
    }

    /// The values that it had between two times, each with how long it had it.
    pub fn between(&self, from: Nanos, to: Nanos) -> impl Iterator<Item = (&T, Nanos)> {
        let ends = self.0.iter().skip(1).map(|(at, _)| *at).chain([FOREVER]);
        let spans = self.0.iter().zip(ends).filter(move |((start, _), end)| *start <= to && *end >= from);
        spans.map(move |((start, value), end)| (value, end.min(to) - from.max(*start)))
    }

    pub fn throughout(&self, from: Nanos, to: Nanos, holds: impl Fn(&T) -> bool) -> bool {
        self.between(from, to).all(|(value, _)| holds(value))
    }
}
