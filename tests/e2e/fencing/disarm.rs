//! `belay disarm`, and what the commands say of a node before it is cut off.

use std::time::{Instant, SystemTime};

use serde_json::json;

use lab::{Kind, Output, Run, Signal, eventually, holds_for, items, secs, static_binary};

use super::rig::{CONFIG, LONG_ENOUGH, Rig, armed, assert_says};

const ALL: [&str; 3] = ["n1", "n2", "n3"];

/// Runs the shipped binary on `host`, as the cluster's administrator.
fn belay_on(host: &lab::Host, rig: &Rig, words: &str, input: &str) -> Output {
    let mut command = host.command(static_binary("belay").to_str().unwrap());
    command.args(words.split(' ')).arg("--kubeconfig").arg(rig.kubeconfig()).feed(input)
}

#[test]
fn disarmed_nodes_outlast_a_cut_of_every_network_and_arm_again_by_themselves() {
    let rig = armed("operations");
    let said = rig.operator("disarm --for 20s").ok();
    rig.cut_all(&ALL);
    let until = said.trim().strip_prefix("n1, n2, n3: disarmed until ").expect(&said);
    assert!(ALL.iter().all(|name| rig.record(name)["why"]["reason"] == "Paused"));
    holds_for("every node is on and unsealed", LONG_ENOUGH, || {
        ALL.iter().all(|name| rig.node(name).is_on() && !rig.node(name).is_sealed())
    });
    assert!(ALL.iter().all(|name| !rig.node(name).watchdog().running));
    rig.heal_all();

    eventually("a node arms", secs(90), || ALL.iter().any(|name| rig.is_armed(name)));
    assert!(SystemTime::now() >= humantime::parse_rfc3339(until).unwrap(), "a node armed before {until}");
    rig.settle();
    rig.nothing_happens_for(secs(1));
    rig.operator("disarm --for 0s").ok();
}

#[test]
#[ignore = "slow: run by make test-long"]
fn disarm_names_a_node_whose_agent_hangs_and_ends_early_on_request() {
    let rig = armed("operations");
    let agent = rig.agent("n2");
    agent.signal(Signal::SIGSTOP);
    let partly = rig.operator("disarm --for 1h --timeout 8s n1 n2");
    agent.signal(Signal::SIGCONT);
    assert_eq!(partly.code, Some(1));
    assert_says(&partly.stdout, "n1: disarmed until");
    assert_says(&partly.stderr, "1 of 2 nodes may still be armed, so do not start the work:\n  n2: its agent");

    let said = rig.operator("disarm --for 2h n1 n2").ok();
    let until = said.trim().rsplit(' ').next().unwrap();
    ["n1", "n2"].iter().for_each(|name| assert_says(&rig.await_unarmed(name, "Paused"), until));
    assert!(rig.is_armed("n3"));
    assert_says(&rig.operator("disarm --for 0s").ok(), "2 of the nodes may arm again");
    rig.settle();
    rig.nothing_happens_for(secs(1));
}

/// An agent learns of the annotation by a watch, which does not pass the seal.
#[test]
#[ignore = "slow: run by make test-long"]
fn nodes_that_were_sealed_see_their_nodes_change_within_seconds_of_the_heal() {
    let rig = armed("operations");
    rig.cut_all(&ALL);
    eventually("every node is sealed", secs(30), || ALL.iter().all(|name| rig.node(name).is_sealed()));
    rig.none_resets_for(secs(30));
    rig.heal_all();
    let healed = Instant::now();
    rig.operator("disarm --for 1m --timeout 8s").ok();
    eprintln!("disarmed {:.1?} after the heal", healed.elapsed());
    assert!(ALL.iter().all(|name| !rig.node(name).is_sealed()));
    rig.operator("disarm --for 0s").ok();
    rig.settle();
    rig.nothing_happens_for(secs(1));
}

#[test]
#[ignore = "slow: run by make test-long"]
fn status_nodes_and_check_say_whether_a_node_would_seal_and_why_not() {
    let rig = armed("operations");
    let await_all_say = |action: &str, why: &str| {
        let row = eventually(&format!("n1 would {action}"), secs(60), || {
            let rows = rig.operator("nodes n1 -o json").json();
            Some(items(&rows["nodes"])[0].clone()).filter(|row| row["onIsolation"]["action"] == action)
        });
        assert_says(row["onIsolation"]["why"].as_str().unwrap(), why);
        let check = belay_on(&rig.node("n1").host(), &rig, "check --config /dev/stdin", CONFIG).stdout;
        for said in [rig.operator("nodes n1").ok(), rig.belay("n1", &["status"]).ok(), check] {
            let line = said.lines().find(|line| line.contains(&format!("{action}s itself, because")));
            assert_says(line.expect(&said), why);
        }
    };
    await_all_say("seal", "no way out but its NICs");
    rig.node("n1").sh("mkdir /sys/class/infiniband/mlx5_0").ok();
    await_all_say("reset", "mlx5_0");
    rig.node("n1").sh("rmdir /sys/class/infiniband/mlx5_0").ok();
    await_all_say("seal", "no way out but its NICs");

    // It is never called, since its condition holds for no request.
    let webhook = json!({
        "name": "all.example.com", "sideEffects": "None", "admissionReviewVersions": ["v1"],
        "clientConfig": {"service": {"namespace": "default", "name": "absent"}},
        "rules": [{"operations": ["*"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*"]}],
        "matchConditions": [{"name": "never", "expression": "false"}],
    });
    let kind = Kind("/apis/admissionregistration.k8s.io/v1", "mutatingwebhookconfigurations");
    rig.create(kind, &json!({"metadata": {"name": "all"}, "webhooks": [webhook]}));
    let check = belay_on(&rig.node("n1").host(), &rig, "check --config /dev/stdin", CONFIG).stdout;
    rig.delete(kind, "all");
    assert_says(&check, "warn  isolation: a write of Belay's Leases needs an answer from the webhook all.example.com");
}
