//! From a cut to the taint and to the running replacement: with Belay, and with the taint applied by hand.

use std::fs;
use std::path::Path;
use std::time::SystemTime;

use belay::protocol::time::Timing;
use serde_json::{Value, json};

use crate::figures::{Sample, seconds, table};
use crate::scenario::{self, PODS, note};
use crate::timeline;
use lab::{Kind, Lab, OUT_OF_SERVICE, eventually, items, secs};

/// What followed one cut, in seconds after it.
#[derive(Clone, Copy, Debug)]
pub struct Failover {
    /// Missing if nothing stopped the node.
    pub reset: Option<f64>,
    pub taint: f64,
    /// The old pod has gone from the API, and its replacement is there.
    pub created: f64,
    /// The replacement's main container has written to the witness.
    pub running: f64,
}

pub fn run(runs: usize, drawing: &Path) -> String {
    let lab = scenario::boot();
    scenario::apply_workload(&lab, without_belay);
    let stock = repeat(&lab, runs.min(3), true);

    lab.install(&scenario::CONFIG.replace("profile: fast", "profile: fast, repeatLimit: 0"));
    scenario::arm(&lab);
    let plain = repeat(&lab, runs, false);
    lab.kubectl(&["delete", "statefulset", "train", "--cascade=foreground"]).ok();
    scenario::apply_workload(&lab, |_| {});
    let waiting = repeat(&lab, runs, false);

    let lanes =
        [("Stock Kubernetes, tainted by hand", stock), ("Belay", plain), ("Belay, and a pod that waits", waiting)];
    let baseline = Sample::of(&lanes[0].1, |run| run.running).median();
    let rows = lanes.iter().map(|(name, runs)| {
        let after = |event: fn(&Failover) -> f64| Sample::of(runs, event).show(2, "s");
        let reset = runs[0].reset.map_or("never".into(), |_| after(|run| run.reset.unwrap()));
        let (taint, created, running) = (after(|it| it.taint), after(|it| it.created), after(|it| it.running));
        let gain = baseline / Sample::of(runs, |run| run.running).median();
        format!("{name} | {} | {reset} | {taint} | {created} | {running} | {gain:.1}×", runs.len())
    });
    let rows = table("After the cut | Runs | Reset | Taint | Pod replaced | Replacement runs | Sooner by", rows);
    fs::write(drawing, timeline::draw(&lanes)).unwrap();
    format!("{rows}\n`D` is {:.2} s.\n", Timing::FAST.fence_delay().as_secs_f64())
}

/// Leaves the example's pod with only its main container and the witness.
fn without_belay(pod: &mut Value) {
    pod["initContainers"] = Value::Null;
    pod["volumes"].as_array_mut().unwrap().retain(|volume| volume["name"] == "witness");
    pod["containers"][0]["volumeMounts"].as_array_mut().unwrap().retain(|mount| mount["name"] == "witness");
}

fn repeat(lab: &Lab, runs: usize, by_hand: bool) -> Vec<Failover> {
    (0..runs).map(|_| fail_over(lab, by_hand)).inspect(|run| note(format!("{run:.2?}"))).collect()
}

fn fail_over(lab: &Lab, by_hand: bool) -> Failover {
    let old = PODS.map(|pod| lab.await_pod(pod))[1].clone();
    let victim = lab.node(old["spec"]["nodeName"].as_str().unwrap());
    // At rest, and at any phase of the heartbeats and of the kubelets' polls.
    std::thread::sleep(secs(3) + secs(1).mul_f64(fastrand::f64()));
    let (nodes, pods) = (lab.watch(Kind::NODE, ""), lab.watch(Kind::POD, "default"));
    let witness = |pod: &Value| fs::metadata(lab.witness().join(pod["metadata"]["uid"].as_str().unwrap()));

    let cut = SystemTime::now();
    lab.cut(victim.name());
    if by_hand {
        let taint = json!({"key": OUT_OF_SERVICE, "value": "nodeshutdown", "effect": "NoExecute"});
        lab.patch(Kind::NODE, victim.name(), &json!({"spec": {"taints": [taint]}}));
    }
    let is_new = |pod: &Value| pod["metadata"]["name"] == "train-1" && pod["metadata"]["uid"] != old["metadata"]["uid"];
    let created = eventually("a new pod", secs(180), || pods.first(is_new));
    let new = lab.get(Kind::POD, PODS[1]).unwrap();
    let running = eventually("the new pod runs", secs(60), || witness(&new)).created().unwrap();
    let is_tainted = |node: &Value| items(&node["spec"]["taints"]).iter().any(|it| it["key"] == OUT_OF_SERVICE);
    let taint = nodes.first(is_tainted).expect("the pod was replaced without a taint");
    let reset = victim.resets().pop().filter(|reset| *reset > cut);
    assert!(by_hand || (reset.is_some() && witness(&old).unwrap().modified().unwrap() < taint), "two copies ran");

    victim.crash();
    lab.heal(victim.name());
    victim.boot();
    if by_hand {
        lab.kubectl(&["taint", "node", victim.name(), &format!("{OUT_OF_SERVICE}-")]).ok();
    } else {
        await_full_guard(lab);
    }
    lab.await_ready(victim.name());
    let after = |at| seconds(cut, at);
    Failover { reset: reset.map(after), taint: after(taint), created: after(created), running: after(running) }
}

/// Waits until each node is armed in its present boot, and guarded by both others.
fn await_full_guard(lab: &Lab) {
    for node in lab.nodes() {
        eventually(&format!("{} is armed again", node.name()), secs(180), || {
            let record = lab.lease_record(node.name()).unwrap_or_default();
            let armed = record["state"] == "Armed" && record["bootID"] == *node.boot_id();
            if armed && items(&record["guardians"]).len() == 2 { Ok(()) } else { Err(record) }
        });
    }
}
