//! The cluster and the workload that `make demo`, `make lab` and the benchmarks share.

use std::fmt::Display;
use std::fs;
use std::time::Instant;

use serde_json::{Value, json};

use lab::{BUSYBOX, Lab, Spec, belay_image, eventually, image_name, repo, secs};

pub const CONFIG: &str = "\
podCIDRs: [10.244.0.0/16]
planes:
  - {name: data, mode: macvlan, parent: eth1, subnet: 172.20.0.0/16, namespaces: [default]}
fencing: {mode: annotated, profile: fast}
";
const PODS: [&str; 3] = ["default/train-0", "default/train-1", "default/train-2"];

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

/// Applies `examples/statefulset.yaml`, and waits for its pods.
pub fn apply_workload(lab: &Lab) {
    let text = fs::read_to_string(repo("examples/statefulset.yaml")).unwrap();
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(&text).unwrap();
    let set = objects.iter_mut().find(|object| object["kind"] == "StatefulSet").unwrap();
    let pod = &mut set["spec"]["template"]["spec"];
    (pod["initContainers"][0]["image"], pod["containers"][0]["image"]) = (image_name().into(), BUSYBOX.into());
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
