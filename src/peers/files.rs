//! The files that tools read as they are.

use std::collections::HashMap;
use std::fs::Permissions;
use std::io::{ErrorKind, Write};
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Context;

use super::environment::Environment;
use super::{Peer, Table};
use crate::workloads::{self, TaskOutput};

/// What the flags say about the files, beyond the table.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct FileOptions {
    /// Processes for each pod, if not the table's.
    pub slots: Option<u32>,
    /// Whether `--min` or `--no-barrier` asked to go on with a part of the group.
    pub partial: bool,
}

/// Replaces the files in `folder` with those of `table`.
pub fn save(folder: &Path, table: &Table, options: FileOptions) -> anyhow::Result<()> {
    write(folder, &render(table, options)?)
}

/// The variables of `table`, as the file `env` has them.
pub fn environment(table: &Table, options: FileOptions) -> anyhow::Result<Environment> {
    let peers = addresses(table)?;
    Ok(Environment::new(table, &peers, task_output(table, &peers).variables, options))
}

/// Each file's name and text, with `peers.json` last.
pub(super) fn render(table: &Table, options: FileOptions) -> anyhow::Result<Vec<(String, String)>> {
    let peers = addresses(table)?;
    let machines = machines(&peers, options.slots.or(table.slots).unwrap_or(1));
    let mut files = vec![
        ("hosts".into(), peers.iter().map(|(peer, ip)| hosts_line(peer, *ip)).collect()),
        ("hostfile".into(), machines.iter().map(|(ip, slots)| format!("{ip} slots={slots}\n")).collect()),
        ("hostfile.hydra".into(), machines.iter().map(|(ip, slots)| format!("{ip}:{slots}\n")).collect()),
    ];
    let tasks = task_output(table, &peers);
    files.extend(tasks.files);
    files.push(("env".into(), Environment::new(table, &peers, tasks.variables, options).script()));
    files.push(("peers.json".into(), serde_json::to_string_pretty(table)? + "\n"));
    Ok(files)
}

/// The framework's own files and variables, for all tasks.
fn task_output(table: &Table, peers: &[(&Peer, IpAddr)]) -> TaskOutput {
    let mut all = TaskOutput::default();
    let Some(framework) = table.framework.as_deref().and_then(workloads::framework_named) else { return all };
    for task in &table.tasks {
        let members = peers.iter().filter(|(peer, _)| peer.task.as_ref() == Some(task));
        let addresses: Vec<String> = members.map(|(_, ip)| ip.to_string()).collect();
        let output = (framework.task_output)(task, &addresses);
        all.files.extend(output.files);
        all.variables.extend(output.variables);
    }
    all
}

fn addresses(table: &Table) -> anyhow::Result<Vec<(&Peer, IpAddr)>> {
    table.peers.iter().map(|peer| Ok((peer, address(table, peer)?))).collect()
}

/// Fails now if `folder` cannot take the files, not after the wait.
pub fn check_writable(folder: &Path) -> anyhow::Result<()> {
    let tried = std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
    tried.map(drop).with_context(|| format!("cannot write to {}; mount a writable volume there", folder.display()))
}

/// Writes every file in full under another name, and only then renames each into place, in order.
pub(super) fn write(folder: &Path, files: &[(String, String)]) -> anyhow::Result<()> {
    let failed = |name: &str| format!("cannot write {}", folder.join(name).display());
    let stage = |name: &str, text: &str| {
        // The one way left for a rename to fail half-way through.
        if folder.join(name).symlink_metadata().is_ok_and(|found| found.is_dir()) {
            return Err(ErrorKind::IsADirectory.into());
        }
        let mut file = tempfile::Builder::new().prefix(".belay-").tempfile_in(folder)?;
        file.write_all(text.as_bytes())?;
        // The main container often runs as another user.
        file.as_file().set_permissions(Permissions::from_mode(0o644))?;
        std::io::Result::Ok(file.into_temp_path())
    };
    let staged = files.iter().map(|(name, text)| Ok((name, stage(name, text).with_context(|| failed(name))?)));
    for (name, path) in staged.collect::<anyhow::Result<Vec<_>>>()? {
        path.persist(folder.join(name)).map_err(|error| error.error).with_context(|| failed(name))?;
    }
    Ok(())
}

/// A peer's address on the first plane. Its primary address serves only when no plane was asked for.
fn address(table: &Table, peer: &Peer) -> anyhow::Result<IpAddr> {
    let Some(plane) = table.planes.first() else { return Ok(peer.ip) };
    let ip = peer.planes.get(plane).and_then(|nic| nic.ips.first());
    ip.copied().with_context(|| format!("rank {} has no address on plane {plane}", peer.rank))
}

fn hosts_line(peer: &Peer, ip: IpAddr) -> String {
    let mut names = vec![peer.host.as_str(), peer.host.split('.').next().unwrap_or_default(), &peer.pod];
    names.dedup();
    format!("{ip} {}\n", names.join(" "))
}

/// Each address once, with the slots of all its pods: hostNetwork pods can share one, and Open MPI refuses a repeat.
fn machines(peers: &[(&Peer, IpAddr)], slots: u32) -> Vec<(IpAddr, u64)> {
    let mut totals: HashMap<IpAddr, u64> = HashMap::new();
    peers.iter().for_each(|(_, ip)| *totals.entry(*ip).or_default() += u64::from(slots));
    peers.iter().filter_map(|(_, ip)| totals.remove_entry(ip)).collect()
}
