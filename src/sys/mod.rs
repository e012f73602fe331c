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
