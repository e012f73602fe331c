//! The kernel's watchdog device, as `drivers/watchdog/watchdog_dev.c` behaves.

use std::time::Duration;

use super::{Disruption, Event, FOREVER, MS, Nanos, SEC, Seen, State, nanos};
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
        let (device, watchdog) = (host.machine.device, &mut host.boot.watchdog);
        assert_eq!(
            watchdog.open,
            !matches!(op, WatchdogOp::Open(_)),
            "n{node}: {op:?} does not fit the state of the device"
        );
        if self.disruptions.any(|disruption| matches!(disruption, Disruption::DeviceFails(one) if *one == node)) {
            watchdog.has_failed = true;
            return fail(WatchdogFaultKind::Unusable);
        }
        let result = match (op, device) {
            (_, Device::Missing) => return fail(WatchdogFaultKind::Missing),
            (_, Device::Busy) => return fail(WatchdogFaultKind::Busy),
            (_, Device::StopsOnClose) => return fail(WatchdogFaultKind::StopsOnClose),
            (WatchdogOp::Open(_), _) => {
                watchdog.open = true;
                match watchdog.deadline {
                    Some(_) => self.coverage.note(Seen::ReopenedWhileRunning),
                    None => self.show_checker(Fact::WatchdogStarts(node)),
                }
                WatchdogResult::Opened { unstoppable: device == Device::Nowayout }
            }
            (WatchdogOp::SetTimeout(asked), _) => {
                watchdog.timeout =
                    nanos(*asked).next_multiple_of(if let Device::Rounds(step) = device { step } else { MS });
                WatchdogResult::TimeoutSet(Duration::from_nanos(watchdog.timeout))
            }
            (WatchdogOp::Feed, _) => WatchdogResult::Fed,
            (WatchdogOp::Stop, Device::Nowayout) => {
                watchdog.timeout = LONGEST_TIMEOUT;
                self.show_checker(Fact::WatchdogStops(node));
                self.coverage.note(Seen::HeldUnstoppable);
                WatchdogResult::Unstoppable
            }
            (WatchdogOp::Stop, _) => {
                (watchdog.open, watchdog.deadline) = (false, None);
                self.show_checker(Fact::WatchdogStops(node));
                return WatchdogResult::Stopped;
            }
        };
        self.feed(node);
        result
    }

    /// A close without the magic character leaves the device running, and feeds it.
    pub(super) fn close_watchdog(&mut self, node: usize) {
        if std::mem::take(&mut self.hosts[node].boot.watchdog.open) {
            self.coverage.note(Seen::FeedOnClose);
            self.feed(node);
        }
    }

    fn feed(&mut self, node: usize) {
        let boot = &mut self.hosts[node].boot;
        let deadline = self.now + boot.clock.true_length(boot.watchdog.timeout);
        boot.watchdog.deadline = Some(deadline);
        if deadline < boot.watchdog.timer {
            boot.watchdog.timer = deadline;
            self.queue.push(deadline, Event::WatchdogTimer(node));
        }
    }

    pub(super) fn watchdog_timer(&mut self, node: usize) {
        let host = &mut self.hosts[node];
        let watchdog = &mut host.boot.watchdog;
        if !host.boot.running || watchdog.timer != self.now {
            return;
        }
        watchdog.timer = FOREVER;
        match watchdog.deadline {
            Some(deadline) if deadline > self.now => {
                watchdog.timer = deadline;
                self.queue.push(deadline, Event::WatchdogTimer(node));
            }
            Some(_) if host.machine.device != Device::Dud => self.reset(node, Seen::WatchdogReset),
            _ => {}
        }
    }
}
