//! The filter that keeps the pods of different namespaces apart: one nftables table in each pod's network namespace.
//!
//! Each pod's filter drops what comes from, or goes to, a pod of another namespace, and lets the pod send only as
//! itself. It is built from the config and the kernel, never from the pod's record, which the pod's owner can edit.
//! Only the peers come from records, and a false peer opens nothing but the filters of the forger's own namespace.

mod rules;

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::sync::Arc;

use nix::libc;

use self::rules::{FilteredNic, GUARDED, OWN, PEERS};
use super::configure::open_netlink;
use super::observe::{Link, NetnsState};
use super::sandbox::off_thread;
use super::{Fault, NicError, Sandbox};
use crate::config::{AddressPool, Config, Plane, Pool};
use crate::sys::netns::Netns;
use crate::sys::nftables::{Chain, Members, Nftables, Set, Table, Verdict};

const TABLE: Table = Table { family: libc::NFPROTO_NETDEV, name: "belay-tenant", owned: false };

/// The plane addresses of the pods of one namespace.
pub type PeerAddresses = Arc<BTreeSet<IpAddr>>;

/// What [`isolate`] found and did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Isolated {
    /// Whether the pod reaches its own namespace's pods only once [`admit`] has named them.
    pub needs_peers: bool,
    /// Whether the pod needs a filter, and had none.
    pub was_missing: bool,
    /// Whether the filter was left as it is, because the new one needs peers that were not given.
    pub is_put_off: bool,
}

/// A NIC that Belay has made, with the addresses that it has or is about to get.
pub(super) struct MadeNic {
    pub link: Link,
    /// In order, so that the filter is the same wherever they came from.
    ips: Vec<IpAddr>,
}

/// A connection to nftables that is opened when it is first needed. After a change, closing it can take milliseconds.
#[derive(Default)]
pub(super) struct Connection(Option<Nftables>);

/// Gives a running pod the filter that `config` asks for, or takes it away. The peers that it has admitted stay. A filter
/// that had none starts with `peers`, or waits for them, so that the pod is never cut off from its own namespace.
pub async fn isolate(
    sandbox: &Sandbox,
    config: &Arc<Config>,
    namespace: &str,
    peers: Option<PeerAddresses>,
) -> Result<Isolated, NicError> {
    if sandbox.is_host() {
        return Ok(Isolated::default());
    }
    let (config, namespace) = (config.clone(), namespace.to_owned());
    let work = move |sandbox: &Sandbox, connection: &mut Connection| {
        sandbox.enter()?;
        let nics = made_nics(&NetnsState::of_links(&mut open_netlink()?)?);
        if nics.is_empty() {
            return Ok(Isolated::default());
        }
        connection.try_apply(&config, &namespace, &nics, peers).map_err(refusal)
    };
    sandbox.run_locked_then_drop(work).await
}

/// Makes `peers` the addresses that the pod's filter takes for its own namespace's. `before` is what the last call
/// gave it, and saves reading them back.
pub async fn admit(sandbox: &Sandbox, peers: PeerAddresses, before: Option<PeerAddresses>) -> Result<(), NicError> {
    let work = move |sandbox: &Sandbox, connection: &mut Connection| {
        sandbox.enter()?;
        let change = |nftables: &mut Nftables| {
            if before.is_some_and(|before| nftables.change(&TABLE, PEERS, &before, &peers).is_ok()) {
                return Ok(());
            }
            let present = nftables.addresses(&TABLE, PEERS)?;
            nftables.change(&TABLE, PEERS, &present, &peers)
        };
        match connection.open().and_then(change) {
            // The pod has no filter, or one that needs no peers.
            Err(error) if is_absent(&error) => Ok(()),
            result => result.map_err(|error| Fault::NotYet.because(format!("cannot update the pod's filter: {error}"))),
        }
    };
    sandbox.run_locked_then_drop(work).await
}

/// Whether a pod of `namespace` needs [`admit`] on these planes. Pure.
pub fn needs_peers(config: &Config, namespace: &str, planes: &[&Plane]) -> bool {
    let may_hold_peers = |plane: &Plane| plane.is_open_to(namespace) || planes.iter().any(|it| it.name == plane.name);
    planes.iter().any(|plane| plane.is_isolated()) && guarded_planes(config, namespace).any(may_hold_peers)
}

/// Whether this node's kernel can filter a NIC. It tries in a namespace of its own.
pub async fn can_isolate() -> Result<(), NicError> {
    off_thread(|| {
        Netns::enter_new().map_err(NicError::kernel("make a network namespace"))?;
        let nic = FilteredNic { index: 1, name: "lo", mac: [0; 6], ips: &[Ipv6Addr::LOCALHOST.into()] };
        let (sets, chains) = (sets(BTreeSet::new(), Vec::new()), rules::chains(&[nic], false));
        Nftables::open().and_then(|mut nftables| nftables.try_out(&[TABLE], &sets, &chains)).map_err(refusal)
    })
    .await
}

pub(super) fn made_nics(state: &NetnsState) -> Vec<MadeNic> {
    let made = |link| MadeNic::new(link, state.addresses_of(link).map(|address| address.net.addr()));
    state.links.iter().filter(|link| link.ours).map(made).collect()
}

impl MadeNic {
    pub fn new(link: &Link, ips: impl Iterator<Item = IpAddr>) -> Self {
        Self { link: link.clone(), ips: Vec::from_iter(BTreeSet::from_iter(ips)) }
    }
}

impl Connection {
    /// Makes the filter of the calling thread's namespace right for `nics`, which are all that Belay has made there.
    pub fn apply(&mut self, config: &Config, namespace: &str, nics: &[MadeNic]) -> Result<(), NicError> {
        self.try_apply(config, namespace, nics, Some(PeerAddresses::default())).map(drop).map_err(refusal)
    }

    /// Removes the filter from a namespace that has no NIC of Belay's left.
    pub fn remove(&mut self) -> Result<(), NicError> {
        self.apply(&Config::default(), "", &[])
    }

    fn try_apply(
        &mut self,
        config: &Config,
        namespace: &str,
        nics: &[MadeNic],
        first_peers: Option<PeerAddresses>,
    ) -> io::Result<Isolated> {
        let present = self.rule_counts()?;
        let (mut filtered, mut planes, mut has_orphan) = (Vec::new(), Vec::new(), false);
        for MadeNic { link, ips } in nics {
            // A NIC outlasts its plane's place in the config, and then stays as it is.
            let plane = plane_of(config, ips);
            if plane.map_or_else(|| present.contains_key(&rules::egress_chain(link.index)), Plane::is_isolated) {
                let mac = link.mac.as_slice().try_into().map_err(io::Error::other)?;
                filtered.push(FilteredNic { index: link.index, name: &link.name, mac, ips });
                has_orphan |= plane.is_none();
            }
            planes.extend(plane);
        }
        if filtered.is_empty() {
            self.0.as_mut().map_or(Ok(()), |nftables| nftables.remove(&[TABLE]))?;
            return Ok(Isolated::default());
        }
        filtered.sort_by_key(|nic| nic.index);
        let nftables = self.open()?;
        let pools: Vec<_> = guarded_planes(config, namespace).flat_map(Plane::address_pools).collect();
        let mut guarded: Vec<_> = pools.iter().flat_map(AddressPool::spans).collect();
        if has_orphan {
            guarded.extend(nftables.ranges(&TABLE, GUARDED)?);
        }
        let with_peers = has_orphan || needs_peers(config, namespace, &planes);
        let mut sets = sets(nics.iter().flat_map(|nic| &nic.ips).copied().collect(), guarded);
        let mut chains = rules::chains(&filtered, with_peers);
        chains.push(version(&sets, &chains));
        if present != chains.iter().map(|chain| (chain.name.clone(), chain.rules.len())).collect() {
            if with_peers {
                let peers = match (nftables.addresses(&TABLE, PEERS), first_peers) {
                    (Err(error), Some(peers)) if is_absent(&error) => Arc::unwrap_or_clone(peers),
                    (Err(error), None) if is_absent(&error) => {
                        return Ok(Isolated { needs_peers: true, was_missing: false, is_put_off: true });
                    }
                    (admitted, _) => admitted?,
                };
                sets.push(Set { name: PEERS, members: Members::Addresses(peers) });
            }
            nftables.replace(&[TABLE], &sets, &chains)?;
        }
        Ok(Isolated { needs_peers: with_peers, was_missing: present.is_empty(), is_put_off: false })
    }

    /// A kernel without nftables has no filter, and planes with `isolation: none` work there.
    fn rule_counts(&mut self) -> io::Result<BTreeMap<String, usize>> {
        let nftables = match self.open() {
            Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => return Ok(BTreeMap::new()),
            nftables => nftables?,
        };
        if nftables.has(&TABLE)? { nftables.rule_counts(&TABLE) } else { Ok(BTreeMap::new()) }
    }

    fn open(&mut self) -> io::Result<&mut Nftables> {
        match &mut self.0 {
            Some(nftables) => Ok(nftables),
            none => Ok(none.insert(Nftables::open()?)),
        }
    }
}

/// The planes on which a pod of another namespace may be. Any two planes may share a segment or a router.
fn guarded_planes<'a>(config: &'a Config, namespace: &str) -> impl Iterator<Item = &'a Plane> {
    let is_private =
        move |plane: &Plane| plane.is_open_to(namespace) && plane.namespaces.iter().all(|it| it == namespace);
    config.planes.iter().filter(move |plane| plane.mode.is_made() && !is_private(plane))
}

fn plane_of<'a>(config: &'a Config, ips: &[IpAddr]) -> Option<&'a Plane> {
    let holds = |pool: &Pool| pool.ranges().any(|range| ips.iter().any(|ip| range.contains(ip)));
    config.planes.iter().find(|plane| plane.mode.is_made() && plane.all_pools().iter().any(holds))
}

fn sets(own: BTreeSet<IpAddr>, guarded: Vec<RangeInclusive<IpAddr>>) -> Vec<Set> {
    vec![Set { name: OWN, members: Members::Addresses(own) }, Set { name: GUARDED, members: Members::Ranges(guarded) }]
}

/// A chain that no packet meets. Its name tells whether a table was built from the same `sets` and `chains`.
fn version(sets: &[Set], chains: &[Chain]) -> Chain {
    let mut hasher = DefaultHasher::new();
    (sets, chains).hash(&mut hasher);
    Chain::new(&format!("version-{:016x}", hasher.finish()), None, Vec::new(), Verdict::Drop)
}

fn is_absent(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::NotFound
}

fn refusal(error: io::Error) -> NicError {
    let what = "cannot install the filter that keeps namespaces apart";
    match error.raw_os_error() {
        Some(libc::EINTR | libc::EAGAIN | libc::ENOMEM | libc::ENOBUFS) => {
            Fault::NotYet.because(format!("{what}: {error}"))
        }
        Some(libc::EPERM) => Fault::Kernel.because(format!("{what}: {error}; the agent must run privileged")),
        _ => Fault::Kernel.because(format!(
            "{what}: {error}; it needs Linux 5.16 with CONFIG_NETFILTER_EGRESS and the module nf_tables; to do \
             without it, set `isolation: none` on the plane"
        )),
    }
}
