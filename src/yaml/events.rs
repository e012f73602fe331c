//! The parser's events, with the limits enforced before anything is built from them.

use std::collections::HashMap;

use serde_saphyr::granit_parser::{self, ErrorKind, Event, Parser, ScanError, Span};

use super::print::{INDENT, escaped_len};
use super::{Error, Limits};

/// The events of `text`, without comments. The caller must stop at the first error.
pub fn events(text: &str, limits: Limits) -> impl Iterator<Item = Result<(Event<'_>, Span), Error>> {
    let mut meter = Meter { limits, open: Vec::new(), anchors: HashMap::new(), nodes: 0, bytes: 0 };
    Parser::new_from_str_with_options(text, granit_parser::options! { emit_comments: false }).map(move |item| {
        let (event, span) = item.map_err(|error| syntax_error(&error, text, limits))?;
        meter.count(&event).map_err(|message| Error { line: span.start.line(), message })?;
        Ok((event, span))
    })
}

/// Adds up what the file would hold with its aliases expanded, without expanding them.
struct Meter {
    limits: Limits,
    open: Vec<Collection>,
    anchors: HashMap<usize, Size>,
    nodes: usize,
    bytes: usize,
}

/// A list or map whose end is still to come.
struct Collection {
    size: Size,
    anchor: usize,
    next: Slot,
}

/// What a node is to the collection that holds it.
#[derive(Clone, Copy, PartialEq)]
enum Slot {
    Item,
    Key,
    Value,
    /// The value of `<<`.
    Merged,
}

/// The size of a node with everything in it.
#[derive(Clone, Copy)]
struct Size {
    nodes: usize,
    /// How many lines and bytes it has when it is printed at the left margin.
    lines: usize,
    bytes: usize,
    /// Zero for a scalar.
    depth: usize,
    is_merge_key: bool,
}

impl Meter {
    fn count(&mut self, event: &Event<'_>) -> Result<(), String> {
        // A `%TAG` directive can make a short tag stand for a long one.
        let bytes = "- []\n".len() + event.tag().map_or(0, |tag| tag.to_string().len());
        let empty = Size { nodes: 1, lines: 1, bytes, depth: 1, is_merge_key: false };
        match event {
            Event::Scalar(text, _, anchor, _) => {
                let (lines, bytes) = (text.split('\n').count(), bytes + escaped_len(text));
                let size = Size { nodes: 1, lines, bytes, depth: 0, is_merge_key: text == "<<" };
                self.start(size)?;
                self.end(size, *anchor)
            }
            Event::Alias(anchor) => {
                let size = *self.anchors.get(anchor).ok_or("this alias is inside its own anchor; move it")?;
                self.start(size)?;
                self.end(size, 0)
            }
            Event::SequenceStart(_, anchor, _) | Event::MappingStart(_, anchor, _) => {
                self.start(empty)?;
                let next = if matches!(event, Event::MappingStart(..)) { Slot::Key } else { Slot::Item };
                self.open.push(Collection { size: empty, anchor: *anchor, next });
                Ok(())
            }
            Event::SequenceEnd | Event::MappingEnd => {
                self.open.pop().map_or(Ok(()), |closed| self.end(closed.size, closed.anchor))
            }
            _ => Ok(()),
        }
    }

    /// Counts a scalar, an alias, or a collection without its contents.
    fn start(&mut self, size: Size) -> Result<(), String> {
        let is_key = self.open.last().is_some_and(|parent| parent.next == Slot::Key);
        if is_key && size.depth > 0 {
            return Err("a key must be a word; fill in any `{{ template }}` first".into());
        }
        if self.open.len() + size.depth > self.limits.depth {
            return Err(too_deep(self.limits));
        }
        // A key is indented once, with its value.
        let lines = if is_key { 0 } else { size.lines };
        self.add(size.nodes, size.bytes + lines * self.open.len() * INDENT)
    }

    /// Adds a finished node to its parent. An anchor and a merge key each cost one more copy of the node.
    fn end(&mut self, size: Size, anchor: usize) -> Result<(), String> {
        if anchor != 0 {
            self.add(size.nodes, size.bytes)?;
            self.anchors.insert(anchor, size);
        }
        let Some(parent) = self.open.last_mut() else { return Ok(()) };
        let slot = parent.next;
        let lines = if slot == Slot::Key { 0 } else { size.lines };
        parent.size.nodes += size.nodes;
        parent.size.lines += lines;
        parent.size.bytes += size.bytes + lines * INDENT;
        parent.size.depth = parent.size.depth.max(size.depth + 1);
        parent.next = match slot {
            Slot::Item => Slot::Item,
            Slot::Key if size.is_merge_key => Slot::Merged,
            Slot::Key => Slot::Value,
            Slot::Value | Slot::Merged => Slot::Key,
        };
        if slot == Slot::Merged { self.add(size.nodes, size.bytes) } else { Ok(()) }
    }

    fn add(&mut self, nodes: usize, bytes: usize) -> Result<(), String> {
        self.nodes += nodes;
        self.bytes += bytes;
        let limit = if self.nodes > self.limits.nodes {
            format!("{} keys and values", self.limits.nodes)
        } else if self.bytes > self.limits.expanded_mib << 20 {
            format!("{} MiB of indented text", self.limits.expanded_mib)
        } else {
            return Ok(());
        };
        Err(format!("with any aliases expanded, the file is over the limit of {limit}; make it smaller"))
    }
}

fn too_deep(limits: Limits) -> String {
    format!("this is nested over the limit of {} levels; check the brackets above", limits.depth)
}

fn syntax_error(error: &ScanError, text: &str, limits: Limits) -> Error {
    let (line, column) = (error.marker().line(), error.marker().col() + 1);
    let source = text.lines().nth(line.saturating_sub(1)).unwrap_or_default();
    let with = |fix: &str| format!("{} at column {column}; {fix}", error.info());
    let message = match error.kind() {
        ErrorKind::RecursionLimitExceeded => too_deep(limits),
        ErrorKind::UnexpectedCharacter { character } if character.is_control() => {
            let fix = "save the file as UTF-8, or as UTF-16 with a byte-order mark";
            format!("found the control character U+{:04X}; {fix}", u32::from(*character))
        }
        _ if source.trim_start_matches(' ').starts_with('\t') => with("indent with spaces, not tabs"),
        ErrorKind::MissingAnchorOrAliasName => with("put the star in quotes: \"*\""),
        _ => with("check the indentation, colons, quotes and brackets here and just above"),
    };
    Error { line, message }
}
