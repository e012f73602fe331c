//! A call to the agent that outlasts the agent's restarts.

use std::time::{Duration, Instant};

use super::client::{Client, ClientError, EventStream};
use crate::peers::{CallEvent, ErrorCode, GroupRequest, Order, Report, RunRequest, Table};

/// The pause between tries while the agent is away.
const RETRY: Duration = Duration::from_millis(200);
/// The least time between two lines of progress. A large group changes faster than anyone can read.
const LOG_INTERVAL: Duration = Duration::from_millis(500);

/// What the agent answers to one request, across its restarts.
pub struct AgentCall {
    client: Client,
    request: GroupRequest,
    route: SocketRoute,
    events: Option<EventStream>,
    progress: ProgressLog,
}

/// Which route of the socket to call.
#[derive(Clone)]
pub enum SocketRoute {
    Wait,
    Run { max_restarts: u32, report: Report },
    Peers { watch: bool },
}

/// What the call waits for, logged at a rate that people can read.
struct ProgressLog {
    latest: String,
    unlogged: bool,
    next: Instant,
    log: fn(&str),
}

impl AgentCall {
    /// It does not connect yet. Each line of progress goes to `log`.
    pub fn new(client: Client, request: GroupRequest, route: SocketRoute, log: fn(&str)) -> Self {
        let latest = "the agent has not answered".into();
        // `belay run` calls several times for each start, and most of those calls are over in a moment.
        let quiet = if matches!(route, SocketRoute::Run { .. }) { LOG_INTERVAL } else { Duration::ZERO };
        let progress = ProgressLog { latest, unlogged: false, next: Instant::now() + quiet, log };
        Self { client, request, route, events: None, progress }
    }

    /// The next table. It logs progress meanwhile, and fails with the last of it after `timeout`, unless that is 0.
    pub async fn table(&mut self, timeout: Duration) -> anyhow::Result<Table> {
        match self.answer(timeout).await? {
            CallEvent::Peers { table } => Ok(*table),
            _ => anyhow::bail!("the agent answered with something other than a table"),
        }
    }

    /// The same for the order of `belay run`.
    pub async fn order(&mut self, timeout: Duration) -> anyhow::Result<Order> {
        match self.answer(timeout).await? {
            CallEvent::Order { order } => Ok(order),
            _ => anyhow::bail!("the agent answered with something other than an order"),
        }
    }

    async fn answer(&mut self, timeout: Duration) -> anyhow::Result<CallEvent> {
        let limit = if timeout.is_zero() { Duration::MAX } else { timeout };
        let result = tokio::time::timeout(limit, self.follow()).await;
        let late = |_| anyhow::anyhow!("timed out after {}: {}", humantime::format_duration(timeout), self.latest());
        result.map_err(late)?
    }

    /// The next table that differs from `last`. A restarted agent begins with the table that the caller has.
    pub async fn next_change(&mut self, last: &Table) -> anyhow::Result<Table> {
        loop {
            let table = self.table(Duration::ZERO).await?;
            if table != *last {
                return Ok(table);
            }
        }
    }

    /// What the call waits for.
    pub fn latest(&self) -> &str {
        &self.progress.latest
    }

    async fn follow(&mut self) -> anyhow::Result<CallEvent> {
        loop {
            let read = async {
                let events = match (&mut self.events, &self.route) {
                    (Some(events), _) => events,
                    (none, SocketRoute::Wait) => none.insert(self.client.post("/v1/wait", &self.request).await?),
                    (none, SocketRoute::Run { max_restarts, report }) => {
                        let request = RunRequest {
                            group: self.request.clone(),
                            max_restarts: *max_restarts,
                            report: report.clone(),
                        };
                        none.insert(self.client.post("/v1/run", &request).await?)
                    }
                    (none, SocketRoute::Peers { watch }) => {
                        none.insert(self.client.peers(&self.request, *watch).await?)
                    }
                };
                events.next().await
            };
            let event = tokio::select! {
                biased;
                never = self.progress.flush_when_due() => never,
                event = read => event,
            };
            let cause = match event {
                Ok(answer @ (CallEvent::Peers { .. } | CallEvent::Order { .. })) => {
                    self.progress.unlogged = false;
                    return Ok(answer);
                }
                Ok(CallEvent::Waiting { message }) => {
                    self.progress.set(message);
                    continue;
                }
                Ok(CallEvent::Unknown) => continue,
                // As during a rollout or a rollback.
                Err(ClientError::Refused(refusal))
                    if refusal.code == ErrorCode::NoRoute
                        && matches!(&self.route, SocketRoute::Run { report, .. } if !report.program.has_started()) =>
                {
                    "the agent on this node is too old for belay run; upgrade it".into()
                }
                Ok(CallEvent::Refused(refusal)) | Err(ClientError::Refused(refusal))
                    if refusal.code != ErrorCode::Busy =>
                {
                    return Err(refusal.into());
                }
                Ok(CallEvent::Refused(refusal)) => refusal.message,
                Err(error) => error.to_string(),
            };
            self.events = None;
            self.progress.set(cause);
            self.progress.flush();
            tokio::time::sleep(RETRY).await;
        }
    }
}

impl ProgressLog {
    fn set(&mut self, message: String) {
        self.unlogged |= message != self.latest;
        self.latest = message;
    }

    fn flush(&mut self) {
        if self.unlogged && Instant::now() >= self.next {
            (self.log)(&format!("waiting: {}", self.latest));
            (self.unlogged, self.next) = (false, Instant::now() + LOG_INTERVAL);
        }
    }

    /// Logs the newest message when its time comes, and never returns.
    async fn flush_when_due<T>(&mut self) -> T {
        self.flush();
        tokio::time::sleep_until(self.next.into()).await;
        self.flush();
        std::future::pending().await
    }
}
