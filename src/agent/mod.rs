//! The node agent's life: it takes the node's lock, starts each part, and disarms the node before it ends.
//!
//! This is the only module that knows every feature. It hands each part what that part uses.

mod disarm;
mod lock;
mod systemd;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

pub use self::disarm::disarm;
use crate::cluster::Cluster;
use crate::config::{self, Config};
use crate::fencing::Fencing;
use crate::keeper::HostPaths;
use crate::node::events::EventRecorder;
use crate::node::{self, LocalPods};
use crate::peers::Peers;
use crate::status::{self, StatusSource};
use crate::{csi, readiness, socket, workloads};

/// The flags of `belay agent`, whose `--help` explains each.
pub struct Options {
    pub config: PathBuf,
    pub node: Option<String>,
    pub kubeconfig: Option<PathBuf>,
    pub socket: PathBuf,
    pub listen: SocketAddr,
    pub kubelet_dir: PathBuf,
    pub kubelet_health: SocketAddr,
    pub settle_timeout: Duration,
    pub paths: HostPaths,
}

impl Options {
    fn node_name(&self) -> anyhow::Result<String> {
        match &self.node {
            Some(node) => Ok(node.clone()),
            None => Ok(nix::unistd::gethostname()?.to_string_lossy().to_lowercase()),
        }
    }
}

/// Runs the agent until it is told to end and the node is disarmed.
pub async fn run(options: &Options) -> anyhow::Result<()> {
    let config = match Config::load(&options.config) {
        Ok(config) => config,
        Err(error) => {
            // The agent will not be there to disarm the node later.
            if disarm::armed_as(options).await?.is_some() && lock::try_take(&options.paths)?.is_some() {
                tracing::error!("{error:#}");
                disarm(options).await?;
            }
            return Err(error);
        }
    };
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut stop = std::pin::pin!(async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    });
    options.paths.prepare()?;
    let _lock = tokio::select! {
        lock = lock::take(&options.paths) => lock?,
        () = &mut stop => return Ok(()),
    };
    let name = options.node_name()?;
    disarm::under_former_name(options, &name).await?;
    serve(options, name.into(), config, stop).await
}

async fn serve(
    options: &Options,
    name: Arc<str>,
    config: Config,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let cluster = Cluster::connect(options.kubeconfig.as_deref()).await?;
    let (configs, config) = watch::channel(Arc::new(config));
    let (config_errors, config_error) = watch::channel(None);
    let own_node = cluster.watch_node(&name);
    let kubelet = node::kubelet::watch(options.kubelet_health);
    let (csi_states, csi_state) = watch::channel(Err("the agent is starting".into()));
    let (fencing, fencing_status) = Fencing::new(
        name.clone(),
        cluster.clone(),
        config.clone(),
        own_node.subscribe(),
        kubelet.clone(),
        csi_state,
        &options.paths,
    )?;
    let listener = status::http::bind(options.listen).await;
    let listener = listener.with_context(|| format!("cannot listen on {} (--listen)", options.listen))?;

    let pods = LocalPods::watch(&cluster, name.clone(), workloads::annotations());
    let events = EventRecorder { cluster: cluster.clone(), node: name.clone() };
    let peers = Peers::start(events.clone(), config.clone(), pods.clone());
    tokio::spawn(peers.clone().refresh_files(options.kubelet_dir.clone()));
    let status = StatusSource { fencing: fencing_status.clone(), groups: peers.groups() };
    tokio::spawn(status::http::serve(listener, status.clone()));
    tokio::spawn(systemd::report(fencing_status, cluster.host(), options.settle_timeout));
    tokio::spawn(csi::serve(name.clone(), options.kubelet_dir.clone(), options.socket.clone(), csi_states));
    tokio::spawn(config::reload::follow(options.config.clone(), configs, config_errors));

    let (found_links, links) = watch::channel(None);
    tokio::spawn(node::links::follow(config.clone(), found_links));
    tokio::spawn(readiness::conditions::publish(
        events.clone(),
        own_node.subscribe(),
        kubelet.clone(),
        links.clone(),
        config_error,
    ));
    let gates = readiness::gate::GateWriter::new(events.cluster.clone());
    tokio::spawn(node::nic_reconciler::run(events.clone(), config.clone(), pods.clone(), links, gates));
    tokio::spawn(readiness::ready_repair::repair(events, config, own_node.subscribe(), kubelet, pods.subscribe()));

    tracing::info!("belay {} runs on node {name}", env!("CARGO_PKG_VERSION"));
    tokio::select! {
        result = socket::serve(peers, &options.socket, status::http::operator_routes(status)) => result?,
        ended = fencing.run(stop) => ended.unwrap_or_else(|foreign| tracing::warn!("{foreign}")),
    }
    Ok(())
}
