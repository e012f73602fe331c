//! Printing for people and for programs.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use anyhow::Context as _;
use serde::Serialize;

use crate::protocol::ids::listed;
use crate::text::first_few;

/// The command worked, and what it looked at is not well.
pub const UNWELL: u8 = 3;
/// The most nodes that are named beside one message.
const NAMED: usize = 8;

/// The `--output` flag.
#[derive(clap::Args)]
pub struct Output {
    /// The format
    #[arg(short, long, value_enum, value_name = "FORMAT", default_value_t)]
    output: Format,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
enum Format {
    /// For people; it may change between releases
    #[default]
    Text,
    /// For programs; later releases only add fields
    Json,
}

impl Output {
    pub fn is_json(&self) -> bool {
        self.output == Format::Json
    }

    /// Prints `value` as JSON, or as `text` words it.
    pub fn show<T: Serialize>(&self, value: &T, text: impl FnOnce(&T) -> String) -> anyhow::Result<()> {
        match self.output {
            Format::Json => print(&serde_json::to_string_pretty(value)?),
            Format::Text => print(&printable(&text(value))),
        }
    }
}

/// Text may quote what other nodes wrote, which must not steer the terminal.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")
}

/// One line for each message, after the nodes that it is about.
pub fn by_message<'a>(nodes: impl Iterator<Item = (&'a str, String)>, indent: &str) -> String {
    let mut names = BTreeMap::<_, Vec<_>>::new();
    nodes.for_each(|(name, message)| names.entry(message).or_default().push(name));
    let line = |(message, names): (String, Vec<_>)| {
        format!("{indent}{}: {message}\n", listed(first_few(names.into_iter(), NAMED)))
    };
    names.into_iter().map(line).collect()
}

/// Prints whole lines. A reader that has seen enough, as `head` does, is no error.
pub fn print(text: &str) -> anyhow::Result<()> {
    match writeln!(std::io::stdout(), "{}", text.trim_end()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to standard output"),
    }
}

/// Success, or [`UNWELL`].
pub fn verdict(well: bool) -> ExitCode {
    if well { ExitCode::SUCCESS } else { ExitCode::from(UNWELL) }
}

/// Lines up `rows` in columns.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        format!("{}\n", cells.join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}

/// A table under a line of headings.
pub fn headed<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    table([headings.map(String::from)].into_iter().chain(rows))
}

/// A span in its largest unit, as kubectl shows ages.
pub fn age(seconds: u64) -> String {
    match seconds {
        0..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    }
}

/// A cell that may be empty.
pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// A variant's name as a cell.
pub fn word(value: &dyn std::fmt::Debug) -> String {
    format!("{value:?}").to_lowercase()
}
