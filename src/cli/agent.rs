//! `belay agent`: starts the parts of the node agent, and disarms the node before it ends.

use std::fs::File;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use crate::cluster::nodes::OwnNode;
use crate::cluster::{Cluster, Watched};
use crate::config::{self, Config};
use crate::context::Context;
use crate::fencing::{Fencing, Observer};
use crate::keeper::Place;
use crate::keeper::control::{Link, Request};
use crate::peers::Peers;
use crate::protocol::order::{Duty, Order};
use crate::sys::host::try_lock;
use crate::{api, health};

const LOCK_POLL: Duration = Duration::from_millis(50);
const REFUSED_PAUSE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// The config file; an empty one is valid
    #[arg(long, value_name = "FILE", default_value = config::DEFAULT_PATH)]
    config: PathBuf,
    /// This node's name in Kubernetes [default: the host name, in lower case]
    #[arg(long, value_name = "NAME", env = "NODE_NAME")]
    node: Option<String>,
    /// Credentials for the API server, read again when they change [default: the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The socket that pods call
    #[arg(long, value_name = "PATH", default_value = api::DEFAULT_SOCKET)]
    socket: PathBuf,
    /// Where /readyz, /healthz and /metrics are served
    #[arg(long, value_name = "ADDRESS", default_value = "[::]:9758")]
    listen: SocketAddr,
    /// The kubelet's root folder, where the CSI driver registers
    #[arg(long, value_name = "DIR", default_value = api::csi::DEFAULT_KUBELET_DIR)]
    kubelet_dir: PathBuf,
    /// Where the kubelet serves /healthz
    #[arg(long, value_name = "ADDRESS", default_value = health::kubelet::DEFAULT_ADDRESS)]
    kubelet_health: SocketAddr,
    /// Under systemd: how long the kubelet's start may wait for the agent to settle its Lease
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = humantime::parse_duration)]
    settle_timeout: Duration,
    #[command(flatten)]
    place: Place,
    #[command(flatten)]
    log: crate::logging::Options,
    /// Only see to it that the node is disarmed, then exit. While another agent runs, wait for it to do that or to end
    #[arg(long)]
    disarm: bool,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.log.start();
    if args.disarm {
        return disarm(&args).await.map(|()| ExitCode::SUCCESS);
    }
    let config = match Config::load(&args.config) {
        Ok(config) => config,
        Err(error) => {
            // The agent will not be there to disarm the node later.
            if args.armed_as().await?.is_some() && args.lock()?.is_some() {
                tracing::error!("{error:#}");
                disarm(&args).await?;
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
    args.place.prepare()?;
    let _lock = tokio::select! {
        lock = args.take_over() => lock?,
        () = &mut stop => return Ok(ExitCode::SUCCESS),
    };

    let node = args.name()?;
    if let Some(former) = args.armed_as().await?.filter(|former| *former != node) {
        tracing::warn!(
            "this node is armed as {former}, and is disarmed before it runs as {node}; if these credentials may not \
             write Lease {former}, delete that Lease"
        );
        let report = |observer, host| drop(tokio::spawn(super::systemd::report(observer, host, args.settle_timeout)));
        if let Err(refusal) = args.disarm_as(former, report).await? {
            tracing::error!("{refusal}");
        }
    }

    let (configs, config) = watch::channel(Arc::new(config));
    let (context, _node) = args.context(node, config).await?;
    let (fencing, observer) = Fencing::new(context.clone(), &args.place)?;
    let listener = health::http::bind(args.listen)
        .await
        .with_context(|| format!("cannot listen on {} (--listen)", args.listen))?;
    tokio::spawn(health::http::serve(listener, observer.clone()));
    tokio::spawn(super::systemd::report(observer.clone(), context.cluster.host(), args.settle_timeout));
    tokio::spawn(api::csi::serve(context.node.clone(), args.kubelet_dir.clone(), args.socket.clone()));
    let (peers, (refusals, refusal)) = (Peers::start(context.clone()), watch::channel(None));
    tokio::spawn(config::reload::follow(args.config.clone(), configs, refusals));
    health::start(&context, peers.pods(), refusal);
    tracing::info!("belay {} runs on node {}", env!("CARGO_PKG_VERSION"), context.node);
    tokio::select! {
        result = api::serve(peers, &args.socket, health::http::operator_routes(observer)) => result?,
        ended = fencing.run(stop) => ended.unwrap_or_else(|refusal| tracing::warn!("{refusal}")),
    }
    Ok(ExitCode::SUCCESS)
}

async fn disarm(args: &Args) -> anyhow::Result<()> {
    while let Some(node) = args.armed_as().await? {
        let mut pause = LOCK_POLL;
        if let Some(_lock) = args.lock()? {
            tracing::info!("disarming the node");
            // To give up would have the caller kill an armed keeper. The credentials are read anew each time.
            if let Err(refusal) = args.disarm_as(node, |_, _| ()).await? {
                tracing::error!("{refusal}");
                pause = REFUSED_PAUSE;
            }
        }
        tokio::time::sleep(pause).await;
    }
    Ok(())
}

impl Args {
    fn name(&self) -> anyhow::Result<String> {
        match &self.node {
            Some(node) => Ok(node.clone()),
            None => Ok(nix::unistd::gethostname()?.to_string_lossy().to_lowercase()),
        }
    }

    /// The name under which the keeper is armed, which a change of the host's does not follow.
    async fn armed_as(&self) -> anyhow::Result<Option<String>> {
        match Link::new(&self.place.keeper_dir).call(&Request::Order(Order::Report)).await {
            Ok(reply) if matches!(reply.report.duty, Duty::Starting | Duty::Armed | Duty::Stopping) => reply
                .report
                .identity
                .map_or_else(|| self.name(), |identity| Ok(identity.ward.name.to_string()))
                .map(Some),
            // A keeper that is there but slow to answer may be armed.
            Err(error) if error.kind() == std::io::ErrorKind::TimedOut => self.name().map(Some),
            _ => Ok(None),
        }
    }

    /// The caller holds the lock, and may `watch` with the API server's host. The inner error says that the keeper
    /// is not this node's to disarm.
    async fn disarm_as(
        &self,
        node: String,
        watch: impl FnOnce(Observer, String),
    ) -> anyhow::Result<Result<(), String>> {
        let (context, _node) = self.context(node, watch::channel(Arc::default()).1).await?;
        let (fencing, observer) = Fencing::new(context.clone(), &self.place)?;
        watch(observer, context.cluster.host());
        Ok(fencing.run(async {}).await)
    }

    /// Only the holder of this lock writes the node's Lease and gives its keeper orders.
    fn lock(&self) -> anyhow::Result<Option<File>> {
        let path = self.place.keeper_dir.join("agent.lock");
        try_lock(&path).with_context(|| format!("cannot lock {}", path.display()))
    }

    async fn take_over(&self) -> anyhow::Result<File> {
        let mut told = false;
        loop {
            if let Some(lock) = self.lock()? {
                return Ok(lock);
            }
            if !std::mem::replace(&mut told, true) {
                tracing::warn!("waiting for the other agent on this node to end");
            }
            tokio::time::sleep(LOCK_POLL).await;
        }
    }

    /// The context, and the watch on the Node that feeds it.
    async fn context(
        &self,
        node: String,
        config: watch::Receiver<Arc<Config>>,
    ) -> anyhow::Result<(Context, Watched<OwnNode>)> {
        let cluster = Cluster::connect(self.kubeconfig.as_deref()).await?;
        let watch = cluster.watch_node(&node);
        let (own_node, kubelet) = (watch.subscribe(), health::kubelet::watch(self.kubelet_health));
        Ok((Context { node: node.into(), cluster, config, groups: Default::default(), own_node, kubelet }, watch))
    }
}
