//! This node's share of each pool's use. No agent sees all claims, so each counts those that it holds or held last.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::{NodeClaims, Owners, now};
use crate::claims::{Claim, Newest, Scope, Stored};
use crate::cluster::{ApiError, Snapshot};
use crate::config::{Config, Plane};

/// The pause before each look at the claims that count as kept. A pod that is replaced sooner causes no request.
const PAUSE: Duration = Duration::from_secs(30);

/// One node's part in a claimed plane.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PlaneShare {
    /// The plane.
    pub name: String,
    /// The node's own pools, and any other in which it has an address.
    pub pools: Vec<PoolShare>,
    /// How often a pod of this node has found its pool full.
    pub refusals: u64,
}

/// One node's part in a pool.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PoolShare {
    /// The pool's range.
    pub range: IpNet,
    /// The addresses in the whole pool, or the most that this field takes.
    pub size: u64,
    /// Those that this node's pods hold.
    pub held: usize,
    /// Those that are kept for a rank whose last pod was here.
    pub kept: usize,
}

impl NodeClaims {
    /// This node's part in each claimed plane of its config. It makes no call.
    pub fn shares(&self, config: &Config) -> Vec<PlaneShare> {
        let (stored, spare, refusals) = (self.0.stored(), self.0.spare.lock(), self.0.refusals.lock());
        let used: Vec<_> = stored.iter().filter(|stored| spare.get(&stored.address) != Some(*stored)).collect();
        let share = |plane: &Plane| {
            let (local, mut pools) = (plane.local_address_pools(), BTreeMap::new());
            for pool in local.iter().chain(&plane.address_pools()) {
                let (kept, held): (Vec<&&Arc<Stored>>, _) =
                    used.iter().filter(|it| pool.contains(it.address)).partition(|it| released(it).is_some());
                if local.contains(pool) || kept.len() + held.len() > 0 {
                    let (range, size) = (pool.range, pool.size().try_into().unwrap_or(u64::MAX));
                    pools.entry(range).or_insert(PoolShare { range, size, held: held.len(), kept: kept.len() });
                }
            }
            let refusals = refusals.get(&plane.name).copied().unwrap_or(0);
            PlaneShare { name: plane.name.clone(), pools: pools.into_values().collect(), refusals }
        };
        config.planes.iter().filter(|plane| plane.is_claimed()).map(share).collect()
    }

    /// Finds the claims that this node has given up, and that a full pool could spare. One that has been found is not
    /// looked at again until it changes, so an agent whose jobs have all ended makes no request.
    pub(super) async fn follow_spare(self, mut claims: watch::Receiver<Snapshot<Stored>>) {
        while claims.wait_for(|claims| !self.kept(claims).is_empty()).await.is_ok() {
            tokio::time::sleep(PAUSE).await;
            let kept = self.kept(&claims.borrow());
            if let Err(error) = self.find_spare(kept).await {
                tracing::debug!("{error}");
            }
        }
    }

    fn kept(&self, claims: &Snapshot<Stored>) -> Vec<Arc<Stored>> {
        let mut spare = self.0.spare.lock();
        spare.retain(|_, old| claims.items.get(&*old.version.uid) == Some(old));
        claims.items.values().filter(|it| released(it).is_some() && !spare.contains_key(&it.address)).cloned().collect()
    }

    async fn find_spare(&self, kept: Vec<Arc<Stored>>) -> Result<(), ApiError> {
        let (owners, mut buckets, mut listed) = (Owners::new(&self.0.cluster), BTreeSet::new(), Vec::new());
        let (mut wanted, note_spare) =
            (Vec::new(), |it: &Arc<Stored>| self.0.spare.lock().insert(it.address, it.clone()));
        for (stored, claim) in kept.iter().filter_map(|stored| Some((stored, released(stored)?))) {
            if owners.standing(&claim.member).await?.keeps(claim, now()) {
                buckets.insert((&claim.plane, claim.member.bucket()));
                wanted.push((stored, claim));
            } else {
                note_spare(stored);
            }
        }
        // A rank may have taken another address, as in another rack.
        for (plane, bucket) in buckets {
            listed.extend(self.0.cluster.claims(Scope::Bucket(plane, bucket)).await?);
        }
        let newest = Newest::of(&listed);
        for (stored, _) in wanted.into_iter().filter(|(_, claim)| !newest.contains(claim)) {
            note_spare(stored);
        }
        Ok(())
    }
}

fn released(stored: &Stored) -> Option<&Claim> {
    stored.claim.as_ref().filter(|claim| claim.holder.is_none())
}
