//! A StatefulSet starts together on its planes, and `belay wait` refuses what cannot work.

use std::net::IpAddr;

use serde_json::{Value, json};

use crate::groups_lab::spec;
use crate::workload::{Tenant, bare_pod, column, example, service, statefulset, with};
use lab::{Kind, Lab, eventually, items, secs};

const TRAIN: [&str; 3] = ["train-0", "train-1", "train-2"];

fn address(table: &Value, rank: usize, plane: &str) -> IpAddr {
    table["peers"][rank]["planes"][plane]["ips"][0].as_str().unwrap().parse().unwrap()
}

#[test]
fn a_statefulset_gets_one_table_and_a_nic_for_each_pod_and_talks_over_it() {
    let lab = Lab::share(spec());
    let tenant = Tenant::new(&lab, "lifecycle");
    tenant.create_all(&example("statefulset"));
    let table = tenant.group(&TRAIN);
    assert_eq!((&table["version"], &table["group"]), (&json!(1), &json!("lifecycle/train")));
    assert_eq!(column(&table, "host"), TRAIN.map(|pod| format!("{pod}.train")));

    for (pod, peer) in TRAIN.iter().zip(items(&table["peers"])) {
        let object = lab.await_pod(&tenant.at(pod));
        assert_eq!((&peer["ip"], &peer["node"]), (&object["status"]["podIP"], &object["spec"]["nodeName"]));
        assert_eq!(items(&peer["ips"]).len(), 2, "a dual-stack pod is one peer with two addresses");
        eventually("its release is recorded", secs(60), || {
            let record = tenant.pod(pod)["metadata"]["annotations"]["belay.dev/member"].take();
            serde_json::from_str::<Value>(record.as_str().unwrap()).unwrap()["released"] == table["digest"]
        });
        let derived = peer["ip"].as_str().unwrap().replace("10.244.", "172.20.");
        let sh = |script| lab.sh_in_pod_network(&tenant.at(pod), script);
        let link = sh("ip -j -d addr show dev data").json()[0].take();
        assert_eq!(link["linkinfo"]["info_kind"], "macvlan");
        assert_eq!(link["addr_info"][0]["local"], derived);
        let nic = json!({"interface": "data", "ips": [derived], "mac": link["address"], "mtu": link["mtu"]});
        assert_eq!(peer["planes"], json!({"data": nic}));
        assert!(items(&sh("ip -j rule").json()).iter().any(|rule| rule["src"] == derived));
        assert_eq!(sh("cat /proc/sys/net/ipv4/conf/data/arp_{ignore,announce}").ok().trim(), "1\n2");
    }

    // The main containers run without privileges, and find each other in the files.
    let serve =
        "echo hello from $HOSTNAME >/dev/shm/index.html; . /etc/peers/env; httpd -p $BELAY_ADDR:8080 -h /dev/shm";
    lab.exec(&tenant.at("train-2"), "main", &["sh", "-c", serve]).ok();
    let fetch = "wget -qO- http://$(awk '$2 == \"train-2.train\" {print $1}' /etc/peers/hosts):8080/";
    assert_eq!(lab.exec(&tenant.at("train-0"), "main", &["sh", "-c", fetch]).ok().trim(), "hello from train-2");
    assert_eq!(tenant.connect("train-1", "train-0", address(&table, 0, "data")), address(&table, 1, "data"));

    let before = tenant.pod("train-0");
    lab.delete(Kind::POD, &tenant.at("train-1"));
    let new = eventually("train-1 is replaced", secs(120), || {
        Some(tenant.pod("train-1")["metadata"]["uid"].take()).filter(|uid| *uid != table["peers"][1]["uid"])
    });
    let alone = tenant.table("train-1");
    assert_eq!(alone["peers"], json!([table["peers"][0], alone["peers"][1], table["peers"][2]]));
    assert_eq!(alone["peers"][1]["uid"], new);
    assert_ne!(alone["digest"], table["digest"]);
    assert_eq!(tenant.pod("train-0")["metadata"], before["metadata"], "the replacement passed alone");
}

#[test]
fn several_planes_in_both_families_work_without_publish_not_ready_addresses_and_from_any_first_ordinal() {
    let lab = Lab::share(spec());
    let tenant = Tenant::new(&lab, "two-planes");
    let [service, set] = statefulset(2, "--plane six --plane data");
    tenant.create(&with(service, json!({"spec": {"publishNotReadyAddresses": false}})));
    tenant.create(&with(set, json!({"spec": {"ordinals": {"start": 5}}})));
    let table = tenant.group(&["train-5", "train-6"]);
    assert!(address(&table, 0, "six").is_ipv6());
    for plane in ["six", "data"] {
        assert_eq!(tenant.connect("train-5", "train-6", address(&table, 1, plane)), address(&table, 0, plane));
    }
    assert_eq!(
        tenant.file("train-6", "hostfile").lines().next(),
        Some(&*format!("{} slots=1", address(&table, 0, "six")))
    );
    lab.await_pod(&tenant.at("train-6"));
    let echo = ["sh", "-c", ". /etc/peers/env; echo $NCCL_SOCKET_IFNAME"];
    assert_eq!(lab.exec(&tenant.at("train-6"), "main", &echo).ok(), "=six,data");
}

#[test]
fn bad_input_fails_with_its_cause_and_leaves_no_file_and_no_nic() {
    let lab = Lab::share(spec());
    let tenant = Tenant::new(&lab, "bad-input");
    tenant.create(&service());
    tenant.create(&with(service(), json!({"metadata": {"name": "other"}, "spec": {"selector": {"app": "other"}}})));
    let cases = [
        ("missing", "--service nowhere --size 1 --plane data", "Service bad-input/nowhere does not exist"),
        ("unselected", "--service other --size 1 --plane data", "does not select pod unselected"),
        ("closed", "--size 9 --plane data --plane private", "closed to namespace bad-input"),
        ("no-parent", "--size 9 --plane data --plane orphan", "eth9"),
        ("no-size", "--plane data", "Pass --size"),
    ];
    for (name, flags, _) in cases {
        // So that the sandbox and the volume stay to be looked at.
        tenant.create(&with(bare_pod(name, flags), json!({"spec": {"restartPolicy": "Always"}})));
    }
    for (name, _, cause) in cases {
        tenant.fails(name, cause);
        assert_eq!(tenant.folder(name).unwrap().read_dir().unwrap().count(), 0);
        assert_eq!(tenant.links(name), ["lo", "eth0"]);
    }
}

#[test]
fn a_timeout_names_the_peer_that_lacks_the_plane_and_leaves_a_whole_nic_and_no_file() {
    let lab = Lab::share(spec());
    let tenant = Tenant::new(&lab, "timeout");
    tenant.create_all(&[service(), bare_pod("plain", "--no-barrier")]);
    tenant.table("plain");
    let waiter = bare_pod("waiter", "--size 2 --plane data --timeout 15s");
    tenant.create(&with(waiter, json!({"spec": {"restartPolicy": "Always"}})));
    tenant.await_log("waiter", "timed out after 15s: 1 of 2; rank 0 without plane data");
    tenant.fails("waiter", "timed out after 15s");
    assert_eq!(tenant.folder("waiter").unwrap().read_dir().unwrap().count(), 0);
    let derived = tenant.pod("waiter")["status"]["podIP"].as_str().unwrap().replace("10.244.", "172.20.");
    let state = lab.sh_in_pod_network(&tenant.at("waiter"), "ip -4 addr show dev data up; ip rule").ok();
    assert!(state.contains(&format!("inet {derived}/16")) && state.contains(&format!("from {derived} ")), "{state}");
}
