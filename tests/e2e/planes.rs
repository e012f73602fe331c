//! Rails, adopted NICs, host planes and preflight, through the shipped agent. `tests/nic` has the many variations.

#[path = "../nic/cni.rs"]
mod cni;

use std::net::IpAddr;

use serde_json::{Value, json};

use crate::groups_lab::spec;
use crate::workload::{Tenant, bare_pod, service, with};
use lab::{Kind, Lab, holds_for, items, secs, tools};

/// Creates the Service, and the pods `p0`, `p1` and so on, on the given nodes. Each waits for all, with `flags`.
pub fn start(tenant: &Tenant, nodes: &[&str], flags: &str, more: &Value) {
    tenant.create(&service());
    for (rank, node) in nodes.iter().enumerate() {
        let pod = bare_pod(&format!("p{rank}"), &format!("--size {} {flags}", nodes.len()));
        tenant.create(&with(with(pod, json!({"spec": {"nodeName": node}})), more.clone()));
    }
}

/// Lets the tenant's pods use the node's network and files.
pub fn allow_privileged(tenant: &Tenant) {
    let labels = json!({"pod-security.kubernetes.io/enforce": "privileged"});
    tenant.lab.patch(Kind::NAMESPACE, &tenant.namespace, &json!({"metadata": {"labels": labels}}));
}

pub fn link(tenant: &Tenant, pod: &str, name: &str) -> Value {
    tenant.lab.sh_in_pod_network(&tenant.at(pod), &format!("ip -j -s link show dev {name}")).json()[0].take()
}

fn addresses(table: &Value, rank: usize, plane: &str) -> Vec<IpAddr> {
    serde_json::from_value(table["peers"][rank]["planes"][plane]["ips"].clone()).unwrap()
}

fn asks_multus() -> Value {
    json!({"metadata": {"annotations": {"k8s.v1.cni.cncf.io/networks": "fast-net"}}})
}

/// Does what Multus does for a pod that asks for `fast-net`: macvlan, then sbr, then the annotation.
fn attach(tenant: &Tenant, pod: &str, address: &str, mtu: u32) {
    let (lab, netns) = (tenant.lab, tenant.lab.pod_network(&tenant.at(pod)));
    let (plugins, addresses) = (tools::bin().join("cni"), json!([{"address": format!("{address}/24")}]));
    let chain = [json!({"type": "macvlan", "master": "eth1", "mtu": mtu}), json!({"type": "sbr"})];
    let node = lab.node(tenant.pod(pod)["spec"]["nodeName"].as_str().unwrap());
    node.host().in_network(|| cni::attach(&plugins, &netns, "net1", &addresses, &chain));
    let status = json!([{"name": tenant.at("fast-net"), "interface": "net1", "ips": [address]}]).to_string();
    lab.patch(Kind::POD, &tenant.at(pod), &json!({"metadata": {"annotations": {cni::STATUS: status}}}));
}

#[test]
fn eight_dual_stack_rails_on_one_subnet_each_send_from_their_own_nic() {
    let lab = Lab::share(spec());
    let tenant = Tenant::new(&lab, "rails");
    let rails: Vec<_> = (0..8).map(|rail| format!("rail{rail}")).collect();
    start(&tenant, &["n1", "n2"], &format!("--plane {}", rails.join(" --plane ")), &json!({}));
    let table = tenant.group(&["p0", "p1"]);
    for rail in &rails {
        let (mine, theirs) = (addresses(&table, 0, rail), addresses(&table, 1, rail));
        assert!(mine[0].is_ipv4() && mine[1].is_ipv6());
        for (mine, theirs) in mine.into_iter().zip(theirs) {
            let sent = || link(&tenant, "p0", rail)["stats64"]["tx"]["packets"].as_u64().unwrap();
            let before = sent();
            assert_eq!(tenant.connect("p0", "p1", theirs), mine);
            assert!(sent() >= before + 2, "the handshake left by {rail}");
            let neighbour =
                lab.sh_in_pod_network(&tenant.at("p0"), &format!("ip -j neigh show to {theirs} dev {rail}"));
            assert_eq!(neighbour.json()[0]["lladdr"], link(&tenant, "p1", rail)["address"]);
        }
    }
}

#[test]
fn multus_nics_are_adopted_beside_sbr_and_a_peer_without_one_holds_the_group() {
    let lab = Lab::share(spec());
    let tenant = Tenant::new(&lab, "adopt");
    start(&tenant, &["n1", "n2"], "--plane fast", &asks_multus());
    attach(&tenant, "p0", "192.168.1.1", 1500);
    tenant.await_log("p1", "plane fast: the pod has no k8s.v1.cni.cncf.io/network-status annotation yet");
    tenant.await_log("p0", "1 of 2");
    holds_for("p0 waits", secs(1), || !tenant.folder("p0").unwrap().join("peers.json").exists());
    attach(&tenant, "p1", "192.168.1.2", 1500);

    let table = tenant.group(&["p0", "p1"]);
    let nic = json!({"interface": "net1", "ips": ["192.168.1.2"], "mac": link(&tenant, "p1", "net1")["address"], "mtu": 1500});
    assert_eq!(table["peers"][1]["planes"], json!({"fast": nic}));
    assert_eq!(tenant.connect("p0", "p1", addresses(&table, 1, "fast")[0]), addresses(&table, 0, "fast")[0]);
    let rules = lab.sh_in_pod_network(&tenant.at("p0"), "ip -j rule show from 192.168.1.1").json();
    assert_eq!((items(&rules).len(), &rules[0]["table"]), (1, &json!("100")), "only the rule of sbr");
}

#[test]
fn host_network_pods_get_their_nodes_address_and_two_may_share_one() {
    let lab = Lab::share(spec());
    let tenant = Tenant::new(&lab, "host-plane");
    allow_privileged(&tenant);
    let state = "ip -j addr show dev eth1; ip rule; ip route show table all dev eth1; \
                 cd /proc/sys/net/ipv4/conf; grep . {all,eth1}/{arp_ignore,arp_announce,rp_filter}";
    let before = lab.node("n1").sh(state).ok();
    start(&tenant, &["n1", "n1", "n2"], "--plane fabric", &json!({"spec": {"hostNetwork": true}}));
    let table = tenant.group(&["p0", "p1", "p2"]);
    let [n1, n2] = ["n1", "n2"].map(|node| IpAddr::from(lab.node(node).data_ip()));
    assert_eq!([0, 1, 2].map(|rank| addresses(&table, rank, "fabric")), [[n1], [n1], [n2]]);
    assert_eq!(tenant.file("p2", "hostfile"), format!("{n1} slots=2\n{n2} slots=1\n"));
    assert_eq!(lab.node("n1").sh(state).ok(), before);
}

#[test]
fn preflight_names_the_plane_and_the_pods_of_a_dead_path() {
    let lab = Lab::share(spec());
    let tenant = Tenant::new(&lab, "dead-path");
    start(&tenant, &["n1", "n2"], "--plane data --plane miscabled", &json!({}));
    for (from, to) in [("p0", "p1"), ("p1", "p0")] {
        tenant.await_log(from, "dead path");
        let at = |pod| tenant.pod(pod)["status"]["podIP"].as_str().unwrap().replace("10.244.", "172.23.");
        tenant.await_log(from, &format!("plane miscabled: dead path from {from} ({}) to {to} ({})", at(from), at(to)));
        assert!(!tenant.folder(from).unwrap().join("peers.json").exists());
    }
}

#[test]
fn preflight_names_the_plane_and_the_pods_of_an_mtu_mismatch_or_a_duplicate_address() {
    let lab = Lab::share(spec());
    let cases = [
        (
            "mtu",
            [("192.168.2.1", 1500), ("192.168.2.2", 1400)],
            "plane fast: MTU mismatch: p0 has 1500 and p1 has 1400",
        ),
        ("duplicate", [("192.168.3.1", 1500); 2], "plane fast: duplicate address: p0 and p1 both have 192.168.3.1"),
    ];
    for (name, nics, cause) in cases {
        let tenant = Tenant::new(&lab, name);
        start(&tenant, &["n2", "n3"], "--plane fast", &asks_multus());
        for (pod, (address, mtu)) in ["p0", "p1"].into_iter().zip(nics) {
            attach(&tenant, pod, address, mtu);
        }
        // Once one has failed, the other has nobody to differ from.
        let told = |pod: &&str| tenant.log(pod).contains(&format!("belay: {cause}"));
        let first = lab::eventually(cause, secs(180), || ["p0", "p1"].into_iter().find(told));
        tenant.fails(first, cause);
    }
}
