//! `belay fence`: an operator's request that a node reset itself (rule 9).
//!
//! On the node it goes through the keeper's socket, which only root can open and no pod is given. From
//! elsewhere it is an annotation on the Node, so it takes the right to change Nodes.

use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, anyhow, bail, ensure};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{sleep, timeout};

use super::output::print;
use crate::cluster::nodes::FENCE_REQUEST;
use crate::cluster::{Cluster, Failure};
use crate::keeper::control::{Link, Request};
use crate::protocol::command::{Order, WatchdogState};
use crate::protocol::ids::NodeName;
use crate::protocol::message::FenceReason;
use crate::protocol::record::{Outcome, Record, State};
use crate::protocol::request::OperatorRequest;

const POLL: Duration = Duration::from_millis(200);
const NOT_GRANTED: &str = "no guardian granted the request, so it is withdrawn; see that the node's agent runs, and in its Events whether the budget is spent";
const MAY_STAND: &str = "A node that saw the request and then lost the API server may act on it";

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
    let link = Link::new(&args.keeper_dir);
    let tell = async |order| link.call(&Request::Order(order)).await.map(|reply| reply.report);
    let report = tell(Order::Report).await.context("run this as root on the node, or name a node")?;
    let armed = report.identity.filter(|_| report.duty == WatchdogState::Armed);
    let me = armed.context("this node is not armed, so it cannot be fenced; `belay status` says why")?;
    confirm(args, &me.ward.name)?;
    // The plea lapses within seconds if this command is killed.
    let plead = async {
        while !tell(Order::Plead(FenceReason::Operator))
            .await
            .is_ok_and(|report| matches!(report.duty, WatchdogState::Halted(_)))
        {
            sleep(POLL).await;
        }
    };
    if Interruption::catch()?.unless(timeout(args.timeout, plead)).await != Some(Ok(())) {
        let report = tell(Order::Withdraw(FenceReason::Operator)).await?;
        ensure!(matches!(report.duty, WatchdogState::Halted(_)), NOT_GRANTED);
    }
    print(&format!("granted: {} resets within {:?}", me.ward.name, report.timing.watchdog()))?;
    Ok(())
}

async fn through_the_api(args: &Args, name: NodeName) -> anyhow::Result<()> {
    let cluster = Cluster::connect(args.kubeconfig.as_deref()).await?;
    let node = cluster.node(&name).await?.with_context(|| format!("there is no node {name}"))?;
    let confirmed = armed(&cluster, &name).await?.boot.clone();
    confirm(args, &name)?;
    // The answer may have taken long, and the request must quote a Lease that is current.
    let record = armed(&cluster, &name).await?;
    ensure!(record.boot == confirmed, "{name} has booted again meanwhile; nothing was done");
    let mut interruption = Interruption::catch()?;
    let for_long = format!("for up to {} s", OperatorRequest::LAPSE.as_secs());
    let requested =
        cluster.annotate_node(&node, FENCE_REQUEST, Some(&OperatorRequest::about(&record).to_string())).await;
    requested.map_err(|error| match error.failure {
        Failure::Server | Failure::Unreachable => anyhow!("{error}; the request may stand all the same, {for_long}"),
        _ => error.into(),
    })?;
    let has_slot =
        async || cluster.ledger().await.is_ok_and(|ledger| ledger.slots.iter().any(|slot| slot.boot == record.boot));
    let granted = async {
        while !has_slot().await {
            sleep(POLL).await;
        }
    };
    if interruption.unless(timeout(args.timeout, granted)).await != Some(Ok(())) {
        let withdrawn = cluster.annotate_node(&node, FENCE_REQUEST, None).await;
        withdrawn.with_context(|| format!("the request stands {for_long}"))?;
        // A grant may cross the withdrawal.
        sleep(POLL * 5).await;
        ensure!(has_slot().await, "{NOT_GRANTED}. {MAY_STAND} {for_long}");
    }
    print(&format!("granted: {name} resets within {:?}", record.timing.watchdog()))?;
    let limit = record.timing.fence_delay() * 2 + Duration::from_secs(30);
    let outcome = interruption.unless(timeout(limit, outcome(&cluster, &record))).await;
    let outcome = outcome.with_context(|| format!("stopped waiting; {name} is fenced all the same"))?;
    match outcome.with_context(|| format!("{name} is not proven to be down after {limit:.0?}; see its Events"))? {
        Outcome::FailedOver => print(&format!("{name} is tainted, and its pods are deleted"))?,
        Outcome::Superseded => print(&format!("{name} has reset and booted again"))?,
    }
    Ok(())
}

async fn armed(cluster: &Cluster, name: &NodeName) -> anyhow::Result<Arc<Record>> {
    let record = cluster.lease(name).await?.and_then(|lease| lease.record);
    let record = record.with_context(|| format!("{name} has no Belay agent, or one of another protocol version"))?;
    match (record.state, &record.why) {
        (State::Armed, _) => Ok(record),
        (State::Fenced, _) => bail!("{name} is fenced already"),
        (State::Unarmed, why) => {
            bail!("{name} is not armed: {}", why.as_ref().map_or("no reason given", |why| &why.message))
        }
    }
}

async fn outcome(cluster: &Cluster, armed: &Record) -> Outcome {
    loop {
        if let Some(record) = cluster.lease(&armed.node).await.ok().flatten().and_then(|lease| lease.record) {
            let outcome =
                record.fence.as_ref().filter(|fence| fence.boot == armed.boot).and_then(|fence| fence.outcome);
            if let Some(outcome) = outcome.or((record.boot != armed.boot).then_some(Outcome::Superseded)) {
                return outcome;
            }
        }
        sleep(POLL).await;
    }
}

/// Ctrl-C, SIGTERM and the loss of the terminal. Once caught, they no longer end the process.
struct Interruption([Signal; 3]);

impl Interruption {
    fn catch() -> std::io::Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?, signal(SignalKind::hangup())?]))
    }

    /// The result of `work`, unless one of them comes first.
    async fn unless<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            result = work => Some(result),
            _ = futures::future::select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))) => None,
        }
    }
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
