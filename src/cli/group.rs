//! What `belay wait` and `belay peers` share: the flags that name a group, and a call that outlasts the agent.

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};

use crate::peers::{Code, Event, Request, Table, files};
use crate::socket::{CallError, Client, DEFAULT_SOCKET, Events};

/// The pause between tries while the agent is away.
const RETRY: Duration = Duration::from_millis(200);
/// The least time between two lines of progress. A large group changes faster than anyone can read.
const PACE: Duration = Duration::from_millis(500);

/// Which group, and what of it.
#[derive(clap::Args)]
pub struct Which {
    /// A plane that every peer must have; repeat it for more. The files use the first one's addresses
    #[arg(long = "plane", value_name = "NAME", value_delimiter = ',')]
    planes: Vec<String>,
    /// The Service that selects the group [default: the pod's spec.subdomain]
    #[arg(long, value_name = "NAME")]
    service: Option<String>,
    /// The number of ranks [default: from the pod's owner]
    #[arg(long, value_name = "N")]
    size: Option<u32>,
    /// The label that holds each pod's rank [default: the framework's, else the order of the names]
    #[arg(long, value_name = "KEY")]
    rank_label: Option<String>,
    /// Only the Service's pods that match this label selector
    #[arg(long, short = 'l', value_name = "SELECTOR")]
    selector: Option<String>,
    /// Processes for each pod in the hostfiles [default: an MPIJob's slotsPerWorker, else 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub slots: Option<u32>,
}

/// How much of the group to wait for.
#[derive(clap::Args)]
pub struct Barrier {
    /// Go on once this many ranks are present, this pod's among them
    #[arg(long, value_name = "N", conflicts_with = "no_barrier")]
    min: Option<u32>,
    /// Only configure the planes, and list whoever is there already
    #[arg(long)]
    no_barrier: bool,
}

/// The flags of a command that calls the agent.
#[derive(clap::Args)]
pub struct GroupArgs {
    #[command(flatten)]
    pub which: Which,
    /// Write peers.json, the hostfiles and env to this folder [default: print peers.json]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// The agent's socket
    #[arg(long, value_name = "PATH", env = "BELAY_SOCKET", default_value = DEFAULT_SOCKET)]
    socket: PathBuf,
}

impl Which {
    pub fn request(&self) -> Request {
        Request {
            service: self.service.clone(),
            size: self.size,
            rank_label: self.rank_label.clone(),
            selector: self.selector.clone(),
            planes: self.planes.clone(),
            ..Request::default()
        }
    }
}

impl Barrier {
    pub fn request(&self, which: &Which) -> Request {
        Request { min: self.min, no_barrier: self.no_barrier, ..which.request() }
    }
}

impl GroupArgs {
    /// Checks what can be checked without the agent, and gives a call that has not connected yet.
    pub fn open(&self, request: Request, route: Route) -> anyhow::Result<Tables> {
        request.validate()?;
        self.out.as_deref().map(files::check_writable).transpose()?;
        let progress = Progress { latest: "the agent has not answered".into(), unsaid: false, next: Instant::now() };
        Ok(Tables { client: Client::new(&self.socket), request, route, events: None, progress })
    }

    /// The table that an earlier command left in `--out`.
    pub fn saved(&self) -> Option<Table> {
        serde_json::from_slice(&std::fs::read(self.out.as_ref()?.join("peers.json")).ok()?).ok()
    }

    /// Writes the files, if `--out` asks for them, and says whether it did.
    pub fn save(&self, table: &Table) -> anyhow::Result<bool> {
        let Some(folder) = &self.out else { return Ok(false) };
        files::write(folder, &files::render(table, self.which.slots)?)?;
        Ok(true)
    }
}

#[derive(Clone, Copy)]
pub enum Route {
    Wait,
    Peers { watch: bool },
}

/// The tables that the agent sends for one request, across its restarts.
pub struct Tables {
    client: Client,
    request: Request,
    route: Route,
    events: Option<Events>,
    progress: Progress,
}

struct Progress {
    latest: String,
    unsaid: bool,
    next: Instant,
}

impl Tables {
    /// The next table. It logs progress meanwhile, and fails with the last of it after `timeout`, unless that is 0.
    pub async fn next(&mut self, timeout: Duration) -> anyhow::Result<Table> {
        let limit = if timeout.is_zero() { Duration::MAX } else { timeout };
        let result = tokio::time::timeout(limit, self.follow()).await;
        let late = |_| anyhow::anyhow!("timed out after {}: {}", humantime::format_duration(timeout), self.latest());
        result.map_err(late)?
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
                    (none, Route::Wait) => none.insert(self.client.wait(&self.request).await?),
                    (none, Route::Peers { watch }) => none.insert(self.client.peers(&self.request, watch).await?),
                };
                events.next().await
            };
            let event = tokio::select! {
                biased;
                never = self.progress.log() => never,
                event = read => event,
            };
            let setback = match event {
                Ok(Event::Peers { table }) => {
                    self.progress.unsaid = false;
                    return Ok(*table);
                }
                Ok(Event::Waiting { message }) => {
                    self.progress.note(message);
                    continue;
                }
                Ok(Event::Unknown) => continue,
                Ok(Event::Refused(refusal)) | Err(CallError::Refused(refusal)) if refusal.code != Code::Busy => {
                    return Err(refusal.into());
                }
                Ok(Event::Refused(refusal)) => refusal.message,
                Err(error) => error.to_string(),
            };
            self.events = None;
            self.progress.note(setback);
            self.progress.flush();
            tokio::time::sleep(RETRY).await;
        }
    }
}

impl Progress {
    fn note(&mut self, message: String) {
        self.unsaid |= message != self.latest;
        self.latest = message;
    }

    fn flush(&mut self) {
        if self.unsaid && Instant::now() >= self.next {
            log(&format!("waiting: {}", self.latest));
            (self.unsaid, self.next) = (false, Instant::now() + PACE);
        }
    }

    /// Logs the newest message when its time comes, and never returns.
    async fn log<T>(&mut self) -> T {
        self.flush();
        tokio::time::sleep_until(self.next.into()).await;
        self.flush();
        std::future::pending().await
    }
}

/// Writes a line to standard error. A log that nobody reads is no reason to fail.
pub fn log(line: &str) {
    let _ = writeln!(std::io::stderr(), "belay: {line}");
}

/// Writes a line to standard output. A closed pipe is an error, which ends a watch that nobody reads.
pub fn emit(line: &str) -> anyhow::Result<()> {
    writeln!(std::io::stdout(), "{line}").context("cannot write to standard output")
}

/// Returns at SIGTERM or SIGINT. A container's first process would ignore both.
pub async fn stopped() -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tokio::select! {
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}
