//! A node whose link on a plane is down: its label, the pods that avoid it, and what a group that is stuck there says.

use serde_json::{Value, json};

use crate::groups_lab::spec;
use crate::planes::start;
use crate::ranks::{PROGRAM, Ranks, plain};
use crate::workload::{Tenant, bare_pod, example, service, with};
use lab::{Kind, Lab, NAMESPACE, Net, eventually, holds_for, secs};

const BROKEN: &str = "node n2: plane data: parent eth1 has no carrier";

fn label(lab: &Lab, node: &str, plane: &str) -> Value {
    lab.get(Kind::NODE, node).unwrap()["metadata"]["labels"][format!("belay.dev/plane-{plane}")].take()
}

#[track_caller]
pub fn await_label(lab: &Lab, node: &str, plane: &str, value: impl Into<Value>) {
    let value = value.into();
    eventually(&format!("{node}'s label for {plane} is {value}"), secs(150), || label(lab, node, plane) == value);
}

#[track_caller]
fn await_groups(tenant: &Tenant, text: &str) {
    eventually(&format!("belay groups says {text:?}"), secs(30), || {
        let shown = tenant.groups("").ok();
        if shown.contains(text) { Ok(()) } else { Err(shown) }
    });
}

#[test]
fn new_groups_avoid_a_broken_link_and_those_that_cannot_name_it() {
    let lab = Lab::take(spec());
    let [pinned, selected] = ["pinned", "selected"].map(|name| Tenant::new(&lab, name));
    await_label(&lab, "n2", "data", "up");
    await_label(&lab, "n2", "orphan", "down");
    lab.set_carrier("n2", Net::Data, false);
    await_label(&lab, "n2", "data", "down");
    assert_eq!(["six", "fast"].map(|plane| label(&lab, "n2", plane)), [json!("up"), Value::Null]);

    let mut objects = plain("statefulset", PROGRAM);
    let on_n2 = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n2"]}]});
    let rather = json!({"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": on_n2}]});
    objects[0]["spec"]["template"]["spec"]["affinity"] = json!({"nodeAffinity": rather});
    let free = Ranks::start(&lab, "free", "--plane data", &objects);
    start(&pinned, &["n1", "n2"], "--plane data", &json!({}));
    let affinity = example("statefulset")[1]["spec"]["template"]["spec"]["affinity"].clone();
    let pod = |name, spec| with(bare_pod(name, "--plane data --size 2"), json!({"spec": spec}));
    let only_n2 = json!({"affinity": affinity, "nodeSelector": {"kubernetes.io/hostname": "n2"}});
    selected.create_all(&[service(), pod("p0", json!({"nodeName": "n1"})), pod("p1", only_n2)]);

    assert!(free.run(1, 3).iter().all(|pod| pod["spec"]["nodeName"] != "n2"));
    pinned.await_log("p1", BROKEN);
    pinned.await_log("p0", &format!("1 of 2; rank 1 held up on {BROKEN}"));
    await_groups(&pinned, &format!("rank 1 held up on {BROKEN}"));
    selected.await_log("p0", &format!("the scheduler avoids {BROKEN}"));
    await_groups(&selected, &format!("the scheduler avoids {BROKEN}"));

    lab.set_carrier("n2", Net::Data, true);
    pinned.group(&["p0", "p1"]);
    selected.group(&["p0", "p1"]);
    assert_eq!(label(&lab, "n2", "data"), "up");
    let annotated = || pinned.pod("p1")["metadata"]["annotations"].get("belay.dev/plane-problem").is_some();
    eventually("the pod no longer names a problem", secs(30), || !annotated());
}

#[test]
#[ignore = "slow: run by make test-long"]
fn the_label_outlasts_restarts_and_a_short_outage_ends_no_pod() {
    let lab = Lab::take(spec());
    let (tenant, stuck) = (Tenant::new(&lab, "short-outage"), Tenant::new(&lab, "all-stuck"));
    await_label(&lab, "n2", "data", "up");
    let only_n2 = json!({"spec": {"template": {"spec": {"nodeSelector": {"kubernetes.io/hostname": "n2"}}}}});
    let [service, set] = example("statefulset").try_into().unwrap();
    tenant.create_all(&[service, with(set, only_n2)]);
    let table = tenant.group(&["train-0", "train-1", "train-2"]);
    let nodes = lab.watch(Kind::NODE, "");

    lab.set_carrier("n2", Net::Data, false);
    holds_for("the label stays", secs(4), || label(&lab, "n2", "data") == "up");
    lab.node("n2").kubelet().stop();
    lab.node("n2").kubelet().start();
    holds_for("the label stays", secs(6), || label(&lab, "n2", "data") == "up");
    lab.set_carrier("n2", Net::Data, true);
    let agent = lab.belay_pod("n2").unwrap();
    lab.delete(Kind::POD, &format!("{NAMESPACE}/{}", agent["metadata"]["name"].as_str().unwrap()));
    lab.await_rollout();
    assert_eq!(tenant.group(&["train-0", "train-1", "train-2"]), table);
    let has_changed = |node: &Value| {
        let labels = &node["metadata"]["labels"];
        labels["belay.dev/plane-data"] != "up" || labels["belay.dev/plane-orphan"] != "down"
    };
    assert_eq!(nodes.first(has_changed), None);

    let edit = json!({"belay.dev/plane-data": null, "belay.dev/plane-orphan": "up", "belay.dev/plane-gone": "down"});
    lab.patch(Kind::NODE, "n2", &json!({"metadata": {"labels": edit}}));
    await_label(&lab, "n2", "data", "up");
    await_label(&lab, "n2", "orphan", "down");
    await_label(&lab, "n2", "gone", Value::Null);

    // No pod of this group gets as far as a record.
    lab.set_carrier("n2", Net::Data, false);
    start(&stuck, &["n2", "n2"], "--plane data", &json!({}));
    await_groups(&stuck, &format!("ranks 0-1 held up on {BROKEN}"));
    stuck.await_event("p0", "WaitingForPeers", BROKEN);
    await_label(&lab, "n2", "data", "down");
    lab.set_carrier("n2", Net::Data, true);
    stuck.group(&["p0", "p1"]);
    await_label(&lab, "n2", "data", "up");
}
