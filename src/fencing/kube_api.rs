//! The real clock and cluster, behind those traits of `protocol::world` that agents and the power controller share.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::events::EventQueue;
use crate::cluster::{ApiError, Cluster, Failure, jittered};
use crate::protocol::event::FenceEvent;
use crate::protocol::eviction::{Mark, Pod, Presence};
use crate::protocol::ids::{NodeName, NodeUid, Version};
use crate::protocol::node::{Edit, Node};
use crate::protocol::record::{Fence, Lease, Record};
use crate::protocol::time::Time;
use crate::protocol::world::{Api, ApiFailure, Clock, LeaseApi, NodeApi, PodApi, Reporter, Sample};
use crate::sys::clock;

/// The shortest time between two warnings about the API, which fails every few seconds while it is down.
const WARN_EVERY: Duration = Duration::from_secs(30);
/// How long the last Events may take once the process is about to end.
const LAST_EVENTS: Duration = Duration::from_secs(2);

/// A cluster, and what is reported to it.
pub struct KubeApi {
    /// The cluster.
    pub cluster: Cluster,
    events: EventQueue,
    /// A queue of their own, so that the Events of a node's pods do not hold up those of the node.
    pod_events: EventQueue,
    warned: Cell<Option<Time>>,
}

/// A world that has those traits through a [`KubeApi`].
pub trait UsesKube {
    /// The admission policy lets it write a pod's status only once it has recorded that the pod's node is fenced.
    const CONFINED: bool;

    /// Its cluster.
    fn api(&self) -> &KubeApi;
}

impl KubeApi {
    /// One that has reported nothing yet.
    pub fn new(cluster: Cluster) -> Self {
        Self { cluster, events: EventQueue::default(), pod_events: EventQueue::default(), warned: Cell::default() }
    }

    /// Records Events as they come, for a process on `node`.
    pub async fn deliver_events(&self, node: &str) {
        tokio::join!(self.events.deliver(&self.cluster, node), self.pod_events.deliver(&self.cluster, node));
    }

    /// Records those that are left, as far as that is soon done.
    pub async fn flush_events(&self, node: &str) {
        let flush =
            async |queue: &EventQueue| tokio::time::timeout(LAST_EVENTS, queue.flush(&self.cluster, node)).await;
        let _ = tokio::join!(flush(&self.events), flush(&self.pod_events));
    }

    /// The Events about nodes that this process was the first to record, by reason.
    pub fn recorded_events(&self) -> BTreeMap<String, u64> {
        self.events.recorded.borrow().clone()
    }

    /// A result as the protocol takes it. A failure is logged.
    pub fn outcome<T>(&self, result: Result<T, ApiError>) -> Api<T> {
        result.map_err(|error| match error.failure {
            Failure::Conflict | Failure::NotFound => ApiFailure::Conflict,
            Failure::Denied => ApiFailure::Denied(self.unknown(&error).cause()),
            _ if let Some(pause) = error.retry_after => {
                ApiFailure::Throttled(self.unknown(&error).cause(), jittered(pause))
            }
            _ => self.unknown(&error),
        })
    }

    /// Logs a failure that says nothing about the object.
    pub fn unknown(&self, error: &dyn std::fmt::Display) -> ApiFailure {
        let cause = error.to_string();
        self.warn_rarely(&cause);
        ApiFailure::Unknown(cause.into())
    }

    fn warn_rarely(&self, message: &str) {
        let now = clock::now();
        if self.warned.get().is_none_or(|at| now.since(at) >= WARN_EVERY) {
            self.warned.set(Some(now));
            tracing::warn!("{message}");
        }
    }
}

impl<W: UsesKube> Clock for W {
    fn now(&self) -> Time {
        clock::now()
    }

    async fn sleep_until(&self, time: Time) {
        tokio::time::sleep(time.since(clock::now())).await;
    }

    fn wall_clock(&self) -> SystemTime {
        SystemTime::now()
    }
}

impl<W: UsesKube> Reporter for W {
    fn announce(&self, event: FenceEvent) {
        self.api().events.push(event);
    }

    fn announce_on_pod(&self, pod: &Pod, record: &Record, message: String) {
        self.api().pod_events.push_on_pod(pod, &record.boot, message);
    }

    fn info(&self, message: &str) {
        tracing::info!("{message}");
    }

    fn warn(&self, message: &str) {
        tracing::warn!("{message}");
    }

    fn warn_rarely(&self, message: &str) {
        self.api().warn_rarely(message);
    }
}

impl<W: UsesKube> NodeApi for W {
    async fn node(&self, name: &NodeName) -> Api<Option<Node>> {
        self.api().outcome(self.api().cluster.node(name).await)
    }

    async fn edit_node(&self, node: &Node, edit: Edit) -> Api<()> {
        self.api().outcome(self.api().cluster.edit_node(node, edit).await)
    }

    async fn count_nodes(&self) -> Api<u32> {
        self.api().outcome(self.api().cluster.count_nodes().await)
    }
}

impl<W: UsesKube> LeaseApi for W {
    async fn lease(&self, name: &NodeName) -> Api<Option<Lease>> {
        self.api().outcome(self.api().cluster.lease(name).await)
    }

    async fn write_lease(&self, old: Option<&Lease>, record: Record, deadline: Option<Duration>) -> Api<Lease> {
        match self.api().cluster.write_lease(old, &record, deadline).await {
            // The namespace is missing, and reading the Lease again would not help.
            Err(error) if old.is_none() && error.failure == Failure::NotFound => Err(self.api().unknown(&error)),
            result => self.api().outcome(result),
        }
    }

    async fn sample_leases(&self, position: u16) -> Api<Sample> {
        self.api().outcome(self.api().cluster.sample_leases(position).await)
    }

    async fn ward_leases(&self, guardian: &NodeUid) -> Api<Vec<Arc<Record>>> {
        self.api().outcome(self.api().cluster.ward_leases(guardian).await)
    }

    async fn kubelet_lease(&self, name: &NodeName) -> Api<Option<Version>> {
        self.api().outcome(self.api().cluster.kubelet_lease(name).await)
    }
}

impl<W: UsesKube> PodApi for W {
    async fn pods(&self, node: &NodeName) -> Api<Vec<Pod>> {
        self.api().outcome(self.api().cluster.pods_on(node).await)
    }

    async fn presence(&self, pod: &Pod) -> Api<Presence> {
        self.api().outcome(self.api().cluster.presence(pod).await)
    }

    async fn request_pod_access(&self, node: &Node) -> Api<()> {
        if W::CONFINED { self.api().outcome(self.api().cluster.request_pod_access(node).await) } else { Ok(()) }
    }

    async fn mark_pod(&self, pod: &Pod, mark: Mark, node: &NodeName, fence: &Fence) -> Api<Pod> {
        self.api().outcome(self.api().cluster.mark_pod(pod, mark, node, fence).await)
    }

    async fn terminate(&self, pod: &Pod) -> Api<()> {
        self.api().outcome(self.api().cluster.terminate(pod).await)
    }

    async fn force_delete(&self, pod: &Pod) -> Api<()> {
        self.api().outcome(self.api().cluster.force_delete(pod).await)
    }

    async fn idle_attachments(&self, node: &NodeName) -> Api<Vec<String>> {
        self.api().outcome(self.api().cluster.idle_attachments(node).await)
    }
}
