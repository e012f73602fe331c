//! `belay power`: runs a replica of the power controller.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use crate::cluster::Cluster;

#[derive(clap::Args)]
#[command(after_help = "It switches lost nodes off with Jobs from the PodTemplates in the namespace belay-power. \
                        Install it with `kubectl apply -k daemonset/power`.")]
pub struct Args {
    /// The node that this replica runs on
    #[arg(long, value_name = "NAME", env = "NODE_NAME")]
    node: String,
    /// Credentials for the API server, read again when they change [default: the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Where /readyz, /healthz and /metrics are served
    #[arg(long, value_name = "ADDRESS", default_value = "[::]:9759")]
    listen: SocketAddr,
    #[command(flatten)]
    log: crate::logging::Options,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let _log = args.log.start();
    let cluster = Cluster::connect(args.kubeconfig.as_deref()).await?;
    crate::power::run(cluster, args.node.as_str().into(), args.listen).await?;
    Ok(ExitCode::SUCCESS)
}
