//! Power fencing: the nodes that it leaves running.

use super::power::{powered, unarmed};
use super::*;
use crate::protocol::node::Mode;
use crate::world::{MS, Power};

scenarios![
    nobody_is_switched_off_while_only_udp_is_blocked,
    a_node_is_not_switched_off_while_only_belay_is_down_there,
    a_node_that_its_guardians_hear_is_not_switched_off,
    without_guardians_a_short_loss_of_the_api_server_costs_nothing,
    a_guardian_that_hears_nobody_is_no_witness,
    a_node_that_is_slow_to_return_from_an_api_outage_is_waited_for,
    nobody_is_switched_off_in_an_outage_of_the_whole_network,
    a_node_that_reboots_in_good_order_is_waited_for,
    a_node_that_can_be_proven_down_is_left_to_its_guardians,
    a_drained_or_disarmed_node_is_not_switched_off,
    a_timeout_gives_a_node_longer_to_come_back,
    observe_mode_only_reports_a_power_fence,
];

impl Sim {
    #[track_caller]
    fn assert_no_job_for(&mut self, span: Nanos) {
        self.run_for(span);
        assert_eq!(self.count(Seen::JobStarted), 0);
    }

    fn block_udp(&mut self) {
        self.link(Nodes::All, Nodes::All, LinkFault::Cut, FOREVER);
    }
}

fn nobody_is_switched_off_while_only_udp_is_blocked() {
    let mut sim = powered(unarmed(4));
    sim.block_udp();
    sim.assert_no_job_for(100 * SEC);
    sim.inject(Fault::Disrupt(Disruption::KubeletDown(0), FOREVER));
    sim.assert_no_job_for(200 * SEC);
}

fn a_node_is_not_switched_off_while_only_belay_is_down_there() {
    let mut sim = powered(unarmed(4));
    sim.inject(Fault::Agent(0, ProcessFault::Kill(FOREVER)));
    sim.inject(Fault::Keeper(0, ProcessFault::Kill(FOREVER)));
    sim.assert_no_job_for(200 * SEC);
}

fn a_node_that_its_guardians_hear_is_not_switched_off() {
    let mut sim = powered(unarmed(4));
    sim.lose_api(0);
    sim.assert_no_job_for(300 * SEC);
    // The next leader has asked nobody yet, and its first queries are lost.
    let leader = sim.leader();
    sim.inject(Fault::Controller(leader, ProcessFault::Kill(FOREVER)));
    sim.link(Nodes::One(5 - leader), Nodes::All, LinkFault::Cut, FOREVER);
    sim.wait_for(20 * SEC, |state| state.coverage[Seen::LeaderChanged] == 1);
    sim.assert_no_job_for(1_500 * MS);
    sim.inject(Fault::Heal);
    sim.lose_api(0);
    sim.assert_no_job_for(100 * SEC);
}

fn without_guardians_a_short_loss_of_the_api_server_costs_nothing() {
    let mut sim = powered(unarmed(4));
    sim.block_udp();
    sim.run_for(30 * SEC);
    sim.api(Nodes::One(0), ApiFault::Hangs, 40 * SEC);
    sim.assert_no_job_for(100 * SEC);
    sim.lose_api(0);
    sim.wait_for_failover(0, 70 * SEC);
}

fn a_guardian_that_hears_nobody_is_no_witness() {
    let mut sim = powered(Setup { power: Some(Power::on(&[3])), ..unarmed(4) });
    sim.inject(Fault::Keeper(3, ProcessFault::Kill(FOREVER)));
    (0..2).for_each(|node| sim.cut(node, &[1, 2], FOREVER));
    sim.run_for(20 * SEC);
    sim.api(Nodes::One(0), ApiFault::Hangs, 45 * SEC);
    sim.assert_no_job_for(100 * SEC);
}

fn a_node_that_is_slow_to_return_from_an_api_outage_is_waited_for() {
    let mut sim = powered(unarmed(4));
    sim.block_udp();
    sim.api(Nodes::All, ApiFault::Hangs, 60 * SEC);
    sim.lose_api(0);
    sim.assert_no_job_for(175 * SEC);
    sim.wait_for_failover(0, 30 * SEC);
}

fn nobody_is_switched_off_in_an_outage_of_the_whole_network() {
    for span in [5, 11, 14, 30, 400] {
        // The leader has the API server on its own machine, and so never loses it.
        let mut setup = Setup { power: Some(Power::on(&[4])), ..unarmed(5) }.sealing(600 * SEC);
        setup.machines[..2].fill(Default::default());
        setup.machines[4].control_plane = true;
        let mut sim = powered(setup);
        sim.inject(Fault::Outage(span * SEC));
        sim.assert_no_job_for((span + 150) * SEC);
        sim.assert_nobody_fenced();
    }
}

fn a_node_that_reboots_in_good_order_is_waited_for() {
    let mut sim = powered(unarmed(4));
    sim.inject(Fault::Terminate(0, FOREVER));
    sim.run_for(2 * SEC);
    sim.inject(Fault::Crash(0, FOREVER));
    sim.assert_no_job_for(580 * SEC);
    sim.wait_for_failover(0, 40 * SEC);
}

fn a_node_that_can_be_proven_down_is_left_to_its_guardians() {
    for timing in [Timing::FAST, Timing::DEFAULT] {
        let mut sim = powered(Setup { power: Some(Power::on(&[2, 3])), ..Setup::new(4, timing) });
        (1..4).for_each(|guardian| sim.inject(Fault::Agent(guardian, ProcessFault::Stall(20 * SEC))));
        sim.isolate(&[0], FOREVER);
        sim.assert_no_job_for(200 * SEC);
        assert!(sim.tainted(0));
    }
}

fn a_drained_or_disarmed_node_is_not_switched_off() {
    let mut sim = powered(unarmed(7));
    sim.state_mut().api.entries[0].pods.clear();
    sim.inject(Fault::Pause(1, 300 * SEC));
    sim.inject(Fault::Annotate(2, None, Some("false")));
    sim.isolate(&[0, 1, 2], FOREVER);
    sim.assert_no_job_for(200 * SEC);
}

fn a_timeout_gives_a_node_longer_to_come_back() {
    let mut setup = unarmed(4);
    setup.power.as_mut().unwrap().template().options.timeout = Some("60".into());
    let mut sim = powered(setup);
    sim.isolate(&[0], 55 * SEC);
    sim.assert_no_job_for(100 * SEC);
    assert!(sim.said(EventReason::PowerPending, 0));
    sim.isolate(&[0], FOREVER);
    sim.assert_no_job_for(70 * SEC);
    sim.wait_for_failover(0, 10 * SEC);
}

fn observe_mode_only_reports_a_power_fence() {
    let mut setup = unarmed(4);
    setup.settings.mode = Mode::Observe;
    let mut sim = powered(setup);
    sim.isolate(&[0], FOREVER);
    sim.assert_no_job_for(100 * SEC);
    assert!(sim.said(EventReason::WouldSwitchOff, 0) && !sim.said(EventReason::WouldFence, 0));
    assert_eq!(sim.state().api.node(0).unwrap().power.marks.state, None);
}
