//! Requested fences and their budget (rule 9).

use super::*;
use crate::protocol::budget::Budget;
use crate::protocol::message::FenceReason;
use crate::seed::BRISK;

scenarios![
    the_budget_limits_requests_until_a_node_rejoins,
    a_deleted_node_gives_up_its_slot,
    an_api_that_returns_to_some_nodes_first_fences_nobody,
    a_bad_credential_is_no_partition,
    an_operator_can_request_a_fence,
    a_request_that_the_node_sees_late_fences_nobody,
    a_dead_kubelet_or_runtime_is_a_ground_only_by_choice,
];

fn reason(sim: &Sim, node: usize) -> Option<FenceReason> {
    sim.state().api.record(node)?.fence.as_ref()?.requested
}

fn the_budget_limits_requests_until_a_node_rejoins() {
    for (budget, slots) in [(Budget::Nodes(0), 0), (Budget::Percent(10), 1), (Budget::Nodes(2), 2)] {
        let mut setup = Setup::new(8, BRISK);
        setup.settings.budget = budget;
        let mut sim = settled(setup);
        sim.api(Nodes::Among(vec![0, 1, 2]), ApiFault::Hangs, FOREVER);
        sim.run_for(200 * SEC);
        let (fenced, spared): (Vec<_>, Vec<_>) = (0..3).partition(|node| sim.resets()[*node] > 0);
        assert_eq!(fenced.len(), slots);
        assert!(spared.iter().all(|node| sim.said(EventReason::FenceRefused, *node) && !sim.tainted(*node)));
        if let Some(first) = fenced.first() {
            sim.inject(Fault::Heal);
            sim.api(Nodes::Among(spared), ApiFault::Hangs, FOREVER);
            sim.inject(Fault::PowerOn(*first));
            sim.run_for(200 * SEC);
            assert_eq!(sim.resets().iter().sum::<usize>(), slots + 1);
        }
    }
}

fn a_deleted_node_gives_up_its_slot() {
    let mut sim = cluster(5, BRISK);
    sim.inject(Fault::RequestFence(0));
    sim.wait_for_failover(0, 30 * SEC);
    sim.inject(Fault::RequestFence(1));
    sim.run_for(20 * SEC);
    assert!(sim.said(EventReason::FenceRefused, 1));
    sim.inject(Fault::DeleteNode(0, FOREVER));
    sim.wait_for_failover(1, 30 * SEC);
}

fn an_api_that_returns_to_some_nodes_first_fences_nobody() {
    for (seed, fault) in (0..6).zip([ApiFault::Refused, ApiFault::Hangs, ApiFault::ReadOnly].into_iter().cycle()) {
        let mut sim = settled(Setup { seed, ..Setup::new(4, BRISK) });
        sim.api(Nodes::All, fault, (200 + seed) * SEC);
        sim.api(Nodes::Among(vec![0, 1]), fault, (245 + seed) * SEC);
        sim.run_for(350 * SEC);
        sim.assert_nobody_fenced();
    }
}

fn a_bad_credential_is_no_partition() {
    let mut sim = cluster(3, BRISK);
    sim.api(Nodes::One(0), ApiFault::BadCredential, FOREVER);
    sim.run_for(600 * SEC);
    sim.heal();
    sim.assert_nobody_fenced();
}

fn an_operator_can_request_a_fence() {
    let mut sim = cluster(2, Timing::DEFAULT);
    sim.inject(Fault::RequestFence(0));
    sim.wait_for_failover(0, 45 * SEC);
    assert_eq!(reason(&sim, 0), Some(FenceReason::Operator));
    sim.inject(Fault::PowerOn(0));
    sim.converge();
    sim.run_for(90 * SEC);
    assert_eq!((sim.resets(), sim.state().api.node(0).unwrap().fence_request.clone()), (vec![1, 0], None));
}

fn a_request_that_the_node_sees_late_fences_nobody() {
    let away = 100 * SEC;
    let no_api = Fault::Disrupt(Disruption::Api(Nodes::One(0), ApiFault::BadCredential), away);
    for fault in [Fault::Agent(0, ProcessFault::Kill(away)), Fault::Agent(0, ProcessFault::Stall(away)), no_api] {
        let mut sim = cluster(3, BRISK);
        sim.inject(fault);
        sim.run_for(away - 20 * SEC);
        sim.inject(Fault::RequestFence(0));
        sim.run_for(away);
        sim.assert_nobody_fenced();
        assert_eq!(sim.state().api.node(0).unwrap().fence_request, None);
    }
}

fn a_dead_kubelet_or_runtime_is_a_ground_only_by_choice() {
    let cases = [
        (Disruption::KubeletDown(0), FenceReason::DeadKubelet),
        (Disruption::RuntimeDown(0), FenceReason::DeadRuntime),
    ];
    for ((disruption, expected), chosen) in cases.into_iter().flat_map(|case| [(case.clone(), false), (case, true)]) {
        let mut setup = Setup::new(3, BRISK);
        (setup.settings.on_dead_kubelet, setup.settings.on_dead_runtime) = (chosen, chosen);
        let mut sim = settled(setup);
        sim.inject(Fault::Disrupt(disruption, FOREVER));
        sim.run_for(150 * SEC);
        assert_eq!((sim.tainted(0), reason(&sim, 0)), (chosen, chosen.then_some(expected)));
    }
}
