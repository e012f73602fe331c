//! Makes sure that the NICs which held a sandbox's claimed addresses are gone.
//!
//! A namespace can outlive its pod by minutes, as for a TCP connection with data to send. Its NICs answer until then.

use std::time::{Duration, Instant};

use netlink_packet_route::RouteNetlinkMessage as Request;
use netlink_packet_route::link::LinkAttribute;
use nix::errno::Errno;
use rtnetlink::LinkUnspec;

use super::configure::open_netlink;
use super::monitor::{assign_nsid, nsids};
use super::netlink::{Netlink, NetlinkError};
use super::observe::Link;
use super::sandbox::{lock, off_thread};
use super::{Fault, NicError, Sandbox};
use crate::sys::netns::Netns;

const POLL: Duration = Duration::from_millis(5);
const CLEANUP_DEADLINE: Duration = Duration::from_secs(30);

/// Deletes the NICs on claimed planes of the sandbox with this ID. When it returns `Ok`, none is left.
///
/// It needs no process in the sandbox, and nothing that an earlier agent knew.
pub async fn remove_claimed(sandbox: &str) -> Result<(), NicError> {
    let (lock, sandbox) = (lock(Sandbox::inode_in(sandbox).unwrap_or(0)).await, sandbox.to_owned());
    off_thread(move || {
        let failed = |error| Fault::NotYet.because(format!("cannot remove the NICs of a pod that has ended: {error}"));
        let deleted = delete_links(&mut open_netlink()?, &sandbox).map_err(failed)?;
        drop(lock);
        if deleted { Ok(()) } else { await_cleanup() }
    })
    .await
}

/// Whether it found them in a namespace that still lives, and deleted them all.
fn delete_links(node: &mut Netlink, sandbox: &str) -> Result<bool, NetlinkError> {
    // The kernel says EINVAL of a namespace that nothing refers to any more.
    let has_ended = |error: &NetlinkError| matches!(error.errno(), Errno::EINVAL | Errno::ENODEV);
    for nsid in nsids(node)? {
        let mut links = match Link::all_in(node, nsid) {
            Err(error) if has_ended(&error) => continue,
            links => links?,
        };
        links.retain(|link| link.ours && link.alias == sandbox);
        if links.is_empty() {
            continue;
        }
        let mut deleted = true;
        for link in links {
            let link = LinkUnspec::new_with_index(link.index).append_extra_attribute(LinkAttribute::IfNetnsId(nsid));
            match node.change(Request::DelLink(link.build())) {
                Err(error) if has_ended(&error) => deleted = false,
                result => result?,
            }
        }
        return Ok(deleted);
    }
    Ok(false)
}

/// Returns once every namespace that has ended so far has lost its links. The calling thread leaves its namespace.
///
/// The kernel takes namespaces apart in batches, one at a time, and takes their nsids away at the start of each. So
/// when two namespaces that end one after the other have lost their nsids, the batch of the first is over.
fn await_cleanup() -> Result<(), NicError> {
    let new_namespace = || Netns::enter_new().map_err(NicError::kernel("make a network namespace"));
    let (observer, started) = (new_namespace()?, Instant::now());
    let mut netlink = open_netlink()?;
    for _ in 0..2 {
        assign_nsid(&mut netlink, &new_namespace()?)?;
        observer.enter().map_err(NicError::kernel("leave a network namespace"))?;
        while !nsids(&mut netlink).is_ok_and(|left| left.is_empty()) {
            if started.elapsed() > CLEANUP_DEADLINE {
                return Err(
                    Fault::NotYet.because("the kernel is still taking apart the network of a pod that has ended")
                );
            }
            std::thread::sleep(POLL);
        }
    }
    Ok(())
}
