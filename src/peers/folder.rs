//! An output folder that may hold files already: when a new table replaces them, and who keeps them up to date.

use std::fs::File;
use std::io::{BufReader, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::libc::{O_NOFOLLOW, O_NONBLOCK, O_PATH};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::files::{FileOptions, save, write};
use super::{GroupRequest, Table};

/// The file in which `belay wait` asks the agent to keep the others up to date.
#[derive(Debug, Serialize, Deserialize)]
pub struct Refresh {
    version: u32,
    pub(super) request: GroupRequest,
    slots: Option<u32>,
}

impl Refresh {
    const FILE: &str = ".refresh.json";
    const VERSION: u32 = 1;
    const MAX_BYTES: u64 = 32 * 1024;

    /// Asks for the files in `folder` to follow the group of `request`.
    pub fn ask(folder: &Path, request: GroupRequest, slots: Option<u32>) -> anyhow::Result<()> {
        let text = serde_json::to_string(&Self { version: Self::VERSION, request, slots })?;
        write(folder, &[(Self::FILE.into(), text)])
    }

    /// Takes that back, for a caller that keeps the files up to date itself.
    pub fn cancel(folder: &Path) {
        let _ = std::fs::remove_file(folder.join(Self::FILE));
    }

    /// Brings the files in `folder` up to date, unless they are, or `belay peers --watch` has taken them over.
    pub(super) fn apply(folder: &Path, table: &Table) -> anyhow::Result<()> {
        let Some(Self { request, slots, .. }) = Self::read(folder) else { return Ok(()) };
        // The slices have lost the pod itself, as when its Service is made anew.
        if table.rank.is_some_and(|rank| table.peers.iter().all(|peer| peer.rank != rank)) {
            return Ok(());
        }
        // A pod can make the file as long as it likes. This is room for several times the peers that really exist.
        let limit = (table.peers.len() as u64 * 2 + 64) * (table.planes.len() as u64 + 1) * 1024;
        match saved_table(folder, limit) {
            Ok(old) if old == *table => Ok(()),
            Err(error) if error.kind() == ErrorKind::FileTooLarge && !table.is_whole() && !request.allows_partial() => {
                Ok(())
            }
            old => replace(folder, old.ok(), table, &request, slots),
        }
    }

    pub(super) fn read(folder: &Path) -> Option<Self> {
        read_json(&folder.join(Self::FILE), Self::MAX_BYTES).ok().filter(|it: &Self| it.version == Self::VERSION)
    }
}

/// Brings the files in `folder` up to date with `table`. Unless `request` allows it, a whole table is never replaced by
/// a partial one: the ranks that are missing keep their entries. Nor is a majority replaced by a minority. A table with
/// fewer ranks than `--min` replaces none.
pub fn update(folder: &Path, table: &Table, request: &GroupRequest, slots: Option<u32>) -> anyhow::Result<()> {
    replace(folder, saved_table(folder, u64::MAX).ok(), table, request, slots)
}

fn replace(
    folder: &Path,
    old: Option<Table>,
    table: &Table,
    request: &GroupRequest,
    slots: Option<u32>,
) -> anyhow::Result<()> {
    let options = FileOptions { slots, partial: request.allows_partial() };
    match old {
        Some(_) if request.min.is_some_and(|min| table.peers.len() < min as usize) => Ok(()),
        _ if options.partial => save(folder, table, options),
        // A pod too many, as in a Deployment's rolling update.
        Some(_) if request.size.is_some_and(|size| table.size > size) => Ok(()),
        Some(old) if old.is_whole() && !table.is_whole() => {
            old.patched_with(table).map_or(Ok(()), |patched| save(folder, &patched, options))
        }
        Some(old) if old.has_majority() && !table.has_majority() => Ok(()),
        _ => save(folder, table, options),
    }
}

fn saved_table(folder: &Path, limit: u64) -> std::io::Result<Table> {
    read_json(&folder.join("peers.json"), limit)
}

/// The planes that the files in `folder` were written for, if it has any.
pub fn saved_planes(folder: &Path) -> Vec<String> {
    saved_table(folder, u64::MAX).map(|table| table.planes).unwrap_or_default()
}

/// The agent reads these as root, and a pod may have put anything in their place. Merely to open a device can do
/// harm, as it starts a watchdog, so nothing is opened before it is known to be a plain file.
fn read_json<T: DeserializeOwned>(path: &Path, limit: u64) -> std::io::Result<T> {
    let handle = File::options().read(true).custom_flags(O_PATH | O_NOFOLLOW).open(path)?;
    match handle.metadata()? {
        found if !found.is_file() => Err(ErrorKind::InvalidInput.into()),
        found if found.len() > limit => Err(ErrorKind::FileTooLarge.into()),
        _ => {
            // A lease on the file would hold up the open, and with it the files of every other pod.
            let again = format!("/proc/self/fd/{}", handle.as_raw_fd());
            let file = File::options().read(true).custom_flags(O_NONBLOCK).open(again)?;
            Ok(serde_json::from_reader(BufReader::new(file.take(limit)))?)
        }
    }
}
