//! The logs of the agent and the keeper: a line an entry on standard error, as text or JSON.

use std::io::Write;
use std::sync::OnceLock;
use std::time::SystemTime;

use tracing::Level;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

/// The most lines that wait for a log that is stuck. Later ones are dropped.
const QUEUED_LINES: usize = 1024;

static CHOSEN: OnceLock<Options> = OnceLock::new();

/// How a process logs.
#[derive(Clone, Copy, Debug, Default, clap::Args)]
pub struct Options {
    /// The form of log lines
    #[arg(long, value_enum, value_name = "FORMAT", default_value_t, env = "BELAY_LOG_FORMAT")]
    log_format: Format,
    /// The least that is logged
    #[arg(long, value_enum, value_name = "LEVEL", default_value_t, env = "BELAY_LOG_LEVEL", ignore_case = true)]
    log_level: Least,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
enum Least {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

impl Options {
    /// Makes these the process's options. The keeper needs no more: it writes each [`line`] itself.
    pub fn choose(self) {
        let _ = CHOSEN.set(self);
    }

    /// Makes these the process's options, and sends `tracing`'s events to the log, until the result is dropped.
    ///
    /// Another thread does the writing, because a pipe that nobody reads would block the agent's.
    pub fn start(self) -> WorkerGuard {
        let (writer, guard) =
            NonBlockingBuilder::default().buffered_lines_limit(QUEUED_LINES).finish(std::io::stderr());
        self.choose();
        // Libraries log each failed request, which Belay reports once and with its cause.
        let libraries = if self.log_level == Least::Debug { LevelFilter::WARN } else { LevelFilter::OFF };
        let filter = Targets::new().with_default(libraries).with_target(env!("CARGO_CRATE_NAME"), self.least());
        let lines = tracing_subscriber::fmt::layer().with_writer(writer).with_target(false);
        // Its report of a failed write would go to the same closed pipe, and panic.
        let lines = lines.log_internal_errors(false);
        let registry = tracing_subscriber::registry().with(filter);
        match self.log_format {
            Format::Text => registry.with(lines).init(),
            Format::Json => registry.with(lines.json().flatten_event(true)).init(),
        }
        guard
    }

    fn least(self) -> Level {
        match self.log_level {
            Least::Error => Level::ERROR,
            Least::Warn => Level::WARN,
            Least::Info => Level::INFO,
            Least::Debug => Level::DEBUG,
        }
    }
}

/// Writes one entry in the agent's format, unless its level is too low. It can block.
pub fn line(at: SystemTime, level: Level, message: &str) {
    let (options, at) = (CHOSEN.get().copied().unwrap_or_default(), humantime::format_rfc3339_micros(at));
    let text = match options.log_format {
        Format::Text => format!("{at} {:>5} {message}\n", level.as_str()),
        Format::Json => {
            format!("{{\"timestamp\":\"{at}\",\"level\":\"{level}\",\"message\":{}}}\n", serde_json::json!(message))
        }
    };
    if level <= options.least() {
        let _ = std::io::stderr().write_all(text.as_bytes());
    }
}

/// Writes the error with which `program` ends.
pub fn fatal(program: &str, error: &anyhow::Error) {
    match CHOSEN.get() {
        Some(options) if options.log_format == Format::Json => {
            line(SystemTime::now(), Level::ERROR, &format!("{error:#}"))
        }
        _ => drop(writeln!(std::io::stderr(), "{program}: {error:#}")),
    }
}
