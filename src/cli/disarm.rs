//! `belay disarm`: keeps nodes unarmed for a while, for planned work on the network.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::ensure;

use super::output::{by_message, print, printable};
use crate::cluster::Cluster;
use crate::fencing::pause::Selection;

/// A shorter pause could end before the nodes have all taken it in.
const SHORTEST: Duration = Duration::from_secs(10);
const LONGEST: Duration = Duration::from_secs(24 * 3600);

#[derive(clap::Args)]
#[command(after_help = "\
A disarmed node is not sealed, reset, switched off or failed over. It arms again by itself when the time
is up. A later call replaces the time.

Examples:
  belay disarm --for 30m         Before work on a switch
  belay disarm --for 2h n1 n2
  belay disarm --for 0s          Let every node arm again now

Exit codes:
  0  Each node is disarmed, and the work can start
  1  A node may still be armed or be switched off, or the command failed
  2  The command line is wrong")]
pub struct Args {
    /// The nodes to disarm [default: all]
    #[arg(value_name = "NODE")]
    names: Vec<String>,
    /// How long they stay disarmed, from 10s to 24h; 0s ends it
    #[arg(long = "for", value_name = "DURATION", value_parser = parse_span)]
    span: Duration,
    /// How long the nodes may take to disarm
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Credentials for the API server [default: $KUBECONFIG, ~/.kube/config, or the pod's]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let selection = Selection::find(Cluster::connect(args.kubeconfig.as_deref()).await?, &args.names).await?;
    if args.span.is_zero() {
        print(&match selection.resume().await? {
            0 => "No node was disarmed by `belay disarm`.".into(),
            count => format!("{count} of the nodes may arm again. `belay nodes` shows when they have."),
        })?;
        return Ok(ExitCode::SUCCESS);
    }
    let nodes = selection.pause(args.span, args.timeout.min(args.span)).await?;
    let disarmed = nodes.iter().filter(|node| node.obstacle.is_none());
    let lines = by_message(disarmed.map(|node| (node.name.as_str(), format!("disarmed until {}", node.until))), "");
    if !lines.is_empty() {
        print(&lines)?;
    }
    let rest: Vec<_> = nodes.iter().filter_map(|node| Some((node.name.as_str(), node.obstacle.clone()?))).collect();
    ensure!(
        rest.is_empty(),
        "{} of {} nodes may still be armed, so do not start the work:\n{}",
        rest.len(),
        nodes.len(),
        printable(by_message(rest.iter().cloned(), "  ").trim_end())
    );
    Ok(ExitCode::SUCCESS)
}

fn parse_span(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text).map_err(|error| format!("{error}; write a time such as 30m"))? {
        span if span > LONGEST => {
            Err("that is over 24h; for longer, annotate the Nodes with fencing/enabled=false".into())
        }
        span if span < SHORTEST && !span.is_zero() => Err("that is under 10s; write 0s to let the nodes arm".into()),
        span => Ok(span),
    }
}
