use std::sync::Arc;

use serde_json::{Value, json};

use super::*;
use crate::cluster::conditions::Condition;
use crate::protocol::ids::Version;
use crate::protocol::node::Node;
use crate::protocol::record::Lease;
use crate::protocol::time::Timing;

pub const NOW: SystemTime = SystemTime::UNIX_EPOCH;

/// A healthy armed node, but for what `changes` puts in its record.
pub fn member(name: &str, guardians: &[&str], changes: Value) -> ListedNode {
    let guardians: Vec<_> = guardians.iter().map(|name| json!({"name": name, "uid": name, "addresses": []})).collect();
    let mut record = json!({
        "protocol": 1, "counter": 1, "node": name, "nodeUID": name, "bootID": "b1", "state": "Armed", "epoch": 1,
        "timing": Timing::FAST, "addresses": [], "guardians": guardians,
    });
    record.as_object_mut().unwrap().extend(changes.as_object().cloned().unwrap_or_default());
    let version = Version { uid: name.into(), revision: "1".into() };
    let node = Node {
        name: name.into(),
        uid: name.into(),
        version: version.clone(),
        kubelet_boot: Some("b1".into()),
        agent_boot: Some("b1".into()),
        ready: true,
        runtime_down: false,
        control_plane: false,
        zone: None,
        addresses: vec![],
        mode: None,
        enabled: None,
        disarmed_until: None,
        fence_request: None,
        says_fenced: false,
        taint: Taint::Absent,
        no_schedule: None,
        power: Default::default(),
        pod_capacity: 0,
    };
    let lease = Lease { version, record: Some(Arc::new(serde_json::from_value(record).unwrap())) };
    ListedNode { node, conditions: vec![], pod_cidrs: vec![], lease: Some(lease), renewed: Some(NOW) }
}

/// The verdict on a ward of `b`, `c` and `d`, after `spoil` has had the four of them.
fn verdict(changes: Value, spoil: impl Fn(&mut Vec<ListedNode>)) -> String {
    let mut members = vec![member("a", &["b", "c", "d"], changes)];
    members.extend(["b", "c", "d"].map(|name| member(name, &["a"], Value::Null)));
    spoil(&mut members);
    let row = Fleet::of(&members, NOW).nodes.remove(0);
    format!("{:?} {:?} {}", row.agent, row.failover, row.why.map(|why| why.reason).unwrap_or_default())
}

pub fn fenced(outcome: Option<&str>) -> Value {
    let fence =
        json!({"bootID": "b1", "at": "2026-01-02T03:04:05Z", "prover": "b", "attested": ["b"], "outcome": outcome});
    json!({"state": "Fenced", "fence": fence})
}

#[test]
fn a_node_is_blocked_once_too_few_guardians_are_left_for_a_proof() {
    let losses: [fn(&mut ListedNode); 6] = [
        |it| it.renewed = Some(NOW - SILENT_AFTER),
        |it| it.lease = None,
        |it| it.node.uid = "replaced".into(),
        |it| it.conditions = vec![Condition::new("Heartbeat", false, "NoKeeper", "")],
        |it| *it = member(it.node.name.as_str(), &[], fenced(None)),
        |it| {
            *it = member(it.node.name.as_str(), &[], json!({"state": "Unarmed", "why": UnarmedReason::Stopping.why()}))
        },
    ];
    for lose in losses {
        assert_eq!(verdict(Value::Null, |all| lose(&mut all[1])), "Up Ready ");
        assert_eq!(verdict(Value::Null, |all| all[1..3].iter_mut().for_each(lose)), "Up Blocked TooFewGuardians");
    }
    assert_eq!(verdict(Value::Null, |all| all.truncate(2)), "Up Blocked TooFewGuardians");
}

#[test]
fn a_silent_armed_node_can_still_be_failed_over_and_a_clock_ahead_is_not_silence() {
    assert_eq!(verdict(Value::Null, |all| all[0].renewed = Some(NOW - SILENT_AFTER)), "Silent Ready ");
    assert_eq!(verdict(Value::Null, |all| all[0].renewed = Some(NOW + SILENT_AFTER)), "Up Ready ");
}

#[test]
fn each_other_obstacle_is_named() {
    let unarmed = json!({"state": "Unarmed", "why": UnarmedReason::NotAnnotated.why()});
    assert_eq!(verdict(unarmed, |_| {}), "Up Blocked NotAnnotated");
    assert_eq!(verdict(Value::Null, |all| all[0].lease = None), "None Blocked NoAgent");
    assert_eq!(verdict(json!({"nodeUID": "earlier"}), |_| {}), "None Blocked NoAgent");
    assert_eq!(
        verdict(Value::Null, |all| all[0].lease.as_mut().unwrap().record = None),
        "Unknown Blocked UnknownLease"
    );
    assert_eq!(verdict(Value::Null, |all| all[0].node.taint = Taint::Foreign), "Up Blocked ForeignTaint");
    assert_eq!(verdict(Value::Null, |all| all[0].node.kubelet_boot = Some("b2".into())), "Up Blocked Rebooted");
}

#[test]
fn a_node_that_has_withdrawn_is_unarmed_whatever_its_lease_says() {
    for changes in [Value::Null, fenced(None), fenced(Some("Superseded"))] {
        let mut node = member("a", &[], changes);
        node.node.agent_boot = node.node.agent_boot.map(|boot| boot.withdrawn());
        let row = Fleet::of(&[node], NOW).nodes.remove(0);
        assert_eq!(
            (row.fencing, row.failover, row.on_isolation),
            (Some(FencingState::Unarmed), Failover::Blocked, None)
        );
        assert_eq!(row.why.unwrap().reason, "Withdrawn");
    }
}

#[test]
fn a_fence_is_underway_until_its_outcome_and_done_until_the_node_rejoins() {
    let taint = |all: &mut Vec<ListedNode>| all[0].node.taint = Taint::Ours("b1".into());
    assert_eq!(verdict(fenced(None), taint), "Silent Underway Fenced");
    assert_eq!(verdict(fenced(Some("FailedOver")), taint), "Silent Done Fenced");
    assert_eq!(verdict(fenced(Some("FailedOver")), |_| {}), "Silent Blocked Fenced");
    let rejoining = json!({"state": "Unarmed", "why": UnarmedReason::Rejoining("it is Ready".into()).why()});
    assert_eq!(verdict(rejoining, taint), "Up Done Rejoining");
}

#[test]
fn the_json_of_version_1_stays_as_it_is() {
    let fleet = Fleet::of(&[member("a", &["b"], fenced(None))], NOW);
    let expected = json!({"version": 1, "nodes": [{
        "name": "a", "ready": true, "agent": "silent", "fencing": "fenced", "onIsolation": null,
        "guardians": [{"name": "b", "up": false}], "guardiansNeeded": 1,
        "lastFence": {"bootID": "b1", "at": "2026-01-02T03:04:05Z", "prover": "b", "attested": ["b"]},
        "lastReset": null, "failover": "underway",
        "why": {"reason": "Fenced", "message": "proven down; the guardians taint it and delete its pods"},
    }]});
    assert_eq!(json!(fleet), expected);

    let seals = json!({"action": "seal", "why": "it can"});
    assert_eq!(
        json!(Fleet::of(&[member("a", &[], json!({"onIsolation": seals}))], NOW))["nodes"][0]["onIsolation"],
        seals
    );
}
