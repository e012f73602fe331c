//! The local socket: its server, its client, and who is calling.

mod caller;
mod client;
mod limits;
mod routes;
mod server;
#[cfg(test)]
mod tests;

pub use client::{CallError, Client, Events};
pub use server::serve;

/// Where the agent listens unless told otherwise.
pub const DEFAULT_SOCKET: &str = "/run/belay/belay.sock";
