//! The reason that a keeper writes to disk when it stops feeding, for the next boot to read.

use std::fs::File;
use std::io::{self, Write};

use serde::{Deserialize, Serialize};

use crate::protocol::ids::BootId;
use crate::sys::host::Host;

const FOLDER: &str = "/var/lib/belay";
const FILE: &str = "last-words.json";

/// Why one boot stopped feeding its watchdog.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ResetReason {
    /// The version of this format.
    pub version: u32,
    /// The boot.
    #[serde(rename = "bootID")]
    pub boot: BootId,
    /// The reason.
    pub why: String,
}

/// Replaces or removes the file. It blocks, for ever if the disk hangs.
pub(super) fn write(host: &Host, reason: Option<&ResetReason>) -> io::Result<()> {
    let folder = host.path(FOLDER);
    match reason {
        Some(reason) => {
            std::fs::create_dir_all(&folder)?;
            let mut file = File::create(folder.join(FILE))?;
            file.write_all(&serde_json::to_vec(reason)?)?;
            file.sync_all()?;
        }
        None => std::fs::remove_file(folder.join(FILE))?,
    }
    File::open(folder)?.sync_all()
}

/// What `boot` left, if anything. It blocks.
pub fn read(host: &Host, boot: &BootId) -> Option<String> {
    let reason: ResetReason = serde_json::from_slice(&std::fs::read(host.path(FOLDER).join(FILE)).ok()?).ok()?;
    (reason.boot == *boot).then_some(reason.why)
}
