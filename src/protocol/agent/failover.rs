//! Turning a proof into a taint, and deleting the pods (rule 8). Each step can be repeated, so any
//! guardian finishes what another left.

use std::sync::Arc;

use futures::{StreamExt, stream};

use super::super::event::{FenceEvent, Kind};
use super::super::ids::Version;
use super::super::node::{DoomedPod, Edit, Node, Taint};
use super::super::record::{Fence, Lease, Outcome, Record};
use super::prove::Next;
use super::{Agent, Api, ApiFailure, PATIENCE, World};

const DELETES_AT_ONCE: usize = 8;

impl<W: World> Agent<W> {
    /// Carries a `Fenced` Lease one step on. `reported` is the version whose notices have been given.
    pub(super) async fn fail_over(&self, lease: &Lease, record: &Record, reported: &mut Option<Version>) -> Api<Next> {
        let Some(fence) = &record.fence else { return Ok(Next::Done) };
        let announce = |kind, message: String| self.world.announce(FenceEvent::about(record, kind, 0, message));
        let node = self.same_boot(record).await?;
        let news = reported.replace(lease.version.clone()).as_ref() != Some(&lease.version);
        if news {
            announce(Kind::Fenced, fence.story());
        }
        let outcome = match &node {
            Some(node) if node.taint == Taint::Foreign => {
                if news {
                    announce(
                        Kind::NotTainted,
                        "it has an out-of-service taint already, which is left to its owner".into(),
                    );
                }
                return Ok(Next::Later);
            }
            Some(node) => self.taint_and_evict(node, record).await?,
            None => Outcome::Superseded,
        };
        let fence = Some(Arc::new(Fence { outcome: Some(outcome), ..Fence::clone(fence) }));
        self.world.write_lease(Some(lease), Record { fence, ..record.successor() }, PATIENCE).await?;
        match outcome {
            Outcome::FailedOver => {
                announce(Kind::FailedOver, "tainted out-of-service, and its pods are deleted".into())
            }
            Outcome::Superseded => announce(Kind::NotTainted, "it has booted again, or its Node was replaced".into()),
        }
        Ok(Next::Done)
    }

    /// The Node, if it is still the boot that was proven to be over.
    async fn same_boot(&self, record: &Record) -> Api<Option<Node>> {
        Ok(self.world.node(&record.node).await?.filter(|node| node.is_still(record)))
    }

    async fn taint_and_evict(&self, node: &Node, record: &Record) -> Api<Outcome> {
        let ours = Taint::Ours(record.boot.clone());
        if node.taint != ours {
            self.world.edit_node(node, Edit::Taint(record.boot.clone())).await?;
        }
        let pods = self.world.doomed_pods(&record.node).await?;
        let listed = self.world.now();
        // Only a list made while the taint stood is safe: a later one could hold a new boot's pods.
        match self.same_boot(record).await? {
            Some(node) if node.taint == ours => {}
            Some(_) => return Err(ApiFailure::Conflict),
            None => return Ok(Outcome::Superseded),
        }
        // One pod that cannot be deleted must not keep the others.
        let deletes = stream::iter(pods).map(async |pod| {
            let head_start = pod.head_start.saturating_sub(self.world.now().since(listed));
            self.world.force_delete(&DoomedPod { head_start, ..pod }).await
        });
        let deletes = deletes.buffer_unordered(DELETES_AT_ONCE);
        deletes.fold(Ok(()), async |all, one| all.and(one)).await?;
        Ok(Outcome::FailedOver)
    }
}
