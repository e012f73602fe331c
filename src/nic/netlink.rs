//! A blocking rtnetlink socket. It stays in the namespace in which it was opened.

use std::io;

use netlink_packet_route::RouteNetlinkMessage;
use rtnetlink::packet_core::{
    NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_EXCL, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR,
    NetlinkBuffer, NetlinkMessage, NlasIterator,
};
use rtnetlink::sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE};

/// A pod with `NET_ADMIN` decides how much there is to list.
const MAX_OBJECTS: usize = 100_000;

pub(super) struct Netlink {
    socket: Socket,
    sequence: u32,
    buffer: Vec<u8>,
}

/// An error from the kernel, with its own explanation if it gave one.
#[derive(Debug, thiserror::Error)]
#[error("{error}{reason}")]
pub(super) struct NetlinkError {
    error: io::Error,
    reason: String,
}

impl NetlinkError {
    pub fn errno(&self) -> nix::Error {
        nix::Error::from_raw(self.error.raw_os_error().unwrap_or_default())
    }
}

impl From<io::Error> for NetlinkError {
    fn from(error: io::Error) -> Self {
        Self { error, reason: String::new() }
    }
}

impl Netlink {
    pub fn open() -> io::Result<Self> {
        let socket = Socket::new(NETLINK_ROUTE)?;
        socket.connect(&SocketAddr::new(0, 0))?;
        socket.set_cap_ack(true)?;
        socket.set_ext_ack(true)?;
        Ok(Self { socket, sequence: 0, buffer: Vec::with_capacity(64 << 10) })
    }

    /// Adds an object that must not exist yet.
    pub fn create(&mut self, request: RouteNetlinkMessage) -> Result<(), NetlinkError> {
        self.exchange(request, NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL, |_| None::<()>).map(drop)
    }

    /// Changes or deletes an object.
    pub fn change(&mut self, request: RouteNetlinkMessage) -> Result<(), NetlinkError> {
        self.get(request, |_| None::<()>).map(drop)
    }

    /// Fetches one object.
    pub fn get<T>(
        &mut self,
        request: RouteNetlinkMessage,
        parse: fn(&[u8]) -> Option<T>,
    ) -> Result<Option<T>, NetlinkError> {
        Ok(self.exchange(request, NLM_F_ACK, parse)?.0.pop())
    }

    /// Lists objects, and starts again if they changed meanwhile. Those that `parse` passes over are left out.
    pub fn list<T>(
        &mut self,
        request: RouteNetlinkMessage,
        parse: fn(&[u8]) -> Option<T>,
    ) -> Result<Vec<T>, NetlinkError> {
        for _ in 0..10 {
            if let (objects, false) = self.exchange(request.clone(), NLM_F_DUMP, parse)? {
                return Ok(objects);
            }
        }
        Err(io::Error::from(nix::Error::EAGAIN).into())
    }

    /// Returns the answers, and whether the kernel marked them as inconsistent.
    fn exchange<T>(
        &mut self,
        request: RouteNetlinkMessage,
        flags: u16,
        parse: fn(&[u8]) -> Option<T>,
    ) -> Result<(Vec<T>, bool), NetlinkError> {
        self.sequence += 1;
        let mut message = NetlinkMessage::from(request);
        message.header.flags = NLM_F_REQUEST | flags;
        message.header.sequence_number = self.sequence;
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);
        self.socket.send(&bytes, 0)?;

        let (mut objects, mut interrupted) = (Vec::new(), false);
        while objects.len() <= MAX_OBJECTS {
            self.buffer.clear();
            match self.socket.recv(&mut self.buffer, 0) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => result?,
            };
            let mut rest = self.buffer.as_slice();
            while !rest.is_empty() {
                let reply = NetlinkBuffer::new_checked(rest).map_err(io::Error::other)?;
                rest = rest.get((reply.length() as usize).next_multiple_of(4)..).unwrap_or_default();
                interrupted |= reply.flags() & NLM_F_DUMP_INTR != 0;
                match reply.message_type() {
                    _ if reply.sequence_number() != self.sequence => {}
                    NLMSG_DONE | NLMSG_ERROR => return outcome(reply.payload()).map(|()| (objects, interrupted)),
                    _ => objects.extend(parse(reply.payload())),
                }
            }
        }
        Err(io::Error::other(format!("there are over {MAX_OBJECTS} of them")).into())
    }
}

/// Reads an error number, the request's header, and attributes of which the first kind is an explanation.
fn outcome(payload: &[u8]) -> Result<(), NetlinkError> {
    let code = payload.first_chunk().map_or(0, |code| i32::from_ne_bytes(*code));
    if code >= 0 {
        return Ok(());
    }
    let reason = attributes(payload.get(20..).unwrap_or_default()).find(|(kind, _)| *kind == 1);
    let reason = reason.map(|(_, reason)| format!(": {}", text(reason))).unwrap_or_default();
    Err(NetlinkError { error: io::Error::from_raw_os_error(code.saturating_neg()), reason })
}

/// The kind and value of each attribute in `bytes`.
pub(super) fn attributes(bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    NlasIterator::new(bytes).map_while(Result::ok).filter_map(|attribute| {
        let (kind, length) = (attribute.kind(), usize::from(attribute.length()));
        Some((kind, attribute.into_inner().get(4..length)?))
    })
}

/// An attribute's value as text.
pub(super) fn text(value: &[u8]) -> String {
    String::from_utf8_lossy(value).trim_end_matches('\0').into()
}
