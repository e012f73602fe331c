//! Keeping the Node's conditions and its pods' readiness true.
//!
//! Each part works from what is true now, so a restart or a lost write changes nothing.

pub mod conditions;
mod gate;
mod nic_reconciler;
pub mod pods;
pub mod ready_repair;
