//! The alert rules and the dashboard's queries, against promtool.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use lab::tools::fetch;
use lab::{Run, repo};

fn read(path: &str) -> String {
    fs::read_to_string(repo(path)).unwrap()
}

#[test]
fn every_alert_is_documented_and_passes_a_rule_test() {
    let (rules, tests) = (repo("daemonset/monitoring/alerts.yaml"), "daemonset/monitoring/alerts.test.yaml");
    let promtool = fetch("promtool");
    Command::new(&promtool).args(["check", "rules"]).arg(&rules).run().ok();
    Command::new(&promtool).args(["test", "rules"]).arg(repo(tests)).run().ok();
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
    Command::new(fetch("promtool")).args(["check", "rules"]).arg(file.path()).run().ok();
}
