use serde_json::{Value, json};

use super::*;
use crate::cluster::conditions::Condition;
use crate::fencing::fleet::tests::{NOW, member, power_fence, powered};

const SPAN: Duration = Duration::from_secs(1800);
const UNTIL: &str = "1970-01-01T00:30:00Z";

/// An annotated node of this release that is unarmed for `reason`, but for what `changes` puts in its record.
fn node(reason: &str, message: &str, changes: Value) -> ListedNode {
    let mut record = json!({
        "state": "Unarmed", "why": {"reason": reason, "message": message},
        "onIsolation": {"action": "seal", "why": ""},
    });
    record.as_object_mut().unwrap().extend(changes.as_object().cloned().unwrap_or_default());
    let mut node = member("a", &[], record);
    node.node.disarmed_until = Some(NOW + SPAN);
    node
}

/// The obstacle after the command has seen these versions of the node, or nothing.
fn obstacle(versions: &[ListedNode]) -> String {
    let paused = PausedNode { name: "a".into(), until: UNTIL.into(), obstacle: None };
    let mut target = Target { paused, annotated: true, counter: None };
    let mut obstacles: Vec<_> = versions.iter().map(|node| target.review(Some(node), NOW)).collect();
    obstacles.pop().unwrap().unwrap_or_default()
}

fn changed(mut node: ListedNode, change: impl Fn(&mut ListedNode)) -> ListedNode {
    change(&mut node);
    node
}

#[test]
fn a_node_is_disarmed_once_its_lease_names_this_pause_and_its_condition_follows() {
    let paused = node("Paused", &format!("until {UNTIL}"), Value::Null);
    let armed = |it: &mut ListedNode| it.conditions = vec![Condition::new("Armed", true, "Armed", "")];
    assert_eq!(obstacle(std::slice::from_ref(&paused)), "");
    assert!(obstacle(&[changed(paused.clone(), armed)]).contains("not confirmed"));
    assert!(obstacle(&[node("Paused", "until 1970-01-01T00:00:01Z", Value::Null)]).contains("not confirmed"));
    assert!(obstacle(&[node("Paused", UNTIL, json!({"state": "Armed"}))]).contains("not confirmed"));
    assert!(obstacle(&[changed(paused.clone(), |it| it.node.disarmed_until = None)]).contains("someone else"));

    let no_agent = changed(paused, |it| it.lease = None);
    assert_eq!(obstacle(std::slice::from_ref(&no_agent)), "");
    assert!(obstacle(&[changed(no_agent, armed)]).contains("may still run"));
}

#[test]
fn another_reason_counts_only_if_the_node_cannot_arm_unaware() {
    let twice = |reason| [1, 2].map(|counter| node(reason, "", json!({"counter": counter})));
    for reason in ["Disabled", "NotAnnotated", "Stopping"] {
        assert_eq!(obstacle(&twice(reason)[..1]), "", "{reason}");
    }
    assert_ne!(obstacle(&twice("Rejoining")[..1]), "");
    assert_eq!(obstacle(&twice("Rejoining")), "");
    for reason in ["Starting", "NoGuardian", "Paused", "PowerOnly"] {
        assert_ne!(obstacle(&twice(reason)), "", "{reason}");
    }
    assert_eq!(obstacle(&[node("", "", json!({"state": "Fenced"}))]), "");
}

#[test]
fn a_node_is_not_disarmed_while_a_power_job_may_run() {
    let paused = node("Paused", &format!("until {UNTIL}"), Value::Null);
    let with = |status: Value| changed(paused.clone(), |it| it.node.power = powered("a", status.clone()).node.power);
    for phase in ["running", "failing", "off"] {
        let mut status = power_fence(phase);
        assert!(obstacle(&[with(status.clone())]).contains("Job fence-a"), "{phase}");
        status["fence"]["job"] = Value::Null;
        assert_eq!(obstacle(&[with(status)]), "", "{phase}");
    }
}

#[test]
fn a_silent_agent_and_one_of_the_last_release_are_named_as_such() {
    let silent = changed(node("", "", json!({"state": "Armed"})), |it| it.renewed = None);
    assert!(obstacle(std::slice::from_ref(&silent)).contains("silent"));
    let withdrawn = changed(silent, |it| it.node.agent_boot = it.node.agent_boot.take().map(|boot| boot.withdrawn()));
    assert_eq!(obstacle(&[withdrawn]), "");
    let old = |reason, state| node(reason, "", json!({"state": state, "onIsolation": null}));
    for node in [old("", "Armed"), old("NoGuardian", "Unarmed"), old("Stopping", "Unarmed"), old("", "Fenced")] {
        assert!(obstacle(&[node]).contains("fencing/enabled=false"));
    }
    assert_eq!(obstacle(&[old("Disabled", "Unarmed")]), "");
}

#[test]
fn the_pause_counts_from_the_later_clock_and_is_never_rounded_down() {
    let end = |renewed| end_of_pause(&changed(node("", "", Value::Null), |it| it.renewed = renewed), NOW, SPAN);
    assert_eq!(end(None), UNTIL);
    assert_eq!(end(Some(NOW - SPAN)), UNTIL);
    assert_eq!(end(Some(NOW + SPAN + Duration::from_millis(1))), "1970-01-01T01:00:01Z");
    assert_eq!(end(Some(NOW + Duration::from_secs(LAST_SECOND))), "9999-12-31T23:59:59Z");
}
