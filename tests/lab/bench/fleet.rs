//! Many real agents and keepers on one API server: what each costs, a mass cut, and a long outage.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant, SystemTime};

use serde_json::Value;

use crate::figures::{Sample, agents_requests, cpu, mebibytes, seconds, table};
use crate::scenario::timed;
use lab::{BareNode, Kind, Lab, NAMESPACE, OUT_OF_SERVICE, Spec, eventually, is_tainted, items, secs};

const CONFIG: &str = "fencing: {mode: taint, profile: default}";
/// An agent samples all Leases of the first fleet, and a part of those of the second.
const SMALLER: [usize; 2] = [20, 60];
const CUT: usize = 20;
/// A whole number of Lease renewals.
const SPAN: Duration = secs(60);
/// Linux has one neighbour table for all namespaces, so the lab's hosts share what each machine would have to itself.
const NEIGHBOURS_EACH: usize = 40;

pub fn run(size: usize, outage: Duration) -> String {
    check_neighbour_table(size);
    let lab = Lab::boot(Spec::new("fleet").nodes(0).install(CONFIG));
    lab.widen_real_time_budget();
    lab.controller_manager().stop();
    lab.scheduler().stop();

    let mut nodes = Vec::new();
    let rows = [SMALLER[0], SMALLER[1], size].map(|size| {
        timed(&format!("{size} nodes are armed"), || {
            nodes.extend((nodes.len()..size).map(|_| lab.add_bare_node(CONFIG, "")));
            await_guarded(&lab, &nodes);
        });
        // Until the candidates that were tried and not chosen are forgotten.
        std::thread::sleep(secs(30));
        steady_cost(&lab, &nodes)
    });
    let head = "Agents | API requests a second | Packets a second | Of those, UDP | Wards | RSS | CPU";
    let costs = table(head, rows);
    let cut = cut_some(&lab, &mut nodes);
    format!("{costs}\n{cut}\n{}", lose_the_api(&lab, &nodes, outage))
}

/// Fails unless this machine has room for the neighbours of `size` nodes.
pub fn check_neighbour_table(size: usize) {
    let limit = std::fs::read_to_string("/proc/sys/net/ipv4/neigh/default/gc_thresh3").unwrap();
    let needed = size * NEIGHBOURS_EACH;
    assert!(limit.trim().parse::<usize>().unwrap() >= needed, "set net.ipv4.neigh.default.gc_thresh3 to {needed}");
}

/// The guardians of each armed node.
fn guardians(lab: &Lab) -> BTreeMap<String, Vec<String>> {
    let name = |name: &Value| name.as_str().unwrap().to_owned();
    let armed = lab.select(Kind::LEASE, NAMESPACE, "belay.dev/state=Armed").into_iter().map(|lease| {
        let record = lab::record_in(&lease).unwrap();
        (name(&lease["metadata"]["name"]), items(&record["guardians"]).iter().map(|it| name(&it["name"])).collect())
    });
    armed.collect()
}

/// Waits until each of `nodes` is armed, with four guardians among them.
fn await_guarded(lab: &Lab, nodes: &[BareNode]) {
    let names: BTreeSet<_> = nodes.iter().map(BareNode::name).collect();
    eventually("every node has four live guardians", secs(600), || {
        std::thread::sleep(secs(1));
        let guardians = guardians(lab);
        let live = |name: &str| guardians.get(name).into_iter().flatten().filter(|it| names.contains(&***it)).count();
        names.iter().find(|name| live(name) < 4).map_or(Ok(()), Err)
    });
}

fn steady_cost(lab: &Lab, nodes: &[BareNode]) -> String {
    let processes = |node: &BareNode| ["belay", "belay-keeper"].map(|name| node.host.process(name).unwrap());
    let nodes: Vec<_> = nodes.iter().map(|node| (node, processes(node))).collect();
    let counters = || {
        let each = nodes.iter().map(|(node, processes)| {
            let cpu = processes.map(cpu).iter().sum::<Duration>().as_secs_f64() * 1e3;
            [sum_of(node, "dev", "eth0:", [1, 9]), sum_of(node, "snmp", "Udp:", [0, 3]), cpu]
        });
        (each.collect::<Vec<_>>(), agents_requests(&lab.api_metrics()), Instant::now())
    };
    let (before, requests_before, start) = counters();
    std::thread::sleep(SPAN);
    let (after, requests_after, end) = counters();
    let span = (end - start).as_secs_f64();
    let rate = |nth: usize| before.iter().zip(&after).map(|(a, b)| (b[nth] - a[nth]) / span).collect::<Sample>();

    let requests = (requests_after - requests_before) / span / nodes.len() as f64;
    assert!(requests > 0.05, "the count misses the writes of Leases");
    let chosen: Vec<_> = guardians(lab).into_values().flatten().collect();
    let wards = Sample::of(&nodes, |(node, _)| chosen.iter().filter(|name| *name == node.name()).count() as f64);
    let memory = Sample::of(&nodes, |(_, processes)| processes.iter().map(|it| mebibytes(*it, "VmRSS")).sum());
    let (packets, udp, cpu) = (rate(0).show(1, ""), rate(1).show(1, ""), rate(2).show(2, "millicores"));
    let (wards, memory) = (wards.show(0, ""), memory.show(1, "MiB"));
    format!("{} | {requests:.3} | {packets} | {udp} | {wards} | {memory} | {cpu}", nodes.len())
}

/// Adds the columns for in and out, in the last line with this title in a file of the node's `/proc/net`.
fn sum_of(node: &BareNode, file: &str, title: &str, columns: [usize; 2]) -> f64 {
    let text = node.host.network_file(file);
    let line = text.lines().rev().find_map(|line| line.trim_start().strip_prefix(title)).unwrap();
    columns.iter().map(|column| line.split_whitespace().nth(*column).unwrap().parse::<f64>().unwrap()).sum()
}

/// The nodes that were reset or tainted.
fn reset_or_tainted(lab: &Lab, nodes: &[BareNode]) -> usize {
    let is_harmed =
        |node: &&BareNode| !node.watchdog().resets.is_empty() || lab.taint(node.name(), OUT_OF_SERVICE).is_some();
    nodes.iter().filter(is_harmed).count()
}

/// Takes the nodes that it cuts out of `nodes`.
fn cut_some(lab: &Lab, nodes: &mut Vec<BareNode>) -> String {
    fastrand::shuffle(nodes);
    let victims = nodes.split_off(nodes.len() - CUT);
    let (names, guardians) = (victims.iter().map(BareNode::name).collect::<Vec<_>>(), guardians(lab));
    // A proof takes three of the four.
    let is_provable =
        |node: &&BareNode| guardians[node.name()].iter().filter(|it| names.contains(&&***it)).count() <= 1;
    let (watch, cut) = (lab.watch(Kind::NODE, ""), SystemTime::now());
    lab.cut_all(&names);

    let tainted = |node: &BareNode| watch.first(|it| it["metadata"]["name"] == node.name() && is_tainted(it));
    let taints = victims.iter().filter(is_provable).map(|node| {
        let taint = eventually(&format!("{} is tainted", node.name()), secs(180), || tainted(node));
        assert!(node.host.is_sealed(), "{} was tainted while it was heard", node.name());
        seconds(cut, taint)
    });
    let taints: Vec<_> = taints.collect();
    let proofs = victims.iter().filter(is_provable).map(|node| {
        let record = lab.lease_record(node.name()).unwrap();
        seconds(cut, humantime::parse_rfc3339(record["fence"]["at"].as_str().unwrap()).unwrap())
    });
    let proofs = proofs.collect::<Sample>().show(1, "s");
    await_guarded(lab, nodes);
    let guarded = seconds(cut, SystemTime::now());
    assert_eq!(victims.iter().filter_map(tainted).count(), taints.len(), "a node was tainted without a proof");
    assert_eq!(reset_or_tainted(lab, nodes), 0, "nodes that were not cut off were reset or tainted");
    assert!(victims.iter().all(|node| node.host.is_sealed()), "a node that is cut off is not sealed");
    format!(
        "{CUT} cut off at once: all sealed themselves. {} had three guardians left, were proven down after {proofs}, and tainted after {}. \
         The other {} nodes were neither reset nor tainted, and had four live guardians again after {guarded:.0} s.\n",
        taints.len(),
        Sample::from_iter(taints.clone()).show(1, "s"),
        nodes.len(),
    )
}

fn lose_the_api(lab: &Lab, nodes: &[BareNode], outage: Duration) -> String {
    lab.api_server().stop();
    std::thread::sleep(outage);
    let start = SystemTime::now();
    lab.api_server().start();
    lab.await_api();
    let ready = seconds(start, SystemTime::now());
    eventually("every Lease is renewed", secs(300), || {
        std::thread::sleep(secs(1));
        let leases = lab.select(Kind::LEASE, NAMESPACE, "belay.dev/state=Armed");
        let renewed =
            |lease: &&Value| humantime::parse_rfc3339(lease["spec"]["renewTime"].as_str().unwrap()).unwrap() > start;
        leases.iter().filter(renewed).count() == nodes.len()
    });
    let renewed = seconds(start, SystemTime::now());
    // Longer than any proof takes.
    std::thread::sleep(secs(45));
    assert_eq!(reset_or_tainted(lab, nodes), 0, "nodes were reset or tainted");
    format!(
        "No API server for {}: none of the {} nodes was reset or tainted. Once started, the server was ready after \
         {ready:.0} s, and all had renewed their Leases after {renewed:.0} s.\n",
        humantime::format_duration(outage),
        nodes.len(),
    )
}
