//! Keeping the Node's conditions and Belay's annotation true.

use std::time::Duration;

use super::live::Live;
use crate::cluster::ApiError;
use crate::cluster::conditions::Condition;
use crate::cluster::nodes::FENCING;
use crate::protocol::agent::{Agent, View};
use crate::protocol::node::Taint;
use crate::protocol::record::{Record, State};

/// Heartbeats must go unanswered for this long before the condition changes, so that it does not flap.
const SILENCE: Duration = Duration::from_secs(3);

pub(super) async fn keep(agent: &Agent<Live>) {
    loop {
        agent.next_pulse().await;
        match once(agent).await {
            Ok(false) => {}
            // The watch needs a moment to show the write.
            Ok(true) => tokio::time::sleep(Duration::from_millis(500)).await,
            Err(error) => {
                agent.world().warn(error);
                tokio::time::sleep(Duration::from_secs(5)).await;
            }
        }
    }
}

/// Writes what the Node does not show yet. True if there was anything.
pub(super) async fn once(agent: &Agent<Live>) -> Result<bool, ApiError> {
    let context = &agent.world().context;
    let own = context.own_node.borrow().items.values().next().cloned();
    let record = agent.view().record.clone().filter(|_| agent.view().writes.failing_since.is_none());
    let Some((own, record)) = own.zip(record).filter(|(own, record)| own.node.uid == record.uid) else {
        return Ok(false);
    };
    let conditions = [heartbeat(&agent.view(), &record), armed(&record)];
    let word = match (record.state, &own.node.taint) {
        (State::Fenced, _) | (_, Taint::Ours(_)) => "fenced",
        (State::Armed, _) => "armed",
        (State::Unarmed, _) if record.rehearsing => "observing",
        (State::Unarmed, _) => "unarmed",
    };
    let stale = own.fencing.as_deref() != Some(word);
    if stale {
        context.cluster.annotate_node(&own.node, FENCING, Some(word)).await?;
    }
    Ok(context.cluster.set_conditions(&own, &conditions, &[]).await? || stale)
}

fn heartbeat(view: &View, record: &Record) -> Condition {
    let condition = |status, reason, message: &str| Condition::new("Heartbeat", status, reason, message);
    let Some(report) = view.report.as_ref().filter(|_| !view.stopping) else {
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
    match (record.state, &record.why) {
        (State::Armed, _) => Condition::new("Armed", true, "Armed", "the node resets itself if it is cut off"),
        (State::Unarmed, Some(why)) => Condition::new("Armed", false, &why.reason, &why.message),
        (State::Unarmed, None) => Condition::new("Armed", false, "Unarmed", "the node is not armed"),
        (State::Fenced, _) => Condition::new("Armed", false, "Fenced", "this boot was proven to be over"),
    }
}
