//! Ending the pods of a fenced node: some before the taint (rule 8f), and the others under it (rules 8c, 8d and 8g).

use std::cell::Cell;
use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{Either, join, select};
use futures::{StreamExt, stream};

use super::Evictor;
use crate::protocol::eviction::{Mark, Pod, Presence};
use crate::protocol::node::{Edit, Node, Taint};
use crate::protocol::record::{Fence, Record};
use crate::protocol::time::{Backoff, Time};
use crate::protocol::world::{Api, ApiFailure, Clock, LeaseApi, NodeApi, PodApi, Reporter};

const PODS_AT_ONCE: usize = 8;
/// The first and the longest pause between looks at a pod, or between tries of a write.
const POLL: (Duration, Duration) = (Duration::from_millis(5), Duration::from_millis(500));
/// The longest that the taint waits for pods to be made terminating, and then for them to be deleted. It is also the
/// longest that a deletion waits for statuses.
const STEP: Duration = Duration::from_secs(1);
/// How much of the first step may go on the right to write statuses, which takes longer the more Nodes there are.
const ACCESS_WITHIN: Duration = Duration::from_millis(500);
/// The longest that the taint waits for their replacements.
const REPLACED_WITHIN: Duration = Duration::from_millis(500);
/// How long the API server's caches may take to show admission that the node is fenced.
const ADMISSION_LAG: Duration = Duration::from_millis(300);

/// One evictor's pass over the pods of one fenced boot.
pub(super) struct Evictions<'a, W> {
    evictor: &'a Evictor<'a, W>,
    record: &'a Record,
    fence: &'a Fence,
    /// Once the right to write statuses is granted: until when a refusal may only mean that a cache is behind.
    granted: Cell<Option<Time>>,
    /// The `NoSchedule` taint was sent.
    pub kept_pods_off: bool,
    /// The pods that were found on the fenced boot.
    pub seen: Vec<Pod>,
}

impl<'a, W: Clock + Reporter + NodeApi + LeaseApi + PodApi> Evictions<'a, W> {
    pub fn new(evictor: &'a Evictor<'a, W>, record: &'a Record, fence: &'a Fence) -> Self {
        Self { evictor, record, fence, granted: Cell::new(None), kept_pods_off: false, seen: Vec::new() }
    }

    /// Rule 8f. A pod that does not get through a step in time is left for [`Self::under_the_taint`].
    pub async fn before_the_taint(&mut self, node: &Node) -> Api<()> {
        let (evictor, world) = (self.evictor, self.evictor.world);
        let deadline = world.now() + STEP;
        let Some(Ok(mut pods)) = evictor.by(deadline, world.pods(&node.name)).await else { return Ok(()) };
        pods.retain(Pod::goes_before_the_taint);
        pods.sort_by_key(Pod::urgency);
        if pods.is_empty() {
            return Ok(());
        }
        self.kept_pods_off = true;
        match evictor.by(deadline, world.edit_node(node, Edit::NoSchedule(self.record.boot.clone()))).await {
            Some(Ok(())) => {}
            Some(Err(ApiFailure::Conflict)) => return Err(ApiFailure::Conflict),
            _ => return Ok(()),
        }
        evictor.by(deadline.min(world.now() + ACCESS_WITHIN), self.request_access(node)).await;
        let terminate = async |pod: &Pod| {
            let halfway = world.now() + deadline.since(world.now()) / 2;
            let marked = evictor.by(halfway, self.mark(pod, Mark::Disrupted)).await.and_then(Result::ok);
            world.terminate(marked.as_ref().unwrap_or(pod)).await
        };
        let terminating = evictor.each_by(deadline, pods, terminate).await;

        // No taint stops a kubelet that boots now from starting these pods, but their `deletionTimestamp` does. So they
        // never run again if the kubelet had not booted when they got it.
        let node = evictor.same_boot(self.record).await?;
        if !node.is_some_and(|node| matches!(node.taint, Taint::Absent | Taint::Lifted(_))) {
            return Ok(());
        }
        self.seen.clone_from(&terminating);
        let deleted = evictor.each_by(world.now() + STEP, terminating, async |pod| world.force_delete(pod).await).await;

        // Taint eviction reads pods from the same cache as the StatefulSet controller. So a replacement shows that it
        // has forgotten the old pod, and will not queue that name when the taint comes.
        let replaced = async |pod: &Pod| {
            self.poll(pod, |it| it == Presence::Replaced).await;
            Ok(())
        };
        evictor.each_by(world.now() + REPLACED_WITHIN, deleted, replaced).await;
        Ok(())
    }

    /// Marks and deletes the pods that were listed under the taint. Kubernetes' head start ends at `deadline`. Returns
    /// why deletions failed, by the pod's UID.
    pub async fn under_the_taint(&mut self, node: &Node, pods: &[Pod], deadline: Time) -> BTreeMap<String, Arc<str>> {
        let (evictor, world) = (self.evictor, self.evictor.world);
        self.seen.extend_from_slice(pods);
        let statuses_by = world.now() + STEP;
        if pods.iter().any(|pod| pod.missing_mark().is_some()) {
            evictor.by(statuses_by, self.request_access(node)).await;
        }
        let mut pods = pods.to_vec();
        pods.sort_by_key(Pod::urgency);
        // By rule 10 these never run again, so a write need not fail because Kubernetes has made one too.
        pods.iter_mut().filter(|pod| pod.must_go()).for_each(|pod| pod.revision = None);
        let waits = |pod: &Pod| pod.must_go() && pod.name_may_return();
        // A controller deletes a pod that has failed, so that too must wait.
        let first_mark =
            |pod: &Pod| pod.missing_mark().map(|mark| if waits(pod) { mark.min(Mark::Disrupted) } else { mark });

        // Neither a status that cannot be written, nor another pod that cannot be deleted, may keep a pod.
        let mark_by = async |until: Time, pod: &Pod, mark: Option<Mark>| match mark {
            Some(mark) => evictor.by(until, self.mark(pod, mark)).await.is_some_and(|marked| marked.is_ok()),
            None => true,
        };
        let delete = async |pod: &Pod| {
            let deleted = if pod.must_go() && !pod.force_deleted { world.force_delete(pod).await } else { Ok(()) };
            deleted.err().map(|failure| (pod.uid.clone(), failure.cause()))
        };
        let at_once = stream::iter(&pods).map(async |pod| {
            let marked = mark_by(statuses_by, pod, first_mark(pod)).await;
            ((!marked && pod.stays()).then_some(pod), if waits(pod) { None } else { delete(pod).await })
        });
        let (unmarked, refused): (Vec<_>, Vec<_>) = at_once.buffer_unordered(PODS_AT_ONCE).unzip().await;

        let after_kubernetes = stream::iter(pods.iter().filter(|pod| waits(pod))).map(async |pod| {
            // The `deletionTimestamp` may be from rule 8f, and then says nothing of Kubernetes.
            if pod.terminating && pod.goes_before_the_taint() {
                evictor.by(deadline, self.poll(pod, |it| matches!(it, Presence::Gone | Presence::Replaced))).await;
            } else if !pod.force_deleted {
                evictor.by(deadline, self.poll(pod, |it| it != Presence::Present)).await;
            }
            mark_by(world.now() + STEP, pod, pod.missing_mark().filter(|mark| *mark == Mark::Failed)).await;
            delete(pod).await
        });
        // The pods that stay get their statuses meanwhile, however long that takes.
        let unmarked: Vec<_> = unmarked.into_iter().flatten().filter_map(|pod| Some((pod, first_mark(pod)?))).collect();
        let late_statuses = async {
            if !unmarked.is_empty() {
                self.request_access(node).await;
            }
            stream::iter(&unmarked)
                .for_each_concurrent(PODS_AT_ONCE, async |(pod, mark)| drop(self.mark(pod, *mark).await))
                .await;
        };
        let (later, ()) =
            join(after_kubernetes.buffer_unordered(PODS_AT_ONCE).collect::<Vec<_>>(), late_statuses).await;
        refused.into_iter().chain(later).flatten().collect()
    }

    async fn request_access(&self, node: &Node) {
        let world = self.evictor.world;
        let request = async || world.request_pod_access(node).await;
        // In a large cluster the first try takes longer than the lag, and is judged by the Nodes as they were before it.
        if self.granted.get().is_none()
            && (request().await.is_ok() || self.evictor.retry(world.now() + ADMISSION_LAG, request).await.is_ok())
        {
            self.granted.set(Some(world.now() + ADMISSION_LAG));
        }
    }

    async fn mark(&self, pod: &Pod, mark: Mark) -> Api<Pod> {
        let write = async || self.evictor.world.mark_pod(pod, mark, &self.record.node, self.fence).await;
        self.evictor.retry(self.granted.get().unwrap_or_default(), write).await
    }

    async fn poll(&self, pod: &Pod, wanted: impl Fn(Presence) -> bool) {
        let mut pause = Backoff::default();
        while !self.evictor.world.presence(pod).await.is_ok_and(&wanted) {
            self.evictor.world.sleep(pause.next(POLL.0, POLL.1)).await;
        }
    }
}

impl<W: Clock> Evictor<'_, W> {
    /// The result of `work`, unless `deadline` comes first. One that has stalled beyond it sends nothing more.
    async fn by<T>(&self, deadline: Time, work: impl Future<Output = T>) -> Option<T> {
        if self.world.now() >= deadline {
            return None;
        }
        match select(pin!(self.world.sleep_until(deadline)), pin!(work)).await {
            Either::Left(_) => None,
            Either::Right((result, _)) => Some(result),
        }
    }

    /// Those of `pods` for which `step` has succeeded by `deadline`.
    async fn each_by(&self, deadline: Time, pods: Vec<Pod>, step: impl AsyncFn(&Pod) -> Api<()>) -> Vec<Pod> {
        let steps = stream::iter(pods).map(async |pod| self.by(deadline, step(&pod)).await?.ok().map(|()| pod));
        steps.buffer_unordered(PODS_AT_ONCE).filter_map(async |pod| pod).collect().await
    }

    /// Makes `call` again while it is refused, up to `until`.
    async fn retry<T>(&self, until: Time, call: impl AsyncFn() -> Api<T>) -> Api<T> {
        let mut pause = Backoff::default();
        loop {
            match call().await {
                Err(ApiFailure::Denied(_) | ApiFailure::Unknown(_)) if self.world.now() < until => {
                    self.world.sleep(pause.next(POLL.0, POLL.1)).await
                }
                result => return result,
            }
        }
    }
}
