//! What the credentials on a worker can do to power fencing, with the shipped manifests on the real API server.

use serde_json::{Value, json};

use crate::caller::{Caller, Write, annotate, patch, set_condition};
use crate::groups_lab::spec;
use lab::power::POWER_NAMESPACE;
use lab::{BUSYBOX, Kind, Lab, eventually, repo, secs};

const POD_TEMPLATE: Kind = Kind("/api/v1", "podtemplates");
const DEPLOYMENT: Kind = Kind("/apis/apps/v1", "deployments");
const MANIFESTS: [(&str, &str); 2] = [("--kustomize", "daemonset/power"), ("--filename", "systemd/rbac.yaml")];
const ANNOTATIONS: [&str; 9] = [
    "fencing/enabled",
    "fencing/id",
    "fencing/template",
    "fencing/mode",
    "fencing/timeout",
    "fencing/after-hook",
    "fencing/state",
    "power.belay.dev/request",
    "power.belay.dev/status",
];
/// A node that has credentials and has not joined.
const NEWCOMER: &str = "n8";

#[test]
fn no_credentials_on_a_worker_can_make_or_steer_a_power_job() {
    let lab = Lab::take(spec());
    install(&lab);
    let kubelet = Caller::kubelet(&lab, "n1");
    let agents = [Caller::agent(&lab, Some("n1")), Caller::agent(&lab, None), Caller::systemd_agent(&lab, "n1")];
    for (method, path, body) in [annotate(Kind::NODE, "n1", "fencing/id"), mirror_pod(&lab, POWER_NAMESPACE)] {
        eventually("the policies are in force", secs(30), || kubelet.send(method, &path, &body)["code"] == 403);
    }

    for caller in agents.iter().chain([&kubelet]) {
        is_kept_out_of_the_namespace(caller);
    }
    agents.iter().for_each(agent_changes_no_setting);
    kubelet_changes_no_setting(&lab, &kubelet);
    kubelet_registers_and_reports(&lab, &kubelet);
    let replicas = lab.select(Kind::POD, POWER_NAMESPACE, "app.kubernetes.io/name=belay-power");
    assert!(replicas.len() == 2 && replicas.iter().all(|pod| pod["spec"]["nodeName"].is_null()), "{replicas:?}");

    lab.annotate_node("n1", "fencing/id", None);
    for (flag, path) in MANIFESTS {
        lab.kubectl(&["delete", "--wait=false", flag, repo(path).to_str().unwrap()]).ok();
    }
}

/// No node of this lab may run the controller, so the test makes the objects that it would.
fn install(lab: &Lab) {
    for (flag, path) in MANIFESTS {
        lab.kubectl(&["apply", flag, repo(path).to_str().unwrap()]).ok();
    }
    let named = |name: &str| json!({"namespace": POWER_NAMESPACE, "name": name});
    lab.create(Kind::SECRET, &json!({"metadata": named("bmc"), "stringData": {"password": "secret"}}));
    lab.create(POD_TEMPLATE, &json!({"metadata": named("fencing"), "template": pod()}));
    lab.create(Kind::JOB, &json!({"metadata": named("fence"), "spec": {"suspend": true, "template": pod()}}));
    lab.create(Kind::LEASE, &json!({"metadata": named("belay-power")}));
    lab.create(Kind::LEASE, &json!({"metadata": named("belay-power-budget")}));
    lab.annotate_node("n1", "fencing/id", Some("bmc-1"));
    eventually("the replicas exist", secs(60), || lab.list(Kind::POD, POWER_NAMESPACE).len() == 2);
}

fn is_kept_out_of_the_namespace(caller: &Caller) {
    for (kind, name) in [
        (POD_TEMPLATE, "fencing"),
        (Kind::SECRET, "bmc"),
        (Kind::JOB, "fence"),
        (Kind::CONFIG_MAP, "belay-power"),
        (Kind::LEASE, "belay-power"),
        (Kind::LEASE, "belay-power-budget"),
        (DEPLOYMENT, "belay-power"),
    ] {
        let name = format!("{POWER_NAMESPACE}/{name}");
        caller.is_forbidden(create(kind, POWER_NAMESPACE, json!({"metadata": {"name": "new"}})));
        caller.is_forbidden(annotate(kind, &name, "belay.dev/note"));
        caller.is_forbidden(("DELETE", kind.path(&name), json!({"dryRun": ["All"]})));
    }
    for (kind, name) in [(POD_TEMPLATE, "fencing"), (Kind::SECRET, "bmc")] {
        caller.is_forbidden(("GET", kind.path(&format!("{POWER_NAMESPACE}/{name}")), json!({})));
        caller.is_forbidden(("GET", collection(kind, POWER_NAMESPACE), json!({})));
    }
    caller.is_forbidden(create(
        Kind::POD,
        POWER_NAMESPACE,
        json!({"metadata": {"name": "new"}, "spec": pod()["spec"]}),
    ));
    caller.is_forbidden(patch(
        Kind::JOB,
        &format!("{POWER_NAMESPACE}/fence/status"),
        json!({"status": {"succeeded": 1}}),
    ));
    caller.is_forbidden((
        "POST",
        Kind::SERVICE_ACCOUNT.path(&format!("{POWER_NAMESPACE}/belay-power/token")),
        json!({}),
    ));
    for key in ["node-role.kubernetes.io/control-plane", "node-restriction.kubernetes.io/belay-power"] {
        caller.is_forbidden(label("n1", key));
    }
    let taints = json!({"spec": {"taints": [{"key": "power.belay.dev/fencing", "effect": "NoSchedule"}]}});
    caller.is_forbidden(patch(Kind::NODE, "n1", taints));
}

fn agent_changes_no_setting(agent: &Caller) {
    for node in ["n1", "n2", "/n1/status"] {
        for key in ANNOTATIONS {
            agent.may_not(annotate(Kind::NODE, node, key), "begin with belay.dev/");
        }
        agent.may_not(label(node, "fencing/mode"), "only the labels belay.dev/plane-NAME");
    }
    agent.may(("GET", Kind::LEASE.path(&format!("{POWER_NAMESPACE}/belay-power")), json!({})));
}

fn kubelet_changes_no_setting(lab: &Lab, kubelet: &Caller) {
    let newcomer = Caller::kubelet(lab, NEWCOMER);
    for key in ANNOTATIONS {
        kubelet.may_not(annotate(Kind::NODE, "n1", key), "an annotation");
        kubelet.may_not(annotate(Kind::NODE, "/n1/status", key), "an annotation");
        kubelet.is_forbidden(annotate(Kind::NODE, "n2", key));
        newcomer.may_not(register(json!({"annotations": {key: "x"}})), "an annotation");
    }
    for node in ["n1", "/n1/status"] {
        for removal in [json!({"fencing/id": null}), json!(null)] {
            kubelet.may_not(patch(Kind::NODE, node, json!({"metadata": {"annotations": removal}})), "an annotation");
        }
        kubelet.may_not(label(node, "fencing/mode"), "only when it registers");
        let owner = json!({"apiVersion": "v1", "kind": "Node", "name": "gone", "uid": "0"});
        kubelet.is_forbidden(patch(Kind::NODE, node, json!({"metadata": {"ownerReferences": [owner]}})));
    }
    kubelet.is_forbidden(("DELETE", Kind::NODE.path("n1"), json!({"dryRun": ["All"]})));
    newcomer.is_forbidden(register(json!({"labels": {"node-restriction.kubernetes.io/belay-power": ""}})));
    kubelet.may_not(mirror_pod(lab, POWER_NAMESPACE), "create a pod");
}

fn kubelet_registers_and_reports(lab: &Lab, kubelet: &Caller) {
    let newcomer = Caller::kubelet(lab, NEWCOMER);
    newcomer.may(register(json!({})));
    newcomer.may(register(json!({"labels": {"fencing/mode": "taint"}, "annotations": {"example.com/key": "x"}})));
    kubelet.may(set_condition(Kind::NODE, "n1", "Ready", "True"));
    kubelet.may(label("n1", "example.com/key"));
    // An agent that has lost its credentials disarms with this.
    kubelet.may(annotate(Kind::NODE, "n1", "belay.dev/fencing"));
    kubelet.may(mirror_pod(lab, "default"));
}

fn pod() -> Value {
    json!({"spec": {"restartPolicy": "Never", "containers": [{"name": "fence", "image": BUSYBOX}]}})
}

fn mirror_pod(lab: &Lab, namespace: &str) -> Write {
    let uid = &lab.get(Kind::NODE, "n1").unwrap()["metadata"]["uid"];
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": "n1", "uid": uid, "controller": true});
    let mut pod = pod();
    pod["spec"]["nodeName"] = "n1".into();
    pod["metadata"] =
        json!({"name": "mirror", "annotations": {"kubernetes.io/config.mirror": "x"}, "ownerReferences": [owner]});
    create(Kind::POD, namespace, pod)
}

fn register(mut metadata: Value) -> Write {
    metadata["name"] = NEWCOMER.into();
    ("POST", "/api/v1/nodes".into(), json!({"metadata": metadata}))
}

fn label(node: &str, key: &str) -> Write {
    patch(Kind::NODE, node, json!({"metadata": {"labels": {key: "taint"}}}))
}

fn create(kind: Kind, namespace: &str, object: Value) -> Write {
    ("POST", collection(kind, namespace), object)
}

fn collection(kind: Kind, namespace: &str) -> String {
    format!("{}/namespaces/{namespace}/{}", kind.0, kind.1)
}
