//! YAML that can be edited and printed without being interpreted.
//!
//! kubectl reads YAML 1.1, where `0644` is octal and `on` is true. So a plain scalar is printed as it was written and a
//! quoted one stays quoted, and each means to kubectl what it meant before. Keys keep their order. Comments are lost.

use std::collections::HashMap;

use anyhow::{Context, bail, ensure};
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};

/// Bounds on nesting, and on what aliases may expand to.
const DEEPEST: usize = 200;
const MOST_ALIASED: usize = 1_000_000;

#[derive(Clone, Debug, PartialEq)]
pub enum Node {
    /// A scalar as it was written, of whatever type that makes it.
    Plain(String),
    /// A string.
    Text(String),
    List(Vec<Node>),
    Map(Vec<(Node, Node)>),
}

/// The documents in `text`, with aliases and merge keys spelled out.
pub fn parse(text: &str) -> anyhow::Result<Vec<Node>> {
    // The stream, and each collection that is open in it: whether it is a map, its anchor, and its nodes so far.
    let mut open = vec![(false, 0, Vec::new())];
    let (mut anchors, mut aliased) = (HashMap::<usize, Node>::new(), 0);
    for event in Parser::new_from_str(text.trim_start_matches('\u{feff}')) {
        let (node, anchor) = match event?.0 {
            Event::Scalar(text, style, anchor, tag) => match tag.map(|tag| tag.to_string()).as_deref() {
                None if style == ScalarStyle::Plain && !text.contains('\n') => (Node::Plain(text.into()), anchor),
                None | Some("tag:yaml.org,2002:str") => (Node::Text(text.into()), anchor),
                Some(tag) => bail!("the tag {tag} is not supported"),
            },
            Event::Alias(anchor) => {
                let node = anchors.get(&anchor).context("an alias is inside its own anchor")?;
                let (count, depth) = node.extent();
                aliased += count;
                ensure!(aliased <= MOST_ALIASED && open.len() + depth <= DEEPEST, "its aliases expand too far");
                (node.clone(), 0)
            }
            ref start @ (Event::SequenceStart(_, anchor, _) | Event::MappingStart(_, anchor, _)) => {
                ensure!(open.len() < DEEPEST, "it is nested too deeply");
                open.push((matches!(start, Event::MappingStart(..)), anchor, Vec::new()));
                continue;
            }
            Event::SequenceEnd | Event::MappingEnd => match open.pop().context("a collection ends twice")? {
                (true, anchor, nodes) => (map(nodes)?, anchor),
                (false, anchor, nodes) => (Node::List(nodes), anchor),
            },
            _ => continue,
        };
        if anchor != 0 {
            anchors.insert(anchor, node.clone());
        }
        open.last_mut().context("a collection ends twice")?.2.push(node);
    }
    Ok(open.into_iter().flat_map(|(_, _, documents)| documents).filter(|document| !document.is_null()).collect())
}

fn map(nodes: Vec<Node>) -> anyhow::Result<Node> {
    let (mut fields, mut nodes) = (Vec::<(Node, Node)>::new(), nodes.into_iter());
    while let (Some(key), Some(value)) = (nodes.next(), nodes.next()) {
        let added = match (key, value) {
            (Node::Plain(key), Node::List(maps)) if key == "<<" => maps.into_iter().rev().collect(),
            (Node::Plain(key), merged) if key == "<<" => vec![merged],
            (key, value) => vec![Node::Map(vec![(key, value)])],
        };
        for merged in added {
            let Node::Map(merged) = merged else { bail!("`<<` must name a map") };
            for (key, value) in merged {
                let name = key.text().context("a key is not a scalar")?;
                // As in kubectl, the later of two wins, merged or not.
                match fields.iter_mut().find(|(other, _)| other.text() == Some(name)) {
                    Some(field) => field.1 = value,
                    None => fields.push((key, value)),
                }
            }
        }
    }
    Ok(Node::Map(fields))
}

impl Node {
    /// A string, without quotes where no reader could take it for anything else.
    pub fn string(text: &str) -> Self {
        let word = text.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_./=:@".contains(letter));
        let start = text.starts_with(|it: char| it.is_ascii_alphabetic() || it == '/') || text.starts_with("--");
        let keyword = ["y", "n", "yes", "no", "on", "off", "true", "false", "null"].contains(&&*text.to_lowercase());
        if word && start && !keyword && !text.ends_with(':') {
            Self::Plain(text.into())
        } else {
            Self::Text(text.into())
        }
    }

    pub fn text(&self) -> Option<&str> {
        if let Self::Plain(text) | Self::Text(text) = self { Some(text) } else { None }
    }

    /// The node at a path of keys such as `spec.template`.
    pub fn at(&self, path: &str) -> Option<&Self> {
        path.split('.').try_fold(self, |node, key| {
            let Self::Map(fields) = node else { return None };
            fields.iter().find(|(name, value)| name.text() == Some(key) && !value.is_null()).map(|(_, value)| value)
        })
    }

    pub fn text_at(&self, path: &str) -> Option<&str> {
        self.at(path)?.text()
    }

    pub fn items_at(&self, path: &str) -> &[Self] {
        if let Some(Self::List(items)) = self.at(path) { items } else { &[] }
    }

    /// Every node at a path in which `*` stands for each item of a list or value of a map.
    pub fn all_mut(&mut self, path: &str) -> Vec<&mut Self> {
        path.split('.').fold(vec![self], |nodes, step| {
            let children = nodes.into_iter().flat_map(|node| match node {
                Self::List(items) if step == "*" => items.iter_mut().collect(),
                Self::Map(fields) => {
                    let fields = fields.iter_mut().filter(|(key, _)| step == "*" || key.text() == Some(step));
                    fields.map(|(_, value)| value).collect()
                }
                _ => Vec::new(),
            });
            children.filter(|node| !node.is_null()).collect()
        })
    }

    /// The value of `key`, which is null if it is new.
    pub fn entry(&mut self, key: &str) -> anyhow::Result<&mut Self> {
        let Self::Map(fields) = self else { bail!("what should hold `{key}` is not a map") };
        let at = fields.iter().position(|(name, _)| name.text() == Some(key)).unwrap_or_else(|| {
            fields.push((Self::string(key), Self::Plain(String::new())));
            fields.len() - 1
        });
        Ok(&mut fields[at].1)
    }

    /// The list under `key`, which is empty if it is new.
    pub fn list(&mut self, key: &str) -> anyhow::Result<&mut Vec<Self>> {
        let node = self.entry(key)?;
        if node.is_null() {
            *node = Self::List(Vec::new());
        }
        if let Self::List(items) = node { Ok(items) } else { bail!("`{key}` is not a list") }
    }

    /// This node as a document in block style.
    pub fn print(&self) -> String {
        self.lines().into_iter().map(|line| line + "\n").collect()
    }

    fn is_null(&self) -> bool {
        matches!(self, Self::Plain(text) if ["", "~", "null", "Null", "NULL"].contains(&text.as_str()))
    }

    /// How many nodes it has, and how deep they go.
    fn extent(&self) -> (usize, usize) {
        let children: Vec<_> = match self {
            Self::List(items) => items.iter().map(Self::extent).collect(),
            Self::Map(fields) => fields.iter().map(|(_, value)| value.extent()).collect(),
            _ => Vec::new(),
        };
        children.into_iter().fold((1, 1), |(count, depth), child| (count + child.0, depth.max(child.1 + 1)))
    }

    fn lines(&self) -> Vec<String> {
        let indent = |line: String| if line.is_empty() { line } else { format!("  {line}") };
        let nest = |head: String, node: &Self, inline: bool| {
            let mut lines = node.lines().into_iter();
            let first = inline.then(|| lines.next()).flatten().map_or(head.clone(), |line| format!("{head} {line}"));
            std::iter::once(first.trim_end_matches(' ').to_owned()).chain(lines.map(indent)).collect::<Vec<_>>()
        };
        match self {
            Self::List(items) if !items.is_empty() => items.iter().flat_map(|it| nest("-".into(), it, true)).collect(),
            Self::Map(fields) if !fields.is_empty() => {
                let field = |(key, value): &(Self, Self)| nest(key.word() + ":", value, value.extent().0 == 1);
                fields.iter().flat_map(field).collect()
            }
            Self::Text(text) => literal(text).unwrap_or_else(|| vec![self.word()]),
            _ => vec![self.word()],
        }
    }

    /// A scalar or an empty collection, on one line.
    fn word(&self) -> String {
        let escape = |letter: char| match letter {
            '"' | '\\' => format!("\\{letter}"),
            '\n' => "\\n".into(),
            _ if needs_escape(letter) => format!("\\u{:04x}", u32::from(letter)),
            _ => letter.into(),
        };
        match self {
            Self::Plain(text) => text.clone(),
            Self::Text(text) => format!("\"{}\"", text.chars().map(escape).collect::<String>()),
            Self::List(_) => "[]".into(),
            Self::Map(_) => "{}".into(),
        }
    }
}

/// A script as a literal block, where that needs no indentation or chomping beyond the usual.
fn literal(text: &str) -> Option<Vec<String>> {
    let (header, body) = text.strip_suffix('\n').map_or(("|-", text), |body| ("|", body));
    let simple = body.trim() == body && !body.chars().any(|letter| letter != '\n' && needs_escape(letter));
    let lines = std::iter::once(header).chain(body.split('\n')).map(str::to_owned);
    (simple && !body.is_empty() && text.contains('\n')).then(|| lines.collect())
}

fn needs_escape(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn reprint(text: &str) -> String {
        parse(text).unwrap().iter().map(Node::print).collect()
    }

    #[test]
    fn scalars_keep_their_spelling_and_keys_their_order() {
        let text =
            "z: 0644\ny: \"0644\"\non: yes\nbig: 1e3\nnone: {}\nrun: |\n  a\n\n    b\nlist:\n  - - 1\n  - a: []\n";
        assert_eq!(reprint(text), text);
        assert_eq!(reprint("\u{feff}{\"a\": ['on', !!str 1, null]}\r\n"), "\"a\":\n  - \"on\"\n  - \"1\"\n  - null\n");
    }

    #[test]
    fn aliases_and_merge_keys_are_spelled_out() {
        assert_eq!(reprint("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}\n"), "a:\n  x: 1\n  y: 2\nb:\n  x: 1\n  y: 3\n");
    }

    #[test]
    fn input_that_would_exhaust_memory_or_the_stack_is_refused() {
        let doubling = (1..40).map(|nth| format!("- &a{nth} [*a{0}, *a{0}]\n", nth - 1)).collect::<String>();
        assert!(parse(&format!("- &a0 x\n{doubling}")).unwrap_err().to_string().contains("aliases"));
        assert!(parse(&"[".repeat(100_000)).is_err());
        assert!(parse("&a [*a]").is_err());
    }

    proptest! {
        #[test]
        fn any_string_reads_back_as_itself(text in "[ -~]{0,6}|[a \n\t#:|-]{0,8}|[-a:/.=@1]{0,5}|\\PC{0,4}") {
            let list = Node::List(vec![Node::string(&text)]);
            let map = Node::Map(vec![(Node::string("a"), Node::string(&text)), (Node::string("b"), list)]);
            prop_assert_eq!(parse(&map.print()).unwrap(), std::slice::from_ref(&map));
            let read: serde_json::Value = serde_saphyr::from_str(&map.print()).unwrap();
            prop_assert_eq!(read, serde_json::json!({"a": text, "b": [text]}));
        }
    }
}
