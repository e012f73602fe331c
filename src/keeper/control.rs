//! The keeper's control socket: one JSON request in a packet, one JSON reply in a packet.

use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket, Type};
use tokio::io::Interest;
use tokio::net::UnixDatagram;

use crate::protocol::control::{Reply, Request};
use crate::sys::clock;

/// A keeper that takes longer than this is taken to be away.
const DEADLINE: Duration = Duration::from_millis(700);

/// The socket in the keeper's folder. Its name carries the version of this format.
pub fn socket_in(dir: &Path) -> PathBuf {
    dir.join("control-1.sock")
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
