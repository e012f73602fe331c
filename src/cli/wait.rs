//! `belay wait`: configures the pod's planes, and returns when its whole group is there.

use std::process::ExitCode;

use super::group::{WaitArgs, log, stopped};
use crate::peers::folder::Refresh;
use crate::socket::SocketRoute;

pub async fn run(args: WaitArgs) -> anyhow::Result<ExitCode> {
    wait(&args).await.map(|()| ExitCode::SUCCESS).inspect_err(|error| args.record_failure(&format!("{error:#}")))
}

async fn wait(args: &WaitArgs) -> anyhow::Result<()> {
    let request = args.request();
    let mut call = args.group.open(request.clone(), SocketRoute::Wait)?;
    let table = tokio::select! {
        biased;
        signal = stopped() => return signal.and(Err(anyhow::anyhow!("stopped while waiting: {}", call.latest()))),
        table = call.table(args.timeout) => table?,
    };
    args.group.output(&table, &request)?;
    args.group.out.as_deref().map(|folder| Refresh::ask(folder, request, args.group.selection.slots)).transpose()?;
    let rank = table.rank.map_or("no rank".into(), |rank| format!("rank {rank}"));
    log(&format!("released: {} of {} in {}; this pod has {rank}", table.peers.len(), table.size, table.group));
    Ok(())
}
