//! From the last pod's call until every pod is released: `belay wait`, and a DNS loop.

use std::fs;

use crate::caller::{self, Group};
use crate::figures::{Sample, seconds, table};
use crate::scenario::note;
use lab::{Kind, Lab, Run, eventually, items, secs, tools};

const SIZE: usize = 6;
/// Two addresses of the control plane. CoreDNS has its cache only on the second.
const RESOLVERS: [&str; 2] = ["10.77.0.1", "10.96.0.1"];

/// Milliseconds after the last pod began its wait.
#[derive(Debug)]
struct Start {
    /// A bare watch saw the slice list every pod.
    floor: f64,
    released: f64,
}

pub fn run(runs: usize) -> String {
    let lab = caller::boot();
    start_coredns(&lab);
    let lookups = |server: &str| {
        let names = format!("nslookup -type=a $(hostname | cut -d- -f1).default.svc.cluster.local {server}");
        format!("until [ $({names} | grep -c 'Address: 10.244') = {SIZE} ]; do sleep 1; done")
    };
    let ways = [
        ("`belay wait`, no plane", caller::belay_wait(SIZE, 0), "Always", runs * 4),
        ("`belay wait`, one plane", caller::belay_wait(SIZE, 1), "Always", runs * 4),
        ("`belay wait`, one plane, pods that can end", caller::belay_wait(SIZE, 1), "Never", runs * 4),
        ("`belay wait`, eight planes", caller::belay_wait(SIZE, 8), "Always", runs * 2),
        ("DNS loop, no cache", lookups(RESOLVERS[0]), "Always", runs * 2),
        ("DNS loop, `cache 30`", lookups(RESOLVERS[1]), "Always", runs.min(3)),
    ];
    let rows = ways.iter().enumerate().map(|(way, (name, script, restart_policy, runs))| {
        let group = |run| Group { lab: &lab, name: format!("way{way}run{run}"), restart_policy };
        let starts = (0..*runs).map(|run| start(&group(run), script));
        let starts: Vec<_> = starts.inspect(|start| note(format!("{name}: {start:.0?}"))).collect();
        let show = |value: fn(&Start) -> f64| Sample::of(&starts, value).show(0, "ms");
        let beyond = show(|start| start.released - start.floor.max(0.0));
        format!("{name} | {runs} | {} | {} | {beyond}", show(|start| start.floor), show(|start| start.released))
    });
    table("After the last call | Runs | Floor | All released | Beyond the later of call and floor", rows)
}

fn start(group: &Group, script: &str) -> Start {
    let (slices, last) = (group.lab.watch(Kind::ENDPOINT_SLICE, "default"), SIZE - 1);
    let listed = |count: usize| {
        eventually("the slice lists the pods", secs(120), || {
            slices.first(|slice| {
                slice["metadata"]["labels"]["kubernetes.io/service-name"] == *group.name
                    && items(&slice["endpoints"]).len() == count
            })
        })
    };
    group.create_service();
    (0..last).for_each(|rank| group.start(rank, script));
    (0..last).for_each(|rank| _ = group.moment(rank, "begins"));
    listed(last);
    // At rest, and at any phase of the loops and of the kubelets' polls.
    std::thread::sleep(secs(1).mul_f64(1.0 + fastrand::f64()));
    group.start(last, script);
    let (call, floor) = (group.moment(last, "begins"), listed(SIZE));
    // Reading logs takes CPU from what is being timed.
    std::thread::sleep(secs(1));
    let released = (0..SIZE).map(|rank| group.moment(rank, "ends")).max().unwrap();
    group.remove(0..SIZE);
    Start { floor: seconds(call, floor) * 1e3, released: seconds(call, released) * 1e3 }
}

/// With kubeadm's TTL and cache.
fn start_coredns(lab: &Lab) {
    let server = |address: &str, cache: &str| {
        let source = format!("kubernetes cluster.local {{\nkubeconfig {} lab\nttl 30\n}}", lab.kubeconfig().display());
        format!(". {{\nbind {address}\n{source}\n{cache}\n}}\n")
    };
    let (file, host) = (lab.dir().join("Corefile"), lab.control_plane());
    fs::write(&file, server(RESOLVERS[0], "") + &server(RESOLVERS[1], "cache 30")).unwrap();
    let program = tools::script("tools").arg("coredns").run().ok();
    host.spawn("coredns", &[&program, "-conf", file.to_str().unwrap()]);
    for resolver in RESOLVERS {
        eventually("CoreDNS answers", secs(60), || {
            let answer = host.sh(&format!("busybox nslookup -type=a kubernetes.default.svc.cluster.local {resolver}"));
            if answer.success() { Ok(()) } else { Err(host.log("coredns")) }
        });
    }
}
