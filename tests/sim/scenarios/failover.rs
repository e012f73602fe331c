//! From the proof to the taint, and back into the cluster (rules 8 and 10).

use super::*;
use crate::protocol::node::Taint;
use crate::seed::BRISK;
use crate::world::MS;

scenarios![
    another_guardian_finishes_wherever_the_prover_dies,
    a_restarted_prover_finishes_wherever_it_died,
    a_node_whose_kubelet_is_back_without_the_agent_is_not_tainted,
    a_node_whose_agent_is_back_before_the_kubelet_is_not_tainted,
    a_node_that_boots_while_the_prover_stalls_is_not_tainted,
    a_node_that_replaces_the_fenced_one_is_not_tainted,
    a_stalled_prover_deletes_no_pod_of_the_next_boot,
    a_node_rejoins_only_once_its_old_pods_are_gone,
    a_node_rejoins_once_its_csi_driver_has_registered,
    a_node_whose_csi_driver_never_registers_rejoins_all_the_same,
    kubernetes_gets_one_head_start_however_many_pods_there_are,
    a_pod_goes_as_soon_as_kubernetes_has_marked_it,
    a_foreign_taint_is_left_to_its_owner,
    a_node_that_is_fenced_again_and_again_stays_tainted,
    a_node_without_an_agent_is_no_guardian_and_is_never_tainted,
];

/// A prover's calls from the proof on, and how many of each kind come before it.
const STEPS: [(Call, usize); 17] = [
    (Call::ReadBudget, 0),
    (Call::WriteFenced, 0),
    (Call::ReadNode, 0),
    (Call::ListPods, 0),
    (Call::NoSchedule, 0),
    (Call::OtherWrite, 0),
    (Call::MarkPod, 0),
    (Call::TerminatePod, 0),
    (Call::ReadNode, 1),
    (Call::DeletePod, 0),
    (Call::ReadNode, 2),
    (Call::Taint, 0),
    (Call::ListPods, 1),
    (Call::ReadNode, 3),
    (Call::MarkPod, 1),
    (Call::DeletePod, 1),
    (Call::WriteOutcome, 0),
];

/// n0 dies, and n1, the only agent that runs, is killed at each step in turn.
fn prover_dies(nodes: usize, back_in: Nanos) {
    for ((call, skip), moment) in STEPS.into_iter().flat_map(|step| [(step, Moment::Before), (step, Moment::After)]) {
        let mut sim = cluster(nodes, BRISK);
        (2..nodes).for_each(|other| sim.inject(Fault::Agent(other, ProcessFault::Stall(20 * SEC))));
        sim.crash_with_pods(&[NAMED, NAMED_WITH_FINALIZER, UNNAMED, UNNAMED_WITH_FINALIZER], FOREVER);
        sim.run_for(10 * SEC);
        sim.trap(moment, call, skip, 1, ProcessFault::Kill(back_in));
        sim.wait_for(10 * SEC, |state| state.hosts[1].boot.agent.is_none());
        if !sim.run_until(60 * SEC, |state| outcome(state).is_some()) {
            crate::check::object(&sim.state(), &format!("nobody finishes the failover from {moment:?} {call:?}"));
        }
        assert_eq!(outcome(&sim.state()), Some(Outcome::FailedOver));
        sim.wait_for_failover(0, 0);
        assert_eq!(sim.state().api.node(0).unwrap().no_schedule, None);
    }
}

fn another_guardian_finishes_wherever_the_prover_dies() {
    prover_dies(3, FOREVER);
}

fn a_restarted_prover_finishes_wherever_it_died() {
    prover_dies(2, SEC);
}

fn a_node_whose_kubelet_is_back_without_the_agent_is_not_tainted() {
    let mut sim = cluster(3, BRISK);
    sim.inject(Fault::Crash(0, 2 * SEC));
    sim.inject(Fault::Install(0, false));
    sim.wait_for(30 * SEC, |state| outcome(state).is_some());
    assert_eq!((outcome(&sim.state()), sim.count(Seen::Taint)), (Some(Outcome::Superseded), 0));
}

fn a_node_whose_agent_is_back_before_the_kubelet_is_not_tainted() {
    let mut setup = Setup::new(3, BRISK);
    setup.machines[0].kubelet_starts_in = 60 * SEC;
    let mut sim = settled(setup);
    sim.inject(Fault::Crash(0, 2 * SEC));
    // It sets its boot ID, and gets no further.
    sim.trap(Moment::After, Call::EditOwnNode, 0, 1, ProcessFault::Stall(40 * SEC));
    sim.run_for(50 * SEC);
    assert_eq!((sim.count(Seen::Superseded), sim.why(0).as_str()), (1, "KubeletBehind"));
    sim.converge();
    assert_eq!(sim.count(Seen::Taint), 0);
}

/// n0 dies, and its only guardian stalls at this step until n0 has long been back.
fn prover_stalls(moment: Moment, call: Call, skip: usize) -> Sim {
    let mut sim = cluster(2, BRISK);
    sim.crash_with_pods(&[UNNAMED], FOREVER);
    sim.inject(Fault::Annotate(1, None, Some("false")));
    sim.trap(moment, call, skip, 1, ProcessFault::Stall(200 * SEC));
    sim.wait_for(20 * SEC, |state| state.coverage[Seen::AgentCaughtMidCall] == 1);
    sim.inject(Fault::PowerOn(0));
    // The scheduler has nowhere else to put pods.
    sim.inject(Fault::Disrupt(Disruption::KubeletDown(1), 200 * SEC));
    sim.run_for(190 * SEC);
    assert!(!sim.tainted(0) && !sim.state().api.entries[0].pods.is_empty());
    sim.run_for(30 * SEC);
    sim
}

fn a_node_that_boots_while_the_prover_stalls_is_not_tainted() {
    assert_eq!(prover_stalls(Moment::After, Call::ReadNode, 0).count(Seen::Taint), 0);
}

fn a_stalled_prover_deletes_no_pod_of_the_next_boot() {
    for (call, skip) in [(Call::ListPods, 1), (Call::DeletePod, 0)] {
        let sim = prover_stalls(Moment::Before, call, skip);
        assert_eq!((sim.count(Seen::Rejoin), sim.count(Seen::PodForceDeleted)), (1, 0));
    }
}

fn a_node_that_replaces_the_fenced_one_is_not_tainted() {
    let mut sim = cluster(3, BRISK);
    sim.inject(Fault::Disrupt(Disruption::StaleWatch(0), SEC));
    sim.inject(Fault::DeleteNode(0, 0));
    let old = sim.state().api.record(0).unwrap().uid.clone();
    sim.wait_for(10 * SEC, |state| state.api.node(0).is_some_and(|node| node.uid != old && node.agent_boot.is_some()));
    sim.inject(Fault::Crash(0, FOREVER));
    sim.wait_for(30 * SEC, |state| outcome(state).is_some());
    assert_eq!((outcome(&sim.state()), sim.count(Seen::Taint)), (Some(Outcome::Superseded), 0));
}

fn a_node_rejoins_only_once_its_old_pods_are_gone() {
    for seed in 0..12 {
        let mut sim = settled(Setup { seed, marks_pods_in: FOREVER, ..Setup::new(2, BRISK) });
        sim.crash_with_pods(&[UNNAMED], FOREVER);
        sim.trap(Moment::Before, Call::ListPods, 1, 1, ProcessFault::Stall(30 * SEC));
        sim.inject(Fault::Annotate(1, None, Some("false")));
        sim.wait_for(20 * SEC, |state| state.api.tainted(0));
        sim.inject(Fault::PowerOn(0));
        sim.converge();
        assert_eq!(sim.count(Seen::Rejoin), 1);
    }
}

/// n0 has been fenced, has booted again, and is Ready but for its CSI driver.
fn back_without_csi(registers_in: Nanos) -> Sim {
    let mut setup = Setup::new(3, BRISK);
    setup.machines[0].csi_registers_in = registers_in;
    let mut sim = settled(setup);
    sim.crash_with_pods(&[], FOREVER);
    sim.wait_for_failover(0, 30 * SEC);
    sim.inject(Fault::PowerOn(0));
    sim.run_for(15 * SEC);
    assert!(sim.state().api.record(0).unwrap().why.as_ref().unwrap().message.contains("CSI driver"));
    sim
}

fn a_node_rejoins_once_its_csi_driver_has_registered() {
    back_without_csi(20 * SEC).wait_for(6 * SEC, |state| !state.api.tainted(0));
}

fn a_node_whose_csi_driver_never_registers_rejoins_all_the_same() {
    back_without_csi(FOREVER).converge();
}

fn kubernetes_gets_one_head_start_however_many_pods_there_are() {
    let mut sim = settled(Setup { marks_pods_in: FOREVER, ..Setup::new(3, BRISK) });
    sim.crash_with_pods(&Vec::from_iter((0..41).map(|nth| NAMED_WITH_FINALIZER + nth * 12)), FOREVER);
    sim.wait_for(30 * SEC, |state| state.api.tainted(0));
    // 2 s, and 150 ms for each of 41 pods.
    sim.run_for(8 * SEC);
    assert!(sim.state().api.entries[0].pods.len() >= 40);
    sim.wait_for_failover(0, SEC);
}

fn a_pod_goes_as_soon_as_kubernetes_has_marked_it() {
    let mut sim = settled(Setup { marks_pods_in: 500 * MS, ..Setup::new(3, BRISK) });
    sim.crash_with_pods(&[NAMED_WITH_FINALIZER, UNNAMED], FOREVER);
    sim.wait_for(30 * SEC, |state| state.api.tainted(0));
    sim.run_for(400 * MS);
    assert_eq!(Vec::from_iter(sim.state().api.entries[0].pods.iter().map(|pod| pod.ordinal)), [NAMED_WITH_FINALIZER]);
    sim.wait_for_failover(0, 700 * MS);
}

fn a_foreign_taint_is_left_to_its_owner() {
    let mut sim = cluster(3, BRISK);
    sim.inject(Fault::Crash(0, 40 * SEC));
    sim.inject(Fault::ForeignTaint(0, FOREVER));
    sim.run_for(90 * SEC);
    assert!(sim.said(EventReason::NotTainted, 0));
    assert_eq!((&sim.state().api.node(0).unwrap().taint, sim.why(0).as_str()), (&Taint::Foreign, "ForeignTaint"));
}

fn a_node_that_is_fenced_again_and_again_stays_tainted() {
    let mut sim = cluster(3, BRISK);
    for fences in 1..=3 {
        sim.inject(Fault::Crash(0, 20 * SEC));
        sim.run_for(90 * SEC);
        assert_eq!((sim.count(Seen::Taint), sim.tainted(0)), (fences, fences == 3));
    }
    sim.run_for(900 * SEC);
    assert_eq!((sim.tainted(0), sim.why(0).as_str()), (true, "FencedRepeatedly"));
    sim.inject(Fault::LiftTaint(0));
    sim.converge();
    sim.inject(Fault::Crash(0, 20 * SEC));
    sim.run_for(90 * SEC);
    assert_eq!((sim.count(Seen::Taint), sim.lease(0)), (4, Lease::Armed));
}

fn a_node_without_an_agent_is_no_guardian_and_is_never_tainted() {
    let mut setup = Setup::new(3, BRISK);
    setup.machines[2].belay = false;
    let mut sim = settled(setup);
    assert_eq!((sim.guardians(0), sim.guardians(1)), (vec![1], vec![0]));
    sim.inject(Fault::Crash(2, FOREVER));
    sim.run_for(120 * SEC);
    sim.assert_nobody_fenced();
}
