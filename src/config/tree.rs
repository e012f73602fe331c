//! A YAML file as a tree of text that remembers its lines. Only the key that reads a scalar decides its type, so
//! `"9000"` is a number where one is wanted, and a namespace may be called `no` or `1e3`.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use serde_saphyr::granit_parser::{ErrorKind, Event, Parser, ScalarStyle, ScanError};

use super::Problem;

/// The most values that a file may hold once its aliases are expanded.
const MAX_VALUES: usize = 200_000;
const MAX_DEPTH: usize = 32;

/// A value, and the line on which it starts.
#[derive(Debug)]
pub(super) struct Node {
    pub line: usize,
    pub value: Value,
    size: usize,
}

#[derive(Debug)]
pub(super) enum Value {
    Null,
    Text(String),
    List(Vec<Rc<Node>>),
    Map(Vec<Entry>),
}

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub key: String,
    pub line: usize,
    pub node: Rc<Node>,
}

impl Node {
    /// Parses the one document in `text`, which starts `offset` lines into its file.
    pub fn parse(text: &str, offset: usize) -> Result<Rc<Self>, Problem> {
        let mut events = Parser::new_from_str(text).filter(|item| !matches!(item, Ok((Event::Comment(..), _)))).map(
            |item| match item {
                Ok((event, span)) => Ok((event, span.start.line() + offset)),
                Err(error) => Err(syntax(&error, text, offset)),
            },
        );
        let mut builder = Builder { events: &mut events, anchors: HashMap::new() };
        let mut root = Rc::new(Self { line: offset + 1, value: Value::Null, size: 1 });
        while let Some((event, _)) = builder.events.next().transpose()? {
            if matches!(event, Event::DocumentStart(..))
                && let Some(node) = builder.node(0)?.filter(|node| !matches!(node.value, Value::Null))
            {
                if !matches!(root.value, Value::Null) {
                    return Err(Problem::at(node.line, "a second YAML document starts here; remove the `---` above"));
                }
                root = node;
            }
        }
        Ok(root)
    }

    /// The entry under `key`, if this is a map.
    pub fn entry(&self, key: &str) -> Option<&Entry> {
        match &self.value {
            Value::Map(entries) => entries.iter().find(|entry| entry.key == key),
            _ => None,
        }
    }

    /// The text under `key`, and its line.
    pub fn text(&self, key: &str) -> Option<(&str, usize)> {
        match &*self.entry(key)?.node {
            Self { value: Value::Text(text), line, .. } => Some((text, *line)),
            _ => None,
        }
    }

    /// The line of `path`, such as `planes[1].range`, or of as much of it as the file has.
    pub fn line_of(&self, path: &str) -> usize {
        let (mut node, mut line) = (self, self.line);
        for part in path.split(['.', '[', ']']).filter(|part| !part.is_empty()) {
            let next = match (&node.value, part.parse::<usize>()) {
                (Value::List(items), Ok(index)) => items.get(index).map(|item| (&**item, item.line)),
                (_, Ok(_)) => Some((node, line)),
                _ => node.entry(part).map(|entry| (&*entry.node, entry.line)),
            };
            let Some(next) = next else { break };
            (node, line) = next;
        }
        line
    }
}

struct Builder<'a, 'text> {
    events: &'a mut dyn Iterator<Item = Result<(Event<'text>, usize), Problem>>,
    anchors: HashMap<usize, Rc<Node>>,
}

impl Builder<'_, '_> {
    /// The next value, or nothing at the end of a list or map.
    fn node(&mut self, depth: usize) -> Result<Option<Rc<Node>>, Problem> {
        let Some((event, line)) = self.events.next().transpose()? else { return Ok(None) };
        if depth > MAX_DEPTH {
            return Err(Problem::at(line, "this is nested deeper than any config; check the brackets above"));
        }
        let (value, anchor) = match event {
            Event::Alias(id) => {
                let node = self.anchors.get(&id).cloned();
                return node.map(Some).ok_or_else(|| Problem::at(line, "this alias is inside its own anchor; move it"));
            }
            Event::Scalar(text, ScalarStyle::Plain, anchor, _)
                if matches!(&*text, "" | "~" | "null" | "Null" | "NULL") =>
            {
                (Value::Null, anchor)
            }
            Event::Scalar(text, _, anchor, _) => (Value::Text(text.into_owned()), anchor),
            Event::SequenceStart(_, anchor, _) => {
                let items = std::iter::from_fn(|| self.node(depth + 1).transpose());
                (Value::List(items.collect::<Result<_, _>>()?), anchor)
            }
            Event::MappingStart(_, anchor, _) => (Value::Map(self.entries(depth + 1)?), anchor),
            _ => return Ok(None),
        };
        let size = 1 + match &value {
            Value::List(items) => items.iter().map(|item| item.size).sum(),
            Value::Map(entries) => entries.iter().map(|entry| entry.node.size).sum(),
            Value::Null | Value::Text(_) => 0,
        };
        if size > MAX_VALUES {
            return Err(Problem::at(line, format!("this holds over {MAX_VALUES} values; repeat fewer aliases")));
        }
        let node = Rc::new(Node { line, value, size });
        if anchor != 0 {
            self.anchors.insert(anchor, node.clone());
        }
        Ok(Some(node))
    }

    fn entries(&mut self, depth: usize) -> Result<Vec<Entry>, Problem> {
        let (mut entries, mut merged, mut lines) = (Vec::new(), Vec::new(), HashMap::new());
        while let Some(key) = self.node(depth)? {
            let (Value::Text(name), Some(node)) = (&key.value, self.node(depth)?) else {
                return Err(Problem::at(key.line, "a key must be a word; fill in any `{{ template }}` first"));
            };
            if let Some(first) = lines.insert(name.clone(), key.line) {
                return Err(Problem::at(key.line, format!("`{name}` is also on line {first}; keep one of them")));
            }
            match &node.value {
                Value::List(maps) if name == "<<" => merged.extend(maps.iter().cloned()),
                _ if name == "<<" => merged.push(node),
                _ => entries.push(Entry { key: name.clone(), line: key.line, node }),
            }
        }
        let mut taken: HashSet<_> = lines.into_keys().collect();
        for map in merged {
            let Value::Map(defaults) = &map.value else {
                return Err(Problem::at(map.line, "`<<` merges keys; give it the alias of a section"));
            };
            entries.extend(defaults.iter().filter(|entry| taken.insert(entry.key.clone())).cloned());
        }
        Ok(entries)
    }
}

fn syntax(error: &ScanError, text: &str, offset: usize) -> Problem {
    let line = error.marker().line();
    let source = text.lines().nth(line.saturating_sub(1)).unwrap_or_default();
    let fix = match error.kind() {
        _ if source.trim_start_matches(' ').starts_with('\t') => "indent with spaces, not tabs",
        ErrorKind::MissingAnchorOrAliasName => "put the star in quotes: \"*\"",
        _ => "check the indentation, colons, quotes and brackets here and just above",
    };
    Problem::at(line + offset, format!("this is not valid YAML ({}); {fix}", error.info()))
}
