//! Keeping a process running when its machine is short of everything.

use std::io;

use nix::libc;
use nix::sys::mman::{MlockAllFlags, mlockall};

/// Below the kernel's own real-time threads, which deliver the packets.
const REAL_TIME_PRIORITY: i32 = 20;

/// Locks the process's pages in memory, so that a hung or busy disk cannot stall it.
pub fn lock_memory() -> io::Result<()> {
    Ok(mlockall(MlockAllFlags::MCL_CURRENT | MlockAllFlags::MCL_FUTURE)?)
}

/// Gives the calling thread real-time priority. If that is refused, it takes the best ordinary one.
pub fn run_first() -> io::Result<()> {
    // SAFETY: an all-zero `sched_param` is valid, and both calls only read their arguments.
    unsafe {
        let mut param: libc::sched_param = std::mem::zeroed();
        param.sched_priority = REAL_TIME_PRIORITY;
        if libc::sched_setscheduler(0, libc::SCHED_RR | libc::SCHED_RESET_ON_FORK, &param) == 0 {
            return Ok(());
        }
        let error = io::Error::last_os_error();
        libc::setpriority(libc::PRIO_PROCESS, 0, -20);
        Err(error)
    }
}

/// Makes the process the last that the out-of-memory killer takes.
pub fn shun_oom_killer() -> io::Result<()> {
    std::fs::write("/proc/self/oom_score_adj", "-1000")
}

/// Makes all threads share one heap. glibc would reserve one for each, and locked memory is never given back.
pub fn share_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `mallopt` only sets a parameter of the allocator.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}
