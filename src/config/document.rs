//! Finds the one YAML document of a config file, and hands it to serde.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_saphyr::granit_parser::{Event, Marker, ScalarStyle};

use super::Problem;
use super::lines::Lines;
use crate::yaml::{self, Limits};

/// A well-formed YAML document that is within the limits.
pub(super) struct Document {
    /// The document alone, on the same lines as in its file.
    text: String,
    pub lines: Lines,
}

/// The keys that tell a ConfigMap from a bare config.
#[derive(Deserialize)]
struct Manifest {
    kind: Option<String>,
    data: Option<Data>,
}

#[derive(Deserialize)]
struct Data {
    #[serde(rename = "config.yaml")]
    config: Option<String>,
}

impl Document {
    /// The config in `text`, which may be the manifest of its ConfigMap.
    pub fn of_config(text: &str) -> Result<Self, Problem> {
        let document = Self::only_one_in(text)?;
        let manifest: Manifest = document.deserialize()?;
        if manifest.kind.as_deref() != Some("ConfigMap") {
            return Ok(document);
        }
        let Some(config) = manifest.data.and_then(|data| data.config) else {
            let message = "this ConfigMap has no `config.yaml` under `data`; add it";
            return Err(Problem::at(document.lines.of(["kind"]), message));
        };
        let lines_above = "\n".repeat(document.lines.of(["data", "config.yaml"]));
        Self::only_one_in(&(lines_above + config.trim_start_matches('\u{feff}')))
    }

    /// The document as a `T`.
    pub fn deserialize<T: DeserializeOwned>(&self) -> Result<T, Problem> {
        // The library's budget would refuse some files that are within our own limits, which have been checked.
        let options = serde_saphyr::options! { budget: None, emit_comments: false, with_snippet: false };
        let mut track = serde_path_to_error::Track::new();
        serde_saphyr::with_deserializer_from_str_with_options(&self.text, options, |yaml| {
            T::deserialize(serde_path_to_error::Deserializer::new(yaml, &mut track))
        })
        .map_err(|error| Problem::from_serde(&error, &track.path(), &self.lines))
    }

    /// Empty documents, which templates often leave around the real one, do not count.
    fn only_one_in(text: &str) -> Result<Self, Problem> {
        refuse_no_break_spaces(text)?;
        let (mut found, mut start, mut lines, mut words) = (None, Marker::default(), Lines::default(), Vec::new());
        for event in yaml::events(text, Limits::CONFIG) {
            let (event, span) = event?;
            match &event {
                Event::DocumentStart(..) => start = span.start,
                Event::Scalar(plain, ScalarStyle::Plain, ..) if lines.is_empty() && yaml::is_null(plain) => {}
                Event::DocumentEnd if !lines.is_empty() => {
                    let text = quoted(text, start, &words, span.start);
                    found = Some(Self { text, lines: std::mem::take(&mut lines) });
                }
                event if event.is_node() && found.is_some() => {
                    let message = "a second YAML document starts here; remove the `---` above";
                    return Err(Problem::at(span.start.line(), message));
                }
                event => {
                    if matches!(event, Event::Scalar(plain, ScalarStyle::Plain, ..) if is_word(plain)) {
                        words.extend([span.start, span.end].map(offset));
                    }
                    lines.record(event, span.start.line())?;
                }
            }
        }
        Ok(found.unwrap_or(Self { text: String::new(), lines }))
    }
}

/// Whether YAML might take a scalar without quotes for a number or a boolean.
fn is_word(plain: &str) -> bool {
    !yaml::is_null(plain) && plain.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-._".contains(&byte))
}

/// The part of `text` from the line of `start` up to `end`, with a quote put in at each offset in `quotes`.
///
/// Where a key takes one value or a list, serde has to let YAML guess the type. Without quotes, the spelling of
/// `namespaces: 1e3` or `namespaces: 0x10` would be lost, and the plane would open to another namespace.
fn quoted(text: &str, start: Marker, quotes: &[usize], end: Marker) -> String {
    let start_of_line = text[..offset(start)].rfind(['\n', '\r']).map_or(0, |at| at + 1);
    let cuts = [&[start_of_line], quotes, &[offset(end)]].concat();
    let parts: Vec<_> = cuts.windows(2).map(|cut| &text[cut[0]..cut[1]]).collect();
    "\n".repeat(start.line() - 1) + &parts.join("'")
}

fn offset(marker: Marker) -> usize {
    marker.byte_offset().expect("a parser that reads a string knows its offsets")
}

/// These come with text that is copied from a web page. They look like indentation, but are part of a key.
fn refuse_no_break_spaces(text: &str) -> Result<(), Problem> {
    match text.lines().position(|line| line.split('#').next().is_some_and(|code| code.contains('\u{a0}'))) {
        Some(index) => Err(Problem::at(index + 1, "this line has no-break spaces; replace them with plain ones")),
        None => Ok(()),
    }
}
