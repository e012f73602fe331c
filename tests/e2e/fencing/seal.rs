//! A node that is cut off seals itself. The witness is a host across the network.

use std::collections::BTreeMap;
use std::io::Write;
use std::net::{Ipv4Addr, UdpSocket};
use std::time::{Duration, SystemTime};

use belay::sys::pass::Pass;
use nix::libc::{AF_INET, SOCK_DGRAM};
use nix::sys::socket::{SockaddrIn, bind, setsockopt, sockopt};
use serde_json::{Value, json};

use super::rig::{Rig, start_witnesses, text};
use super::seal_witness::{ON_THE_PLANE, WITNESS, Witness, add_witness};
use crate::ranks::{Ranks, name};
use crate::workload::example;
use lab::{CONTROL_PLANE, Lab, Signal, Spec, eventually, holds_for, secs};

const NODES: [&str; 3] = ["n1", "n2", "n3"];
/// Each node speaks on the pod network, on a plane, and from its own namespace, as a pod with `hostNetwork` does.
const PATHS: usize = 3;
/// Long enough for TCP to send again what it has held since a cut on the fast profile.
const RETRANSMISSION: Duration = secs(10);

fn armed(profile: &str) -> Rig {
    // The witness is in the plane's range, and the tenants' filter must not stop what the seal lets through.
    let config = format!(
        "fencing: {{mode: taint, profile: {profile}, repeatLimit: 0}}\npodCIDRs: [10.244.0.0/16]\n\
         planes: [{{name: data, mode: macvlan, parent: eth1, subnet: 172.20.0.0/16, namespaces: ['*'], isolation: none}}]"
    );
    let setup = |lab: &Lab| {
        start_witnesses(lab);
        add_witness(lab);
    };
    let rig = Rig::new(Spec::new(&format!("seal-{profile}")).install(&config).setup(setup));
    rig.settle();
    for node in NODES {
        eventually(&format!("{node} says that it would seal itself"), secs(60), || {
            let record = rig.record(node);
            if record["onIsolation"]["action"] == "seal" { Ok(()) } else { Err(record) }
        });
    }
    rig
}

/// `examples/counter.yaml` with one rank on each node, and the witness that hears them.
struct Job<'a> {
    ranks: Ranks<'a>,
    pods: Vec<Value>,
    witness: Witness,
}

impl<'a> Job<'a> {
    fn start(rig: &'a Rig, namespace: &str) -> Self {
        let [_claim, service, mut set] = example("counter").try_into().unwrap();
        let pod = &mut set["spec"]["template"]["spec"];
        pod["volumes"] = json!([{"name": "checkpoints", "emptyDir": {}}]);
        pod["terminationGracePeriodSeconds"] = 1.into();
        // As docs/seal.md advises. Kubernetes itself may evict a pod whose node has been unreachable for 5 minutes.
        let unreachable = "node.kubernetes.io/unreachable";
        pod["tolerations"] =
            json!([{"key": unreachable, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 900}]);
        pod["topologySpreadConstraints"] = json!([{
            "maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "DoNotSchedule",
            "nodeTaintsPolicy": "Honor", "labelSelector": {"matchLabels": {"app": "count"}},
        }]);
        let script = &mut pod["containers"][0]["command"][2];
        *script = format!("echo \"start $BELAY_GENERATION $BELAY_DIGEST\"\n{}", text(script)).into();
        let ranks = Ranks::start(rig, namespace, "--plane data", &[set, service]);
        let (pods, witness) = (ranks.run(1, NODES.len()), Witness::listen(rig));
        let job = Self { ranks, pods, witness };
        for node in NODES {
            rig.in_pod_network(&job.pod_on(node), || {
                job.witness.add_voices(&format!("{node} pod"), job.witness.ip);
                job.witness.add_voices(&format!("{node} plane"), ON_THE_PLANE);
            });
            rig.node(node).host().in_network(|| job.witness.add_voices(&format!("{node} host"), job.witness.ip));
        }
        job.witness.await_voices(NODES.len() * PATHS * 2, "", SystemTime::now());
        job.await_step();
        job
    }

    fn pod_on(&self, node: &str) -> String {
        self.ranks.at(&name(self.pods.iter().find(|pod| pod["spec"]["nodeName"] == node).unwrap()))
    }

    /// Waits until a step has gone all the way round the ring.
    fn await_step(&self) {
        let steps = || self.ranks.output(&self.ranks.pods()[0]).matches("\nstep ").count();
        let before = steps();
        eventually("the job makes a step", secs(300), || steps() > before + 1);
    }

    /// Checks for this long that nothing of `node` has been heard after `since`, while the others are.
    #[track_caller]
    fn is_silent(&self, node: &str, since: SystemTime, span: Duration) {
        let start = SystemTime::now();
        holds_for(&format!("{node} is not heard"), span, || {
            Some(self.witness.heard(node, since)).filter(BTreeMap::is_empty).ok_or(self.witness.heard(node, since))
        });
        self.witness.await_voices((NODES.len() - 1) * PATHS, "udp", start);
    }
}

/// Cuts `node` off from all but the witness.
fn cut_from_the_cluster(rig: &Rig, node: &str) {
    for other in NODES.into_iter().chain([CONTROL_PLANE]).filter(|other| *other != node) {
        rig.block_both(node, other, lab::Traffic::All);
    }
}

/// Waits for the taint, and returns the time of the proof.
fn await_proof(rig: &Rig, node: &str) -> SystemTime {
    eventually(&format!("{node} is tainted"), secs(90), || rig.is_tainted(node));
    assert!(rig.node(node).is_on(), "{node} has reset, where it should have sealed itself");
    humantime::parse_rfc3339(&text(&rig.record(node)["fence"]["at"])).unwrap()
}

fn outlasts_an_outage(profile: &str, outage: Duration) {
    let rig = armed(profile);
    let job = Job::start(&rig, &format!("outage-{}", outage.as_secs()));
    rig.cut_all(&[&NODES[..], &[CONTROL_PLANE, WITNESS]].concat());
    rig.none_resets_for(outage);
    for node in NODES {
        assert!(rig.node(node).is_sealed(), "{node} is not sealed");
    }
    let healed = SystemTime::now();
    rig.heal_all();

    let datagrams = job.witness.await_voices(NODES.len() * PATHS, "udp", healed);
    // A connection waits for its own timer, which has doubled with each loss.
    let connections = job.witness.await_voices(NODES.len() * PATHS, "tcp", healed);
    job.await_step();
    println!(
        "after {outage:?} on {profile}: traffic flows {datagrams:.2?} after the heal, old connections {connections:.2?}"
    );
    rig.nothing_happens_for(secs(1));
    job.ranks.run(1, NODES.len());
    job.ranks.kept(&job.pods);
}

#[test]
fn every_network_is_down_for_30_s_and_the_job_goes_on_in_the_same_pods() {
    outlasts_an_outage("fast", secs(30));
}

#[test]
#[ignore = "slow: run by make test-long"]
fn on_the_default_profile_too_an_outage_of_30_s_costs_nothing() {
    outlasts_an_outage("default", secs(30));
}

#[test]
#[ignore = "slow: run by make test-long"]
fn an_outage_of_8_minutes_costs_nothing() {
    outlasts_an_outage("default", secs(8 * 60));
}

#[test]
fn a_node_that_has_failed_over_is_never_heard_again_and_resets_once_the_cut_heals() {
    let rig = armed("fast");
    let job = Job::start(&rig, "failed-over");
    let mut closed = rig.in_pod_network(&job.pod_on("n2"), || job.witness.connect("n2 closed socket", ON_THE_PLANE));
    rig.block_both("n2", WITNESS, lab::Traffic::All);
    cut_from_the_cluster(&rig, "n2");
    // The kernel goes on sending this when no process has the socket any more.
    closed.write_all(b"last words").unwrap();
    drop(closed);
    let proof = await_proof(&rig, "n2");

    // The node resets as soon as it reaches the cluster, so the way to the witness heals first.
    rig.heal(WITNESS);
    job.is_silent("n2", proof, RETRANSMISSION);
    job.ranks.run(2, NODES.len());
    rig.none_resets_for(secs(0));

    rig.heal("n2");
    rig.await_resets(&["n2"]);
    rig.rejoin("n2");
    job.is_silent("n2", proof, secs(1));
}

#[test]
#[ignore = "slow: run by make test-long"]
fn neither_forgery_nor_a_flush_nor_a_new_nic_nor_the_keepers_death_gets_through_the_seal() {
    let rig = armed("fast");
    let (job, node) = (Job::start(&rig, "get-through"), rig.node("n2"));
    // More than a pod could know: these have the real pass, as their group and their mark, and the keeper's port.
    let pass = Pass::open(&node.host().path("/run/belay-keeper")).unwrap();
    let port = belay::config::Config::default().fencing.port.get();
    let forged = rig.in_pod_network(&job.pod_on("n2"), || pass.socket(AF_INET.into(), SOCK_DGRAM.into())).unwrap();
    setsockopt(&forged, sockopt::Mark, &pass.gid()).unwrap();
    bind(std::os::fd::AsRawFd::as_raw_fd(&forged), &SockaddrIn::new(0, 0, 0, 0, port)).unwrap();
    let forged = UdpSocket::from(forged);
    job.witness.add_datagrams("n2 forged on the plane", forged.try_clone().unwrap(), ON_THE_PLANE);
    job.witness.add_datagrams("n2 forged on the pod network", forged, job.witness.ip);
    job.witness.await_voices(2, "forged", SystemTime::now());

    cut_from_the_cluster(&rig, "n2");
    let proof = await_proof(&rig, "n2");
    job.is_silent("n2", proof, secs(1));

    node.sh("nft flush ruleset").ok();
    job.is_silent("n2", proof, secs(2));

    rig.add_nic(&node.host());
    let (address, to) = (Ipv4Addr::new(10, 77, 0, 250), job.witness.ip);
    node.sh(&format!("ip link set eth3 up; ip address add {address}/32 dev eth3; ip route add {to} dev eth3")).ok();
    job.is_silent("n2", proof, secs(2));
    // The new NIC does lead to the witness, for what has the pass.
    let passing = node.host().in_network(|| pass.socket(AF_INET.into(), SOCK_DGRAM.into())).unwrap();
    job.witness.add_datagrams("with the pass", passing.into(), to);
    job.witness.await_voices(1, "with the pass", proof);
    rig.none_resets_for(secs(0));

    // A successor may hold the seal, or the watchdog may fire.
    rig.keeper("n2").signal(Signal::SIGKILL);
    job.is_silent("n2", proof, RETRANSMISSION);
    rig.heal("n2");
    rig.await_resets(&["n2"]);
    rig.rejoin("n2");
    job.is_silent("n2", proof, secs(1));
}

#[test]
#[ignore = "slow: run by make test-long"]
fn a_sealed_node_resets_when_another_way_out_appears() {
    let rig = armed("fast");
    cut_from_the_cluster(&rig, "n2");
    await_proof(&rig, "n2");
    rig.node("n2").sh("mkdir /sys/class/infiniband/mlx5_0").ok();
    rig.await_resets(&["n2"]);
    rig.rejoin("n2");
}
