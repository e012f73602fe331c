//! Waiting for conditions.

use std::fmt::Debug;
use std::time::{Duration, Instant};

const POLL: Duration = Duration::from_millis(100);

/// What a check returns: a `bool`, an `Option`, or a `Result` whose error explains a failure.
pub trait Outcome {
    /// What success carries.
    type Value;
    /// The value, or what was seen instead.
    fn outcome(self) -> Result<Self::Value, String>;
}

impl Outcome for bool {
    type Value = ();
    fn outcome(self) -> Result<(), String> {
        self.then_some(()).outcome()
    }
}

impl<T> Outcome for Option<T> {
    type Value = T;
    fn outcome(self) -> Result<T, String> {
        self.ok_or_else(String::new)
    }
}

impl<T, E: Debug> Outcome for Result<T, E> {
    type Value = T;
    fn outcome(self) -> Result<T, String> {
        self.map_err(|seen| format!("; last seen: {seen:?}"))
    }
}

/// Short for [`Duration::from_secs`].
pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// Repeats `check` until it succeeds, and returns its value.
#[track_caller]
pub fn eventually<O: Outcome>(what: &str, limit: Duration, mut check: impl FnMut() -> O) -> O::Value {
    let start = Instant::now();
    loop {
        let late = start.elapsed() > limit;
        match check().outcome() {
            Ok(value) => return value,
            Err(seen) if late => panic!("not within {limit:?}: {what}{seen}"),
            Err(_) => std::thread::sleep((start.elapsed() / 4).clamp(POLL / 10, POLL)),
        }
    }
}

/// Repeats `check` for `span`, and fails as soon as it does.
#[track_caller]
pub fn holds_for<O: Outcome>(what: &str, span: Duration, mut check: impl FnMut() -> O) {
    let start = Instant::now();
    loop {
        let last = start.elapsed() > span;
        if let Err(seen) = check().outcome() {
            panic!("held for only {:.1?} of {span:?}: {what}{seen}", start.elapsed());
        }
        if last {
            return;
        }
        std::thread::sleep(POLL);
    }
}
