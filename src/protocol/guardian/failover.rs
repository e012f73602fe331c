//! Turning a proof into a taint, and deleting the pods (rule 8). Each step can be repeated, so any
//! guardian finishes what another left (rule 8a).

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::select;
use futures::{StreamExt, stream};

use super::prove::Next;
use crate::protocol::agent::{API_DEADLINE, Agent};
use crate::protocol::event::{EventReason, FenceEvent};
use crate::protocol::eviction::{Eviction, Pod, evictions};
use crate::protocol::ids::Version;
use crate::protocol::node::{Edit, Node, Taint};
use crate::protocol::record::{Fence, Lease, Outcome, Record};
use crate::protocol::time::{Backoff, Time};
use crate::protocol::world::{Api, ApiFailure, Base, LeaseApi, NodeApi, PodApi};

const DELETES_AT_ONCE: usize = 8;
/// The first and the longest pause between looks at whether a pod is marked for deletion.
const POLL: (Duration, Duration) = (Duration::from_millis(5), Duration::from_millis(500));

impl<W: Base + NodeApi + LeaseApi + PodApi> Agent<W> {
    /// Carries a `Fenced` Lease one step on. `reported` is the version whose events have been given.
    pub(super) async fn fail_over(&self, lease: &Lease, record: &Record, reported: &mut Option<Version>) -> Api<Next> {
        let Some(fence) = &record.fence else { return Ok(Next::Done) };
        let announce = |kind, message: String| self.world.announce(FenceEvent::about(record, kind, 0, message));
        let node = self.same_boot(record).await?;
        let news = reported.replace(lease.version.clone()).as_ref() != Some(&lease.version);
        if news {
            announce(EventReason::Fenced, fence.summary());
        }
        let outcome = match &node {
            Some(node) if node.taint == Taint::Foreign => {
                if news {
                    announce(
                        EventReason::NotTainted,
                        "it has an out-of-service taint already, which is left to its owner".into(),
                    );
                }
                return Ok(Next::Later);
            }
            Some(node) => self.taint_and_evict(node, record).await?,
            None => Outcome::Superseded,
        };
        let fence = Some(Arc::new(Fence { outcome: Some(outcome), ..Fence::clone(fence) }));
        self.world.write_lease(Some(lease), Record { fence, ..record.successor() }, API_DEADLINE).await?;
        match outcome {
            Outcome::FailedOver => {
                announce(EventReason::FailedOver, "tainted out-of-service, and its pods are deleted".into())
            }
            Outcome::Superseded => {
                announce(EventReason::NotTainted, "it has booted again, or its Node was replaced".into())
            }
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
        let pods = self.world.pods(&record.node).await?;
        let listed = self.world.now();
        // Rule 8c: only a list made while the taint stood is safe: a later one could hold a new boot's pods.
        match self.same_boot(record).await? {
            Some(node) if node.taint == ours => {}
            Some(_) => return Err(ApiFailure::Conflict),
            None => return Ok(Outcome::Superseded),
        }
        // One pod that cannot be deleted must not keep the others.
        let deletes = stream::iter(evictions(pods)).map(async |Eviction { pod, head_start }| {
            self.wait_until_marked(&pod, listed + head_start).await;
            self.world.force_delete(&pod).await
        });
        let deletes = deletes.buffer_unordered(DELETES_AT_ONCE);
        deletes.fold(Ok(()), async |all, one| all.and(one)).await?;
        Ok(Outcome::FailedOver)
    }

    /// Rule 8d: returns when Kubernetes has marked the pod for deletion, or at `deadline`.
    async fn wait_until_marked(&self, pod: &Pod, deadline: Time) {
        let poll = async {
            let mut pause = Backoff::default();
            while self.world.is_marked_for_deletion(pod).await != Ok(true) {
                self.sleep(pause.next(POLL.0, POLL.1)).await;
            }
        };
        if self.world.now() < deadline {
            select(pin!(poll), pin!(self.world.sleep_until(deadline))).await;
        }
    }
}
