//! Fencing on real clusters. Every check looks at the API, the lab's watchdogs or the witness.

mod devices;
mod failover;
mod lifecycle;
mod membership;
mod operations;
mod outages;
mod pods;
mod recovery;
mod requests;
mod rig;
mod topology;
mod upgrade;
