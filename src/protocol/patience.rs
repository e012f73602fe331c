//! How long a call to the API server may take.
//!
//! A short deadline gets a call off a server that hangs. But a server drops a call whose client has left, so one that is
//! only slow would never finish anything. The deadline therefore grows while calls run into it.

use std::time::Duration;

use super::time::Time;

/// The deadline of a call to a server that has not been slow lately, and of any on which the keeper waits.
/// It is also the longest pause after a failed call.
pub const USUAL_DEADLINE: Duration = Duration::from_secs(5);
/// An admission webhook may take 30 s.
const LONGEST_DEADLINE: Duration = Duration::from_secs(40);
/// How long a slow call is remembered.
const MEMORY: Duration = Duration::from_secs(120);

/// The deadline of all calls of one client on which no permit waits.
#[derive(Clone, Copy, Debug, Default)]
pub struct Patience {
    longer: Duration,
    until: Time,
}

impl Patience {
    /// The deadline of a call that is sent now.
    pub fn deadline(&self, now: Time) -> Duration {
        if now < self.until { self.longer } else { USUAL_DEADLINE }
    }

    /// Notes a call that was sent then, and has now been answered or given up.
    pub fn note(&mut self, sent: Time, now: Time) {
        let needed = Duration::from_secs(now.since(sent).as_secs_f64().round() as u64 * 2).min(LONGEST_DEADLINE);
        if needed >= USUAL_DEADLINE * 2 {
            *self = Self { longer: needed.max(self.deadline(now)), until: now + MEMORY };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_deadline_doubles_while_calls_run_into_it_and_returns_once_none_does() {
        let (mut patience, mut now) = (Patience::default(), Time(0));
        let mut call = |takes: u64| {
            let (sent, deadline) = (now, patience.deadline(now));
            now = now + deadline.min(Duration::from_secs(takes));
            patience.note(sent, now);
            deadline.as_secs()
        };
        assert_eq!([4, 99, 99, 1, 99, 99, 99].map(&mut call), [5, 5, 10, 20, 20, 40, 40]);
        assert_eq!([4; 32].map(&mut call)[29..], [40, 5, 5]);
    }
}
