//! The machine's own addresses in `fencing.networks`.
//!
//! `getifaddrs` waits for the kernel's routing lock, which a NIC driver can hold for a long time. So it runs on another
//! thread, and the Lease is written with the last result.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use tokio::sync::watch;

use crate::blocking::blocking;
use crate::config::Config;
use crate::sys::host;

const RESCAN: Duration = Duration::from_secs(10);

/// The result of the last scan. Scans end when this is dropped.
pub(super) struct ExtraAddresses(watch::Receiver<Option<Vec<IpAddr>>>);

impl ExtraAddresses {
    pub fn follow(config: watch::Receiver<Arc<Config>>) -> Self {
        Self::follow_with(config, || host::networks().iter().map(|(_, network)| network.addr()).collect())
    }

    fn follow_with(
        mut config: watch::Receiver<Arc<Config>>,
        scan: impl Fn() -> Vec<IpAddr> + Clone + Send + 'static,
    ) -> Self {
        let (found, receiver) = watch::channel(None);
        tokio::spawn(async move {
            loop {
                let networks = config.borrow_and_update().fencing.networks.clone();
                let all = if networks.is_empty() { Vec::new() } else { blocking(scan.clone()).await };
                let first_in = |network: &IpNet| all.iter().find(|address| network.contains(*address)).copied();
                if found.send(Some(networks.iter().filter_map(first_in).collect())).is_err() {
                    return;
                }
                tokio::select! {
                    Ok(()) = config.changed() => {}
                    () = tokio::time::sleep(RESCAN) => {}
                }
            }
        });
        Self(receiver)
    }

    /// One address in each network that has any, once a scan has ended.
    pub fn current(&self) -> Option<Vec<IpAddr>> {
        self.0.borrow().clone()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Mutex, mpsc};

    use super::*;

    #[tokio::test]
    async fn a_scan_that_hangs_leaves_the_agents_thread_free() {
        let mut config = Config::default();
        config.fencing.networks = vec!["10.1.0.0/16".parse().unwrap()];
        let (release, released) = mpsc::channel();
        let released = Arc::new(Mutex::new(released));
        let (inside, outside) = (IpAddr::from([10, 1, 0, 7]), IpAddr::from([10, 2, 0, 7]));
        let scan = move || {
            released.lock().unwrap().recv_timeout(Duration::from_secs(60)).expect("the test's own thread is blocked");
            vec![outside, inside]
        };
        let mut addresses = ExtraAddresses::follow_with(watch::channel(Arc::new(config)).1, scan);
        tokio::task::yield_now().await;
        assert_eq!(addresses.current(), None);
        release.send(()).unwrap();
        addresses.0.wait_for(Option::is_some).await.unwrap();
        assert_eq!(addresses.current(), Some(vec![inside]));
    }
}
