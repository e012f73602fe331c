//! What the filter between namespaces costs: TCP throughput, and the time to set it up.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use belay::config::Config;
use belay::nic::{self, PeerAddresses};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::time::ClockId;
use nix::unistd::Pid;

use crate::figures::{Sample, table};
use crate::net::{Ns, Pod, Switch, names};

/// The pods of the namespace, each with an address of both families in every filter.
const PODS: u32 = 5000;
/// Two networks that are built alike can differ in speed by more than the filter costs, so each side has several.
const SITES: usize = 16;
const TRANSFER: Duration = Duration::from_millis(50);

/// Gigabits for each second.
#[derive(Clone, Copy)]
struct Speed {
    by_clock: f64,
    by_cpu: f64,
}

pub fn run(runs: usize) -> String {
    format!("{}\n{}", throughput(runs * SITES * 2), setup(runs * 3))
}

fn config(planes: u8, isolation: &str) -> Arc<Config> {
    let plane = |n| {
        let addresses = format!("subnet: [172.{n}.0.0/15, fd00:{n}::/64], range: [172.{n}.0.0/16, fd00:{n}::/112]");
        format!(
            "- {{name: p{n}, mode: macvlan, parent: eth1, mtu: 1500, {addresses}, namespaces: '*', isolation: {isolation}}}\n"
        )
    };
    let planes: String = (0..planes).map(|n| plane(20 + 2 * n)).collect();
    Config::parse(format!("podCIDRs: 10.244.0.0/16\nplanes:\n{planes}").as_bytes()).unwrap().into()
}

fn peers(pods: u32) -> PeerAddresses {
    let v4 = (0..pods).map(|n| IpAddr::from(Ipv4Addr::from_bits(0xac14_0100 + n)));
    let v6 = (0..pods).map(|n| IpAddr::from(Ipv6Addr::from_bits((0xfd00_0020 << 96) + 0x100 + u128::from(n))));
    Arc::new(BTreeSet::from_iter(v4.chain(v6)))
}

/// Two nodes, three pods and a storage server.
struct Site {
    _switch: Switch,
    /// The first two are on one node.
    pods: [Pod; 3],
    filer: Arc<Ns>,
}

impl Site {
    fn new(isolation: &str) -> Self {
        let (switch, config) = (Switch::new(), config(1, isolation));
        let [a, b] = switch.two_pods(&["eth1"]);
        let neighbour = Pod::new("c", &a.node, "10.244.1.3");
        let mut pods = [a, neighbour, b];
        for pod in &mut pods {
            pod.configure(&config).unwrap();
            pod.node.block_on(nic::admit(&pod.sandbox(), peers(PODS), None)).unwrap();
        }
        let filer = switch.machine("filer", &["eth1"]);
        filer.ip("addr add 172.21.0.1/15 dev eth1");
        Self { _switch: switch, pods, filer }
    }

    fn send_to(&self, address: &str, cores: usize) -> Speed {
        let address = address.parse().unwrap();
        let pod = self.pods.iter().find(|pod| pod.nics.values().any(|nic| nic.ips.contains(&address)));
        transfer(&self.pods[0].ns, pod.map_or(&self.filer, |pod| &pod.ns), address, cores)
    }
}

/// The sites of a pair take short turns, and each goes first as often, so that both see the same machine.
fn throughput(runs: usize) -> String {
    let sites = Vec::from_iter((0..SITES).map(|_| ["none", "namespace"].map(Site::new)));
    let paths = [
        ("A pod on another node, IPv4", "172.20.2.2"),
        ("A pod on another node, IPv6", "fd00:20::202"),
        ("A pod on the same node", "172.20.1.3"),
        ("A host outside the range", "172.21.0.1"),
    ];
    let cases = [2, 1].into_iter().flat_map(|cores| paths.map(|(name, address)| (name, address, cores)));
    let rows = cases.map(|(name, address, cores)| {
        let pair = |run: usize| {
            let [open, isolated] = &sites[run / 2 % SITES];
            let early = run.is_multiple_of(2).then(|| isolated.send_to(address, cores));
            (open.send_to(address, cores), early.unwrap_or_else(|| isolated.send_to(address, cores)))
        };
        let pairs = Vec::from_iter((0..runs).map(pair));
        let median = |value: fn(Speed, Speed) -> f64| Sample::of(&pairs, |pair| value(pair.0, pair.1)).median();
        let (open, isolated) = (median(|open, _| open.by_clock), median(|_, isolated| isolated.by_clock));
        let lost = median(|open, isolated| 100.0 * (1.0 - isolated.by_clock / open.by_clock));
        let cpu = median(|open, isolated| 100.0 * (open.by_cpu / isolated.by_cpu - 1.0));
        format!("{name} | {cores} | {runs} | {open:.1} Gbit/s | {isolated:.1} Gbit/s | {lost:.1}% | {cpu:.1}%")
    });
    table(
        "One TCP stream to | Cores | Runs | `isolation: none` | Isolated | Throughput lost | More CPU for a byte",
        rows,
    )
}

/// On one core, all that both ends' filters cost comes off the throughput. On two, each end has its own.
fn transfer(from: &Ns, to: &Ns, address: IpAddr, cores: usize) -> Speed {
    let listener = to.inside(|| TcpListener::bind((address, 0))).unwrap();
    let usable = sched_getaffinity(Pid::from_raw(0)).unwrap();
    let pin = move |nth: usize| {
        let (mut core, mut all) = (CpuSet::new(), (0..CpuSet::count()).filter(|it| usable.is_set(*it).unwrap()));
        core.set(all.nth(nth).expect("this part needs two cores")).unwrap();
        sched_setaffinity(Pid::from_raw(0), &core).unwrap();
    };
    from.inside(|| {
        pin(0);
        let mut sender = TcpStream::connect_timeout(&listener.local_addr().unwrap(), Duration::from_secs(10)).unwrap();
        let (mut receiver, start) = (listener.accept().unwrap().0, Instant::now());
        let cpu = || Duration::from(ClockId::CLOCK_PROCESS_CPUTIME_ID.now().unwrap());
        let cpu_before = cpu();
        let sending = std::thread::spawn(move || {
            pin(cores - 1);
            let block = vec![7; 1 << 17];
            while start.elapsed() < TRANSFER {
                sender.write_all(&block).unwrap();
            }
        });
        let mut block = vec![0; 1 << 17];
        let bytes: usize = std::iter::repeat_with(|| receiver.read(&mut block).unwrap()).take_while(|n| *n > 0).sum();
        let taken = start.elapsed();
        sending.join().unwrap();
        let [by_clock, by_cpu] = [taken, cpu() - cpu_before].map(|time| bytes as f64 * 8e-9 / time.as_secs_f64());
        Speed { by_clock, by_cpu }
    })
}

fn setup(runs: usize) -> String {
    let switch = Switch::new();
    let node = switch.machine("n1", &["eth1"]);
    // Pods are kept, since the end of a namespace holds the kernel's network lock for a while.
    let mut pods = Vec::new();
    let mut time = |planes: u8, isolation: &str| {
        let (made, config) = (pods.len(), config(planes, isolation));
        let pod = Pod::new(&format!("p{made}"), &node, &format!("10.244.{}.{}", made / 200, made % 200 + 2));
        let (sandbox, few, more) = (pod.sandbox(), peers(5), peers(6));
        let times = node.block_on(async {
            let start = Instant::now();
            nic::configure(&sandbox, &config, "cluster", &pod.api, &names(&config)).await.unwrap();
            if isolation != "none" {
                nic::admit(&sandbox, few.clone(), None).await.unwrap();
            }
            let configured = Instant::now();
            nic::admit(&sandbox, more, Some(few)).await.unwrap();
            [configured - start, configured.elapsed()].map(|time| time.as_secs_f64() * 1e3)
        });
        pods.push(pod);
        times
    };
    let rows = [1, 8].map(|planes| {
        let times = Vec::from_iter((0..runs).map(|_| (time(planes, "none"), time(planes, "namespace"))));
        let show = |value: fn(&([f64; 2], [f64; 2])) -> f64| Sample::of(&times, value).show(1, "ms");
        format!("{planes} | {runs} | {} | {} | {}", show(|it| it.0[0]), show(|it| it.1[0]), show(|it| it.1[1]))
    });
    table("Setting up NICs | Runs | `isolation: none` | Isolated | Admitting one more pod", rows)
}
