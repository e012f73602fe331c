//! The agent's side of `belay run`: when a group's programs stop, and when they start again.
//!
//! A generation is one start of all ranks. The group's PeerGroup holds its number, and is written only by
//! compare-and-swap. Any member may end a generation. Each then stops its program and says so in its PeerGroupMember,
//! and the lowest rank, which alone watches those, opens the next. So a restart costs the API server a fixed number of
//! requests and watch events for each rank.
//!
//! `belay run` holds the state of its own program, and repeats it in every call, so an agent may restart at any time.
//! `member` and `leader` are pure, and `session` carries out what they decide.

mod leader;
pub(super) mod loss;
pub(super) mod member;
mod messages;
pub(super) mod record;
mod session;
mod slot;
mod stats;

pub use messages::{Order, Program, Report, RunRequest};
pub use record::{Cause, GroupRecord, MemberRecord, MemberState, Phase};
pub(super) use slot::RunSlot;
pub use stats::RestartStats;
