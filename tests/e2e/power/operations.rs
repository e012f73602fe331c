//! The power controller as an operator meets it: from before its install, through a rollout, to its removal.

use serde_json::{Value, json};

use lab::power::POWER_NAMESPACE;
use lab::{BUSYBOX, Kind, Lab, NodeSpec, Spec, Watchdog, eventually, is_ready, repo, secs};

const CONFIG: &str = "fencing: {mode: taint}";

#[test]
#[ignore = "slow: run by make test-long"]
fn an_operator_installs_checks_upgrades_and_removes_power_fencing() {
    let trusted = || NodeSpec::default().label("node-restriction.kubernetes.io/belay-power", "");
    let bare = NodeSpec::default().watchdog(Watchdog::Missing);
    let lab =
        Lab::take(Spec::new("power-operations").node(1, trusted()).node(2, trusted()).node(3, bare).install(CONFIG));
    lab.discard();
    lab.annotate_node("n3", "fencing/enabled", Some("true"));
    lab.annotate_node("n3", "fencing/template", Some("ipmi"));
    await_saying(&lab, "check", 1, "FAIL  power: n3: no power controller leads");

    kubectl(&lab, &format!("apply -k {}", repo("daemonset/power").display()));
    await_saying(&lab, "check", 1, "FAIL  power: n3: there is no PodTemplate `ipmi`");
    set_template(&lab, "echo the BMC does not answer; exit 1");
    await_saying(&lab, "check", 0, "ok    watchdog: none is needed");
    await_saying(&lab, "nodes --strict n3", 0, "ipmi");
    eventually("n3 relies on power", secs(30), || lab.lease_record("n3").unwrap()["why"]["reason"] == "PowerOnly");

    rolls_out_on_two_nodes(&lab);
    a_failed_job_is_reported(&lab);
    disarm_outlasts_a_job(&lab);

    kubectl(&lab, "-n belay-power delete deployment belay-power --cascade=foreground");
    kubectl(&lab, "-n belay-power delete jobs --all --cascade=foreground");
    kubectl(&lab, "annotate nodes --all power.belay.dev/status- power.belay.dev/request- fencing/state-");
    kubectl(&lab, &format!("delete -k {} --ignore-not-found", repo("daemonset/power").display()));
    await_saying(&lab, "nodes --strict n3", 3, "ipmi (NoController)");
    await_saying(&lab, "nodes --strict n3", 3, "blocked (WatchdogMissing)");
    assert_eq!(lab.get(Kind::NODE, "n3").unwrap()["spec"]["taints"], Value::Null);
}

fn rolls_out_on_two_nodes(lab: &Lab) {
    let replicas = || lab.select(Kind::POD, POWER_NAMESPACE, "app.kubernetes.io/name=belay-power");
    kubectl(lab, "-n belay-power rollout status deployment/belay-power --timeout=2m");
    let old: Vec<_> = replicas().iter().map(|pod| pod["metadata"]["uid"].clone()).collect();
    kubectl(lab, "-n belay-power rollout restart deployment/belay-power");
    eventually("both replicas are replaced", secs(120), || {
        let mut ready = replicas();
        ready.retain(|pod| is_ready(pod) && pod["metadata"]["deletionTimestamp"].is_null());
        assert!(!ready.is_empty(), "no replica is ready");
        ready.iter().filter(|pod| !old.contains(&pod["metadata"]["uid"])).count() == 2
    });
    assert!(replicas().iter().all(|pod| pod["spec"]["nodeName"] != "n3"));
}

fn a_failed_job_is_reported(lab: &Lab) {
    let refused = lab.belay("n1", &["fence", "n3", "--yes"]);
    assert!(refused.stderr.contains("no agent may have a machine switched off"), "{refused:?}");
    assert!(lab.belay("n3", &["fence", "--yes"]).stderr.contains("`belay fence NAME` from another machine"));
    let failed = lab.operator("fence n3 --yes --timeout 1m");
    assert!(failed.code == Some(1) && failed.stderr.contains("attempt 1 has failed"), "{failed:?}");
    await_saying(lab, "nodes --strict n3", 0, "ipmi");
}

fn disarm_outlasts_a_job(lab: &Lab) {
    set_template(lab, "sleep 600");
    let running = || lab.select(Kind::POD, POWER_NAMESPACE, "power.belay.dev/node-uid").iter().any(is_ready);
    std::thread::scope(|scope| {
        let fence = scope.spawn(|| lab.operator("fence n3 --yes --timeout 1m"));
        eventually("the Job runs", secs(90), running);
        await_saying(lab, "nodes n3", 0, "ipmi (running)");
        lab.operator("disarm --for 10m n3").ok();
        assert!(!running() && lab.taint("n3", "power.belay.dev/fencing").is_none());
        let stopped = fence.join().unwrap();
        assert_eq!(stopped.code, Some(1), "{stopped:?}");
    });
    await_saying(lab, "nodes --strict n3", 3, "ipmi (Paused)");
    lab.operator("disarm --for 0s").ok();
}

fn set_template(lab: &Lab, script: &str) {
    let container = json!({"name": "fence", "image": BUSYBOX, "command": ["sh", "-c", script]});
    let spec = json!({"containers": [container], "terminationGracePeriodSeconds": 2});
    let template =
        json!({"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "ipmi"}, "template": {"spec": spec}});
    lab.apply(POWER_NAMESPACE, &template.to_string());
}

/// Runs `belay WORDS` with the credentials of the agent on n3.
#[track_caller]
fn await_saying(lab: &Lab, words: &str, code: i32, part: &str) {
    eventually(&format!("`belay {words}` says {part:?}"), secs(90), || {
        let output = lab.belay("n3", &Vec::from_iter(words.split(' ')));
        if output.code == Some(code) && output.stdout.contains(part) { Ok(()) } else { Err(output) }
    });
}

#[track_caller]
fn kubectl(lab: &Lab, words: &str) {
    lab.kubectl(&Vec::from_iter(words.split(' '))).ok();
}
