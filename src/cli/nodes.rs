//! `belay nodes`: fencing across the cluster, from its Nodes and Leases.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::SystemTime;

use anyhow::bail;

use super::output::{self, Output, headed};
use crate::cluster::Cluster;
use crate::fencing::fleet::{Failover, Fleet, Row};
use crate::protocol::ids::listed;
use crate::text::first_few;

/// The most nodes that are named beside one reason. The table has them all.
const NAMED: usize = 8;

#[derive(clap::Args)]
#[command(after_help = "\
FAILOVER says what would happen if the node were cut off now:
  ready     Its guardians would prove it down, taint it and delete its pods
  blocked   They would not; the reason follows the table
  underway  It is proven down, and is about to be tainted
  done      It is tainted, and has not rejoined

Exit codes:
  0  The nodes were listed
  1  They could not be
  2  The command line is wrong
  3  With --strict: a listed node's failover is not ready")]
pub struct Args {
    /// Show only these nodes
    #[arg(value_name = "NODE")]
    names: Vec<String>,
    /// Exit with 3 unless each listed node could be failed over now
    #[arg(long)]
    strict: bool,
    /// Credentials for the API server [default: $KUBECONFIG, ~/.kube/config, or the pod's]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let members = Cluster::connect(args.kubeconfig.as_deref()).await?.node_list().await?;
    let now = SystemTime::now();
    let mut fleet = Fleet::of(&members, now);
    if let Some(name) = args.names.iter().find(|name| fleet.nodes.iter().all(|row| row.name != **name)) {
        bail!("there is no node {name}");
    }
    fleet.nodes.retain(|row| args.names.is_empty() || args.names.contains(&row.name));
    args.output.show(&fleet, |fleet| text(&fleet.nodes, now))?;
    Ok(output::verdict(!args.strict || fleet.nodes.iter().all(|row| row.failover == Failover::Ready)))
}

fn text(rows: &[Row], now: SystemTime) -> String {
    let headings = ["NODE", "READY", "AGENT", "FENCING", "GUARDIANS", "LAST FENCE", "FAILOVER"];
    let mut text = headed(headings, rows.iter().map(|row| cells(row, now)));
    let ready = rows.iter().filter(|row| row.failover == Failover::Ready).count();
    text += &format!("\n{ready} of {} nodes could be failed over now.\n", rows.len());
    let mut reasons = BTreeMap::<_, Vec<_>>::new();
    for (row, why) in rows.iter().filter_map(|row| Some((row, row.why.as_ref()?))) {
        reasons.entry(&why.message).or_default().push(row.name.clone());
    }
    for (message, names) in reasons {
        text += &format!("  {}: {message}\n", listed(first_few(names.into_iter(), NAMED)));
    }
    text
}

fn cells(row: &Row, now: SystemTime) -> [String; 7] {
    let guardians = row.guardians.iter().map(|it| if it.up { it.name.clone() } else { format!("{}(down)", it.name) });
    let fenced = row.last_fence.as_ref().map(|fence| {
        let since = humantime::parse_rfc3339(&fence.at).map(|at| now.duration_since(at).unwrap_or_default());
        since.map_or(fence.at.clone(), |since| format!("{} ago", output::age(since.as_secs())))
    });
    let word = |value: &dyn std::fmt::Debug| format!("{value:?}").to_lowercase();
    let reason = row.why.as_ref().filter(|_| row.failover == Failover::Blocked).map(|why| format!(" ({})", why.reason));
    [
        row.name.clone(),
        if row.ready { "yes" } else { "no" }.into(),
        word(&row.agent),
        row.fencing.as_ref().map_or("-".into(), |fencing| word(fencing)),
        if row.guardians.is_empty() { "-".into() } else { guardians.collect::<Vec<_>>().join(",") },
        fenced.unwrap_or("-".into()),
        word(&row.failover) + &reason.unwrap_or_default(),
    ]
}
