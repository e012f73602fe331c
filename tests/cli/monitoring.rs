//! The alert rules and the dashboard, against promtool and the metrics that the agent exports.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::formats::STATUS;
use crate::{repo, succeed, tool};

fn read(path: &str) -> String {
    fs::read_to_string(repo(path)).unwrap()
}

/// The words in `text` that begin with `belay_`.
fn metrics_in(text: &str) -> BTreeSet<&str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| word.starts_with("belay_")).collect()
}

fn scrape() -> String {
    belay::status::metrics::render(&serde_json::from_str(STATUS).unwrap())
}

#[test]
fn a_scrape_shows_the_status_and_names_no_tenant() {
    let scrape = scrape();
    for line in [
        "belay_armed 0.0",
        "belay_unarmed{reason=\"NoGuardian\"} 1.0",
        "belay_guardians_answering 1.0",
        "belay_guardians_needed 2.0",
        "belay_guardian_round_trip_seconds{guardian=\"n2\"} 0.0005",
        "belay_last_fence_timestamp_seconds 1767323045.0",
        "belay_condition{type=\"Heartbeat\"} 0.0",
        "belay_groups_waiting 1.0",
        "belay_events_total{reason=\"Fenced\"} 0",
        "belay_packets_refused_total{reason=\"unknown_version\"} 2",
    ] {
        assert!(scrape.lines().any(|it| it == line), "{line} is not in\n{scrape}");
    }
    assert!(!scrape.contains("tenant") && !scrape.contains("train"));
}

#[test]
fn the_alerts_the_dashboard_and_the_manual_use_only_metrics_that_are_exported() {
    let samples: String = scrape().split_inclusive('\n').filter(|line| !line.starts_with('#')).collect();
    let exported = metrics_in(&samples);
    for file in ["daemonset/monitoring/alerts.yaml", "daemonset/monitoring/dashboard.json"] {
        let text = read(file);
        let used = metrics_in(&text);
        assert!(used.len() > 10 && used.is_subset(&exported), "{file}: {:?}", used.difference(&exported));
    }
    assert_eq!(metrics_in(&read("docs/monitoring.md")), exported);
}

#[test]
fn every_alert_is_documented_and_passes_a_rule_test() {
    let (rules, tests) = (repo("daemonset/monitoring/alerts.yaml"), "daemonset/monitoring/alerts.test.yaml");
    let promtool = tool("promtool");
    succeed(Command::new(&promtool).args(["check", "rules"]).arg(&rules));
    succeed(Command::new(&promtool).args(["test", "rules"]).arg(repo(tests)));
    for alert in fs::read_to_string(rules).unwrap().lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(read(tests).contains(&format!("alertname=\"{alert}\"")), "{alert} fires in no test");
        assert!(read("docs/monitoring.md").contains(&format!("`{alert}`")), "{alert} is not documented");
    }
}

#[test]
fn every_query_of_the_dashboard_is_valid_promql() {
    let dashboard: Value = serde_json::from_str(&read("daemonset/monitoring/dashboard.json")).unwrap();
    let targets = dashboard["panels"].as_array().unwrap().iter().flat_map(|it| it["targets"].as_array().unwrap());
    let rule = |(index, target): (usize, &Value)| {
        let query = target["expr"].as_str().unwrap().replace("$__rate_interval", "5m").replace("$__range", "1h");
        json!({"record": format!("panel{index}"), "expr": query})
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    let rules: Vec<_> = targets.enumerate().map(rule).collect();
    fs::write(&file, json!({"groups": [{"name": "dashboard", "rules": rules}]}).to_string()).unwrap();
    succeed(Command::new(tool("promtool")).args(["check", "rules"]).arg(file.path()));
}
