//! kube-fencing's annotations, and observe mode.

use std::time::Instant;

use serde_json::json;

use super::rig::{PAST_A_FENCE, Power, without_watchdog};
use crate::fencing::rig::{CONFIG, assert_says, text};
use lab::power::power_template;
use lab::{BUSYBOX, Kind, eventually, holds_for, secs};

fn rig(test: &str) -> (Power, String) {
    let power = without_watchdog("power-modes");
    let database = power.start_database(test, "n3");
    (power, database)
}

#[test]
#[ignore = "slow: run by make test-long"]
fn mode_none_on_the_template_runs_the_job_and_then_its_hook_and_fails_nothing_over() {
    let (power, database) = rig("none");
    let mut hook = power_template();
    hook["metadata"]["name"] = "report".into();
    let container = &mut hook["template"]["spec"]["containers"][0];
    (container["image"], container["command"]) =
        (BUSYBOX.into(), json!(["echo", "$(FENCING_NODE) at $(FENCING_ID) is off"]));
    power.put_template(&hook);
    power.change_template(|template| {
        template["metadata"]["annotations"] = json!({"fencing/mode": "none", "fencing/after-hook": "report"});
    });
    let nodes = power.watch(Kind::NODE, "");

    power.cut("n3");
    let wanted = format!("n3 at {} is off", power.bmc("n3").ip());
    eventually("the hook runs", secs(120), || {
        power.nodes().iter().any(|node| node.logs("belay-power_", "fence").contains(&wanted))
    });
    assert!(!power.node("n3").is_on());
    holds_for("the pod stays", secs(10), || power.get(Kind::POD, &database).unwrap()["spec"]["nodeName"] == "n3");
    assert_eq!(nodes.first(lab::is_tainted), None);
    let kinds = Vec::from_iter(power.jobs().iter().map(|job| text(&job["metadata"]["labels"]["fencing"])));
    assert_eq!((kinds, power.state("n3")), (vec!["fence".into(), "after-hook".into()], "fenced".into()));
    power.switch_on("n3");
    assert_eq!(power.told_off(), ["n3"]);
}

#[test]
#[ignore = "slow: run by make test-long"]
fn a_node_with_mode_flush_and_its_own_template_fails_over_after_its_timeout() {
    let (power, database) = rig("flush");
    let mut own = power_template();
    own["metadata"]["name"] = "rack-3".into();
    // The Node's annotations come first.
    own["metadata"]["annotations"] = json!({"fencing/mode": "none", "fencing/id": "wrong", "fencing/timeout": "1"});
    power.put_template(&own);
    power.change_template(|default| default["template"]["spec"]["containers"][0]["command"] = json!(["false"]));
    for (key, value) in [("fencing/template", "rack-3"), ("fencing/mode", "flush"), ("fencing/timeout", "20")] {
        power.annotate_node("n3", key, Some(value));
    }

    power.fails_over("n3", || {
        let cut = Instant::now();
        power.cut("n3");
        power.await_state("n3", "pending");
        power.await_event("n3", "PowerPending");
        power.await_counted("pending", 1);
        power.no_job_for(secs(30).saturating_sub(cut.elapsed()));
    });
    power.await_moved(&database, &["n3"]);
    assert_eq!(power.jobs().len(), 1);
}

#[test]
#[ignore = "slow: run by make test-long"]
fn mode_delete_is_refused_with_a_reason() {
    let (power, _) = rig("delete");
    power.annotate_node("n3", "fencing/mode", Some("delete"));
    let problem = eventually("the controller objects", secs(60), || {
        Some(text(&power.power_status("n3")["problem"]["message"])).filter(|message| !message.is_empty())
    });
    assert_says(&problem, "delete");
    assert_says(&power.operator("nodes").stdout, &problem);

    power.cut("n3");
    power.await_event_saying("n3", "PowerRefused", "delete");
    power.no_job_for(PAST_A_FENCE);
    assert!(power.get(Kind::NODE, "n3").is_some() && !power.is_tainted("n3"));
}

#[test]
#[ignore = "slow: run by make test-long"]
fn observe_mode_says_what_it_would_have_switched_off_and_runs_nothing() {
    let (power, _) = rig("observe");
    power.configure("fencing: {mode: observe, profile: fast}");
    power.settle();
    let nodes = power.watch(Kind::NODE, "");

    power.cut("n3");
    power.await_event("n3", "WouldSwitchOff");
    power.no_job_for(PAST_A_FENCE);
    assert_eq!(power.events("n3", "WouldSwitchOff").len(), 1);
    let marked = nodes.first(|node| {
        let taints = node["spec"].to_string();
        node["metadata"]["annotations"]["fencing/state"].is_string()
            || taints.contains("belay.dev")
            || taints.contains(lab::OUT_OF_SERVICE)
    });
    assert_eq!(marked, None);
    power.heal("n3");
    power.configure(CONFIG);
}
