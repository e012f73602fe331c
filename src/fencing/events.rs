//! Turning events into log lines, Events and counts. An Event waits here while the API is away.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, SystemTime};

use tokio::sync::Notify;

use crate::cluster::events::Event;
use crate::cluster::{Cluster, Failure};
use crate::protocol::event::FenceEvent;
use crate::protocol::eviction::{NODE_FENCED, Pod};
use crate::protocol::ids::BootId;

const MOST_WAITING: usize = 128;
const MOST_WAITING_ON_PODS: usize = 2048;
const REMEMBERED: usize = 256;
const RETRY: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct EventQueue {
    waiting: RefCell<VecDeque<Event>>,
    arrived: Notify,
    /// Recent events. A procedure may repeat one for as long as its cause lasts.
    seen: RefCell<VecDeque<FenceEvent>>,
    /// The Events that this agent was the first to record, by reason. So the sum over all agents counts each once.
    pub recorded: RefCell<BTreeMap<String, u64>>,
}

impl EventQueue {
    pub fn push(&self, event: FenceEvent) {
        let (mut seen, mut waiting) = (self.seen.borrow_mut(), self.waiting.borrow_mut());
        if seen.iter().any(|old| (old.reason, &old.uid, &old.occasion) == (event.reason, &event.uid, &event.occasion)) {
            return;
        }
        let (reason, warning) = (format!("{:?}", event.reason), event.reason.is_warning());
        match warning {
            true => tracing::warn!("{} {reason}: {}", event.node, event.message),
            false => tracing::info!("{} {reason}: {}", event.node, event.message),
        }
        if waiting.len() < MOST_WAITING {
            let (name, uid, message) = (event.node.to_string(), event.uid.to_string(), event.message.clone());
            let occasion = event.occasion.clone();
            waiting.push_back(Event {
                namespace: None,
                name,
                uid,
                warning,
                reason,
                message,
                occasion,
                at: SystemTime::now(),
            });
            self.arrived.notify_one();
        }
        seen.truncate(REMEMBERED - 1);
        seen.push_front(event);
    }

    /// Queues the Event that tells a pod that this boot of its node is fenced.
    pub fn push_on_pod(&self, pod: &Pod, boot: &BootId, message: String) {
        let mut waiting = self.waiting.borrow_mut();
        if waiting.len() < MOST_WAITING_ON_PODS {
            waiting.push_back(Event {
                namespace: Some(pod.namespace.clone()),
                name: pod.name.clone(),
                uid: pod.uid.clone(),
                warning: true,
                reason: NODE_FENCED.into(),
                message,
                occasion: boot.to_string(),
                at: SystemTime::now(),
            });
            self.arrived.notify_one();
        }
    }

    pub async fn deliver(&self, cluster: &Cluster, node: &str) {
        loop {
            self.arrived.notified().await;
            while !self.flush(cluster, node).await {
                tokio::time::sleep(RETRY).await;
            }
        }
    }

    /// Sends what is waiting. False if some is left.
    pub async fn flush(&self, cluster: &Cluster, node: &str) -> bool {
        loop {
            let Some(event) = self.waiting.borrow().front().cloned() else { return true };
            match cluster.record_event(node, &event).await {
                Ok(new) => *self.recorded.borrow_mut().entry(event.reason).or_default() += u64::from(new),
                Err(error) if error.failure == Failure::Invalid => tracing::warn!("{error}"),
                // The pod's namespace is being deleted, or is gone.
                Err(error)
                    if event.namespace.is_some() && matches!(error.failure, Failure::Denied | Failure::NotFound) => {}
                Err(_) => return false,
            }
            self.waiting.borrow_mut().pop_front();
        }
    }
}
