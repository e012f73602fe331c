//! Which of other members' claims a pod may take. That is why nothing leaks, though no collector runs.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::usage::EXPECTED_FOR;
use super::{Claim, Holder, Member, Newest, NodeState, PodState, Standing, Stored, Want, World, largest_owners};
use crate::config::AddressPool;

/// After how many seconds the claim of an owner that is gone is used before a new one is made. Without that, claims
/// would pile up in a pool that never fills.
const FORGOTTEN_AFTER: i64 = 24 * 3600;
/// How many holders' Nodes one attempt reads. The next reads others.
const NODES_READ: usize = 16;

/// Whether `holder`'s NIC is known to be gone, though its agent has not said so (rule 4). `node` is its Node, read
/// after the claim was.
pub(super) async fn has_lost_its_nic(
    world: &impl World,
    namespace: &str,
    holder: &Holder,
    node: Option<&NodeState>,
) -> Result<bool, String> {
    match node {
        Some(node) => Ok(node.has_ended(&holder.boot)),
        // The pods of a machine that still runs outlast its Node for a while.
        None => Ok(world.pod(namespace, holder).await? == PodState::Gone),
    }
}

/// A claim that has lain for long, and whose owner is gone. It asks about one at most, and needs no answer.
pub(super) async fn forgotten<'s>(world: &impl World, want: Want<'_>, listed: &'s [Stored]) -> Option<&'s Stored> {
    let old = in_pool(want.pool, listed).filter(|(_, claim)| claim.idle_for(world.now()) > Some(FORGOTTEN_AFTER));
    let old = shuffled(want.member, old.collect(), |(stored, _)| stored.address);
    let (stored, claim) = old.first()?;
    matches!(world.standing(&claim.member).await, Ok(Standing::Gone | Standing::Unknown)).then_some(stored)
}

/// Up to `most` claims that a pool with no free address can spare, those that will be missed least first.
pub(super) async fn spare<'s>(
    world: &impl World,
    want: Want<'_>,
    listed: &'s [Stored],
    most: usize,
) -> Result<Vec<&'s Stored>, String> {
    let newest = Newest::of(listed);
    let standing = async |claim: &Claim| {
        Ok::<_, String>(match claim.plane == want.plane && newest.contains(claim) {
            false => Standing::Gone,
            true => world.standing(&claim.member).await?.of_claim(claim, world.now()),
        })
    };
    let mut claims = shuffled(want.member, in_pool(want.pool, listed).collect(), |(stored, _)| stored.address);
    // A set that has just been deleted may be about to be made again.
    claims.sort_by_cached_key(|(_, claim)| claim.idle_for(world.now()) <= Some(EXPECTED_FOR));

    let (mut unowned, mut idle, mut unknown) = (Vec::new(), Vec::new(), Vec::new());
    for &(stored, claim) in claims.iter().filter(|(_, claim)| claim.holder.is_none()) {
        match standing(claim).await? {
            Standing::Gone => unowned.push(stored),
            Standing::Idle => idle.push(stored),
            Standing::Unknown => unknown.push(stored),
            Standing::Expected | Standing::Reserved => {}
        }
        if unowned.len() >= most {
            break;
        }
    }
    let mut spare: Vec<_> = unowned.into_iter().chain(idle).chain(unknown).take(most).collect();

    let mut by_node = BTreeMap::<_, Vec<_>>::new();
    for (stored, claim) in claims {
        claim.holder.iter().for_each(|holder| by_node.entry(&holder.node).or_default().push((stored, claim, holder)));
    }
    let now = world.now().as_secs();
    for (name, held) in shuffled(want.member, by_node.into_iter().collect(), |it| (it.0, now)).iter().take(NODES_READ) {
        if !spare.is_empty() {
            break;
        }
        let node = world.node(name).await?;
        for &(stored, claim, holder) in held {
            if spare.len() < most
                && has_lost_its_nic(world, &claim.member.namespace, holder, node.as_ref()).await?
                && matches!(standing(claim).await?, Standing::Gone | Standing::Idle | Standing::Unknown)
            {
                spare.push(stored);
            }
        }
    }
    Ok(spare)
}

/// Says that the pool is full, and who has the most of it.
pub(super) fn describe_full(pool: &AddressPool, listed: &[Stored]) -> String {
    let claims = listed.iter().filter(|stored| pool.contains(stored.address)).map(|stored| stored.claim.as_ref());
    let owners = largest_owners(claims.map(|claim| Some(&claim?.member)), 5);
    let full = format!("the pool {} is full: its {} addresses are held by {owners}", pool.range, pool.size());
    format!("{full}; end one of those or widen the pool, and see `belay planes`")
}

/// `items` in an order that is the same each time for one member, and differs between members.
pub(super) fn shuffled<T, K: Hash>(member: &Member, mut items: Vec<T>, key: impl Fn(&T) -> K) -> Vec<T> {
    let seed = member.seed();
    items.sort_by_cached_key(|item| {
        let mut hasher = DefaultHasher::new();
        (seed, key(item)).hash(&mut hasher);
        hasher.finish()
    });
    items
}

fn in_pool<'s>(pool: &AddressPool, listed: &'s [Stored]) -> impl Iterator<Item = (&'s Stored, &'s Claim)> {
    let listed = listed.iter().filter(|stored| pool.contains(stored.address));
    listed.filter_map(|stored| Some((stored, stored.claim.as_ref()?)))
}
