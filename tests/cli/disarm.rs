//! `belay disarm`, against a mock of a large cluster whose agents obey at once.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Output;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::routing::{get, patch};
use axum::{Json, Router};
use serde_json::{Value, json};

use crate::{belay, serve_api, text};

const UNTIL: &str = "belay.dev/disarmed-until";

#[derive(Default)]
struct Api {
    size: usize,
    /// Nodes whose agents are of the last release.
    old: BTreeSet<String>,
    /// Nodes whose next patch fails with this code.
    failing: BTreeMap<String, u16>,
    until: BTreeMap<String, Value>,
    lists: usize,
    patches: usize,
    in_flight: usize,
    most_in_flight: usize,
}

type Shared = Arc<Mutex<Api>>;

impl Api {
    fn node(&self, name: &str) -> Value {
        let annotations = self.until.get(name).map_or(json!({}), |until| json!({UNTIL: until}));
        json!({"metadata": {"name": name, "uid": name, "annotations": annotations}})
    }

    fn lease(&self, name: &str) -> Value {
        let mut record = json!({
            "protocol": 1, "counter": 1, "node": name, "nodeUID": name, "bootID": "b", "state": "Armed", "epoch": 1,
            "timing": {"permitMs": 3000, "watchdogMs": 1000, "heartbeatMs": 100}, "addresses": [], "guardians": [],
        });
        if !self.old.contains(name) {
            record["onIsolation"] = json!({"action": "seal", "why": ""});
            if let Some(until) = self.until.get(name) {
                (record["state"], record["why"]) = (json!("Unarmed"), json!({"reason": "Paused", "message": until}));
            }
        }
        let renewed = humantime::format_rfc3339_micros(std::time::SystemTime::now() - Duration::from_secs(5));
        json!({
            "metadata": {"name": name, "annotations": {"belay.dev/record": record.to_string()}},
            "spec": {"renewTime": renewed.to_string()},
        })
    }

    fn page(&mut self, query: &BTreeMap<String, String>, object: fn(&Self, &str) -> Value) -> Json<Value> {
        let number = |key: &str| query.get(key).map_or(0, |text| text.parse::<usize>().unwrap());
        let (start, end) = (number("continue"), self.size.min(number("continue") + number("limit")));
        self.lists += usize::from(start == 0);
        let items: Vec<_> = (start..end).map(|nth| object(self, &format!("n{nth}"))).collect();
        Json(json!({"metadata": {"continue": (end < self.size).then(|| end.to_string())}, "items": items}))
    }
}

async fn annotate(State(api): State<Shared>, Path(name): Path<String>, body: String) -> (StatusCode, Json<Value>) {
    {
        let mut api = api.lock().unwrap();
        (api.patches, api.in_flight) = (api.patches + 1, api.in_flight + 1);
        api.most_in_flight = api.most_in_flight.max(api.in_flight);
    }
    tokio::time::sleep(Duration::from_millis(1)).await;
    let mut api = api.lock().unwrap();
    api.in_flight -= 1;
    if let Some(code) = api.failing.remove(&name) {
        return (StatusCode::from_u16(code).unwrap(), Json(json!({"code": code, "message": "the mock refuses"})));
    }
    match serde_json::from_str::<Value>(&body).unwrap()["metadata"]["annotations"][UNTIL].take() {
        Value::Null => api.until.remove(&name),
        until => api.until.insert(name.clone(), until),
    };
    (StatusCode::OK, Json(api.node(&name)))
}

/// Runs `belay disarm WORDS` against `api`.
fn disarm(api: &Shared, words: &str) -> Output {
    let list = |object: fn(&Api, &str) -> Value| {
        get(async move |State(api): State<Shared>, Query(query)| api.lock().unwrap().page(&query, object))
    };
    let routes = Router::new()
        .route("/api/v1/nodes", list(Api::node))
        .route("/apis/coordination.k8s.io/v1/namespaces/belay-system/leases", list(Api::lease))
        .route("/api/v1/nodes/{name}", patch(annotate));
    let (_server, dir) = serve_api(routes.with_state(api.clone()));
    belay(&format!("disarm --kubeconfig kubeconfig {words}")).current_dir(&dir).output().unwrap()
}

fn cluster(size: usize) -> Shared {
    Arc::new(Mutex::new(Api { size, ..Api::default() }))
}

#[track_caller]
fn assert_ends(output: &Output, code: i32, words: &str) {
    let said = format!("{}{}", text(&output.stdout), text(&output.stderr));
    assert!(output.status.code() == Some(code) && said.contains(words), "{:?}: {said}", output.status);
}

#[test]
fn five_thousand_nodes_take_one_patch_each_and_two_lists() {
    let api = cluster(5000);
    assert_ends(&disarm(&api, "--for 30m"), 0, "4992 more: disarmed until 20");
    let api = api.lock().unwrap();
    assert_eq!((api.until.len(), api.patches, api.lists), (5000, 5000, 2 * 2));
    assert!((2..=16).contains(&api.most_in_flight), "{}", api.most_in_flight);
}

#[test]
fn a_later_call_replaces_the_time_and_zero_ends_it() {
    let api = cluster(3);
    let until = || api.lock().unwrap().until.clone();
    assert_ends(&disarm(&api, "--for 2h n0 n2"), 0, "n0, n2: disarmed until");
    let first = until();
    assert_ends(&disarm(&api, "--for 1h n2"), 0, "n2: disarmed until");
    assert!(until()["n0"] == first["n0"] && until()["n2"].as_str() < first["n2"].as_str() && until().len() == 2);
    assert_ends(&disarm(&api, "--for 0s"), 0, "2 of the nodes may arm again");
    assert!(until().is_empty());
}

#[test]
fn a_wrong_name_or_time_changes_nothing() {
    let api = cluster(3);
    assert_ends(&disarm(&api, "--for 30m n1 n7 n8"), 1, "there is no node n7, n8; nothing was done");
    for (words, said) in [("n1", "--for"), ("--for 30", "30m"), ("--for 2s", "under 10s"), ("--for 2d", "over 24h")] {
        assert_ends(&disarm(&api, words), 2, said);
    }
    assert_eq!(api.lock().unwrap().patches, 0);
}

#[test]
fn a_node_that_stays_armed_is_named_with_the_cause() {
    let api = cluster(3);
    api.lock().unwrap().old.insert("n1".into());
    let output = disarm(&api, "--for 30m --timeout 5s");
    assert_ends(
        &output,
        1,
        "1 of 3 nodes may still be armed, so do not start the work:\n  n1: its agent is of a release",
    );
    assert_ends(&output, 1, "n0, n2: disarmed until");
}

#[test]
fn a_failed_patch_is_repeated_and_a_refused_one_ends_the_command() {
    let api = cluster(3);
    api.lock().unwrap().failing.insert("n1".into(), 500);
    assert_ends(&disarm(&api, "--for 30m"), 0, "n0, n1, n2: disarmed until");
    api.lock().unwrap().failing.insert("n1".into(), 403);
    assert_ends(&disarm(&api, "--for 30m"), 1, "cannot change Node n1: the mock refuses (HTTP 403)");
}
