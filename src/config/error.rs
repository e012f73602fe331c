//! Why a config was refused.

use std::fmt;

use serde_path_to_error::{Path, Segment};
use serde_saphyr::{Error, UserMessageFormatter};

use super::lines::Lines;
use crate::yaml;

/// Everything that was found wrong with a config, in the order of its lines. Never empty.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Invalid(pub Vec<Problem>);

/// One thing that is wrong with a config.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Problem {
    /// The line, counted from 1.
    pub line: usize,
    /// The key, such as `planes[0].subnet`. Empty where the file is no YAML.
    pub key: String,
    /// The cause, then the fix.
    pub message: String,
}

impl Problem {
    pub(super) fn at(line: usize, message: impl AsRef<str>) -> Self {
        Self { line, key: String::new(), message: yaml::shorten(message.as_ref()) }
    }

    /// A problem with a key such as `planes[1].range`, on that key's line.
    pub(super) fn with_key(key: &str, message: &str, lines: &Lines) -> Self {
        let line = lines.of(key.split(['.', '[', ']']).filter(|step| !step.is_empty()));
        Self { key: yaml::shorten(key), ..Self::at(line, message) }
    }

    pub(super) fn from_serde(error: &Error, path: &Path, lines: &Lines) -> Self {
        let key = path.iter().map(|segment| match segment {
            Segment::Seq { index } => format!("[{index}]"),
            Segment::Map { key } => format!(".{key}"),
            Segment::Enum { .. } | Segment::Unknown => String::new(),
        });
        let problem = Self::with_key(key.collect::<String>().trim_start_matches('.'), &explain(error), lines);
        match error.location() {
            // The library puts a missing key at the end of its section. It knows the other lines, even behind aliases.
            Some(at) if !matches!(error, Error::SerdeMissingField { .. }) => {
                Self { line: at.line() as usize, ..problem }
            }
            _ => problem,
        }
    }
}

impl From<yaml::Error> for Problem {
    fn from(error: yaml::Error) -> Self {
        Self::at(error.line, error.message)
    }
}

impl From<Problem> for Invalid {
    fn from(problem: Problem) -> Self {
        Self(vec![problem])
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { line, key, message } = self;
        if key.is_empty() { write!(f, "line {line}: {message}") } else { write!(f, "line {line}: {key}: {message}") }
    }
}

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.as_slice() {
            [only] => only.fmt(f),
            all => {
                write!(f, "{} problems", all.len())?;
                all.iter().try_for_each(|problem| write!(f, "\n  {problem}"))
            }
        }
    }
}

/// The cause and the fix, in an operator's words where the library's are a programmer's.
fn explain(error: &Error) -> String {
    match error {
        Error::AliasError { error, .. } => explain(error),
        Error::Message { msg, .. } => msg.clone(),
        Error::SerdeUnknownField { field, expected, .. } => {
            format!("unknown key; {}", suggest(field, expected, "check its indentation, or use"))
        }
        Error::SerdeUnknownVariant { variant, expected, .. } => {
            format!("unknown value `{variant}`; {}", suggest(variant, expected, "write"))
        }
        Error::SerdeMissingField { field, .. } => format!("`{field}` is missing; add it"),
        Error::SerdeInvalidType { unexpected, expected, .. } => {
            let found = match unexpected.as_str() {
                "unit value" => "nothing",
                "sequence" => "a list",
                "map" => "a section with keys",
                other => other.trim_start_matches("string "),
            };
            format!("found {found}; write {expected}")
        }
        Error::InvalidScalar { ty: "boolean", .. } => "this is no boolean; write true or false".into(),
        Error::NullIntoString { .. } => "found nothing; write a value".into(),
        Error::Unexpected { expected: "string scalar", .. } => "found a list or section; write a single value".into(),
        Error::Unexpected { expected: "mapping start", .. } => "this is no section; write `key: value` pairs".into(),
        Error::MergeValueNotMapOrSeqOfMaps { .. } => "`<<` merges keys; give it the alias of a section".into(),
        other => other.render_with_formatter(&UserMessageFormatter),
    }
}

/// Names the closest of `known` if one is close, and else all of them.
fn suggest(found: &str, known: &[&str], verb: &str) -> String {
    // No known word is nearly this long, and the comparison takes time for each letter.
    let plain = |word: &str| word.chars().take(64).collect::<String>().to_lowercase().replace(['-', '_', ' '], "");
    let distances = known.iter().map(|word| (strsim::osa_distance(&plain(found), &plain(word)), word));
    match distances.min().filter(|(distance, word)| *distance <= word.len().div_ceil(4)) {
        Some((_, word)) => format!("did you mean `{word}`?"),
        None => format!("{verb} one of {}", known.join(", ")),
    }
}
