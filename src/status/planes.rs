//! The planes of a whole cluster, as `belay planes` gives them: their pools, who holds those, and the nodes' links.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::SystemTime;

use ipnet::IpNet;
use serde::Serialize;

use crate::claims::{Holder, Member, Newest, NodeState, Scope, Stored};
use crate::cluster::node_list::ListedNode;
use crate::cluster::plane_labels::{self, CONDITION_PREFIX, DOWN, NO_POOL};
use crate::cluster::{ApiError, Cluster, Failure};
use crate::config::{AddressPool, Config, Plane, PlaneMode};
use crate::fencing::fleet::{Presence, presence};
use crate::node::claims::{Owners, now};

/// What `belay planes -o json` prints.
#[derive(Debug, Serialize)]
pub struct Planes {
    /// The version of this format.
    pub version: u32,
    /// The planes, in the order of the config.
    pub planes: Vec<PlaneRow>,
    /// The addresses that pods hold, and that no pool of the config has any more.
    pub outside: Vec<AddressRow>,
    /// What could not be read, and what was assumed in its place.
    pub warnings: Vec<String>,
}

/// One plane.
#[derive(Debug, Serialize)]
pub struct PlaneRow {
    pub name: String,
    pub mode: PlaneMode,
    /// One for each pool and family, if Belay gives the addresses.
    pub pools: Vec<PoolRow>,
    /// One for each node, unless the mode is `adopt`.
    pub links: Vec<LinkRow>,
}

/// One pool in one family.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolRow {
    pub range: IpNet,
    pub node_selector: BTreeMap<String, String>,
    /// How many addresses pods may get.
    pub size: u128,
    /// Derived addresses have none, since nothing records them and they cannot run out.
    pub claims: Option<PoolClaims>,
}

/// The use of a claimed pool. The three counts add up to its size.
#[derive(Debug, Serialize)]
pub struct PoolClaims {
    pub held: usize,
    pub kept: usize,
    pub free: u128,
    /// The held and the kept addresses, in order.
    pub addresses: Vec<AddressRow>,
}

/// An address that no other pod can get.
#[derive(Clone, Debug, Serialize)]
pub struct AddressRow {
    pub address: IpAddr,
    pub state: AddressState,
    /// The plane that its claim names.
    pub plane: Option<String>,
    /// The rank that it is for.
    pub member: Option<Member>,
    pub pod: Option<String>,
    pub node: Option<String>,
}

/// Why no other pod can get an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum AddressState {
    /// A pod may have a NIC with it.
    Held,
    /// Its rank has no pod on the plane now, and is expected back.
    Kept,
    /// Its claim is damaged, or of a later release. It counts as held.
    Unreadable,
}

/// One node's link on a plane.
#[derive(Debug, Serialize)]
pub struct LinkRow {
    pub node: String,
    pub state: LinkState,
    /// The node's label keeps new pods of this plane off it.
    pub avoided: bool,
    pub message: String,
}

/// What a node's agent says of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum LinkState {
    Up,
    Down,
    /// None of the plane's pools selects the node.
    Unselected,
    /// The agent has not said, or is not there to keep that true.
    Unknown,
}

/// Reads the planes of `config` that `wanted` picks.
pub async fn survey(cluster: &Cluster, config: &Config, wanted: impl Fn(&str) -> bool) -> Result<Planes, ApiError> {
    let stored = match cluster.claims(Scope::All).await {
        // The CRD is missing in a cluster that has not been upgraded yet.
        Err(error) if error.failure != Failure::Unreachable && !config.planes.iter().any(Plane::is_claimed) => vec![],
        listed => listed?,
    };
    let nodes = cluster.node_list().await?;
    let (used, warnings) = used_addresses(cluster, &stored, &nodes).await?;
    let pools: Vec<_> = config.planes.iter().filter(|it| it.is_claimed()).flat_map(Plane::address_pools).collect();
    let outside = used.iter().filter(|it| it.pod.is_some() && it.plane.as_deref().is_some_and(&wanted));
    let outside = outside.filter(|it| !pools.iter().any(|pool| pool.contains(it.address))).cloned().collect();
    let row = |plane: &Plane| PlaneRow {
        name: plane.name.clone(),
        mode: plane.mode,
        pools: pool_rows(plane, &used),
        links: nodes.iter().filter(|_| plane.mode != PlaneMode::Adopt).map(|node| link(&plane.name, node)).collect(),
    };
    let planes = config.planes.iter().filter(|plane| wanted(&plane.name)).map(row).collect();
    Ok(Planes { version: 1, planes, outside, warnings })
}

/// Leaves out the claims that a full pool would give to whoever asks. No agent gives up those of a lost node.
async fn used_addresses(
    cluster: &Cluster,
    stored: &[Stored],
    nodes: &[ListedNode],
) -> Result<(Vec<AddressRow>, Vec<String>), ApiError> {
    let (owners, newest, mut refused, mut used) = (Owners::new(cluster), Newest::of(stored), BTreeMap::new(), vec![]);
    let boots = BTreeMap::from_iter(nodes.iter().map(|it| (&it.node.name, NodeState::from(it.node.clone()))));
    let lives = |holder: &&Holder| boots.get(&holder.node).is_some_and(|node| !node.has_ended(&holder.boot));
    for stored in stored {
        let holder = stored.holder().filter(lives);
        let state = match &stored.claim {
            None => AddressState::Unreadable,
            Some(_) if holder.is_some() => AddressState::Held,
            Some(claim) if !newest.contains(claim) => continue,
            Some(claim) if refused.contains_key(&claim.member.owner()) => AddressState::Kept,
            Some(claim) => match owners.standing(&claim.member).await {
                Ok(standing) if standing.keeps(claim, now()) => AddressState::Kept,
                Ok(_) => continue,
                Err(error) if error.failure == Failure::Unreachable => return Err(error),
                Err(error) => {
                    refused.insert(claim.member.owner(), format!("{error}; its addresses count as kept"));
                    AddressState::Kept
                }
            },
        };
        used.push(AddressRow {
            address: stored.address,
            state,
            plane: stored.claim.as_ref().map(|claim| claim.plane.clone()),
            member: stored.claim.as_ref().map(|claim| claim.member.clone()),
            pod: holder.map(|holder| holder.pod.clone()),
            node: holder.map(|holder| holder.node.to_string()),
        });
    }
    used.sort_by_key(|row| row.address);
    Ok((used, refused.into_values().collect()))
}

fn pool_rows(plane: &Plane, used: &[AddressRow]) -> Vec<PoolRow> {
    let selectors = plane.all_pools().into_iter().flat_map(|pool| vec![pool.node_selector; pool.subnet.len()]);
    let row = |(pool, node_selector): (AddressPool, _)| {
        let claims = plane.is_claimed().then(|| {
            let addresses: Vec<_> = used.iter().filter(|it| pool.contains(it.address)).cloned().collect();
            let kept = addresses.iter().filter(|it| it.state == AddressState::Kept).count();
            PoolClaims { held: addresses.len() - kept, kept, free: pool.size() - addresses.len() as u128, addresses }
        });
        PoolRow { range: pool.range, node_selector, size: pool.size(), claims }
    };
    plane.address_pools().into_iter().zip(selectors).map(row).collect()
}

fn link(plane: &str, node: &ListedNode) -> LinkRow {
    let avoided = node.labels.get(&plane_labels::key(plane)).is_some_and(|label| label == DOWN);
    let said = node.conditions.iter().find(|it| it.kind.strip_prefix(CONDITION_PREFIX) == Some(plane));
    let (state, message) = match (presence(node, SystemTime::now()), said) {
        (Presence::None, _) => (LinkState::Unknown, "Belay does not run there".into()),
        (Presence::Silent | Presence::Stopped, _) => {
            (LinkState::Unknown, "its agent is silent or stopped; see `belay nodes`".into())
        }
        (_, None) => {
            (LinkState::Unknown, "its agent does not report this plane; see whether it has this config".into())
        }
        (_, Some(said)) => match said.status {
            Some(true) if avoided => (LinkState::Up, plane_labels::why_down(plane, &node.conditions)),
            Some(true) => (LinkState::Up, said.message.clone()),
            Some(false) if said.reason == NO_POOL => (LinkState::Unselected, said.message.clone()),
            Some(false) => (LinkState::Down, said.message.clone()),
            None => (LinkState::Unknown, said.message.clone()),
        },
    };
    let message = message.strip_prefix(&format!("plane {plane}: ")).unwrap_or(&message).into();
    LinkRow { node: node.node.name.to_string(), state, avoided, message }
}
