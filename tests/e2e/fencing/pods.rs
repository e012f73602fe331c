//! What becomes of each kind of pod on a fenced node.

use std::time::SystemTime;

use serde_json::{Value, json};

use super::rig::{Rig, armed, assert_says, text};
use lab::{
    BUSYBOX, Kind, NAMESPACE, OUT_OF_SERVICE, Watch, condition, eventually, has_taint, holds_for, is_ready, items, secs,
};

const HOLD: &str = "example.com/hold";

/// A pod's spec that prefers `node`.
fn sleeper(node: &str) -> Value {
    let here = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
    let preferred = json!({"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": here}]});
    json!({
        "affinity": {"nodeAffinity": preferred},
        "terminationGracePeriodSeconds": 1,
        "containers": [{"name": "main", "image": BUSYBOX, "command": ["sleep", "9999"]}],
    })
}

/// The Job fails unless its pod is taken for disrupted, with no exit code.
fn job(node: &str) -> Value {
    let mut spec = sleeper(node);
    spec["restartPolicy"] = "Never".into();
    let rules = json!([
        {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [0]}},
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
    ]);
    json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "train"}, "spec": {
        "backoffLimit": 0,
        "podFailurePolicy": {"rules": rules},
        "template": {"metadata": {"labels": {"app": "train"}}, "spec": spec},
    }})
}

fn stateful_set(node: &str) -> Value {
    let labels = json!({"app": "db"});
    json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "db"}, "spec": {
        "serviceName": "db",
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": sleeper(node)},
    }})
}

fn pod(name: &str, node: &str) -> Value {
    let mut spec = sleeper(node);
    spec["nodeName"] = node.into();
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": {"app": name}}, "spec": spec})
}

fn apply(rig: &Rig, namespace: &str, objects: &[Value]) {
    rig.apply(namespace, &json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string());
}

/// The ready pod of `app` that is on `node`, or that is elsewhere.
#[track_caller]
fn await_ready(rig: &Rig, namespace: &str, app: &str, node: &str, there: bool) -> Value {
    eventually(&format!("a pod of {app} is ready"), secs(120), || {
        let pods = rig.select(Kind::POD, namespace, &format!("app={app}"));
        pods.into_iter().find(|pod| is_ready(pod) && (pod["spec"]["nodeName"] == node) == there)
    })
}

fn is(pod: &Value, other: &Value) -> bool {
    pod["metadata"]["uid"] == other["metadata"]["uid"]
}

fn says_fenced(pod: &Value, kind: &str, status: &str) -> bool {
    condition(pod, kind).is_some_and(|it| it["status"] == status && it["reason"] == "NodeFenced")
}

fn is_terminating(pod: &Value) -> bool {
    pod["metadata"]["deletionTimestamp"].is_string()
}

/// When something happened. It also prints how long after the taint that was.
#[track_caller]
fn moment(nodes: &Watch, what: &str, watch: &Watch, wanted: impl Fn(&Value) -> bool) -> SystemTime {
    let taint = eventually("the taint", secs(60), || nodes.first(|node| has_taint(node, OUT_OF_SERVICE)));
    let at = eventually(what, secs(60), || watch.first(&wanted));
    let seconds = at.duration_since(taint).map_or_else(|early| -early.duration().as_secs_f64(), |it| it.as_secs_f64());
    println!("{seconds:+.3} s from the taint: {what}");
    at
}

#[test]
fn each_kind_of_pod_is_told_of_the_fence_and_ends_as_it_should() {
    let rig = armed("failover");
    let namespace = rig.namespace("kinds");
    let (mut tolerant, mut held) = (pod("tolerant", "n2"), pod("held", "n2"));
    tolerant["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
    held["metadata"]["finalizers"] = json!([HOLD]);
    let service = |app: &str| {
        let spec = json!({"selector": {"app": app}, "ports": [{"port": 80}]});
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": app}, "spec": spec})
    };
    apply(&rig, &namespace, &[job("n2"), stateful_set("n2"), tolerant, held, service("tolerant"), service("held")]);
    let old = ["train", "db", "tolerant", "held"].map(|app| await_ready(&rig, &namespace, app, "n2", true));
    let [train, db, tolerant, held] = &old;
    let (nodes, pods) = (rig.watch(Kind::NODE, ""), rig.watch(Kind::POD, &namespace));
    let is_endpoint = |slice: &Value| items(&slice["endpoints"]).iter().any(|it| it["conditions"]["ready"] == true);
    eventually("both are endpoints", secs(60), || {
        rig.list(Kind::ENDPOINT_SLICE, &namespace).into_iter().filter(is_endpoint).count() == 2
    });
    let slices = rig.watch(Kind::ENDPOINT_SLICE, &namespace);

    rig.node("n2").crash();
    moment(&nodes, "the node says that it is fenced", &nodes, |node| has_taint(node, "belay.dev/fenced"));
    let [_, unready, ..] = old.each_ref().map(|old| {
        let what = format!("{} is unready", text(&old["metadata"]["name"]));
        moment(&nodes, &what, &pods, |pod| is(pod, old) && says_fenced(pod, "Ready", "False"))
    });
    assert!(unready <= moment(&nodes, "db-0 is deleted", &pods, |pod| is(pod, db) && is_terminating(pod)));
    for service in ["tolerant", "held"] {
        moment(&nodes, &format!("{service} has no ready endpoint"), &slices, |slice| {
            slice["metadata"]["labels"]["kubernetes.io/service-name"] == service && !is_endpoint(slice)
        });
    }
    let stopped = text(&rig.record("n2")["fence"]["at"]);
    moment(&nodes, "the Job's pod has failed as of the proof", &pods, |pod| {
        let since = condition(pod, "Ready").map(|ready| text(&ready["lastTransitionTime"])).unwrap_or_default();
        let failed = pod["status"]["phase"] == "Failed" && says_fenced(pod, "DisruptionTarget", "True");
        is(pod, train) && failed && stopped.starts_with(since.trim_end_matches('Z'))
    });
    moment(&nodes, "the Job has a new pod", &pods, |pod| {
        pod["metadata"]["labels"]["app"] == "train" && !is(pod, train)
    });
    await_ready(&rig, &namespace, "train", "n2", false);
    await_ready(&rig, &namespace, "db", "n2", false);

    let holder = format!("{namespace}/held (finalizer {HOLD})");
    rig.await_event_saying("n2", "PodsRemain", &holder);
    assert_says(&rig.belay("n1", &["nodes"]).ok(), &holder);
    assert!(rig.record("n2")["fence"]["outcome"].is_null() && rig.events("n2", "FailedOver").is_empty());
    assert_eq!(rig.get(Kind::POD, &format!("{namespace}/held")).unwrap()["status"]["phase"], "Failed");
    rig.patch(Kind::POD, &format!("{namespace}/held"), &json!({"metadata": {"finalizers": null}}));
    rig.await_event("n2", "FailedOver");
    assert!(rig.taint("n2", "belay.dev/fenced").is_none());
    let events = rig.list(Kind::EVENT, &namespace);
    for pod in [train, db, tolerant, held] {
        let about = |it: &&Value| it["reason"] == "NodeFenced" && it["involvedObject"]["uid"] == pod["metadata"]["uid"];
        assert_eq!(events.iter().filter(about).count(), 1, "{}", pod["metadata"]["name"]);
    }

    rig.node("n2").boot();
    rig.await_event("n2", "Rejoined");
    assert!(!rig.events("n2", "Rejoined").concat().contains("CSI"), "the driver had not registered");
    assert!(is(&await_ready(&rig, &namespace, "tolerant", "n2", true), tolerant));
    assert!(
        pods.first(|pod| is(pod, tolerant) && (is_terminating(pod) || pod["status"]["phase"] == "Failed")).is_none()
    );
    eventually("guardians lose their right to its pods", secs(30), || {
        !rig.kubectl(&["-n", NAMESPACE, "get", "rolebindings"]).ok().contains("belay-fenced-node.n2")
    });
}

#[test]
#[ignore = "slow: run by make test-long"]
fn a_stateful_sets_pod_among_sixty_others_is_replaced_once() {
    let rig = armed("crowded");
    let namespace = rig.namespace("crowd");
    let mut waiting = job("n3");
    waiting["spec"]["podFailurePolicy"] = Value::Null;
    waiting["spec"]["podReplacementPolicy"] = "Failed".into();
    waiting["spec"]["backoffLimit"] = 1.into();
    waiting["spec"]["template"]["spec"]["restartPolicy"] = "OnFailure".into();
    let mut tolerant = pod("tolerant", "n3");
    tolerant["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
    apply(&rig, &namespace, &[stateful_set("n3"), waiting, tolerant]);
    let [db, train, tolerant] = ["db", "train", "tolerant"].map(|app| await_ready(&rig, &namespace, app, "n3", true));
    // The others cost Kubernetes the same calls whether or not they run, and the machine far less if they do not.
    rig.node("n3").kubelet().freeze();
    let labels = json!({"app": "web"});
    let mut spec = sleeper("n3");
    spec["nodeSelector"] = json!({"kubernetes.io/hostname": "n3"});
    let web = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": {"name": "web"}, "spec": {
        "replicas": 60,
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": spec},
    }});
    apply(&rig, &namespace, &[web]);
    eventually("sixty more are on n3", secs(30), || {
        rig.select(Kind::POD, &namespace, "app=web").iter().filter(|pod| pod["spec"]["nodeName"] == "n3").count() == 60
    });
    let (nodes, pods) = (rig.watch(Kind::NODE, ""), rig.watch(Kind::POD, &namespace));

    rig.fails_over("n3", || rig.node("n3").crash());
    let is_new = |pod: &Value| pod["metadata"]["name"] == "db-0" && !is(pod, &db);
    moment(&nodes, "the node says that it is fenced", &nodes, |node| has_taint(node, "belay.dev/fenced"));
    moment(&nodes, "db-0 is replaced", &pods, |pod| is_new(pod) && pod["spec"]["nodeName"].is_string());
    moment(&nodes, "the Job's pod has failed", &pods, |pod| is(pod, &train) && pod["status"]["phase"] == "Failed");
    moment(&nodes, "a tolerant pod is unready", &pods, |pod| is(pod, &tolerant) && says_fenced(pod, "Ready", "False"));
    await_ready(&rig, &namespace, "db", "n3", false);
    await_ready(&rig, &namespace, "train", "n3", false);
    holds_for("the replacement is never evicted", secs(5), || {
        pods.first(|pod| is_new(pod) && (is_terminating(pod) || condition(pod, "DisruptionTarget").is_some())).is_none()
    });
    let evicted = |it: &Value| it["reason"] == "TaintManagerEviction" && it["involvedObject"]["name"] == "db-0";
    assert!(!rig.list(Kind::EVENT, &namespace).iter().any(evicted), "Kubernetes queued its name for eviction");
    rig.discard();
}

#[test]
#[ignore = "slow: run by make test-long"]
fn a_template_that_names_the_node_holds_up_neither_its_failover_nor_its_rejoin() {
    let rig = armed("pinned");
    let namespace = rig.namespace("pinned");
    let mut set = stateful_set("n2");
    set["kind"] = "ReplicaSet".into();
    set["spec"].as_object_mut().unwrap().remove("serviceName");
    set["spec"]["template"]["spec"]["nodeName"] = "n2".into();
    apply(&rig, &namespace, &[set]);
    await_ready(&rig, &namespace, "db", "n2", true);
    rig.fails_over("n2", || rig.node("n2").crash());
    // The kubelet will not catch up with these while more keep coming.
    eventually("pods pile up", secs(120), || rig.select(Kind::POD, &namespace, "app=db").len() >= 150);
    rig.rejoin("n2");
    await_ready(&rig, &namespace, "db", "n2", true);
    rig.discard();
}

#[test]
#[ignore = "slow: run by make test-long"]
fn pods_fail_over_even_if_the_new_taint_and_their_statuses_are_refused() {
    let rig = armed("failover");
    let namespace = rig.namespace("refused");
    apply(&rig, &namespace, &[stateful_set("n1")]);
    await_ready(&rig, &namespace, "db", "n1", true);
    let taint = "has(dyn(object).spec.taints) && dyn(object).spec.taints.exists(t, t.key == 'belay.dev/fenced')";
    let _refusal = rig.refuse("*/*", &format!("object.kind == 'Pod' || (object.kind == 'Node' && {taint})"));
    let nodes = rig.watch(Kind::NODE, "");
    rig.fails_over("n1", || rig.node("n1").crash());
    assert!(nodes.first(|node| has_taint(node, "belay.dev/fenced")).is_none());
    await_ready(&rig, &namespace, "db", "n1", false);
}

#[test]
#[ignore = "slow: run by make test-long"]
fn a_node_whose_csi_driver_cannot_register_says_so_and_rejoins_all_the_same() {
    let rig = armed("misplaced");
    let wrong = r#"[{"op": "replace", "path": "/spec/template/spec/containers/1/args", "value": ["agent", "--kubelet-dir=/wrong"]}]"#;
    rig.kubectl(&["-n", NAMESPACE, "patch", "daemonset", "belay", "--type=json", "-p", wrong]).ok();
    rig.kubectl(&["-n", NAMESPACE, "rollout", "status", "daemonset/belay", "--timeout=3m"]).ok();
    rig.settle();
    rig.fails_over("n2", || rig.node("n2").crash());
    rig.node("n2").boot();
    let cause = "/wrong/plugins_registry is missing";
    eventually("the node says why it is tainted", secs(90), || {
        text(&rig.condition("n2", "belay.dev/Armed")["message"]).contains(cause)
    });
    assert!(rig.is_tainted("n2"));
    rig.await_event_saying("n2", "Rejoined", cause);
    rig.await_armed("n2");
    rig.discard();
}
