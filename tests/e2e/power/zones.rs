//! The loss of one of two zones, whose nodes have too few guardians left for a proof.

use serde_json::json;

use super::rig::{Power, is_job_pod, node_of};
use crate::fencing::rig::assert_says;
use lab::power::POWER_NAMESPACE;
use lab::{Kind, NodeSpec, Signal, Spec, eventually, holds_for, secs};

const LOST: [&str; 3] = ["n3", "n4", "n5"];

#[test]
#[ignore = "slow: run by make test-long"]
fn a_zone_that_is_lost_with_the_leader_fails_over_as_far_as_the_budget_lets_it() {
    let zone = |name| NodeSpec::default().label("topology.kubernetes.io/zone", name);
    let spec = Spec::new("power-zones").nodes(5).node(1, zone("a").hosts_power()).node(2, zone("a"));
    let power = Power::new(spec.node(3, zone("b").hosts_power()).node(4, zone("b")).node(5, zone("b")));
    power.discard();
    power.nodes().iter().for_each(|node| power.await_armed(node.name()));
    for name in LOST {
        // Two of the four go with it.
        let others = Vec::from_iter(["n1", "n2"].into_iter().chain(LOST).filter(|other| *other != name));
        power.await_guardians(name, &others);
    }
    let databases = LOST.map(|node| power.start_database("zone", node));
    let other = power.replica("n1");
    other.signal(Signal::SIGSTOP);
    eventually("the leader is in the zone", secs(60), || power.power_leader() == "n3");
    other.signal(Signal::SIGCONT);
    power.settle();
    let pods = power.watch(Kind::POD, POWER_NAMESPACE);

    // The zone's nodes still hear each other, so they keep their permits and run on.
    for (lost, outside) in LOST.iter().flat_map(|lost| ["n1", "n2", lab::CONTROL_PLANE].map(|it| (lost, it))) {
        power.block_both(lost, outside, lab::Traffic::All);
    }
    let first = eventually("one node is tainted", secs(180), || LOST.into_iter().find(|name| power.is_tainted(name)));
    let refused = Vec::from_iter(LOST.into_iter().filter(|name| *name != first));
    refused.iter().for_each(|name| power.await_event_saying(name, "PowerRefused", "budget"));
    power.await_counted("refused", 2);
    let table = power.operator("nodes").stdout;
    ["refused", "budget"].iter().for_each(|word| assert_says(&table, word));
    holds_for("the others stay on and untainted", secs(15), || {
        power.told_off() == [first] && refused.iter().all(|name| power.node(name).is_on() && !power.is_tainted(name))
    });

    power.patch(Kind::CONFIG_MAP, &format!("{POWER_NAMESPACE}/belay-power"), &json!({"data": {"budget": "60%"}}));
    for name in refused {
        eventually(&format!("{name} is tainted"), secs(120), || power.is_tainted(name));
        assert!(!power.node(name).is_on());
    }
    databases.iter().for_each(|pod| power.await_moved(pod, &LOST));
    assert_eq!((power.told_off(), power.jobs().len()), (LOST.map(String::from).to_vec(), 3));
    assert_eq!(pods.first(|pod| is_job_pod(pod) && LOST.contains(&&*node_of(pod))), None);
    assert!(power.reset_nodes().is_empty());
}
