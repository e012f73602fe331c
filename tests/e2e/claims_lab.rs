//! The cluster that the tests of claimed addresses and routed racks share, and what they look at in it.

use std::net::IpAddr;

use serde_json::{Value, json};

use crate::workload::{Tenant, statefulset, with};
use lab::{Kind, Lab, NodeSpec, Spec, eventually, items, secs};

pub const CLAIM: Kind = Kind("/apis/belay.dev/v1", "addressclaims");

pub const CONFIG: &str = r#"
planes:
  - name: storage
    mode: macvlan
    parent: eth2
    subnet: 192.168.50.0/24
    range: 192.168.50.64/26
    exclude: [192.168.50.100]
    namespaces: [default]
  - name: storage6
    mode: macvlan
    parent: eth2
    subnet: fd00:50::/64
    range: fd00:50::40/122
    exclude: [fd00:50::64]
    namespaces: [default]
  - {name: lasting, mode: macvlan, parent: eth1, subnet: [192.168.51.0/27, "fd00:51::/64"], namespaces: ["*"]}
  - {name: tiny, mode: macvlan, parent: eth1, subnet: 192.168.52.0/30, namespaces: ["*"]}
  - {name: watched, mode: macvlan, parent: eth1, subnet: 192.168.53.0/30, namespaces: ["*"]}
  - name: racks
    mode: macvlan
    # The MAC is that of eth2 on n3, so the racks share no switch.
    parent: ["02:77:00:00:02:03", eth1]
    namespaces: ["*"]
    pools:
      - {nodeSelector: {rack: a}, subnet: [10.1.0.0/24, "fd00:a::/64"], gateway: [10.1.0.1, "fd00:a::1"]}
      - {nodeSelector: {rack: b}, subnet: [10.2.0.0/24, "fd00:b::/64"], gateway: [10.2.0.1, "fd00:b::1"]}
"#;

/// `n1` and `n2` are in rack a, and `n3` is in rack b. The hosts `router` and `filer` are outside the cluster.
pub fn spec() -> Spec {
    let in_rack = |rack| NodeSpec::default().label("rack", rack);
    let spec = Spec::new("claims").node(1, in_rack("a")).node(2, in_rack("a")).node(3, in_rack("b"));
    spec.install(CONFIG).setup(|lab| {
        let give =
            |addresses: [&str; 2], link| addresses.map(|it| format!("ip address add {it} dev {link}\n")).concat();
        let ends = give(["10.1.0.1/24", "fd00:a::1/64"], "eth1") + &give(["10.2.0.1/24", "fd00:b::1/64"], "eth2");
        lab.add_host("router").sh(&ends).ok();
        lab.add_host("filer").sh(&give(["192.168.50.10/24", "fd00:50::a/64"], "eth2")).ok();
    })
}

/// Starts the StatefulSet `train` with a rank on each of `nodes`, and gives the table of its group.
pub fn start_set(tenant: &Tenant, plane: &str, nodes: &[&str]) -> Value {
    let [service, set] = statefulset(0, &format!("--plane {plane}"));
    tenant.create_all(&[service, with(set, json!({"spec": {"updateStrategy": {"type": "OnDelete"}}}))]);
    let pods: Vec<_> = (0..nodes.len()).map(|rank| format!("train-{rank}")).collect();
    // A member that waits for one more is not released before its set has grown.
    let wait = json!({"name": "belay-wait", "args": ["wait", "--out", "/etc/peers", "--plane", plane, "--size", nodes.len().to_string()]});
    let patch = json!({"spec": {"template": {"spec": {"initContainers": [wait]}}}}).to_string();
    tenant.lab.kubectl(&["patch", "-n", &tenant.namespace, "statefulset", "train", "-p", &patch]).ok();
    for (rank, node) in nodes.iter().enumerate() {
        place_next(tenant, node);
        tenant.lab.patch(Kind::STATEFUL_SET, &tenant.at("train"), &json!({"spec": {"replicas": rank + 1}}));
        tenant.pod(&pods[rank]);
    }
    tenant.group(&pods)
}

/// Makes the set put its next pods on `node`.
pub fn place_next(tenant: &Tenant, node: &str) {
    let spec = json!({"spec": {"template": {"spec": {"nodeName": node}}}});
    let generation = tenant.lab.patch(Kind::STATEFUL_SET, &tenant.at("train"), &spec)["metadata"]["generation"].take();
    eventually("the set's controller has seen that", secs(60), || {
        tenant.lab.get(Kind::STATEFUL_SET, &tenant.at("train")).unwrap()["status"]["observedGeneration"] == generation
    });
}

/// Waits until `end` has led to new pods with these names.
#[track_caller]
pub fn replace(tenant: &Tenant, pods: &[&str], end: impl FnOnce()) {
    let uid = |pod: &&str| tenant.pod(pod)["metadata"]["uid"].take();
    let old: Vec<_> = pods.iter().map(uid).collect();
    end();
    eventually(&format!("{pods:?} are replaced"), secs(180), || pods.iter().map(uid).all(|new| !old.contains(&new)));
}

/// Deletes a pod of the set, and gives the table of its replacement on `node`.
#[track_caller]
pub fn move_to(tenant: &Tenant, pod: &str, node: &str) -> Value {
    place_next(tenant, node);
    replace(tenant, &[pod], || tenant.lab.delete(Kind::POD, &tenant.at(pod)));
    assert_eq!(tenant.pod(pod)["spec"]["nodeName"], node);
    tenant.table(pod)
}

/// A rank's NIC in a table.
pub fn nic<'a>(table: &'a Value, rank: usize, plane: &str) -> &'a Value {
    &table["peers"][rank]["planes"][plane]
}

pub fn addresses(nic: &Value) -> Vec<IpAddr> {
    serde_json::from_value(nic["ips"].clone()).unwrap()
}

/// The specs of a plane's claims.
pub fn claims(lab: &Lab, plane: &str) -> Vec<Value> {
    lab.select(CLAIM, "", &format!("belay.dev/plane={plane}")).into_iter().map(|mut it| it["spec"].take()).collect()
}

/// The nodes on which a sandbox has a NIC with this address, once for each such NIC. It asks their kernels.
pub fn nodes_with(lab: &Lab, address: IpAddr) -> Vec<String> {
    let script =
        format!("for ns in $(ls /run/netns 2>/dev/null); do ip -n $ns -j address show to {address} || true; done");
    let mut found = Vec::new();
    for node in lab.nodes().iter().filter(|node| node.is_on()) {
        for links in node.sh(&script).ok().lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
            found.extend(items(&links).iter().filter(|link| link["ifname"].is_string()).map(|_| node.name().into()));
        }
    }
    found
}
