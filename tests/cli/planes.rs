//! `belay planes`, against a mock of the API server.

use std::collections::BTreeMap;
use std::process::Output;
use std::time::{Duration, SystemTime};

use axum::extract::Query;
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use serde_json::{Value, json};

use crate::{belay, serve_api, text};

const CONFIG: &str = r#"
podCIDRs: [10.244.0.0/16]
planes:
  - name: storage
    mode: macvlan
    parent: eth2
    addresses: claimed
    pools:
      - {nodeSelector: {rack: a}, subnet: 10.1.0.0/28, gateway: 10.1.0.1, exclude: [10.1.0.14]}
      - {nodeSelector: {rack: b}, subnet: 10.2.0.0/28, gateway: 10.2.0.1}
  - {name: six, mode: macvlan, parent: eth1, subnet: "fd00:20::/48"}
  - {name: fast, mode: adopt}
"#;

fn node(name: &str, label: &str, (status, reason, message): (&str, &str, &str)) -> Value {
    let conditions = json!([
        {"type": "belay.dev/Plane-storage", "status": status, "reason": reason, "message": message},
        {"type": "belay.dev/Plane-six", "status": "True", "reason": "LinkUp", "message": "eth1 is up"},
    ]);
    let metadata = json!({"name": name, "uid": name, "labels": {"belay.dev/plane-storage": label}});
    json!({"metadata": metadata, "status": {"conditions": conditions}})
}

fn lease(name: &str, age: u64) -> Value {
    let record = json!({
        "protocol": 1, "counter": 1, "node": name, "nodeUID": name, "bootID": "b", "state": "Unarmed", "epoch": 1,
        "timing": {"permitMs": 3000, "watchdogMs": 1000, "heartbeatMs": 100}, "addresses": [], "guardians": [],
    });
    let renewed = humantime::format_rfc3339_micros(SystemTime::now() - Duration::from_secs(age)).to_string();
    json!({
        "metadata": {"name": name, "annotations": {"belay.dev/record": record.to_string()}},
        "spec": {"renewTime": renewed},
    })
}

/// `node` holds it, unless that is empty.
fn claim(address: &str, (kind, name, index): (&str, &str, u32), serial: u32, node: &str) -> Value {
    let holder = json!({"node": node, "bootID": "b", "pod": format!("{name}-{index}"), "uid": "u", "sandbox": "s"});
    let spec = json!({
        "version": 1, "address": address, "plane": "storage", "serial": serial, "releasedAt": 1,
        "member": {"namespace": "ml", "kind": kind, "name": name, "index": index},
        "holder": (!node.is_empty()).then_some(holder),
    });
    json!({"metadata": {"name": address}, "spec": spec})
}

fn list(items: Vec<Value>) -> Json<Value> {
    Json(json!({"metadata": {}, "items": items}))
}

/// The StatefulSet `db` has three replicas, `secret` may not be read, and all others are gone.
async fn owner(Query(query): Query<BTreeMap<String, String>>) -> (StatusCode, Json<Value>) {
    let db = json!({"metadata": {"name": "db"}, "spec": {"replicas": 3}});
    match query["fieldSelector"].as_str() {
        "metadata.name=db" => (StatusCode::OK, list(vec![db])),
        "metadata.name=secret" => (StatusCode::FORBIDDEN, Json(json!({"code": 403, "message": "forbidden"}))),
        _ => (StatusCode::OK, list(vec![])),
    }
}

fn planes(config: &str, words: &str) -> Output {
    let up = ("True", "LinkUp", "eth2 is up");
    let nodes = vec![
        node("n1", "up", up),
        node("n2", "down", ("False", "LinkDown", "plane storage: parent eth2 has no carrier")),
        node("n3", "down", up),
        node("n4", "down", ("False", "NoPool", "plane storage: none of its pools selects this node")),
        node("n5", "up", up),
    ];
    let leases = vec![lease("n1", 0), lease("n2", 0), lease("n3", 0), lease("n4", 0), lease("n5", 600)];
    let set = |name, index| ("StatefulSet", name, index);
    let claims = vec![
        claim("10.1.0.10", set("db", 0), 1, "n1"),
        claim("10.1.0.2", set("db", 1), 1, ""),
        // Free: a rank that has moved to the other rack, one that was scaled away, and a set that is gone.
        claim("10.1.0.3", set("db", 2), 1, ""),
        claim("10.1.0.4", set("db", 3), 1, ""),
        claim("10.1.0.5", set("old", 0), 1, ""),
        // So is one that a set which is gone held on a Node that has been deleted.
        claim("10.1.0.8", set("old", 1), 1, "deleted"),
        claim("10.1.0.6", set("secret", 0), 1, ""),
        json!({"metadata": {"name": "10.1.0.7"}, "spec": {"version": 2}}),
        claim("10.1.0.14", ("Job", "early", 0), 1, "n1"),
        claim("10.2.0.2", set("db", 2), 2, "n3"),
    ];
    let map = Json(json!({"metadata": {}, "data": {"config.yaml": config}}));
    let routes = Router::new()
        .route("/api/v1/nodes", get(list(nodes)))
        .route("/api/v1/namespaces/belay-system/configmaps/belay-config", get(map))
        .route("/apis/coordination.k8s.io/v1/namespaces/belay-system/leases", get(list(leases)))
        .route("/apis/belay.dev/v1/addressclaims", get(list(claims)))
        .route("/apis/apps/v1/namespaces/ml/statefulsets", get(owner));
    let (_server, dir) = serve_api(routes);
    std::fs::write(dir.path().join("file"), CONFIG).unwrap();
    belay(&format!("planes --kubeconfig kubeconfig {words}")).current_dir(&dir).output().unwrap()
}

#[test]
fn the_overview_gives_each_pools_use_and_holders_and_says_why_a_link_is_not_up() {
    let expected = "\
PLANE    POOL          NODES   SIZE    HELD  KEPT  FREE  HOLDERS
storage  10.1.0.0/28   rack=a  12      2     2     8     StatefulSet ml/db (2), StatefulSet ml/secret (1), unreadable claims (1)
storage  10.2.0.0/28   rack=b  13      1     0     12    StatefulSet ml/db (1)
six      fd00:20::/48  all     1.2e24  -     -     -     (derived addresses)

PLANE    MODE     LINKS UP  ON
storage  macvlan  2/5       n1, n3
six      macvlan  4/5       n1, n2, n3, n4
fast     adopt    -         -

Plane storage:
  n5: its agent is silent or stopped; see `belay nodes`
  n3: its link is back, and has to stay up for a while
  n4: none of its pools selects this node
  n2: parent eth2 has no carrier
Plane six:
  n5: its agent is silent or stopped; see `belay nodes`

Held, and in no pool of the config:
PLANE    ADDRESS    STATE  HOLDER               POD      NODE
storage  10.1.0.14  held   Job ml/early rank 0  early-0  n1

Warning: cannot read StatefulSet ml/secret: forbidden (HTTP 403); its addresses count as kept
";
    for output in [planes(CONFIG, ""), planes("", "--config file")] {
        assert_eq!((text(&output.stdout), text(&output.stderr)), (expected, ""));
    }
}

#[test]
fn a_plane_that_is_named_has_a_row_for_each_address_and_each_node() {
    let output = planes(CONFIG, "storage");
    let shown = text(&output.stdout);
    let addresses = "\
PLANE    ADDRESS    STATE       HOLDER                        POD   NODE
storage  10.1.0.2   kept        StatefulSet ml/db rank 1      -     -
storage  10.1.0.6   kept        StatefulSet ml/secret rank 0  -     -
-        10.1.0.7   unreadable  -                             -     -
storage  10.1.0.10  held        StatefulSet ml/db rank 0      db-0  n1
storage  10.2.0.2   held        StatefulSet ml/db rank 2      db-2  n3
";
    let links = "\
storage  n1    up          no       eth2 is up
storage  n2    down        yes      parent eth2 has no carrier
storage  n3    up          yes      its link is back, and has to stay up for a while
storage  n4    unselected  yes      none of its pools selects this node
storage  n5    unknown     no       its agent is silent or stopped; see `belay nodes`
";
    assert!(shown.contains(addresses) && shown.contains(links) && !shown.contains("six"), "{shown}");
}

#[test]
fn the_json_has_the_documented_fields() {
    let listed: Value = serde_json::from_slice(&planes(CONFIG, "-o json").stdout).unwrap();
    let member = json!({"namespace": "ml", "kind": "StatefulSet", "name": "db", "replica": 0, "index": 2});
    let address = json!({"address": "10.2.0.2", "state": "held", "plane": "storage", "member": member, "pod": "db-2", "node": "n3"});
    let claims = json!({"held": 1, "kept": 0, "free": 12, "addresses": [address]});
    let storage = &listed["planes"][0];
    assert_eq!(
        storage["pools"][1],
        json!({"range": "10.2.0.0/28", "nodeSelector": {"rack": "b"}, "size": 13, "claims": claims})
    );
    assert_eq!(storage["links"][0], json!({"node": "n1", "state": "up", "avoided": false, "message": "eth2 is up"}));
    assert_eq!(listed["planes"][2], json!({"name": "fast", "mode": "adopt", "pools": [], "links": []}));
    assert_eq!((&listed["version"], &listed["outside"][0]["pod"]), (&json!(1), &json!("early-0")));
}

#[test]
fn a_wrong_name_or_config_is_an_error_and_no_plane_is_none() {
    for (config, words, cause) in [
        (CONFIG, "data", "there is no plane data; the config has storage, six, fast"),
        ("plains: []", "", "invalid config in the ConfigMap belay-config"),
        (CONFIG, "--config absent", "cannot read the config absent"),
    ] {
        let output = planes(config, words);
        assert!(output.status.code() == Some(1) && text(&output.stderr).contains(cause), "{output:?}");
    }
    assert!(text(&planes("", "").stdout).starts_with("The config has no planes.\n"));
}
