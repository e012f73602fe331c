//! Groups of pods: who belongs, who is missing, and when they may start.
//!
//! A call becomes a `spec::Spec`, which names a group. The `group` watches the API and turns what it sees into a
//! `roster`. The `barrier` judges a roster for one caller, and `call` acts on the verdict. `frameworks`, `spec`,
//! `roster` and `barrier` are pure.

mod barrier;
mod call;
mod enrol;
mod explain;
pub mod files;
mod group;
mod local;
mod member;
mod request;
mod roster;
mod selector;
mod spec;
mod table;
#[cfg(test)]
mod tests;

pub use call::{Call, Peers};
pub use local::{GroupStatus, Groups};
pub use request::{Code, Event, Refusal, Request};
pub use table::{Peer, Table};

/// The most ranks that a group may have.
pub const MAX_GROUP_SIZE: u32 = 10_000;
