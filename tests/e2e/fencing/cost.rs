//! A Lease at rest, and an API server that is slow.

use serde_json::json;

use super::rig::{Rig, armed, assert_says, text};
use lab::{Kind, NAMESPACE, eventually, holds_for, items, secs};

fn lease_age(rig: &Rig, name: &str) -> f64 {
    rig.metric(name, "belay_lease_age_seconds ")
}

#[test]
#[ignore = "slow: run by make test-long"]
fn a_lease_rests_for_a_minute_and_its_node_is_still_up_and_can_be_fenced() {
    let rig = armed("rest");
    let renewed =
        |namespace: &str| text(&rig.get(Kind::LEASE, &format!("{namespace}/n1")).unwrap()["spec"]["renewTime"]);
    eventually("the Lease rests", secs(120), || lease_age(&rig, "n1") > 20.0);
    let (mut own, mut kubelets) = (vec![renewed(NAMESPACE)], vec![renewed("kube-node-lease")]);
    holds_for("every agent is up and ready", secs(110), || {
        own.push(renewed(NAMESPACE));
        kubelets.push(renewed("kube-node-lease"));
        let fleet = rig.operator("nodes -o json").json();
        items(&fleet["nodes"]).iter().all(|node| node["agent"] == "up") && rig.http("n1", "/readyz").contains("200 OK")
    });
    let [own, kubelets] = [own, kubelets].map(|seen| seen.windows(2).filter(|pair| pair[0] != pair[1]).count());
    assert!(own > 0 && own * 5 <= kubelets, "{own} writes beside the kubelet's {kubelets}");

    // The request outlasts the 70 s from the Lease that it first quotes.
    let refusal = rig.refuse("leases", "object.metadata.name == 'fence-budget.belay.dev'");
    eventually("the Lease is nearly a minute old", secs(150), || lease_age(&rig, "n1") > 54.0);
    std::thread::scope(|scope| {
        let fence = scope.spawn(|| rig.operator("fence n1 --yes --timeout 50s"));
        rig.none_resets_for(secs(25));
        rig.fails_over("n1", || drop(refusal));
        assert_says(&fence.join().unwrap().ok(), "n1 is tainted");
    });
}

#[test]
#[ignore = "slow: run by make test-long"]
fn a_taint_that_takes_the_api_server_8_s_succeeds() {
    let rig = armed("rest");
    let _webhook = rig.hold_up(json!({
        "timeoutSeconds": 8,
        "rules": [{"operations": ["UPDATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["nodes"]}],
        "matchConditions": [{"name": "agents", "expression": "request.userInfo.username.endsWith(':belay')"}],
    }));
    rig.fails_over("n2", || rig.node("n2").crash());
    let logs = ["n1", "n3"].map(|name| rig.node(name).belay_logs("agent")).concat();
    assert_says(&logs, "cannot change Node n2: the API server did not answer within 5s");
    rig.rejoin("n2");
    rig.delete(Kind::WEBHOOKS, "slow");
    assert!(rig.reset_nodes().is_empty());
}
