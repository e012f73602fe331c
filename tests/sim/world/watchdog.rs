//! The kernel's watchdog device, as `drivers/watchdog/watchdog_dev.c` behaves.

use std::time::Duration;

use super::{Event, FOREVER, MS, Nanos, SEC, Seen, State, Trouble, nanos};
use crate::check::Fact;
use crate::protocol::command::{WatchdogFault, WatchdogFaultKind};
use crate::protocol::keeper::{WatchdogOp, WatchdogResult};

/// The timeout of a device that nobody has set, and the longest that it takes.
const DEFAULT_TIMEOUT: Nanos = 60 * SEC;
const LONGEST_TIMEOUT: Nanos = 120 * SEC;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Device {
    #[default]
    Plain,
    /// It rounds its timeout up to a multiple of this.
    Rounds(Nanos),
    /// Once started, it cannot be stopped.
    Nowayout,
    /// It takes every command, and never fires.
    Dud,
    Missing,
    Busy,
    StopsOnClose,
}

pub struct Watchdog {
    /// When it fires, if it runs.
    pub deadline: Option<Nanos>,
    pub timeout: Nanos,
    /// A use of it has failed in this boot.
    pub has_failed: bool,
    open: bool,
    timer: Nanos,
}

impl Default for Watchdog {
    fn default() -> Self {
        Self { deadline: None, timeout: DEFAULT_TIMEOUT, has_failed: false, open: false, timer: FOREVER }
    }
}

impl State {
    pub(super) fn use_watchdog(&mut self, node: usize, op: &WatchdogOp) -> WatchdogResult {
        let fail = |kind| WatchdogResult::Failed(WatchdogFault { kind, message: format!("{kind:?}") });
        let host = &mut self.hosts[node];
        let (device, dog) = (host.machine.device, &mut host.boot.dog);
        assert_eq!(
            dog.open,
            !matches!(op, WatchdogOp::Open(_)),
            "n{node}: {op:?} does not fit the state of the device"
        );
        if self.troubles.any(|trouble| matches!(trouble, Trouble::DeviceFails(one) if *one == node)) {
            dog.has_failed = true;
            return fail(WatchdogFaultKind::Unusable);
        }
        let result = match (op, device) {
            (_, Device::Missing) => return fail(WatchdogFaultKind::Missing),
            (_, Device::Busy) => return fail(WatchdogFaultKind::Busy),
            (_, Device::StopsOnClose) => return fail(WatchdogFaultKind::StopsOnClose),
            (WatchdogOp::Open(_), _) => {
                dog.open = true;
                match dog.deadline {
                    Some(_) => self.tally.note(Seen::ReopenedWhileRunning),
                    None => self.witness(Fact::WatchdogStarts(node)),
                }
                WatchdogResult::Opened { unstoppable: device == Device::Nowayout }
            }
            (WatchdogOp::SetTimeout(asked), _) => {
                dog.timeout = nanos(*asked).next_multiple_of(if let Device::Rounds(step) = device { step } else { MS });
                WatchdogResult::TimeoutSet(Duration::from_nanos(dog.timeout))
            }
            (WatchdogOp::Feed, _) => WatchdogResult::Fed,
            (WatchdogOp::Stop, Device::Nowayout) => {
                dog.timeout = LONGEST_TIMEOUT;
                self.witness(Fact::WatchdogStops(node));
                self.tally.note(Seen::HeldUnstoppable);
                WatchdogResult::Unstoppable
            }
            (WatchdogOp::Stop, _) => {
                (dog.open, dog.deadline) = (false, None);
                self.witness(Fact::WatchdogStops(node));
                return WatchdogResult::Stopped;
            }
        };
        self.feed(node);
        result
    }

    /// A close without the magic character leaves the device running, and feeds it.
    pub(super) fn close_watchdog(&mut self, node: usize) {
        if std::mem::take(&mut self.hosts[node].boot.dog.open) {
            self.tally.note(Seen::FeedOnClose);
            self.feed(node);
        }
    }

    fn feed(&mut self, node: usize) {
        let boot = &mut self.hosts[node].boot;
        let deadline = self.now + boot.clock.true_length(boot.dog.timeout);
        boot.dog.deadline = Some(deadline);
        if deadline < boot.dog.timer {
            boot.dog.timer = deadline;
            self.queue.push(deadline, Event::WatchdogTimer(node));
        }
    }

    pub(super) fn watchdog_timer(&mut self, node: usize) {
        let host = &mut self.hosts[node];
        let dog = &mut host.boot.dog;
        if !host.boot.running || dog.timer != self.now {
            return;
        }
        dog.timer = FOREVER;
        match dog.deadline {
            Some(deadline) if deadline > self.now => {
                dog.timer = deadline;
                self.queue.push(deadline, Event::WatchdogTimer(node));
            }
            Some(_) if host.machine.device != Device::Dud => self.reset(node, Seen::WatchdogReset),
            _ => {}
        }
    }
}
