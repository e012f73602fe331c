//! Giving the keeper its keys, its port and the cluster's identity, and dropping an old key (rule K).
//!
//! When the Secret changes, the keeper gets the new key beside the old. The old one goes only when those who count on
//! this keeper, or on whom it counts, show the new one in their Leases. So a node that cannot read the Secret is still
//! heard, whether it is a ward or a guardian.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::agent::Agent;
use super::control::{Request, Setup};
use super::ids::{NodeName, NodeUid};
use super::record::State;
use super::time::{Backoff, Time};
use super::wire::{Key, MOST_KEYS};
use super::world::{Api, Base, KeyApi, LeaseApi, Watched};

/// The shortest and the longest time between checks of whether old keys can go. The first wait also lets the nodes
/// catch up on which nobody counts.
const CHECK_AFTER: (Duration, Duration) = (Duration::from_secs(15), Duration::from_secs(300));
/// A candidate that has answered a probe within this time may still be chosen as a guardian.
const ANSWERED_LATELY: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);

/// The keys that the keeper should hold, newest first, and their fingerprints.
#[derive(Default)]
struct KeyRing {
    keys: Vec<Key>,
    fingerprints: Arc<[Arc<str>]>,
}

impl KeyRing {
    fn of(keys: Vec<Key>) -> Self {
        Self { fingerprints: keys.iter().map(Key::fingerprint).collect(), keys }
    }

    /// The ring with `key` as its newest. The oldest always stays, because a node that is behind holds that one.
    fn with_newest(mut self, key: Key) -> Self {
        self.keys.retain(|old| *old != key);
        self.keys.insert(0, key);
        if self.keys.len() > MOST_KEYS {
            self.keys.remove(MOST_KEYS - 1);
        }
        Self::of(self.keys)
    }
}

impl<W: Base + KeyApi + LeaseApi> Agent<W> {
    pub(super) async fn supply_keys(&self) {
        let (mut ring, mut check_at, mut retry_at) = (KeyRing::default(), Time(0), Time(0));
        let (world, mut pause) = (&self.world, Backoff::default());
        loop {
            self.next_tick().await;
            // An agent that only disarms has no config, and must leave the keeper's port as it is.
            let reply = self.view().reply.clone().filter(|_| !self.view().stopping);
            let (Some(reply), Some(cluster)) = (reply, world.cluster_id()) else { continue };
            if ring.keys.is_empty() && !reply.fingerprints.is_empty() {
                let Some(held) = self.ask_keeper(&Request::Keys).await else { continue };
                (ring, check_at) = (KeyRing::of(held.keys), self.check_after(CHECK_AFTER.0));
            }
            match (world.key(), &reply.report.identity) {
                (Watched::Seen(Ok(key)), _) if ring.keys.first() != Some(&key) => {
                    ring = ring.with_newest(key);
                    (check_at, retry_at, pause) = (self.check_after(CHECK_AFTER.0), Time(0), Backoff::default());
                }
                (Watched::Seen(Ok(key)), Some(me)) if ring.keys.len() > 1 && world.now() >= check_at => {
                    match self.node_without_key(&me.uid, &ring.fingerprints[0]).await {
                        Ok(None) => {
                            world.info("every node that needs the new key has it, so the old one is dropped");
                            ring = KeyRing::of(vec![key]);
                        }
                        Ok(Some(node)) => {
                            world.warn_rarely(&format!("the old key stays in use until {node} has the new one"));
                        }
                        Err(_) => {}
                    }
                    check_at = self.check_after(pause.next(CHECK_AFTER.0, CHECK_AFTER.1));
                }
                (Watched::Seen(Err(problem)), _) => world.warn_rarely(&problem),
                (Watched::Gone, _) if world.now() >= retry_at => {
                    let _ = world.create_key().await;
                    retry_at = world.now() + RETRY;
                }
                _ => {}
            }
            let port = world.settings().port;
            let outdated = ring.fingerprints != reply.fingerprints || reply.cluster.as_deref() != Some(cluster);
            let wrong_port = reply.listening != Ok(port) && world.now() >= retry_at;
            if !ring.keys.is_empty() && (outdated || wrong_port) {
                let setup = Setup { port, keys: ring.keys.clone(), cluster: Some(cluster.into()) };
                self.ask_keeper(&Request::Setup(setup)).await;
                retry_at = world.now() + RETRY;
            }
        }
    }

    /// A node for whose sake the old keys must stay, because its Lease does not show the new one.
    async fn node_without_key(&self, me: &NodeUid, fingerprint: &str) -> Api<Option<NodeName>> {
        // A proof takes the answers of a ward's other guardians.
        let wards = self.world.ward_leases(me).await?;
        let armed_wards = wards.iter().filter(|ward| ward.state == State::Armed);
        let mut guardians = self.own_guardians();
        guardians.extend(armed_wards.flat_map(|ward| ward.guardians.iter()).map(|guardian| guardian.name.clone()));
        for name in guardians.iter().filter(|name| **name != self.me.name) {
            // A guardian with no Lease has been removed, as a compromised node is before a rotation.
            let lease = self.world.lease(name).await?;
            if lease.is_some_and(|lease| lease.record.is_none_or(|record| record.key.as_deref() != Some(fingerprint))) {
                return Ok(Some(name.clone()));
            }
        }
        // These two come last, because a node may have armed, or this one taken a guardian, during those reads.
        let armed = self.world.armed_without_key(fingerprint).await?;
        Ok(armed.or_else(|| self.own_guardians().difference(&guardians).next().cloned()))
    }

    /// The guardians on which this node's permit rests, and those that it may be about to take.
    fn own_guardians(&self) -> BTreeSet<NodeName> {
        let view = self.view();
        // A node arms only while its guardians answer.
        let needs_them = view.report().is_none_or(|report| report.watchdog.is_bound() || !report.unanswered());
        let written = view.lease.record.iter().map(|record| &record.guardians);
        let sets = view.report().into_iter().flat_map(|report| &report.sets).chain(written).chain(&view.chosen);
        let selected = sets.filter(|_| needs_them).flat_map(|set| set.iter()).map(|guardian| &guardian.name);
        let answering = view.report().into_iter().flat_map(|report| {
            let lately = |sent: Time| report.now.since(sent) < ANSWERED_LATELY;
            report.contacts.iter().filter(move |contact| contact.promised.is_some_and(lately))
        });
        selected.chain(answering.map(|contact| &contact.name)).cloned().collect()
    }

    /// When to check after `pause`. All agents see a new key at once, so each adds its own turn.
    fn check_after(&self, pause: Duration) -> Time {
        self.world.now() + pause + self.own_turn()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_quick_rotations_keep_the_first_key() {
        let ring = (0..9).fold(KeyRing::default(), |ring, number| ring.with_newest(Key::from_secret(&[number])));
        assert_eq!(ring.keys, [8, 7, 6, 0].map(|number| Key::from_secret(&[number])));
    }
}
