//! Three real callers in a large group with eight planes. The other pods exist only in the API, and one host answers
//! probes for all of them.

use std::fs;
use std::net::Ipv4Addr;

use serde_json::{Value, json};

use crate::caller::{self, Group};
use crate::figures::{Sample, cpu, mebibytes, seconds, table};
use crate::scenario::{note, timed};
use lab::{Kind, Lab, eventually, items, secs};

const CALLERS: usize = 3;
const WRITERS: usize = 8;
/// The node of the other pods.
const ELSEWHERE: &str = "elsewhere";
/// The first of their 8,192 addresses.
const FIRST_IP: Ipv4Addr = Ipv4Addr::new(10, 244, 96, 0);
/// What a limit on the container would have to allow, under either version of control groups.
const SAY_PEAK: &str = "cd /sys/fs/cgroup; echo peak $(cat memory.peak || cat memory/memory.max_usage_in_bytes)";

#[derive(Debug)]
struct Cost {
    /// Seconds from the last call to the last release.
    wait: f64,
    /// The rest are for the worst of the callers and their agents, in seconds, MiB and entries.
    agent_cpu: f64,
    agent_memory: f64,
    caller_memory: f64,
    neighbours: f64,
}

pub fn run(runs: usize) -> String {
    let lab = caller::boot();
    lab.scheduler().stop();
    lab.create(Kind::NODE, &json!({"metadata": {"name": ELSEWHERE}}));
    let mac = answer_probes(&lab);
    let group = Group { lab: &lab, name: "large".into(), restart_policy: "Always" };
    let mut made = CALLERS;
    let rows = [50, 500, 5000].map(|size| {
        // Without the Service, no slice is rewritten for each pod.
        lab.delete(Kind::SERVICE, "default/large");
        timed(&format!("{size} pods are in the API"), || {
            std::thread::scope(|scope| {
                for writer in 0..WRITERS {
                    let (group, mac) = (&group, &mac);
                    scope.spawn(move || (made + writer..size).step_by(WRITERS).for_each(|rank| peer(group, rank, mac)));
                }
            })
        });
        made = size;
        group.create_service();
        eventually("the slices list them", secs(300), || {
            let slices = lab.select(Kind::ENDPOINT_SLICE, "default", "kubernetes.io/service-name=large");
            slices.iter().map(|slice| items(&slice["endpoints"]).len()).sum::<usize>() == size - CALLERS
        });
        let costs: Vec<_> = (0..runs).map(|_| call(&group, size)).inspect(|it| note(format!("{it:.2?}"))).collect();
        let show = |value: fn(&Cost) -> f64, decimals, unit| Sample::of(&costs, value).show(decimals, unit);
        let (wait, cpu) = (show(|it| it.wait, 2, "s"), show(|it| it.agent_cpu, 2, "s"));
        let (agent, caller) = (show(|it| it.agent_memory, 0, "MiB"), show(|it| it.caller_memory, 0, "MiB"));
        format!("{size} | {wait} | {cpu} | {agent} | {caller} | {}", show(|it| it.neighbours, 0, ""))
    });
    table(
        "Peers | Last call to release | Agent's CPU | Agent's peak RSS | Init container's peak memory | Neighbours in a pod",
        rows,
    )
}

/// Returns the MAC that answers.
fn answer_probes(lab: &Lab) -> String {
    let host = lab.add_host("peers");
    for (_, net) in caller::rails() {
        host.sh(&format!("ip route add 172.{net}.0.0/16 dev eth1; ip route add local 172.{net}.96.0/19 dev lo")).ok();
    }
    host.sh("ip -j link show eth1").json()[0]["address"].as_str().unwrap().into()
}

/// A pod that has its address and has recorded its planes, and still waits.
fn peer(group: &Group, rank: usize, mac: &str) {
    let mut pod = group.manifest(rank, ELSEWHERE, &caller::belay_wait(5000, 8));
    pod["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
    let uid = group.lab.create(Kind::POD, &pod)["metadata"]["uid"].take();
    let ip = Ipv4Addr::from_bits(FIRST_IP.to_bits() + rank as u32);
    let [_, _, high, low] = ip.octets();
    let nic = |(name, net): (String, u8)| {
        (name.clone(), json!({"interface": name, "ips": [Ipv4Addr::new(172, net, high, low)], "mac": mac, "mtu": 1500}))
    };
    let planes = Value::from_iter(caller::rails().map(nic));
    let record = json!({"version": 1, "uid": uid, "sandbox": format!("0-{rank:x}-1"), "ips": [ip], "planes": planes});
    let patch = json!({
        "metadata": {"annotations": {"belay.dev/member": record.to_string()}},
        "status": {"podIP": ip, "podIPs": [{"ip": ip}]},
    });
    group.lab.patch(Kind::POD, &format!("{}/status", group.pod(rank)), &patch);
}

/// No agent knows the group beforehand, so each lists all of it.
fn call(group: &Group, size: usize) -> Cost {
    let agents: Vec<_> = group.lab.nodes().iter().map(|node| node.agent().unwrap()).collect();
    // This resets a process's peak RSS.
    agents.iter().for_each(|agent| fs::write(format!("/proc/{}/clear_refs", agent.pid), "5").unwrap());
    let before: Vec<_> = agents.iter().map(|agent| cpu(*agent)).collect();
    (0..CALLERS).for_each(|rank| group.start(rank, &format!("{}; {SAY_PEAK}", caller::belay_wait(size, 8))));
    let last = |word| (0..CALLERS).map(|rank| group.moment(rank, word)).max().unwrap();
    let wait = seconds(last("begins"), last("ends"));

    let worst = |value: &dyn Fn(usize) -> f64| (0..CALLERS).map(value).collect::<Sample>().worst();
    let cost = Cost {
        wait,
        agent_cpu: worst(&|rank| (cpu(agents[rank]) - before[rank]).as_secs_f64()),
        agent_memory: worst(&|rank| mebibytes(agents[rank], "VmHWM")),
        caller_memory: worst(&|rank| {
            let log = group.log(rank);
            assert!(log.contains(&format!("released: {size} of {size}")), "{log}");
            log.lines().find_map(|line| line.strip_prefix("peak ")).unwrap().parse::<f64>().unwrap()
                / f64::from(1 << 20)
        }),
        neighbours: worst(&|rank| {
            items(&group.lab.sh_in_pod_network(&group.pod(rank), "ip -j -4 neighbour show").json()).len() as f64
        }),
    };
    group.remove(0..CALLERS);
    cost
}
