//! What one pod may use of the agent, so that a noisy one cannot starve the rest.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::node::cgroup::Origin;
use crate::peers::{CallError, ErrorCode};

/// The most bytes in a request's head, and in its body.
pub const REQUEST_BYTES: usize = 16 * 1024;
/// The longest that a request's head, or its body, may take to arrive.
pub const REQUEST_TIME: Duration = Duration::from_secs(5);
/// Open connections for each pod.
const CONNECTIONS: usize = 16;
/// Refused connections of each pod that stay open until their refusal is read. Further ones are closed at once.
const REFUSALS: usize = 4;
/// A pod may connect this many times at once, and then once every `INTERVAL`.
const BURST: u32 = 40;
const INTERVAL: Duration = Duration::from_millis(100);

/// Each caller's quota. Every user outside a pod has one too.
#[derive(Default)]
pub struct Limits(Mutex<HashMap<(Origin, u32), Quota>>);

struct Quota {
    connections: Arc<Semaphore>,
    refusals: Arc<Semaphore>,
    /// A token bucket, kept as the time at which it will be full again.
    bucket_full_at: Instant,
}

/// What to do with a new connection. Each permit is to be held until it closes.
pub enum Admission {
    Serve(OwnedSemaphorePermit),
    Refuse(CallError, Option<OwnedSemaphorePermit>),
}

/// The processes that were refused a moment ago. To turn them away again takes no look at `/proc`.
#[derive(Default)]
pub struct RecentRefusals(HashMap<i32, (CallError, Instant)>);

impl RecentRefusals {
    pub fn insert(&mut self, pid: i32, refusal: CallError, now: Instant) {
        self.0.retain(|_, (_, until)| now < *until);
        self.0.insert(pid, (refusal, now + INTERVAL));
    }

    pub fn get(&self, pid: i32, now: Instant) -> Option<&CallError> {
        self.0.get(&pid).filter(|(_, until)| now < *until).map(|(refusal, _)| refusal)
    }
}

impl Limits {
    pub fn admit(&self, origin: &Origin, user: u32, now: Instant) -> Admission {
        let mut quotas = self.0.lock();
        quotas.retain(|_, quota| quota.is_in_use(now));
        let key = (origin.clone(), if *origin == Origin::Node { user } else { 0 });
        let quota = quotas.entry(key).or_insert_with(|| Quota {
            connections: Arc::new(Semaphore::new(CONNECTIONS)),
            refusals: Arc::new(Semaphore::new(REFUSALS)),
            bucket_full_at: now,
        });
        let limit = match quota.connections.clone().try_acquire_owned() {
            Ok(permit) if quota.bucket_full_at < now + INTERVAL * BURST => {
                quota.bucket_full_at = quota.bucket_full_at.max(now) + INTERVAL;
                return Admission::Serve(permit);
            }
            Ok(_) => format!("a pod may connect {BURST} times at once, and then once every {INTERVAL:?}"),
            Err(_) => format!("a pod may hold {CONNECTIONS} connections at once"),
        };
        let refusal = ErrorCode::Busy.because(format!("too many calls: {limit}"));
        Admission::Refuse(refusal, quota.refusals.clone().try_acquire_owned().ok())
    }
}

impl Quota {
    fn is_in_use(&self, now: Instant) -> bool {
        // Each permit holds its semaphore.
        self.bucket_full_at > now || Arc::strong_count(&self.connections) > 1 || Arc::strong_count(&self.refusals) > 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(uid: &str) -> Origin {
        Origin::Pod(uid.into())
    }

    #[test]
    fn a_pod_at_its_limit_is_refused_under_any_user_and_others_are_served() {
        let (limits, now) = (Limits::default(), Instant::now());
        let mut held: Vec<_> = (0..16).map(|user| limits.admit(&pod("noisy"), user, now)).collect();
        assert!(held.iter().all(|it| matches!(it, Admission::Serve(_))));
        let refused: Vec<_> = (0..9).map(|_| limits.admit(&pod("noisy"), 99, now)).collect();
        assert!(matches!(&refused[0], Admission::Refuse(why, _) if why.message.contains("16 connections")));
        assert_eq!(refused.iter().filter(|it| matches!(it, Admission::Refuse(_, Some(_)))).count(), REFUSALS);
        assert!(matches!(limits.admit(&pod("quiet"), 0, now), Admission::Serve(_)));
        held.pop();
        assert!(matches!(limits.admit(&pod("noisy"), 0, now), Admission::Serve(_)));
    }

    #[test]
    fn a_burst_is_served_and_then_the_rate_holds() {
        let (limits, now) = (Limits::default(), Instant::now());
        let served = |at| (0..100).filter(|_| matches!(limits.admit(&pod("a"), 0, at), Admission::Serve(_))).count();
        assert_eq!(served(now), 40);
        assert_eq!(served(now + Duration::from_secs(1)), 10);
    }

    #[test]
    fn a_refusal_stands_for_that_process_alone_and_only_until_its_next_turn() {
        let (mut recent_refusals, now) = (RecentRefusals::default(), Instant::now());
        recent_refusals.insert(7, ErrorCode::Busy.because("too many calls"), now);
        let stands = |pid, at| recent_refusals.get(pid, at).is_some();
        assert!(stands(7, now) && !stands(8, now) && !stands(7, now + INTERVAL));
    }

    #[test]
    fn nothing_is_kept_of_a_pod_that_has_gone_quiet() {
        let (limits, now) = (Limits::default(), Instant::now());
        (0..200).for_each(|nth| drop(limits.admit(&pod(&nth.to_string()), 0, now)));
        limits.admit(&Origin::Node, 0, now + Duration::from_secs(1));
        assert_eq!(limits.0.lock().len(), 1);
    }
}
