//! The process at the other end of a Unix socket, pinned against PID reuse.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{getsockopt, sockopt};
use nix::sys::stat::Mode;

/// The ioctl that gives a socket's network namespace.
const SIOCGSKNS: libc::Ioctl = 0x894c;
/// The ioctl that gives the user namespace that owns another namespace.
const NS_GET_USERNS: libc::Ioctl = 0xb701;
/// The ioctl that gives a user namespace's parent.
const NS_GET_PARENT: libc::Ioctl = 0xb702;
/// The flag in `/proc/PID/stat` of a task that has begun to exit.
const PF_EXITING: u64 = 0x4;

/// One process. Its `/proc` folder is held open, and goes dead with it, whoever gets its PID next.
#[derive(Debug)]
pub struct Process {
    /// Its PID, as this process sees it.
    pub pid: u32,
    /// Its effective user when it connected.
    pub uid: u32,
    folder: File,
}

impl Process {
    /// The process that connected `socket`.
    pub fn peer_of(socket: BorrowedFd<'_>) -> io::Result<Self> {
        let credentials = getsockopt(&socket, sockopt::PeerCredentials)?;
        let pid = u32::try_from(credentials.pid()).ok().filter(|pid| *pid > 0);
        let pid = pid.ok_or_else(|| io::Error::other("it is outside the agent's PID namespace; set hostPID"))?;
        let process = Self { pid, uid: credentials.uid(), folder: File::open(format!("/proc/{pid}"))? };
        // The PID could have changed hands between the connect and that open.
        let same = match getsockopt(&socket, sockopt::PeerPidfd) {
            Ok(pidfd) => poll(&mut [PollFd::new(pidfd.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO)? == 0,
            Err(Errno::ENOPROTOOPT) => process.shares_network_with(socket)?,
            Err(error) => return Err(error.into()),
        };
        if same { Ok(process) } else { Err(exited()) }
    }

    /// The process that has `pid` now.
    pub fn with_pid(pid: u32) -> io::Result<Self> {
        let folder = File::open(format!("/proc/{pid}"))?;
        Ok(Self { pid, uid: folder.metadata()?.uid(), folder })
    }

    /// Its `/proc/PID/cgroup`.
    pub fn cgroups(&self) -> io::Result<String> {
        let cgroups = self.read("cgroup")?;
        // Cgroup v1 shows an exiting task at the root, where it would pass for one of the node's own.
        self.check_running()?;
        Ok(cgroups)
    }

    /// Fails if it has begun to exit. If not, its PID has meant this process all along.
    pub fn check_running(&self) -> io::Result<()> {
        let stat = self.read("stat")?;
        let after_name = stat.rsplit_once(')').map_or("", |(_, rest)| rest);
        match after_name.split_whitespace().nth(6).and_then(|flags| flags.parse::<u64>().ok()) {
            Some(flags) if flags & PF_EXITING == 0 => Ok(()),
            _ => Err(exited()),
        }
    }

    /// Whether it is known to have begun to exit. A lack of memory or of descriptors here says nothing of that.
    pub fn has_exited(&self) -> bool {
        let is_gone =
            |error: io::Error| error.kind() == io::ErrorKind::NotFound || error.raw_os_error() == Some(libc::ESRCH);
        self.check_running().is_err_and(is_gone)
    }

    /// Whether its network namespace belongs to a user namespace other than ours, whose root rules every NIC in it.
    /// With `own_users`, a child of ours is not foreign: that is its pod's, and any that it makes lie deeper.
    /// Fails if it has begun to exit.
    pub fn has_foreign_network(&self, own_users: bool) -> io::Result<bool> {
        let ours = std::fs::metadata("/proc/self/ns/user")?.ino();
        let mut owner = related_namespace(self.open("ns/net")?.as_fd(), NS_GET_USERNS)?;
        if own_users && owner.metadata()?.ino() != ours {
            owner = related_namespace(owner.as_fd(), NS_GET_PARENT)?;
        }
        self.check_running()?;
        Ok(owner.metadata()?.ino() != ours)
    }

    /// The check for kernels before 6.5, which keep no pidfd for a peer. An accepted socket lives in the network
    /// namespace of whoever connected, so only a process in that same namespace could be mistaken for the caller.
    fn shares_network_with(&self, socket: BorrowedFd<'_>) -> io::Result<bool> {
        Ok(related_namespace(socket, SIOCGSKNS)?.metadata()?.ino() == self.open("ns/net")?.metadata()?.ino())
    }

    fn open(&self, name: &str) -> io::Result<File> {
        Ok(openat(&self.folder, name, OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty())?.into())
    }

    fn read(&self, name: &str) -> io::Result<String> {
        let mut bytes = Vec::new();
        self.open(name)?.read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}

fn related_namespace(fd: BorrowedFd<'_>, request: libc::Ioctl) -> io::Result<File> {
    // SAFETY: these requests take no argument, and return a new descriptor that nothing else owns.
    unsafe { Ok(OwnedFd::from_raw_fd(Errno::result(libc::ioctl(fd.as_raw_fd(), request))?).into()) }
}

fn exited() -> io::Error {
    io::Error::new(io::ErrorKind::NotFound, "it has exited")
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use nix::sys::wait::{Id, WaitPidFlag, waitid};

    use super::*;

    #[test]
    #[ignore = "needs root: run by make test"]
    fn a_live_peer_is_found_by_either_check() {
        let (ours, _theirs) = UnixStream::pair().unwrap();
        let process = Process::peer_of(ours.as_fd()).unwrap();
        assert_eq!(process.pid, std::process::id());
        assert_eq!(process.cgroups().unwrap(), std::fs::read_to_string("/proc/self/cgroup").unwrap());
        assert!(process.shares_network_with(ours.as_fd()).unwrap());
        assert!(!process.has_foreign_network(false).unwrap() && !process.has_foreign_network(true).unwrap());
    }

    #[test]
    #[ignore = "needs root: run by make test"]
    fn a_pod_with_its_own_users_may_be_one_user_namespace_down_and_no_further() {
        use std::process::{Command, Stdio};
        for (nested, foreign) in [("", false), ("unshare -Urn", true)] {
            let mut shell = Command::new("sh");
            shell.args(["-c", &format!("exec unshare -Urn {nested} sh -c 'echo; exec cat'")]);
            let mut child = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
            child.stdout.as_mut().unwrap().read_exact(&mut [0]).expect("unshare can make user namespaces");
            let process = Process::with_pid(child.id()).unwrap();
            assert!(process.has_foreign_network(false).unwrap());
            assert_eq!(process.has_foreign_network(true).unwrap(), foreign);
            child.wait().unwrap();
        }
    }

    #[test]
    fn a_zombie_and_a_reaped_process_have_no_cgroup() {
        let mut child = std::process::Command::new("true").spawn().unwrap();
        let folder = File::open(format!("/proc/{}", child.id())).unwrap();
        let process = Process { pid: child.id(), uid: 0, folder };
        let pid = nix::unistd::Pid::from_raw(child.id().try_into().unwrap());
        waitid(Id::Pid(pid), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT).unwrap();
        assert_eq!(process.cgroups().unwrap_err().to_string(), "it has exited");
        assert!(process.has_exited());
        child.wait().unwrap();
        assert!(process.cgroups().is_err() && process.has_exited());
    }
}
