//! The children of this process, and theirs.

use std::collections::HashMap;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::errno::Errno;
use nix::libc;
use nix::unistd::Pid;

/// Reaps one child that has exited, if there is one, and gives its exit code as a shell would.
pub fn reap_one() -> nix::Result<Option<(Pid, u8)>> {
    let mut status = 0;
    // SAFETY: `status` outlives the call. nix's own wrapper would lose a child that a real-time signal has ended.
    let pid = Errno::result(unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) })?;
    let status = ExitStatus::from_raw(status);
    let code = status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or_default();
    Ok((pid > 0).then(|| (Pid::from_raw(pid), code as u8)))
}

/// Every process that descends from this one, parents before their children.
pub fn descendants() -> Vec<Pid> {
    let family = |entry: std::fs::DirEntry| {
        let pid: i32 = entry.file_name().to_str()?.parse().ok()?;
        let stat = std::fs::read(entry.path().join("stat")).ok()?;
        let parent: i32 = String::from_utf8_lossy(&stat).rsplit_once(')')?.1.split_whitespace().nth(1)?.parse().ok()?;
        Some((Pid::from_raw(parent), Pid::from_raw(pid)))
    };
    let mut children: HashMap<Pid, Vec<Pid>> = HashMap::new();
    for (parent, child) in std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(family) {
        children.entry(parent).or_default().push(child);
    }
    let (mut found, mut next) = (children.remove(&Pid::this()).unwrap_or_default(), 0);
    while let Some(pid) = found.get(next) {
        found.extend(children.remove(pid).unwrap_or_default());
        next += 1;
    }
    found
}
