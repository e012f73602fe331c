//! The keeper's control socket: one JSON request in a packet, one JSON reply in a packet.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::io::Interest;
use tokio::net::UnixDatagram;

use crate::protocol::command::{Order, Report};
use crate::protocol::message::PacketRefusal;
use crate::protocol::wire::Key;
use crate::sys::clock;

/// A keeper that takes longer than this is taken to be away.
const DEADLINE: Duration = Duration::from_millis(700);

/// The socket in the keeper's folder. Its name carries the version of this format.
pub fn socket_in(dir: &Path) -> PathBuf {
    dir.join("control-1.sock")
}

/// What the keeper is asked.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Use this port and these keys from now on.
    Setup(Setup),
    /// An order of the protocol.
    Order(Order),
    /// Give the keys back, for an agent that has restarted in the middle of a rotation.
    Keys,
}

/// What the keeper needs to speak to others.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Setup {
    /// The UDP port, or zero before the first setup.
    pub port: u16,
    /// The keys, newest first.
    pub keys: Vec<Key>,
    /// The identity of the cluster whose Lease it keeps.
    pub cluster: Option<String>,
}

/// What the keeper answers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reply {
    /// Its state.
    pub report: Report,
    /// The port that it listens on, or why it does not.
    pub listening: Result<u16, String>,
    /// The fingerprints of its keys, newest first.
    pub fingerprints: Vec<String>,
    /// Its keys, if they were asked for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub keys: Vec<Key>,
    /// Its packets since it started.
    pub packets: Packets,
    /// The cluster of its last setup.
    pub cluster: Option<String>,
}

impl Reply {
    /// Fails if the keeper is armed for another Lease than that of `node` in `cluster`. Nothing in one Lease is
    /// ground to release it from another.
    pub fn check_owner(&self, node: &str, cluster: Option<&str>) -> Result<(), String> {
        let Some(name) = self.report.bound_to().map(|ward| &ward.name) else { return Ok(()) };
        if self.cluster.as_deref().zip(cluster).is_some_and(|(its, ours)| its != ours) {
            return Err("the keeper is armed in another cluster; restart the agent with that cluster's credentials \
                        to disarm it, or reset the machine"
                .into());
        }
        if name.as_str() != node {
            return Err(format!("the keeper is armed as node {name}; restart the agent to disarm it"));
        }
        Ok(())
    }
}

/// Counts of packets.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Packets {
    /// Sent.
    pub sent: u64,
    /// Received and acted on.
    pub accepted: u64,
    /// Received and refused, by cause.
    pub refused: BTreeMap<PacketRefusal, u64>,
}

/// A client of the keeper. It connects when it has to.
pub struct Link {
    path: PathBuf,
    connection: tokio::sync::Mutex<Option<UnixDatagram>>,
}

impl Link {
    /// A link to the keeper in `dir`.
    pub fn new(dir: &Path) -> Self {
        Self { path: socket_in(dir), connection: None.into() }
    }

    /// Asks the keeper. After an error the request may still be carried out.
    pub async fn call(&self, request: &Request) -> io::Result<Reply> {
        let exchange = async {
            let mut kept = self.connection.lock().await;
            // Taken out, so that a failed or abandoned call leaves no stale reply for the next.
            let mut reused = kept.take();
            let asked = clock::now();
            let (connection, reply) = loop {
                let fresh = reused.is_none();
                let connection = reused.take().map_or_else(|| self.connect(), Ok)?;
                match exchange(&connection, request).await {
                    Ok(reply) => break (connection, reply),
                    Err(error) if fresh => return Err(error),
                    // The keeper has restarted, or has dropped an idle client.
                    Err(_) => {}
                }
            };
            if !(asked..=clock::now()).contains(&reply.report.now) {
                return Err(io::Error::other("it has another boot clock; run both in the host's time namespace"));
            }
            *kept = Some(connection);
            Ok(reply)
        };
        let result =
            tokio::time::timeout(DEADLINE, exchange).await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
        result.map_err(|error| {
            io::Error::new(error.kind(), format!("no answer from the keeper at {}: {error}", self.path.display()))
        })
    }

    fn connect(&self) -> io::Result<UnixDatagram> {
        let socket = Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)?;
        socket.connect(&SockAddr::unix(&self.path)?)?;
        // tokio has no type for packet streams, and once connected they are used like datagrams.
        UnixDatagram::from_std(socket.into())
    }
}

async fn exchange(connection: &UnixDatagram, request: &Request) -> io::Result<Reply> {
    let request = serde_json::to_vec(request)?;
    connection.send(&request).await?;
    Ok(serde_json::from_slice(&connection.async_io(Interest::READABLE, || receive(connection)).await?)?)
}

/// Reads one whole packet. An empty one means that the other side has gone.
pub(super) fn receive(socket: &impl AsRawFd) -> io::Result<Vec<u8>> {
    use nix::sys::socket::{MsgFlags, recv};
    let socket = socket.as_raw_fd();
    let mut packet = vec![0; recv(socket, &mut [], MsgFlags::MSG_PEEK | MsgFlags::MSG_TRUNC)?];
    match recv(socket, &mut packet, MsgFlags::empty())? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(packet),
    }
}
