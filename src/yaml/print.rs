//! Prints a tree in block style.

use super::tree::Node;

/// How many spaces each level is indented by.
pub(super) const INDENT: usize = 2;

impl Node {
    /// This node as a document in block style.
    pub fn print(&self) -> String {
        let mut out = String::new();
        write(&mut out, self, 0);
        out + "\n"
    }
}

/// Goes on from where `out` ends, and indents every later line by `indent`.
fn write(out: &mut String, node: &Node, indent: usize) {
    match node {
        Node::List(items) if !items.is_empty() => {
            for (index, item) in items.iter().enumerate() {
                if index > 0 {
                    new_line(out, indent);
                }
                out.push('-');
                write_on_same_line(out, item, indent + INDENT);
            }
        }
        Node::Map(fields) if !fields.is_empty() => {
            for (index, (key, value)) in fields.iter().enumerate() {
                if index > 0 {
                    new_line(out, indent);
                }
                write_flow(out, key);
                out.push(':');
                if has_children(value) {
                    new_line(out, indent + INDENT);
                    write(out, value, indent + INDENT);
                } else {
                    write_on_same_line(out, value, indent + INDENT);
                }
            }
        }
        Node::Text(text) if let Some((header, body)) = literal(text) => {
            out.push_str(header);
            for line in body.split('\n') {
                new_line(out, if line.is_empty() { 0 } else { indent });
                out.push_str(line);
            }
        }
        _ => write_flow(out, node),
    }
}

fn write_on_same_line(out: &mut String, node: &Node, indent: usize) {
    if !matches!(node, Node::Plain(text) if text.is_empty()) {
        out.push(' ');
        write(out, node, indent);
    }
}

/// Writes a scalar or an empty collection on one line.
fn write_flow(out: &mut String, node: &Node) {
    match node {
        Node::Plain(text) => out.push_str(text),
        Node::Text(text) => {
            out.push('"');
            for letter in text.chars() {
                match letter {
                    '"' | '\\' => out.extend(['\\', letter]),
                    '\n' => out.push_str("\\n"),
                    _ if needs_escape(letter) => out.push_str(&format!("\\u{:04x}", u32::from(letter))),
                    _ => out.push(letter),
                }
            }
            out.push('"');
        }
        Node::List(_) => out.push_str("[]"),
        Node::Map(_) => out.push_str("{}"),
    }
}

/// How many bytes `text` takes between double quotes.
pub(super) fn escaped_len(text: &str) -> usize {
    let width = |letter: char| match letter {
        '"' | '\\' | '\n' => 2,
        _ if needs_escape(letter) => 6,
        _ => letter.len_utf8(),
    };
    text.chars().map(width).sum()
}

fn new_line(out: &mut String, indent: usize) {
    out.push('\n');
    out.push_str(&" ".repeat(indent));
}

fn has_children(node: &Node) -> bool {
    matches!(node, Node::List(items) if !items.is_empty()) || matches!(node, Node::Map(fields) if !fields.is_empty())
}

/// The header and body of a script as a literal block, where that needs no indentation or chomping beyond the usual.
fn literal(text: &str) -> Option<(&str, &str)> {
    let (header, body) = text.strip_suffix('\n').map_or(("|-", text), |body| ("|", body));
    let is_simple = || body.trim() == body && !body.chars().any(|letter| letter != '\n' && needs_escape(letter));
    (text.contains('\n') && !body.is_empty() && is_simple()).then_some((header, body))
}

fn needs_escape(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}
