//! Choosing the node's NIC. VLANs, bonds and PCI addresses need a fuller kernel, and are tested in a guest.

use belay::nic::Fault;

use crate::net::*;

fn plane(parent: &str) -> belay::config::Config {
    config(&[DATA.replace("eth1", parent)])
}

#[test]
fn a_parent_is_found_by_name_mac_or_subnet_and_the_first_match_counts() {
    let switch = Switch::new();
    let mut a = Pod::new("a", &switch.machine("n1", &["eth1", "eth2", "eth3"]), "10.244.1.2");
    a.node.ip("link set eth2 address 02:00:00:00:0a:02; addr add 192.168.50.7/24 dev eth3");
    a.node.ip("link property add dev eth2 altname enp59s0; addr add fd00:50::7/64 dev eth1 nodad");
    // A bridge takes its port's MAC, and its traffic.
    a.node.ip("link add port address 02:00:00:00:0a:09 up type veth peer name far; link set far up");
    a.node.ip("link add br0 up type bridge; link set port master br0");
    a.node.await_link("br0");
    let cases = [
        ("eth2", "eth2"),
        ("enp59s0", "eth2"),
        ("02:00:00:00:0A:02", "eth2"),
        ("192.168.50.0/24", "eth3"),
        ("fd00:50::/64", "eth1"),
        ("[ens9, 0000:3b:00.0, 02:00:00:00:00:ff, eth3, eth1]", "eth3"),
        ("02:00:00:00:0a:09", "br0"),
    ];
    for (parent, expected) in cases {
        a.configure(&plane(parent)).unwrap();
        assert_eq!(a.ns.link("data")["link_index"], a.node.link(expected)["ifindex"], "{parent}");
        a.unconfigure();
    }
    a.refuses(&plane("port"), Fault::Parent, &["port is a port of br0"]);
}

#[test]
fn a_parent_that_cannot_serve_is_named_with_the_fix() {
    let switch = Switch::new();
    let mut a = Pod::new("a", &switch.machine("n1", &["eth1", "eth2"]), "10.244.1.2");
    let second = "name: rail, mode: macvlan, parent: eth9, subnet: 172.21.0.0/16";
    a.refuses(
        &config(&[DATA, second]),
        Fault::Parent,
        &["plane rail", "parent eth9 is not on this node", "which has eth1, eth2;"],
    );
    a.refuses(&plane("eth1, vlan: 100"), Fault::Parent, &["no VLAN 100 on eth1", "ip link add"]);
    a.refuses(&plane("eth1, mtu: 9001"), Fault::Parent, &["needs MTU 9001", "eth1 has 9000"]);
    a.node.ip("addr add 192.168.50.1/24 dev eth1; addr add 192.168.50.2/24 dev eth2");
    a.refuses(&plane("192.168.50.0/24"), Fault::Parent, &["several NICs (eth1, eth2)"]);
    switch.0.ip("link set n1-eth1 down");
    a.refuses(&plane("eth1"), Fault::NotYet, &["eth1 has no carrier"]);
    a.node.ip("link set eth1 down");
    a.refuses(&plane("eth1"), Fault::NotYet, &["eth1 is down"]);
}
