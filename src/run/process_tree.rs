//! One start of the command, with every process that descends from it, in whatever group or session.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Context as _;
use nix::errno::Errno;
use nix::sys::signal::{SigSet, Signal, kill, killpg};
use nix::unistd::{Pid, getpgid, getpgrp, tcsetpgrp};

use crate::sys::children::{descendants, reap_one};

pub struct ProcessTree {
    /// The command's own process, until it has been reaped. It leads a process group.
    command: Option<Pid>,
    code: Option<u8>,
    /// The processes that have had their SIGTERM.
    terminated: HashSet<Pid>,
    killed: bool,
}

/// Makes every descendant stay one, even where this is not the first process, as with `shareProcessNamespace`.
pub fn adopt_orphans() -> anyhow::Result<()> {
    nix::sys::prctl::set_child_subreaper(true).context("cannot become the reaper of the program's processes")
}

/// Reaps every child that has exited, and gives `exited` its exit code. True if any child is left.
pub fn reap(mut exited: impl FnMut(Pid, u8)) -> bool {
    loop {
        match reap_one() {
            Ok(Some((pid, code))) => exited(pid, code),
            Ok(None) => return true,
            Err(error) => return error != Errno::ECHILD,
        }
    }
}

/// The exit code that a shell gives a program that `signal` has ended.
pub fn code_of(signal: Signal) -> u8 {
    128 + signal as u8
}

impl ProcessTree {
    /// A command that cannot start counts as one that has failed, with the code that a shell would give.
    pub fn start(words: &[OsString], variables: &[(String, String)], log: fn(&str)) -> Self {
        let values: HashMap<&str, &str> =
            variables.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
        let mut words =
            words.iter().map(|word| word.to_str().map_or(word.clone(), |text| expand(text, &values).into()));
        let program = words.next().unwrap_or_default();
        let (command, code) = match Command::new(&program).args(words).envs(&values).process_group(0).spawn() {
            Ok(child) => (Some(Pid::from_raw(child.id() as i32)), None),
            Err(error) => {
                log(&format!("cannot start {}: {error}", program.display()));
                (None, Some(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }))
            }
        };
        let _ = command.map(give_terminal);
        Self { command, code, terminated: HashSet::new(), killed: false }
    }

    /// The command's exit code once it has exited, and whether any process is left.
    pub fn reap(&mut self) -> (Option<u8>, bool) {
        let any_left = reap(|pid, code| self.code = self.command.take_if(|it| *it == pid).map(|_| code).or(self.code));
        (self.code, any_left)
    }

    /// Passes a signal to the command alone, which is who would have got it without `belay run`.
    pub fn forward(&self, signal: Signal) {
        if let Some(command) = self.command.filter(|_| signal != Signal::SIGCHLD) {
            let _ = kill(command, signal);
        }
    }

    /// Asks every process to end. The command's group is signalled as one, so that no fork in it slips through.
    pub fn terminate(&mut self) {
        let in_group = descendants().into_iter().filter(|pid| getpgid(Some(*pid)).ok() == self.command);
        self.terminated.extend(in_group.collect::<Vec<_>>());
        if let Some(group) = self.command {
            let _ = killpg(group, Signal::SIGTERM).and_then(|()| killpg(group, Signal::SIGCONT));
        }
        self.terminate_the_rest();
    }

    /// Asks those to end that have not been asked yet.
    pub fn terminate_the_rest(&mut self) {
        for pid in descendants().into_iter().filter(|pid| self.terminated.insert(*pid)) {
            let _ = kill(pid, Signal::SIGTERM).and_then(|()| kill(pid, Signal::SIGCONT));
        }
    }

    /// True the first time.
    pub fn kill(&mut self) -> bool {
        for pid in descendants() {
            let _ = kill(pid, Signal::SIGKILL);
        }
        !std::mem::replace(&mut self.killed, true)
    }
}

impl Drop for ProcessTree {
    fn drop(&mut self) {
        let _ = give_terminal(getpgrp());
    }
}

/// Under `tty: true`, a program outside the foreground group would be stopped at its first use of the terminal.
fn give_terminal(group: Pid) -> nix::Result<()> {
    // This process may be in the background itself.
    let held = SigSet::from(Signal::SIGTTOU);
    held.thread_block()?;
    let given = tcsetpgrp(std::io::stdin(), group);
    held.thread_unblock()?;
    // It may have been quicker than this.
    given.and_then(|()| killpg(group, Signal::SIGCONT))
}

/// Replaces each `$(NAME)` that `values` has. The kubelet has done the same for the container's own variables, and
/// has left the others as they were.
fn expand(word: &str, values: &HashMap<&str, &str>) -> String {
    let mut parts = word.split("$(");
    let mut expanded = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let known = part.split_once(')').and_then(|(name, rest)| Some([*values.get(name)?, rest]));
        expanded.extend(known.unwrap_or(["$(", part]));
    }
    expanded
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_names_expand_and_a_value_stays_text() {
        let values = HashMap::from([("A", "$(B)"), ("B", "2")]);
        assert_eq!(expand("$(A):$(B) $(date) $B $($(B)) $(B", &values), "$(B):2 $(date) $B $(2) $(B");
    }
}
