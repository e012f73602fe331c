//! Why a file could not be read as YAML.

/// A fault in a file's encoding or syntax, or a limit that the file is over.
#[derive(Debug, thiserror::Error)]
#[error("line {line}: {message}")]
pub struct Error {
    /// The line, counted from 1.
    pub line: usize,
    /// The cause, then the fix.
    pub message: String,
}

/// Cuts the middle out of a message that quotes a huge value. The subject is at its start, and the fix at its end.
pub fn shorten(message: &str) -> String {
    const KEPT: usize = 250;
    if message.len() <= 2 * KEPT {
        return message.into();
    }
    let (head, tail) = (message.floor_char_boundary(KEPT), message.ceil_char_boundary(message.len() - KEPT));
    format!("{}…{}", &message[..head], &message[tail..])
}
