//! The code behind the `belay` and `belay-keeper` binaries.
//!
//! This library is internal to those binaries and their tests. It has no stable interface: program
//! against the commands, the socket and the output files. `ARCHITECTURE.md` maps the modules.

pub mod api;
mod aside;
pub mod checkup;
pub mod cli;
pub mod cluster;
pub mod config;
pub mod context;
pub mod fencing;
pub mod health;
pub mod keeper;
pub mod logging;
pub mod nic;
pub mod peers;
pub mod protocol;
pub mod sys;
mod words;
