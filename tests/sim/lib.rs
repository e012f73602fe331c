//! The fencing protocol and claimed addresses on virtual time, under a separate checker. See `docs/simulator.md`.

// Compiled in, so that they are optimised with the simulator and need no Kubernetes client.
#[path = "../../src/claims/mod.rs"]
pub mod claims;
#[path = "../../src/protocol/mod.rs"]
pub mod protocol;
#[path = "../../src/text.rs"]
mod text;

pub mod addresses;
pub mod check;
pub mod config;
pub mod fleet;
mod plan;
#[cfg(test)]
mod scenarios;
pub mod seed;
#[cfg(test)]
mod tests;
pub mod world;
