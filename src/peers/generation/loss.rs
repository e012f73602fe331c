//! Whether the members with which a generation started are all still there, and if not, why.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use super::record::CauseKind;
use super::{Cause, GroupRecord, Report};
use crate::cluster::pods::Stage;
use crate::cluster::{ApiError, Cluster};
use crate::peers::barrier::{Barrier, Quorum, digest_of, unranked_digest_of};
use crate::peers::explain::first_sentence;
use crate::peers::member::GroupMember;
use crate::peers::state::{GroupState, RankState};
use crate::protocol::node::Taint;
use crate::workloads::RankSet;

/// The members of one table. It may lack those that have exited.
#[derive(Debug)]
pub struct Roster {
    pub digest: String,
    size: Option<u32>,
    pub members: Vec<(u32, Arc<GroupMember>)>,
}

#[derive(Debug)]
pub enum Change {
    Size { from: u32, to: u32 },
    Loss(Loss),
}

/// A member that seems to have gone.
#[derive(Debug)]
pub struct Loss {
    pub rank: u32,
    pub member: Arc<GroupMember>,
    /// Its pod as it is now. One that is out of sight may only have lost its owner or a label.
    pub seen: Option<Arc<GroupMember>>,
}

impl Roster {
    pub fn new(quorum: &Quorum, state: &GroupState) -> Self {
        Self { digest: quorum.digest.clone(), size: state.size, members: quorum.members.clone() }
    }

    /// Finds the members of a generation that has started, if they are unchanged. The slices play no part in that.
    pub fn recall(state: &GroupState, barrier: &Barrier, record: &GroupRecord, report: &Report) -> Option<Self> {
        let member = |(rank, held): (u32, &RankState)| match held {
            RankState::Live(pod) | RankState::Unlisted(pod) | RankState::Finished(pod) => {
                let takes_part = pod.runs() && !pod.is_dead() && !pod.is_cut_off();
                (takes_part && !barrier.is_done(state, rank)).then(|| (rank, pod.clone()))
            }
            _ => None,
        };
        let members: Vec<_> = (0..).zip(&state.ranks).filter_map(member).collect();
        // A record that the report implies has only the table's digest.
        let same = unranked_digest_of(state, &members) == record.remaining_digest
            || digest_of(state, &members) == record.digest;
        same.then(|| Self { digest: report.digest.clone(), size: state.size, members })
    }

    /// What has changed, apart from the ranks that have `exited`. A loss that is certain comes first.
    pub fn change(&self, state: &GroupState, exited: &RankSet) -> Option<Change> {
        if let Some((from, to)) = self.size.zip(state.size).filter(|(from, to)| from != to) {
            return Some(Change::Size { from, to });
        }
        let pods: HashMap<&str, _> = state.placements.iter().map(|(pod, _)| (pod.uid.as_str(), pod)).collect();
        let remaining = self.members.iter().filter(|(rank, _)| !exited.contains(*rank));
        let lost = remaining.filter_map(|(rank, member)| {
            let seen = pods.get(member.uid.as_str()).copied();
            let is_lost = seen.is_none_or(|now| has_gone(member, now));
            is_lost.then(|| Loss { rank: *rank, member: member.clone(), seen: seen.cloned() })
        });
        lost.min_by_key(|loss| loss.seen.is_none()).map(Change::Loss)
    }
}

impl Loss {
    /// Asks the API server what became of the member. `None` if it is well.
    pub async fn cause(self, cluster: &Cluster, namespace: &str) -> Result<Option<Cause>, ApiError> {
        let seen = match self.seen {
            Some(seen) => Some(seen),
            None => {
                let pod = cluster.pod(namespace, &self.member.name).await?.filter(|pod| pod.uid == self.member.uid);
                pod.map(|pod| Arc::new(GroupMember::new(pod, None)))
            }
        };
        if seen.as_ref().is_some_and(|now| !has_gone(&self.member, now)) {
            return Ok(None);
        }
        let (kind, why) = match (cluster.own_node(&self.member.node).await, seen) {
            (_, Some(pod)) if pod.fenced => (CauseKind::Node, "its node was fenced".into()),
            (Ok(Some(node)), _) if node.fencing.as_deref() == Some("fenced") => {
                (CauseKind::Node, "its node was fenced".into())
            }
            (Ok(Some(node)), _) if node.node.taint == Taint::Foreign => {
                (CauseKind::Node, "its node is out of service".into())
            }
            (Ok(Some(node)), _) if !node.node.ready => (CauseKind::Node, "its node is not ready".into()),
            (Ok(None), _) => (CauseKind::Node, "its node was deleted".into()),
            (_, Some(pod)) => (CauseKind::Pod, fate(&pod)),
            (_, None) => (CauseKind::Pod, "its pod was deleted".into()),
        };
        Ok(Some(Cause::of_pod(kind, Some(self.rank), &self.member, &format!("was lost: {why}"), SystemTime::now())))
    }
}

fn has_gone(then: &GroupMember, now: &GroupMember) -> bool {
    let records = then.record.as_ref().zip(now.record.as_ref());
    let has_stopped = records.is_some_and(|(then, now)| then.sandbox != now.sandbox || !now.runs);
    let is_left_out = now.is_cut_off() && !then.is_cut_off();
    now.terminating || now.is_dead() || is_left_out || (has_stopped && now.stage != Stage::Succeeded)
}

fn fate(pod: &GroupMember) -> String {
    match &pod.disruption {
        Some(disruption) => format!("its pod was disrupted ({})", first_sentence(disruption)),
        None if pod.terminating => "its pod was deleted".into(),
        None if pod.stage == Stage::Failed => "its pod has failed".into(),
        None if pod.is_cut_off() => "it is cut off from its peers".into(),
        None => "its container has ended".into(),
    }
}
