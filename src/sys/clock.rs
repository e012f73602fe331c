//! `CLOCK_BOOTTIME`, the only clock that permits count on. It never jumps, and runs through a suspend.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

use crate::protocol::time::Time;

/// The time since this machine booted.
pub fn now() -> Time {
    Time(0) + Duration::from(clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has CLOCK_BOOTTIME"))
}
