//! Power fencing: what it fails over, and how its Jobs fare.

use super::*;
use crate::protocol::budget::Budget;
use crate::protocol::power::status::Phase;
use crate::seed::BRISK;
use crate::world::{BmcFault, Device, JobPod, MS, Power};

scenarios![
    a_node_without_a_watchdog_is_switched_off_fails_over_and_rejoins,
    a_lost_zone_is_switched_off_within_the_budget_by_the_other_replica,
    a_zone_of_more_nodes_than_have_turns_at_once_fails_over,
    a_job_that_fails_is_repeated_ever_later_and_taints_nothing,
    a_job_that_hangs_is_ended_and_repeated,
    a_job_that_failed_keeps_its_slot_until_the_node_is_back,
    a_node_keeps_its_slot_until_its_kubelet_is_back,
    a_node_that_comes_back_has_its_job_stopped,
    a_node_stays_out_of_service_while_a_late_job_may_hit_it,
    a_new_leader_carries_on_wherever_the_old_one_dies,
    a_leader_that_wakes_late_starts_nothing,
    a_job_that_another_leader_left_unstarted_is_made_anew,
    a_job_that_hits_another_machine_is_no_proof,
    a_later_boot_that_only_its_agent_has_reported_gets_a_job_of_its_own,
    a_job_is_stopped_when_only_the_guardians_hear_the_node_again,
    a_request_can_be_made_again_and_lasts_for_as_long_as_its_job,
    a_template_that_makes_no_job_takes_no_slot_and_one_that_is_deleted_is_missed,
    a_boot_that_a_job_ends_before_its_agent_has_started_fails_over_too,
    a_node_that_is_tainted_by_hand_meanwhile_is_no_longer_failing,
    a_node_whose_guardians_die_after_their_proof_is_switched_off,
    a_request_that_is_left_behind_lapses_although_the_agent_is_down,
    an_operator_can_have_a_healthy_node_switched_off,
    mode_none_runs_the_job_and_its_hook_once_and_taints_nothing,
    guardians_and_a_slow_job_do_not_get_in_each_others_way,
    a_virtual_machine_with_a_template_does_not_arm,
];

/// Nodes without watchdogs, each of which runs a pod. The last two have the controller.
pub(super) fn unarmed(nodes: usize) -> Setup {
    let mut setup = Setup::new(nodes, Timing::FAST);
    setup.machines.iter_mut().for_each(|machine| machine.device = Device::Missing);
    setup.power = Some(Power::on(&[nodes - 2, nodes - 1]));
    setup
}

/// A cluster whose controller has seen every node renew.
pub(super) fn powered(setup: Setup) -> Sim {
    let mut sim = settled(setup);
    sim.run_for(30 * SEC);
    for node in 0..sim.resets().len() {
        sim.state_mut().api.entries[node].pods = vec![Pod::new(NAMED + 12 * node, u64::MAX - node as u64)];
    }
    sim.run_for(20 * SEC);
    sim
}

fn phase(state: &State, node: usize) -> Option<Phase> {
    Some(state.api.node(node)?.power.fence()?.phase)
}

fn is_held(state: &State) -> bool {
    state.api.node(0).is_some_and(|node| node.power.marks.held)
}

impl Sim {
    fn bmc(&mut self, fault: BmcFault, span: Nanos) {
        self.inject(Fault::Disrupt(Disruption::Bmc(0, fault), span));
    }

    pub(super) fn leader(&self) -> usize {
        index(&self.state().api.leader.as_ref().expect("a leader").1)
    }

    fn wait_for_jobs(&mut self, count: u64, most: Nanos) {
        self.wait_for(most, |state| state.coverage[Seen::JobStarted] == count);
    }

    /// Waits until the first Job's pod runs, and then stops its kubelet for a while.
    fn make_job_unstoppable(&mut self, span: Nanos) {
        self.wait_for(20 * SEC, |state| state.api.jobs.iter().any(|job| matches!(job.pod, JobPod::Running(..))));
        let host = self.state().api.jobs[0].host().unwrap();
        self.inject(Fault::Disrupt(Disruption::KubeletDown(host), span));
    }

    fn set_power(&mut self, change: impl FnOnce(&mut Power)) {
        change(self.state_mut().setup.power.as_mut().expect("a controller"));
    }
}

fn a_node_without_a_watchdog_is_switched_off_fails_over_and_rejoins() {
    let mut sim = powered(unarmed(4));
    assert_eq!(sim.why(0), "PowerOnly");
    sim.isolate(&[0], FOREVER);
    sim.wait_for_jobs(1, 14_200 * MS);
    sim.wait_for_failover(0, 5 * SEC);
    sim.wait_for(5 * SEC, |state| !is_held(state));
    assert_eq!((sim.count(Seen::HookStarted), phase(&sim.state(), 0)), (1, Some(Phase::Off)));
    sim.inject(Fault::PowerOn(0));
    sim.heal();
    assert!(!sim.tainted(0) && sim.state().api.node(0).unwrap().power.marks.state.is_none());
    assert_eq!(sim.count(Seen::JobStarted), 1);
}

fn a_lost_zone_is_switched_off_within_the_budget_by_the_other_replica() {
    let mut sim = powered(Setup { power: Some(Power::on(&[0, 5])), ..Setup::new(6, Timing::FAST) });
    let zone = if sim.leader() == 0 { [0, 1, 2] } else { [3, 4, 5] };
    // A node that has three of its four guardians outside needs no Job.
    let provable = |node: &usize| sim.guardians(*node).iter().filter(|it| !zone.contains(it)).count() > 2;
    let unprovable = zone.iter().filter(|node| !provable(node)).count() as u64;
    assert!(unprovable > 1);
    sim.isolate(&zone, FOREVER);
    sim.run_for(100 * SEC);
    assert_eq!(sim.count(Seen::JobStarted), 1);
    assert!(
        zone.iter().any(
            |node| phase(&sim.state(), *node) == Some(Phase::Refused) && sim.said(EventReason::PowerRefused, *node)
        )
    );
    sim.set_power(|power| power.budget = Budget::Percent(50));
    zone.into_iter().for_each(|node| sim.wait_for_failover(node, 15 * SEC));
    assert_eq!(sim.count(Seen::JobStarted), unprovable);
}

fn a_zone_of_more_nodes_than_have_turns_at_once_fails_over() {
    let mut setup = unarmed(160);
    setup.settings.params.timing = BRISK;
    setup.machines.iter_mut().enumerate().for_each(|(node, it)| it.zone = Some(if node < 80 { "a" } else { "b" }));
    let mut sim = powered(setup);
    sim.set_power(|power| power.budget = Budget::Percent(50));
    sim.isolate(&Vec::from_iter(0..80), FOREVER);
    sim.wait_for(30 * SEC, |state| state.coverage[Seen::Taint] == 80);
    assert_eq!(sim.count(Seen::JobStarted), 80);
}

fn a_job_that_fails_is_repeated_ever_later_and_taints_nothing() {
    let mut sim = powered(unarmed(4));
    sim.bmc(BmcFault::Fails, 80 * SEC);
    sim.inject(Fault::Crash(0, FOREVER));
    sim.run_for(80 * SEC);
    assert!(sim.said(EventReason::PowerFailed, 0) && !sim.tainted(0));
    // At 13 s, and after pauses of 5, 10 and 20 s.
    assert_eq!(sim.count(Seen::JobStarted), 4);
    sim.wait_for_failover(0, 40 * SEC);
}

fn a_job_that_hangs_is_ended_and_repeated() {
    let mut sim = powered(unarmed(4));
    sim.bmc(BmcFault::Hangs, 150 * SEC);
    sim.isolate(&[0], FOREVER);
    sim.wait_for_jobs(2, 145 * SEC);
    assert!(sim.said(EventReason::PowerFailed, 0) && !sim.tainted(0));
    sim.wait_for_failover(0, 20 * SEC);
}

fn a_job_that_failed_keeps_its_slot_until_the_node_is_back() {
    let mut sim = powered(unarmed(5));
    sim.bmc(BmcFault::FailsAfterwards, FOREVER);
    sim.isolate(&[0], FOREVER);
    sim.wait_for(20 * SEC, |state| phase(state, 0) == Some(Phase::Failing));
    sim.inject(Fault::Annotate(0, None, Some("false")));
    sim.isolate(&[1], FOREVER);
    // Neither of these is a sign that it is back.
    for fault in [Fault::DamageLease(0), Fault::DeleteLease(0)] {
        sim.run_for(20 * SEC);
        sim.inject(fault);
    }
    sim.run_for(20 * SEC);
    assert_eq!(phase(&sim.state(), 1), Some(Phase::Refused));
}

fn a_node_keeps_its_slot_until_its_kubelet_is_back() {
    let mut setup = unarmed(5);
    setup.machines[0].kubelet_starts_in = 100 * SEC;
    let mut sim = powered(setup);
    sim.set_power(|power| power.off_for = SEC);
    sim.inject(Fault::RequestPowerFence(0));
    sim.isolate(&[1], FOREVER);
    sim.run_for(90 * SEC);
    assert_eq!(phase(&sim.state(), 1), Some(Phase::Refused));
    sim.wait_for(40 * SEC, |state| state.coverage[Seen::SwitchedOff] == 2);
}

fn a_node_that_comes_back_has_its_job_stopped() {
    let mut sim = powered(unarmed(4));
    sim.bmc(BmcFault::Hangs, 40 * SEC);
    sim.isolate(&[0], 20 * SEC);
    sim.wait_for_jobs(1, 20 * SEC);
    sim.run_for(60 * SEC);
    assert!(sim.said(EventReason::PowerCancelled, 0));
    assert_eq!((sim.count(Seen::SwitchedOff), phase(&sim.state(), 0), is_held(&sim.state())), (0, None, false));
}

fn a_node_stays_out_of_service_while_a_late_job_may_hit_it() {
    let mut sim = powered(unarmed(6));
    sim.bmc(BmcFault::Hangs, 60 * SEC);
    sim.isolate(&[0], 25 * SEC);
    sim.make_job_unstoppable(70 * SEC);
    sim.wait_for(60 * SEC, |state| state.coverage[Seen::SwitchedOff] == 1);
    sim.inject(Fault::PowerOn(0));
    sim.heal();
}

fn a_new_leader_carries_on_wherever_the_old_one_dies() {
    use Call::*;
    let calls = [MarkNode, WritePowerSlots, CreateJob, StartJob, WriteFenced, NoSchedule, Taint, WriteOutcome];
    let later = [(MarkNode, 1), (MarkNode, 2), (MarkNode, 3), (CreateJob, 1), (StartJob, 1)];
    for (call, skip) in calls.map(|call| (call, 0)).into_iter().chain(later) {
        for moment in [Moment::Before, Moment::After] {
            let mut sim = powered(unarmed(4));
            sim.trap(moment, call, skip, 1, ProcessFault::Kill(FOREVER));
            sim.bmc(BmcFault::Hangs, if (call, skip) == (StartJob, 0) { 40 * SEC } else { 0 });
            sim.isolate(&[0], FOREVER);
            sim.run_for(60 * SEC);
            let counts = [Seen::AgentCaughtMidCall, Seen::JobStarted, Seen::HookStarted].map(|seen| sim.count(seen));
            assert_eq!(
                (counts, outcome(&sim.state())),
                ([1; 3], Some(Outcome::FailedOver)),
                "{moment:?} {call:?} {skip}"
            );
        }
    }
}

fn a_leader_that_wakes_late_starts_nothing() {
    for (call, skip) in [(Call::WritePowerSlots, 0), (Call::CreateJob, 0), (Call::MarkNode, 1), (Call::StartJob, 0)] {
        let mut sim = powered(unarmed(4));
        sim.trap(Moment::Before, call, skip, 1, ProcessFault::Stall(70 * SEC));
        sim.isolate(&[0], FOREVER);
        sim.wait_for(20 * SEC, |state| state.coverage[Seen::AgentCaughtMidCall] == 1);
        sim.inject(Fault::Heal);
        sim.run_for(100 * SEC);
        assert_eq!((sim.count(Seen::JobStarted), phase(&sim.state(), 0)), (0, None), "{call:?}");
    }
}

fn a_job_that_another_leader_left_unstarted_is_made_anew() {
    let mut sim = powered(unarmed(6));
    let other = 9 - sim.leader();
    sim.inject(Fault::Controller(other, ProcessFault::Kill(100 * SEC)));
    sim.trap(Moment::Before, Call::StartJob, 1, 1, ProcessFault::Kill(FOREVER));
    sim.isolate(&[0], FOREVER);
    sim.run_for(20 * SEC);
    sim.state_mut().api.entries[1].pods.clear();
    sim.inject(Fault::Crash(1, FOREVER));
    sim.wait_for(120 * SEC, |state| state.coverage[Seen::HookStarted] == 1);
}

fn a_job_that_hits_another_machine_is_no_proof() {
    let mut sim = powered(unarmed(4));
    sim.bmc(BmcFault::WrongMachine, FOREVER);
    sim.inject(Fault::RequestPowerFence(0));
    sim.run_for(100 * SEC);
    assert!(sim.said(EventReason::PowerFailed, 0));
    assert_eq!((sim.count(Seen::JobStarted), sim.count(Seen::Taint), phase(&sim.state(), 0)), (1, 0, None));
}

fn a_boot_that_a_job_ends_before_its_agent_has_started_fails_over_too() {
    let mut setup = unarmed(4);
    setup.machines[0].belay_starts_in = 60 * SEC;
    let mut sim = powered(setup);
    sim.bmc(BmcFault::Hangs, 18 * SEC);
    sim.inject(Fault::Crash(0, 17 * SEC));
    sim.make_job_unstoppable(10 * SEC);
    sim.wait_for(20 * SEC, |state| state.api.node(0).unwrap().kubelet_boot == Some("n0.boot2".into()));
    sim.wait_for(2 * SEC, |state| state.coverage[Seen::SwitchedOff] == 1);
    sim.wait_for_failover(0, 100 * SEC);
    assert_eq!(sim.count(Seen::JobStarted), 2);
}

fn a_node_that_is_tainted_by_hand_meanwhile_is_no_longer_failing() {
    let mut sim = powered(unarmed(4));
    sim.bmc(BmcFault::Fails, FOREVER);
    sim.inject(Fault::Crash(0, FOREVER));
    sim.wait_for(20 * SEC, |state| phase(state, 0) == Some(Phase::Failing));
    sim.inject(Fault::ForeignTaint(0, FOREVER));
    sim.run_for(60 * SEC);
    assert_eq!((sim.count(Seen::JobStarted), phase(&sim.state(), 0)), (1, Some(Phase::Cancelled)));
}

fn a_node_whose_guardians_die_after_their_proof_is_switched_off() {
    let mut sim = powered(Setup { power: Some(Power::on(&[2, 3])), ..Setup::new(4, Timing::FAST) });
    sim.inject(Fault::Crash(0, FOREVER));
    sim.wait_for(10 * SEC, |state| state.coverage[Seen::Fence] == 1);
    (1..4).for_each(|guardian| sim.inject(Fault::Agent(guardian, ProcessFault::Kill(FOREVER))));
    sim.wait_for_failover(0, 140 * SEC);
}

fn a_request_that_is_left_behind_lapses_although_the_agent_is_down() {
    let mut sim = powered(unarmed(4));
    sim.set_power(|power| power.budget = Budget::Nodes(0));
    sim.inject(Fault::Agent(0, ProcessFault::Kill(FOREVER)));
    sim.inject(Fault::RequestPowerFence(0));
    sim.run_for(80 * SEC);
    sim.set_power(|power| power.budget = Budget::DEFAULT);
    sim.run_for(60 * SEC);
    assert_eq!((sim.count(Seen::JobStarted), phase(&sim.state(), 0)), (0, None));
}

fn a_later_boot_that_only_its_agent_has_reported_gets_a_job_of_its_own() {
    let mut setup = unarmed(4);
    setup.machines[0].kubelet_starts_in = FOREVER;
    let mut sim = powered(setup);
    sim.set_power(|power| power.off_for = SEC);
    sim.inject(Fault::RequestPowerFence(0));
    sim.wait_for(10 * SEC, |state| state.api.node(0).unwrap().agent_boot == Some("n0.boot2".into()));
    sim.isolate(&[0], FOREVER);
    sim.set_power(|power| power.off_for = FOREVER);
    sim.wait_for_failover(0, 100 * SEC);
    assert_eq!(sim.count(Seen::SwitchedOff), 2);
}

fn a_job_is_stopped_when_only_the_guardians_hear_the_node_again() {
    let mut sim = powered(unarmed(4));
    sim.bmc(BmcFault::Hangs, 30 * SEC);
    sim.inject(Fault::Partition(vec![0], 20 * SEC));
    sim.lose_api(0);
    sim.run_for(200 * SEC);
    assert_eq!((sim.count(Seen::JobStarted), sim.count(Seen::SwitchedOff)), (1, 0));
}

fn a_request_can_be_made_again_and_lasts_for_as_long_as_its_job() {
    let mut sim = powered(unarmed(4));
    sim.inject(Fault::Terminate(0, FOREVER));
    sim.run_for(2 * SEC);
    sim.inject(Fault::Crash(0, FOREVER));
    sim.bmc(BmcFault::Fails, 20 * SEC);
    sim.inject(Fault::RequestPowerFence(0));
    sim.run_for(100 * SEC);
    sim.bmc(BmcFault::Hangs, 100 * SEC);
    sim.inject(Fault::RequestPowerFence(0));
    sim.wait_for_failover(0, 110 * SEC);
    assert_eq!(sim.count(Seen::JobStarted), 2);
}

fn a_template_that_makes_no_job_takes_no_slot_and_one_that_is_deleted_is_missed() {
    let mut sim = powered(unarmed(5));
    sim.set_power(|power| power.template().node_name = Some("n1".into()));
    sim.isolate(&[0, 1], FOREVER);
    sim.run_for(30 * SEC);
    assert_eq!((phase(&sim.state(), 0), sim.state().api.power_slots.1.len()), (Some(Phase::Refused), 0));
    sim.set_power(|power| power.templates.clear());
    sim.run_for(10 * SEC);
    let problem = sim.state().api.node(2).unwrap().power.status().and_then(|status| status.problem.clone());
    assert_eq!(problem.unwrap().reason, "TemplateMissing");
}

fn an_operator_can_have_a_healthy_node_switched_off() {
    let mut sim = powered(unarmed(4));
    // Even the leader's own.
    let node = sim.leader();
    sim.inject(Fault::RequestPowerFence(node));
    sim.wait_for_failover(node, 20 * SEC);
    assert_eq!(sim.count(Seen::JobStarted), 1);
}

fn mode_none_runs_the_job_and_its_hook_once_and_taints_nothing() {
    let mut sim = powered(Setup { power: Some(Power::on(&[2, 3])), ..Setup::new(4, Timing::FAST) });
    sim.set_power(|power| power.template().mode = Some("none".into()));
    sim.run_for(5 * SEC);
    assert_eq!(sim.why(0), "PowerOnly");
    sim.isolate(&[0], FOREVER);
    sim.run_for(300 * SEC);
    let counts = [Seen::JobStarted, Seen::HookStarted, Seen::Taint].map(|seen| sim.count(seen));
    assert_eq!((counts, phase(&sim.state(), 0)), ([1, 1, 0], Some(Phase::Off)));
}

fn guardians_and_a_slow_job_do_not_get_in_each_others_way() {
    let mut setup = Setup { power: Some(Power::on(&[2, 3])), ..Setup::new(4, Timing::FAST) }.sealing(600 * SEC);
    setup.machines[0].boots_in = 5 * SEC;
    let mut sim = powered(setup);
    sim.bmc(BmcFault::Hangs, 110 * SEC);
    (1..4).for_each(|guardian| sim.inject(Fault::Agent(guardian, ProcessFault::Stall(80 * SEC))));
    sim.isolate(&[0], 100 * SEC);
    sim.wait_for_jobs(1, 80 * SEC);
    sim.wait_for_failover(0, 20 * SEC);
    sim.run_for(60 * SEC);
    sim.converge();
    assert_eq!((sim.count(Seen::SwitchedOff), sim.resets()[0], sim.lease(0)), (0, 1, Lease::Armed));
}

fn a_virtual_machine_with_a_template_does_not_arm() {
    let mut setup = Setup { power: Some(Power::on(&[2, 3])), ..Setup::new(4, Timing::FAST) };
    setup.machines[0].is_virtual = true;
    let mut sim = powered(setup);
    sim.inject(Fault::Annotate(0, Some("taint"), None));
    sim.run_for(20 * SEC);
    sim.converge();
    assert_eq!(sim.why(0), "PowerOnly");
    sim.inject(Fault::Hang(0, 60 * SEC));
    sim.wait_for_failover(0, 20 * SEC);
    assert_eq!(sim.count(Seen::SwitchedOff), 1);
}
