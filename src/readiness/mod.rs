//! Keeping the Node's conditions and its pods' readiness true.
//!
//! Each part works from what is true now, so a restart or a lost write changes nothing.

pub mod conditions;
pub mod gate;
pub mod ready_repair;
