//! A call to the agent that outlasts the agent's restarts.

use std::time::{Duration, Instant};

use super::client::{Client, ClientError, EventStream};
use crate::peers::{CallError, CallEvent, ErrorCode, GroupRequest, Table};

/// The pause between tries while the agent is away.
const RETRY: Duration = Duration::from_millis(200);
/// The least time between two lines of progress. A large group changes faster than anyone can read.
const LOG_INTERVAL: Duration = Duration::from_millis(500);

/// The tables that the agent sends for one request, across its restarts.
pub struct TableStream {
    client: Client,
    request: GroupRequest,
    route: SocketRoute,
    events: Option<EventStream>,
    progress: ProgressLog,
}

/// Which route of the socket to call.
#[derive(Clone, Copy)]
pub enum SocketRoute {
    Wait,
    Peers { watch: bool },
}

/// What the call waits for, logged at a rate that people can read.
struct ProgressLog {
    latest: String,
    unlogged: bool,
    next: Instant,
    log: fn(&str),
}

impl TableStream {
    /// Checks `request`, and does not connect yet. Each line of progress goes to `log`.
    pub fn new(client: Client, request: GroupRequest, route: SocketRoute, log: fn(&str)) -> Result<Self, CallError> {
        request.validate()?;
        let latest = "the agent has not answered".into();
        let progress = ProgressLog { latest, unlogged: false, next: Instant::now(), log };
        Ok(Self { client, request, route, events: None, progress })
    }

    /// The next table. It logs progress meanwhile, and fails with the last of it after `timeout`, unless that is 0.
    pub async fn next(&mut self, timeout: Duration) -> anyhow::Result<Table> {
        let limit = if timeout.is_zero() { Duration::MAX } else { timeout };
        let result = tokio::time::timeout(limit, self.follow()).await;
        let late = |_| anyhow::anyhow!("timed out after {}: {}", humantime::format_duration(timeout), self.latest());
        result.map_err(late)?
    }

    /// The next table that differs from `last`. A restarted agent begins with the table that the caller has.
    pub async fn next_change(&mut self, last: &Table) -> anyhow::Result<Table> {
        loop {
            let table = self.follow().await?;
            if table != *last {
                return Ok(table);
            }
        }
    }

    /// What the call waits for.
    pub fn latest(&self) -> &str {
        &self.progress.latest
    }

    async fn follow(&mut self) -> anyhow::Result<Table> {
        loop {
            let read = async {
                let events = match (&mut self.events, self.route) {
                    (Some(events), _) => events,
                    (none, SocketRoute::Wait) => none.insert(self.client.wait(&self.request).await?),
                    (none, SocketRoute::Peers { watch }) => none.insert(self.client.peers(&self.request, watch).await?),
                };
                events.next().await
            };
            let event = tokio::select! {
                biased;
                never = self.progress.flush_when_due() => never,
                event = read => event,
            };
            let cause = match event {
                Ok(CallEvent::Peers { table }) => {
                    self.progress.unlogged = false;
                    return Ok(*table);
                }
                Ok(CallEvent::Waiting { message }) => {
                    self.progress.set(message);
                    continue;
                }
                Ok(CallEvent::Unknown) => continue,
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
