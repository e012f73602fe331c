//! Power fencing.

pub mod status;
