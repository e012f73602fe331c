//! Requests that must fail with their cause, and leave the pod untouched.

use belay::config::Config;
use belay::nic::{self, Fault, Sandbox};

use crate::net::*;

fn pod(switch: &Switch, ip: &str) -> Pod {
    Pod::new("a", &switch.machine("n1", &["eth1"]), ip)
}

#[test]
fn a_plane_is_closed_unless_it_lists_the_namespace() {
    let switch = Switch::new();
    let mut a = pod(&switch, "10.244.1.2");
    let with = |rest| Config::parse(format!("podCIDRs: 10.244.0.0/16\nplanes: [{{{DATA}{rest}}}]").as_bytes()).unwrap();
    for closed in ["", ", namespaces: []", ", namespaces: [other, team-b]"] {
        a.refuses(&with(closed), Fault::Closed, &["plane data", "closed to namespace team"]);
    }
    let open = with(", namespaces: [other, team]");
    a.configure(&open).unwrap();
    assert_fault(nic::open_planes(&open, "team", &["dta".into()]), Fault::UnknownPlane, &["dta", "may join: data"]);
    let hidden = nic::open_planes(&open, "stranger", &["dta".into()]).unwrap_err();
    assert!(!hidden.to_string().contains("data"), "{hidden}");
}

#[test]
fn a_pod_outside_the_pod_cidrs_or_on_a_reserved_address_is_refused() {
    for (ip, words) in [("10.245.1.2", "outside podCIDRs (10.244.0.0/16)"), ("10.244.0.0", "reserves")] {
        pod(&Switch::new(), ip).refuses(&config(&[DATA]), Fault::Incompatible, &["plane data", ip, words]);
    }
}

#[test]
fn a_missing_or_stale_pod_ip_is_worth_a_retry() {
    let switch = Switch::new();
    let mut a = pod(&switch, "10.244.1.2");
    a.api.ips.clear();
    a.refuses(&config(&[DATA]), Fault::NotYet, &["has not reached the API"]);
    a.api.ips.push("10.244.1.9".parse().unwrap());
    a.refuses(&config(&[DATA]), Fault::NotYet, &["present IP", "10.244.1.9"]);
}

#[test]
fn a_link_that_belay_did_not_make_is_neither_taken_nor_deleted() {
    let switch = Switch::new();
    let mut a = pod(&switch, "10.244.1.2");
    a.configure(&config(&[DATA])).unwrap();
    a.unconfigure();
    a.node.ip(&format!("link add link eth1 name data netns {} type macvlan", a.ns.pid()));
    a.refuses(&config(&[DATA]), Fault::Incompatible, &["has a link called data already"]);
    a.unconfigure();
    assert_eq!(a.ns.link("data")["ifname"], "data");
}

#[test]
fn a_nic_in_use_is_not_readdressed_by_a_changed_config() {
    let switch = Switch::new();
    let mut a = pod(&switch, "10.244.1.2");
    a.configure(&config(&[DATA])).unwrap();
    a.refuses(&config(&[DATA.replace("172.20", "172.21")]), Fault::Incompatible, &["different config"]);
}

#[test]
fn an_address_that_the_node_holds_is_refused() {
    let switch = Switch::new();
    let mut a = pod(&switch, "10.244.1.2");
    a.node.ip("addr add 172.20.1.2/16 dev eth1");
    a.refuses(&config(&[DATA]), Fault::DuplicateAddress, &["the node itself holds", "172.20.1.2"]);
}

#[test]
fn a_process_that_is_gone_has_no_sandbox() {
    assert_fault(Ns::new().block_on(Sandbox::open(u32::MAX)), Fault::Kernel, &["process 4294967295"]);
}
