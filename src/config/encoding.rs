//! Turns a file into text, whichever editor saved it.

use super::Problem;

/// Decodes UTF-8 or UTF-16, with or without a byte-order mark, and ends each line with `\n`.
///
/// Bytes that do not decode, as in a Latin-1 comment, become U+FFFD, which no key or name accepts.
pub(super) fn decode(bytes: &[u8]) -> Result<String, Problem> {
    let text = match utf16(bytes) {
        Some(units) => String::from_utf16_lossy(&units),
        None => String::from_utf8_lossy(bytes).into_owned(),
    };
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    for (index, line) in text.lines().enumerate() {
        // These come with text copied from a web page, and look like indentation but are none.
        if line.split('#').next().is_some_and(|code| code.contains('\u{a0}')) {
            return Err(Problem::at(index + 1, "this line has no-break spaces; replace them with plain ones"));
        }
        if let Some(control) = line.chars().find(|c| c.is_ascii_control() && *c != '\t') {
            let code = u32::from(control);
            return Err(Problem::at(
                index + 1,
                format!("found the control character U+{code:04X}; save the file as UTF-8 text"),
            ));
        }
    }
    Ok(text)
}

/// The code units of a file that is in UTF-16, as PowerShell's `>` writes it.
pub(crate) fn utf16(bytes: &[u8]) -> Option<Vec<u16>> {
    let unit = match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => u16::from_be_bytes,
        _ => return None,
    };
    let (pairs, odd) = bytes.as_chunks();
    // Half a character means that the file was cut short, which must not pass unseen.
    Some(pairs.iter().copied().map(unit).chain(odd.iter().map(|_| 0)).collect())
}
