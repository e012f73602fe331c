//! What an operator sees of claimed pools: `belay planes`, and the agents' metrics.

use serde_json::{Value, json};

use crate::broken_link::await_label;
use crate::claims_lab::{addresses, nic, place_next, replace, spec, start_set};
use crate::planes::start;
use crate::workload::{Tenant, bare_pod, service, with};
use lab::{Kind, Lab, NAMESPACE, Net, condition, eventually, items, secs};

/// The sum over all agents of the series that start like this.
fn total(lab: &Lab, series: &str) -> f64 {
    let scrapes = lab.nodes().into_iter().map(|node| node.sh("curl -s --max-time 5 127.0.0.1:9758/metrics").ok());
    let value = |line: &str| line.strip_prefix(series)?.rsplit(' ').next()?.parse::<f64>().ok();
    scrapes.collect::<String>().lines().filter_map(value).sum()
}

/// Waits until the command and the metrics both give this use of the plane `watched`, and returns its addresses.
#[track_caller]
fn await_use(lab: &Lab, held: u32, kept: u32) -> Value {
    let series = |state| format!(r#"belay_pool_addresses{{plane="watched",pool="192.168.53.0/30",state="{state}"}}"#);
    eventually(&format!("{held} addresses are held and {kept} kept"), secs(120), || {
        std::thread::sleep(secs(1));
        let mut claims = lab.operator("planes watched -o json").json()["planes"][0]["pools"][0]["claims"].take();
        let listed = ["held", "kept", "free"].map(|key| claims[key].as_f64().unwrap());
        let summed = ["held", "kept"].map(|state| total(lab, &series(state)));
        let is_right = listed == [held, kept, 2 - held - kept].map(f64::from) && summed == listed[..2];
        if is_right { Ok(claims["addresses"].take()) } else { Err((claims, summed)) }
    })
}

#[test]
fn the_command_and_the_metrics_agree_on_a_pool_as_it_fills_and_empties() {
    let lab = Lab::take(spec());
    let (db, late) = (Tenant::new(&lab, "pool-db"), Tenant::new(&lab, "pool-late"));
    let table = start_set(&db, "watched", &["n1", "n2"]);
    let held = await_use(&lab, 2, 0);
    let second = items(&held).iter().find(|row| row["pod"] == "train-1").unwrap();
    assert_eq!((&second["address"], &second["node"]), (&json!(addresses(nic(&table, 1, "watched"))[0]), &json!("n2")));
    assert_eq!(total(&lab, r#"belay_pool_size{plane="watched""#), 3.0 * 2.0);
    // An agent's credentials may not read the ConfigMap.
    let shown = lab.belay("n3", &["planes"]).ok();
    assert!(shown.contains("StatefulSet pool-db/train (2)") && shown.contains("3/3       n1, n2, n3"), "{shown}");

    // No node can take the replacement, so its rank stays absent.
    let nowhere = json!({"nodeName": null, "nodeSelector": {"rack": "none"}});
    let set = lab.patch(Kind::STATEFUL_SET, &db.at("train"), &json!({"spec": {"template": {"spec": nowhere}}}));
    eventually("the set's controller has seen that", secs(60), || {
        lab.get(Kind::STATEFUL_SET, &db.at("train")).unwrap()["status"]["observedGeneration"]
            == set["metadata"]["generation"]
    });
    replace(&db, &["train-1"], || lab.delete(Kind::POD, &db.at("train-1")));
    await_use(&lab, 1, 1);
    let refusals = total(&lab, r#"belay_pool_refusals_total{plane="watched"}"#);
    start(&late, &["n3"], "--plane watched", &json!({}));
    late.await_log("p0", "is full");
    assert!(total(&lab, r#"belay_pool_refusals_total{plane="watched"}"#) > refusals);
    late.remove("p0");

    lab.patch(Kind::STATEFUL_SET, &db.at("train"), &json!({"spec": {"replicas": 1}}));
    await_use(&lab, 1, 0);
}

#[test]
#[ignore = "slow: run by make test-long"]
fn the_address_that_a_rank_leaves_in_another_rack_does_not_count() {
    let lab = Lab::take(spec());
    let db = Tenant::new(&lab, "pool-moves");
    let used = |pool: &str| total(&lab, &format!(r#"belay_pool_addresses{{plane="racks",pool="{pool}""#));
    start_set(&db, "racks", &["n1"]);
    place_next(&db, "n3");
    replace(&db, &["train-0"], || lab.delete(Kind::POD, &db.at("train-0")));
    db.table("train-0");
    eventually("only rack b has an address in use", secs(120), || {
        ["10.1.0.0/24", "fd00:a::/64", "10.2.0.0/24", "fd00:b::/64"].map(used) == [0.0, 0.0, 1.0, 1.0]
    });
    let listed = lab.operator("planes racks -o json").json();
    let used = items(&listed["planes"][0]["pools"]).iter().map(|pool| items(&pool["claims"]["addresses"]).len());
    assert_eq!(Vec::from_iter(used), [0, 0, 1, 1]);
}

#[test]
#[ignore = "slow: run by make test-long"]
fn a_node_that_no_pool_selects_is_avoided_and_named_and_a_restart_reports_no_such_fault() {
    let lab = Lab::take(spec());
    let tenant = Tenant::new(&lab, "no-pool");
    let put_in_rack = |rack: Value| lab.patch(Kind::NODE, "n2", &json!({"metadata": {"labels": {"rack": rack}}}));
    let link = || lab.operator("planes racks -o json").json()["planes"][0]["links"][1].take();
    await_label(&lab, "n2", "racks", "up");
    let nodes = lab.watch(Kind::NODE, "");
    let agent = lab.belay_pod("n2").unwrap();
    lab.delete(Kind::POD, &format!("{NAMESPACE}/{}", agent["metadata"]["name"].as_str().unwrap()));
    lab.await_rollout();
    assert_eq!(nodes.first(|node| condition(node, "belay.dev/Plane-racks").unwrap()["status"] != "True"), None);

    put_in_rack(Value::Null);
    await_label(&lab, "n2", "racks", "down");
    assert_eq!((&link()["state"], &link()["avoided"]), (&json!("unselected"), &json!(true)));
    assert_eq!(total(&lab, r#"belay_condition{type="Plane-racks"}"#), 2.0);
    tenant.create(&service());
    tenant.create(&with(bare_pod("p1", "--plane racks --no-barrier"), json!({"spec": {"nodeName": "n2"}})));
    tenant
        .await_log("p1", "node n2: plane racks: none of its pools selects this node; give the Node the labels of one");

    put_in_rack(json!("a"));
    tenant.table("p1");
    await_label(&lab, "n2", "racks", "up");
    lab.set_carrier("n2", Net::Data, false);
    eventually("the command names the link", secs(30), || link()["state"] == "down");
    assert!(lab.operator("planes").ok().contains("n2: parent eth1 has no carrier"));
    lab.set_carrier("n2", Net::Data, true);
    eventually("the link is back", secs(120), || link()["state"] == "up" && link()["avoided"] == false);
}
