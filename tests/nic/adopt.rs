//! `adopt` planes, on NICs made by the reference CNI plugins.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use belay::nic::Fault;
use serde_json::{Value, json};

use crate::cni::{self, STATUS};
use crate::net::*;

const BY_NETWORK: &str = "name: fast, mode: adopt, network: fast-net";

/// The plugins that the lab's nodes use.
static PLUGINS: LazyLock<PathBuf> = LazyLock::new(|| {
    let output = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/tools")).arg("lab").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    PathBuf::from(String::from_utf8(output.stdout).unwrap().trim_end()).join("cni")
});

fn attach(pod: &Pod, interface: &str, addresses: Value, chain: &[Value]) {
    let (plugins, netns) = (&*PLUGINS, PathBuf::from(format!("/proc/{}/ns/net", pod.ns.pid())));
    pod.node.inside(|| cni::attach(plugins, &netns, interface, &addresses, chain));
    pod.ns.await_link(interface);
    eventually(|| {
        !pod.ns.link(interface)["addr_info"]
            .as_array()
            .unwrap()
            .iter()
            .any(|ip| ip["tentative"] == true && ip["scope"] == "0")
    });
}

fn macvlan() -> Value {
    json!({"type": "macvlan", "master": "eth1"})
}

fn at(address: &str) -> Value {
    json!([{"address": address}])
}

fn annotate(pod: &mut Pod, key: &str, attachment: Value) {
    let primary = json!({"name": "cbr0", "interface": "eth0", "ips": pod.api.ips, "default": true, "dns": {}});
    pod.api.annotations = [(key.into(), json!([primary, attachment]).to_string())].into();
}

#[test]
fn a_multus_nic_is_found_under_either_spelling_and_read_from_the_kernel() {
    let switch = Switch::new();
    let [mut a, mut b] = switch.two_pods(&["eth1"]);
    attach(&a, "net1", at("192.168.9.1/24"), &[macvlan()]);
    attach(&a, "net2", json!([{"address": "192.168.1.1/24"}, {"address": "fd00:1::1/64"}]), &[macvlan()]);
    attach(&b, "net1", json!([{"address": "192.168.1.2/24"}, {"address": "fd00:1::2/64"}]), &[macvlan()]);
    annotate(&mut a, STATUS, json!({"name": "team/fast-net", "interface": "net2", "ips": ["192.0.2.9"], "mac": "x"}));
    annotate(&mut b, "k8s.v1.cni.cncf.io/networks-status", json!({"name": "fast-net", "ips": ["192.168.1.2"]}));
    let before = a.ns.snapshot();
    configure_all([&mut a, &mut b], &config(&[BY_NETWORK]));

    let mac = a.ns.link("net2")["address"].clone();
    let seen = json!({"interface": "net2", "ips": ["192.168.1.1", "fd00:1::1"], "mac": mac, "mtu": 9000});
    assert_eq!(serde_json::to_value(&a.nics["fast"]).unwrap(), seen);
    assert_eq!(b.nics["fast"].interface, "net1");
    assert_eq!(a.ns.show("route get 192.168.1.2 from 192.168.1.1")[0]["table"], "1000");
    assert_eq!([a.ns.sysctl("ipv4/conf/net2/arp_ignore"), a.ns.sysctl("ipv4/conf/net1/arp_ignore")], ["1", "0"]);
    // net1 is on the same segment, and must not pass for a second holder of net2's address.
    a.probe(&[&b]).unwrap();
    b.probe(&[&a]).unwrap();
    a.unconfigure();
    assert_eq!(a.ns.snapshot(), before);
}

#[test]
fn the_rule_and_table_of_sbr_are_kept_and_added_to() {
    let switch = Switch::new();
    let [mut a, mut b] = switch.two_pods(&["eth1"]);
    for (pod, address) in [(&a, "192.168.1.1/24"), (&b, "192.168.1.2/24")] {
        let addresses = json!([{"address": address, "gateway": "192.168.1.254"}]);
        attach(pod, "net1", addresses, &[macvlan(), json!({"type": "sbr"})]);
    }
    let (before, rules) = (a.ns.snapshot(), a.ns.show("rule"));
    assert_eq!(a.ns.route("192.168.1.2"), "eth0", "sbr takes the subnet out of the main table");
    let config = config(&["name: net1, mode: adopt, gateway: 192.168.1.253, routes: [{to: 192.168.7.0/24}]"]);
    configure_all([&mut a, &mut b], &config);

    let after = a.ns.snapshot();
    assert!(before.iter().all(|item| after.contains(item)), "{before:#?} {after:#?}");
    assert_eq!(a.ns.show("rule"), rules);
    assert_eq!(a.ns.route("198.51.100.1 from 192.168.1.1"), "net1 via 192.168.1.254");
    assert_eq!(a.ns.route("192.168.7.1 from 192.168.1.1"), "net1 via 192.168.1.253");
    assert_eq!(exchange(&a.ns, &b.ns, "192.168.1.2"), "192.168.1.1");
    a.probe(&[&b]).unwrap();
    a.configure(&config).unwrap();
    assert_eq!(a.ns.snapshot(), after);
    a.unconfigure();
    assert_eq!(a.ns.snapshot(), before);
}

/// `host-device` moves a NIC into the pod, as the SR-IOV plugin and DRA drivers do with a virtual function.
#[test]
fn devices_moved_into_the_pod_are_told_apart_by_range_with_no_annotation() {
    let switch = Switch::new();
    let [mut a, mut b] = switch.two_pods(&["vf0", "vf1"]);
    let config = config(
        &[0, 1]
            .map(|rail| format!("name: rail{rail}, mode: adopt, subnet: 192.168.0.0/16, range: 192.168.{rail}.0/24")),
    );
    for (pod, host, names) in [(&mut a, 1, ["ens1v0", "ens2v0"]), (&mut b, 2, ["dra1", "dra0"])] {
        for (rail, name) in names.into_iter().enumerate() {
            let plugin = json!({"type": "host-device", "device": format!("vf{rail}")});
            attach(pod, name, at(&format!("192.168.{rail}.{host}/16")), &[plugin]);
            switch.0.await_link(&format!("n{host}-vf{rail}"));
        }
        pod.refuses(
            &crate::net::config(&["name: x, mode: adopt, subnet: 192.168.0.0/16"]),
            Fault::Incompatible,
            &["several NICs"],
        );
        pod.configure(&config).unwrap();
    }
    assert_eq!([&a.nics["rail1"].interface, &b.nics["rail1"].interface], ["ens2v0", "dra0"]);
    assert_eq!(exchange(&a.ns, &b.ns, "192.168.1.2"), "192.168.1.1");
    assert_eq!(a.ns.route("192.168.0.2 from 192.168.1.1"), "ens2v0");
    a.probe(&[&b]).unwrap();
}

#[test]
fn a_routed_nic_keeps_its_router() {
    let switch = Switch::new();
    let node = switch.machine("n1", &[]);
    let [mut a, mut b] = [("a", "10.244.1.2"), ("b", "10.244.1.3")].map(|(name, ip)| Pod::new(name, &node, ip));
    for (pod, address) in [(&mut a, "192.168.1.1/24"), (&mut b, "192.168.1.2/24")] {
        attach(pod, "net1", json!([{"address": address, "gateway": "192.168.1.254"}]), &[json!({"type": "ptp"})]);
        pod.configure(&config(&["name: net1, mode: adopt"])).unwrap();
    }
    assert_eq!(a.ns.route("192.168.1.2 from 192.168.1.1"), "net1 via 192.168.1.254");
    a.probe(&[&b]).unwrap();
}

#[test]
fn a_pod_without_the_nic_never_gets_its_primary_instead() {
    let switch = Switch::new();
    let mut a = Pod::new("a", &switch.machine("n1", &["eth1"]), "10.244.1.2");
    let fast = config(&[BY_NETWORK]);
    a.refuses(&fast, Fault::Incompatible, &["plane fast", "asks Multus for no network"]);
    a.api.annotations.insert("k8s.v1.cni.cncf.io/networks".into(), "fast-net".into());
    a.refuses(&fast, Fault::NotYet, &["no k8s.v1.cni.cncf.io/network-status annotation yet"]);
    a.api.annotations.insert(STATUS.into(), "[{".into());
    a.refuses(&fast, Fault::Incompatible, &["is not Multus's"]);
    annotate(&mut a, STATUS, json!({"name": "other/fast-net", "interface": "net1"}));
    a.refuses(&fast, Fault::Incompatible, &["not on network team/fast-net, only on cbr0, other/fast-net"]);
    annotate(&mut a, STATUS, json!({"name": "team/fast-net", "interface": "eth0"}));
    a.refuses(&fast, Fault::Incompatible, &["no secondary NIC on network fast-net"]);

    a.node.ip(&format!("link add link eth1 name net1 netns {} type macvlan", a.ns.pid()));
    annotate(&mut a, STATUS, json!({"name": "team/fast-net", "interface": "net1", "ips": null}));
    a.refuses(&fast, Fault::Incompatible, &["net1 has no address"]);
    a.ns.ip("addr add 192.168.1.1/24 dev net1");
    a.refuses(&fast, Fault::NotYet, &["net1 is down"]);
    a.ns.ip("link set net1 up");
    a.refuses(&config(&[BY_NETWORK, "name: net1, mode: adopt"]), Fault::Incompatible, &["plane fast uses net1 too"]);
}
