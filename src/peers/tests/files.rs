//! The output files, as the tools that read them need them.

use std::os::unix::fs::{MetadataExt, PermissionsExt};

use super::frameworks::{mpijob, volcano};
use super::*;
use crate::peers::files::{render, write};

fn rendered(table: &Table, slots: Option<u32>) -> BTreeMap<String, String> {
    render(table, slots).unwrap().into_iter().collect()
}

/// The variables that a child of a shell sees after it has sourced `env`.
fn sourced(table: &Table) -> BTreeMap<String, String> {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path(), &render(table, None).unwrap()).unwrap();
    let mut shell = std::process::Command::new("/bin/sh");
    let output = shell.env_clear().current_dir(&folder).args(["-ec", ". ./env; env -0"]).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    let output = String::from_utf8(output.stdout).unwrap();
    output
        .split('\0')
        .filter_map(|line| line.split_once('='))
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

#[test]
fn hostfiles_hold_plane_addresses_in_rank_order() {
    let table = mpijob(false).table("launcher");
    let files = rendered(&table, None);
    assert_eq!(files["hosts"], "172.20.0.2 w0.train w0\n172.20.0.1 w1.train w1\n");
    assert_eq!(files["hostfile"], "172.20.0.2 slots=4\n172.20.0.1 slots=4\n");
    assert_eq!(rendered(&table, Some(8))["hostfile.hydra"], "172.20.0.2:8\n172.20.0.1:8\n");
    assert_eq!(serde_json::from_str::<Table>(&files["peers.json"]).unwrap(), table);
    let launcher = sourced(&table);
    assert_eq!((launcher.get("BELAY_RANK"), &*launcher["UCX_NET_DEVICES"]), (None, "data"));
}

#[test]
fn a_primary_address_serves_only_when_no_plane_was_asked_for() {
    let mut table = FakeApi::statefulset(2).table("train-0");
    table.peers[1].planes.clear();
    assert_eq!(render(&table, None).unwrap_err().to_string(), "pod train-1 has no address on plane data");
    table.planes.clear();
    assert_eq!(rendered(&table, None)["hostfile"], "10.244.0.1 slots=1\n10.244.0.2 slots=1\n");
    assert!(!sourced(&table).contains_key("NCCL_SOCKET_IFNAME"));
    table.peers[1].ip = table.peers[0].ip;
    assert_eq!(rendered(&table, None)["hostfile"], "10.244.0.1 slots=2\n", "two hostNetwork pods on one node");
}

#[test]
fn env_gives_torchrun_the_node_rank_and_leaves_process_ranks_and_gids_alone() {
    let env = sourced(&FakeApi::statefulset(3).table("train-2"));
    let expected = [
        ("PET_NODE_RANK", "2"),
        ("PET_NNODES", "3"),
        ("PET_MASTER_ADDR", "172.20.0.1"),
        ("MASTER_ADDR", "172.20.0.1"),
        ("PET_LOCAL_ADDR", "172.20.0.3"),
        ("NCCL_SOCKET_IFNAME", "=data"),
        ("GLOO_SOCKET_IFNAME", "data"),
        ("UCX_NET_DEVICES", "data"),
    ];
    expected.iter().for_each(|(name, value)| assert_eq!(env[*name], *value, "{name}"));
    assert!(!env.keys().any(|name| name == "RANK" || name == "WORLD_SIZE" || name.contains("GID")));
}

#[test]
fn volcano_gets_its_own_files_and_variables() {
    let table = volcano().table("ps-0");
    let (files, env) = (rendered(&table, None), sourced(&table));
    assert_eq!((&*files["ps.host"], &*files["gpu_worker.host"]), ("172.20.0.3", "172.20.0.2\n172.20.0.1"));
    assert_eq!((&*env["VC_GPU_WORKER_HOSTS"], &*env["VC_GPU_WORKER_NUM"]), ("172.20.0.2,172.20.0.1", "2"));
}

#[test]
fn text_stays_text_when_env_is_sourced_and_a_task_names_no_path() {
    let text = "a'b\"; echo $(echo x) `echo y` $HOME \\\n* '";
    let mut table = volcano().table("ps-0");
    table.group = text.into();
    table.tasks = vec!["../x y;$z".into()];
    table.peers[0].planes.get_mut("data").unwrap().interface = text.into();
    let env = sourced(&table);
    assert_eq!((&*env["BELAY_GROUP"], &*env["GLOO_SOCKET_IFNAME"]), (text, text));
    assert_eq!(env["VC____X_Y__Z_NUM"], "0");
    assert!(rendered(&table, None).contains_key("___x_y__z.host"));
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
