//! What is stored about a group, in the `spec` of its PeerGroup and of its PeerGroupMembers.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{Program, Report};
use crate::peers::member::GroupMember;
use crate::workloads::RankSet;

pub const VERSION: u32 = 1;

/// A group's present generation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GroupRecord {
    pub version: u32,
    /// From 1.
    pub generation: u32,
    pub phase: Phase,
    /// The digest of the table with which the generation started.
    pub digest: String,
    /// A digest of those members that have not exited, by which an agent that has restarted knows them again.
    pub remaining_digest: String,
    /// The ranks whose programs have finished and whose containers exit. They are in no later generation.
    pub exited: RankSet,
    /// How many generations have ended by a program's own failure.
    pub failures: u32,
    /// Why the generation before this one ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    /// Whether all ranks have ever been there at once.
    pub was_whole: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// The programs of the generation before are stopping, or a rank is missing.
    Gathering,
    Running,
    /// Every program has exited with 0.
    Finished,
    /// Programs have failed more often than they may.
    Failed,
}

/// Why a generation ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cause {
    pub kind: CauseKind,
    /// Which rank, on which node, and what became of it.
    pub message: String,
    /// The exit code of a program that failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<u8>,
    /// When, in RFC 3339.
    pub at: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum CauseKind {
    /// A program failed, and no peer was lost.
    Program,
    /// A pod or its container went, or came.
    Pod,
    /// A node was lost.
    Node,
    /// The number of ranks changed.
    Size,
}

/// What one pod has told the group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberRecord {
    pub version: u32,
    /// The pod's UID.
    pub uid: String,
    pub generation: u32,
    /// The digest of the table that it has for that generation.
    pub digest: String,
    pub state: MemberState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MemberState {
    /// Nothing of an earlier program is left, and it starts as soon as the generation does.
    Prepared,
    /// Its program has exited with 0, and its container stays until all have.
    Finished,
    /// Its program has exited with 0, and its container is about to.
    Exiting,
}

impl Default for GroupRecord {
    fn default() -> Self {
        Self {
            version: VERSION,
            generation: 1,
            phase: Phase::Gathering,
            digest: String::new(),
            remaining_digest: String::new(),
            exited: RankSet::default(),
            failures: 0,
            cause: None,
            was_whole: false,
        }
    }
}

impl GroupRecord {
    /// The record that a rank knows of, where none is stored. So deleting a PeerGroup restarts nothing.
    pub fn implied_by(report: &Report) -> Self {
        let (generation, digest) = (report.generation, report.digest.clone());
        match report.program {
            Program::Stopped => Self { generation: generation.saturating_add(1), ..Self::default() },
            Program::Prepared => Self { generation, ..Self::default() },
            _ => Self { generation, phase: Phase::Running, digest, ..Self::default() },
        }
    }

    /// The record once its generation has ended.
    pub fn ended_by(&self, cause: Cause) -> Self {
        Self {
            generation: self.generation.saturating_add(1),
            phase: Phase::Gathering,
            digest: String::new(),
            remaining_digest: String::new(),
            cause: Some(cause),
            ..self.clone()
        }
    }

    /// Whether the last generation is so far held to have ended by a program's own failure. A program often notices
    /// a lost peer before Kubernetes does, so that stays open until the next generation starts.
    pub fn blames_a_program(&self) -> bool {
        self.phase == Phase::Gathering && self.cause.as_ref().is_some_and(|cause| cause.kind == CauseKind::Program)
    }

    /// The record with the true cause in place of a program's failure that followed from it.
    pub fn blaming(&self, cause: Cause) -> Self {
        let at = self.cause.as_ref().map_or(cause.at.clone(), |first| first.at.clone());
        Self { cause: Some(Cause { at, ..cause }), ..self.clone() }
    }

    pub fn cause_message(&self) -> Option<String> {
        self.cause.as_ref().map(|cause| cause.message.clone())
    }
}

impl Cause {
    pub(super) fn new(kind: CauseKind, message: String, now: SystemTime) -> Self {
        Self { kind, message, code: None, at: humantime::format_rfc3339_millis(now).to_string() }
    }

    /// `what` reads like "exited with code 3".
    pub(super) fn of_pod(kind: CauseKind, rank: Option<u32>, pod: &GroupMember, what: &str, now: SystemTime) -> Self {
        let place = format!("pod {} on node {}", pod.name, pod.node);
        Self::new(kind, rank.map_or(format!("{place} {what}"), |rank| format!("rank {rank} ({place}) {what}")), now)
    }
}
