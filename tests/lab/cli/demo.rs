//! `make demo`. Every claim that it prints is checked first.

use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::Value;

use crate::job::{self, Job, RANKS};
use crate::scenario::{self, CONFIG, note, step, timed};
use lab::{Kind, Lab, OUT_OF_SERVICE, Traffic, eventually, holds_for, is_tainted, secs};

pub fn run() {
    let lab = scenario::boot();

    step("1. Install: kubectl apply -k daemonset/");
    timed("Belay runs on every node", || lab.install_as_shipped());
    assert!(lab.nodes().iter().all(|node| node.watchdog().opens == 0), "a watchdog was opened in observe mode");
    note("As shipped it only observes: no watchdog has been opened. Now with this config:");
    note(CONFIG.lines().map(|line| format!("    {line}\n")).collect::<String>());
    timed("Belay has restarted", || lab.configure(CONFIG));

    step("2. Start a job: belay inject --run --plane data -f examples/counter.yaml | kubectl apply -f -");
    let job = Job { lab: &lab, namespace: "default".into() };
    job.provision();
    timed("three ranks have started together, and pass each step round a ring", || {
        lab.apply("default", &job::inject(&job::counter(), &["--plane", "data"]));
        job.await_steps(UNIX_EPOCH)
    });
    show_group(&lab, 1);

    step("3. Arm: kubectl annotate nodes --all fencing/mode=taint");
    timed("every node is armed", || scenario::arm(&lab));
    note("$ belay status");
    note(lab.belay("n1", &["status"]).ok());

    let target = lab.await_pod(&pod(0))["spec"]["nodeName"].as_str().unwrap().to_owned();
    step(format!("4. Lose a node: cut {target}, which runs rank 0, off from every network"));
    let (taint, resumed) = recover(&job, &target);
    show_group(&lab, 2);

    step(format!("5. Rejoin: plug {target} in. Still sealed, it learns that it is fenced, and resets"));
    timed("its taint is gone", || {
        lab.bring_back(&target);
        eventually("the taint goes", secs(120), || lab.taint(&target, OUT_OF_SERVICE).is_none());
    });
    timed("it is armed again", || scenario::await_armed(&lab, &target));

    step("6. Lose the control plane: stop the API server for 12 s, four times the length of a permit");
    stop_api_server(&job);

    step("7. Reboot the switch: every network is down for 12 s");
    cut_everything(&job);

    step(format!("From the cut: tainted in {taint:.1} s, counting again in {resumed:.1} s."));
    timed("the cluster is removed", || drop(lab));
    println!("\n`make lab` leaves such a cluster up to play with.");
}

fn pod(rank: usize) -> String {
    format!("default/count-{}", rank % RANKS)
}

/// Prints `belay groups`, and checks that all ranks have one table, and that their ring is on the plane.
fn show_group(lab: &Lab, generation: u32) {
    let table = |rank| lab.exec(&pod(rank), "main", &["cat", "/etc/peers/peers.json"]).json()["peers"].take();
    let tables: Vec<Value> = (0..RANKS).map(table).collect();
    assert!(tables.iter().all(|table| *table == tables[0]), "the pods' tables differ: {tables:?}");
    for rank in 0..RANKS {
        let next = tables[0][(rank + 1) % RANKS]["planes"]["data"]["ips"][0].as_str().unwrap();
        let connections = lab.sh_in_pod_network(&pod(rank), &format!("ss -Htn state established dst {next}")).ok();
        assert!(!connections.trim().is_empty(), "rank {rank} has no connection to {next}");
    }
    let groups = |words: &str| lab.operator(&format!("groups -n default {words}")).ok();
    let summary = groups("-o json");
    assert!(summary.replace(' ', "").contains(&format!(r#""generation":{generation},"#)), "{summary}");
    note(format!("$ belay groups count\n{}", groups("count")));
    note("All three have this table, and their ring runs between these addresses on the plane.");
}

/// The numbers of the steps that ranks have printed after `since`, with their times.
fn steps(job: &Job, since: SystemTime) -> Vec<(SystemTime, u64)> {
    job.log(since).into_iter().filter_map(|(at, line)| Some((at, line.strip_prefix("step ")?.parse().ok()?))).collect()
}

/// Returns the seconds from the cut to the taint, and to the next step.
fn recover(job: &Job, target: &str) -> (f64, f64) {
    let lab = job.lab;
    eventually("the job has a checkpoint", secs(60), || steps(job, UNIX_EPOCH).iter().any(|(_, step)| *step > 5));
    let (nodes, cut) = (lab.watch(Kind::NODE, ""), SystemTime::now());
    lab.cut(target);
    let mark = |at: SystemTime, what: &str| {
        let seconds = at.duration_since(cut).unwrap_or_default().as_secs_f64();
        note(format!("{seconds:5.1} s  {what}"));
        seconds
    };

    let sealed = eventually("the node seals itself", secs(60), || lab.node(target).is_sealed().then(SystemTime::now));
    let (stalled, last) = steps(job, UNIX_EPOCH).pop().unwrap();
    assert!(stalled < cut + secs(1), "the job went on without rank 0");
    mark(stalled, &format!("the count stops at step {last}: the other ranks block on rank 0"));
    mark(sealed, &format!("{target} is losing its permit, and seals itself: nobody can hear its pods"));
    let taint = eventually("the taint", secs(60), || nodes.first(is_tainted));
    assert!(sealed < taint, "{target} was tainted while it could be heard");
    let taint = mark(taint, &format!("a guardian has proved that, and taints it {OUT_OF_SERVICE}"));

    let resumed = job.await_steps(cut);
    let (_, first) = steps(job, resumed.started)[0];
    assert!(first > 5 && first % 5 == 1 && (last - 4..=last + 1).contains(&first), "step {first} followed step {last}");
    mark(resumed.started, "rank 0 has a new pod, and all three programs start again");
    let stepped = mark(resumed.stepped, &format!("the job counts on from its checkpoint, with step {first}"));

    let log = lab.logs(&pod(1), "main");
    let said: Vec<_> = log.lines().filter(|line| line.contains("was lost: its node was fenced")).collect();
    assert!(log.contains("generation 1 starts") && said.len() == 2, "{log}");
    note(format!("Rank 1 has kept its pod, and logged:\n    {}", said.join("\n    ")));
    (taint, stepped)
}

fn cut_everything(job: &Job) {
    let (lab, start) = (job.lab, SystemTime::now());
    lab.block("*", "*", Traffic::All);
    holds_for("every node stays on", secs(12), || lab.nodes().iter().all(|node| node.is_on()));
    assert!(lab.nodes().iter().all(|node| node.is_sealed()), "a node without a permit is not sealed");
    lab.heal_all();
    timed("every node has lifted its seal", || {
        eventually("the seals go", secs(30), || lab.nodes().iter().all(|node| node.is_on() && !node.is_sealed()));
    });
    let healed = SystemTime::now();
    eventually("the job counts on", secs(60), || !steps(job, healed).is_empty());
    assert!(job.log(start).iter().all(|(_, line)| line.starts_with("step ")), "{:?}", job.log(start));
    assert!(lab.nodes().iter().all(|node| lab.taint(node.name(), OUT_OF_SERVICE).is_none()));
    note("No node reset and none was tainted. The job counts on, with no restart.");
}

fn stop_api_server(job: &Job) {
    let (lab, start) = (job.lab, SystemTime::now());
    let all_on = || lab.nodes().iter().all(|node| node.is_on() && node.watchdog().running);
    lab.api_server().stop();
    holds_for("every node stays on and armed", secs(12), all_on);
    assert!(!steps(job, start + secs(11)).is_empty(), "the job has stopped");
    lab.api_server().start();
    lab.await_api();
    holds_for("no node is reset or tainted", secs(6), || {
        all_on() && lab.nodes().iter().all(|node| lab.taint(node.name(), OUT_OF_SERVICE).is_none())
    });
    note("No node reset and none was tainted: their guardians kept their permits running.");
    assert!(job.log(start).iter().all(|(_, line)| line.starts_with("step ")), "{:?}", job.log(start));
    let counted = steps(job, start);
    note(format!("The job counted from {} to {} meanwhile, with no restart.", counted[0].1, counted.last().unwrap().1));
}
