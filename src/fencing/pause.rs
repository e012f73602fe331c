//! `belay disarm`: keeping nodes unarmed until a set time, and seeing that each has taken that in.
//!
//! The time is an annotation on the Node. The agent reads it by the node's own clock, and arms again without help.
//! The power controller reads it too.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use anyhow::bail;
use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep, timeout_at};

use super::fleet::{Presence, presence};
use crate::cluster::node_list::ListedNode;
use crate::cluster::nodes::DISARMED_UNTIL;
use crate::cluster::{ApiError, Cluster, Failure};
use crate::protocol::ids::{NodeName, listed};
use crate::protocol::record::{Record, State};

/// How many Nodes are changed at once.
const AT_ONCE: usize = 16;
const POLL: Duration = Duration::from_millis(250);
/// The end of the year 9999, after which RFC 3339 has no times.
const LAST_SECOND: u64 = 253_402_300_799;

/// The reasons that only an operator can end, in any release.
const LASTING: [&str; 5] = ["Disabled", "NotAnnotated", "ControlPlane", "ObserveMode", "UnknownMode"];
/// The reasons that an agent which knew of this pause would not give.
const UNAWARE: [&str; 6] = ["Paused", "Starting", "Rearming", "Alone", "NoGuardian", "PowerOnly"];

/// The nodes that an operator has named, as they were before any change.
pub struct Selection {
    cluster: Cluster,
    members: Vec<ListedNode>,
    listed_at: SystemTime,
}

/// How far one node has come.
pub struct PausedNode {
    /// Its name.
    pub name: NodeName,
    /// When it may arm again, by its own clock.
    pub until: String,
    /// Why it may still be armed, arm, or be switched off.
    pub obstacle: Option<String>,
}

/// One node, while the command waits for it.
struct Target {
    paused: PausedNode,
    annotated: bool,
    /// The Lease's counter when it was first read after the annotation.
    counter: Option<u64>,
}

impl Selection {
    /// Finds the nodes of these names, or all if there is none. It changes nothing.
    pub async fn find(cluster: Cluster, names: &[String]) -> anyhow::Result<Self> {
        let mut members = cluster.node_list().await?;
        let unknown: Vec<_> = names.iter().filter(|name| find(&members, name).is_none()).collect();
        if !unknown.is_empty() {
            bail!("there is no node {}; nothing was done", listed(unknown));
        }
        members.retain(|member| names.is_empty() || names.iter().any(|name| name == member.node.name.as_str()));
        Ok(Self { cluster, members, listed_at: SystemTime::now() })
    }

    /// Disarms the nodes for `span`, and waits for up to `limit` until none has an obstacle.
    pub async fn pause(self, span: Duration, limit: Duration) -> anyhow::Result<Vec<PausedNode>> {
        let target = |member: &ListedNode| {
            let (name, until) = (member.node.name.clone(), end_of_pause(member, self.listed_at, span));
            let obstacle = Some("the time ran out before its Node was annotated".into());
            (name.clone(), Target { paused: PausedNode { name, until, obstacle }, annotated: false, counter: None })
        };
        let mut targets: BTreeMap<_, _> = self.members.iter().map(target).collect();
        let deadline = Instant::now() + limit;
        timeout_at(deadline, self.converge(&mut targets)).await.unwrap_or(Ok(()))?;
        Ok(targets.into_values().map(|target| target.paused).collect())
    }

    /// Ends the nodes' pauses, and says how many had one.
    pub async fn resume(self) -> anyhow::Result<usize> {
        let paused: Vec<_> = self.members.iter().filter(|member| member.node.disarmed_until.is_some()).collect();
        let mut outcomes = stream::iter(&paused).map(|member| self.annotate(member, None)).buffer_unordered(AT_ONCE);
        while let Some(outcome) = outcomes.next().await {
            outcome.or_else(|error| if error.failure == Failure::NotFound { Ok(()) } else { Err(error) })?;
        }
        Ok(paused.len())
    }

    /// Returns once one list shows every target disarmed. It fails only for want of a right.
    async fn converge(&self, targets: &mut BTreeMap<NodeName, Target>) -> Result<(), ApiError> {
        loop {
            self.annotate_the_rest(targets).await?;
            let started = Instant::now();
            let members = self.cluster.node_list().await;
            for target in targets.values_mut().filter(|target| target.annotated) {
                target.paused.obstacle = match &members {
                    Ok(members) => target.review(find(members, target.paused.name.as_str()), SystemTime::now()),
                    Err(error) => Some(error.to_string()),
                };
            }
            if targets.values().all(|target| target.paused.obstacle.is_none()) {
                return Ok(());
            }
            // The larger the cluster and the busier its API server, the less often it is listed.
            sleep(POLL.max(started.elapsed() * 2)).await;
        }
    }

    async fn annotate_the_rest(&self, targets: &mut BTreeMap<NodeName, Target>) -> Result<(), ApiError> {
        // Both are in the order of the nodes' names.
        let rest = self.members.iter().zip(targets.values_mut()).filter(|(_, target)| !target.annotated);
        let annotate = async |(member, target): (&ListedNode, &mut Target)| {
            let outcome = self.annotate(member, Some(&target.paused.until)).await;
            let obstacle = match outcome {
                Err(error) if error.failure == Failure::Denied => return Err(error),
                Err(error) if error.failure != Failure::NotFound => error.to_string(),
                _ => {
                    target.annotated = true;
                    "the time ran out before its Lease was read".into()
                }
            };
            target.paused.obstacle = Some(obstacle);
            Ok(())
        };
        let mut outcomes = stream::iter(rest).map(annotate).buffer_unordered(AT_ONCE);
        while outcomes.next().await.transpose()?.is_some() {}
        Ok(())
    }

    async fn annotate(&self, member: &ListedNode, until: Option<&str>) -> Result<(), ApiError> {
        self.cluster.annotate_node(&member.node, DISARMED_UNTIL, until).await
    }
}

impl Target {
    /// What stands between the node and being sure that it is unarmed, and stays so.
    fn review(&mut self, member: Option<&ListedNode>, now: SystemTime) -> Option<String> {
        // A machine whose Node is gone cannot be tainted, and disarms once it sees that.
        let member = member?;
        let held = member.node.disarmed_until.map(rfc3339);
        if held.as_ref() != Some(&self.paused.until) {
            return Some(format!("someone else has changed its annotation {DISARMED_UNTIL}"));
        }
        // The controller records a Job by compare-and-swap, so it can start none that this version of the Node lacks.
        if let Some(job) = member.node.power.fence().and_then(|fence| fence.job.as_ref()) {
            return Some(format!("Job {} in the namespace belay-power may still switch it off or on", job.name));
        }
        let condition = member.conditions.iter().find(|condition| condition.kind == "belay.dev/Armed");
        let shown_armed = condition.is_some_and(|condition| condition.status == Some(true));
        let obstacle = match (presence(member, now), member.record()) {
            (Presence::Unknown, _) => "its Lease is damaged or of a later release; try that release's belay",
            (_, None) if shown_armed => "it was armed and its Lease is gone, so its watchdog may still run",
            // An agent that starts there reads the Node first.
            (_, None) => return None,
            _ if member.has_withdrawn() => return None,
            (_, Some(record)) if self.is_settled(record) && (record.state == State::Fenced || !shown_armed) => {
                return None;
            }
            (Presence::Silent, Some(record)) if record.state != State::Fenced => {
                "its agent is silent; see why Belay's pod or unit does not run, or cannot reach the API server"
            }
            (_, Some(record)) if record.on_isolation.is_none() => {
                "its agent is of a release that ignores `belay disarm`; annotate the Node with fencing/enabled=false"
            }
            (_, Some(_)) => "its agent has not confirmed it; see `belay status` on the node",
        };
        Some(obstacle.into())
    }

    /// Whether the Lease shows that the node is unarmed, and will not arm by itself before its time.
    fn is_settled(&mut self, record: &Record) -> bool {
        let renewed = *self.counter.get_or_insert(record.counter) != record.counter;
        // Only agents that know the annotation say what they do when cut off.
        let obeys = record.on_isolation.is_some();
        match (record.state, record.why.as_ref().map(|why| (why.reason.as_str(), &why.message))) {
            (State::Fenced, _) => obeys,
            (State::Armed, _) | (_, None) => false,
            // An earlier pause may be about to end, so the agent must name this one.
            (_, Some(("Paused", message))) if message.contains(&self.paused.until) => true,
            (_, Some((reason, _))) if LASTING.contains(&reason) => true,
            (_, Some(("Stopping", _))) => obeys,
            // A reason that outranks the pause, from an agent that has been in touch since.
            (_, Some((reason, _))) => obeys && renewed && !UNAWARE.contains(&reason),
        }
    }
}

/// `members` are in the order of their names.
fn find<'a>(members: &'a [ListedNode], name: &str) -> Option<&'a ListedNode> {
    members.binary_search_by(|member| member.node.name.as_str().cmp(name)).ok().map(|index| &members[index])
}

/// Counts from the later of the two clocks, so that a node whose clock is ahead does not arm early.
fn end_of_pause(member: &ListedNode, now: SystemTime, span: Duration) -> String {
    rfc3339(member.renewed.unwrap_or(now).max(now) + span + Duration::from_nanos(999_999_999))
}

/// In whole seconds.
fn rfc3339(time: SystemTime) -> String {
    let last = SystemTime::UNIX_EPOCH + Duration::from_secs(LAST_SECOND);
    humantime::format_rfc3339_seconds(time.clamp(SystemTime::UNIX_EPOCH, last)).to_string()
}

#[cfg(test)]
#[path = "pause_tests.rs"]
mod tests;
