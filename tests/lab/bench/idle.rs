//! What Belay costs a node on which nothing changes, and the size of its image.

use std::process::Command;
use std::time::{Duration, Instant};

use crate::figures::{Sample, cpu, mebibytes, table};
use crate::scenario;
use lab::{Lab, Run, Spec, belay_image, eventually, items, secs};

/// Enough for each node to have four guardians and four wards.
const NODES: usize = 5;
const SPAN: Duration = secs(60);

pub fn run() -> String {
    let config = scenario::CONFIG.replace("profile: fast", "profile: default");
    let lab = Lab::boot(Spec::new("idle").nodes(NODES).install(&config));
    scenario::apply_workload(&lab);
    scenario::arm(&lab);
    for node in lab.nodes() {
        eventually("four guardians", secs(120), || {
            items(&lab.lease_record(node.name()).unwrap()["guardians"]).len() == 4
        });
    }
    std::thread::sleep(secs(15));

    let processes = lab.nodes().into_iter().map(|node| [node.agent(), node.keeper(), node.kubelet().process()]);
    let processes: Vec<_> = processes.map(|found| found.map(Option::unwrap)).collect();
    let (start, before) = (Instant::now(), processes.iter().map(|it| it.map(cpu)).collect::<Vec<_>>());
    std::thread::sleep(SPAN);
    let used = processes.iter().zip(before).map(|(processes, before)| {
        let millicores = |nth: usize| (cpu(processes[nth]) - before[nth]).div_duration_f64(start.elapsed()) * 1e3;
        [0, 1, 2].map(|nth| (mebibytes(processes[nth], "VmRSS"), millicores(nth)))
    });
    let used: Vec<_> = used.collect();

    let rows =
        [("Agent", 0..1), ("Keeper", 1..2), ("Both", 0..2), ("The node's kubelet", 2..3)].map(|(name, which)| {
            let sum =
                |part: fn(&(f64, f64)) -> f64| Sample::of(&used, |node| node[which.clone()].iter().map(part).sum());
            format!("{name} | {} | {}", sum(|it| it.0).show(1, "MiB"), sum(|it| it.1).show(2, "millicores"))
        });
    let size = Command::new("sh").args(["-c", r#"gzip <"$0" | wc -c"#]).arg(belay_image()).run().ok();
    let size = size.parse::<f64>().unwrap() / 1e6;
    format!("{}\nThe image is {size:.1} MB under gzip.\n", table("Idle | RSS | CPU", rows))
}
