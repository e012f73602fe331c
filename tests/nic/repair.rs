//! Noticing and repairing what happens to a running pod's NICs.

use std::time::Duration;

use belay::config::Config;
use belay::nic::{self, Fault, NetlinkMonitor, NetnsId, NicError, NicProblem};

use crate::net::*;

const DUAL: &str = "name: data, mode: macvlan, parent: eth1, subnet: [172.20.0.0/16, fd00:20::/64]";

fn problem(pod: &Pod) -> Option<NicProblem> {
    pod.node.block_on(nic::inspect(&pod.sandbox(), &pod.nics)).unwrap().remove("data")
}

fn restore(pod: &Pod, config: &Config) -> Result<(), NicError> {
    pod.node.block_on(nic::restore(&pod.sandbox(), config, "cluster", &pod.api, ("data", &pod.nics["data"])))
}

#[test]
fn each_kind_of_damage_is_heard_named_and_repaired() {
    let (switch, config) = (Switch::new(), config(&[DUAL]));
    let [mut a, mut b] = switch.two_pods(&["eth1"]);
    configure_all([&mut a, &mut b], &config);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (v4, v6) = ("172.20.1.2".parse().unwrap(), "fd00:20::102".parse().unwrap());
    let damage = [
        ("rule del from 172.20.1.2", NicProblem::NoRouting(v4)),
        ("route flush table 1000", NicProblem::NoRouting(v4)),
        ("route del fd00:20::/64 table 1000", NicProblem::NoRouting(v6)),
        ("addr del 172.20.1.2/16 dev data", NicProblem::NoAddress(v4)),
        ("addr del fd00:20::102/64 dev data", NicProblem::NoAddress(v6)),
        ("link set data mtu 1400", NicProblem::SmallMtu(1400)),
        ("link set data down", NicProblem::Down),
        ("link del data", NicProblem::Missing),
    ];
    let netns = a.node.block_on(NetnsId::of(&a.sandbox())).unwrap();
    for (command, expected) in damage {
        assert_eq!(problem(&a), None);
        let mut changes = a.node.inside(|| runtime.block_on(NetlinkMonitor::of_pods())).unwrap();
        a.ns.ip(command);
        let heard = async { while !changes.next().await.unwrap().contains(&netns) {} };
        runtime.block_on(async { tokio::time::timeout(Duration::from_secs(30), heard).await }).expect(command);
        assert_eq!(problem(&a), Some(expected), "{command}");
        restore(&a, &config).unwrap();
        a.ns.await_link("data");
        assert_eq!(exchange(&a.ns, &b.ns, "172.20.2.2"), "172.20.1.2");
        assert_eq!(exchange(&a.ns, &b.ns, "fd00:20::202"), "fd00:20::102");
    }
    assert_eq!(problem(&a), None);
}

#[test]
fn a_parent_that_is_unplugged_or_set_down_leaves_the_nic_without_carrier() {
    let switch = Switch::new();
    let [mut a, _] = switch.two_pods(&["eth1"]);
    a.configure(&config(&[DATA])).unwrap();
    for (netns, link) in [(&switch.0, "n1-eth1"), (&*a.node, "eth1")] {
        netns.ip(&format!("link set {link} down"));
        assert_eq!(problem(&a), Some(NicProblem::NoCarrier));
        netns.ip(&format!("link set {link} up"));
        eventually(|| problem(&a).is_none());
    }
}

#[test]
fn a_changed_config_changes_a_running_pods_routes_but_never_its_nic() {
    let switch = Switch::new();
    let [mut a, _] = switch.two_pods(&["eth1"]);
    a.configure(&config(&[DATA])).unwrap();
    restore(&a, &config(&[format!("{DATA}, mtu: 1500, routes: [{{to: 192.168.0.0/16}}]")])).unwrap();
    assert_eq!((a.ns.route("192.168.0.1"), &a.ns.link("data")["mtu"]), ("data".into(), &9000.into()));

    a.ns.ip("link del data");
    let before = a.ns.snapshot();
    for changed in [DATA.replace("172.20", "172.21"), format!("{DATA}, interface: other")] {
        assert_fault(restore(&a, &config(&[changed])), Fault::Incompatible, &["another NIC", "delete the pod"]);
    }
    assert_fault(restore(&a, &Config::default()), Fault::UnknownPlane, &["no such plane"]);
    assert_eq!(a.ns.snapshot(), before);
}
