//! sysfs as the calling thread's network namespace has it. `/sys` shows the devices of whichever namespace mounted it.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::path::PathBuf;
use std::ptr::null;

use nix::errno::Errno;
use nix::libc::{self, c_char, c_long, c_uint};

const CLOEXEC: c_uint = 1;
const FSCONFIG_CMD_CREATE: c_uint = 6;
const MOUNT_ATTR_RDONLY: c_uint = 1;

/// A read-only mount that is in no mount namespace, and ends with this. Dropping it takes milliseconds.
pub struct Sysfs(OwnedFd);

impl Sysfs {
    /// Linux has these calls from 5.2.
    pub fn mount() -> io::Result<Self> {
        // SAFETY: the name is a C string, and the call returns a new descriptor.
        let context = unsafe { owned(libc::syscall(libc::SYS_fsopen, c"sysfs".as_ptr(), CLOEXEC))? };
        let (context, none) = (context.as_raw_fd(), null::<c_char>());
        // SAFETY: this command reads neither a key nor a value.
        Errno::result(unsafe { libc::syscall(libc::SYS_fsconfig, context, FSCONFIG_CMD_CREATE, none, none, 0) })?;
        // SAFETY: the call takes only numbers, and returns a new descriptor.
        unsafe { owned(libc::syscall(libc::SYS_fsmount, context, CLOEXEC, MOUNT_ATTR_RDONLY)).map(Self) }
    }

    /// What to use in place of `/sys`.
    pub fn root(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}

/// # Safety
/// `result` is an error, or a descriptor that nothing else owns.
unsafe fn owned(result: c_long) -> io::Result<OwnedFd> {
    let descriptor = Errno::result(result)? as RawFd;
    // SAFETY: the caller vouches for it.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
}
