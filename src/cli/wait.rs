//! `belay wait`: configures the pod's planes, and returns when its whole group is there.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use super::group::{BarrierArgs, GroupArgs, log, stopped};
use crate::socket::SocketRoute;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    group: GroupArgs,
    #[command(flatten)]
    barrier: BarrierArgs,
    /// Fail after this long, such as 90s or 1h; 0 waits for ever
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Where the cause of a failure also goes, if the file exists
    #[arg(long, value_name = "FILE", default_value = "/dev/termination-log")]
    termination_log: PathBuf,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    wait(&args).await.map(|()| ExitCode::SUCCESS).inspect_err(|error| {
        let file = std::fs::File::options().write(true).truncate(true).open(&args.termination_log);
        // The cause still goes to standard error.
        let _ = file.and_then(|mut file| writeln!(file, "{error:#}"));
    })
}

async fn wait(args: &Args) -> anyhow::Result<()> {
    let request = args.barrier.request(&args.group.selection);
    let mut tables = args.group.open(request, SocketRoute::Wait)?;
    let table = tokio::select! {
        biased;
        signal = stopped() => return signal.and(Err(anyhow::anyhow!("stopped while waiting: {}", tables.latest()))),
        table = tables.next(args.timeout) => table?,
    };
    args.group.output(&table)?;
    let rank = table.rank.map_or("no rank".into(), |rank| format!("rank {rank}"));
    log(&format!("released: {} of {} in {}; this pod has {rank}", table.peers.len(), table.size, table.group));
    Ok(())
}
