//! A plane with a pool for each rack, and a router between the racks.

use serde_json::{Value, json};

use crate::claims_lab::{addresses, move_to, nic, nodes_with, spec, start_set};
use crate::planes::start;
use crate::workload::Tenant;
use lab::{Kind, Lab};

/// Checks that the two ranks have addresses with these beginnings, and reach each other from them.
#[track_caller]
fn assert_joined(tenant: &Tenant, table: &Value, racks: [[&str; 2]; 2]) {
    let [first, second] = [0, 1].map(|rank| addresses(nic(table, rank, "racks")));
    for (family, (first, second)) in first.into_iter().zip(second).enumerate() {
        assert!(first.to_string().starts_with(racks[0][family]) && second.to_string().starts_with(racks[1][family]));
        assert_eq!(tenant.connect("train-0", "train-1", second), first);
        assert_eq!(tenant.connect("train-1", "train-0", first), second);
    }
}

#[test]
fn a_group_spans_two_racks_and_a_rank_that_moves_has_an_address_in_each() {
    let lab = Lab::share(spec());
    let tenant = Tenant::new(&lab, "two-racks");
    let (a, b) = (["10.1.0.", "fd00:a::"], ["10.2.0.", "fd00:b::"]);
    let first = start_set(&tenant, "racks", &["n1", "n3"]);
    assert_joined(&tenant, &first, [a, b]);
    let in_b = nic(&first, 1, "racks");
    let route = lab.sh_in_pod_network(&tenant.at("train-0"), &format!("ip -j route get {}", addresses(in_b)[0])).json();
    assert_eq!((&route[0]["gateway"], &route[0]["dev"]), (&json!("10.1.0.1"), &json!("racks")));

    assert_joined(&tenant, &move_to(&tenant, "train-1", "n2"), [a, a]);
    assert!(addresses(in_b).into_iter().all(|address| nodes_with(&lab, address).is_empty()));
    let back = move_to(&tenant, "train-1", "n3");
    assert_eq!(nic(&back, 1, "racks"), in_b);
    assert_joined(&tenant, &back, [a, b]);
}

#[test]
fn a_node_in_no_rack_a_dead_router_and_a_narrow_one_are_each_named() {
    let lab = Lab::take(spec());
    let (router, [waits, narrow]) = (lab.host("router"), ["waits", "narrow"].map(|name| Tenant::new(&lab, name)));
    let put_in = |rack: Value| lab.patch(Kind::NODE, "n3", &json!({"metadata": {"labels": {"rack": rack}}}));
    put_in(Value::Null);
    lab.cut("router");
    start(&waits, &["n1", "n3"], "--plane racks", &json!({}));
    waits.await_log("p1", "plane racks: none of its pools selects this node");
    waits.await_log("p0", "node n3: plane racks: none of its pools selects this node");
    let report = lab.belay("n3", &["check"]).stdout;
    assert!(report.contains("no pool of plane racks selects n3"), "{report}");
    put_in("b".into());
    waits.await_log("p0", "plane racks: dead path from p0 (10.1.0.");
    lab.heal("router");
    waits.group(&["p0", "p1"]);

    router.sh("ip link set eth2 mtu 1400").ok();
    start(&narrow, &["n1", "n3"], "--plane racks", &json!({}));
    let cause = "small packets pass, but none of 1500 bytes";
    let told = |pod: &&str| narrow.log(pod).contains("belay: plane racks: MTU mismatch from");
    narrow.fails(lab::eventually(cause, lab::secs(180), || ["p0", "p1"].into_iter().find(told)), cause);
    router.sh("ip link set eth2 mtu 1500").ok();
}
