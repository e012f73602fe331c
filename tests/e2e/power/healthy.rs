//! Faults that must not have a node switched off. Every node has opted in and has a pod, and every BMC can be reached.

use super::rig::{PAST_A_FENCE, Power, without_watchdog};
use lab::{CONTROL_PLANE, Signal, eventually, secs};

const NODES: [&str; 3] = ["n1", "n2", "n3"];
/// Longer than the controller waits for a node that no guardian saw go.
const PAST_A_SLOW_FENCE: std::time::Duration = secs(75);

fn rig(test: &str) -> Power {
    let power = without_watchdog("power-healthy");
    NODES.iter().for_each(|node| drop(power.start_database(test, node)));
    power
}

#[test]
#[ignore = "slow: run by make test-long"]
fn nothing_is_switched_off_during_an_api_outage_or_just_after_it() {
    let power = rig("api");
    power.api_server().stop();
    power.no_command_for(PAST_A_FENCE);
    // One node takes longer than the others to find the server again, and cannot be heard meanwhile.
    power.cut("n3");
    power.no_command_for(PAST_A_FENCE);
    power.api_server().start();
    power.await_api();
    power.power_leader();
    power.no_job_for(PAST_A_FENCE);
    power.heal("n3");
    power.settle();
    power.no_job_for(secs(5));
}

#[test]
#[ignore = "slow: run by make test-long"]
fn nothing_is_switched_off_while_only_udp_is_blocked() {
    let power = rig("udp");
    power.block_udp();
    power.no_job_for(PAST_A_SLOW_FENCE);
}

#[test]
#[ignore = "slow: run by make test-long"]
fn nothing_is_switched_off_while_only_belay_or_only_the_kubelet_is_down() {
    let power = rig("agent");
    let node = power.node("n3");
    // The kubelet starts them again when their probes fail.
    for _ in 0..PAST_A_SLOW_FENCE.as_secs() {
        node.agent().into_iter().chain(node.keeper()).for_each(|process| process.signal(Signal::SIGSTOP));
        power.no_job_for(secs(1));
    }
    node.thaw();
    power.await_renewal("belay-system/n3");
    node.kubelet().freeze();
    power.no_job_for(PAST_A_FENCE);
}

#[test]
#[ignore = "slow: run by make test-long"]
fn nothing_is_switched_off_while_an_outage_of_every_network_heals() {
    let power = rig("outage");
    power.cut_all(&[&NODES[..], &[CONTROL_PLANE]].concat());
    eventually("the armed nodes are sealed", secs(30), || ["n1", "n2"].iter().all(|it| power.node(it).is_sealed()));
    power.no_job_for(secs(40));
    // One node's switch is the last to come back.
    ["n1", "n2", CONTROL_PLANE].iter().for_each(|host| power.heal(host));
    power.power_leader();
    power.no_job_for(PAST_A_FENCE);
    power.heal_all();
    power.settle();
    power.no_job_for(secs(5));
    power.nothing_happens_for(secs(1));
}

#[test]
#[ignore = "slow: run by make test-long"]
fn an_armed_node_that_its_guardians_prove_down_is_not_switched_off() {
    let power = rig("armed");
    let (_, standby) = power.leader_and_standby();
    power.fails_over(standby, || power.cut(standby));
    power.no_job_for(PAST_A_FENCE);
    assert!(power.node(standby).is_sealed());
}
