//! The calls that pass the seal: those for this node's own Lease, and for the cluster's identity.
//!
//! Every other call uses a client whose sockets have no pass, so nothing is said for a sealed node's pods.

use std::net::IpAddr;
use std::path::Path;

use ipnet::IpNet;

use super::dialer::Dialer;
use super::{ApiError, Cluster};
use crate::sys::host::networks;
use crate::sys::pass::Pass;

/// Where kube-proxy in IPVS mode and kube-router put every Service's address. The kernel forwards those itself.
const SERVICE_LINKS: [&str; 2] = ["kube-ipvs0", "kube-dummy-if"];

/// The way through the seal, and whose Lease may take it.
#[derive(Clone)]
pub(super) struct Passage {
    pub dialer: Dialer,
    node: String,
}

impl Cluster {
    /// Lets the calls for `node`'s Lease pass the seal, in every clone. A process has one node, so the first call counts.
    /// The result is [`Cluster::for_fencing`].
    pub fn with_pass(self, pass: Pass, keeper_dir: &Path, node: &str) -> Self {
        let dialer = self.0.connection().dialer.with_pass(pass, keeper_dir);
        self.0.passage.get_or_init(|| Passage { dialer, node: node.into() });
        self.for_fencing()
    }

    /// Whether the API server's address is this machine's, as it is with a local proxy. No name is looked up, since the
    /// resolver may need the kubelet too. It blocks.
    pub fn is_on_this_node(&self) -> bool {
        let host = self.host();
        let known = self.0.passage.get().map(|passage| passage.dialer.known_addresses(&host)).unwrap_or_default();
        is_local(&host, &known, &networks())
    }

    /// The client for the Lease of that name.
    pub(super) async fn client_for_lease(&self, name: &str) -> Result<kube::Client, ApiError> {
        if self.is_own_lease(name) { self.passing_client().await } else { Ok(self.client()) }
    }

    /// Whether the Lease of that name is the one that passes the seal.
    pub(super) fn is_own_lease(&self, name: &str) -> bool {
        self.0.passage.get().is_some_and(|passage| passage.node == name)
    }

    /// The client that passes the seal, or the usual one in a process that has no pass.
    pub(super) async fn passing_client(&self) -> Result<kube::Client, ApiError> {
        let Some(passage) = self.0.passage.get() else { return Ok(self.client()) };
        let connection = self.0.connection().clone();
        connection.passing_client(&passage.dialer).await.map_err(|error| ApiError::no_client(&error))
    }
}

/// `known` is what `host` resolves to, and `own` has this machine's addresses with their links.
fn is_local(host: &str, known: &[IpAddr], own: &[(String, IpNet)]) -> bool {
    let own = own.iter().filter(|(link, _)| !SERVICE_LINKS.contains(&link.as_str()));
    let is_own = |ip: IpAddr| ip.is_loopback() || own.clone().any(|(_, network)| network.addr() == ip);
    host == "localhost" || host.trim_matches(['[', ']']).parse().into_iter().chain(known.iter().copied()).any(is_own)
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use axum::extract::Request;
    use serde_json::json;

    use super::*;
    use crate::cluster::connection::Connection;

    #[test]
    fn loopback_and_own_addresses_are_local_and_a_services_is_not() {
        let own = [("eth0", "10.0.0.5/24"), ("kube-ipvs0", "10.96.0.1/32"), ("kube-dummy-if", "10.97.0.1/32")];
        let own = own.map(|(link, network)| (link.into(), network.parse().unwrap()));
        let local = |host| is_local(host, &[], &own);
        assert!(["localhost", "127.0.0.1", "127.0.1.1", "[::1]", "10.0.0.5"].into_iter().all(local));
        assert!(!["api.example", "", "10.0.0.6", "10.96.0.1", "10.97.0.1"].into_iter().any(local));
        assert!(is_local("api.example", &[[127, 0, 0, 1].into()], &own));
    }

    /// The usual client leads to one server and the dialling one to another, so each path shows which client took it.
    #[tokio::test]
    async fn only_the_own_lease_and_the_identity_pass() {
        async fn server() -> (kube::Config, Arc<Mutex<Vec<String>>>) {
            let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
            let config = kube::Config::new(format!("http://{}", listener.local_addr().unwrap()).parse().unwrap());
            let asked = Arc::<Mutex<Vec<String>>>::default();
            let log = asked.clone();
            let answer = move |request: Request| {
                log.lock().unwrap().push(request.uri().path().rsplit('/').next().unwrap().into());
                async { axum::Json(json!({"metadata": {}})) }
            };
            tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
            (config, asked)
        }
        let ((usual, sealed), (passing, passed)) = (server().await, server().await);
        let keeper_dir = tempfile::tempdir().unwrap();
        let cluster = Cluster::over(Connection::new(usual.try_into().unwrap(), passing)).with_pass(
            Pass::open(keeper_dir.path()).unwrap(),
            keeper_dir.path(),
            "n1",
        );
        let record = |node: &str| {
            let timing = json!({"permitMs": 3000, "watchdogMs": 1000, "heartbeatMs": 100});
            let record = json!({
                "protocol": 1, "counter": 1, "node": node, "nodeUID": "u", "bootID": "b", "state": "Armed", "epoch": 1,
                "timing": timing, "addresses": [], "guardians": [],
            });
            serde_json::from_value(record).unwrap()
        };

        cluster.identity().await.unwrap();
        for node in ["n1", "n2"] {
            let lease = cluster.lease(&node.into()).await.unwrap();
            cluster.write_lease(lease.as_ref(), &record(node), None).await.unwrap();
        }
        cluster.node(&"n1".into()).await.unwrap();
        assert_eq!(*passed.lock().unwrap(), ["kube-system", "n1", "n1"]);
        assert_eq!(*sealed.lock().unwrap(), ["n2", "n2", "n1"]);
    }
}
