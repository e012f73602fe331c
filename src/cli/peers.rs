//! `belay peers`: shows the pod's live peers, once or at every change.

use std::process::ExitCode;
use std::time::Duration;

use super::group::{GroupArgs, emit, stopped};
use crate::peers::GroupRequest;
use crate::peers::folder::{self, Refresh};
use crate::socket::SocketRoute;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    group: GroupArgs,
    /// Keep running: print the table on one line at every change, after rewriting the files of --out
    #[arg(long, short)]
    watch: bool,
    /// Let a table with at least this many ranks replace the files of a whole one
    #[arg(long, value_name = "N", conflicts_with = "no_barrier")]
    min: Option<u32>,
    /// Let any table replace them
    #[arg(long)]
    no_barrier: bool,
    /// Fail if the first table takes longer than this; 0 waits for ever
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    tokio::select! {
        biased;
        signal = stopped() => signal.map(|()| if args.watch { ExitCode::SUCCESS } else { ExitCode::FAILURE }),
        result = show(&args) => result.map(|()| ExitCode::SUCCESS),
    }
}

async fn show(args: &Args) -> anyhow::Result<()> {
    let mut request = GroupRequest { min: args.min, no_barrier: args.no_barrier, ..args.group.selection.request() };
    if request.planes.is_empty() {
        // The files have the first plane's addresses, and must not move to another's.
        request.planes = args.group.out.as_deref().map(folder::saved_planes).unwrap_or_default();
    }
    let mut tables = args.group.open(request.clone(), SocketRoute::Peers { watch: args.watch })?;
    let mut table = tables.table(args.timeout).await?;
    if !args.watch {
        return args.group.output(&table, &request);
    }
    if let Some(folder) = &args.group.out {
        Refresh::cancel(folder);
    }
    loop {
        if args.group.out.is_some() {
            args.group.output(&table, &request)?;
        }
        emit(&serde_json::to_string(&table)?)?;
        table = tables.next_change(&table).await?;
    }
}
