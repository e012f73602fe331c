//! Thin, safe wrappers over the kernel. The only module that may contain unsafe code.
#![allow(unsafe_code)]

pub mod children;
pub mod clock;
pub mod host;
pub mod netns;
pub mod priority;
pub mod process;
pub mod socket;
pub mod unix_listener;
pub mod watchdog;

/// Takes a write lease, as any owner of a file may, and never gives it up.
#[cfg(test)]
pub fn lease_for_writing(file: &std::fs::File) {
    use nix::libc::{F_SETLEASE, F_SETOWN, F_WRLCK, fcntl};
    let file = std::os::fd::AsRawFd::as_raw_fd(file);
    // SAFETY: both calls take only numbers. The second spares this process the signal that asks for the lease back.
    assert_eq!(unsafe { [fcntl(file, F_SETLEASE, F_WRLCK), fcntl(file, F_SETOWN, 0)] }, [0, 0]);
}
