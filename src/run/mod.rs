//! `belay run`, as a container's first process: it starts and stops one program as the agent orders.

mod orders;
mod process_tree;
mod signals;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context as _;
use nix::sys::signal::Signal;
use tokio::time::Instant;

use self::orders::Orders;
use self::process_tree::ProcessTree;
use self::signals::Signals;
use crate::peers::files::{self, FileOptions};
use crate::peers::{GroupRequest, Order, Program, Report, Table};
use crate::socket::Client;

/// How long a program may take to end in a restart, unless a flag says.
const STOP: Duration = Duration::from_secs(10);
/// The same when a peer's node is gone. A program that does not end at once is then blocked on that peer, as torchrun is
/// on the store of its c10d rendezvous.
const STOP_AFTER_NODE_LOSS: Duration = Duration::from_secs(1);
/// How often processes that have been killed are looked for again, in case one of them had just forked.
const KILL_AGAIN: Duration = Duration::from_millis(50);

/// The flags of `belay run`, whose `--help` explains each.
pub struct Options {
    pub agent: Client,
    pub group: GroupRequest,
    pub out: Option<PathBuf>,
    pub files: FileOptions,
    pub timeout: Duration,
    pub stop_timeout: Option<Duration>,
    pub max_restarts: u32,
    pub command: Vec<OsString>,
    pub log: fn(&str),
}

/// How the container ends.
pub struct Ending {
    pub code: u8,
    pub cause: String,
}

struct Supervisor<'a> {
    options: &'a Options,
    orders: Orders<'a>,
    signals: Signals,
    report: Report,
    /// The signal with which the container has been told to end.
    ending: Option<Signal>,
}

/// Runs the command in every generation of its group, until the group or the container ends.
pub async fn run(options: &Options) -> anyhow::Result<Ending> {
    process_tree::adopt_orphans()?;
    let mut supervisor = Supervisor {
        options,
        orders: Orders::new(options),
        signals: Signals::listen()?,
        report: Report::default(),
        ending: None,
    };
    supervisor.run().await
}

impl Supervisor<'_> {
    async fn run(&mut self) -> anyhow::Result<Ending> {
        let (options, mut table, mut is_needed) = (self.options, None, false);
        while self.ending.is_none() {
            let Some(order) = self.next_order().await? else { break };
            self.report.program = match order {
                Order::Prepare { generation, table: prepared } => {
                    options.out.as_deref().map(|folder| files::save(folder, &prepared, options.files)).transpose()?;
                    (self.report.generation, self.report.digest) = (generation, prepared.digest.clone());
                    table = Some(prepared);
                    Program::Prepared
                }
                Order::Start { cause, needed } => {
                    is_needed = needed;
                    let table = table.take().context("the agent ordered a start without a table")?;
                    let tree = self.start(*table, cause)?;
                    self.supervise(tree).await
                }
                Order::Stop { cause, .. } => {
                    self.log_end(&cause);
                    Program::Stopped
                }
                Order::Exit { code, cause } => return Ok(Ending { code, cause }),
            };
        }
        let signal = self.ending.unwrap_or(Signal::SIGTERM);
        let code = match self.report.program {
            // A program that saves its work at an eviction exits with 0, and its Job must still replace the pod.
            Program::Finished if !is_needed => 0,
            Program::Failed(code) => code,
            _ => process_tree::code_of(signal),
        };
        Ok(Ending { code, cause: format!("stopped by {signal}") })
    }

    /// Waits for an order while no program runs. `None` if the container is told to end first.
    async fn next_order(&mut self) -> anyhow::Result<Option<Order>> {
        let mut order = std::pin::pin!(self.orders.next(&self.report));
        loop {
            tokio::select! {
                biased;
                signal = self.signals.next() => {
                    process_tree::reap(|_, _| {});
                    if signals::is_ending(signal) {
                        self.ending = Some(signal);
                        return Ok(None);
                    }
                }
                order = &mut order => return order.map(Some),
            }
        }
    }

    fn start(&self, table: Table, cause: Option<String>) -> anyhow::Result<ProcessTree> {
        let generation = self.report.generation;
        let mut variables = files::environment(&table, self.options.files)?.resolve(|name| std::env::var(name).ok());
        variables.push(("BELAY_GENERATION".into(), generation.to_string()));
        let place = table.rank.map_or("beside a group".into(), |rank| format!("as rank {rank}"));
        let part = if table.is_whole() { String::new() } else { format!(", with {} present", table.peers.len()) };
        let cause = cause.map(|cause| format!(", because {cause}")).unwrap_or_default();
        (self.options.log)(&format!("generation {generation} starts {place} of {}{part}{cause}", table.size));
        Ok(ProcessTree::start(&self.options.command, &variables, self.options.log))
    }

    /// Returns when no process of the program is left, with what to report of it.
    async fn supervise(&mut self, mut tree: ProcessTree) -> Program {
        self.report.program = Program::Running;
        let mut stop = std::pin::pin!(self.orders.stop(&self.report));
        let (mut stopped, mut kill_at) = (false, None);
        let code = loop {
            match tree.reap() {
                (Some(code), false) => break code,
                // Those that the command leaves behind get the time that it would have had.
                (Some(_), true) if stopped || self.ending.is_some() => tree.terminate_the_rest(),
                // As when a container's first process exits.
                (Some(_), true) => kill_at = kill_at.or(Some(Instant::now())),
                (None, _) => {}
            }
            tokio::select! {
                biased;
                signal = self.signals.next() => {
                    if signal == Signal::SIGTERM {
                        // From here on the kubelet keeps the time, by the pod's own grace period.
                        (self.ending, kill_at) = (Some(signal), None);
                    } else if signals::is_ending(signal) {
                        // It may only ask for a thread dump, so the group's next restart goes ahead as usual.
                        self.ending.get_or_insert(signal);
                    }
                    tree.forward(signal);
                }
                () = tokio::time::sleep_until(kill_at.unwrap_or_else(Instant::now)), if kill_at.is_some() => {
                    if tree.kill() && stopped {
                        (self.options.log)("the program has not ended within --stop-timeout, so it is killed");
                    }
                    kill_at = Some(Instant::now() + KILL_AGAIN);
                }
                (cause, node_lost) = &mut stop, if !stopped && self.ending != Some(Signal::SIGTERM) => {
                    self.ending = None;
                    self.log_end(&cause);
                    tree.terminate();
                    let timeout = self.options.stop_timeout.unwrap_or(if node_lost { STOP_AFTER_NODE_LOSS } else { STOP });
                    (stopped, kill_at) = (true, kill_at.or(Instant::now().checked_add(timeout)));
                }
            }
        };
        match code {
            _ if stopped && self.ending.is_none() => Program::Stopped,
            0 => Program::Finished,
            code => Program::Failed(code),
        }
    }

    fn log_end(&self, cause: &str) {
        (self.options.log)(&format!("generation {} ends: {cause}", self.report.generation));
    }
}
