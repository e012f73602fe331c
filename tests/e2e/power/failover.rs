//! Nodes that only their BMC can prove to be down.

use std::time::SystemTime;

use serde_json::json;

use super::rig::{HOLD, PAST_A_FENCE, is_job_pod, node_of, pin, with_virtual_machine, without_watchdog};
use crate::fencing::rig::assert_says;
use crate::ranks::{PROGRAM, Ranks, plain};
use lab::power::POWER_NAMESPACE;
use lab::{Kind, eventually, holds_for, is_tainted, secs};

#[test]
fn a_node_with_no_watchdog_is_switched_off_and_only_then_tainted_and_later_rejoins() {
    let power = without_watchdog("power");
    let database = power.start_database("cut", "n3");
    power.kubectl(&["taint", "node", "n3", "example.com/gpu=a100:NoSchedule"]).ok();
    let theirs = power.taint("n3", "example.com/gpu");
    let (nodes, pods) = (power.watch(Kind::NODE, ""), power.watch(Kind::POD, POWER_NAMESPACE));

    power.fails_over("n3", || power.cut("n3"));
    let succeeded = pods.first(|pod| is_job_pod(pod) && pod["status"]["phase"] == "Succeeded");
    let tainted = nodes.first(is_tainted);
    assert!(succeeded.expect("a Job has succeeded") < tainted.unwrap());
    let [pod] = power.job_pods().try_into().unwrap();
    assert_ne!(node_of(&pod), "n3");
    assert_eq!(pod["metadata"]["annotations"]["fencing/node"], "n3");
    assert_eq!((power.told_off(), power.state("n3")), (vec!["n3".into()], "fenced".into()));
    assert_eq!(power.taint("n3", "example.com/gpu"), theirs);
    power.await_moved(&database, &["n3"]);
    ["PowerStarted", "SwitchedOff", "Fenced", "FailedOver"].iter().for_each(|reason| power.await_event("n3", reason));

    power.switch_on("n3");
    assert_eq!(power.taints("n3"), ["example.com/gpu"]);
    assert_eq!((power.told_off(), power.jobs().len()), (vec!["n3".into()], 1));
    power.kubectl(&["taint", "node", "n3", "example.com/gpu-"]).ok();
}

#[test]
#[ignore = "slow: run by make test-long"]
fn a_frozen_virtual_machine_fails_over_only_by_power_and_is_not_heard_when_it_is_thawed() {
    let power = with_virtual_machine();
    let (database, node) = (power.start_database("frozen", "n3"), power.node("n3"));
    // Without a template, this annotation would arm it.
    power.annotate_node("n3", "fencing/mode", Some("taint"));
    holds_for("n3 stays unarmed", secs(10), || power.record("n3")["why"]["reason"] == "PowerOnly");
    assert_eq!(node.watchdog().opens, 0);

    // While it cannot be switched off, its pod stays the only one.
    let first = power.await_pod(&database)["metadata"]["uid"].take();
    power.bmc("n3").fail();
    node.freeze();
    power.await_state("n3", "failed");
    let thawed = SystemTime::now();
    node.thaw();
    eventually("its pods go on", secs(30), || power.last_write("n3") > Some(thawed));
    power.await_back("n3");
    assert_eq!(power.await_pod(&database)["metadata"]["uid"], first);
    assert!(power.events("n3", "Fenced").is_empty());

    power.bmc("n3").mend();
    power.settle();
    power.fails_over("n3", || node.freeze());
    power.await_moved(&database, &["n3"]);
    let last = power.last_write("n3");
    node.thaw();
    holds_for("its pods are not heard again", secs(10), || power.last_write("n3") == last);
    power.switch_on("n3");
}

#[test]
#[ignore = "slow: run by make test-long"]
fn a_group_under_belay_run_restarts_after_a_power_fence() {
    let power = with_virtual_machine();
    let mut objects = plain("statefulset", PROGRAM);
    objects[0]["spec"]["template"]["spec"]["topologySpreadConstraints"] = json!([{
        "maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "DoNotSchedule",
        "nodeTaintsPolicy": "Honor", "labelSelector": {"matchLabels": {"app": "train"}},
    }]);
    let ranks = Ranks::start(&power, "power-run", "", &objects);
    let (lost, survivors): (Vec<_>, Vec<_>) = ranks.run(1, 3).into_iter().partition(|pod| node_of(pod) == "n3");
    assert_eq!(lost.len(), 1);

    power.fails_over("n3", || power.cut("n3"));
    assert!(ranks.run(2, 3).iter().all(|pod| node_of(pod) != "n3"));
    ranks.kept(&survivors);
    assert_eq!(power.told_off(), ["n3"]);
}

#[test]
#[ignore = "slow: run by make test-long"]
fn an_operator_has_a_healthy_node_switched_off() {
    let power = with_virtual_machine();
    power.operator("fence n3 --yes").ok();
    assert!(power.is_tainted("n3") && !power.node("n3").is_on());
    power.switch_on("n3");
    holds_for("the request is spent", PAST_A_FENCE, || power.told_off() == ["n3"] && power.jobs().len() == 1);
}

#[test]
#[ignore = "slow: run by make test-long"]
fn a_node_that_runs_on_after_its_job_has_succeeded_is_not_tainted() {
    let power = with_virtual_machine();
    let (database, (leader, other)) = (power.start_database("wrong-id", "n3"), power.leader_and_standby());
    let first = power.await_pod(&database)["metadata"]["uid"].take();
    power.change_template(|template| pin(template, leader));
    power.annotate_node("n3", "fencing/id", Some(&power.bmc(other).ip().to_string()));
    let nodes = power.watch(Kind::NODE, "");

    let said = power.operator("fence n3 --yes");
    assert_eq!(said.code, Some(1), "{said:?}");
    assert_says(&said.stderr, "fencing/id");
    holds_for("only the wrong machine is hit, and only once", PAST_A_FENCE, || power.told_off() == [other]);
    eventually("n3 takes pods again", secs(60), || power.taint("n3", HOLD).is_none());
    assert_eq!(nodes.first(|node| node["metadata"]["name"] == "n3" && is_tainted(node)), None);
    assert_eq!(power.await_pod(&database)["metadata"]["uid"], first);
}
