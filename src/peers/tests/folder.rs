//! When a new table replaces the files of an earlier one.

use std::path::Path;

use super::*;
use crate::peers::folder::{Refresh, update};

fn uids(folder: &Path) -> Vec<String> {
    let table: Table = serde_json::from_slice(&std::fs::read(folder.join("peers.json")).unwrap()).unwrap();
    table.peers.into_iter().map(|peer| peer.uid).collect()
}

/// A whole table of three, the same without rank 0, and that with a new rank 2.
fn tables() -> [Table; 3] {
    let mut api = FakeApi::statefulset(3);
    api.request.no_barrier = true;
    let whole = api.table("train-1");
    api.pod("train-0").stage = Stage::Failed;
    let partial = api.table("train-1");
    api.pod("train-2").terminating = true;
    api.replica(2, "new");
    [whole, partial, api.table("train-1")]
}

#[test]
fn a_whole_table_stays_whole_and_takes_the_addresses_that_are_known() {
    let (folder, [whole, partial, replaced]) = (tempfile::tempdir().unwrap(), tables());
    let read = |name: &str| std::fs::read_to_string(folder.path().join(name)).unwrap();
    update(folder.path(), &whole, &GroupRequest::default(), None).unwrap();
    let before = read("peers.json");
    update(folder.path(), &partial, &GroupRequest::default(), None).unwrap();
    assert_eq!(read("peers.json"), before);
    update(folder.path(), &replaced, &GroupRequest::default(), None).unwrap();
    assert_eq!(read("hostfile.hydra"), "172.20.0.1:1\n172.20.0.2:1\n172.20.0.4:1\n");
    assert!(!read("env").contains(&whole.digest));
}

#[test]
fn a_partial_table_replaces_it_only_as_far_as_the_flags_ask() {
    let [whole, partial, _] = tables();
    for (min, no_barrier, left) in [(None, true, 2), (Some(2), false, 2), (Some(3), false, 3)] {
        let (folder, request) =
            (tempfile::tempdir().unwrap(), GroupRequest { min, no_barrier, ..GroupRequest::default() });
        [&whole, &partial].iter().for_each(|table| update(folder.path(), table, &request, None).unwrap());
        assert_eq!(uids(folder.path()).len(), left, "{request:?}");
    }
}

#[test]
fn the_agent_writes_only_where_it_was_asked_and_follows_no_link() {
    let (folder, elsewhere) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let [whole, partial, _] = tables();
    Refresh::apply(folder.path(), &whole).unwrap();
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);

    Refresh::ask(folder.path(), GroupRequest::default(), Some(8)).unwrap();
    update(elsewhere.path(), &whole, &GroupRequest::default(), None).unwrap();
    std::os::unix::fs::symlink(elsewhere.path().join("peers.json"), folder.path().join("peers.json")).unwrap();
    Refresh::apply(folder.path(), &partial).unwrap();
    assert_eq!((uids(folder.path()).len(), uids(elsewhere.path()).len()), (2, 3));
    assert!(std::fs::read_to_string(folder.path().join("hostfile")).unwrap().ends_with("slots=8\n"));

    Refresh::apply(folder.path(), &Table { peers: Vec::new(), ..partial }).unwrap();
    assert_eq!(uids(folder.path()).len(), 2, "a table without the pod itself is no news");

    // To open a FIFO would block, as to open a device could do worse.
    Refresh::cancel(folder.path());
    nix::unistd::mkfifo(&folder.path().join(".refresh.json"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    Refresh::apply(folder.path(), &whole).unwrap();
    assert_eq!(uids(folder.path()).len(), 2);
}

#[test]
fn a_majority_is_not_replaced_by_a_minority_nor_a_table_by_one_beyond_its_size() {
    let (folder, [whole, majority, _]) = (tempfile::tempdir().unwrap(), tables());
    let after = |table: &Table, size| {
        update(folder.path(), table, &GroupRequest { size, ..GroupRequest::default() }, None).unwrap();
        uids(folder.path()).len()
    };
    let minority = Table { peers: majority.peers[..1].to_vec(), ..majority.clone() };
    assert_eq!([&minority, &majority, &minority, &whole].map(|table| after(table, None)), [1, 2, 2, 3]);
    assert_eq!(after(&FakeApi::statefulset(4).table("train-1"), Some(3)), 3);
}

#[test]
fn the_agent_does_not_wait_for_a_pod_that_holds_a_lease_on_its_file() {
    let folder = tempfile::tempdir().unwrap();
    Refresh::ask(folder.path(), GroupRequest::default(), None).unwrap();
    let leased = std::fs::File::open(folder.path().join(".refresh.json")).unwrap();
    crate::sys::lease_for_writing(&leased);
    assert!(Refresh::read(folder.path()).is_none(), "it has waited until the kernel broke the lease");
}
