//! Holds a running pod's NICs to what was recorded for them, which is what its peers were told.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::apply::Kernel;
use super::configure::open_netlink;
use super::observe::{Link, NetnsState, default_prefix, mac_text};
use super::{Fault, Nic, NicError, Nics, PodInfo, Sandbox, configure, derive, open_planes};
use crate::config::Config;

/// What keeps a NIC from working. Its text follows the NIC's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NicProblem {
    /// There is no link of that name.
    #[error("is missing")]
    Missing,
    /// It has been set down.
    #[error("is down")]
    Down,
    /// It has no carrier, or its parent on the node is down or has none.
    #[error("has no carrier")]
    NoCarrier,
    /// It lacks this address.
    #[error("has lost its address {0}")]
    NoAddress(IpAddr),
    /// No rule leads from this address to a route over the NIC.
    #[error("has lost the rule or the routes for {0}")]
    NoRouting(IpAddr),
    /// Its MTU has shrunk to this.
    #[error("has an MTU of only {0}")]
    SmallMtu(u32),
}

impl NicProblem {
    /// Such as "plane data: net1 is down".
    pub fn describe(self, nics: &Nics, plane: &str) -> String {
        format!("plane {plane}: {} {self}", nics.get(plane).map_or("its NIC", |nic| &nic.interface))
    }
}

/// The first problem of each of `nics` that has one, by plane. It needs no config, and changes nothing.
pub async fn inspect(sandbox: &Sandbox, nics: &Nics) -> Result<BTreeMap<String, NicProblem>, NicError> {
    let nics = nics.clone();
    let work = move |sandbox: &Sandbox| {
        let mut node = open_netlink()?;
        let state = if sandbox.is_host() {
            let links = nics.values().filter_map(|nic| Link::named(&mut node, &nic.interface).ok()?).collect();
            NetnsState::with_addresses(&mut node, links)?
        } else {
            let mut kernel = Kernel::enter(node, sandbox)?;
            let mut state = NetnsState::of_everything(&mut kernel.pod)?;
            // The kernel passes a parent's carrier on late, and with some drivers not at all when it is set down.
            for link in state.links.iter_mut().filter(|link| link.ours) {
                let parent = link.lower.and_then(|index| Link::at(&mut kernel.node, index).ok()?);
                link.carrier &= parent.is_none_or(|parent| parent.up && parent.carrier);
            }
            state
        };
        let with_problem =
            |(plane, nic): (&String, _)| Some((plane.clone(), problem(&state, nic, !sandbox.is_host())?));
        Ok(nics.iter().filter_map(with_problem).collect())
    };
    sandbox.run_locked(work).await
}

/// Puts back whatever `nic` lacks. Its routes follow `config`, but its name, addresses, MAC and MTU never change.
pub async fn restore(
    sandbox: &Sandbox,
    config: &Config,
    cluster: &str,
    pod: &PodInfo,
    (plane, nic): (&str, &Nic),
) -> Result<(), NicError> {
    let names = [plane.to_owned()];
    open_planes(config, &pod.namespace, &names)?;
    let mut as_recorded = config.clone();
    for plane in as_recorded.planes.iter_mut().filter(|it| it.name == plane && it.mode.is_made()) {
        let derived = derive(config, plane, cluster, pod)?;
        let same = plane.interface_name() == nic.interface
            && derived.addresses.iter().map(|net| net.addr()).eq(nic.ips.iter().copied())
            && derived.mac.is_none_or(|mac| mac_text(&mac) == nic.mac);
        if !same {
            let detail = "the config would now give the pod another NIC; delete the pod so that it starts anew";
            return Err(Fault::Incompatible.on(&plane.name, detail));
        }
        plane.mtu = Some(nic.mtu);
    }
    configure(sandbox, &as_recorded, cluster, pod, &names).await.map(drop)
}

fn problem(state: &NetnsState, nic: &Nic, routed: bool) -> Option<NicProblem> {
    let Some(link) = state.link(&nic.interface) else { return Some(NicProblem::Missing) };
    let is_held = |ip: IpAddr| state.addresses_of(link).any(|held| held.net.addr() == ip && !held.tentative);
    let is_routed = |ip: IpAddr| {
        let over_link = state
            .routes
            .iter()
            .filter(|route| route.link == link.index && default_prefix(route.to.addr()).contains(&ip));
        let tables: BTreeSet<_> = over_link.map(|route| route.table).collect();
        state.rules.iter().any(|rule| rule.from.is_some_and(|from| from.contains(&ip)) && tables.contains(&rule.table))
    };
    let mut ips = nic.ips.iter().copied();
    if !link.up {
        Some(NicProblem::Down)
    } else if !link.carrier {
        Some(NicProblem::NoCarrier)
    } else if link.mtu < nic.mtu {
        Some(NicProblem::SmallMtu(link.mtu))
    } else if let Some(ip) = ips.clone().find(|ip| !is_held(*ip)) {
        Some(NicProblem::NoAddress(ip))
    } else {
        ips.find(|ip| routed && !is_routed(*ip)).map(NicProblem::NoRouting)
    }
}
