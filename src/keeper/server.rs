//! The keeper's end of the control socket. No client can make it wait.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use nix::sys::socket::{getsockopt, sockopt};
use socket2::{Domain, SockAddr, Socket, Type};

use super::control::{receive, socket_in};
use crate::protocol::control::{Reply, Request};

const MOST_CLIENTS: usize = 8;

pub struct Server {
    listener: Socket,
    /// Least recently served first.
    clients: Vec<Socket>,
}

/// A client that waits for its reply.
pub struct Caller(Socket);

impl Server {
    /// The caller holds the keeper's lock, so a socket that is there already is a dead keeper's.
    pub fn bind(dir: &Path) -> io::Result<Self> {
        let path = socket_in(dir);
        let _ = std::fs::remove_file(&path);
        let listener = Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)?;
        listener.bind(&SockAddr::unix(&path)?)?;
        listener.listen(MOST_CLIENTS as i32)?;
        Ok(Self { listener, clients: Vec::new() })
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.clients.iter().chain([&self.listener]).map(AsFd::as_fd)
    }

    /// One waiting request, if there is any. A client that sends anything else is dropped.
    pub fn next(&mut self) -> Option<(Caller, Request)> {
        if let Ok((client, _)) = self.listener.accept() {
            let same_user = getsockopt(&client, sockopt::PeerCredentials)
                .is_ok_and(|peer| peer.uid() == nix::unistd::geteuid().as_raw());
            if same_user && client.set_nonblocking(true).is_ok() {
                self.clients.drain(..(self.clients.len() + 1).saturating_sub(MOST_CLIENTS));
                self.clients.push(client);
            }
        }
        let mut index = 0;
        while index < self.clients.len() {
            match receive(&self.clients[index]) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => index += 1,
                packet => {
                    let client = self.clients.remove(index);
                    if let Some(request) = packet.ok().and_then(|packet| serde_json::from_slice(&packet).ok()) {
                        return Some((Caller(client), request));
                    }
                }
            }
        }
        None
    }

    pub fn reply(&mut self, Caller(client): Caller, reply: &Reply) {
        let sent = serde_json::to_vec(reply)
            .is_ok_and(|bytes| client.send_with_flags(&bytes, nix::libc::MSG_NOSIGNAL).is_ok());
        if sent {
            self.clients.push(client);
        }
    }
}
