//! Running programs.

use std::io::Write;
use std::process::{Command, Stdio};

/// What a finished program left.
#[derive(Clone, Debug)]
pub struct Output {
    /// The command line, for messages.
    pub command: String,
    /// The exit code, unless a signal ended it.
    pub code: Option<i32>,
    /// Standard output.
    pub stdout: String,
    /// Standard error.
    pub stderr: String,
}

impl Output {
    /// Whether it exited with 0.
    pub fn success(&self) -> bool {
        self.code == Some(0)
    }

    /// Standard output without its last newline. Panics if the program failed.
    #[track_caller]
    pub fn ok(self) -> String {
        assert!(self.success(), "{} ended with {:?}:\n{}{}", self.command, self.code, self.stdout, self.stderr);
        self.stdout.trim_end().into()
    }

    /// Standard output as JSON. Panics if the program failed.
    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        let text = self.ok();
        serde_json::from_str(&text).unwrap_or_else(|error| panic!("not JSON ({error}): {text}"))
    }
}

/// Runs a [`Command`] to its end.
pub trait Run {
    /// With `input` on standard input.
    fn feed(&mut self, input: &str) -> Output;

    /// With no input.
    fn run(&mut self) -> Output {
        self.feed("")
    }
}

impl Run for Command {
    fn feed(&mut self, input: &str) -> Output {
        let words: Vec<_> =
            [self.get_program()].into_iter().chain(self.get_args()).map(|w| w.to_string_lossy()).collect();
        let command = words.join(" ");
        let spawned = self.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = spawned.unwrap_or_else(|error| panic!("cannot run {command}: {error}"));
        let mut stdin = child.stdin.take().unwrap();
        let output = std::thread::scope(|scope| {
            // A program that stops reading explains itself through its exit code.
            scope.spawn(move || stdin.write_all(input.as_bytes()));
            child.wait_with_output().unwrap()
        });
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Output { command, code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }
}

/// A command that sees the lab's tools and none of the user's settings, such as a proxy or a kubeconfig.
pub fn tool(program: &str) -> Command {
    let path =
        format!("{}:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", super::tools::bin().display());
    // With a bare name and a new PATH, std forks instead of using posix_spawn. A fork locks this whole process's
    // memory, so one that is preempted on a busy machine stalls the watchdogs' threads, and resets healthy nodes.
    let found = std::env::split_paths(&path).map(|folder| folder.join(program)).find(|file| file.is_file());
    let mut command = Command::new(found.unwrap_or_else(|| panic!("cannot find {program} in {path}")));
    command.env_clear().env("PATH", path);
    command
}

/// One word for a shell.
pub fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}
