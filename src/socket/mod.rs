//! The local socket: its server, its client, and who is calling.

mod caller;
mod client;
mod limits;
mod routes;
mod server;
mod table_stream;
#[cfg(test)]
mod tests;

pub use client::Client;
pub use server::serve;
pub use table_stream::{SocketRoute, TableStream};

/// Where the agent listens unless told otherwise.
pub const DEFAULT_SOCKET: &str = "/run/belay/belay.sock";
