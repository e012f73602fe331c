//! Turns a seed into a cluster and its faults, and runs it until it has converged.

use std::ops::{AddAssign, Range};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use fastrand::Rng;

use crate::check::{Depth, converged, object};
use crate::plan::Plan;
use crate::protocol::budget::Budget;
use crate::protocol::node::Mode;
use crate::protocol::time::Timing;
use crate::world::{Coverage, Device, FOREVER, Fault, MS, Machine, Nanos, Power, SEC, Setup, Sim, nanos};

/// Timings with eight heartbeats to a permit. They cost far fewer events than the real profiles.
pub const BRISK: Timing = Timing { permit_ms: 8_000, watchdog_ms: 2_000, heartbeat_ms: 1_000 };
pub const COARSE: Timing = Timing { permit_ms: 16_000, watchdog_ms: 4_000, heartbeat_ms: 2_000 };

/// What a range of seeds came to.
#[derive(Default)]
pub struct Outcome<C> {
    pub coverage: C,
    pub virtual_seconds: u64,
    pub failures: Vec<(u64, String)>,
}

/// Runs one seed, and gives what it has reached and how long that took.
pub type Model<C> = fn(u64) -> (C, Nanos);

/// Runs seeds on every core, until they are done or `most_failures` have failed.
pub fn run_all<C>(model: Model<C>, seeds: Range<u64>, most_failures: usize) -> Outcome<C>
where
    C: Default + Send + for<'a> AddAssign<&'a C>,
{
    let (next, outcome) = (AtomicU64::new(seeds.start), Mutex::new(Outcome::<C>::default()));
    let work = || {
        while let Some(seed) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|seed| seeds.contains(seed)) {
            let result = attempt(|| model(seed));
            let mut outcome = outcome.lock().unwrap();
            match result {
                Ok((coverage, took)) => {
                    outcome.coverage += &coverage;
                    outcome.virtual_seconds += took / SEC;
                }
                Err(message) => outcome.failures.push((seed, message)),
            }
            if outcome.failures.len() >= most_failures {
                return;
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    outcome.into_inner().unwrap()
}

/// The result of `run`, or the message of its panic.
pub fn attempt<T>(run: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(run)).map_err(|panic| match panic.downcast::<String>() {
        Ok(message) => *message,
        Err(other) => other.downcast_ref::<&str>().unwrap_or(&"a panic").to_string(),
    })
}

/// The [`Model`] of fencing.
pub fn fencing(seed: u64) -> (Coverage, Nanos) {
    let sim = run(seed);
    (sim.state().coverage.clone(), sim.now())
}

pub fn run(seed: u64) -> Sim {
    let mut rng = Rng::with_seed(seed);
    let setup = draw_setup(&mut rng);
    if setup.trace > 0 {
        println!("seed {seed}: {:?}", setup.settings);
        setup.machines.iter().enumerate().for_each(|(node, machine)| println!("n{node}: {machine:?}"));
    }
    let plans: Vec<_> =
        (0..weighted(&mut rng, &[(5, 1), (2, 2), (1, 3)])).map(|_| Plan::draw(&mut rng, &setup)).collect();
    let (beat, mut sim) = (nanos(setup.settings.params.timing.heartbeat()), Sim::new(setup));
    match rng.u8(..8) {
        0 => sim.run_for(rng.u64(..8 * beat)),
        _ => converge(&mut sim, Depth::Permit),
    }
    // A later round falls on a cluster that is still recovering.
    for plan in plans {
        for (delay, fault) in plan.faults {
            sim.state_mut().after(delay, |state| state.inject(fault));
        }
        sim.run_for(plan.length);
    }
    sim.state_mut().inject(Fault::Heal);
    converge(&mut sim, if rng.u8(..8) == 0 { Depth::Full } else { Depth::Permit });
    sim
}

/// Runs until nothing is left to happen, and objects if that takes too long.
pub fn converge(sim: &mut Sim, depth: Depth) {
    let (began, timing) = (sim.now(), sim.state().setup.settings.params.timing);
    let permit = Nanos::from(timing.permit_ms) * MS;
    while let Err(pending) = { converged(&sim.state(), depth) } {
        // An agent leaves a watchdog that has failed alone for ten minutes.
        let rested = if sim.state().hosts.iter().any(|host| host.boot.watchdog.has_failed) { 610 * SEC } else { 0 };
        if sim.now() - began > 180 * SEC + 6 * permit + rested {
            object(&sim.state(), &format!("the cluster does not converge: {pending}"));
        }
        sim.run_for(permit / 8);
    }
}

/// One of `choices`, by their weights.
pub fn weighted<T: Clone>(rng: &mut Rng, choices: &[(u32, T)]) -> T {
    let mut left = rng.u32(..choices.iter().map(|(weight, _)| weight).sum::<u32>());
    let hit = choices.iter().find(|(weight, _)| left.checked_sub(*weight).map(|less| left = less).is_none());
    hit.expect("the draw is below the sum").1.clone()
}

fn draw_setup(rng: &mut Rng) -> Setup {
    let sizes = [(10, 1..2), (250, 2..3), (360, 3..4), (190, 4..5), (120, 5..6), (50, 6..7), (17, 7..13), (3, 13..51)];
    let nodes = weighted(rng, &sizes);
    let timings = [(700, COARSE), (270, BRISK), (12, Timing::FAST), (12, Timing::DEFAULT), (6, Timing::PATIENT)];
    let mut setup = Setup::new(rng.usize(nodes), weighted(rng, &timings));
    setup.seed = rng.u64(..);
    setup.command_latency = rng.u8(..5) == 0;
    setup.marks_pods_in = weighted(rng, &[(6, 50 * MS), (2, SEC), (1, FOREVER)]);
    setup.removes_finalizers_in = weighted(rng, &[(2, 0), (2, SEC), (1, 20 * SEC)]);
    let settings = &mut setup.settings;
    settings.mode = weighted(rng, &[(93, Mode::Taint), (6, Mode::Observe), (1, Mode::Annotated)]);
    settings.budget = weighted(rng, &[(7, Budget::Percent(10)), (2, Budget::Nodes(2)), (1, Budget::Nodes(0))]);
    (settings.on_dead_kubelet, settings.on_dead_runtime) = (rng.bool(), rng.bool());
    settings.repeat_limit = weighted(rng, &[(8, 3), (1, 1), (1, 0)]);
    let (zones, timing) = (weighted(rng, &[(3, 0), (1, 2), (1, 3)]), settings.params.timing);
    setup.machines.fill_with(|| draw_machine(rng, zones, timing));
    let permit = nanos(timing.permit());
    if rng.u8(..6) == 0 {
        draw_power(rng, &mut setup);
    }
    match weighted(rng, &[(2, None), (3, Some(2 * permit)), (5, Some(600 * SEC))]) {
        Some(limit) => setup.sealing(limit),
        None => setup,
    }
}

/// Half the machines then cannot fence themselves.
fn draw_power(rng: &mut Rng, setup: &mut Setup) {
    let nodes = setup.machines.len();
    let mut power = Power::on(&[rng.usize(..nodes), rng.usize(..nodes)]);
    power.budget = weighted(rng, &[(3, Budget::DEFAULT), (2, Budget::Percent(50))]);
    power.off_for = weighted(rng, &[(1, SEC), (2, 30 * SEC), (1, FOREVER)]);
    power.template().mode = weighted(rng, &[(8, None), (1, Some("none".into()))]);
    power.template().options.timeout = weighted(rng, &[(6, None), (1, Some("10".into()))]);
    for machine in &mut setup.machines {
        match rng.u8(..4) {
            0 => machine.device = Device::Missing,
            1 => machine.is_virtual = true,
            _ => {}
        }
    }
    setup.power = Some(power);
}

pub fn draw_machine(rng: &mut Rng, zones: usize, timing: Timing) -> Machine {
    let (permit, watchdog) = (nanos(timing.permit()), nanos(timing.watchdog()));
    let devices = [
        (76, Device::Plain),
        (8, Device::Rounds(watchdog * 3 / 2)),
        (10, Device::Nowayout),
        (2, Device::Missing),
        (3, Device::Busy),
        (1, Device::StopsOnClose),
    ];
    let mut delay = |most: Nanos| if rng.bool() { rng.u64(..most / 8) } else { rng.u64(..most) };
    let (boots_in, belay_starts_in, kubelet_starts_in) = (delay(2 * permit), delay(permit), delay(permit));
    Machine {
        device: weighted(rng, &devices),
        sysrq: rng.bool(),
        zone: (zones > 0).then(|| ["a", "b", "c"][rng.usize(..zones)]),
        control_plane: rng.u8(..25) == 0,
        belay: rng.u8(..50) > 0,
        newer: rng.u8(..100) == 0,
        released: rng.u8(..5) == 0,
        other_way_out: rng.u8(..12) == 0,
        is_virtual: rng.u8(..50) == 0,
        real_time: timing != Timing::FAST || rng.u8(..4) > 0,
        misconfiguration: None,
        ppm: None,
        boots_in,
        belay_starts_in,
        kubelet_starts_in,
        csi_registers_in: weighted(rng, &[(16, 0), (3, 20 * SEC), (1, FOREVER)]),
    }
}
