//! Points in one boot's time, and the lengths that a profile sets.

use std::ops::Add;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A shorter outage costs no node of any profile its permit, so a guardian does not count it (rule 17).
pub const SHORTEST_ISOLATION: Duration = Duration::from_secs(2);

/// Nanoseconds of one machine's `CLOCK_BOOTTIME`. Times of two boots are never compared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Time(pub u64);

impl Time {
    /// Whole seconds since the boot.
    pub fn uptime(self) -> u64 {
        Duration::from_nanos(self.0).as_secs()
    }

    /// The time `span` earlier, or the boot.
    pub fn before(self, span: Duration) -> Time {
        Time(self.0.saturating_sub((Time(0) + span).0))
    }

    /// How long after `earlier` this is, or zero.
    pub fn since(self, earlier: Time) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Time {
    type Output = Time;

    fn add(self, span: Duration) -> Time {
        Time(self.0.saturating_add(u64::try_from(span.as_nanos()).unwrap_or(u64::MAX)))
    }
}

/// The lengths that one arming runs on, in milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Timing {
    /// `T`, how long a permit runs.
    pub permit_ms: u32,
    /// `W`, the watchdog's timeout.
    pub watchdog_ms: u32,
    /// The time between heartbeats.
    pub heartbeat_ms: u32,
}

impl Timing {
    /// The `fast` profile.
    pub const FAST: Self = Self { permit_ms: 3_000, watchdog_ms: 1_000, heartbeat_ms: 100 };
    /// The `default` profile.
    pub const DEFAULT: Self = Self { permit_ms: 20_000, watchdog_ms: 5_000, heartbeat_ms: 500 };
    /// The `patient` profile.
    pub const PATIENT: Self = Self { permit_ms: 60_000, watchdog_ms: 15_000, heartbeat_ms: 1_000 };

    /// `T`.
    pub fn permit(self) -> Duration {
        Duration::from_millis(self.permit_ms.into())
    }

    /// `W`.
    pub fn watchdog(self) -> Duration {
        Duration::from_millis(self.watchdog_ms.into())
    }

    /// The time between heartbeats.
    pub fn heartbeat(self) -> Duration {
        Duration::from_millis(self.heartbeat_ms.into())
    }

    /// `D` (rule 5): a node is down this long after the start of its last permit. One `W` covers a
    /// keeper that stalls between its check and its feed. The other covers the feed that the kernel
    /// adds when a killed keeper's device closes.
    pub fn fence_delay(self) -> Duration {
        with_drift(self.permit() + self.watchdog() * 2)
    }

    /// The timing for a device that took `actual` as its timeout, or `None` if heartbeats come too
    /// rarely to feed it. A longer timeout lengthens the permit as much, to keep the time in which
    /// an answer is still of use.
    pub fn on_device(self, actual: Duration) -> Option<Self> {
        let watchdog_ms = u32::try_from(actual.as_millis()).ok().filter(|_| actual >= self.heartbeat() * 2)?;
        let permit_ms = self.permit_ms.checked_add(watchdog_ms.saturating_sub(self.watchdog_ms))?;
        Some(Self { permit_ms, watchdog_ms, ..self })
    }
}

/// `span`, plus the 1% by which two machines' clocks may differ in rate.
pub fn with_drift(span: Duration) -> Duration {
    span.saturating_add(span / 100)
}

/// A pause that doubles up to a limit.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backoff(Duration);

impl Backoff {
    /// The next pause: `first`, then twice the last, and never more than `limit`.
    pub fn next(&mut self, first: Duration, limit: Duration) -> Duration {
        self.0 = (self.0 * 2).max(first).min(limit);
        self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fence_delay_is_the_permit_and_two_timeouts_and_drift() {
        let lengths = [Timing::FAST, Timing::DEFAULT, Timing::PATIENT].map(|timing| timing.fence_delay().as_millis());
        assert_eq!(lengths, [5_050, 30_300, 90_900]);
    }

    #[test]
    fn a_rounded_up_timeout_lengthens_the_permit() {
        let timing = Timing::FAST.on_device(Duration::from_secs(4)).unwrap();
        assert_eq!((timing.permit_ms, timing.watchdog_ms), (6_000, 4_000));
    }

    #[test]
    fn a_shorter_timeout_is_taken_only_if_it_can_be_fed() {
        assert_eq!(Timing::PATIENT.on_device(Duration::from_secs(8)).unwrap().permit_ms, 60_000);
        assert_eq!(Timing::PATIENT.on_device(Duration::from_secs(1)), None);
    }
}
