//! Supplying the keeper with its port, its keys and the cluster's identity.
//!
//! When the Secret changes, the keeper gets the new key beside the old. The old one goes only when every
//! armed node's Lease shows the new one, so a node that cannot read the Secret keeps its guardians.

use std::time::Duration;

use super::world::KubeWorld;
use crate::keeper::control::{Reply, Request, Setup};
use crate::protocol::agent::Agent;
use crate::protocol::time::{Backoff, Time};
use crate::protocol::wire::{Key, MOST_KEYS};
use crate::sys::clock;

/// The shortest time between looks at whether old keys can go. It also lets unarmed nodes catch up.
const LOOK_EVERY: Duration = Duration::from_secs(15);
const RETRY: Duration = Duration::from_secs(2);

pub(super) async fn supply(agent: &Agent<KubeWorld>) {
    let live = agent.world();
    let watch = live.cluster.watch_key();
    let secret = watch.subscribe();
    let (mut keys, mut look_at, mut retry_at) = (Vec::<Key>::new(), Time(0), Time(0));
    let mut pause = Backoff::default();
    loop {
        agent.next_pulse().await;
        // An agent that only disarms has no config, and must leave the keeper's port as it is.
        if agent.view().stopping {
            continue;
        }
        let Some(cluster) = live.cluster.known_identity() else { continue };
        let facts =
            |r: &Reply| (r.fingerprints.clone(), r.listening.clone().ok(), r.cluster.as_deref() != Some(cluster));
        let Ok((held, port, moved)) = live.keeper.borrow().as_ref().map(facts).map_err(drop) else { continue };
        if keys.is_empty() && !held.is_empty() {
            let Some(reply) = live.ask(&Request::Keys).await else { continue };
            (keys, look_at) = (reply.keys, clock::now() + LOOK_EVERY);
        }
        let (listed, current) = (secret.borrow().listed, secret.borrow().items.values().next().cloned());
        match current.as_deref() {
            Some(Ok(key)) if keys.first() != Some(key) => {
                promote(&mut keys, key);
                (look_at, retry_at, pause) = (clock::now() + LOOK_EVERY, Time(0), Backoff::default());
            }
            Some(Ok(key)) if keys.len() > 1 && clock::now() >= look_at => {
                match live.cluster.armed_without_key(&key.fingerprint()).await {
                    Ok(None) => {
                        tracing::info!("every armed node has the new key, so the old one is dropped");
                        keys.truncate(1);
                    }
                    Ok(Some(node)) => live.warn(format!("the old key stays in use until {node} has the new one")),
                    Err(error) => live.warn(error),
                }
                look_at = clock::now() + pause.next(LOOK_EVERY, LOOK_EVERY * 20);
            }
            Some(Err(problem)) => live.warn(problem),
            None if listed && clock::now() >= retry_at => {
                create(live).await.unwrap_or_else(|error| live.warn(error));
                retry_at = clock::now() + RETRY;
            }
            _ => {}
        }
        let setup = Setup { port: live.config().fencing.port.get(), keys: keys.clone(), cluster: Some(cluster.into()) };
        let new_keys = !keys.iter().map(Key::fingerprint).eq(held);
        if !keys.is_empty() && (new_keys || moved || (port != Some(setup.port) && clock::now() >= retry_at)) {
            live.ask(&Request::Setup(setup)).await;
            retry_at = clock::now() + RETRY;
        }
    }
}

/// Makes `key` the newest. The oldest always stays, because a node that is behind holds that one.
fn promote(keys: &mut Vec<Key>, key: &Key) {
    keys.retain(|old| old != key);
    keys.insert(0, key.clone());
    if keys.len() > MOST_KEYS {
        keys.remove(MOST_KEYS - 1);
    }
}

async fn create(live: &KubeWorld) -> anyhow::Result<()> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|error| anyhow::anyhow!("no random numbers for a key: {error}"))?;
    Ok(live.cluster.create_key(&bytes).await?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_quick_rotations_keep_the_first_key() {
        let mut keys = Vec::new();
        (0..9).for_each(|number| promote(&mut keys, &Key::from_secret(&[number])));
        assert_eq!(keys, [8, 7, 6, 0].map(|number| Key::from_secret(&[number])));
    }
}
