//! What needs kernel features that the lab's machine may lack: ipvlan, VLANs, bonds and PCI devices.
//!
//! The test boots a guest, and there runs this same program, which then finds itself in the guest.

// The tests in `tests/nic` use the rest.
#[allow(dead_code)]
#[path = "../nic/net.rs"]
mod net;
#[allow(dead_code)]
#[path = "../nic/tenancy.rs"]
mod tenancy;

use std::path::Path;

use belay::nic::Fault;
use net::*;

use crate::groups_lab::spec;
use lab::{GuestSpec, Lab};

const IN_GUEST: &str = "/etc/in-guest";
const IPVLAN: &str = "name: data, mode: ipvlan, parent: eth1, subnet: [172.20.0.0/16, fd00:20::/64]";

#[test]
fn ipvlan_and_vlan_bond_and_pci_parents_work_on_a_distribution_kernel() {
    if Path::new(IN_GUEST).exists() {
        a_kernel_that_cannot_filter_serves_only_planes_without_isolation();
        ipvlan_pods_talk_and_a_moved_address_is_announced();
        a_claimed_ipvlan_address_leaves_a_lingering_namespace_and_its_peer_follows_it();
        tenancy::namespaces_are_apart_and_other_hosts_are_reachable("ipvlan");
        tenancy::a_pod_sends_only_as_itself("ipvlan");
        a_vlan_is_found_on_its_parent_and_tags_the_traffic();
        return a_pci_address_finds_its_nic_or_that_nics_bond();
    }
    let lab = Lab::share(spec());
    let program = std::env::current_exe().unwrap();
    let guest = GuestSpec::default().file(IN_GUEST, "").program(program.to_str().unwrap()).module("nf_tables");
    let modules = ["veth", "bridge", "macvlan", "ipvlan", "8021q", "bonding max_bonds=0", "crc32c_generic"];
    let guest = lab.boot_guest(&modules.into_iter().fold(guest, GuestSpec::load));

    // Until the test loads nf_tables, the kernel has no way to.
    guest.sh("echo >/proc/sys/kernel/modprobe").ok();
    guest.sh("ip link add link eth1 name storage up type vlan id 100").ok();
    let pci = guest.sh("basename $(realpath /sys/class/net/eth1/device/..)").ok();
    let plane = format!("{{name: data, mode: ipvlan, parent: '{pci}', vlan: 100, subnet: 172.20.0.0/16}}");
    guest.write("/etc/belay/config.yaml", &format!("podCIDRs: 10.244.0.0/16\nplanes: [{plane}]"));
    let report = guest.sh("/belay check").stdout;
    assert!(report.contains("here on storage with MTU 1500"), "{report}");
    assert!(report.contains("set `isolation: none` on the plane"), "{report}");

    let this_test = std::thread::current().name().unwrap().to_owned();
    let report = guest.sh(&format!("{} --exact {this_test}", program.file_name().unwrap().display())).ok();
    assert!(report.contains("1 passed"), "{report}");
}

fn a_kernel_that_cannot_filter_serves_only_planes_without_isolation() {
    let switch = Switch::new();
    let [mut a, mut b] = switch.two_pods(&["eth1"]);
    a.refuses(&config(&[IPVLAN]), Fault::Kernel, &["Linux 5.16", "set `isolation: none` on the plane"]);
    configure_all([&mut a, &mut b], &config(&[format!("{IPVLAN}, isolation: none")]));
    exchange(&a.ns, &b.ns, "172.20.2.2");
    a.ns.run(std::process::Command::new("modprobe").arg("nf_tables"), "");
    a.node.block_on(belay::nic::can_isolate()).unwrap();
}

fn ipvlan_pods_talk_and_a_moved_address_is_announced() {
    let switch = Switch::new();
    let [mut a, mut b] = switch.two_pods(&["eth1"]);
    let mut neighbour = Pod::new("c", &a.node, "10.244.1.3");
    let ipvlan = config(&[IPVLAN]);
    configure_all([&mut a, &mut b, &mut neighbour], &ipvlan);
    let link = a.ns.link("data");
    assert_eq!(
        (&link["linkinfo"]["info_kind"], &link["linkinfo"]["info_data"]["mode"]),
        (&"ipvlan".into(), &"l2".into())
    );
    assert_eq!([&link["address"], &a.node.link("eth1")["address"]], [&a.nics["data"].mac; 2]);
    assert_eq!(exchange(&a.ns, &b.ns, "fd00:20::202"), "fd00:20::102");
    assert_eq!(exchange(&a.ns, &b.ns, "172.20.2.2"), "172.20.1.2");
    a.probe(&[&b, &neighbour]).unwrap();
    a.configure(&ipvlan).unwrap();
    let mixed = config(&["name: mixed, mode: macvlan, parent: eth1, subnet: 172.21.0.0/16"]);
    a.refuses(&mixed, Fault::Parent, &["macvlans, or ipvlans"]);

    let mut moved = Pod::new("moved", &switch.machine("n3", &["eth1"]), "10.244.2.2");
    b.unconfigure();
    moved.configure(&ipvlan).unwrap();
    eventually(|| a.ns.show("neigh show to 172.20.2.2")[0]["lladdr"] == moved.nics["data"].mac);
    a.probe(&[&moved]).unwrap();
    b.configure(&ipvlan).unwrap();
    assert_fault(a.probe(&[&moved]), Fault::DuplicateAddress, &["between a and moved", &b.nics["data"].mac]);
}

fn a_claimed_ipvlan_address_leaves_a_lingering_namespace_and_its_peer_follows_it() {
    let switch = Switch::new();
    let [mut a, mut b] = switch.two_pods(&["eth1"]);
    let claimed = config(&[format!("{IPVLAN}, addresses: claimed")]);
    let claim = |pod: &mut Pod, addresses: [&str; 2]| {
        pod.api.claimed.insert("data".into(), addresses.map(|it| it.parse().unwrap()).into());
        pod.configure(&claimed).unwrap();
    };
    let moving = ["172.20.9.6", "fd00:20::96"];
    claim(&mut a, ["172.20.9.5", "fd00:20::95"]);
    claim(&mut b, moving);
    moving.iter().for_each(|address| _ = exchange(&a.ns, &b.ns, address));

    b.node.block_on(belay::nic::remove_claimed(b.sandbox().id())).unwrap();
    assert!(b.ns.show("link show type ipvlan").iter().all(|link| link["ifname"].is_null()));
    let mut moved = Pod::new("moved", &switch.machine("n3", &["eth1"]), "10.244.3.2");
    claim(&mut moved, moving);
    for address in moving {
        eventually(|| a.ns.show(&format!("neigh show to {address}"))[0]["lladdr"] == moved.nics["data"].mac);
        exchange(&a.ns, &moved.ns, address);
    }
}

fn a_vlan_is_found_on_its_parent_and_tags_the_traffic() {
    let switch = Switch::new();
    let [mut a, mut b] = switch.two_pods(&["eth1"]);
    a.node.ip("link add link eth1 name other up type vlan id 200; link add link eth1 name storage up type vlan id 100");
    b.node.ip("link add link eth1 name eth1.100 up type vlan id 100");
    let mac = a.node.link("eth1")["address"].to_string();
    // The NIC's name is also the parent's, which older kernels take for a clash.
    let plane = |parent: &str| config(&[DATA.replace("eth1", &format!("{parent}, interface: eth1"))]);
    a.configure(&plane(&format!("{mac}, vlan: 100"))).unwrap();
    b.configure(&plane("eth1.100")).unwrap();
    assert_eq!(a.ns.link("eth1")["link_index"], a.node.link("storage")["ifindex"]);
    a.probe(&[&b]).unwrap();

    a.unconfigure();
    a.configure(&plane(&mac)).unwrap();
    assert_eq!(a.ns.link("eth1")["link_index"], a.node.link("eth1")["ifindex"]);
    assert_fault(a.probe(&[&b]), Fault::DeadPath, &["from a"]);
    a.refuses(&plane("eth1, vlan: 300"), Fault::Parent, &["no VLAN 300 on eth1"]);
}

fn a_pci_address_finds_its_nic_or_that_nics_bond() {
    let device = std::fs::canonicalize("/sys/class/net/eth2/device/..").unwrap();
    let by_pci = config(&[DATA.replace("eth1", &format!("'{}'", device.file_name().unwrap().display()))]);
    let node = Switch::new().machine("n1", &[]);
    let moved =
        std::process::Command::new("ip").args(["link", "set", "eth2", "netns", &node.pid().to_string()]).status();
    assert!(moved.unwrap().success());
    let mut a = Pod::new("a", &node, "10.244.1.2");
    let bond = "link set eth2 down; link add bond0 up type bond mode active-backup; link set eth2 master bond0";
    for (change, parent) in [("link set eth2 up", "eth2"), (bond, "bond0")] {
        node.ip(change);
        eventually(|| a.configure(&by_pci).is_ok());
        assert_eq!(a.ns.link("data")["link_index"], node.link(parent)["ifindex"]);
        a.unconfigure();
    }
}
