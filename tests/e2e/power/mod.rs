//! Power fencing on real clusters, with the real `fence_ipmilan` against OpenIPMI's simulated BMCs.

mod bmc;
mod operations;
mod rights;
