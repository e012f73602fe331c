//! A service on a host that tests can stop, start and freeze.

use std::sync::Arc;

use super::{Host, Process, Signal, eventually, secs};

/// etcd, the API server, a kubelet or the like. Nothing restarts it by itself.
pub struct Daemon {
    host: Arc<Host>,
    words: Vec<String>,
}

impl Daemon {
    /// `line` is a command line whose words hold no spaces.
    pub(super) fn new(host: Arc<Host>, line: &str) -> Self {
        Self { host, words: line.split_whitespace().map(String::from).collect() }
    }

    /// Starts it, unless it runs. It may need a while before it serves.
    pub fn start(&self) {
        if self.process().is_none() {
            self.host.spawn(self.name(), &self.words);
            eventually(&format!("{} starts on {}", self.name(), self.host.name()), secs(30), || self.process());
        }
    }

    /// Kills it and waits until it is gone. Its connections close.
    pub fn stop(&self) {
        if let Some(process) = self.process() {
            process.signal(Signal::SIGKILL);
            eventually(&format!("{} ends", self.name()), secs(30), || !process.is_alive());
        }
    }

    /// Stops it with SIGSTOP. Its connections stay open.
    pub fn freeze(&self) {
        self.process().unwrap_or_else(|| panic!("{} does not run", self.name())).signal(Signal::SIGSTOP);
    }

    /// Undoes [`Daemon::freeze`].
    pub fn thaw(&self) {
        if let Some(process) = self.process() {
            process.signal(Signal::SIGCONT);
        }
    }

    /// Its process, if it runs.
    pub fn process(&self) -> Option<Process> {
        self.host.process(self.name())
    }

    fn name(&self) -> &str {
        &self.words[0]
    }
}
