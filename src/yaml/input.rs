//! Turns a file or a stream into text.

use std::io::{self, Read};

use serde_saphyr::granit_parser::Event;

use super::{Error, Limits, events};

/// Reads to the end of `source`, or just far enough for [`decode`] to refuse it.
pub fn read(source: impl Read, limits: Limits) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take((limits.file_mib << 20) as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Decodes UTF-8, or the encoding that a byte-order mark names. Bytes that do not decode may stand only in comments.
pub fn decode(bytes: &[u8], limits: Limits) -> Result<String, Error> {
    if bytes.len() > limits.file_mib << 20 {
        let message =
            format!("the file is over {} MiB, which is the limit; check that it is the right file", limits.file_mib);
        return Err(Error { line: 1, message });
    }
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    if malformed && let Some(line) = first_damage_outside_comments(&text, limits) {
        return Err(Error { line, message: "this is neither UTF-8 nor UTF-16 text; save the file as UTF-8".into() });
    }
    Ok(text.into_owned())
}

/// The line of the first key or value that lost a character in decoding. A syntax error is left to the caller's parse.
fn first_damage_outside_comments(text: &str, limits: Limits) -> Option<usize> {
    let is_damaged = |event: &Event| event.scalar().is_some_and(|(text, _)| text.contains(char::REPLACEMENT_CHARACTER));
    events(text, limits).map_while(Result::ok).find(|(event, _)| is_damaged(event)).map(|(_, span)| span.start.line())
}
