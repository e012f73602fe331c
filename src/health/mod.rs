//! What the agent checks, and how it says so.
//!
//! `links` and [`kubelet`] look at the node, and `node` turns that into its conditions. `pods` runs a `tender` for each
//! pod with planes or the readiness gate. `stranded` repairs the Ready condition. Each works from what is true now, so
//! a restart or a lost write changes nothing.

mod events;
mod gate;
pub mod http;
pub mod kubelet;
mod links;
pub mod metrics;
mod node;
mod pods;
mod sandbox;
mod stranded;
mod tender;

use tokio::sync::watch;

use crate::cluster::Snapshot;
use crate::cluster::pods::Pod;
use crate::config::reload::Refusal;
use crate::context::Context;

/// Starts to keep the node's conditions and its pods' NICs and readiness true. `pods` are those of this node.
pub fn start(context: &Context, pods: watch::Receiver<Snapshot<Pod>>, refusal: watch::Receiver<Refusal>) {
    let (sender, links) = watch::channel(None);
    tokio::spawn(links::follow(context.config.clone(), sender));
    tokio::spawn(node::publish(context.clone(), links.clone(), refusal));
    tokio::spawn(pods::tend(context.clone(), pods.clone(), links));
    tokio::spawn(stranded::repair(context.clone(), pods));
}
