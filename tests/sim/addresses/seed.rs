//! Turns a seed into a cluster, its workloads and their faults, and then sees that it all comes right.

use fastrand::Rng;
use ipnet::IpNet;

use super::agent::Watch;
use super::api::{Fate, LATEST_WRITE};
use super::executor::Run;
use super::fault::Fault;
use super::owners::{Kind, Phase};
use super::{Coverage, Pool, Sim};
use crate::claims::PodState;
use crate::config::AddressPool;
use crate::seed::weighted;
use crate::world::{MS, Nanos, SEC};

/// The longest that a fault lasts.
const LONGEST_FAULT: Nanos = 150 * SEC;
/// The most ranks of a job that needs a whole pool.
const LARGEST_JOB: u128 = 16;

/// The [`crate::seed::Model`] of claimed addresses. A day without pods does not count towards its time.
pub fn claims(seed: u64) -> (Coverage, Nanos) {
    let mut rng = Rng::with_seed(seed);
    let racks = weighted(&mut rng, &[(2, 1), (1, 2)]);
    let (pools, nodes) = (draw_pools(&mut rng, racks), rng.usize(2..=5));
    let mut run = Run::new(rng.u64(..), pools, (0..nodes).map(|node| node % racks));
    let sim = run.sim.clone();
    sim.0.pools.iter().for_each(|it| trace!(sim, "plane {}, rack {}: {:?}", it.plane, it.rack, it.addresses));
    (0..rng.u8(1..=3)).for_each(|_| sim.inject(draw_owner(&mut rng)));
    for _ in 0..rng.u8(1..=4) {
        run.run_for(sim.delay(0..10 * SEC, 60 * SEC));
        if rng.u8(..3) == 0 {
            (0..nodes).for_each(|machine| sim.inject(Fault::Flaky(machine, rng.u8(10..=60), LONGEST_FAULT)));
        }
        // Most faults of a round hit one machine within a few seconds.
        let victim = rng.usize(..sim.state().machines.len());
        for _ in 0..rng.u8(2..=12) {
            sim.inject(draw_fault(&sim, &mut rng, victim));
            run.run_for(sim.delay(0..2 * SEC, 20 * SEC));
        }
    }
    run.run_for(rng.u64(..60 * SEC));
    sim.heal(racks);
    run.run_for(LONGEST_FAULT + LATEST_WRITE);
    // A machine may have been replaced since.
    sim.heal(racks);
    run.converge();

    sim.checker().is_calm = true;
    let owners = 0..sim.state().owners.len();
    owners.clone().for_each(|owner| sim.inject(Fault::DeleteAllPods(owner)));
    run.converge();

    owners.for_each(|owner| sim.inject(Fault::SetPhase(owner, draw_end(&mut rng))));
    run.converge();
    let idle = weighted(&mut rng, &[(3, 0), (1, 25 * 3600 * SEC)]);
    run.run_for(idle);
    // Node 0 is in rack 0, and node 1 in any other.
    for rack in (0..racks).cycle().take(rng.usize(2..=3)) {
        let size = sim.pools_in(rack).map(|(_, pool)| pool.addresses.size()).fold(LARGEST_JOB, u128::min);
        let job = sim.add_owner(Kind::Job, size as usize, if racks == 1 { 0..nodes } else { rack..rack + 1 });
        run.converge();
        if run.addresses(job).iter().any(Vec::is_empty) {
            sim.object(format!("a job of {size} ranks does not get the whole pool"));
        }
        sim.inject(Fault::SetPhase(job, draw_end(&mut rng)));
        run.converge();
    }
    (sim.0.coverage.take(), sim.now() - idle)
}

impl Run {
    /// Runs until nothing is left to happen, and objects if that takes too long.
    pub(super) fn converge(&mut self) {
        let began = self.sim.now();
        while let Err(pending) = self.sim.converged() {
            if self.sim.now() - began > 180 * SEC {
                self.sim.object(format!("the cluster does not converge: {pending}"));
            }
            self.run_for(2 * SEC);
        }
    }

    /// What the NICs of each rank's newest pod have.
    pub(super) fn addresses(&self, owner: usize) -> Vec<Vec<std::net::IpAddr>> {
        let state = self.sim.state();
        let nics = |pods: &Vec<usize>| Some(state.sandboxes[state.live_sandbox(*pods.last()?)?].nics.clone());
        state.owners[owner].ranks.iter().map(|pods| nics(pods).unwrap_or_default()).collect()
    }
}

fn draw_pools(rng: &mut Rng, racks: usize) -> Vec<Pool> {
    let mut pools = Vec::new();
    for (index, plane) in ["storage", "data"].into_iter().enumerate().take(weighted(rng, &[(4, 1), (1, 2)])) {
        let families = weighted(rng, &[(3, &[true][..]), (2, &[false]), (2, &[true, false])]);
        for (rack, is_ipv4) in (0..racks).flat_map(|rack| families.iter().map(move |is_ipv4| (rack, *is_ipv4))) {
            let bits = weighted(rng, &[(3, 2), (5, 3), (2, 4), (1, 8), (u32::from(!is_ipv4), 64)]);
            let range = match is_ipv4 {
                true => format!("10.{index}.{rack}.0/{}", 32 - bits),
                false => format!("fd00:{index}:{rack}::/{}", 128 - bits),
            };
            let range: IpNet = range.parse().expect("it is a prefix");
            let excluded = [range.network(), range.broadcast()].into_iter().take(rng.usize(..=2));
            pools.push(Pool { plane, rack, addresses: AddressPool::new(range, excluded.map(|ip| ip..=ip)) });
        }
    }
    pools
}

fn draw_owner(rng: &mut Rng) -> Fault {
    let kinds = [(5, Kind::StatefulSet), (3, Kind::Job), (1, Kind::Service), (1, Kind::Pod)];
    Fault::AddOwner(weighted(rng, &kinds), rng.usize(1..=3))
}

fn draw_end(rng: &mut Rng) -> Phase {
    if rng.bool() { Phase::Finished } else { Phase::Deleted }
}

fn draw_fault(sim: &Sim, rng: &mut Rng, victim: usize) -> Fault {
    let state = sim.state();
    let machine = if rng.u8(..4) == 0 { rng.usize(..state.machines.len()) } else { victim };
    let longest = weighted(rng, &[(1, SEC), (2, 15 * SEC), (3, LONGEST_FAULT)]);
    let (span, owner) = (rng.u64(MS..longest), rng.usize(..state.owners.len()));
    // Such a machine comes back only if healing brings it back.
    let off_for = if rng.u8(..3) == 0 { 1000 * 3600 * SEC } else { span };
    let mut faults = vec![
        (8, Fault::Partition(machine, span)),
        (5, Fault::Abandon(machine, span)),
        (1, Fault::Outage(span)),
        (6, Fault::Writes(rng.usize(..state.machines.len()), Fate::Unanswered(rng.u64(MS..LATEST_WRITE)), span)),
        (14, Fault::Flaky(machine, rng.u8(20..=90), span)),
        (9, Fault::FreezeWatch(machine, Watch::ALL[rng.usize(..3)], span)),
        (7, Fault::LagLists(machine, weighted(rng, &[(1, 3 * SEC), (1, 45 * SEC)]), span)),
        (7, Fault::CrashAgent(machine, span)),
        (3, Fault::PowerOff(machine, span)),
        (2, Fault::RebootUnreported(machine, span)),
        (3, Fault::Fence(machine, off_for)),
        (2, Fault::DeleteNode(machine, off_for)),
        (1, Fault::ReplaceMachine(machine, span)),
        (u32::from(rng.bool()), Fault::SetClockAhead(machine, rng.u64(..48 * 3600 * SEC))),
        (4, Fault::DeleteAllPods(owner)),
        (3, Fault::SetPhase(owner, draw_end(rng))),
        (4, Fault::SetPhase(owner, Phase::Active)),
        (3, draw_owner(rng)),
    ];
    // The newest pod is the one that is most likely to be asking.
    let newest = state.pods.iter().rposition(|pod| pod.state != PodState::Gone).filter(|_| rng.u8(..3) == 0);
    if let Some(pod) = newest.or_else(|| rng.choice(Vec::from_iter(state.pods_on(state.machines[machine].node)))) {
        faults.extend([
            (6, Fault::DeletePod(pod)),
            (16, Fault::ForceDeletePod(pod)),
            (2, Fault::Twin(pod, span)),
            (6, Fault::BreakSandbox(pod)),
            (3, Fault::LoseNics(pod)),
            (5, Fault::RestartContainer(pod)),
        ]);
    }
    weighted(rng, &faults)
}
