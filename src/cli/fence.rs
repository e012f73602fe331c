//! `belay fence`: an operator's request that a node reset itself, or be switched off.

use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::ensure;

use super::output::{print, printable};
use crate::cluster::Cluster;
use crate::fencing::operator::{LocalTarget, RemoteTarget};
use crate::fencing::power_request::PowerTarget;
use crate::protocol::ids::NodeName;
use crate::protocol::operator_request::OperatorRequest;
use crate::protocol::record::Outcome;

#[derive(clap::Args)]
#[command(after_help = "\
The node's pods are killed without notice.
An armed node whose agent is up resets itself. A guardian must grant the request, within fencing.budget.
Any other node needs a power template, and must be named. The power controller switches it off, within its own budget.")]
pub struct Args {
    /// The node to fence through the API server [default: this one, as root]
    node: Option<String>,
    /// Do not ask for confirmation
    #[arg(long, short)]
    yes: bool,
    /// Withdraw the request if it is not granted, or no Job has started, within this time; at most 1m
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
    confirm(args, &target.name, &resets(&target.name))?;
    target.fence(args.timeout).await?;
    print(&format!("granted: {} resets within {:?}", target.name, target.resets_within))?;
    Ok(())
}

async fn through_the_api(args: &Args, name: NodeName) -> anyhow::Result<()> {
    let cluster = Cluster::connect(args.kubeconfig.as_deref()).await?;
    if let Some(target) = PowerTarget::find(&cluster, &name).await? {
        return by_power(args, name, target).await;
    }
    let target = RemoteTarget::find(cluster, &name).await?;
    confirm(args, &name, &resets(&name))?;
    let granted = target.fence(args.timeout).await?;
    print(&format!("granted: {name} resets within {:?}", granted.resets_within()))?;
    match granted.outcome().await? {
        Outcome::FailedOver => print(&format!("{name} is tainted, and its pods are deleted"))?,
        Outcome::Superseded => print(&format!("{name} has reset and booted again"))?,
    }
    Ok(())
}

async fn by_power(args: &Args, name: NodeName, target: PowerTarget) -> anyhow::Result<()> {
    let pods = if target.fails_over { "" } else { ", which are not failed over (fencing/mode=none)" };
    let effect =
        format!("switches the machine {name} off with PodTemplate {}, and kills its pods{pods}", target.template);
    confirm(args, &name, &printable(&effect))?;
    // A terminal that is gone must not leave the request standing.
    let granted = target.fence(args.timeout, |step| drop(print(&printable(step)))).await;
    let Some(granted) = granted.map_err(|error| anyhow::anyhow!(printable(&format!("{error:#}"))))? else {
        return Ok(());
    };
    match granted.outcome().await? {
        Outcome::FailedOver => print(&format!("{name} is tainted, and its pods are deleted")),
        Outcome::Superseded => print(&format!("{name} has booted again")),
    }
}

fn resets(node: &NodeName) -> String {
    format!("resets {node} at once and kills its pods")
}

fn confirm(args: &Args, node: &NodeName, effect: &str) -> anyhow::Result<()> {
    if args.yes {
        return Ok(());
    }
    ensure!(
        std::io::stdin().is_terminal(),
        "fencing {node} needs a confirmation, because it {effect}; run this in a terminal, or pass --yes"
    );
    eprint!("This {effect}. Type the node's name to go on: ");
    std::io::stderr().flush()?;
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    ensure!(answer.trim() == node.as_str(), "not confirmed; nothing was done");
    Ok(())
}
