//! Events, recorded in the background so that no check waits for the API server.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::sync::Semaphore;

use crate::cluster::events::Event;
use crate::cluster::pods::Pod;
use crate::cluster::{Cluster, Failure};

const TRIES: u32 = 4;
const RETRY: Duration = Duration::from_secs(10);
/// The most characters in a message, which may quote a pod's annotation or the config.
const MAX_MESSAGE_CHARS: usize = 1000;

/// Events that may be on their way at once. More are dropped: the log has them all.
static QUEUE_SLOTS: Semaphore = Semaphore::const_new(256);
/// They go one by one, so that they share a connection.
static SEND_LOCK: Semaphore = Semaphore::const_new(1);

/// Records Events in the name of the agent on `node`. Cheap to clone.
#[derive(Clone)]
pub struct EventRecorder {
    pub cluster: Cluster,
    pub node: Arc<str>,
}

impl EventRecorder {
    /// Logs a warning about a pod, and records it as an Event.
    pub fn report(&self, pod: &Pod, reason: &str, message: &str) {
        self.report_once(pod, reason, message, format!("{:?}", SystemTime::now()));
    }

    /// The same, but only the first Event about each `occasion` is kept.
    pub fn report_once(&self, pod: &Pod, reason: &str, message: &str, occasion: String) {
        let (at, message) = (SystemTime::now(), truncate(message));
        tracing::warn!("pod {}/{}: {}", pod.namespace, pod.name, message.escape_debug());
        let (namespace, name, uid) = (Some(pod.namespace.clone()), pod.name.clone(), pod.uid.clone());
        self.record(Event { namespace, name, uid, warning: true, reason: reason.into(), message, occasion, at });
    }

    pub fn record(&self, event: Event) {
        let (Ok(slot), recorder) = (QUEUE_SLOTS.try_acquire(), self.clone()) else { return };
        tokio::spawn(async move {
            let (_slot, _permit) = (slot, SEND_LOCK.acquire().await);
            for tries in 1..=TRIES {
                let Err(error) = recorder.cluster.record_event(&recorder.node, &event).await else { return };
                if tries == TRIES || !matches!(error.failure, Failure::Unreachable | Failure::Server) {
                    return tracing::warn!("{error}");
                }
                tokio::time::sleep(RETRY).await;
            }
        });
    }
}

/// As much of `message` as an Event or a condition takes.
pub fn truncate(message: &str) -> String {
    message.chars().take(MAX_MESSAGE_CHARS).collect()
}
