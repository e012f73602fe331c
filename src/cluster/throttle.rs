//! Leaving an overloaded API server alone for as long as it asks, and giving a slow one time.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::ApiError;
use crate::protocol::patience::{Patience, USUAL_DEADLINE};
use crate::sys::clock;

/// What a server says while its cache of one kind fills. That may never end, and other kinds are served meanwhile.
const ONE_KIND: &str = "storage is (re)initializing";

/// Whether a request waits for a `Retry-After` that another one got.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Urgency {
    Ordinary,
    /// It waits out only its own, before it gives its failure. With a deadline of its own, it leaves that to its caller.
    Fencing,
    /// It waits for none, because the writer of the node's Lease waits for it.
    Withdrawal,
}

/// What one process has learnt of the server's load.
#[derive(Default)]
pub(super) struct Throttle {
    /// The time until which ordinary requests wait.
    until: Mutex<Option<Instant>>,
    patience: Mutex<Patience>,
}

impl Throttle {
    /// Sends `request` once, when its turn has come. `deadline`, or else the usual one, counts from then.
    pub async fn send<T>(
        &self,
        urgency: Urgency,
        deadline: Option<Duration>,
        what: String,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, ApiError> {
        let until = self.until.lock().filter(|until| urgency == Urgency::Ordinary && *until > Instant::now());
        if let Some(until) = until {
            sleep_until(until).await;
        }
        let sent = clock::now();
        let deadline = deadline.or((urgency == Urgency::Withdrawal).then_some(USUAL_DEADLINE));
        let allowed = deadline.unwrap_or_else(|| self.patience.lock().deadline(sent));
        let result = timeout(allowed, request).await;
        if deadline.is_none() {
            self.patience.lock().note(sent, clock::now());
        }
        let mut error = match result {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(error)) => self.note(ApiError::from_kube(what, &error)),
            Err(_) => ApiError::timed_out(what, allowed),
        };
        if let Some(pause) = error.retry_after.take_if(|_| urgency == Urgency::Fencing && deadline.is_none()) {
            sleep(jittered(pause)).await;
        }
        Err(error)
    }

    fn note(&self, error: ApiError) -> ApiError {
        if let Some(pause) = error.retry_after.filter(|_| !error.detail.contains(ONE_KIND)) {
            let mut until = self.until.lock();
            *until = (*until).max(Some(Instant::now() + jittered(pause)));
        }
        error
    }
}

/// `pause`, and up to half as much again, so that agents that failed together do not come back together.
pub fn jittered(pause: Duration) -> Duration {
    pause + pause.mul_f64(f64::from(getrandom::u32().unwrap_or(0)) / f64::from(u32::MAX)) / 2
}
