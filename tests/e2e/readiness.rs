//! The readiness gate, the repair of NICs, and config changes, through the shipped agent and example.

use serde_json::{Value, json};

use crate::groups_lab::spec;
use crate::planes::{allow_privileged, link};
use crate::workload::{Tenant, example, pod_from, set_flags, with};
use lab::{Kind, Lab, NAMESPACE, Net, Signal, condition, eventually, holds_for, items, secs};

pub const GATE: &str = "belay.dev/network-ready";

/// A condition as `Status/Reason`, or nothing if it is absent.
pub fn state(object: &Value, kind: &str) -> String {
    let text = |it: &Value, key: &str| it[key].as_str().unwrap_or_default().to_owned();
    condition(object, kind).map(|it| format!("{}/{}", text(it, "status"), text(it, "reason"))).unwrap_or_default()
}

#[track_caller]
pub fn await_state(lab: &Lab, kind: Kind, name: &str, condition: &str, wanted: &str) {
    eventually(&format!("{name} has {condition} {wanted:?}"), secs(120), || {
        let object = lab.get(kind, name).unwrap_or_default();
        if state(&object, condition) == wanted { Ok(()) } else { Err(object["status"]["conditions"].to_string()) }
    });
}

/// The messages of the Events with this reason about one object.
pub fn events(lab: &Lab, namespace: &str, object: &str, reason: &str) -> Vec<String> {
    let all = lab.list(Kind::EVENT, namespace).into_iter();
    let about = all.filter(|event| event["involvedObject"]["name"] == object && event["reason"] == reason);
    about.map(|event| event["message"].as_str().unwrap().to_owned()).collect()
}

/// The pods that a Service sends traffic to.
pub fn endpoints(tenant: &Tenant, service: &str) -> Vec<String> {
    let labels = format!("kubernetes.io/service-name={service}");
    let slices = tenant.lab.select(Kind::ENDPOINT_SLICE, &tenant.namespace, &labels);
    let all = slices.iter().flat_map(|slice| items(&slice["endpoints"]));
    let ready = all.filter(|endpoint| endpoint["conditions"]["ready"] == true);
    let mut pods: Vec<_> = ready.map(|endpoint| endpoint["targetRef"]["name"].as_str().unwrap().to_owned()).collect();
    pods.sort();
    pods
}

/// A pod like the example's, on `node`. It runs `belay wait --no-barrier` with `flags`, or without them not at all.
pub fn gated_pod(name: &str, node: &str, flags: Option<&str>) -> Value {
    let mut pod = pod_from(&example("readiness")[2]["spec"]["template"], name, "");
    match flags {
        Some(flags) => set_flags(&mut pod, &format!("--no-barrier {flags}")),
        None => pod["spec"]["initContainers"] = Value::Null,
    }
    with(pod, json!({"spec": {"nodeName": node}}))
}

/// Sets the carrier, and waits until the API shows the pod's `Ready` condition to match.
fn set_carrier_and_wait(tenant: &Tenant, node: &str, pod: &str, on: bool) {
    tenant.lab.set_carrier(node, Net::Data, on);
    eventually(&format!("{pod} follows the carrier"), secs(30), || {
        let pod = tenant.pod(pod);
        if state(&pod, "Ready").starts_with("True") == on { Ok(()) } else { Err(pod["status"].to_string()) }
    });
}

#[test]
fn the_example_follows_its_plane_and_gets_its_nic_back_after_an_agent_restart_too() {
    let lab = Lab::take(spec());
    let tenant = Tenant::new(&lab, "gate");
    tenant.create_all(&example("readiness"));
    let pods = ["store-0", "store-1", "store-2"];
    let table = tenant.group(&pods);
    eventually("clients get every pod", secs(120), || endpoints(&tenant, "store") == pods);
    let node_of = |pod: &str| tenant.pod(pod)["spec"]["nodeName"].as_str().unwrap().to_owned();
    let (node, pod) = (node_of("store-0"), tenant.at("store-0"));
    let address = |rank: usize| table["peers"][rank]["planes"]["data"]["ips"][0].as_str().unwrap();

    allow_privileged(&tenant);
    tenant.create(&gated_pod("plain", &node, None));
    tenant.create(&gated_pod("other", &node, Some("--plane six")));
    tenant.create(&with(gated_pod("host", &node, Some("--plane fabric")), json!({"spec": {"hostNetwork": true}})));
    for (name, gate) in [("plain", "True/NoPlanes"), ("other", "True/PlanesUp"), ("host", "True/PlanesUp")] {
        assert_eq!(state(&lab.await_pod(&tenant.at(name)), GATE), gate);
    }

    // The new agent has never seen these pods call.
    let old_agent = lab.belay_pod(&node).unwrap();
    lab.delete(Kind::POD, &format!("{NAMESPACE}/{}", old_agent["metadata"]["name"].as_str().unwrap()));
    lab.await_rollout();
    let mac = link(&tenant, "store-0", "data")["address"].clone();
    let ip = address(0);
    for (damage, words) in [
        (format!("ip rule del from {ip}"), "has lost the rule"),
        (format!("ip addr del {ip}/16 dev data"), "has lost its address"),
        ("ip link del data".into(), "is missing"),
    ] {
        lab.sh_in_pod_network(&pod, &damage).ok();
        let told = || events(&lab, &tenant.namespace, "store-0", "NicRestored").iter().any(|it| it.contains(words));
        eventually(&format!("an Event after `{damage}`"), secs(30), told);
        let rules = lab.sh_in_pod_network(&pod, &format!("ip -j rule show from {ip}")).json();
        assert_eq!((items(&rules).len(), &link(&tenant, "store-0", "data")["address"]), (1, &mac));
        assert_eq!(tenant.connect("store-0", "store-1", address(1).parse().unwrap()).to_string(), ip);
    }

    set_carrier_and_wait(&tenant, &node, "store-0", false);
    assert_eq!(state(&tenant.pod("store-0"), GATE), "False/NoCarrier");
    await_state(&lab, Kind::POD, &tenant.at("host"), GATE, "False/NoCarrier");
    await_state(&lab, Kind::NODE, &node, "belay.dev/Plane-data", "False/LinkDown");
    let elsewhere = pods.into_iter().filter(|pod| node_of(pod) != node);
    let serving: Vec<_> = ["other", "plain"].into_iter().chain(elsewhere).collect();
    eventually("clients get the others", secs(30), || endpoints(&tenant, "store") == serving);
    assert_eq!(endpoints(&tenant, "store-peers").len(), 6);
    set_carrier_and_wait(&tenant, &node, "store-0", true);
    await_state(&lab, Kind::NODE, &node, "belay.dev/Plane-data", "True/LinkUp");
    eventually("clients get every pod again", secs(30), || endpoints(&tenant, "store").len() == 6);

    for on in [false, true].repeat(2) {
        let version = tenant.pod("other")["metadata"]["resourceVersion"].clone();
        holds_for("nothing is written", secs(1), || tenant.pod("other")["metadata"]["resourceVersion"] == version);
        set_carrier_and_wait(&tenant, &node, "store-0", on);
    }

    // A record counts only for a sandbox of its own pod.
    let uid = |pod: &str| tenant.pod(pod)["metadata"]["uid"].as_str().unwrap().to_owned();
    let record = tenant.pod("store-0")["metadata"]["annotations"]["belay.dev/member"].clone();
    let copy = record.as_str().unwrap().replace(&uid("store-0"), &uid("plain"));
    lab.patch(Kind::POD, &tenant.at("plain"), &json!({"metadata": {"annotations": {"belay.dev/member": copy}}}));
    await_state(&lab, Kind::POD, &tenant.at("plain"), GATE, "False/SandboxGone");

    // The kubelet replaces a sandbox whose process dies, and runs the init containers again.
    let old = lab.pod_network(&tenant.at("other"));
    let sleepers = lab.node(&node).host().processes(|words| words[0] == "sleep");
    sleepers.iter().find(|it| old.starts_with(format!("/proc/{}", it.pid))).unwrap().signal(Signal::SIGKILL);
    await_state(&lab, Kind::POD, &tenant.at("other"), GATE, "False/SandboxGone");
    await_state(&lab, Kind::POD, &tenant.at("other"), GATE, "True/PlanesUp");
    lab.sh_in_pod_network(&tenant.at("other"), "ip link del six").ok();
    eventually("the new sandbox gets its NIC", secs(30), || tenant.links("other").contains(&"six".into()));

    // The kernel deletes a veth pair when the namespace of one end dies, and no runtime knows of this one.
    let (host, netns) = (lab.node(&node).host(), lab.pod_network(&tenant.at("other")));
    let mut add = std::process::Command::new("ip");
    add.args("link add canary type veth peer name canary netns".split(' ')).arg(&netns);
    assert!(host.in_network(|| add.status()).unwrap().success());
    lab.delete(Kind::POD, &tenant.at("other"));
    eventually("the pod's namespace dies", secs(60), || !host.sh("ip link show canary").success());
}

#[test]
fn a_changed_config_map_applies_without_a_restart_and_a_broken_one_is_reported() {
    let lab = Lab::take(spec());
    let tenant = Tenant::new(&lab, "reload");
    let map = format!("{NAMESPACE}/belay-config");
    let original = lab.get(Kind::CONFIG_MAP, &map).unwrap()["data"]["config.yaml"].as_str().unwrap().to_owned();
    let agent = lab.node("n1").agent().unwrap().pid;
    let change = |config: &str, kind: &str, wanted: &str| {
        let applied = || lab.list(Kind::NODE, "").iter().all(|node| state(node, kind) == wanted);
        lab.reload(config, &format!("every Node has {kind} {wanted:?}"), applied);
    };
    await_state(&lab, Kind::NODE, "n1", "belay.dev/Plane-orphan", "False/NoParent");

    let more =
        format!("{original}  - {{name: late, mode: macvlan, parent: eth1, subnet: 172.19.0.0/16, namespaces: '*'}}");
    change(&more, "belay.dev/Plane-late", "True/LinkUp");
    change(&more.replace("{name: late", "{nmae: late"), "belay.dev/Config", "False/Invalid");
    let told = || events(&lab, "default", "n1", "ConfigInvalid").iter().any(|it| it.contains("did you mean `name`"));
    eventually("an Event names the mistake", secs(30), told);
    assert!(lab.node("n1").belay_logs("agent").contains("the old config stays"));
    tenant.create(&gated_pod("late", "n1", Some("--plane late")));
    assert_eq!(state(&lab.await_pod(&tenant.at("late")), GATE), "True/PlanesUp");

    change(&original, "belay.dev/Plane-late", "");
    await_state(&lab, Kind::NODE, "n1", "belay.dev/Config", "True/Applied");
    assert_eq!(state(&tenant.pod("late"), GATE), "True/PlanesUp", "its NIC outlasts the plane");
    let answer = crate::socket::as_pod(&tenant, "late", "call '/v1/peers?service=none' -m 2 || true");
    assert!(answer.contains("Service reload/none does not exist"), "the pod may still ask about its plane: {answer}");
    lab.sh_in_pod_network(&tenant.at("late"), "ip link del late").ok();
    await_state(&lab, Kind::POD, &tenant.at("late"), GATE, "False/NicBroken");
    let told = || events(&lab, &tenant.namespace, "late", "NicBroken").iter().any(|it| it.contains("no such plane"));
    eventually("an Event says why it stays broken", secs(30), told);
    assert_eq!(lab.node("n1").agent().unwrap().pid, agent);
}
