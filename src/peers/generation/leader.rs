//! What the lowest rank does for the whole group: it opens generations, and records who has finished.
//!
//! It needs no election. Two ranks that both take themselves for the lowest make the same compare-and-swap.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use super::member::Situation;
use super::{GroupRecord, MemberRecord, MemberState, Phase};
use crate::peers::barrier::{BarrierState, unranked_digest_of};
use crate::peers::explain;
use crate::peers::member::GroupMember;
use crate::peers::state::RankState;
use crate::workloads::Placement;

/// How long past its grace period a deleted pod may still be running.
const KILL_MARGIN_SECONDS: i64 = 2;

#[derive(Debug)]
pub enum Lead {
    Nothing,
    /// The generation cannot start yet, for this reason.
    Wait(String),
    Write(GroupRecord),
}

impl Situation {
    pub fn is_leader(&self) -> bool {
        let holders = (0..)
            .zip(&self.state.ranks)
            .filter(|(rank, held)| held.is_taken() && !self.barrier.is_done(&self.state, *rank));
        let mut candidates =
            holders.filter_map(|(_, held)| held.pod()).filter(|pod| pod.runs() && !pod.is_dead() && !pod.is_cut_off());
        candidates.next().is_some_and(|pod| pod.uid == self.barrier.uid)
    }

    pub fn lead(&self, members: &[Arc<MemberRecord>]) -> Lead {
        let current = members.iter().filter(|member| member.generation == self.record.generation);
        let current: HashMap<&str, &MemberRecord> = current.map(|member| (member.uid.as_str(), &**member)).collect();
        match self.record.phase {
            Phase::Gathering => self.open(&current),
            Phase::Running => self.record_finished(&current).map_or(Lead::Nothing, Lead::Write),
            Phase::Finished | Phase::Failed => Lead::Nothing,
        }
    }

    fn open(&self, members: &HashMap<&str, &MemberRecord>) -> Lead {
        let Ok(BarrierState::Open(quorum)) = self.barrier.evaluate(&self.state) else { return Lead::Nothing };
        let present = format!("{} of {}", quorum.members.len(), self.state.ranks.len());
        let is_prepared =
            |pod: &GroupMember| members.get(pod.uid.as_str()).is_some_and(|it| it.digest == quorum.digest);
        let late: Vec<u32> =
            quorum.members.iter().filter(|(_, pod)| !is_prepared(pod)).map(|(rank, _)| *rank).collect();
        if !late.is_empty() {
            return Lead::Wait(format!("{present}; {} not ready to start", explain::ranks(&late)));
        }
        if let Some(pod) = self.lingering() {
            return Lead::Wait(format!(
                "{present}; pod {} has left the group, and may still run its program",
                pod.name
            ));
        }
        let failures = self.record.failures.saturating_add(self.record.blames_a_program().into());
        Lead::Write(GroupRecord {
            phase: if self.record.blames_a_program() && failures > self.max_restarts {
                Phase::Failed
            } else {
                Phase::Running
            },
            digest: quorum.digest,
            remaining_digest: unranked_digest_of(&self.state, &quorum.members),
            failures,
            was_whole: self.record.was_whole || quorum.members.len() == self.state.ranks.len(),
            ..self.record.clone()
        })
    }

    /// A pod that is in no later generation, and whose program could still meet the new ones.
    fn lingering(&self) -> Option<&GroupMember> {
        let now = self.now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() as i64;
        let may_run = |pod: &GroupMember, placement: Placement| match pod.grace_ends {
            _ if !pod.runs() || pod.stage.is_final() || pod.fenced => false,
            Some(end) => now < end.saturating_add(KILL_MARGIN_SECONDS),
            // Its controller is about to delete it, unless it is of a part of the job that `--size` leaves out.
            None => placement == Placement::OutOfRange && self.state.spec.size.is_none(),
        };
        self.state.placements.iter().find(|(pod, placement)| may_run(pod, *placement)).map(|(pod, _)| &**pod)
    }

    /// Ranks that keep their containers are recorded only when all have finished, since every write reaches every rank.
    fn record_finished(&self, members: &HashMap<&str, &MemberRecord>) -> Option<GroupRecord> {
        let record = &self.record;
        let roster = self.roster.as_ref().filter(|roster| roster.digest == record.digest)?;
        let state_of = |(rank, pod): &(u32, Arc<GroupMember>)| match self.state.ranks.get(*rank as usize) {
            // It could not reach the group before it left.
            Some(RankState::Finished(ended)) if ended.uid == pod.uid && !ended.is_dead() => MemberState::Exiting,
            _ if record.exited.contains(*rank) => MemberState::Exiting,
            _ => members.get(pod.uid.as_str()).map_or(MemberState::Prepared, |member| member.state),
        };
        let (exiting, remaining): (Vec<_>, Vec<_>) =
            roster.members.iter().cloned().partition(|it| state_of(it) == MemberState::Exiting);
        let all_finished = remaining.iter().all(|member| state_of(member) == MemberState::Finished);
        let exited = record.exited.union(&exiting.iter().map(|(rank, _)| *rank).collect());
        (all_finished || exited != record.exited).then(|| GroupRecord {
            phase: if all_finished { Phase::Finished } else { Phase::Running },
            remaining_digest: unranked_digest_of(&self.state, &remaining),
            exited,
            ..record.clone()
        })
    }
}
