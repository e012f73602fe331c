//! Keeping the Node's conditions and labels, and its pods' readiness, true.
//!
//! Each part works from what is true now, so a restart or a lost write changes nothing.

pub mod conditions;
pub mod gate;
mod link_damper;
pub mod plane_labels;
pub mod ready_repair;
