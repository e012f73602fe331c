//! Groups of pods: who belongs, who is missing, and when they may start.
//!
//! A `call` becomes a `spec`, which names a group. The `group` watches the API and turns what it sees into a `state`.
//! The `barrier` evaluates that state for one caller, and the call acts on the outcome, with `pod_setup` for the
//! caller's own NICs. `spec`, `state` and `barrier` are pure.

mod barrier;
mod call;
mod explain;
pub mod files;
mod group;
mod local_groups;
mod member;
mod pod_setup;
mod request;
mod selector;
mod spec;
mod state;
mod table;
#[cfg(test)]
mod tests;

pub use call::{Call, Peers};
pub use local_groups::{GroupStatus, Groups};
pub use request::{CallError, CallEvent, ErrorCode, GroupRequest};
pub use table::{Peer, Table};

/// The most ranks that a group may have.
pub const MAX_GROUP_SIZE: u32 = 10_000;
