//! The `belay` binary and the files that ship with it, as users run them, without a cluster.

mod agent_thread;
mod disarm;
mod formats;
mod inject;
mod monitoring;
mod operator;
mod power;
mod run;
mod scripted_agent;
mod wait;
mod yaml_limits;

use std::path::{Path, PathBuf};
use std::process::Command;

/// `belay`, with these words and no settings from the environment.
fn belay(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_belay"));
    command.env_clear().args(words.split_whitespace());
    command
}

fn text(bytes: &[u8]) -> &str {
    std::str::from_utf8(bytes).unwrap()
}

fn repo(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}
