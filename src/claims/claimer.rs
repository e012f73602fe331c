//! One agent's part in claims: the lock of each pod, and giving up what its pods no longer need.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use super::recent::RecentWins;
use super::{Claim, Holder, Stored, World};
use crate::protocol::ids::{BootId, NodeName};

/// Claims addresses for the pods of one boot of one node. All that must outlast it is in the API and the kernel.
pub struct Claimer {
    node: NodeName,
    boot: BootId,
    locks: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
    wins: Arc<RecentWins>,
}

/// The right to claim addresses for one sandbox, and to give them to its NICs. Keep it until those calls have begun.
pub struct PodClaims {
    pub(super) holder: Holder,
    pub(super) wins: Arc<RecentWins>,
    _lock: OwnedMutexGuard<()>,
}

impl Claimer {
    /// For the agent of that boot.
    pub fn new(node: NodeName, boot: BootId) -> Self {
        Self { node, boot, locks: Mutex::default(), wins: Arc::default() }
    }

    /// Locks the claims of a pod, unless it has ended (rule 1). The pod must have come from this agent's watch: until
    /// that has listed, no pod seems to have ended, though an earlier agent may have given up its claims.
    ///
    /// Only the pod's newest sandbox may go on to acquire a claim, since that takes it from any other. The lock is
    /// fair, so it is enough to check that before this call.
    pub async fn open(&self, world: &impl World, pod: &str, uid: &str, sandbox: &str) -> Option<PodClaims> {
        let (node, boot, lock) = (self.node.clone(), self.boot.clone(), self.lock(uid).await);
        let holder = Holder { node, boot, pod: pod.into(), uid: uid.into(), sandbox: sandbox.into() };
        (!world.has_ended(uid)).then_some(PodClaims { holder, wins: self.wins.clone(), _lock: lock })
    }

    /// Whether this node holds `stored` for a pod that has ended, or for what seems to be an earlier boot.
    pub fn should_release(&self, world: &impl World, stored: &Stored) -> bool {
        stored.holder().filter(|holder| holder.node == self.node).is_some_and(|holder| match holder.boot == self.boot {
            true => world.has_ended(&holder.uid),
            false => world.published_boot().as_ref() == Some(&self.boot),
        })
    }

    /// Gives up such a claim (rule 3). The address stays its member's, if another pod may come for that.
    pub async fn release(&self, world: &impl World, stored: &Stored) -> Result<(), String> {
        let (Some(claim), Some(holder), true) = (&stored.claim, stored.holder(), self.should_release(world, stored))
        else {
            return Ok(());
        };
        if holder.boot == self.boot {
            let _lock = self.lock(&holder.uid).await;
            world.remove_nics(&holder.sandbox).await?;
        } else if !world.node(&self.node).await?.is_some_and(|node| node.has_ended(&holder.boot)) {
            // Rule 4: another machine has this one's name now, and the watch on the Node has not shown that yet.
            return Ok(());
        }
        let released = Claim { holder: None, released_at: Some(world.now().as_secs().cast_signed()), ..claim.clone() };
        match claim.member.is_lasting() {
            true => world.write(Some(stored), &released).await.map(drop),
            false => world.delete(stored).await.map(drop),
        }
    }

    async fn lock(&self, uid: &str) -> OwnedMutexGuard<()> {
        let lock = {
            let mut locks = self.locks.lock();
            locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = locks.get(uid).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(uid.to_owned(), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }
}
