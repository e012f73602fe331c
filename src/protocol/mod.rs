//! The fencing protocol, with no socket, clock, device or API client of its own.
//!
//! [`keeper::Keeper`] is a state machine: it takes the time and an input, and says what to do.
//! [`agent::Agent`] is a set of procedures that reach the outside only through [`agent::World`].
//! The binaries and the simulator run the same code. Comments cite the rules of `docs/protocol.md`.
//!
//! Nothing here imports from the rest of the crate.

pub mod agent;
pub mod budget;
pub mod choice;
pub mod command;
pub mod event;
pub mod guardians;
pub mod ids;
pub mod keeper;
pub mod message;
pub mod node;
pub mod proof;
pub mod record;
pub mod request;
pub mod time;
pub mod unarmed;
pub mod wire;

/// The version of the rules, the Lease record and the packets. An agent leaves a ward of any other
/// version alone (rule 11).
pub const VERSION: u8 = 1;
