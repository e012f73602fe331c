//! `make demo`. Every claim that it prints is checked first.

use std::fs;
use std::time::SystemTime;

use serde_json::Value;

use crate::scenario::{self, CONFIG, PODS, PORT, note, step, timed};
use lab::{Kind, Lab, OUT_OF_SERVICE, eventually, holds_for, is_ready, items, secs};

pub fn run() {
    let lab = scenario::boot();

    step("1. Install: kubectl apply -k daemonset/");
    timed("Belay runs on every node", || lab.install_as_shipped());
    assert!(lab.nodes().iter().all(|node| node.watchdog().opens == 0), "a watchdog was opened in observe mode");
    note("As shipped it only observes: no watchdog has been opened. Now with this config:");
    note(CONFIG.lines().map(|line| format!("    {line}\n")).collect::<String>());
    timed("Belay has restarted", || lab.configure(CONFIG));

    step("2. Start together: examples/statefulset.yaml, whose init container runs `belay wait --plane data`");
    timed("all three pods have passed the barrier and run", || scenario::apply_workload(&lab, |_| {}));
    show_peers(&lab);
    let tables = PODS.map(|pod| table(&lab, pod));
    assert!(tables.iter().all(|table| table["peers"] == tables[0]["peers"]), "the pods' tables differ: {tables:?}");
    note(format!("All three have this table, digest {}.", tables[0]["digest"].as_str().unwrap()));

    step("3. Arm: kubectl annotate nodes --all fencing/mode=taint");
    timed("every node is armed", || scenario::arm(&lab));
    note("$ belay status");
    note(lab.belay("n1", &["status"]).ok());

    let target = scenario::node_of(&lab, PODS[1]);
    step(format!("4. Fail over: cut {target}, which runs train-1, off from every network"));
    let (taint, replacement) = fail_over(&lab, &target);
    show_peers(&lab);

    step(format!("5. Rejoin: plug {target} in and boot it"));
    lab.heal(&target);
    timed("its taint is gone", || {
        lab.node(&target).boot();
        eventually("the taint goes", secs(120), || lab.taint(&target, OUT_OF_SERVICE).is_none());
    });
    timed("it is armed again", || scenario::await_armed(&lab, &target));

    step("6. Lose the control plane: stop the API server for 12 s, four times the length of a permit");
    stop_api_server(&lab);

    step(format!("From the cut: tainted in {taint:.1} s, replacement running in {replacement:.1} s."));
    timed("the cluster is removed", || drop(lab));
    println!("\n`make lab` leaves this cluster up to play with.");
}

/// Prints the table of train-1, and checks that train-0 reaches each peer in it at its address on the plane.
fn show_peers(lab: &Lab) {
    for peer in items(&table(lab, PODS[1])["peers"]) {
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let (pod, node, ip) = (text(&peer["pod"]), text(&peer["node"]), text(&peer["planes"]["data"]["ips"][0]));
        eventually(&format!("{pod} answers at {ip}"), secs(30), || {
            lab.exec(PODS[0], "main", &["wget", "-qO-", &format!("http://{ip}:{PORT}")]).stdout.trim() == pod
        });
        note(format!("rank {}  {pod} on {node}  data {ip}  answers train-0", peer["rank"]));
    }
}

fn table(lab: &Lab, pod: &str) -> Value {
    lab.exec(pod, "main", &["cat", "/etc/peers/peers.json"]).json()
}

/// Returns the seconds from the cut to the taint, and to the running replacement.
fn fail_over(lab: &Lab, target: &str) -> (f64, f64) {
    let uid = |pod: &Value| pod["metadata"]["uid"].as_str().unwrap().to_owned();
    let old = uid(&lab.await_pod(PODS[1]));
    let written = |uid: &str| fs::metadata(lab.witness().join(uid)).and_then(|file| file.modified());
    let cut = SystemTime::now();
    lab.cut(target);
    let mark = |at: SystemTime, what: &str| {
        let seconds = at.duration_since(cut).unwrap_or_default().as_secs_f64();
        note(format!("{seconds:5.1} s  {what}"));
        seconds
    };

    let reset = eventually("the node resets", secs(60), || lab.node(target).resets().pop());
    mark(reset, &format!("{target} has lost its permit, and its watchdog resets it"));
    // The taint came between the start of the last look that missed it and the end of the first that saw it.
    let mut untainted = cut;
    eventually("the taint", secs(60), || {
        let now = SystemTime::now();
        lab.taint(target, OUT_OF_SERVICE).map(drop).or_else(|| {
            untainted = now;
            None
        })
    });
    let taint = mark(SystemTime::now(), &format!("a guardian has proved that, and taints it {OUT_OF_SERVICE}"));
    let is_new = |pod: &Value| uid(pod) != old && written(&uid(pod)).is_ok();
    eventually("the replacement", secs(120), || lab.get(Kind::POD, PODS[1]).filter(is_new));
    let there = scenario::node_of(lab, PODS[1]);
    let replacement = mark(SystemTime::now(), &format!("a new train-1 has passed `belay wait` and runs on {there}"));
    eventually("the replacement is Ready", secs(60), || lab.get(Kind::POD, PODS[1]).filter(is_ready));

    let margin = untainted.duration_since(written(&old).unwrap()).expect("the old pod wrote after the taint");
    note(format!(
        "A file outside the cluster shows the old pod's last write {:.1} s before the taint.",
        margin.as_secs_f64()
    ));
    (taint, replacement)
}

fn stop_api_server(lab: &Lab) {
    let all_on = || lab.nodes().iter().all(|node| node.is_on() && node.watchdog().running);
    lab.api_server().stop();
    holds_for("every node stays on and armed", secs(12), all_on);
    lab.api_server().start();
    lab.await_api();
    holds_for("no node is reset or tainted", secs(6), || {
        all_on() && lab.nodes().iter().all(|node| lab.taint(node.name(), OUT_OF_SERVICE).is_none())
    });
    note("No node reset and none was tainted: their guardians kept their permits running.");
}
