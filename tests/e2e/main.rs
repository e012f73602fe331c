//! End-to-end tests: the shipped image and manifests on real clusters. `docs/lab.md` shows how to add one.

#[path = "../lab/mod.rs"]
mod lab;

#[path = "../guest/mod.rs"]
mod guest;

#[path = "lab.rs"]
mod lab_itself;

mod day_two;
mod fencing;
mod frameworks;
mod groups_lab;
mod mpi;
mod peers;
mod planes;
mod planes_guest;
mod policy;
mod readiness;
mod socket;
mod stranded;
mod systemd;
mod tooling;
mod waiting;
mod workload;
