//! The fencing protocol on virtual time, under a separate checker. `docs/simulator.md` explains it.

// Compiled in, so that it is optimised with the simulator and needs no Kubernetes client.
#[path = "../../src/protocol/mod.rs"]
pub mod protocol;

pub mod check;
pub mod fleet;
mod plan;
#[cfg(test)]
mod scenarios;
pub mod seed;
#[cfg(test)]
mod tests;
pub mod world;
