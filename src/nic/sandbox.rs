//! A pod's network namespace, and the throwaway threads that work in it.

use std::io;
use std::sync::Arc;

use tokio::sync::{Mutex, MutexGuard, oneshot};

use super::{Fault, NicError};
use crate::sys::netns::Netns;
use crate::sys::socket::netns_cookie;

/// Changes to one namespace are made one at a time, through whichever handle they come. Namespaces share these locks
/// by their inode.
static LOCKS: [Mutex<()>; 61] = [const { Mutex::const_new(()) }; 61];

/// An owned handle on a pod's network namespace. Cheap to clone.
///
/// It keeps the namespace alive, and so the pod's plane addresses: drop it when the pod goes.
#[derive(Clone, Debug)]
pub struct Sandbox(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    netns: Netns,
    id: String,
    is_host: bool,
}

impl Sandbox {
    /// Opens the network namespace of process `pid`. Check afterwards that `pid` is still the process you meant.
    pub async fn open(pid: u32) -> Result<Self, NicError> {
        let open = move || -> io::Result<Self> {
            let netns = Netns::of_process(pid)?;
            let is_host = netns.inode() == Netns::current()?.inode();
            netns.enter()?;
            let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
            // Without a cookie, a new sandbox may get the ID of one that is gone.
            let id = format!("{boot:.8}-{:x}-{:x}", netns.inode(), netns_cookie()?.unwrap_or(0));
            Ok(Self(Arc::new(Inner { netns, id, is_host })))
        };
        let failed =
            move |error| Fault::Kernel.because(format!("cannot open the network namespace of process {pid}: {error}"));
        off_thread(move || open().map_err(failed)).await
    }

    /// A short text that differs for each sandbox of a node, across reboots too, and outlasts an agent restart.
    pub fn id(&self) -> &str {
        &self.0.id
    }

    /// The inode of the namespace that had this [`Sandbox::id`].
    pub fn inode_in(id: &str) -> Option<u64> {
        u64::from_str_radix(id.split('-').nth(1)?, 16).ok()
    }

    /// Whether this is the node's own namespace, as it is for a `hostNetwork` pod.
    pub fn is_host(&self) -> bool {
        self.0.is_host
    }

    pub(super) fn netns(&self) -> &Netns {
        &self.0.netns
    }

    /// Moves a thread that [`off_thread`] started into the namespace.
    pub(super) fn enter(&self) -> Result<(), NicError> {
        self.0.netns.enter().map_err(NicError::kernel("enter the pod's network namespace"))
    }

    /// Runs `work` on a thread of its own, once every earlier change to this namespace has ended.
    pub(super) async fn run_locked<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T, NicError> + Send + 'static,
    ) -> Result<T, NicError> {
        self.run_locked_then_drop(|sandbox, _: &mut ()| work(sandbox)).await
    }

    /// The same, with the argument of [`off_thread_then_drop`].
    pub(super) async fn run_locked_then_drop<T: Send + 'static, Slow: Default>(
        &self,
        work: impl FnOnce(&Self, &mut Slow) -> Result<T, NicError> + Send + 'static,
    ) -> Result<T, NicError> {
        let lock = lock(self.0.netns.inode()).await;
        let sandbox = self.clone();
        off_thread_then_drop(move |slow| {
            let _lock = lock;
            work(&sandbox, slow)
        })
        .await
    }
}

/// Whether this kernel gives no two sandboxes one [`Sandbox::id`]. A claim knows its NIC only by that.
pub fn can_claim() -> Result<(), NicError> {
    let too_old = "claimed addresses need Linux 5.14; upgrade the node's kernel, or use `addresses: derived`";
    match netns_cookie().map_err(NicError::kernel("ask for a network namespace's cookie"))? {
        Some(_) => Ok(()),
        None => Err(Fault::Kernel.because(too_old)),
    }
}

/// Waits until no change to the namespace with this inode is under way, and keeps others off.
pub(super) async fn lock(inode: u64) -> MutexGuard<'static, ()> {
    LOCKS[(inode % LOCKS.len() as u64) as usize].lock().await
}

/// Runs `work` on a new thread, which starts in the caller's network namespace and may leave it.
///
/// Netlink calls run inside `send`, and wait there for a lock that the whole kernel shares.
pub(super) async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, NicError> + Send + 'static,
) -> Result<T, NicError> {
    off_thread_then_drop(|_: &mut ()| work()).await
}

/// Like [`off_thread`], but what `work` leaves in its argument is dropped only after the answer is sent.
pub(super) async fn off_thread_then_drop<T: Send + 'static, Slow: Default>(
    work: impl FnOnce(&mut Slow) -> Result<T, NicError> + Send + 'static,
) -> Result<T, NicError> {
    let (sender, answer) = oneshot::channel();
    let thread = std::thread::Builder::new().name("belay-nic".into()).spawn(move || {
        let mut slow = Slow::default();
        let _ = sender.send(work(&mut slow));
    });
    thread.map_err(|error| Fault::NotYet.because(format!("cannot start a thread: {error}")))?;
    answer.await.map_err(|_| Fault::Kernel.because("the thread that configures NICs ended early"))?
}
