//! Netlink for a thread with no runtime. The kernel answers a request inside the send, so a call waits only for the
//! kernel's locks. A NIC's driver can hold the lock of links for half a second.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{self, AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, sockopt};

const HEADER: usize = 16;
/// The kernel puts no more than this in one datagram of a dump.
const DATAGRAM: usize = 32 << 10;

/// A socket in the network namespace of the thread that opened it.
pub struct Netlink {
    socket: OwnedFd,
    buffer: Vec<u8>,
}

/// Messages that are sent together.
#[derive(Default)]
pub struct Messages(Vec<u8>);

/// The attributes of a message, or those inside another attribute.
#[derive(Clone, Copy, Default)]
pub struct Attributes<'a>(pub &'a [u8]);

impl Netlink {
    /// Opens a socket that also gets the notices of the multicast `groups`.
    pub fn open(protocol: SockProtocol, groups: u32) -> io::Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let socket = socket::socket(AddressFamily::Netlink, SockType::Raw, flags, protocol)?;
        socket::bind(socket.as_raw_fd(), &NetlinkAddr::new(0, groups))?;
        Ok(Self { socket, buffer: vec![0; DATAGRAM] })
    }

    /// Sends `messages`, and gives `each` the body of every answer. Fails with the first error among them, which is
    /// `Interrupted` if a dump changed while it was read.
    pub fn call(&mut self, messages: &Messages, mut each: impl FnMut(&[u8])) -> io::Result<()> {
        if messages.0.len() > DATAGRAM {
            socket::setsockopt(&self.socket, sockopt::SndBufForce, &messages.0.len())?;
        }
        socket::send(self.socket.as_raw_fd(), &messages.0, MsgFlags::empty())?;
        let mut outcome = Ok(());
        loop {
            match self.receive() {
                Ok(datagram) => outcome = outcome.and(read_answers(datagram, &mut each)),
                Err(Errno::EAGAIN) => return Ok(outcome?),
                // Answers were lost. Those that were not must still be read, or the next call would get them.
                Err(error @ (Errno::ENOBUFS | Errno::EMSGSIZE)) => outcome = outcome.and(Err(error)),
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Whether a notice has come, or may have, since the last call.
    pub fn was_notified(&mut self) -> bool {
        let more = |_: &u32| self.receive().err() != Some(Errno::EAGAIN);
        (0..1000).take_while(more).count() > 0
    }

    fn receive(&mut self) -> Result<&[u8], Errno> {
        let length = socket::recv(self.socket.as_raw_fd(), &mut self.buffer, MsgFlags::MSG_TRUNC)?;
        self.buffer.get(..length).ok_or(Errno::EMSGSIZE)
    }
}

fn read_answers(mut datagram: &[u8], each: &mut impl FnMut(&[u8])) -> Result<(), Errno> {
    while let Some(length) = u32_at(datagram, 0) {
        let body = datagram.get(HEADER..length as usize).ok_or(Errno::EBADMSG)?;
        let [kind, flags] = [4, 6].map(|at| i32::from(u16::from_ne_bytes([datagram[at], datagram[at + 1]])));
        match (kind, u32_at(body, 0).unwrap_or(0).cast_signed()) {
            _ if flags & libc::NLM_F_DUMP_INTR != 0 => return Err(Errno::EINTR),
            (libc::NLMSG_ERROR | libc::NLMSG_DONE, 0) => {}
            (libc::NLMSG_ERROR | libc::NLMSG_DONE, code) => return Err(Errno::from_raw(-code)),
            _ => each(body),
        }
        datagram = datagram.get((length as usize).next_multiple_of(4)..).unwrap_or_default();
    }
    Ok(())
}

/// The number at `offset`, in this machine's byte order.
pub fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    bytes.get(offset..)?.first_chunk().copied().map(u32::from_ne_bytes)
}

impl Messages {
    /// Adds a request: its family's own `header`, and then the attributes that `fill` adds.
    pub fn request(&mut self, kind: u16, flags: i32, header: &[u8], fill: impl FnOnce(&mut Self)) -> &mut Self {
        let start = self.0.len();
        self.0.resize(start + HEADER, 0);
        self.0.extend(header);
        fill(self);
        let (length, flags) = ((self.0.len() - start) as u32, (flags | libc::NLM_F_REQUEST) as u16);
        self.0[start..start + 4].copy_from_slice(&length.to_ne_bytes());
        self.0[start + 4..start + 6].copy_from_slice(&kind.to_ne_bytes());
        self.0[start + 6..start + 8].copy_from_slice(&flags.to_ne_bytes());
        self
    }

    /// Adds an attribute.
    pub fn bytes(&mut self, kind: u16, value: &[u8]) -> &mut Self {
        self.attribute(kind, |messages| messages.0.extend(value))
    }

    /// Adds an attribute that holds a C string.
    pub fn text(&mut self, kind: u16, value: impl AsRef<[u8]>) -> &mut Self {
        self.bytes(kind, &[value.as_ref(), &[0]].concat())
    }

    /// Adds an attribute that holds a number in network byte order.
    pub fn be32(&mut self, kind: u16, value: i32) -> &mut Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    /// Adds an attribute that holds those that `fill` adds.
    pub fn nested(&mut self, kind: u16, fill: impl FnOnce(&mut Self)) -> &mut Self {
        self.attribute(kind | libc::NLA_F_NESTED as u16, fill)
    }

    fn attribute(&mut self, kind: u16, fill: impl FnOnce(&mut Self)) -> &mut Self {
        let start = self.0.len();
        self.0.extend([[0; 2], kind.to_ne_bytes()].as_flattened());
        fill(self);
        let length = (self.0.len() - start) as u16;
        self.0[start..start + 2].copy_from_slice(&length.to_ne_bytes());
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }
}

impl<'a> Attributes<'a> {
    /// Those of a message whose family's own header has this size.
    pub fn after(header: usize, body: &'a [u8]) -> Self {
        Self(body.get(header..).unwrap_or_default())
    }

    /// The value of the first one of this kind.
    pub fn get(self, wanted: u16) -> Option<&'a [u8]> {
        self.all(wanted).next()
    }

    /// The value of each one of this kind.
    pub fn all(self, wanted: u16) -> impl Iterator<Item = &'a [u8]> {
        let mut rest = self.0;
        let each = std::iter::from_fn(move || {
            let [a, b, c, d] = *rest.first_chunk()?;
            let (length, kind) = (usize::from(u16::from_ne_bytes([a, b])), u16::from_ne_bytes([c, d]));
            let value = rest.get(4..length)?;
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            Some((i32::from(kind) & libc::NLA_TYPE_MASK, value))
        });
        each.filter(move |(kind, _)| *kind == i32::from(wanted)).map(|(_, value)| value)
    }

    /// The attributes inside one.
    pub fn inside(self, kind: u16) -> Self {
        Self(self.get(kind).unwrap_or_default())
    }

    /// A C string without its end. It is empty if there is no such attribute.
    pub fn text(self, kind: u16) -> &'a [u8] {
        self.get(kind).and_then(|text| text.split(|byte| *byte == 0).next()).unwrap_or_default()
    }

    /// A number in this machine's byte order.
    pub fn u32(self, kind: u16) -> Option<u32> {
        u32_at(self.get(kind)?, 0)
    }
}
