//! Pods that a partition leaves NotReady, under a real kubelet and under one that never reconciles.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::sync::mpsc;
use std::thread::Scope;
use std::time::{Duration, Instant, SystemTime};

use serde_json::{Value, json};

use crate::groups_lab::spec;
use crate::readiness::{GATE, await_state, endpoints, events, gated_pod, state};
use crate::workload::{Tenant, example, with};
use lab::{Kind, Lab, Net, eventually, holds_for, secs};

/// Replaces a node's kubelet until the result is dropped. It answers the health check with `status` and renews the
/// kubelet's Lease, and never looks at a pod.
fn stand_in<'s>(scope: &'s Scope<'s, '_>, lab: &'s Lab, node: &'s str, status: &'s str) -> mpsc::Sender<()> {
    lab.node(node).kubelet().stop();
    let bind = || lab.node(node).host().in_network(|| TcpListener::bind("127.0.0.1:10248"));
    let listener = eventually("the kubelet's port is free", secs(30), bind);
    listener.set_nonblocking(true).unwrap();
    let (running, stop) = mpsc::channel();
    scope.spawn(move || {
        while stop.recv_timeout(Duration::from_millis(500)) == Err(mpsc::RecvTimeoutError::Timeout) {
            let now = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
            lab.patch(Kind::LEASE, &format!("kube-node-lease/{node}"), &json!({"spec": {"renewTime": now}}));
            while let Ok((mut stream, _)) = listener.accept() {
                let _ = stream.read(&mut [0; 4096]);
                let _ = write!(stream, "HTTP/1.1 {status}\r\ncontent-length: 0\r\n\r\n");
            }
        }
    });
    running
}

fn set_condition(tenant: &Tenant, object: &str, condition: Value) {
    let patch = json!({"status": {"conditions": [condition]}}).to_string();
    tenant.lab.kubectl(&["patch", "-n", &tenant.namespace, object, "--subresource=status", "-p", &patch]).ok();
}

/// One partition serves every case, because the node controller's grace period is long.
#[test]
fn nothing_stays_not_ready_after_a_partition_but_what_the_kubelet_holds_unready() {
    let lab = Lab::take(spec());
    let tenant = Tenant::new(&lab, "ready-repair");
    let ungated = |name, node| with(gated_pod(name, node, None), json!({"spec": {"readinessGates": null}}));
    let mut failing = ungated("failing", "n3");
    failing["spec"]["containers"][0]["readinessProbe"] = json!({"tcpSocket": {"port": 9}});
    let held =
        with(ungated("held", "n3"), json!({"spec": {"readinessGates": [{"conditionType": "example.com/gate"}]}}));
    tenant.create_all(&[
        example("readiness").remove(1),
        failing,
        held,
        ungated("unwell", "n1"),
        ungated("plain", "n3"),
    ]);
    tenant.create_all(&[gated_pod("real", "n2", Some("--plane data")), gated_pod("gated", "n3", Some("--plane data"))]);
    eventually("four pods serve", secs(120), || endpoints(&tenant, "store") == ["gated", "plain", "real", "unwell"]);
    let await_ready = |pod, wanted| await_state(&lab, Kind::POD, &tenant.at(pod), "Ready", wanted);
    await_ready("held", "False/ReadinessGatesNotReady");
    await_ready("failing", "False/ContainersNotReady");
    await_state(&lab, Kind::NODE, "n1", "belay.dev/Kubelet", "True/Healthy");
    await_state(&lab, Kind::NODE, "n1", "belay.dev/ContainerRuntime", "True/Running");

    lab.cut("n2");
    lab.cut("n3");
    // A change to the gate that never reaches the API must leave nothing behind either.
    lab.set_carrier("n2", Net::Data, false);
    for pod in ["real", "gated", "plain"] {
        await_ready(pod, "False/");
    }
    eventually("their endpoints are dead", secs(30), || endpoints(&tenant, "store") == ["unwell"]);

    std::thread::scope(|scope| {
        let _unhealthy = stand_in(scope, &lab, "n1", "500 Internal Server Error");
        set_condition(&tenant, "pod/unwell", json!({"type": "Ready", "status": "False"}));
        let _forgetful = stand_in(scope, &lab, "n3", "200 OK");
        lab.set_carrier("n2", Net::Data, true);
        lab.heal_all();
        let healed = Instant::now();
        set_condition(&tenant, "node/n3", json!({"type": "Ready", "status": "True", "reason": "KubeletReady"}));
        await_ready("real", "True/");
        assert_eq!(state(&tenant.pod("real"), GATE), "True/PlanesUp");
        lab.node("n2").containerd().stop();
        await_state(&lab, Kind::NODE, "n1", "belay.dev/Kubelet", "False/HealthCheckFailed");
        await_state(&lab, Kind::NODE, "n1", "belay.dev/ContainerRuntime", "Unknown/KubeletUnhealthy");

        let repairs = |pod| events(&lab, &tenant.namespace, pod, "ReadyRepaired").len();
        for pod in ["gated", "plain"] {
            await_ready(pod, "True/");
            assert!(healed.elapsed() >= secs(30), "the kubelet gets its grace period");
            eventually("an Event records the repair", secs(30), || repairs(pod) == 1);
        }
        eventually("the endpoints live again", secs(30), || {
            endpoints(&tenant, "store").starts_with(&["gated".into(), "plain".into()])
        });
        let stays = |pod| state(&tenant.pod(pod), "Ready").starts_with("False") && repairs(pod) == 0;
        holds_for("the others stay unready", secs(4), || ["failing", "held", "unwell"].into_iter().all(stays));
        assert_eq!(state(&lab.get(Kind::NODE, "n1").unwrap(), "Ready"), "True/KubeletReady");
    });

    lab.node("n1").kubelet().start();
    lab.node("n3").kubelet().start();
    await_state(&lab, Kind::NODE, "n2", "belay.dev/ContainerRuntime", "False/RuntimeDown");
    lab.node("n2").containerd().start();
    await_state(&lab, Kind::NODE, "n1", "belay.dev/Kubelet", "True/Healthy");
    await_state(&lab, Kind::NODE, "n2", "belay.dev/ContainerRuntime", "True/Running");
}
