//! The output files, as the tools that read them need them.

use std::os::unix::fs::{MetadataExt, PermissionsExt};

use super::frameworks::mpijob;
use super::*;
use crate::peers::files::{FileOptions, render, write};

fn rendered(table: &Table, slots: Option<u32>) -> BTreeMap<String, String> {
    render(table, FileOptions { slots, partial: false }).unwrap().into_iter().collect()
}

#[test]
fn hostfiles_hold_plane_addresses_in_rank_order() {
    let table = mpijob(false).table("launcher");
    let files = rendered(&table, None);
    assert_eq!(files["hosts"], "172.20.0.2 w0.train w0\n172.20.0.1 w1.train w1\n");
    assert_eq!(files["hostfile"], "172.20.0.2 slots=4\n172.20.0.1 slots=4\n");
    assert_eq!(rendered(&table, Some(8))["hostfile.hydra"], "172.20.0.2:8\n172.20.0.1:8\n");
    assert_eq!(serde_json::from_str::<Table>(&files["peers.json"]).unwrap(), table);
}

#[test]
fn a_primary_address_serves_only_when_no_plane_was_asked_for() {
    let mut table = FakeApi::statefulset(2).table("train-0");
    table.peers[1].planes.clear();
    assert_eq!(render(&table, FileOptions::default()).unwrap_err().to_string(), "rank 1 has no address on plane data");
    table.planes.clear();
    assert_eq!(rendered(&table, None)["hostfile"], "10.244.0.1 slots=1\n10.244.0.2 slots=1\n");
    table.peers[1].ip = table.peers[0].ip;
    assert_eq!(rendered(&table, None)["hostfile"], "10.244.0.1 slots=2\n", "two hostNetwork pods on one node");
}

#[test]
fn files_are_replaced_whole_or_not_at_all_and_anyone_may_read_them() {
    let folder = tempfile::tempdir().unwrap();
    let files = |text: &str, last: &str| [("hosts".to_owned(), text.to_owned()), (last.to_owned(), text.to_owned())];
    write(folder.path(), &files("old", "peers.json")).unwrap();
    let reader = std::fs::File::open(folder.path().join("hosts")).unwrap();
    write(folder.path(), &files("new", "peers.json")).unwrap();
    let new = folder.path().join("hosts").metadata().unwrap();
    assert_ne!(new.ino(), reader.metadata().unwrap().ino());
    assert_eq!((std::io::read_to_string(reader).unwrap().as_str(), new.permissions().mode() & 0o777), ("old", 0o644));

    std::fs::create_dir(folder.path().join("blocked")).unwrap();
    assert!(write(folder.path(), &files("newer", "blocked")).unwrap_err().to_string().ends_with("blocked"));
    assert_eq!(std::fs::read_to_string(folder.path().join("hosts")).unwrap(), "new");
    assert_eq!(folder.path().read_dir().unwrap().count(), 3, "no temporary file is left");
}
