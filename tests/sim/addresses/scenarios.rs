//! Named cases. Each runs under the checker, and asserts its own outcome besides.

use super::Pool;
use super::agent::Watch;
use super::api::Fate;
use super::executor::Run;
use super::fault::Fault;
use super::owners::{Kind, Phase};
use crate::claims::{Member, Refusal};
use crate::config::AddressPool;
use crate::world::{FOREVER, MS, SEC};

macro_rules! scenarios {
    ($($name:ident),* $(,)?) => {
        pub const ALL: &[(&str, fn())] = &[$((stringify!($name), $name)),*];

        #[cfg(test)]
        mod test {
            $(#[test] fn $name() { super::$name() })*
        }
    };
}

scenarios! {
    a_replacement_takes_another_address_while_the_old_node_is_silent,
    a_set_that_is_deleted_and_made_again_keeps_its_addresses,
    a_rank_that_has_left_a_rack_frees_its_address_there,
    a_full_pool_names_its_holders_and_serves_the_pod_later,
    a_pod_that_ends_while_it_claims_is_left_with_no_nic,
    a_boot_that_its_node_does_not_show_claims_nothing,
    an_old_machine_leaves_the_claims_of_the_one_that_has_its_name,
    a_late_write_does_not_outrank_the_address_in_use,
    a_claim_that_was_won_late_outranks_a_write_that_is_later_still,
    an_outage_of_the_api_server_does_not_cost_a_rank_its_address,
    a_pod_that_has_lost_its_owner_keeps_its_address,
    a_second_call_gets_the_address_that_no_list_shows_yet,
    a_rank_by_label_outlasts_a_finished_job_in_a_full_pool,
    an_owner_that_cannot_be_read_keeps_no_pod_from_a_free_address,
}

/// Three nodes, spread over a rack for each of `ranges`.
fn cluster(ranges: &[&str]) -> Run {
    let pool = |(rack, range): (usize, &&str)| Pool {
        plane: "storage",
        rack,
        addresses: AddressPool::new(range.parse().unwrap(), []),
    };
    let mut run = Run::new(0, ranges.iter().enumerate().map(pool).collect(), (0..3).map(|node| node % ranges.len()));
    run.run_for(20 * SEC);
    run
}

impl Run {
    fn start(&mut self, kind: Kind, ranks: usize, node: usize) -> usize {
        let owner = self.sim.add_owner(kind, ranks, node..node + 1);
        self.converge();
        owner
    }

    fn set_phase(&mut self, owner: usize, phase: Phase) {
        self.sim.inject(Fault::SetPhase(owner, phase));
        self.converge();
    }

    /// Deletes the owner's pods, and waits for their replacements on `node`.
    fn move_to(&mut self, owner: usize, node: usize) {
        self.sim.state_mut().owners[owner].nodes = node..node + 1;
        self.sim.inject(Fault::DeleteAllPods(owner));
        self.converge();
    }

    /// Force-deletes the pods of node 0 in a partition that lasts so long. Their replacements go to node 1.
    fn abandon(&mut self, owner: usize, seconds: u64) {
        self.sim.state_mut().owners[owner].nodes = 1..2;
        self.sim.inject(Fault::Abandon(0, seconds * SEC));
    }

    /// What becomes of node 1's writes for the next seconds.
    fn write_for(&mut self, seconds: u64, fate: Fate) {
        self.sim.inject(Fault::Writes(1, fate, seconds * SEC));
        self.run_for(seconds * SEC);
    }

    /// Lets late writes land, replaces the pods, and sees that each rank has the address that it had.
    fn assert_lasting(&mut self, owner: usize) {
        self.run_for(120 * SEC);
        self.converge();
        let before = self.addresses(owner);
        self.move_to(owner, 2);
        assert_eq!(self.addresses(owner), before);
    }
}

fn a_replacement_takes_another_address_while_the_old_node_is_silent() {
    let mut run = cluster(&["10.0.0.0/29"]);
    let set = run.start(Kind::StatefulSet, 1, 0);
    let first = run.addresses(set);
    run.abandon(set, 100);
    run.run_for(25 * SEC);
    assert!(run.addresses(set)[0].is_empty());
    run.run_for(15 * SEC);
    assert!(!run.addresses(set)[0].is_empty() && run.addresses(set) != first);
    run.assert_lasting(set);
}

fn a_set_that_is_deleted_and_made_again_keeps_its_addresses() {
    let mut run = cluster(&["fd00::/125"]);
    let set = run.start(Kind::StatefulSet, 4, 0);
    let before = run.addresses(set);
    run.set_phase(set, Phase::Deleted);
    run.start(Kind::Job, 4, 1);
    run.set_phase(set, Phase::Active);
    assert_eq!(run.addresses(set), before);
}

fn a_rank_that_has_left_a_rack_frees_its_address_there() {
    let mut run = cluster(&["10.0.0.0/31", "10.0.1.0/31"]);
    let set = run.start(Kind::StatefulSet, 2, 0);
    run.move_to(set, 1);
    let job = run.start(Kind::Job, 2, 0);
    assert_eq!([set, job].map(|owner| run.addresses(owner).concat().len()), [2, 2]);
}

fn a_full_pool_names_its_holders_and_serves_the_pod_later() {
    let mut run = cluster(&["10.0.0.0/30"]);
    let (set, _, job) = (run.start(Kind::StatefulSet, 3, 0), run.start(Kind::Job, 1, 1), run.start(Kind::Job, 1, 2));
    let refusal = run.sim.state().sandboxes.last().unwrap().refusal.clone();
    let Some((_, Refusal::Full(text))) = refusal else { panic!("{refusal:?}") };
    assert!(text.contains("10.0.0.0/30 is full") && text.contains("held by StatefulSet default/o0-"), "{text}");
    assert!(text.contains("(3), Job default/o1-"), "{text}");
    run.set_phase(set, Phase::Finished);
    assert_eq!(run.addresses(job)[0].len(), 1);
}

/// The answer to its write is slow, and so is the kubelet that should stop it.
fn a_pod_that_ends_while_it_claims_is_left_with_no_nic() {
    let mut run = cluster(&["10.0.0.0/32"]);
    run.sim.inject(Fault::Writes(1, Fate::Answered(MS, 4 * SEC), 10 * SEC));
    let set = run.sim.add_owner(Kind::StatefulSet, 1, 1..2);
    while run.sim.state().claims.is_empty() {
        run.run_for(10 * MS);
    }
    run.sim.state().machines[1].kubelet.kill();
    run.sim.inject(Fault::ForceDeletePod(0));
    run.move_to(set, 2);
    run.run_for(10 * SEC);
    assert!(run.sim.state().sandboxes[0].nics.is_empty() && !run.addresses(set)[0].is_empty());
}

fn a_boot_that_its_node_does_not_show_claims_nothing() {
    let mut run = cluster(&["10.0.0.0/32"]);
    run.sim.inject(Fault::RebootUnreported(0, 60 * SEC));
    let first = run.sim.add_owner(Kind::Service, 1, 0..1);
    run.run_for(10 * SEC);
    let second = run.start(Kind::Job, 1, 1);
    assert_eq!([first, second].map(|owner| run.addresses(owner)[0].len()), [0, 1]);
}

fn an_old_machine_leaves_the_claims_of_the_one_that_has_its_name() {
    let mut run = cluster(&["10.0.0.0/32"]);
    run.sim.inject(Fault::FreezeWatch(0, Watch::Node, FOREVER));
    run.sim.inject(Fault::ReplaceMachine(0, SEC));
    run.run_for(60 * SEC);
    let (first, second) = (run.start(Kind::Service, 1, 0), run.start(Kind::Job, 1, 1));
    assert_eq!([first, second].map(|owner| run.addresses(owner)[0].len()), [1, 0]);
}

/// The pod gives up on its rank's address, and its write for another is late. Then the first is reported free.
fn a_late_write_does_not_outrank_the_address_in_use() {
    let mut run = cluster(&["10.0.0.0/24"]);
    let set = run.start(Kind::StatefulSet, 8, 0);
    let first = run.addresses(set);
    run.abandon(set, 40);
    run.write_for(41, Fate::Unanswered(50 * SEC));
    run.assert_lasting(set);
    assert_eq!(run.addresses(set), first);
}

/// The same, but the write for the first address is late too, and lands after the pod has begun to use the other.
fn a_claim_that_was_won_late_outranks_a_write_that_is_later_still() {
    let mut run = cluster(&["10.0.0.0/24"]);
    let set = run.start(Kind::StatefulSet, 1, 0);
    let first = run.addresses(set);
    run.abandon(set, 40);
    run.write_for(40, Fate::Unanswered(25 * SEC));
    run.write_for(8, Fate::Unanswered(60 * SEC));
    run.write_for(20, Fate::Lost);
    run.assert_lasting(set);
    assert_ne!(run.addresses(set), first);
}

/// The old node is back a little later than the new one.
fn an_outage_of_the_api_server_does_not_cost_a_rank_its_address() {
    let mut run = cluster(&["10.0.0.0/29"]);
    let set = run.start(Kind::StatefulSet, 1, 0);
    let first = run.addresses(set);
    run.abandon(set, 75);
    run.run_for(7 * SEC);
    run.sim.inject(Fault::Partition(1, 60 * SEC));
    run.converge();
    assert_eq!(run.addresses(set), first);
}

/// It calls again before the restarted agent has listed its claims.
fn a_pod_that_has_lost_its_owner_keeps_its_address() {
    let mut run = cluster(&["10.0.0.0/24"]);
    let set = run.start(Kind::StatefulSet, 1, 0);
    let first = run.addresses(set);
    run.run_for(SEC);
    run.sim.state_mut().pod_mut(0).member.kind = Member::POD.into();
    run.sim.inject(Fault::FreezeWatch(0, Watch::Claims, FOREVER));
    run.sim.inject(Fault::CrashAgent(0, SEC));
    run.sim.inject(Fault::RestartContainer(0));
    run.run_for(20 * SEC);
    assert_eq!((run.addresses(set), run.sim.state().claims.len()), (first, 1));
}

fn a_second_call_gets_the_address_that_no_list_shows_yet() {
    let mut run = cluster(&["10.0.0.0/24"]);
    run.sim.inject(Fault::LagLists(0, 45 * SEC, FOREVER));
    run.sim.inject(Fault::FreezeWatch(0, Watch::Claims, FOREVER));
    let set = run.start(Kind::StatefulSet, 4, 0);
    let first = run.addresses(set);
    (0..4).for_each(|pod| run.sim.inject(Fault::RestartContainer(pod)));
    run.run_for(10 * SEC);
    assert_eq!((run.addresses(set), run.sim.state().claims.len()), (first, 4));
}

fn a_rank_by_label_outlasts_a_finished_job_in_a_full_pool() {
    let mut run = cluster(&["10.0.0.0/29"]);
    let (labelled, job) = (run.start(Kind::Service, 4, 0), run.start(Kind::Job, 4, 0));
    let first = run.addresses(labelled);
    run.set_phase(job, Phase::Finished);
    run.set_phase(labelled, Phase::Finished);
    run.start(Kind::Job, 4, 1);
    run.set_phase(labelled, Phase::Active);
    assert_eq!(run.addresses(labelled), first);
}

fn an_owner_that_cannot_be_read_keeps_no_pod_from_a_free_address() {
    let mut run = cluster(&["10.0.0.0/29"]);
    let old = run.start(Kind::Job, 4, 0);
    run.set_phase(old, Phase::Unreadable);
    run.run_for(25 * 3600 * SEC);
    let new = run.start(Kind::Job, 4, 1);
    assert_eq!(run.addresses(new).concat().len(), 4);
}
