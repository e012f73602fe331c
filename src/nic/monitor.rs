//! Netlink notifications that a network namespace has changed, as `ip monitor all-nsid` gets them.
//!
//! A socket in a pod's namespace would keep that alive. So these sockets are the node's, and one of them asks for the
//! notifications of every namespace to which the node has given an nsid.

use std::collections::BTreeSet;
use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use netlink_packet_route::RouteNetlinkMessage as Request;
use netlink_packet_route::nsid::{NsidAttribute, NsidMessage};
use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use rtnetlink::packet_core::Parseable;
use rtnetlink::sys::{Socket, protocols::NETLINK_ROUTE};
use tokio::io::Interest;
use tokio::net::UnixDatagram;

use super::configure::open_netlink;
use super::netlink::{Netlink, NetlinkError};
use super::sandbox::off_thread;
use super::{Fault, NicError, Sandbox};
use crate::sys::netns::Netns;

const LINKS: [u32; 3] = [libc::RTNLGRP_LINK, libc::RTNLGRP_IPV4_IFADDR, libc::RTNLGRP_IPV6_IFADDR];
const ROUTING: [u32; 4] =
    [libc::RTNLGRP_IPV4_ROUTE, libc::RTNLGRP_IPV6_ROUTE, libc::RTNLGRP_IPV4_RULE, libc::RTNLGRP_IPV6_RULE];
/// The most notifications that are read before other tasks get the thread.
const BATCH: usize = 256;

/// A subscription to changes. It keeps no pod's namespace alive.
pub struct NetlinkMonitor(
    // A netlink socket. This type only serves to wait on it.
    UnixDatagram,
);

/// The network namespace in which something has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NetnsId {
    /// In the node's namespace.
    Node,
    /// In the namespace that has this nsid on the node.
    Pod(i32),
    /// Notifications were lost, so it could be anywhere.
    Unknown,
}

impl NetlinkMonitor {
    /// Follows the node's links and addresses.
    pub async fn of_node() -> Result<Self, NicError> {
        Self::open(false).await
    }

    /// Follows links, addresses, routes and rules: the node's, and those of each pod that [`NetnsId::of`] has seen.
    pub async fn of_pods() -> Result<Self, NicError> {
        Self::open(true).await
    }

    async fn open(pods: bool) -> Result<Self, NicError> {
        let open = move || -> io::Result<OwnedFd> {
            let mut socket = Socket::new(NETLINK_ROUTE)?;
            socket.bind_auto()?;
            socket.set_non_blocking(true)?;
            if pods {
                socket.set_listen_all_namespaces(true)?;
                ROUTING.iter().try_for_each(|group| socket.add_membership(*group))?;
            }
            LINKS.iter().try_for_each(|group| socket.add_membership(*group))?;
            socket.as_fd().try_clone_to_owned()
        };
        let what = if pods { "follow changes to pods' NICs (it takes CAP_NET_BROADCAST)" } else { "follow links" };
        let socket = off_thread(move || open().map_err(NicError::kernel(what))).await?;
        UnixDatagram::from_std(socket.into()).map(Self).map_err(NicError::kernel(what))
    }

    /// Waits for changes, and says where they were. Safe to cancel.
    pub async fn next(&mut self) -> Result<BTreeSet<NetnsId>, NicError> {
        let mut changed = BTreeSet::new();
        while changed.is_empty() {
            self.0.readable().await.map_err(NicError::kernel("wait for the kernel's notices"))?;
            for _ in 0..BATCH {
                match self.0.try_io(Interest::READABLE, || receive(&self.0)) {
                    Ok(netns) => changed.insert(netns),
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                    Err(error) => return Err(NicError::kernel("read the kernel's notices")(error)),
                };
            }
        }
        Ok(changed)
    }
}

impl NetnsId {
    /// What [`NetlinkMonitor`] calls this sandbox, for as long as it lives. Gives it an nsid if it has none.
    pub async fn of(sandbox: &Sandbox) -> Result<Self, NicError> {
        if sandbox.is_host() {
            return Ok(Self::Node);
        }
        let sandbox = sandbox.clone();
        off_thread(move || Self::assign(&mut open_netlink()?, &sandbox)).await
    }

    /// The same, with a socket in the node's namespace.
    pub(super) fn assign(node: &mut Netlink, sandbox: &Sandbox) -> Result<Self, NicError> {
        assign_nsid(node, sandbox.netns()).map(Self::Pod)
    }
}

/// The nsid that `netns` has in the namespace of `netlink`, which gives it one if it has none.
pub(super) fn assign_nsid(netlink: &mut Netlink, netns: &Netns) -> Result<i32, NicError> {
    let mut named = NsidMessage::default();
    named.attributes.push(NsidAttribute::Fd(netns.as_fd().as_raw_fd().cast_unsigned()));
    let mut any_number = named.clone();
    any_number.attributes.push(NsidAttribute::Id(-1));
    let found = match netlink.change(Request::NewNsId(any_number)) {
        Err(error) if error.errno() != Errno::EEXIST => Err(error),
        _ => netlink.get(Request::GetNsId(named), number),
    };
    let failed = |cause: String| Fault::Kernel.because(format!("cannot number the pod's namespace: {cause}"));
    found.map_err(|it| failed(it.to_string()))?.ok_or_else(|| failed("no answer".into()))
}

/// Every nsid that the namespace of `netlink` has given out.
///
/// The kernel resumes this dump by a count, so it silently skips one if another ends meanwhile. The next dump differs then.
pub(super) fn nsids(netlink: &mut Netlink) -> Result<Vec<i32>, NetlinkError> {
    let mut dump = || netlink.list(Request::GetNsId(NsidMessage::default()), number);
    let mut last = dump()?;
    loop {
        let next = dump()?;
        if next == last {
            return Ok(next);
        }
        last = next;
    }
}

fn number(payload: &[u8]) -> Option<i32> {
    NsidMessage::parse(payload).ok()?.attributes.into_iter().find_map(|attribute| match attribute {
        NsidAttribute::Id(id) if id >= 0 => Some(id),
        _ => None,
    })
}

/// Takes one notification off the socket. Only its origin counts, because the state is read afresh.
fn receive(socket: &UnixDatagram) -> io::Result<NetnsId> {
    let (mut header, mut control) = ([0; 16], nix::cmsg_space!(i32));
    let mut buffers = [IoSliceMut::new(&mut header)];
    let message = match recvmsg::<()>(socket.as_raw_fd(), &mut buffers, Some(&mut control), MsgFlags::empty()) {
        Err(Errno::ENOBUFS | Errno::EINTR) => return Ok(NetnsId::Unknown),
        result => result?,
    };
    let number = message.cmsgs()?.find_map(|message| match message {
        ControlMessageOwned::Unknown(it) if it.cmsg_header.cmsg_type == libc::NETLINK_LISTEN_ALL_NSID => {
            it.data_bytes.first_chunk().copied().map(i32::from_ne_bytes)
        }
        _ => None,
    });
    Ok(number.map_or(NetnsId::Node, NetnsId::Pod))
}
