//! Claimed addresses: a burst of claims beside bare creates, the requests for each, and what one adds to `belay wait`.

mod agent;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Instant;

use belay::claims::Member;
use belay::config::AddressPool;
use futures::future::join_all;
use futures::{StreamExt, stream};
use serde_json::json;

use self::agent::{Agent, CLAIM};
use crate::caller::{self, Group};
use crate::figures::{Sample, agents_requests, seconds, table};
use crate::scenario::note;
use lab::{Lab, Spec, secs};

const AGENTS: usize = 100;
/// The ranks of a small job.
const SMALL_JOB: usize = 8;
const BURST: usize = 1000;
const BURST_POOL: &str = "10.50.0.0/22";
/// Each with how often it is filled, since chance counts for more in a small one.
const FILLED_POOLS: [(&str, u8); 3] = [("10.50.0.0/26", 3), ("10.50.0.0/24", 1), ("10.50.0.0/22", 1)];
/// Each pod joins this many claimed planes and as many derived ones, one at a time.
const PAIRS: usize = 4;

/// The seconds that some claims took, and the requests for each.
struct Cost {
    seconds: f64,
    requests: f64,
}

pub fn run(runs: usize) -> String {
    format!("{}\n{}", without_pods(), added_to_a_wait(runs))
}

fn without_pods() -> String {
    let lab = Lab::boot(Spec::new("claims").nodes(0).install(""));
    lab.controller_manager().stop();
    lab.scheduler().stop();
    lab.control_plane().in_network(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let kubeconfigs: Vec<_> = (0..AGENTS).map(|nth| agent::register(&lab, nth)).collect();
        // Each measurement has new clients, so none inherits the connections of another.
        let measure = |range: &str, count: usize, work: Work| {
            let agents = runtime.block_on(join_all(kubeconfigs.iter().enumerate().map(Agent::connect)));
            let members = work.members(count);
            let (before, start) = (agents_requests(&lab.api_metrics()), Instant::now());
            let addresses = runtime.block_on(work.run(&agents, &pool(range), &members));
            let seconds = start.elapsed().as_secs_f64();
            // The server does not count a request that it has turned away.
            let errors: Vec<_> = agents.iter().flat_map(Agent::failed_calls).collect();
            let failed = errors.len();
            let requests = (agents_requests(&lab.api_metrics()) - before + failed as f64) / count as f64;
            check_and_clear(&lab, &pool(range), &members, &addresses);
            note(format!("{work:?}, {count} of {range}: {seconds:.1} s, {requests:.2} requests each, {failed} failed"));
            fastrand::choice(errors).into_iter().for_each(|error| note(format!("  such as: {error}")));
            Cost { seconds, requests }
        };
        let burst = |(name, work)| {
            let Cost { seconds, requests } = measure(BURST_POOL, BURST, work);
            format!("{name} | {seconds:.1} s | {requests:.2}")
        };
        let bursts = [
            ("Bare creates", Work::Bare),
            ("Claims of one job", Work::OneJob),
            ("Claims of small jobs", Work::SmallJobs),
        ];
        let head = format!("{BURST} at once from a /22, by {AGENTS} agents | Time | Requests for each");
        let bursts = table(&head, bursts.map(burst));
        let fillings = FILLED_POOLS.map(|(range, times)| {
            let count = (pool(range).size() as usize * 9).div_ceil(10);
            let requests = [Work::InTurn, Work::OneJob, Work::SmallJobs]
                .map(|work| (0..times).map(|_| measure(range, count, work).requests).sum::<f64>() / f64::from(times));
            format!(
                "/{} | {count} | {}",
                pool(range).range.prefix_len(),
                requests.map(|it| format!("{it:.2}")).join(" | ")
            )
        });
        let head = "Requests for each address, until 90% full | Addresses | Small jobs, a pod at a time";
        format!("{bursts}\n{}", table(&format!("{head} | One job, at once | Small jobs, all at once"), fillings))
    })
}

#[derive(Clone, Copy, Debug)]
enum Work {
    /// The same objects at once, for addresses that were chosen beforehand.
    Bare,
    /// The ranks of one job claim at once.
    OneJob,
    /// Those of many jobs do.
    SmallJobs,
    /// Those of many jobs claim one after another.
    InTurn,
}

impl Work {
    fn members(self, count: usize) -> Vec<Member> {
        let (size, run) = (if matches!(self, Self::OneJob) { count } else { SMALL_JOB }, fastrand::u32(..));
        (0..count).map(|nth| agent::member(&format!("job-{run}-{}", nth / size), nth % size)).collect()
    }

    /// Gives the address of each member.
    async fn run(self, agents: &[Agent], pool: &AddressPool, members: &[Member]) -> Vec<IpAddr> {
        let pods = agents.iter().cycle().zip(members);
        match self {
            Self::Bare => join_all(pods.zip(pool.walk(0, 1, 0)).map(|((agent, it), ip)| agent.create(it, ip))).await,
            Self::OneJob | Self::SmallJobs => join_all(pods.map(|(agent, it)| agent.claim(it, pool))).await,
            Self::InTurn => stream::iter(pods).then(|(agent, it)| agent.claim(it, pool)).collect().await,
        }
    }
}

fn pool(range: &str) -> AddressPool {
    let config = format!("planes: [{{name: storage, mode: macvlan, parent: eth1, subnet: {range}}}]");
    belay::config::Config::parse(config.as_bytes()).unwrap().planes[0].address_pools().remove(0)
}

/// Each rank has an address of its own, which the API has as that rank's.
fn check_and_clear(lab: &Lab, pool: &AddressPool, members: &[Member], addresses: &[IpAddr]) {
    assert_eq!(BTreeSet::from_iter(addresses).len(), addresses.len(), "two ranks have one address");
    let stored = lab.list(CLAIM, "");
    let stored = BTreeMap::from_iter(stored.iter().map(|it| (it["metadata"]["name"].as_str().unwrap(), &it["spec"])));
    for (member, address) in members.iter().zip(addresses) {
        assert!(pool.contains(*address), "{address} is outside the pool");
        assert_eq!(stored[address.to_string().as_str()]["member"], json!(member));
    }
    lab.kubectl(&["delete", "--raw", &format!("{}/{}", CLAIM.0, CLAIM.1)]).ok();
    assert!(lab.list(CLAIM, "").is_empty());
}

/// A pod first waits without a plane, so that the API has its address and the agent knows its group.
fn added_to_a_wait(runs: usize) -> String {
    let plane = |nth| {
        let keys = format!("addresses: claimed, subnet: 192.168.{nth}.0/24, namespaces: '*'");
        format!("- {{name: claimed{nth}, mode: macvlan, parent: eth1, {keys}}}\n")
    };
    let lab = caller::boot_with(&(0..PAIRS).map(plane).collect::<String>());
    let mut times = Vec::new();
    for run in 0..runs {
        let pairs: Vec<_> = (0..PAIRS).map(|nth| [format!("rail{nth}"), format!("claimed{nth}")]).collect();
        let mut planes = pairs.concat();
        fastrand::shuffle(&mut planes);
        let wait = caller::belay_wait(1, 0);
        let join =
            |plane: &String| format!("; sleep 0.4; echo {plane} begins; {wait} --plane {plane}; echo {plane} ends");
        let group = Group { lab: &lab, name: format!("run{run}"), restart_policy: "Always" };
        group.create_service();
        group.start(0, &format!("{wait}; sleep 1{}", planes.iter().map(join).collect::<String>()));
        // Reading logs takes CPU from what is being timed.
        group.moment(0, "begins");
        std::thread::sleep(secs(6));
        let time = |plane: String| {
            let [begins, ends] = ["begins", "ends"].map(|word| group.moment(0, &format!("{plane} {word}")));
            seconds(begins, ends) * 1e3
        };
        times.extend(pairs.into_iter().map(|pair| pair.map(time)).inspect(|pair| note(format!("{pair:.1?}"))));
        group.remove(0..1);
    }
    let [derived, claimed] = [0, 1].map(|nth| Sample::of(&times, |pair| pair[nth]));
    let added = claimed.median() - derived.median();
    let row = format!("{} | {} | {} | {added:.1} ms", times.len(), derived.show(1, "ms"), claimed.show(1, "ms"));
    table("Waits of each kind | On a derived plane | On a claimed plane | The claim adds", [row])
}
