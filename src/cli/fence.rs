//! `belay fence`: an operator's request that a node reset itself.

use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::ensure;

use super::output::print;
use crate::cluster::Cluster;
use crate::fencing::operator::{LocalTarget, RemoteTarget};
use crate::protocol::ids::NodeName;
use crate::protocol::operator_request::OperatorRequest;
use crate::protocol::record::Outcome;

#[derive(clap::Args)]
#[command(after_help = "The node must be armed. Its pods are killed without notice, and it resets. \
                        A guardian must grant the request, within fencing.budget.")]
pub struct Args {
    /// The node to fence through the API server [default: this one, as root]
    node: Option<String>,
    /// Do not ask for confirmation
    #[arg(long, short)]
    yes: bool,
    /// Withdraw the request if it is not granted within this time; at most 1m
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Credentials for the API server
    #[arg(long, value_name = "FILE", requires = "node")]
    kubeconfig: Option<PathBuf>,
    /// The folder of this node's keeper
    #[arg(long, value_name = "DIR", default_value = crate::keeper::DEFAULT_DIR, env = "BELAY_KEEPER_DIR")]
    keeper_dir: PathBuf,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    ensure!(
        args.timeout <= OperatorRequest::LIFE,
        "--timeout is at most {}",
        humantime::format_duration(OperatorRequest::LIFE)
    );
    match &args.node {
        Some(node) => through_the_api(&args, node.as_str().into()).await?,
        None => on_this_node(&args).await?,
    }
    Ok(ExitCode::SUCCESS)
}

async fn on_this_node(args: &Args) -> anyhow::Result<()> {
    let target = LocalTarget::find(&args.keeper_dir).await?;
    confirm(args, &target.name)?;
    target.fence(args.timeout).await?;
    print(&format!("granted: {} resets within {:?}", target.name, target.resets_within))?;
    Ok(())
}

async fn through_the_api(args: &Args, name: NodeName) -> anyhow::Result<()> {
    let target = RemoteTarget::find(Cluster::connect(args.kubeconfig.as_deref()).await?, &name).await?;
    confirm(args, &name)?;
    let granted = target.fence(args.timeout).await?;
    print(&format!("granted: {name} resets within {:?}", granted.resets_within()))?;
    match granted.outcome().await? {
        Outcome::FailedOver => print(&format!("{name} is tainted, and its pods are deleted"))?,
        Outcome::Superseded => print(&format!("{name} has reset and booted again"))?,
    }
    Ok(())
}

fn confirm(args: &Args, node: &NodeName) -> anyhow::Result<()> {
    if args.yes {
        return Ok(());
    }
    ensure!(
        std::io::stdin().is_terminal(),
        "fencing {node} needs a confirmation; run this in a terminal, or pass --yes"
    );
    eprint!("This resets {node} at once and kills its pods. Type the node's name to go on: ");
    std::io::stderr().flush()?;
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    ensure!(answer.trim() == node.as_str(), "not confirmed; nothing was done");
    Ok(())
}
