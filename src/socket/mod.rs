//! The local socket: its server, its client, and who is calling.

mod agent_call;
mod caller;
mod client;
mod limits;
mod routes;
mod server;
#[cfg(test)]
mod tests;

pub use agent_call::{AgentCall, SocketRoute};
pub use client::Client;
pub use server::serve;

/// Where the agent listens unless told otherwise.
pub const DEFAULT_SOCKET: &str = "/run/belay/belay.sock";
