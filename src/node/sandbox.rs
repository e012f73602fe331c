//! Finds a pod's network namespace again, long after the process that called from it has gone.

use std::io;
use std::os::unix::fs::MetadataExt;

use crate::blocking::blocking;
use crate::cluster::pods::Pod;
use crate::nic::Sandbox;
use crate::node::cgroup::{self, Origin};
use crate::sys::process::Process;

/// A process may exit just as its namespace is opened. Then another is tried.
const TRIES: usize = 3;

/// Opens the sandbox with this ID, if a process of `pod` is in it. `hint` keeps that process's PID for the next call.
///
/// Whoever may edit the pod may choose `id`, so this checks all that the socket checks of a caller.
pub async fn find(pod: &Pod, id: &str, hint: &mut Option<u32>) -> io::Result<Option<Sandbox>> {
    let Some(inode) = Sandbox::inode_in(id) else { return Ok(None) };
    for _ in 0..TRIES {
        let (uid, first) = (pod.uid.clone(), hint.take());
        let Some(process) = blocking(move || find_process(uid, inode, first)).await? else { return Ok(None) };
        let pid = process.pid;
        let opened = Sandbox::open(pid).await;
        let user_namespace = pod.user_namespace;
        let Ok(foreign) = blocking(move || process.has_foreign_network(user_namespace)).await else { continue };
        let sandbox = opened.map_err(io::Error::other)?;
        *hint = Some(pid);
        return Ok((sandbox.id() == id && !foreign).then_some(sandbox));
    }
    Err(io::Error::other("its processes exit too fast"))
}

/// A process of the pod in the namespace with this inode: `first` if it still is one, else the lowest PID.
fn find_process(uid: String, inode: u64, first: Option<u32>) -> io::Result<Option<Process>> {
    let (ours, wanted) = (std::fs::read_to_string("/proc/self/cgroup")?, Ok(Origin::Pod(uid)));
    let check = |pid: u32| {
        std::fs::metadata(format!("/proc/{pid}/ns/net")).ok().filter(|netns| netns.ino() == inode)?;
        let process = Process::with_pid(pid).ok()?;
        (cgroup::origin(&process.cgroups().ok()?, &ours) == wanted).then_some(process)
    };
    if let Some(process) = first.and_then(check) {
        return Ok(Some(process));
    }
    let pids = std::fs::read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    Ok(pids.into_iter().find_map(check))
}
