//! Hands the tree to serde, and gives each failure its key, its line and a fix.

use std::fmt::Display;
use std::str::FromStr;

use serde::de::{self, DeserializeSeed, Error as _, IntoDeserializer, Visitor};

use super::Problem;
use super::tree::{Entry, Node, Value};

/// One value of the file. An empty value reads as if its key were left out, and a lone value as a list of one.
pub(super) struct Reader<'a> {
    node: &'a Node,
    path: String,
}

impl<'a> Reader<'a> {
    pub fn new(node: &'a Node) -> Self {
        Self { node, path: String::new() }
    }

    fn child(&self, entry: &'a Entry) -> Self {
        let dot = if self.path.is_empty() { "" } else { "." };
        Self { node: &entry.node, path: format!("{}{dot}{}", self.path, entry.key) }
    }

    /// Reads this value with `seed`. A failure that has no place yet gets this one.
    pub fn read<T: DeserializeSeed<'a>>(self, seed: T) -> Result<T::Value, Problem> {
        let (line, key) = (self.node.line, self.path.clone());
        seed.deserialize(self)
            .map_err(|problem| if problem.line == 0 { Problem { line, key, ..problem } } else { problem })
    }

    fn text(&self, wanted: impl Display) -> Result<&'a str, Problem> {
        match &self.node.value {
            Value::Text(text) => Ok(text),
            _ => Err(self.misshapen(wanted)),
        }
    }

    fn misshapen(&self, wanted: impl Display) -> Problem {
        let found = match &self.node.value {
            Value::Null => "nothing".into(),
            Value::Text(text) => format!("`{}`", text.chars().take(60).collect::<String>().escape_debug()),
            Value::List(_) => "a list".into(),
            Value::Map(_) => "a section with keys".into(),
        };
        Problem::custom(format!("found {found}; write {wanted}"))
    }

    fn number<T: FromStr>(&self, most: impl Display) -> Result<T, Problem> {
        let wanted = format!("a whole number up to {most}");
        self.text(&wanted)?.trim().parse().map_err(|_| self.misshapen(wanted))
    }
}

macro_rules! numbers {
    ($($method:ident $visit:ident $type:ty),*) => {$(
        fn $method<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Problem> {
            visitor.$visit(self.number::<$type>(<$type>::MAX)?)
        }
    )*};
}

impl<'a> de::Deserializer<'a> for Reader<'a> {
    type Error = Problem;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Problem> {
        visitor.visit_borrowed_str(self.text("a single value")?)
    }

    serde::forward_to_deserialize_any! {
        <V: Visitor<'a>>
        i8 i16 i32 i64 f32 f64 char str string bytes byte_buf unit unit_struct tuple tuple_struct map identifier ignored_any
    }

    numbers!(deserialize_u8 visit_u8 u8, deserialize_u16 visit_u16 u16);
    numbers!(deserialize_u32 visit_u32 u32, deserialize_u64 visit_u64 u64);

    fn deserialize_bool<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Problem> {
        match self.text("true or false")?.trim().to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" => visitor.visit_bool(true),
            "false" | "no" | "off" => visitor.visit_bool(false),
            _ => Err(self.misshapen("true or false")),
        }
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Problem> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(self, _: &str, visitor: V) -> Result<V::Value, Problem> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'a>>(self, _: &str, names: &[&str], visitor: V) -> Result<V::Value, Problem> {
        visitor.visit_enum(self.text(format_args!("one of {}", names.join(", ")))?.trim().into_deserializer())
    }

    fn deserialize_seq<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Problem> {
        let items = match &self.node.value {
            Value::List(items) => {
                let item = |(index, node)| Self { node, path: format!("{}[{index}]", self.path) };
                items.iter().map(AsRef::as_ref).enumerate().map(item).collect()
            }
            Value::Map(entries) if entries.is_empty() => Vec::new(),
            Value::Map(_) => return Err(self.misshapen("a list, with `- ` before each entry")),
            Value::Null | Value::Text(_) => vec![self],
        };
        visitor.visit_seq(Items(items.into_iter()))
    }

    fn deserialize_struct<V: Visitor<'a>>(self, _: &str, keys: &[&str], visitor: V) -> Result<V::Value, Problem> {
        let entries = match &self.node.value {
            Value::Map(entries) => entries.as_slice(),
            Value::Null => &[],
            _ => return Err(self.misshapen(format_args!("`key: value` pairs, with the keys {}", keys.join(", ")))),
        };
        if let Some(entry) = entries.iter().find(|entry| !keys.contains(&entry.key.as_str())) {
            let fix = suggest(&entry.key, keys, "check its indentation, or use");
            return Err(Problem {
                line: entry.line,
                key: self.child(entry).path,
                message: format!("unknown key; {fix}"),
            });
        }
        let given = entries.iter().filter(|entry| !matches!(entry.node.value, Value::Null));
        let given: Vec<_> = given.map(|entry| (entry.key.as_str(), self.child(entry))).collect();
        visitor.visit_map(Entries { rest: given.into_iter(), value: None })
    }
}

struct Items<'a>(std::vec::IntoIter<Reader<'a>>);

impl<'a> de::SeqAccess<'a> for Items<'a> {
    type Error = Problem;

    fn next_element_seed<T: DeserializeSeed<'a>>(&mut self, seed: T) -> Result<Option<T::Value>, Problem> {
        self.0.next().map(|item| item.read(seed)).transpose()
    }
}

struct Entries<'a> {
    rest: std::vec::IntoIter<(&'a str, Reader<'a>)>,
    value: Option<Reader<'a>>,
}

impl<'a> de::MapAccess<'a> for Entries<'a> {
    type Error = Problem;

    fn next_key_seed<K: DeserializeSeed<'a>>(&mut self, seed: K) -> Result<Option<K::Value>, Problem> {
        let Some((key, value)) = self.rest.next() else { return Ok(None) };
        self.value = Some(value);
        seed.deserialize(key.into_deserializer()).map(Some)
    }

    fn next_value_seed<T: DeserializeSeed<'a>>(&mut self, seed: T) -> Result<T::Value, Problem> {
        self.value.take().ok_or_else(|| Problem::custom("a value without a key"))?.read(seed)
    }
}

impl de::Error for Problem {
    fn custom<T: Display>(message: T) -> Self {
        Self::at(0, message.to_string())
    }

    fn unknown_variant(found: &str, known: &'static [&'static str]) -> Self {
        Self::custom(format!("unknown value `{found}`; {}", suggest(found, known, "write")))
    }

    fn missing_field(key: &'static str) -> Self {
        Self::custom(format!("`{key}` is missing; add it"))
    }

    fn invalid_value(found: de::Unexpected<'_>, wanted: &dyn de::Expected) -> Self {
        match found {
            de::Unexpected::Unsigned(0) => Self::custom("0 is not allowed here; write a number above 0"),
            _ => Self::custom(format!("found {found}; write {wanted}")),
        }
    }
}

/// Names the closest of `known` if one is close, and else all of them.
fn suggest(found: &str, known: &[&str], verb: &str) -> String {
    let plain = |word: &str| word.to_lowercase().replace(['-', '_', ' '], "");
    let distances = known.iter().map(|word| (strsim::osa_distance(&plain(found), &plain(word)), word));
    match distances.min().filter(|(distance, word)| *distance <= word.len().div_ceil(4)) {
        Some((_, word)) => format!("did you mean `{word}`?"),
        None => format!("{verb} one of {}", known.join(", ")),
    }
}
