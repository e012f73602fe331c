//! The filter that keeps namespaces apart.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::process::Command;
use std::sync::Arc;

use belay::config::Config;
use belay::nic::{self, Fault, Isolated, PeerAddresses};

use crate::net::*;
use crate::tenancy::{self, admit, assert_apart, assert_talk, ips, isolate, shared, tenant};

fn nft(pod: &Pod, script: &str) -> String {
    pod.ns.run(Command::new("nft").args(["-a", "-f", "-"]), script)
}

fn parse(text: &str) -> Arc<Config> {
    Config::parse(text.as_bytes()).unwrap().into()
}

/// `a1` and `a2`, which know of each other, and `b`, which says that `a1` is its peer.
fn three_pods(switch: &Switch, config: &Config) -> [Pod; 3] {
    let node = switch.machine("n1", &["eth1"]);
    let pods = [("a1", "10.244.1.2"), ("a2", "10.244.1.3"), ("b", "10.244.1.4")];
    let pods = pods.map(|(name, ip)| tenant(name, &node, ip, config));
    pods.iter().for_each(|pod| admit(pod, &[&pods[0], &pods[1]]));
    pods
}

#[test]
fn namespaces_are_apart_and_other_hosts_are_reachable() {
    tenancy::namespaces_are_apart_and_other_hosts_are_reachable("macvlan");
}

#[test]
fn a_pod_with_the_default_capabilities_sends_only_as_itself() {
    tenancy::a_pod_sends_only_as_itself("macvlan");
}

#[test]
fn namespaces_are_apart_across_a_router_and_excluded_hosts_are_reachable() {
    let whole = parse(
        "planes: [{name: data, mode: macvlan, parent: eth1, namespaces: [a, b], pools: [
           {nodeSelector: {rack: r1}, subnet: [10.1.0.0/24, fd00:1::/64], gateway: [10.1.0.1, fd00:1::1]},
           {nodeSelector: {rack: r2}, subnet: [10.2.0.0/24, fd00:2::/64], gateway: [10.2.0.1, fd00:2::1],
            exclude: [10.2.0.9, fd00:2::9]}]}]",
    );
    let (racks, router) = ([Switch::new(), Switch::new()], Ns::new());
    for (rack, switch) in (1..).zip(&racks) {
        switch.0.ip(&format!("link add uplink up master switch type veth peer name r{rack} netns {}", router.pid()));
        router.ip(&format!("link set r{rack} up; addr add 10.{rack}.0.1/24 dev r{rack}"));
        router.ip(&format!("addr add fd00:{rack}::1/64 dev r{rack} nodad"));
    }
    ["ipv4/ip_forward", "ipv6/conf/all/forwarding"].iter().for_each(|key| router.set_sysctl(key, "1"));
    let filer = racks[1].machine("filer", &["eth1"]);
    filer.ip("addr add 10.2.0.9/24 dev eth1; addr add fd00:2::9/64 dev eth1 nodad");
    filer.ip("route add default via 10.2.0.1; route add ::/0 via fd00:2::1");
    let [a1, a2, b] = [("a1", 1, 8), ("a2", 2, 8), ("b", 2, 10)].map(|(name, rack, host)| {
        let mut pod = Pod::new(name, &racks[rack - 1].machine(name, &["eth1"]), &format!("10.244.{rack}.{host}"));
        let claimed = [format!("10.{rack}.0.{host}"), format!("fd00:{rack}::{host:x}")].map(|ip| ip.parse().unwrap());
        (pod.api.namespace, pod.api.claimed) = (name[..1].into(), [("data".into(), claimed.into())].into());
        pod.configure(&whole.on_node(&[("rack".into(), format!("r{rack}"))].into())).unwrap();
        pod
    });
    [&a1, &a2, &b].iter().for_each(|pod| admit(pod, &[&a1, &a2]));
    assert_talk(&a1, &a2);
    for (host, address) in [(&*filer, "10.2.0.9"), (&filer, "fd00:2::9"), (&router, "10.2.0.1"), (&router, "fd00:1::1")]
    {
        exchange(&a1.ns, host, address);
    }
    assert_apart(&a1, &b);
}

#[test]
fn planes_on_one_segment_are_apart_and_a_plane_of_one_namespace_needs_no_peers() {
    let plane = |name, range| {
        format!(
            "{{name: {name}, mode: macvlan, parent: eth1, subnet: 172.20.0.0/15, range: {range}, namespaces: {name}}}"
        )
    };
    let (of_a, of_b) = (plane("a", "172.20.0.0/16"), plane("b", "172.21.0.0/16"));
    let [for_a, for_b, both] = [of_a.clone(), of_b.clone(), format!("{of_a}, {of_b}")]
        .map(|planes| parse(&format!("podCIDRs: 10.244.0.0/16\nplanes: [{planes}]")));
    let node = Switch::new().machine("n1", &[]);
    node.ip("link add eth1 up type veth peer name far; link set far up");
    node.await_link("eth1");
    let pods = [("a1", "10.244.1.2", &for_a), ("a2", "10.244.1.3", &for_a), ("b", "10.244.1.4", &for_b)];
    let [a1, a2, b] = pods.map(|(name, ip, config)| tenant(name, &node, ip, config));
    assert_talk(&a1, &b);
    assert_eq!(isolate(&a1, &both), Isolated::default());
    assert_talk(&a1, &a2);
    assert_apart(&a1, &b);
}

#[test]
fn an_address_that_leaves_the_namespace_is_shut_out_among_thousands() {
    let switch = Switch::new();
    let [a1, a2, _] = three_pods(&switch, &shared("macvlan", ""));
    let others = (0..20_000).map(|n| IpAddr::from(Ipv4Addr::from_bits(0xac14_1000 + n)));
    let (without, none) = (Arc::new(BTreeSet::from_iter(others)), Arc::new(BTreeSet::new()));
    let with = Arc::new(&*without | &BTreeSet::from_iter(ips(&a2)));
    let admit = |peers: &PeerAddresses, before: Option<&PeerAddresses>| {
        a1.node.block_on(nic::admit(&a1.sandbox(), peers.clone(), before.cloned())).unwrap();
    };
    admit(&with, None);
    assert_talk(&a1, &a2);
    admit(&without, Some(&with));
    assert_apart(&a1, &a2);
    admit(&with, Some(&without));
    admit(&none, Some(&with));
    // What the caller believes of the filter is wrong.
    admit(&ips(&a2).into_iter().collect::<BTreeSet<_>>().into(), Some(&without));
    assert_talk(&a1, &a2);
}

#[test]
fn the_probes_find_a_duplicate_in_another_namespace() {
    for subnet in ["172.20.0.0/16", "fd00:20::/64"] {
        let plane = |name| format!("{{name: {name}, mode: macvlan, parent: eth1, subnet: {subnet}, namespaces: '*'}}");
        // The name of its plane gives the twin another MAC.
        let [data, other] =
            ["data", "other"].map(|it| parse(&format!("podCIDRs: 10.244.0.0/16\nplanes: [{}]", plane(it))));
        let switch = Switch::new();
        let [a1, a2, _] = three_pods(&switch, &data);
        let twin = tenant("twin", &switch.machine("n2", &["eth1"]), "10.244.1.2", &other);
        assert_fault(a1.probe(&[]), Fault::DuplicateAddress, &[&twin.nics["other"].mac]);
        assert_fault(a2.probe(&[&a1]), Fault::DuplicateAddress, &[&twin.nics["other"].mac]);
    }
}

#[test]
fn a_filter_is_added_mended_and_removed_while_the_pod_runs() {
    let (switch, config, open) = (Switch::new(), shared("macvlan", ""), shared("macvlan", "isolation: none"));
    let [a1, a2, b] = three_pods(&switch, &open);
    assert_eq!(nft(&a1, "list ruleset"), "");
    assert_talk(&b, &a1);
    let with_peers = |peers| a1.node.block_on(nic::isolate(&a1.sandbox(), &config, "a", peers)).unwrap();
    let unchanged = Isolated { needs_peers: true, ..Isolated::default() };
    assert_eq!(with_peers(None), Isolated { is_put_off: true, ..unchanged });
    assert_talk(&a1, &a2);
    assert_eq!(with_peers(Some(Arc::new(ips(&a2).into_iter().collect()))), Isolated { was_missing: true, ..unchanged });
    assert_talk(&a1, &a2);
    let whole = nft(&a1, "list ruleset");
    assert_eq!(with_peers(None), unchanged);
    assert_eq!(nft(&a1, "list ruleset"), whole, "the handles show that nothing was replaced");

    let restore =
        || a1.node.block_on(nic::restore(&a1.sandbox(), &config, "cluster", &a1.api, ("data", &a1.nics["data"])));
    for damage in ["flush table netdev belay-tenant", "insert rule netdev belay-tenant to4 drop"] {
        nft(&a1, damage);
        isolate(&a1, &config);
        assert_talk(&a1, &a2);
        assert_apart(&a1, &b);
    }
    a1.ns.ip("link del data");
    restore().unwrap();
    a1.ns.await_link("data");
    assert_talk(&a1, &a2);
    assert_apart(&a1, &b);

    assert_eq!(isolate(&a1, &open), Isolated::default());
    assert_eq!(nft(&a1, "list ruleset"), "");
    isolate(&a1, &config);
    a1.unconfigure();
    assert_eq!(nft(&a1, "list ruleset"), "");
}

#[test]
fn a_nic_whose_plane_has_left_the_config_stays_as_it_is() {
    let (switch, gone) = (Switch::new(), Arc::default());
    let [a1, a2, b] = three_pods(&switch, &shared("macvlan", ""));
    isolate(&b, &shared("macvlan", "isolation: none"));
    assert_eq!([&a1, &a1, &b].map(|pod| isolate(pod, &gone).needs_peers), [true, true, false]);
    assert_talk(&a1, &a2);
    assert_apart(&a1, &b);
}
