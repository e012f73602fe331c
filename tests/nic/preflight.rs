//! Preflight names the plane and the pair of pods.

use belay::nic::{self, Fault};

use crate::net::*;

/// A healthy plane on eth2, and the plane `data` on eth1 in one family, with the addresses of `a` and `b` on it.
fn in_each_family(test: impl Fn(&Switch, [Pod; 2], [&str; 2]) + Sync) {
    let run = |subnet: &str, addresses| {
        let switch = Switch::new();
        let mut pods = switch.two_pods(&["eth1", "eth2"]);
        let healthy = "name: base, mode: macvlan, parent: eth2, subnet: 172.21.0.0/16".into();
        let config = config(&[healthy, DATA.replace("172.20.0.0/16", subnet)]);
        configure_all(&mut pods, &config);
        test(&switch, pods, addresses);
    };
    run("172.20.0.0/16", ["172.20.1.2", "172.20.2.2"]);
    run("fd00:20::/64", ["fd00:20::102", "fd00:20::202"]);
}

#[test]
fn a_dead_path_is_retryable_and_passes_once_mended() {
    in_each_family(|switch, [a, b], [from, to]| {
        switch.0.ip("link set n2-eth1 nomaster");
        let dead = a.probe(&[&b]);
        assert!(dead.as_ref().is_err_and(|error| error.is_retryable()));
        assert_fault(dead, Fault::DeadPath, &[&format!("plane data: dead path from a ({from}) to b ({to})")]);
        switch.0.ip("link set n2-eth1 master switch");
        eventually(|| a.probe(&[&b]).is_ok());
    });
}

#[test]
fn a_switch_that_drops_full_packets_is_an_mtu_mismatch() {
    in_each_family(|switch, [a, b], [from, to]| {
        a.probe(&[&b]).unwrap();
        // A bridge port lets a VLAN tag's four bytes more through.
        switch.0.ip("link set n2-eth1 mtu 8995");
        let words =
            format!("plane data: MTU mismatch from a ({from}) to b ({to}): small packets pass, but none of 9000");
        assert_fault(a.probe(&[&b]), Fault::MtuMismatch, &[&words]);
    });
}

#[test]
fn a_stranger_with_a_pods_address_is_found_from_both_ends() {
    in_each_family(|switch, [a, b], [_, taken]| {
        let stranger = switch.machine("pc", &["eth1"]);
        stranger.ip(&format!("addr add dev eth1 {taken}/{}", if taken.contains(':') { "64 nodad" } else { "16" }));
        let holder = format!("is also held by {}", stranger.link("eth1")["address"].as_str().unwrap());
        let address = format!("{taken} of b");
        assert_fault(b.probe(&[]), Fault::DuplicateAddress, &["plane data", &address, &holder]);
        assert_fault(a.probe(&[&b]), Fault::DuplicateAddress, &["plane data", "between a and b", &address, &holder]);
        stranger.ip("link set eth1 down");
        eventually(|| a.probe(&[&b]).is_ok());
    });
}

#[test]
fn a_stranger_with_a_peers_address_is_found_whether_or_not_the_kernel_knows_its_mac() {
    let switch = Switch::new();
    let [mut a, mut b] = switch.two_pods(&["eth1"]);
    configure_all([&mut a, &mut b], &config(&[DATA]));
    let stranger = switch.machine("pc", &["eth1"]);
    stranger.ip("addr add dev eth1 172.20.2.2/16");
    let holder = stranger.link("eth1")["address"].as_str().unwrap().to_owned();
    assert_fault(a.probe(&[&b]), Fault::DuplicateAddress, &[&holder]);
    a.ns.ip(&format!("neigh replace 172.20.2.2 dev data lladdr {}", b.nics["data"].mac));
    assert_fault(a.probe(&[&b]), Fault::DuplicateAddress, &[&holder]);
    // The echo then goes through a known neighbour, so the kernel does not ask, though it has no entry for the peer.
    a.ns.ip(&format!("neigh del 172.20.2.2 dev data; neigh add 172.20.9.9 dev data lladdr {}", b.nics["data"].mac));
    a.ns.ip("route add 172.20.2.2 via 172.20.9.9 dev data table 1000");
    b.ns.ip(&format!("neigh replace 172.20.1.2 dev data lladdr {}", a.nics["data"].mac));
    assert_fault(a.probe(&[&b]), Fault::DuplicateAddress, &[&holder]);
}

#[test]
fn a_router_that_answers_for_everyone_is_no_duplicate() {
    let switch = Switch::new();
    let [mut a, mut b] = switch.two_pods(&["eth1"]);
    configure_all([&mut a, &mut b], &config(&[DATA]));
    a.ns.ip(&format!("neigh add 172.20.2.2 dev data lladdr {}", b.nics["data"].mac));
    b.ns.ip(&format!("neigh add 172.20.1.2 dev data lladdr {}", a.nics["data"].mac));
    let fabric = switch.machine("sdn", &["eth1"]);
    fabric.set_sysctl("ipv4/conf/eth1/accept_local", "1");
    fabric.ip("route add local 172.20.0.0/16 dev lo");
    a.probe(&[&b]).unwrap();
}

#[test]
fn records_show_different_mtus_duplicates_and_a_missing_plane() {
    let switch = Switch::new();
    let [mut a, mut b] = switch.two_pods(&["eth1"]);
    let mut twin = Pod::new("twin", &switch.machine("n3", &["eth1"]), "10.244.1.2");
    let config = config(&[DATA]);
    b.node.ip("link set eth1 mtu 1500");
    configure_all([&mut a, &mut b], &config);
    assert_fault(a.probe(&[&twin]), Fault::NotYet, &["plane data: twin has no NIC on it yet"]);
    twin.configure(&config).unwrap();

    let check = |other: &Pod| nic::check_group(&config, &names(&config), [a.member(), other.member()]);
    for result in [check(&b), a.probe(&[&b])] {
        assert_fault(result, Fault::MtuMismatch, &["plane data", "a has 9000 and b has 1500"]);
    }
    for result in [check(&twin), a.probe(&[&twin])] {
        assert_fault(result, Fault::DuplicateAddress, &["plane data", "a and twin both have 172.20.1.2"]);
    }
}
