//! Who is at the other end of a connection. Nothing that the caller says about that counts.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use crate::node::cgroup::{self, Origin};
use crate::peers::{CallError, ErrorCode};
use crate::sys::process::Process;

/// The process that opened a connection, and where it runs.
#[derive(Clone, Debug)]
pub struct Caller {
    pub origin: Origin,
    pub process: Arc<Process>,
}

impl Caller {
    /// Reads `/proc`, which can block.
    pub fn identify(socket: BorrowedFd<'_>) -> Result<Self, CallError> {
        let unknown =
            |why: String| ErrorCode::Forbidden.because(format!("cannot tell which process is calling: {why}"));
        let read = || {
            let process = Process::peer_of(socket)?;
            std::io::Result::Ok((process.cgroups()?, std::fs::read_to_string("/proc/self/cgroup")?, process))
        };
        let (theirs, ours, process) = read().map_err(|error| unknown(error.to_string()))?;
        Ok(Self { origin: cgroup::origin(&theirs, &ours).map_err(unknown)?, process: Arc::new(process) })
    }

    /// The UID of the caller's pod.
    pub fn pod(&self) -> Result<&str, CallError> {
        match &self.origin {
            Origin::Pod(uid) => Ok(uid),
            Origin::StaticPod(_) => Err(ErrorCode::Forbidden.because("a static pod cannot be part of a group")),
            Origin::Node => {
                Err(ErrorCode::Forbidden.because("the caller is not in a workload's pod, so it has no peers"))
            }
        }
    }

    /// Refuses all but root on the node or in the agent's pod, because one namespace must learn nothing of another.
    pub fn check_operator(&self) -> Result<(), CallError> {
        match (&self.origin, self.process.uid) {
            (Origin::Node, 0) => Ok(()),
            _ => Err(ErrorCode::Forbidden.because("only root on the node, or in the agent's own pod, may ask this")),
        }
    }
}
