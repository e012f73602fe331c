//! Power fencing on real clusters, with the real `fence_ipmilan` against OpenIPMI's simulated BMCs.

mod bmc;
mod failover;
mod healthy;
mod jobs;
mod modes;
mod operations;
mod rig;
mod rights;
mod zones;
