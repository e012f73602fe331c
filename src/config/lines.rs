//! The line of each key, for the errors that are found once serde has finished.

use std::collections::HashMap;

use serde_saphyr::granit_parser::Event;

use super::Problem;

/// Where the keys and list entries of a document are.
#[derive(Default)]
pub(super) struct Lines {
    /// The line on which the document's value starts.
    first: Option<usize>,
    /// By the number of a map or list and a key or index in it, the line and the number of that entry.
    entries: HashMap<(usize, String), (usize, usize)>,
    open: Vec<Collection>,
}

struct Collection {
    number: usize,
    is_map: bool,
    /// How many keys and values, or list entries, it has so far.
    nodes: usize,
}

impl Lines {
    /// The line of a path such as `planes`, `1`, `range`, or of as much of it as is written out without aliases.
    pub fn of<'a>(&self, path: impl IntoIterator<Item = &'a str>) -> usize {
        let steps = path.into_iter().scan(0, |number, step| {
            let line;
            (line, *number) = *self.entries.get(&(*number, step.into()))?;
            Some(line)
        });
        steps.last().or(self.first).unwrap_or(1)
    }

    pub fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    /// Takes the document's next event. A repeated key is refused here, where both of its lines are known.
    pub fn record(&mut self, event: &Event<'_>, line: usize) -> Result<(), Problem> {
        if matches!(event, Event::MappingEnd | Event::SequenceEnd) {
            self.open.pop();
        }
        if !event.is_node() {
            return Ok(());
        }
        self.first.get_or_insert(line);
        if let Some(parent) = self.open.last_mut() {
            let step = match event {
                _ if parent.is_map && parent.nodes % 2 == 1 => None,
                Event::Scalar(key, ..) if parent.is_map => Some(key.to_string()),
                _ if parent.is_map => Some(format!("*{}", parent.nodes)),
                _ => Some(parent.nodes.to_string()),
            };
            parent.nodes += 1;
            let entry = (line, self.entries.len() + 1);
            if let Some((first, _)) = step.and_then(|step| self.entries.insert((parent.number, step), entry)) {
                let key = event.scalar().map_or("", |(key, _)| key);
                return Err(Problem::at(line, format!("`{key}` is also on line {first}; keep one of them")));
            }
        }
        if matches!(event, Event::MappingStart(..) | Event::SequenceStart(..)) {
            let is_map = matches!(event, Event::MappingStart(..));
            self.open.push(Collection { number: self.entries.len(), is_map, nodes: 0 });
        }
        Ok(())
    }
}
