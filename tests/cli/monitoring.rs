//! The alert rules and the dashboard, against the metrics that the agent and the power controller export.

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};

use crate::formats::STATUS;
use crate::repo;

fn read(path: &str) -> String {
    fs::read_to_string(repo(path)).unwrap()
}

/// The words in `text` that begin with `belay_`.
fn metrics_in(text: &str) -> BTreeSet<&str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| word.starts_with("belay_")).collect()
}

fn scrape() -> String {
    let mut status: Value = serde_json::from_str(STATUS).unwrap();
    status["onIsolation"] = json!({"action": "reset", "why": "a tenant has a volume on Fibre Channel"});
    status["sealed"] = true.into();
    let pool = json!({"range": "192.168.50.64/26", "size": 63, "held": 2, "kept": 1});
    status["planes"] = json!([{"name": "storage", "pools": [pool], "refusals": 4}]);
    let no_pool = json!({"type": "belay.dev/Plane-racks", "status": false, "reason": "NoPool", "message": ""});
    status["conditions"].as_array_mut().unwrap().push(no_pool);
    belay::status::metrics::render(&serde_json::from_value(status).unwrap())
}

#[test]
fn a_scrape_shows_the_status_and_names_no_tenant() {
    let scrape = scrape();
    for line in [
        "belay_armed 0.0",
        "belay_unarmed{reason=\"NoGuardian\"} 1.0",
        "belay_sealed 1.0",
        "belay_on_isolation{action=\"reset\"} 1.0",
        "belay_events_total{reason=\"Unsealed\"} 0",
        "belay_guardians_answering 1.0",
        "belay_guardians_needed 2.0",
        "belay_guardian_round_trip_seconds{guardian=\"n2\"} 0.0005",
        "belay_last_fence_timestamp_seconds 1767323045.0",
        "belay_condition{type=\"Heartbeat\"} 0.0",
        "belay_groups_waiting 1.0",
        "belay_events_total{reason=\"Fenced\"} 0",
        "belay_packets_refused_total{reason=\"unknown_version\"} 2",
        "belay_pool_size{plane=\"storage\",pool=\"192.168.50.64/26\"} 63.0",
        "belay_pool_addresses{plane=\"storage\",pool=\"192.168.50.64/26\",state=\"held\"} 2.0",
        "belay_pool_addresses{plane=\"storage\",pool=\"192.168.50.64/26\",state=\"kept\"} 1.0",
        "belay_pool_refusals_total{plane=\"storage\"} 4",
    ] {
        assert!(scrape.lines().any(|it| it == line), "{line} is not in\n{scrape}");
    }
    assert!(!scrape.contains("tenant") && !scrape.contains("train"));
    assert!(!scrape.contains("Plane-racks"), "a node that no pool selects would raise BelayConditionFalse");
}

#[test]
fn the_alerts_the_dashboard_and_the_manual_use_only_metrics_that_are_exported() {
    let mut leader = belay::power::metrics::Summary::default();
    leader.leads = true;
    let samples: String =
        (scrape() + &leader.render()).split_inclusive('\n').filter(|line| !line.starts_with('#')).collect();
    let exported = metrics_in(&samples);
    for file in ["daemonset/monitoring/alerts.yaml", "daemonset/monitoring/dashboard.json"] {
        let text = read(file);
        let used = metrics_in(&text);
        assert!(used.len() > 10 && used.is_subset(&exported), "{file}: {:?}", used.difference(&exported));
    }
    assert_eq!(metrics_in(&read("docs/monitoring.md")), exported);
}
