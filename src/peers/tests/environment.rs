//! The variables, as a real shell leaves them and as `belay run` computes them.

use super::frameworks::{mpijob, volcano};
use super::*;
use crate::nic::Rdma;
use crate::peers::files::{FileOptions, environment, render};

type Variables = BTreeMap<String, String>;

/// What a child of a strict shell sees after it has sourced `env`. `belay run` must come to the same.
#[track_caller]
fn sourced_with(table: &Table, partial: bool, own: &Variables) -> Variables {
    let environment = environment(table, FileOptions { partial, ..FileOptions::default() }).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, environment.script()).unwrap();
    let mut shell = std::process::Command::new("/bin/sh");
    shell.env_clear().envs(own).args(["-euc", r#". "$0"; env -0"#]).arg(file.path());
    let output = shell.output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    let output = String::from_utf8(output.stdout).unwrap();
    let pairs = output.split('\0').filter_map(|line| line.split_once('='));
    let seen = variables(&pairs.filter(|(name, _)| !["PWD", "SHLVL", "_"].contains(name)).collect::<Vec<_>>());
    assert_eq!(Variables::from_iter(environment.resolve(|name| own.get(name).cloned())), seen);
    seen
}

#[track_caller]
fn sourced(table: &Table) -> Variables {
    sourced_with(table, false, &Variables::new())
}

fn variables(pairs: &[(&str, &str)]) -> Variables {
    pairs.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect()
}

/// An empty value means that the variable must be unset.
#[track_caller]
fn assert_has(env: &Variables, expected: &[(&str, &str)]) {
    for (name, value) in expected {
        assert_eq!(env.get(*name).map(String::as_str), Some(*value).filter(|value| !value.is_empty()), "{name}");
    }
}

fn table_of(pod: &str) -> Table {
    FakeApi::statefulset(3).table(pod)
}

fn rendered(table: &Table) -> Variables {
    render(table, FileOptions::default()).unwrap().into_iter().collect()
}

#[test]
fn env_gives_torchrun_the_node_rank_and_leaves_process_ranks_alone() {
    let env = sourced(&table_of("train-2"));
    let expected = [
        ("PET_NODE_RANK", "2"),
        ("PET_NNODES", "3"),
        ("MASTER_ADDR", "172.20.0.1"),
        ("MASTER_PORT", "29500"),
        ("PET_MASTER_ADDR", "172.20.0.1"),
        ("PET_MASTER_PORT", "29500"),
        ("PET_RDZV_ENDPOINT", "172.20.0.1:29500"),
        ("PET_LOCAL_ADDR", "172.20.0.3"),
        ("VLLM_HOST_IP", "172.20.0.3"),
        ("NCCL_SOCKET_IFNAME", "=data"),
        ("NCCL_SOCKET_FAMILY", "AF_INET"),
        ("GLOO_SOCKET_IFNAME", "data"),
    ];
    assert_has(&env, &expected);
    assert_has(&env, &[("RANK", ""), ("WORLD_SIZE", "")]);
    assert!(!env.keys().any(|name| name.contains("GID") || name.contains("UCX")));
}

#[test]
fn interfaces_are_named_whenever_a_plane_was_asked_for() {
    let mut table = mpijob(false).table("launcher");
    assert_has(&sourced(&table), &[("BELAY_RANK", ""), ("VLLM_HOST_IP", ""), ("GLOO_SOCKET_IFNAME", "data")]);
    table.planes.clear();
    assert_has(&sourced(&table), &[("NCCL_SOCKET_IFNAME", ""), ("NCCL_SOCKET_FAMILY", "")]);
}

#[test]
fn the_master_alone_hosts_the_c10d_store_whatever_other_options_the_user_has() {
    let conf = |table: &Table, own| sourced_with(table, false, &variables(own)).remove("PET_RDZV_CONF");
    let (master, mut other) = (table_of("train-0"), table_of("train-1"));
    let timeout = [("PET_RDZV_CONF", "read_timeout=600")];
    assert_eq!(conf(&master, &[]).unwrap(), "is_host=true");
    assert_eq!(conf(&master, &timeout).unwrap(), "is_host=true,read_timeout=600");
    assert_eq!(conf(&master, &[("PET_RDZV_CONF", "is_host=0")]).unwrap(), "is_host=0");
    assert_eq!(conf(&other, &[]), None);
    assert_eq!(conf(&other, &timeout).unwrap(), "read_timeout=600");

    other.planes.clear();
    other.peers[1].ip = other.peers[0].ip;
    assert_eq!(conf(&other, &[]).unwrap(), "is_host=false", "two hostNetwork pods on one node");
}

#[test]
fn a_pod_that_is_no_longer_the_master_stops_hosting_the_store() {
    let (whole, mut first) = (table_of("train-1"), table_of("train-1"));
    first.peers.remove(0);
    for own in ["", "read_timeout=600"] {
        let env = sourced_with(&first, true, &variables(&[("PET_RDZV_CONF", own)]));
        assert!(env["PET_RDZV_CONF"].starts_with("is_host=true"));
        assert_eq!(sourced_with(&first, true, &env), env);
        assert_has(&sourced_with(&whole, true, &env), &[("PET_RDZV_CONF", own)]);
    }
}

#[test]
fn each_setting_of_the_users_wins_and_the_tables_facts_do_not_yield() {
    let table = volcano().table("ps-0");
    let ours = sourced(&table);
    for name in ours.keys().filter(|name| !["BELAY_DEFAULTS", "PET_RDZV_CONF"].contains(&name.as_str())) {
        let is_fact = ["BELAY_", "VC_", "NNODES", "NODE_RANK"].iter().any(|part| name.contains(part));
        let env = sourced_with(&table, false, &variables(&[(name, "mine")]));
        assert_eq!(env[name], if is_fact { &ours[name] } else { "mine" }, "{name}");
        assert_eq!(sourced_with(&table, false, &variables(&[(name, "")])), ours, "an empty {name}");
    }
}

#[test]
fn what_depends_on_a_setting_follows_the_users_value() {
    let with = |own: &[(&str, &str)]| sourced_with(&table_of("train-1"), false, &variables(own));
    assert_has(
        &with(&[("MASTER_ADDR", "head"), ("MASTER_PORT", "1234")]),
        &[("PET_MASTER_ADDR", "head"), ("PET_MASTER_PORT", "1234"), ("PET_RDZV_ENDPOINT", "head:1234")],
    );
    assert_has(&with(&[("MASTER_PORT", "1"), ("PET_MASTER_PORT", "2")]), &[("PET_RDZV_ENDPOINT", "172.20.0.1:2")]);
    assert_has(&with(&[("NCCL_SOCKET_IFNAME", "eth0")]), &[("NCCL_SOCKET_FAMILY", "")]);
}

#[test]
fn the_link_to_a_service_named_master_is_not_the_users_port() {
    let env = sourced_with(&table_of("train-1"), false, &variables(&[("MASTER_PORT", "tcp://10.96.0.7:80")]));
    assert_has(&env, &[("MASTER_PORT", "29500"), ("PET_RDZV_ENDPOINT", "172.20.0.1:29500")]);
}

#[test]
fn sourcing_a_newer_file_replaces_our_values_and_keeps_the_users() {
    let mut table = table_of("train-1");
    let mut env = sourced_with(&table, false, &variables(&[("MASTER_PORT", "1234")]));
    assert_eq!(sourced_with(&table, false, &env), env);

    env.insert("GLOO_SOCKET_IFNAME".into(), "eth0".into());
    table.peers[0].planes.get_mut("data").unwrap().ips = vec!["172.20.0.9".parse().unwrap()];
    let env = sourced_with(&table, false, &env);
    let expected =
        [("MASTER_ADDR", "172.20.0.9"), ("PET_RDZV_ENDPOINT", "172.20.0.9:1234"), ("GLOO_SOCKET_IFNAME", "eth0")];
    assert_has(&env, &expected);

    table.peers.remove(0);
    assert_has(&sourced_with(&table, false, &env), &[("MASTER_ADDR", ""), ("PET_RDZV_ENDPOINT", "")]);
}

#[test]
fn a_part_of_the_group_is_numbered_without_gaps_only_if_it_was_asked_for() {
    let without_rank_0 = |pod, partial| {
        let mut table = table_of(pod);
        table.peers.remove(0);
        sourced_with(&table, partial, &Variables::new())
    };
    let asked = without_rank_0("train-2", true);
    assert_has(&asked, &[("NNODES", "2"), ("PET_NNODES", "2"), ("NODE_RANK", "1"), ("PET_NODE_RANK", "1")]);
    assert_has(&asked, &[("MASTER_ADDR", "172.20.0.2"), ("BELAY_SIZE", "3"), ("BELAY_RANK", "2")]);
    assert_has(&without_rank_0("train-1", true), &[("NODE_RANK", "0"), ("PET_RDZV_CONF", "is_host=true")]);

    let unasked = without_rank_0("train-1", false);
    assert_has(&unasked, &[("PET_NNODES", "3"), ("PET_NODE_RANK", "1")]);
    assert_has(&unasked, &[("MASTER_ADDR", ""), ("PET_RDZV_ENDPOINT", ""), ("PET_RDZV_CONF", "")]);
}

#[test]
fn volcano_gets_its_own_files_and_variables() {
    let table = volcano().table("ps-0");
    let (files, env) = (rendered(&table), sourced(&table));
    assert_eq!((&*files["ps.host"], &*files["gpu_worker.host"]), ("172.20.0.3", "172.20.0.2\n172.20.0.1"));
    assert_has(&env, &[("VC_GPU_WORKER_HOSTS", "172.20.0.2,172.20.0.1"), ("VC_GPU_WORKER_NUM", "2")]);
}

#[test]
fn text_stays_text_when_env_is_sourced_and_a_task_names_no_path() {
    let text = "a'b\"; echo $(echo x) `echo y` $HOME \\\n* '";
    let mut table = volcano().table("ps-0");
    table.group = text.into();
    table.tasks = vec!["../x y;$z".into()];
    table.peers[0].planes.get_mut("data").unwrap().interface = text.into();
    let env = sourced(&table);
    assert_has(&env, &[("BELAY_GROUP", text), ("GLOO_SOCKET_IFNAME", text), ("VC____X_Y__Z_NUM", "0")]);
    assert!(rendered(&table).contains_key("___x_y__z.host"));
    assert_eq!(sourced_with(&table, false, &env), env);

    let own = variables(&[("MASTER_ADDR", text), ("PET_RDZV_CONF", text), ("MASTER_PORT", "*")]);
    let env = sourced_with(&table, false, &own);
    assert_has(
        &env,
        &[("PET_RDZV_ENDPOINT", &format!("{text}:*")), ("PET_RDZV_CONF", &format!("is_host=true,{text}"))],
    );
    assert_eq!(sourced_with(&table, false, &env), env);
}

/// Gives a peer one rail for each device and GID index. Every container has the devices' file.
fn give_rails(table: &mut Table, position: usize, rails: &[(&str, Option<u32>)]) {
    table.planes = (0..rails.len()).map(|rail| format!("rail{rail}")).collect();
    let nics = table.planes.iter().zip(rails).zip(20..).map(|((plane, (device, gid_index)), net)| {
        let device_file = Some("/dev/null".into());
        let rdma = Some(Rdma { device: device.to_string(), port: 1, gid_index: *gid_index, device_file });
        let ips = vec![[172, net, 0, position as u8 + 1].into()];
        (plane.clone(), Nic { interface: plane.clone(), ips, mac: String::new(), mtu: 1500, rdma })
    });
    table.peers[position].planes = nics.collect();
}

fn on_rails(rails: &[(&str, Option<u32>)]) -> Table {
    let mut table = table_of("train-0");
    (0..3).for_each(|position| give_rails(&mut table, position, rails));
    table
}

/// The variables about RDMA, as `NAME=value` with spaces between them.
#[track_caller]
fn about_rdma(table: &Table, own: &[(&str, &str)]) -> String {
    let env = sourced_with(table, false, &variables(own));
    let ours = env.iter().filter(|(name, _)| name.starts_with("NCCL_IB_") || name.starts_with("UCX_"));
    ours.map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_gid_index_is_given_only_if_it_is_right_on_every_device() {
    let (nccl, ucx) = ("NCCL_IB_HCA==a:1,b:1", "UCX_NET_DEVICES=a:1,b:1,rail0,rail1");
    let with = |first, second| about_rdma(&on_rails(&[("a", first), ("b", second)]), &[]);
    assert_eq!(with(Some(5), Some(5)), format!("NCCL_IB_GID_INDEX=5 {nccl} UCX_IB_GID_INDEX=5 {ucx}"));
    assert_eq!(with(Some(5), Some(7)), format!("{nccl} UCX_IB_ROCE_SUBNETS=172.20.0.1/32,172.21.0.1/32 {ucx}"));
    assert_eq!(with(None, None), format!("{nccl} {ucx}"), "InfiniBand");
    assert_eq!(with(None, Some(5)), "", "InfiniBand and RoCE");
    assert_eq!(
        about_rdma(&on_rails(&[("a", Some(5)), ("a", Some(7))]), &[]),
        "NCCL_IB_GID_INDEX=5 NCCL_IB_HCA==a:1 UCX_IB_GID_INDEX=5 UCX_NET_DEVICES=a:1,rail0,rail1"
    );

    let mut table = on_rails(&[("a", Some(5)), ("b", Some(7))]);
    table.peers[0].planes.values_mut().for_each(|nic| nic.ips = vec!["fd00::1".parse().unwrap()]);
    assert_has(&sourced(&table), &[("NCCL_IB_ADDR_FAMILY", "AF_INET6")]);
}

#[test]
fn a_container_that_lacks_a_device_is_told_nothing_about_rdma() {
    for file in [None, Some("/dev/null/uverbs1".to_owned())] {
        let mut table = on_rails(&[("a", Some(5)), ("b", Some(5))]);
        table.peers[0].planes.get_mut("rail1").unwrap().rdma.as_mut().unwrap().device_file = file;
        assert_eq!(about_rdma(&table, &[]), "");
    }
}

#[test]
fn no_gid_index_overrides_the_users_choice_of_devices_or_gids() {
    let table = on_rails(&[("a", Some(5))]);
    for own in ["NCCL_IB_HCA", "NCCL_IB_ADDR_RANGE", "NCCL_IB_ADDR_FAMILY", "NCCL_IB_ROCE_VERSION_NUM"] {
        let env = sourced_with(&table, false, &variables(&[(own, "mine")]));
        assert_has(&env, &[(own, "mine"), ("NCCL_IB_GID_INDEX", ""), ("UCX_IB_GID_INDEX", "5")]);
    }
    for own in ["UCX_NET_DEVICES", "UCX_IB_ROCE_SUBNETS"] {
        let env = sourced_with(&table, false, &variables(&[(own, "mine")]));
        assert_has(&env, &[(own, "mine"), ("UCX_IB_GID_INDEX", ""), ("NCCL_IB_GID_INDEX", "5")]);
    }
    let differing = on_rails(&[("a", Some(5)), ("b", Some(7))]);
    assert!(!about_rdma(&differing, &[("UCX_IB_GID_INDEX", "3")]).contains("SUBNETS"));

    let moved = sourced_with(&on_rails(&[("a", Some(9))]), false, &sourced(&table));
    assert_has(&moved, &[("NCCL_IB_GID_INDEX", "9"), ("UCX_IB_GID_INDEX", "9")]);
}

#[test]
fn a_launcher_gets_only_what_is_right_for_every_rank() {
    for is_worker in [false, true] {
        let mut table = mpijob(is_worker).table("launcher");
        (0..table.peers.len()).for_each(|position| give_rails(&mut table, position, &[("a", Some(5))]));
        table.own = table.own.take().map(|_| table.peers[0].planes.clone());
        assert!(about_rdma(&table, &[]).contains("NCCL_IB_GID_INDEX=5"));
        give_rails(&mut table, 1, &[("a", Some(7))]);
        assert_eq!(about_rdma(&table, &[]), "NCCL_IB_HCA==a:1 UCX_NET_DEVICES=a:1,rail0");
        give_rails(&mut table, 1, &[("b", Some(5))]);
        assert_eq!(about_rdma(&table, &[]), "");
    }
}
