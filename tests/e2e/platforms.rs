//! Other people's API servers: those that admit less than the lab's, and those that are overloaded.

use std::collections::BTreeMap;
use std::fs;
use std::net::TcpListener;
use std::process::Command;

use serde_json::{Value, json};

use crate::fencing::rig::{Rig, assert_says, start_witnesses, text};
use crate::groups_lab;
use lab::tools::fetch;
use lab::{BUSYBOX, Kind, Lab, NodeSpec, Output, Run, Signal, Spec, eventually, holds_for, repo, secs, static_binary};

const FLOW_SCHEMA: Kind = Kind("/apis/flowcontrol.apiserver.k8s.io/v1", "flowschemas");
const AGENT: &str = "system:serviceaccount:belay-system:belay";
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces";

/// The words of a curl that acts as `user`, and the server's URL.
fn curl_as(lab: &Lab, user: &str) -> (Vec<String>, String) {
    let config: Value = serde_json::from_slice(&fs::read(lab.kubeconfig()).unwrap()).unwrap();
    let cluster = &config["clusters"][0]["cluster"];
    let mut words =
        ["curl", "--silent", "--cacert", &text(&cluster["certificate-authority"])].map(String::from).to_vec();
    let token = format!("Authorization: Bearer {}", text(&config["users"][0]["user"]["token"]));
    let group = user.starts_with("belay:node:").then(|| "Impersonate-Group: belay:agents".into());
    for header in [token, format!("Impersonate-User: {user}")].into_iter().chain(group) {
        words.extend(["--header".into(), header]);
    }
    (words, text(&cluster["server"]))
}

/// The FlowSchema that the server names in its answer. The request is a dry run, and need not succeed.
fn schema_of(lab: &Lab, user: &str, request: &str) -> Option<String> {
    let ((words, server), (method, path)) = (curl_as(lab, user), request.split_once(' ').unwrap());
    let url = format!("{server}{path}{}dryRun=All&timeoutSeconds=1", if path.contains('?') { '&' } else { '?' });
    let mut curl = lab.control_plane().command(&words[0]);
    let head = curl.args(&words[1..]).args(["-m", "30", "-D", "-", "-o", "/dev/null", "-X", method, &url]).run().ok();
    let uid = head.lines().find_map(|line| line.strip_prefix("x-kubernetes-pf-flowschema-uid: "))?.trim();
    let schema = lab.list(FLOW_SCHEMA, "").into_iter().find(|schema| schema["metadata"]["uid"] == uid)?;
    Some(text(&schema["metadata"]["name"]))
}

#[test]
fn the_calls_of_fencing_have_flows_of_their_own_and_those_of_groups_and_claims_do_not() {
    let lab = Lab::take(groups_lab::spec());
    let systemd = |verb: &str| lab.kubectl(&[verb, "-f", repo("systemd/rbac.yaml").to_str().unwrap()]).ok();
    systemd("apply");
    let is = |user: &str, request: &str, wanted: &str| {
        eventually(&format!("{request} by {user} goes to {wanted}"), secs(20), || {
            let schema = schema_of(&lab, user, request);
            if schema.as_deref() == Some(wanted) { Ok(()) } else { Err(schema) }
        });
    };
    let pod = "/api/v1/namespaces/default/pods/none";
    for (user, ordinary) in [(AGENT, "service-accounts"), ("belay:node:n1", "belay-systemd")] {
        for (request, schema) in [
            (&*format!("PATCH {LEASES}/belay-system/leases/n1"), "belay-lease-writes"),
            (&format!("GET {LEASES}/kube-node-lease/leases/n2"), "belay-leases"),
            ("GET /api/v1/namespaces/kube-system", "belay-leases"),
            ("PATCH /api/v1/nodes/n2", "belay-taints"),
            (&format!("PATCH {pod}/status"), "belay-evictions"),
            (&format!("DELETE {pod}"), "belay-evictions"),
            ("POST /apis/rbac.authorization.k8s.io/v1/namespaces/belay-system/rolebindings", "belay-evictions"),
            (&format!("GET {LEASES}/belay-system/leases"), "belay-lookups"),
            (&format!("GET {LEASES}/kube-node-lease/leases?watch=1&fieldSelector=metadata.name=n1"), "belay-lookups"),
            ("GET /api/v1/pods?fieldSelector=spec.nodeName=n2", "belay-lookups"),
            ("GET /api/v1/nodes?watch=1&fieldSelector=metadata.name=n1", "belay-lookups"),
            ("GET /api/v1/namespaces/default/pods", ordinary),
            ("GET /apis/discovery.k8s.io/v1/namespaces/default/endpointslices?watch=1", ordinary),
            (&format!("PATCH {pod}"), ordinary),
            ("POST /apis/belay.dev/v1/addressclaims", ordinary),
        ] {
            is(user, request, schema);
        }
    }
    let power = "system:serviceaccount:belay-power:belay-power";
    is(power, &format!("PATCH {LEASES}/belay-power/leases/belay-power"), "belay-power-fencing");
    is(power, "PATCH /api/v1/nodes/n2", "belay-power-fencing");
    is(power, "POST /apis/batch/v1/namespaces/belay-power/jobs", "belay-power-failover");
    systemd("delete");
}

/// Fills the level of workloads for at most 5 minutes, at almost no cost in CPU: a ServiceAccount keeps 100 dry runs
/// under way, and each waits for an admission webhook that does not answer.
fn overload(lab: &Lab) -> TcpListener {
    let namespace = lab.namespace("busy");
    let webhook = lab.hold_up(json!({
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        "rules": [{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"]}],
    }));
    let grant = "create rolebinding admin --namespace busy --clusterrole cluster-admin --serviceaccount busy:default";
    lab.kubectl(&Vec::from_iter(grant.split(' '))).ok();
    let (mut words, server) = curl_as(lab, "system:serviceaccount:busy:default");
    let rest = format!(
        "--parallel --parallel-max 100 --header Content-Type:application/json --data {} \
         {server}/api/v1/namespaces/{namespace}/configmaps?dryRun=All&nth=[1-5000]",
        json!({"metadata": {"name": "any"}})
    );
    words.extend(rest.split_whitespace().map(String::from));
    lab.control_plane().spawn("overload", &[&["timeout".into(), "300".into()], &words[..]].concat());
    webhook
}

/// The sums of one of the server's flow control metrics, by `LEVEL/SCHEMA`.
fn flows(lab: &Lab, metric: &str) -> BTreeMap<String, f64> {
    let mut sums = BTreeMap::new();
    for line in lab.api_metrics().lines().filter(|line| line.starts_with(&format!("apiserver_flowcontrol_{metric}{{")))
    {
        let label = |key: &str| line.split(&format!("{key}=\"")).nth(1).unwrap().split('"').next().unwrap();
        let value: f64 = line.rsplit(' ').next().unwrap().parse().unwrap();
        *sums.entry(format!("{}/{}", label("priority_level"), label("flow_schema"))).or_default() += value;
    }
    sums
}

fn helm(lab: &Lab, words: &str) -> Output {
    let mut command = lab.control_plane().command(fetch("helm").to_str().unwrap());
    command.env("HOME", lab.witness()).env("KUBECONFIG", lab.kubeconfig()).args(words.split(' '));
    let values = "--set=config.fencing.mode=taint,power.enabled=true,injector.enabled=true";
    command.args([values, "belay"]).arg(repo("daemonset/chart")).run()
}

/// Both ways to inject Belay pass the server's default, which is the level `restricted`.
fn runs_restricted_groups(lab: &Lab) {
    for (name, flag) in [("waits", None), ("runs", Some("--run"))] {
        let (namespace, mut inject) = (lab.namespace(name), Command::new(static_binary("belay")));
        let job = inject.arg("inject").args(flag).arg("-f").arg(repo("examples/getting-started.yaml")).run().ok();
        lab.apply(&namespace, &job.replace("busybox:1", BUSYBOX));
        eventually(&format!("a pod that {name} knows its peers"), secs(180), || {
            lab.kubectl(&["logs", "--namespace", &namespace, "hello-0"]).stdout.contains("hello-2")
        });
    }
}

#[test]
#[ignore = "slow: run by make test-long"]
fn belay_installs_on_a_strict_server_and_fails_a_node_over_while_that_is_overloaded() {
    let flags = format!(
        "--max-requests-inflight 30 --max-mutating-requests-inflight 10 --admission-control-config-file {} \
         --enable-admission-plugins OwnerReferencesPermissionEnforcement",
        repo("tests/e2e/strict-admission.yaml").display()
    );
    let host = NodeSpec::default().hosts_power();
    let rig = Rig::new(Spec::new("strict").node(1, host.clone()).node(2, host).api_flags(&flags));
    rig.discard();
    rig.kubectl(&["label", "namespace", "default", "pod-security.kubernetes.io/enforce=privileged"]).ok();
    let critical = r#"--overrides={"spec": {"priorityClassName": "system-node-critical"}}"#;
    assert_says(&rig.kubectl(&["run", "critical", "--image", BUSYBOX, critical]).stderr, "insufficient quota");

    let installed = helm(&rig, "install");
    assert!(installed.success() && !installed.stderr.contains("PodSecurity"), "{installed:?}");
    start_witnesses(&rig);
    rig.await_rollout();
    rig.await_power_replicas();
    rig.kubectl(&["--namespace=belay-injector", "rollout", "status", "deployment", "--timeout=120s"]).ok();
    rig.settle();
    assert_says(&rig.belay("n1", &["check"]).stdout, "ok    flow control");

    runs_restricted_groups(&rig);

    let _webhook = overload(&rig);
    let workloads = "workload-low/service-accounts";
    eventually("workloads' calls are turned away", secs(120), || {
        flows(&rig, "rejected_requests_total").get(workloads).is_some_and(|count| *count > 0.0)
    });
    let (served, waited) = (flows(&rig, "dispatched_requests_total"), flows(&rig, "request_wait_duration_seconds_sum"));
    // With no heartbeats, a node has only its Lease to keep it up. A permit lasts 18 s.
    rig.block_udp();
    holds_for("no node is sealed or reset", secs(40), || rig.nodes().iter().all(|it| it.is_on() && !it.is_sealed()));
    assert!(rig.names().iter().all(|name| rig.is_armed(name)));
    rig.heal_all();
    rig.settle();
    rig.fails_over("n3", || rig.cut("n3"));
    assert!(flows(&rig, "current_inqueue_requests")[workloads] > 0.0, "the overload ended too soon");
    assert!(["n1", "n2"].iter().all(|name| !rig.node(name).is_sealed() && rig.node(name).resets().is_empty()));
    let since = |before: &BTreeMap<String, f64>, metric: &str, flow: &str| {
        flows(&rig, metric).get(flow).unwrap_or(&0.0) - before.get(flow).unwrap_or(&0.0)
    };
    for flow in [
        "belay-fencing/belay-lease-writes",
        "belay-fencing/belay-leases",
        "belay-fencing/belay-taints",
        "belay-fencing/belay-power-fencing",
        "belay-failover/belay-evictions",
        "belay-failover/belay-lookups",
        "node-high/system-node-high",
        workloads,
    ] {
        let calls = since(&served, "dispatched_requests_total", flow);
        println!("{flow}: {calls} calls waited {:.3} s", since(&waited, "request_wait_duration_seconds_sum", flow));
        assert!(calls > 0.0, "{flow} served nothing");
    }
    let refused = flows(&rig, "rejected_requests_total");
    assert!(!refused.keys().any(|flow| flow.starts_with("belay-fencing/")), "{refused:?}");

    let flood = rig.control_plane().processes(|words| words.first() == Some(&"curl") && words.contains(&"--parallel"));
    flood.iter().for_each(|curl| curl.signal(Signal::SIGKILL));
    helm(&rig, "upgrade --no-hooks --set flowControl.enabled=false").ok();
    eventually("the check misses the levels", secs(120), || {
        rig.belay("n1", &["check"]).stdout.contains("warn  flow control")
    });
}
