//! The worst that can happen to a ward's permit and watchdog (rules 1, 2, 4 and 5).

use super::*;
use crate::world::{Device, KeeperTrap, MS, Machine, Use, nanos};

scenarios![
    promises_that_come_ever_later_do_not_prolong_the_permit,
    a_write_whose_answer_is_read_late_does_not_prolong_the_permit,
    one_guardian_of_four_makes_no_permit,
    a_keeper_that_is_killed_and_restarted_at_each_last_moment_is_outwaited,
    a_keeper_that_stalls_before_its_last_feed_and_then_is_killed_is_outwaited,
    a_restarted_keeper_that_stalls_around_the_open_is_outwaited,
    the_slowest_ward_is_outwaited_by_the_fastest_guardian,
    a_rounded_timeout_is_outwaited,
    sysrq_stands_in_for_a_watchdog_that_does_not_fire,
    a_change_of_guardians_that_lands_unanswered_binds_the_ward,
    a_change_of_guardians_that_never_lands_binds_the_ward,
    a_change_of_guardians_waits_until_the_keeper_has_saved_it,
];

fn promises_that_come_ever_later_do_not_prolong_the_permit() {
    let mut sim = cluster(3, Timing::FAST);
    sim.lose_api(0);
    sim.link(Nodes::All, Nodes::One(0), LinkFault::Backlog(4), FOREVER);
    sim.run_for(3 * SEC);
    sim.link(Nodes::One(0), Nodes::All, LinkFault::Cut, FOREVER);
    sim.wait_for_failover(0, 10 * SEC);
}

fn a_write_whose_answer_is_read_late_does_not_prolong_the_permit() {
    let mut sim = cluster(2, Timing { watchdog_ms: 1_000, ..Timing::DEFAULT });
    sim.inject(Fault::Partition(vec![0], FOREVER));
    sim.run_for(10 * SEC);
    let counter = |state: &State| state.api.record(0).map(|record| record.counter);
    let before = counter(&sim.state());
    sim.wait_for(10 * SEC, |state| counter(state) != before);
    sim.inject(Fault::Agent(0, ProcessFault::Stall(13 * SEC)));
    sim.run_for(13 * SEC + 1);
    sim.lose_api(0);
    sim.wait_for_failover(0, 30 * SEC);
}

fn one_guardian_of_four_makes_no_permit() {
    let mut sim = cluster(5, Timing::FAST);
    sim.lose_api(0);
    sim.cut(0, &[2, 3, 4], FOREVER);
    sim.wait_for_failover(0, 6 * SEC);
}

/// Isolates n0 and lets its keeper cling to life. `inject_fault` comes `after` that, by n0's clock.
fn restart_at_deadline(timing: Timing, after: Nanos, inject_fault: impl Fn(&mut Sim)) {
    let mut sim = Sim::new(skewed(2, timing));
    sim.converge();
    sim.isolate(&[0], FOREVER);
    sim.inject(Fault::RestartAtDeadline(0, 600 * SEC));
    let after = sim.state().hosts[0].boot.clock.true_length(after);
    sim.run_for(after);
    inject_fault(&mut sim);
    sim.wait_for_failover(0, 2 * nanos(timing.permit()));
}

/// The last few heartbeats before `end`.
fn shortly_before(end: std::time::Duration, timing: Timing) -> impl Iterator<Item = Nanos> {
    (1..=3).map(move |beats| nanos(end - timing.heartbeat() * beats))
}

fn stall_before_the_next_feed(sim: &mut Sim) {
    sim.inject(Fault::TrapKeeper(0, KeeperTrap(Moment::Before, Use::Feed, ProcessFault::StallToDeadline)));
}

fn a_keeper_that_is_killed_and_restarted_at_each_last_moment_is_outwaited() {
    restart_at_deadline(Timing::FAST, 0, |_| {});
}

fn a_keeper_that_stalls_before_its_last_feed_and_then_is_killed_is_outwaited() {
    let timing = Timing::FAST;
    for end in [timing.permit() - timing.watchdog(), timing.permit()] {
        shortly_before(end, timing).for_each(|after| restart_at_deadline(timing, after, stall_before_the_next_feed));
    }
}

fn a_restarted_keeper_that_stalls_around_the_open_is_outwaited() {
    let timing = Timing::FAST;
    for after in shortly_before(timing.permit() - timing.watchdog(), timing) {
        restart_at_deadline(timing, after, |sim| {
            for moment in [Moment::Before, Moment::After] {
                sim.inject(Fault::TrapKeeper(0, KeeperTrap(moment, Use::Open, ProcessFault::StallToDeadline)));
            }
            sim.inject(Fault::Keeper(0, ProcessFault::Kill(0)));
        });
    }
}

/// Heartbeats are so frequent here that 1% of the permit is more than all other slack.
fn the_slowest_ward_is_outwaited_by_the_fastest_guardian() {
    let timing = Timing { permit_ms: 30_000, watchdog_ms: 500, heartbeat_ms: 40 };
    for after in shortly_before(timing.permit() - timing.watchdog(), timing) {
        restart_at_deadline(timing, after, stall_before_the_next_feed);
    }
}

fn a_rounded_timeout_is_outwaited() {
    let mut setup = skewed(2, Timing::FAST);
    setup.machines[0].device = Device::Rounds(10 * SEC);
    let mut sim = settled(setup);
    assert_eq!(sim.state().api.record(0).unwrap().timing.watchdog_ms, 10_000);
    sim.isolate(&[0], FOREVER);
    sim.wait_for_failover(0, 34 * SEC);
}

fn sysrq_stands_in_for_a_watchdog_that_does_not_fire() {
    let mut setup = skewed(2, Timing::FAST);
    (setup.machines[0].device, setup.machines[0].sysrq) = (Device::Dud, true);
    let mut sim = settled(setup);
    sim.isolate(&[0], FOREVER);
    sim.wait_for_failover(0, 6 * SEC);
    assert_eq!(sim.count(Seen::SysrqReset), 1);
}

/// n0 has n1 as its only guardian, and is about to find n2, n3 and n4 all at once.
fn about_to_change() -> Sim {
    let mut sim = cluster(2, Timing::FAST);
    (0..3).for_each(|_| sim.inject(Fault::Join(Machine::default())));
    sim.cut(0, &[2, 3, 4], 5 * SEC);
    sim.run_for(5 * SEC - MS);
    sim
}

fn has_changed(state: &State) -> bool {
    state.api.record(0).is_some_and(|record| record.guardians.len() > 1)
}

fn a_change_of_guardians_that_lands_unanswered_binds_the_ward() {
    let mut sim = about_to_change();
    sim.wait_for(40 * SEC, has_changed);
    sim.lose_api(0);
    sim.cut(0, &[2, 3, 4], FOREVER);
    assert_eq!(sim.guardians(0), [1, 2, 3, 4]);
    sim.wait_for_failover(0, 30 * SEC);
}

fn a_change_of_guardians_that_never_lands_binds_the_ward() {
    let mut sim = about_to_change();
    sim.wait_for(40 * SEC, |state| state.hosts[0].boot.obligation.current().sets.len() == 2);
    sim.lose_api(0);
    sim.cut(0, &[1], FOREVER);
    sim.wait_for_failover(0, 30 * SEC);
    assert_eq!(sim.guardians(0), [1]);
}

fn a_change_of_guardians_waits_until_the_keeper_has_saved_it() {
    let mut sim = about_to_change();
    sim.inject(Fault::Disrupt(Disruption::SavesFail(0), FOREVER));
    sim.run_until(40 * SEC, has_changed);
    sim.lose_api(0);
    sim.cut(0, &[2, 3, 4], FOREVER);
    sim.inject(Fault::Agent(0, ProcessFault::Kill(FOREVER)));
    sim.inject(Fault::Keeper(0, ProcessFault::Kill(0)));
    sim.run_for(30 * SEC);
    sim.assert_nobody_fenced();
}
