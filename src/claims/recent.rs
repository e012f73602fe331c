//! The addresses that this agent has just won. No list, watch or record may show them yet.

use std::net::IpAddr;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use crate::config::AddressPool;

/// Longer than a list lags.
const KEPT_FOR: Duration = Duration::from_secs(60);

/// Without it, a sandbox's second call could claim another address than its NIC has.
#[derive(Default)]
pub(super) struct RecentWins(Mutex<Vec<Win>>);

struct Win {
    sandbox: String,
    address: IpAddr,
    at: Duration,
}

impl RecentWins {
    pub fn add(&self, sandbox: &str, address: IpAddr, now: Duration) {
        self.at(now).push(Win { sandbox: sandbox.into(), address, at: now });
    }

    pub fn find(&self, sandbox: &str, pool: &AddressPool, now: Duration) -> Option<IpAddr> {
        self.at(now).iter().rfind(|win| win.sandbox == sandbox && pool.contains(win.address)).map(|win| win.address)
    }

    fn at(&self, now: Duration) -> MutexGuard<'_, Vec<Win>> {
        let mut wins = self.0.lock();
        wins.retain(|win| win.at.abs_diff(now) < KEPT_FOR);
        wins
    }
}
