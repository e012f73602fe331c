//! The real world, as the protocol's procedures see it.

use std::cell::{Cell, RefCell};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ipnet::IpNet;
use tokio::sync::watch;

use super::events::EventQueue;
use crate::cluster::nodes::OwnNode;
use crate::cluster::{ApiError, Cluster, Failure, Snapshot};
use crate::config::Config;
use crate::keeper::control::{Link, Reply, Request};
use crate::keeper::{HostPaths, reset_reason};
use crate::node::kubelet::KubeletHealth;
use crate::protocol::agent::{Api, ApiFailure, Settings, WatchedNode, World};
use crate::protocol::budget::{BudgetSlots, Slot};
use crate::protocol::command::{Order, Report};
use crate::protocol::event::FenceEvent;
use crate::protocol::guardians::MOST_ADDRESSES;
use crate::protocol::ids::{BootId, NodeName, NodeUid, Version};
use crate::protocol::node::{DoomedPod, Edit, Node};
use crate::protocol::record::{Lease, Record};
use crate::protocol::time::Time;
use crate::sys::clock;
use crate::sys::host::{self, Host};
use crate::sys::watchdog::Facts;

/// The shortest time between two warnings about the API, which fails every few seconds while it is down.
const WARN_EVERY: Duration = Duration::from_secs(30);
const RESCAN_ADDRESSES: Duration = Duration::from_secs(10);

pub(super) struct KubeWorld {
    pub name: Arc<str>,
    pub cluster: Cluster,
    config: watch::Receiver<Arc<Config>>,
    pub own_node: watch::Receiver<Snapshot<OwnNode>>,
    kubelet: KubeletHealth,
    pub host: Host,
    pub notices: EventQueue,
    /// The keeper's last reply, or why there was none.
    pub keeper: RefCell<Result<Reply, String>>,
    /// Why the keeper was not this agent's when it last answered.
    pub foreign_keeper: RefCell<Option<String>>,
    link: Link,
    warned: Cell<Option<Time>>,
    host_addresses: RefCell<(Option<Time>, Vec<IpAddr>)>,
}

impl KubeWorld {
    pub fn new(
        name: Arc<str>,
        cluster: Cluster,
        config: watch::Receiver<Arc<Config>>,
        own_node: watch::Receiver<Snapshot<OwnNode>>,
        kubelet: KubeletHealth,
        paths: &HostPaths,
    ) -> Self {
        Self {
            name,
            cluster,
            config,
            own_node,
            kubelet,
            host: paths.host(),
            notices: EventQueue::default(),
            keeper: Err("the keeper has not been asked yet".into()).into(),
            foreign_keeper: RefCell::default(),
            link: Link::new(&paths.keeper_dir),
            warned: Cell::default(),
            host_addresses: RefCell::default(),
        }
    }

    pub async fn ask(&self, request: &Request) -> Option<Reply> {
        let check = |reply: &Reply| reply.check_owner(&self.name, self.cluster.known_identity());
        let call = async |request| {
            let reply = self.link.call(request).await.map_err(|error| error.to_string())?;
            let verdict = check(&reply);
            self.foreign_keeper.replace(verdict.clone().err());
            verdict.map(|()| reply)
        };
        // A keeper that is armed for someone else must hear nothing. Only this agent can arm it, so one look holds.
        let (look, ours) =
            (Request::Order(Order::Report), self.keeper.borrow().as_ref().is_ok_and(|r| check(r).is_ok()));
        let result = async {
            if !ours {
                call(&look).await?;
            }
            call(request).await
        };
        let result = result.await;
        match (self.keeper.replace(result.clone()), &result) {
            (Ok(old), Err(error)) if !old.report.leaving => tracing::warn!("{error}"),
            (Err(_), Ok(_)) => tracing::debug!("the keeper answers"),
            _ => {}
        }
        result.ok()
    }

    pub fn config(&self) -> Arc<Config> {
        self.config.borrow().clone()
    }

    pub fn warn(&self, what: impl std::fmt::Display) {
        let now = clock::now();
        if self.warned.get().is_none_or(|at| now.since(at) >= WARN_EVERY) {
            self.warned.set(Some(now));
            tracing::warn!("{what}");
        }
    }

    fn outcome<T>(&self, result: Result<T, ApiError>) -> Api<T> {
        result.map_err(|error| match error.failure {
            Failure::Conflict | Failure::NotFound => ApiFailure::Conflict,
            _ => self.unknown(&error),
        })
    }

    fn unknown(&self, error: &ApiError) -> ApiFailure {
        self.warn(error);
        ApiFailure::Unknown(error.to_string().into())
    }

    /// The host's own addresses in `networks`.
    fn addresses_in(&self, networks: &[IpNet]) -> Vec<IpAddr> {
        let (scanned, addresses) = &mut *self.host_addresses.borrow_mut();
        if !networks.is_empty() && scanned.is_none_or(|at| clock::now().since(at) >= RESCAN_ADDRESSES) {
            (*scanned, *addresses) = (Some(clock::now()), host::networks().iter().map(|(_, net)| net.addr()).collect());
        }
        networks.iter().filter_map(|network| addresses.iter().find(|ip| network.contains(*ip))).copied().collect()
    }
}

impl World for KubeWorld {
    fn now(&self) -> Time {
        clock::now()
    }

    async fn sleep_until(&self, time: Time) {
        tokio::time::sleep(time.since(clock::now())).await;
    }

    fn wall_clock(&self) -> String {
        humantime::format_rfc3339_millis(SystemTime::now()).to_string()
    }

    fn settings(&self) -> Settings {
        self.config().fencing.settings()
    }

    fn key(&self) -> Option<Arc<str>> {
        Some(self.keeper.borrow().as_ref().ok()?.fingerprints.first()?.as_str().into())
    }

    fn endpoints(&self, node_addresses: &[IpAddr]) -> Arc<[SocketAddr]> {
        let fencing = &self.config().fencing;
        let listening = self.keeper.borrow().as_ref().ok().and_then(|reply| reply.listening.clone().ok());
        let mut ips: Vec<IpAddr> = Vec::new();
        // The first address and the extra networks come first, because they fail apart.
        let (first, rest) = node_addresses.split_at(node_addresses.len().min(1));
        for ip in [first, &self.addresses_in(&fencing.networks), rest].concat() {
            if !ips.contains(&ip) && ips.len() < MOST_ADDRESSES {
                ips.push(ip);
            }
        }
        ips.into_iter().map(|ip| SocketAddr::new(ip, listening.unwrap_or(fencing.port.get()))).collect()
    }

    fn kubelet_down(&self) -> bool {
        self.kubelet.borrow().is_err()
    }

    async fn reset_reason(&self, boot: &BootId) -> Option<String> {
        let (host, boot, device) = (self.host.clone(), boot.clone(), self.config().fencing.watchdog.clone());
        let read = tokio::task::spawn_blocking(move || {
            let fired = || Facts::of(&host, &device).is_ok_and(|facts| facts.caused_reset == Some(true));
            let unfed =
                "its watchdog fired, and the keeper left no note: it was killed or stalled, or the kernel or disk hung";
            reset_reason::read(&host, &boot).or_else(|| fired().then(|| unfed.into()))
        });
        tokio::time::timeout(Duration::from_secs(2), read).await.ok()?.ok()?
    }

    fn announce(&self, notice: FenceEvent) {
        self.notices.push(notice);
    }

    async fn keeper(&self, order: Order) -> Option<Report> {
        let reply = self.ask(&Request::Order(order)).await?;
        // A node arms only once its keeper has saved in which cluster.
        let saved = reply.report.saved && reply.cluster.as_deref() == self.cluster.known_identity();
        Some(Report { saved, ..reply.report })
    }

    fn own_node(&self) -> WatchedNode {
        let snapshot = self.own_node.borrow();
        match snapshot.items.values().next() {
            _ if self.cluster.known_identity().is_none() => WatchedNode::Unknown,
            Some(own) => WatchedNode::Seen(own.node.clone()),
            None if snapshot.listed => WatchedNode::Gone,
            None => WatchedNode::Unknown,
        }
    }

    async fn node(&self, name: &NodeName) -> Api<Option<Node>> {
        self.outcome(self.cluster.node(name).await)
    }

    async fn edit_node(&self, node: &Node, edit: Edit) -> Api<()> {
        self.outcome(self.cluster.edit_node(node, edit).await)
    }

    async fn count_nodes(&self) -> Api<u32> {
        self.outcome(self.cluster.count_nodes().await)
    }

    async fn lease(&self, name: &NodeName) -> Api<Option<Lease>> {
        let cluster = &self.cluster;
        // A missing Lease frees the keeper, so first it must be known whose word that is.
        cluster.identity().await.map_err(|error| self.unknown(&error))?;
        self.outcome(cluster.lease(name).await)
    }

    async fn write_lease(&self, old: Option<&Lease>, record: Record, deadline: Duration) -> Api<Lease> {
        match self.cluster.write_lease(old, &record, deadline).await {
            // The namespace is missing, and reading the Lease again would not help.
            Err(error) if old.is_none() && error.failure == Failure::NotFound => Err(self.unknown(&error)),
            result => self.outcome(result),
        }
    }

    async fn sample_leases(&self, position: u16) -> Api<Vec<Arc<Record>>> {
        self.outcome(self.cluster.sample_leases(position).await)
    }

    async fn ward_leases(&self, guardian: &NodeUid) -> Api<Vec<Arc<Record>>> {
        self.outcome(self.cluster.ward_leases(guardian).await)
    }

    async fn kubelet_lease(&self, name: &NodeName) -> Api<Option<Version>> {
        self.outcome(self.cluster.kubelet_lease(name).await)
    }

    async fn doomed_pods(&self, node: &NodeName) -> Api<Vec<DoomedPod>> {
        self.outcome(self.cluster.doomed_pods(node).await)
    }

    async fn force_delete(&self, pod: &DoomedPod) -> Api<()> {
        self.outcome(self.cluster.force_delete(pod).await)
    }

    async fn idle_attachments(&self, node: &NodeName) -> Api<Vec<String>> {
        self.outcome(self.cluster.idle_attachments(node).await)
    }

    async fn ledger(&self) -> Api<BudgetSlots> {
        self.outcome(self.cluster.ledger().await)
    }

    async fn write_ledger(&self, old: &BudgetSlots, slots: Vec<Slot>) -> Api<()> {
        self.outcome(self.cluster.write_ledger(old, slots).await)
    }
}
