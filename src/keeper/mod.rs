//! `belay-keeper`: the protocol's keeper, joined to UDP, the watchdog and the agent.
//!
//! It is one thread that never waits on the disk, the API or the agent. A second thread writes its log.
//! It reads no config: the agent tells it all, and it saves that in `/run` for its successor.

pub mod control;
pub mod countdown;
pub mod device;
mod driver;
mod log_thread;
mod net;
mod phase;
mod ports;
pub mod reset_reason;
mod server;
mod store;

use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context as _;
use clap::Parser;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use tracing::Level;

use self::log_thread::LogThread;
use crate::logging;
use crate::sys::host::{Host, try_lock};
use crate::sys::priority;

/// Where the keeper's state and control socket are unless it is told otherwise.
pub const DEFAULT_DIR: &str = "/run/belay-keeper";

/// Keeps this node's permit and feeds its watchdog. It takes its commands from `belay agent`.
///
/// On SIGTERM it runs on until the agent has disarmed the node. Killing it while armed resets the machine.
#[derive(Parser)]
#[command(name = "belay-keeper", version)]
struct Args {
    #[command(flatten)]
    paths: HostPaths,
    #[command(flatten)]
    log: logging::Options,
}

/// Where the keeper and the host are. The agent and the keeper must agree on both.
#[derive(Clone, clap::Args)]
pub struct HostPaths {
    /// The folder of the keeper's state and control socket; it must be in memory, as /run is
    #[arg(long, value_name = "DIR", default_value = DEFAULT_DIR, env = "BELAY_KEEPER_DIR")]
    pub keeper_dir: PathBuf,
    /// Where this process sees the host's root folder
    #[arg(long, value_name = "DIR", default_value = "/", env = "BELAY_HOST_ROOT")]
    host_root: PathBuf,
}

impl HostPaths {
    /// The host.
    pub fn host(&self) -> Host {
        Host::at(self.host_root.clone())
    }

    /// The file that a keeper holds locked for as long as it runs.
    pub fn keeper_lock(&self) -> PathBuf {
        self.keeper_dir.join("keeper.lock")
    }

    /// Makes the keeper's folder, for root alone: it holds the key, and its socket can reset the machine.
    pub fn prepare(&self) -> anyhow::Result<()> {
        let dir = &self.keeper_dir;
        std::fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(dir)
            .and_then(|()| std::fs::set_permissions(dir, std::fs::Permissions::from_mode(0o700)))
            .with_context(|| format!("cannot make the keeper's folder {}", dir.display()))
    }
}

/// Runs the keeper until it is told to end and is disarmed.
pub fn main() -> ExitCode {
    let args = Args::parse();
    args.log.choose();
    match run(&args.paths) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            logging::fatal("belay-keeper", &error);
            ExitCode::FAILURE
        }
    }
}

fn run(paths: &HostPaths) -> anyhow::Result<()> {
    // Blocked before any thread starts, so that no signal that can be caught ever ends an armed keeper.
    let mut caught = SigSet::all();
    for fatal in [Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGILL, Signal::SIGFPE, Signal::SIGABRT] {
        caught.remove(fatal);
    }
    caught.thread_block()?;
    let ending = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    let signals = SignalFd::with_flags(&ending, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;

    paths.prepare()?;
    priority::share_one_heap();
    let log_thread = LogThread::start(paths.host())?;
    let Some(_lock) = take_over(paths, &signals, &log_thread)? else { return Ok(()) };
    let priority = priority::run_first(&paths.host());
    let real_time = priority.is_ok();
    let steps = [
        ("lock its memory", priority::lock_memory()),
        ("take real-time priority, and runs at nice -20 if it may", priority),
        ("shield itself from the out-of-memory killer", priority::shun_oom_killer()),
    ];
    for (what, result) in steps {
        if let Err(error) = result {
            log_thread.log(Level::WARN, format!("the keeper cannot {what}: {error}"));
        }
    }
    let result = driver::Driver::new(paths, &log_thread, real_time).and_then(|driver| {
        announce_ready();
        driver.run(&signals)
    });
    log_thread.finish();
    result
}

/// Tells systemd, if that started the keeper. The send can block, so it gets a thread of its own.
fn announce_ready() {
    if std::env::var_os("NOTIFY_SOCKET").is_some() {
        let announce = || sd_notify::notify(&[sd_notify::NotifyState::Ready]);
        let _ = std::thread::Builder::new().stack_size(128 << 10).spawn(announce);
    }
}

/// Waits for the node's last keeper to end, so that one killed while armed is relieved within its timeout.
/// `None` if this one is told to end first.
fn take_over(paths: &HostPaths, signals: &SignalFd, log_thread: &LogThread) -> anyhow::Result<Option<std::fs::File>> {
    let (path, mut logged) = (paths.keeper_lock(), false);
    while signals.read_signal()?.is_none() {
        if let Some(lock) = try_lock(&path).with_context(|| format!("cannot lock {}", path.display()))? {
            return Ok(Some(lock));
        }
        if !std::mem::replace(&mut logged, true) {
            log_thread
                .log(Level::INFO, format!("waiting for the other keeper in {} to end", paths.keeper_dir.display()));
        }
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    Ok(None)
}
