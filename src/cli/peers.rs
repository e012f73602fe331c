//! `belay peers`: shows the pod's live peers, once or at every change.

use std::process::ExitCode;
use std::time::Duration;

use super::group::{GroupArgs, emit, stopped};
use crate::peers::files;
use crate::socket::SocketRoute;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    group: GroupArgs,
    /// Keep running: print the table on one line at every change, after rewriting the files of --out
    #[arg(long, short)]
    watch: bool,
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
    let mut request = args.group.selection.request();
    if request.planes.is_empty() {
        // The files have the first plane's addresses, and must not move to another's.
        request.planes = args.group.out.as_deref().map(files::saved_planes).unwrap_or_default();
    }
    let mut tables = args.group.open(request, SocketRoute::Peers { watch: args.watch })?;
    let mut table = tables.next(args.timeout).await?;
    if !args.watch {
        return args.group.output(&table);
    }
    loop {
        if args.group.out.is_some() {
            args.group.output(&table)?;
        }
        emit(&serde_json::to_string(&table)?)?;
        table = tables.next_change(&table).await?;
    }
}
