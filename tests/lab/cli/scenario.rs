//! The cluster and the workload that `make demo`, `make lab` and the benchmarks share.

use std::fmt::Display;
use std::fs;
use std::time::Instant;

use serde_json::{Value, json};

use lab::{BUSYBOX, Kind, Lab, Spec, WITNESS, belay_image, eventually, image_name, repo, secs};

pub const CONFIG: &str = "\
podCIDRs: [10.244.0.0/16]
planes:
  - {name: data, mode: macvlan, parent: eth1, subnet: 172.20.0.0/16, namespaces: [default]}
fencing: {mode: annotated, profile: fast}
";
pub const PODS: [&str; 3] = ["default/train-0", "default/train-1", "default/train-2"];
pub const PORT: u16 = 8080;

/// Prints a heading.
pub fn step(title: impl Display) {
    println!("\n{title}");
}

/// Prints a result, which may have several lines.
pub fn note(text: impl Display) {
    text.to_string().lines().for_each(|line| println!("   {line}"));
}

/// Does `work`, and prints how long it took.
pub fn timed<T>(what: &str, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    note(format!("{:5.1} s  {what}", start.elapsed().as_secs_f64()));
    result
}

pub fn boot() -> Lab {
    belay_image();
    step("Booting etcd, the control plane and three nodes");
    timed("every node is Ready", || Lab::boot(Spec::new("demo")))
}

/// Applies the shipped example, after `change` has seen its pod's spec, and waits for the pods. Their main container
/// also serves its name, and keeps appending to a file in [`Lab::witness`], which shows when it last ran.
pub fn apply_workload(lab: &Lab, change: impl FnOnce(&mut Value)) {
    let text = fs::read_to_string(repo("examples/statefulset.yaml")).unwrap();
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(&text).unwrap();
    let set = objects.iter_mut().find(|object| object["kind"] == "StatefulSet").unwrap();
    let pod = &mut set["spec"]["template"]["spec"];
    let push = |list: &mut Value, item| list.as_array_mut().unwrap().push(item);
    push(&mut pod["volumes"], json!({"name": "witness", "hostPath": {"path": WITNESS}}));
    pod["initContainers"][0]["image"] = image_name().into();
    let main = &mut pod["containers"][0];
    let script = format!(
        "hostname >/tmp/index.html; httpd -p {PORT} -h /tmp; while :; do echo >>/witness/$POD_UID; sleep 0.1; done"
    );
    main["image"] = BUSYBOX.into();
    main["command"] = json!(["sh", "-c", script]);
    main["env"] = json!([{"name": "POD_UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}]);
    push(&mut main["volumeMounts"], json!({"name": "witness", "mountPath": "/witness"}));
    change(pod);
    lab.apply("default", &json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string());
    for pod in PODS {
        lab.await_pod(pod);
    }
}

/// Arms every node, as an operator would.
pub fn arm(lab: &Lab) {
    lab.kubectl(&["annotate", "nodes", "--all", "fencing/mode=taint"]).ok();
    for node in lab.nodes() {
        await_armed(lab, node.name());
    }
}

pub fn await_armed(lab: &Lab, node: &str) {
    eventually(&format!("{node} is armed"), secs(120), || lab.node(node).watchdog().running && lab.is_armed(node));
}

/// The node that a pod is on.
pub fn node_of(lab: &Lab, pod: &str) -> String {
    lab.get(Kind::POD, pod).unwrap()["spec"]["nodeName"].as_str().unwrap().into()
}
