//! Making, repairing and removing macvlan NICs.

use belay::config::Config;
use belay::nic::{self, Fault};
use futures::FutureExt;

use crate::net::*;

const DUAL: &str = "name: data, mode: macvlan, parent: eth1, subnet: [172.20.0.0/16, fd00:20::/64]";

#[test]
fn a_pod_gets_its_derived_address_rule_table_and_arp_settings() {
    let switch = Switch::new();
    let [mut a, mut b] = switch.two_pods(&["eth1"]);
    let node_before = a.node.snapshot();
    configure_all([&mut a, &mut b], &config(&[DATA]));

    let link = a.ns.link("data");
    assert_eq!(link["linkinfo"]["info_kind"], "macvlan");
    assert_eq!(a.ns.addresses("data"), ["172.20.1.2/16"]);
    let seen = serde_json::json!({"interface": "data", "ips": ["172.20.1.2"], "mac": link["address"], "mtu": 9000});
    assert_eq!((serde_json::to_value(&a.nics["data"]).unwrap(), &link["mtu"]), (seen, &9000.into()));
    let rule = a.ns.show("rule show from 172.20.1.2").remove(0);
    let table = a.ns.show(&format!("route show table {}", rule["table"].as_str().unwrap()));
    assert_eq!((&table[0]["dst"], &table[0]["dev"]), (&"172.20.0.0/16".into(), &"data".into()));
    let settings = ["arp_ignore", "arp_announce", "rp_filter"].map(|key| a.ns.sysctl(&format!("ipv4/conf/data/{key}")));
    assert_eq!(settings, ["1", "2", "2"]);
    assert_eq!(a.ns.sysctl("ipv6/conf/data/accept_ra"), "0");
    assert_eq!(a.ns.route("198.51.100.1"), "eth0");
    assert_eq!(exchange(&a.ns, &b.ns, "172.20.2.2"), "172.20.1.2");
    assert_eq!(a.node.snapshot(), node_before);
}

#[test]
fn pods_on_one_node_reach_each_other() {
    let switch = Switch::new();
    let node = switch.machine("n1", &["eth1"]);
    let [mut a, mut b] = [("a", "10.244.1.2"), ("b", "10.244.1.3")].map(|(name, ip)| Pod::new(name, &node, ip));
    configure_all([&mut a, &mut b], &config(&[DUAL]));
    a.probe(&[&b]).unwrap();
    assert_eq!(exchange(&a.ns, &b.ns, "172.20.1.3"), "172.20.1.2");
}

#[test]
fn an_ipv6_plane_on_an_ipv4_cluster_is_usable_at_once() {
    let switch = Switch::new();
    let [mut a, mut b] = switch.two_pods(&["eth1"]);
    let config = config(&["name: six, interface: net6, mode: macvlan, parent: eth1, subnet: fd00:20::/64, mtu: 1400"]);
    a.ns.set_sysctl("ipv6/conf/default/disable_ipv6", "1");
    configure_all([&mut a, &mut b], &config);
    // Binding fails while an address is tentative.
    assert_eq!(exchange(&a.ns, &b.ns, "fd00:20::202"), "fd00:20::102");
    assert_eq!((a.ns.addresses("net6"), &a.ns.link("net6")["mtu"]), (vec!["fd00:20::102/64".into()], &1400.into()));
    assert_eq!(a.ns.show("-6 rule show from fd00:20::102").len(), 1);
}

#[test]
fn an_ipv6_only_cluster_gets_planes_of_both_families() {
    let switch = Switch::new();
    let mut a = Pod::new("a", &switch.machine("n1", &["eth1"]), "fd00:10::307");
    let text = format!("podCIDRs: fd00:10::/112\nplanes: [{{{DUAL}, namespaces: team}}]");
    a.configure(&Config::parse(text.as_bytes()).unwrap()).unwrap();
    assert_eq!(a.ns.addresses("data"), ["172.20.3.7/16", "fd00:20::307/64"]);
}

#[test]
fn a_repeat_changes_nothing_and_puts_back_what_went_missing() {
    let switch = Switch::new();
    let [mut a, mut b] = switch.two_pods(&["eth1"]);
    let config = config(&[format!("{DUAL}, gateway: fe80::1, routes: [{{to: 192.168.0.0/24}}, {{to: fd00:99::/64}}]")]);
    configure_all([&mut a, &mut b], &config);
    let (whole, nics) = (a.ns.snapshot(), a.nics.clone());
    let damage = [
        "link set lo up",
        "addr flush dev data scope global",
        "addr del 172.20.1.2/16 dev data",
        "rule del from 172.20.1.2",
        "route flush table 1000",
        "link set data down",
        "link set data mtu 1300",
    ];
    for damage in damage {
        a.ns.ip(damage);
        a.configure(&config).unwrap();
        assert_eq!((&a.ns.snapshot(), &a.nics), (&whole, &nics), "after {damage}");
    }
    a.ns.ip("link del data");
    a.configure(&config).unwrap();
    assert_eq!((a.ns.snapshot().len(), &a.nics), (whole.len(), &nics));
    a.probe(&[&b]).unwrap();
}

#[test]
fn unconfigure_leaves_the_pod_as_it_began() {
    let switch = Switch::new();
    let mut a = Pod::new("a", &switch.machine("n1", &["eth1", "eth2"]), "10.244.1.2");
    let before = a.ns.snapshot();
    a.configure(&config(&[DUAL, "name: rail, mode: macvlan, parent: eth2, subnet: 172.21.0.0/16"])).unwrap();
    assert_eq!(a.ns.addresses("rail"), ["172.21.1.2/16"]);
    a.unconfigure();
    assert_eq!(a.ns.snapshot(), before);
    a.unconfigure();
}

#[test]
fn a_failure_on_the_last_plane_takes_back_the_others_but_not_earlier_calls() {
    let switch = Switch::new();
    let mut a = Pod::new("a", &switch.machine("n1", &["eth1", "eth2"]), "10.244.1.2");
    a.configure(&config(&[DUAL])).unwrap();
    // The kernel refuses a macvlan on a link that is no Ethernet.
    a.node.ip("link set lo mtu 1500; addr add 192.0.2.1/24 dev lo");
    let rail = "name: rail, mode: macvlan, parent: eth2, subnet: [172.21.0.0/16, fd00:21::/64]";
    let bad = "name: bad, mode: macvlan, parent: 192.0.2.0/24, subnet: 172.22.0.0/16";
    a.refuses(&config(&[DUAL, rail, bad]), Fault::Parent, &["plane bad", "cannot create the macvlan bad", "Ethernet"]);
    assert_eq!(a.ns.addresses("data").len(), 2);
}

#[test]
fn a_dropped_call_ends_before_the_next_begins() {
    let switch = Switch::new();
    let mut a = Pod::new("a", &switch.machine("n1", &["eth1"]), "10.244.1.2");
    let (config, before) = (config(&[DUAL]), a.ns.snapshot());
    a.configure(&config).unwrap();
    a.unconfigure();
    let (first, second, planes) = (a.sandbox(), a.sandbox(), names(&config));
    a.node.block_on(async {
        nic::configure(&first, &config, "cluster", &a.api, &planes).now_or_never();
        nic::unconfigure(&second, &a.nics).await.unwrap();
    });
    assert_eq!(a.ns.snapshot(), before);
}

#[test]
fn calls_at_the_same_time_make_one_nic() {
    let switch = Switch::new();
    let a = Pod::new("a", &switch.machine("n1", &["eth1"]), "10.244.1.2");
    let (config, sandboxes) = (config(&[DATA]), [(); 8].map(|()| a.sandbox()));
    let planes = names(&config);
    let calls = sandboxes.iter().map(|sandbox| nic::configure(sandbox, &config, "cluster", &a.api, &planes));
    a.node.block_on(futures::future::try_join_all(calls)).unwrap();
    assert_eq!(a.ns.show("rule show from 172.20.1.2").len(), 1);
}

#[test]
fn a_reused_address_waits_for_the_old_sandbox_and_keeps_its_mac() {
    let switch = Switch::new();
    let node = switch.machine("n1", &["eth1"]);
    let [mut old, mut new] = ["old", "new"].map(|name| Pod::new(name, &node, "10.244.1.2"));
    let config = config(&[DATA]);
    old.configure(&config).unwrap();
    let (mac, handle) = (old.ns.link("data")["address"].clone(), old.sandbox());
    assert_eq!(handle.id(), old.sandbox().id());
    assert_ne!(handle.id(), new.sandbox().id());
    drop(old);
    new.refuses(&config, Fault::NotYet, &["plane data", "an earlier pod with this IP"]);
    drop(handle);
    eventually(|| new.configure(&config).is_ok());
    assert_eq!(new.ns.link("data")["address"], mac);
}
