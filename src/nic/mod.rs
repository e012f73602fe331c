//! A pod's secondary NICs: observe the kernel, plan, apply, probe.
//!
//! A wait goes [`open_planes`], [`Sandbox::open`], [`configure`], then [`check_group`] and [`probe`] once the peers
//! have recorded their NICs, and [`unconfigure`] on a duplicate address. While the pod runs, [`NetlinkMonitor`] says
//! when to [`inspect`] and [`restore`] them. [`isolate`] and [`admit`] keep up the filter between namespaces.
//! Nothing here keeps state: the kernel holds it all.
//!
//! Every call into the kernel runs on a throwaway thread, so none blocks the runtime. The network namespace of the
//! thread that calls counts as the node's, and is never changed.

mod adopt;
mod apply;
mod configure;
mod derive;
mod echo;
mod error;
mod filter;
mod frames;
mod group;
mod monitor;
mod netlink;
mod observe;
mod parent;
mod plan;
mod probe;
mod rdma;
mod remove;
mod repair;
mod sandbox;

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::config::{Config, Plane};

pub use configure::{configure, find_parent, unconfigure};
pub use derive::{Derived, derive};
pub use error::{Fault, NicError};
pub use filter::{Isolated, PeerAddresses, admit, can_isolate, isolate, needs_peers};
pub use group::check_group;
pub use monitor::{NetlinkMonitor, NetnsId};
pub use probe::probe;
pub use rdma::{Rdma, with_rdma};
pub use remove::remove_claimed;
pub use repair::{NicProblem, inspect, restore};
pub use sandbox::{Sandbox, can_claim};

/// The pod annotations that `adopt` planes read. [`PodInfo::annotations`] needs no others.
pub const ANNOTATIONS: [&str; 3] =
    ["k8s.v1.cni.cncf.io/network-status", "k8s.v1.cni.cncf.io/networks-status", "k8s.v1.cni.cncf.io/networks"];

/// A pod's NIC on one plane, as `peers.json` shows it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Nic {
    /// Its name in the pod.
    pub interface: String,
    /// Its addresses on the plane, in the order of the plane's subnets. Never empty when [`configure`] made this.
    pub ips: Vec<IpAddr>,
    /// Its hardware address, in lower case with colons.
    pub mac: String,
    /// Its MTU.
    pub mtu: u32,
    /// Its RDMA device, if it has one that the pod can use. [`with_rdma`] fills this in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rdma: Option<Rdma>,
}

/// A pod's NICs, by the name of their plane.
pub type Nics = BTreeMap<String, Nic>;

/// What the API says about the pod that gets the NICs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodInfo {
    /// Its namespace.
    pub namespace: String,
    /// Its `status.podIPs`. While they are missing, or not this sandbox's, [`configure`] asks for a retry.
    pub ips: Vec<IpAddr>,
    /// Its annotations, or only those in [`ANNOTATIONS`].
    pub annotations: BTreeMap<String, String>,
    /// The addresses that its sandbox holds claims on, by plane, in the order of the plane's subnets.
    pub claimed: BTreeMap<String, Vec<IpAddr>>,
}

/// A pod of a group, with the NICs that it has recorded.
#[derive(Clone, Copy, Debug)]
pub struct PodNics<'a> {
    /// The pod's name, for messages.
    pub pod: &'a str,
    /// Its NICs.
    pub nics: &'a Nics,
}

/// The planes called `names`, each once, if all exist and are open to `namespace`. Pure.
pub fn open_planes<'a>(config: &'a Config, namespace: &str, names: &[String]) -> Result<Vec<&'a Plane>, NicError> {
    let mut planes: Vec<&Plane> = Vec::new();
    for name in names {
        let Some(plane) = config.plane(name) else {
            let open = config.planes.iter().filter(|plane| plane.is_open_to(namespace));
            let open = open.map(|plane| plane.name.as_str()).collect::<Vec<_>>().join(", ");
            let fix = match open.is_empty() {
                true => "add it to `planes` in Belay's config".into(),
                false => format!("namespace {namespace} may join: {open}"),
            };
            return Err(Fault::UnknownPlane.on(name, format!("there is no such plane; {fix}")));
        };
        if !plane.is_open_to(namespace) {
            let detail = format!("it is closed to namespace {namespace}; add that to `namespaces` in Belay's config");
            return Err(Fault::Closed.on(name, detail));
        }
        if !planes.iter().any(|known| known.name == plane.name) {
            planes.push(plane);
        }
    }
    Ok(planes)
}

/// Joins `items` with commas, for a message.
fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
