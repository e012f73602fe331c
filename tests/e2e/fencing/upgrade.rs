//! An upgrade from the previous release and back, on armed nodes that run a group.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Value, json};

use super::rig::{Rig, start_witnesses, text};
use crate::ranks::{PROGRAM, Ranks, plain};
use crate::workload::Tenant;
use lab::tools::{printed_path, script};
use lab::{
    BUSYBOX, Kind, NAMESPACE, Process, Run, Spec, belay_image, eventually, holds_for, image_name_in, is_ready, items,
    repo, secs,
};

const CONFIG: &str = r#"
podCIDRs: [10.244.0.0/16]
planes: [{name: data, mode: macvlan, parent: eth1, subnet: 172.20.0.0/16, namespaces: ["*"]}]
fencing: {mode: taint}
"#;
/// Longer than a permit and two timeouts of the watchdog, on the default profile.
const PAST_A_RESET: Duration = secs(32);
const NODES: [&str; 3] = ["n1", "n2", "n3"];
const PODS: [&str; 3] = ["train-0", "train-1", "train-2"];

#[test]
#[ignore = "slow: run by make test-long"]
fn an_upgrade_and_a_rollback_disturb_no_node_and_no_pod_and_a_failover_works_after_each() {
    let folder = printed_path(&script("previous-release").run()).to_owned();
    let previous = Build::new(folder.join("daemonset"), &folder.join("belay-image"));
    let current = Build::new(repo("daemonset"), &belay_image().with_extension(""));
    assert_ne!(previous.image, current.image);
    assert!(previous.agent != current.agent && previous.keeper != current.keeper, "the two builds share a program");

    let rig = Rig::new(Spec::new("upgrade").setup(start_witnesses));
    rig.discard();
    rig.load_image_archive(&folder.join("belay-image.tar"));
    previous.apply(&rig);
    rig.await_rollout();
    rig.settle();
    assert_eq!(previous.nodes(&rig), NODES);

    // The pods keep the previous release's `belay wait`, as a workload does that nobody has edited since.
    let tenant = Tenant::new(&rig, "upgrade");
    let example = fs::read_to_string(folder.join("examples/statefulset.yaml")).unwrap();
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(&example).unwrap();
    let pod = &mut objects[1]["spec"]["template"]["spec"];
    pod["initContainers"][0]["image"] = previous.image.as_str().into();
    pod["containers"][0]["image"] = BUSYBOX.into();
    tenant.create_all(&objects);
    tenant.group(&PODS);

    rolls_out_unnoticed(&rig, &tenant, &previous, &current);
    fails_over_and_rejoins(&rig, &tenant);
    assert_eq!(current.nodes(&rig), NODES);

    // The previous release cannot restart these, but must neither stop them nor keep their pods from ending.
    let ranks = Ranks::start(&rig, "rollback", "", &plain("statefulset", PROGRAM));
    let running = ranks.run(1, 3);
    rolls_out_unnoticed(&rig, &tenant, &current, &previous);
    assert!(running.iter().all(|pod| !ranks.output(pod).contains(" ends")));
    ranks.kept(&running);
    rig.delete(Kind::STATEFUL_SET, &ranks.at("train"));
    eventually("their pods go", secs(120), || rig.list(Kind::POD, "rollback").is_empty());
    // The changelog's step, since the previous release would not tell these filters of a new peer.
    for pod in PODS {
        rig.sh_in_pod_network(&tenant.at(pod), "nft delete table netdev belay-tenant").ok();
    }
    fails_over_and_rejoins(&rig, &tenant);
    assert_eq!(previous.nodes(&rig), NODES);
}

/// One version of Belay.
struct Build {
    manifests: PathBuf,
    image: String,
    agent: Vec<u8>,
    keeper: Vec<u8>,
}

impl Build {
    fn new(manifests: PathBuf, binaries: &Path) -> Self {
        let read = |name| fs::read(binaries.join(name)).unwrap();
        Self { image: image_name_in(&manifests), manifests, agent: read("belay"), keeper: read("belay-keeper") }
    }

    fn apply(&self, rig: &Rig) {
        rig.kubectl(&["apply", "-k", rig.manifests_from(&self.manifests, CONFIG).to_str().unwrap()]).ok();
    }

    /// The pod of this build on a node, if the node has one.
    fn pod(&self, rig: &Rig, node: &str) -> Option<Value> {
        rig.belay_pod(node).filter(|pod| items(&pod["spec"]["containers"]).iter().all(|it| it["image"] == self.image))
    }

    /// The nodes whose agent and keeper are this build's programs, byte for byte.
    fn nodes(&self, rig: &Rig) -> Vec<&'static str> {
        let program = |process: Process| fs::read(format!("/proc/{}/exe", process.pid)).unwrap();
        let runs = |node: &&str| program(rig.agent(node)) == self.agent && program(rig.keeper(node)) == self.keeper;
        NODES.into_iter().filter(runs).collect()
    }
}

fn rolls_out_unnoticed(rig: &Rig, tenant: &Tenant, from: &Build, to: &Build) {
    let pods = PODS.map(|pod| describe(tenant, pod));
    all_reach_each_other(tenant);
    let resets = rig.reset_nodes();
    let fences = || NODES.map(|node| rig.events(node, "Fenced").len());
    let fences_before = fences();
    let undisturbed = || rig.reset_nodes() == resets && !NODES.iter().any(|node| rig.is_tainted(node));
    let await_new_pod = |nodes: &[&'static str], wanted: fn(&Value) -> bool| {
        eventually(&format!("one of {nodes:?} gets {}", to.image), secs(180), || {
            assert!(undisturbed(), "a node was reset or tainted during the rollout");
            nodes.iter().copied().find(|node| to.pod(rig, node).as_ref().is_some_and(wanted))
        })
    };

    // Without its controller, the rollout halts after the first node.
    to.apply(rig);
    let first = await_new_pod(&NODES, |_| true);
    rig.controller_manager().stop();
    await_new_pod(&[first], is_ready);
    rig.settle();
    assert_eq!((to.nodes(rig), from.nodes(rig).len()), (vec![first], 2));
    // The kubelet does not repeat a registration that fails for lack of the API, and nor does the previous release.
    let pod = format!("{NAMESPACE}/{}", text(&to.pod(rig, first).unwrap()["metadata"]["name"]));
    eventually("the kubelet registers the CSI driver", secs(60), || {
        rig.logs(&pod, "agent").contains("has registered the CSI driver")
    });

    // Now only the heartbeats between the two builds can renew the first node's permit.
    rig.api_server().stop();
    holds_for("no node of a mixed cluster resets without the API", PAST_A_RESET, || rig.reset_nodes() == resets);
    assert!(rig.nodes().iter().all(|node| node.watchdog().running));
    rig.api_server().start();
    rig.await_api();
    all_reach_each_other(tenant);
    rig.controller_manager().start();

    for node in NODES {
        await_new_pod(&[node], is_ready);
    }
    rig.settle();
    assert_eq!(to.nodes(rig), NODES);
    holds_for("every node stays armed, and none is reset or tainted", PAST_A_RESET, || {
        undisturbed() && NODES.iter().all(|node| rig.is_armed(node))
    });
    assert_eq!(fences(), fences_before);
    assert_eq!(PODS.map(|pod| describe(tenant, pod)), pods);
    all_reach_each_other(tenant);
}

fn fails_over_and_rejoins(rig: &Rig, tenant: &Tenant) {
    let old = tenant.pod("train-1");
    let node = text(&old["spec"]["nodeName"]);
    let mut resets = rig.reset_nodes();
    rig.fails_over(&node, || rig.cut(&node));

    for pod in PODS {
        eventually(&format!("{pod} is Ready on another node than {node}"), secs(180), || {
            rig.get(Kind::POD, &tenant.at(pod)).filter(|pod| pod["spec"]["nodeName"] != node && is_ready(pod))
        });
    }
    let table = tenant.table("train-1");
    assert_ne!(table["peers"][1]["uid"], old["metadata"]["uid"]);
    for (rank, pod) in PODS.into_iter().enumerate() {
        let peer = &table["peers"][rank];
        assert_eq!(peer["uid"], tenant.pod(pod)["metadata"]["uid"]);
        assert_eq!(peer["planes"]["data"]["ips"], json!([plane_address(tenant, pod)]));
    }
    all_reach_each_other(tenant);

    rig.rejoin(&node);
    rig.await_event(&node, "Fenced");
    rig.await_rollout();
    rig.settle();
    resets.push(node);
    resets.sort();
    assert_eq!(rig.reset_nodes(), resets);
}

/// What a rollout must leave as it is. A NIC that was made anew would have another index.
fn describe(tenant: &Tenant, name: &str) -> Value {
    let (pod, nic) = (tenant.lab.await_pod(&tenant.at(name)), plane_nic(tenant, name));
    let statuses = ["initContainerStatuses", "containerStatuses"].iter().flat_map(|key| items(&pod["status"][key]));
    json!({
        "uid": pod["metadata"]["uid"],
        "podIPs": pod["status"]["podIPs"],
        "containers": statuses.map(|it| [&it["containerID"], &it["restartCount"]]).collect::<Vec<_>>(),
        "nic": {"index": nic["ifindex"], "mac": nic["address"], "address": plane_address(tenant, name)},
        "table": tenant.table(name),
    })
}

fn all_reach_each_other(tenant: &Tenant) {
    let pods = PODS.map(|pod| (pod, plane_address(tenant, pod)));
    for (from, source) in pods {
        for (to, target) in pods.into_iter().filter(|(to, _)| *to != from) {
            assert_eq!(tenant.connect(from, to, target), source);
        }
    }
}

fn plane_nic(tenant: &Tenant, pod: &str) -> Value {
    tenant.lab.sh_in_pod_network(&tenant.at(pod), "ip -j addr show dev data").json()[0].take()
}

fn plane_address(tenant: &Tenant, pod: &str) -> IpAddr {
    text(&plane_nic(tenant, pod)["addr_info"][0]["local"]).parse().unwrap()
}
