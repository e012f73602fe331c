//! Where `belay run` gets its orders: from the agent, or under `--no-barrier` from nobody but itself.

use std::time::Duration;

use super::Options;
use crate::peers::{Order, Program, Report};
use crate::socket::{AgentCall, SocketRoute};

/// The pause before a call that was refused is made again for a program that runs.
const RETRY: Duration = Duration::from_secs(2);

pub struct Orders<'a> {
    options: &'a Options,
}

impl<'a> Orders<'a> {
    pub fn new(options: &'a Options) -> Self {
        Self { options }
    }

    /// The next order for a program that does not run.
    pub async fn next(&self, report: &Report) -> anyhow::Result<Order> {
        let options = self.options;
        match report.program {
            _ if options.group.no_barrier => self.alone(report).await,
            Program::Finished | Program::Failed(_) => {
                let order = self.call(report, options.log).order(Duration::ZERO).await;
                // The program's own result must not be lost to a group that has gone.
                let code = if let Program::Failed(code) = report.program { code } else { 0 };
                Ok(order.unwrap_or_else(|error| Order::Exit { code, cause: format!("{error:#}") }))
            }
            _ => self.call(report, options.log).order(options.timeout).await,
        }
    }

    /// Returns the fields of [`Order::Stop`]. Nothing but that order stops a program that runs: no silence and no error.
    pub async fn stop(&self, report: &Report) -> (String, bool) {
        if self.options.group.no_barrier {
            return std::future::pending().await;
        }
        let mut last_error = String::new();
        loop {
            match self.call(report, |_| {}).order(Duration::ZERO).await {
                Ok(Order::Stop { cause, node_lost }) => return (cause, node_lost),
                Err(error) if error.to_string() != last_error => {
                    last_error = error.to_string();
                    (self.options.log)(&format!("the program runs on, but cannot follow its group: {last_error}"));
                }
                _ => {}
            }
            tokio::time::sleep(RETRY).await;
        }
    }

    /// A rank that waits for nobody restarts alone, each time with the peers that are there.
    async fn alone(&self, report: &Report) -> anyhow::Result<Order> {
        let Options { agent, group, log, timeout, max_restarts, .. } = self.options;
        Ok(match report.program {
            Program::Stopped => {
                let table =
                    AgentCall::new(agent.clone(), group.clone(), SocketRoute::Wait, *log).table(*timeout).await?;
                Order::Prepare { generation: report.generation.saturating_add(1), table: table.into() }
            }
            Program::Prepared | Program::Running => Order::Start { cause: None, needed: false },
            Program::Failed(code) if report.generation <= *max_restarts => {
                Order::Stop { cause: format!("the program exited with code {code}"), node_lost: false }
            }
            Program::Failed(code) => {
                let count = format!("failure {} with --max-restarts {max_restarts}", report.generation);
                Order::Exit { code, cause: format!("the program exited with code {code}, which is {count}") }
            }
            Program::Finished => Order::Exit { code: 0, cause: "the program has finished".into() },
        })
    }

    fn call(&self, report: &Report, log: fn(&str)) -> AgentCall {
        let route = SocketRoute::Run { max_restarts: self.options.max_restarts, report: report.clone() };
        AgentCall::new(self.options.agent.clone(), self.options.group.clone(), route, log)
    }
}
