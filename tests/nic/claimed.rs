//! NICs with claimed addresses: they are gone before their addresses are given up.

use std::net::UdpSocket;

use belay::nic::{self, Fault};

use crate::net::*;

const STORAGE: &str = "name: data, mode: macvlan, parent: eth1, subnet: 192.168.50.0/24, addresses: claimed";

fn claim(pod: &mut Pod, address: &str) {
    pod.api.claimed.insert("data".into(), vec![address.parse().unwrap()]);
    pod.configure(&config(&[STORAGE])).unwrap();
}

#[test]
fn a_pod_gets_no_nic_without_a_claim_in_the_subnet() {
    let [mut a, _] = Switch::new().two_pods(&["eth1"]);
    a.api.claimed.insert("data".into(), vec!["192.168.51.5".parse().unwrap()]);
    a.refuses(&config(&[STORAGE]), Fault::NotYet, &["no claim on an address in 192.168.50.0/24"]);
}

#[test]
fn the_nic_of_a_namespace_that_outlives_its_pod_is_removed_and_no_other() {
    let switch = Switch::new();
    let node = switch.machine("n1", &["eth1"]);
    let [mut a, mut b, mut next] =
        [("a", "10.244.1.2"), ("b", "10.244.1.3"), ("c", "10.244.1.4")].map(|(name, ip)| Pod::new(name, &node, ip));
    claim(&mut a, "192.168.50.5");
    claim(&mut b, "192.168.50.6");
    let (sandbox, nics) = (a.sandbox().id().to_owned(), a.nics.clone());
    let _lingers = a.ns.inside(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    drop(a);
    let probe = || b.node.block_on(nic::probe(&b.sandbox(), &["data".into()], b.member(), &[peer(&nics)]));
    probe().unwrap();

    node.block_on(nic::remove_claimed(&sandbox)).unwrap();
    assert_fault(probe(), Fault::DeadPath, &["192.168.50.5"]);
    node.block_on(nic::remove_claimed(&sandbox)).unwrap();
    claim(&mut next, "192.168.50.5");
    assert_eq!(next.nics, nics);
    assert_eq!(exchange(&b.ns, &next.ns, "192.168.50.5"), "192.168.50.6");
}

#[test]
fn a_new_nic_corrects_what_other_hosts_remember_of_its_addresses() {
    let switch = Switch::new();
    let (filer, addresses) = (switch.machine("filer", &["eth1"]), ["192.168.50.5", "fd00:50::5"]);
    filer.ip("addr add 192.168.50.1/24 dev eth1; addr add fd00:50::1/64 dev eth1 nodad");
    addresses.iter().for_each(|ip| filer.ip(&format!("neigh add {ip} dev eth1 lladdr 02:00:00:00:00:01 nud stale")));
    let mut pod = Pod::new("a", &switch.machine("n1", &["eth1"]), "10.244.1.2");
    pod.api.claimed.insert("data".into(), addresses.map(|ip| ip.parse().unwrap()).into());
    let plane = "name: data, mode: macvlan, parent: eth1, subnet: [192.168.50.0/24, fd00:50::/64], addresses: claimed";
    pod.configure(&config(&[plane])).unwrap();
    for ip in addresses {
        eventually(|| filer.show(&format!("neigh show to {ip}"))[0]["lladdr"] == pod.nics["data"].mac);
    }
}

/// A parent refuses a second macvlan with the same MAC, so each round shows that the last one's NIC is gone.
#[test]
fn the_nic_of_a_namespace_that_has_just_ended_is_waited_for() {
    let switch = Switch::new();
    let node = switch.machine("n1", &["eth1"]);
    let pods: Vec<_> = (2..12).map(|last| Pod::new(&format!("p{last}"), &node, &format!("10.244.1.{last}"))).collect();
    for mut pod in pods {
        claim(&mut pod, "192.168.50.5");
        let sandbox = pod.sandbox().id().to_owned();
        drop(pod);
        node.block_on(nic::remove_claimed(&sandbox)).unwrap();
    }
}

fn peer(nics: &nic::Nics) -> nic::PodNics<'_> {
    nic::PodNics { pod: "a", nics }
}
