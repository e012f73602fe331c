//! The keeper's second thread, which does the writing that can block: its log and the reason for a reset.

use std::io;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, SystemTime};

use tracing::Level;

use super::reset_reason::{self, ResetReason};
use crate::logging;
use crate::sys::host::Host;

pub struct LogThread {
    jobs: SyncSender<Job>,
    /// Disconnects when the thread ends.
    ended: Receiver<()>,
}

enum Job {
    Log(SystemTime, Level, String),
    ResetReason(Option<ResetReason>),
}

impl LogThread {
    pub fn start(host: Host) -> io::Result<Self> {
        let (jobs, queue) = mpsc::sync_channel(32);
        let (alive, ended) = mpsc::sync_channel(0);
        // The stack is small because all of it gets locked in memory.
        std::thread::Builder::new().name("log_thread".into()).stack_size(128 << 10).spawn(move || {
            let _alive: SyncSender<()> = alive;
            for job in queue {
                let (at, level, line) = match job {
                    Job::Log(at, level, line) => (at, level, line),
                    Job::ResetReason(reason) => match reset_reason::write(&host, reason.as_ref()) {
                        Ok(()) => continue,
                        Err(error) => (
                            SystemTime::now(),
                            Level::WARN,
                            format!("cannot record why the watchdog is not fed: {error}"),
                        ),
                    },
                };
                logging::line(at, level, &line);
            }
        })?;
        Ok(Self { jobs, ended })
    }

    /// Logs a line, or drops it if the log is stuck.
    pub fn log(&self, level: Level, line: String) {
        let _ = self.jobs.try_send(Job::Log(SystemTime::now(), level, line));
    }

    /// Writes the reason for a coming reset to the disk, or removes it.
    pub fn record_reset_reason(&self, reason: Option<ResetReason>) {
        let _ = self.jobs.try_send(Job::ResetReason(reason));
    }

    /// Gives the thread a moment to write what it has.
    pub fn finish(self) {
        drop(self.jobs);
        let _ = self.ended.recv_timeout(Duration::from_secs(1));
    }
}
