//! Keeping the Node's conditions and Belay's annotation true.

use std::sync::Arc;
use std::time::Duration;

use super::world::KubeWorld;
use crate::cluster::conditions::Condition;
use crate::cluster::nodes::{FENCING, OwnNode};
use crate::cluster::{ApiError, Failure};
use crate::protocol::agent::{Agent, View};
use crate::protocol::node::Taint;
use crate::protocol::record::{Record, State};
use crate::protocol::world::Reporter;

/// Heartbeats must go unanswered for this long before the condition changes, so that it does not flap.
const SILENCE: Duration = Duration::from_secs(3);
/// How long a stopping agent tries to make its last write. It must end within the systemd unit's `TimeoutStopSec`.
const LAST_WRITE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
enum When {
    Changed,
    /// The Node's new revision makes any earlier write fail that is still on its way.
    Always,
}

pub(super) async fn keep(agent: &Agent<KubeWorld>) {
    loop {
        agent.next_tick().await;
        let own = agent.world().own_node.borrow().items.values().next().cloned();
        let written = match write(agent, own.as_deref(), When::Changed).await {
            Err(error) if error.failure == Failure::Conflict => write_afresh(agent, When::Changed).await,
            written => written,
        };
        match written {
            Ok(false) => {}
            Err(error) if error.failure == Failure::Conflict => {}
            // The watch needs a moment to show the write.
            Ok(true) => tokio::time::sleep(Duration::from_millis(500)).await,
            Err(error) => {
                agent.world().warn_rarely(&error.to_string());
                tokio::time::sleep(Duration::from_secs(5)).await;
            }
        }
    }
}

/// The write of an agent that has disarmed and is about to end. Nobody corrects it later, and an `armed` that is left
/// behind holds up an uninstall, so it reads the Node afresh and tries more than once.
pub(super) async fn last(agent: &Agent<KubeWorld>) {
    let attempts = async {
        while written_record(agent).is_some() {
            let Err(error) = write_afresh(agent, When::Always).await else { break };
            if error.failure == Failure::Conflict {
                continue;
            }
            let passing = matches!(error.failure, Failure::Server | Failure::Unreachable);
            agent.world().warn_rarely(&error.to_string());
            if !passing {
                break;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    if tokio::time::timeout(LAST_WRITE, attempts).await.is_err() {
        tracing::warn!("gave up on the Node's conditions and its annotation {FENCING}, which may still say `armed`");
    }
}

/// The node's record, unless the Lease may say something else.
fn written_record(agent: &Agent<KubeWorld>) -> Option<Arc<Record>> {
    agent.view().lease.record.clone().filter(|_| agent.view().lease.writes.failing_since.is_none())
}

async fn write_afresh(agent: &Agent<KubeWorld>, when: When) -> Result<bool, ApiError> {
    let world = agent.world();
    write(agent, world.api.cluster.own_node(&world.name).await?.as_ref(), when).await
}

/// True if it wrote anything.
async fn write(agent: &Agent<KubeWorld>, own: Option<&OwnNode>, when: When) -> Result<bool, ApiError> {
    let world = agent.world();
    let Some((own, record)) = own.zip(written_record(agent)).filter(|(own, record)| own.node.uid == record.uid) else {
        return Ok(false);
    };
    let conditions = [heartbeat(&agent.view(), &record), armed(&record)];
    let word = match (record.state, &own.node.taint) {
        (State::Fenced, _) | (_, Taint::Ours(_)) => "fenced",
        (State::Armed, _) => "armed",
        (State::Unarmed, _) if record.observing => "observing",
        (State::Unarmed, _) => "unarmed",
    };
    let is_shown = own.fencing.as_deref() == Some(word) && conditions.iter().all(|it| own.conditions.contains(it));
    if is_shown && when == When::Changed {
        return Ok(false);
    }
    world.api.cluster.publish_fencing(own, word, &conditions).await.map(|()| true)
}

fn heartbeat(view: &View, record: &Record) -> Condition {
    let condition = |status, reason, message: &str| Condition::new("Heartbeat", status, reason, message);
    let Some(report) = view.report().filter(|_| !view.stopping) else {
        return match view.stopping {
            true => condition(false, "Stopped", "Belay was stopped on this node"),
            false => condition(false, "NoKeeper", "belay-keeper does not answer"),
        };
    };
    if report.promised.is_some_and(|sent| !report.unanswered() || report.now.since(sent) < SILENCE) {
        condition(true, "GuardiansAnswer", "the Lease is renewed, and the node's guardians answer")
    } else if view.alone {
        condition(true, "Alone", "the Lease is renewed, and there is no other agent")
    } else if record.guardians.is_empty() {
        condition(false, "NoGuardian", "the Lease is renewed, but no other agent has answered yet")
    } else {
        condition(false, "GuardiansSilent", "the Lease is renewed, but too few of the node's guardians answer")
    }
}

fn armed(record: &Record) -> Condition {
    let forecast = record.on_isolation.as_ref().map(|forecast| format!("if it is cut off, the node {forecast}"));
    match (record.state, &record.why) {
        (State::Armed, _) => Condition::new("Armed", true, "Armed", forecast.as_deref().unwrap_or("the node is armed")),
        (State::Unarmed, Some(why)) if let Some(forecast) = forecast.filter(|_| record.observing) => {
            Condition::new("Armed", false, &why.reason, format!("{}; once armed, {forecast}", why.message))
        }
        (State::Unarmed, Some(why)) => Condition::new("Armed", false, &why.reason, &why.message),
        (State::Unarmed, None) => Condition::new("Armed", false, "Unarmed", "the node is not armed"),
        (State::Fenced, _) => Condition::new("Armed", false, "Fenced", "this boot was proven to be over"),
    }
}
