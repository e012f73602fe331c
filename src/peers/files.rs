//! The files that tools read as they are.

use std::collections::HashMap;
use std::fs::Permissions;
use std::io::Write;
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Context;

use super::{Peer, Table};
use crate::workloads;

/// Linux refuses to start a program that has a longer environment variable.
const LONGEST_VARIABLE: usize = 128 * 1024 - 256;

/// Replaces the files in `folder` with those of `table`. `slots` overrides the table's.
pub fn save(folder: &Path, table: &Table, slots: Option<u32>) -> anyhow::Result<()> {
    write(folder, &render(table, slots)?)
}

/// The planes that the files in `folder` were written for, if it has any.
pub fn saved_planes(folder: &Path) -> Vec<String> {
    let read = || serde_json::from_slice::<Table>(&std::fs::read(folder.join("peers.json")).ok()?).ok();
    read().map(|table| table.planes).unwrap_or_default()
}

/// Each file's name and text, with `peers.json` last.
pub(super) fn render(table: &Table, slots: Option<u32>) -> anyhow::Result<Vec<(String, String)>> {
    let peers = table.peers.iter().map(|peer| Ok((peer, address(table, peer)?)));
    let peers = peers.collect::<anyhow::Result<Vec<_>>>()?;
    let machines = machines(&peers, slots.or(table.slots).unwrap_or(1));
    let mut files = vec![
        ("hosts".into(), peers.iter().map(|(peer, ip)| hosts_line(peer, *ip)).collect()),
        ("hostfile".into(), machines.iter().map(|(ip, slots)| format!("{ip} slots={slots}\n")).collect()),
        ("hostfile.hydra".into(), machines.iter().map(|(ip, slots)| format!("{ip}:{slots}\n")).collect()),
    ];
    let mut variables = variables(table, &peers);
    if let Some(framework) = table.framework.as_deref().and_then(workloads::framework_named) {
        for task in &table.tasks {
            let members = peers.iter().filter(|(peer, _)| peer.task.as_ref() == Some(task));
            let addresses: Vec<String> = members.map(|(_, ip)| ip.to_string()).collect();
            let output = (framework.task_output)(task, &addresses);
            files.extend(output.files);
            variables.extend(output.variables);
        }
    }
    let exports = variables.iter().filter(|(_, value)| value.len() <= LONGEST_VARIABLE);
    files.push(("env".into(), exports.map(|(name, value)| format!("export {name}={}\n", quote(value))).collect()));
    files.push(("peers.json".into(), serde_json::to_string_pretty(table)? + "\n"));
    Ok(files)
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
        if folder.join(name).is_dir() {
            return Err(std::io::ErrorKind::IsADirectory.into());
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
    ip.copied().with_context(|| format!("pod {} has no address on plane {plane}", peer.pod))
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

/// `RANK` and `WORLD_SIZE` count processes, not pods, and are torchrun's to set. No GID index holds for a whole
/// group, so none is set either.
fn variables(table: &Table, peers: &[(&Peer, IpAddr)]) -> Vec<(String, String)> {
    let mut all = Vec::new();
    let mut set =
        |names: &[&str], value: String| all.extend(names.iter().map(|name| (name.to_string(), value.clone())));
    set(&["BELAY_GROUP"], table.group.clone());
    set(&["BELAY_DIGEST"], table.digest.clone());
    set(&["BELAY_SIZE", "NNODES", "PET_NNODES"], table.size.to_string());
    if let Some(rank) = table.rank {
        set(&["BELAY_RANK", "NODE_RANK", "PET_NODE_RANK"], rank.to_string());
    }
    let me = peers.iter().find(|(peer, _)| Some(peer.rank) == table.rank);
    if let Some((_, ip)) = me {
        set(&["BELAY_ADDR", "PET_LOCAL_ADDR"], ip.to_string());
    }
    if let Some((_, ip)) = peers.first().filter(|(peer, _)| peer.rank == 0) {
        set(&["MASTER_ADDR", "PET_MASTER_ADDR"], ip.to_string());
    }
    let nics = me.map(|(peer, _)| &peer.planes).or(table.own.as_ref());
    let nics: Vec<_> = table.planes.iter().filter_map(|plane| nics?.get(plane)).collect();
    if let Some(first) = nics.first() {
        let interfaces = nics.iter().map(|nic| nic.interface.as_str()).collect::<Vec<_>>().join(",");
        // Without the `=`, NCCL would take `rail1` to mean `rail10` too.
        set(&["NCCL_SOCKET_IFNAME"], format!("={interfaces}"));
        let is_v6 = first.ips.first().is_some_and(IpAddr::is_ipv6);
        set(&["NCCL_SOCKET_FAMILY"], if is_v6 { "AF_INET6" } else { "AF_INET" }.into());
        set(&["GLOO_SOCKET_IFNAME", "UCX_NET_DEVICES"], interfaces);
    }
    all
}

/// One word for any POSIX shell, in which nothing expands.
fn quote(value: &str) -> String {
    format!("'{}'", value.replace('\0', "").replace('\'', r"'\''"))
}
