//! From the cut of a node with no watchdog until its power fence, beside the moment that kube-fencing waits for.

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use lab::power::{POWER_NAMESPACE, PowerCommand};
use lab::{BUSYBOX, Kind, Lab, NodeSpec, Spec, Watchdog, condition, eventually, is_tainted, items, secs};

use crate::figures::{Sample, seconds, table};
use crate::scenario::{note, step};

const VICTIM: &str = "n3";
/// How often a kubelet renews its Lease.
const RENEWAL: Duration = secs(10);
const MOMENTS: [&str; 5] = [
    "The Job is created",
    "Its container has started",
    "The node is off",
    "The node is tainted",
    "The Node is `Ready=Unknown`",
];

pub fn run(runs: u16) -> String {
    let host = NodeSpec::default().hosts_power();
    let spec =
        Spec::new("power").node(1, host.clone()).node(2, host).node(3, NodeSpec::default().watchdog(Watchdog::Missing));
    let lab = Lab::boot(spec.install("fencing: {mode: taint, profile: fast, repeatLimit: 0}"));
    lab.add_bmcs();
    lab.install_power();
    lab.apply_power_template(POWER_NAMESPACE);
    lab.enable_power(VICTIM);
    let times = Vec::from_iter((0..runs).map(|run| cut(&lab, RENEWAL * u32::from(run) / u32::from(runs))));
    assert_eq!(lab.bmc(VICTIM).commands(), vec![PowerCommand::Off; runs.into()]);
    let row = |(nth, name)| format!("{name} | {}", Sample::of(&times, |run| run[nth]).show(1, "s"));
    table(&format!("From the cut until | Runs: {runs}"), MOMENTS.iter().enumerate().map(row))
}

/// Cuts the node off `phase` after a renewal, and returns the seconds until each of the [`MOMENTS`].
fn cut(lab: &Lab, phase: Duration) -> [f64; 5] {
    step(format!("A cut {phase:.1?} after the kubelet's renewal"));
    eventually("the node is covered and guarded", secs(180), || {
        let (status, record) = (lab.power_status(VICTIM), lab.lease_record(VICTIM).unwrap_or_default());
        let untainted = items(&lab.get(Kind::NODE, VICTIM).unwrap()["spec"]["taints"]).is_empty();
        let covered = status.is_object() && status["problem"].is_null() && status["fence"].is_null();
        if untainted && covered && items(&record["guardians"]).len() == 2 { Ok(()) } else { Err((status, record)) }
    });
    let spec = json!({"nodeName": VICTIM, "containers": [{"name": "main", "image": BUSYBOX}]});
    lab.create(Kind::POD, &json!({"metadata": {"name": "work", "namespace": "default"}, "spec": spec}));
    lab.await_pod("default/work");
    let (node, nodes, jobs) = (lab.node(VICTIM), lab.watch(Kind::NODE, ""), lab.watch(Kind::JOB, POWER_NAMESPACE));
    lab.await_renewal(&format!("kube-node-lease/{VICTIM}"));
    std::thread::sleep(phase);

    let start = SystemTime::now();
    lab.cut(VICTIM);
    let off = eventually("the node is off", secs(180), || (!node.is_on()).then(SystemTime::now));
    let first = |wanted: fn(&Value) -> bool| {
        eventually("the Node changes", secs(180), || nodes.first(|it| it["metadata"]["name"] == VICTIM && wanted(it)))
    };
    let tainted = first(is_tainted);
    let unknown = first(|node| condition(node, "Ready").is_some_and(|ready| ready["status"] == "Unknown"));
    let created = jobs.first(|_| true).unwrap();
    let times = [created, container_start(lab, start), off, tainted, unknown].map(|at| seconds(start, at));
    MOMENTS.iter().zip(times).for_each(|(name, seconds)| note(format!("{seconds:6.2} s  {name}")));

    lab.heal(VICTIM);
    node.boot();
    lab.await_ready(VICTIM);
    times
}

/// By the record that containerd keeps of the first container of a Job after `since`. The API has only whole seconds.
fn container_start(lab: &Lab, since: SystemTime) -> SystemTime {
    let starts = lab.list(Kind::POD, POWER_NAMESPACE).into_iter().filter_map(|pod| {
        let container = &pod["status"]["containerStatuses"][0];
        let id = container["containerID"].as_str().filter(|_| container["name"] == "fence")?.rsplit('/').next()?;
        let status = format!("lib/containerd/io.containerd.grpc.v1.cri/containers/{id}/status");
        let status = std::fs::read(lab.node(pod["spec"]["nodeName"].as_str()?).disk_path(&status)).ok()?;
        let nanoseconds = serde_json::from_slice::<Value>(&status).unwrap()["StartedAt"].as_u64()?;
        Some(SystemTime::UNIX_EPOCH + Duration::from_nanos(nanoseconds))
    });
    starts.filter(|at| *at > since).min().expect("containerd has no record of the Job's container")
}
