//! What the filter between namespaces costs: TCP throughput, and the time to set it up.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use belay::config::Config;
use belay::nic::{self, PeerAddresses};
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

use crate::figures::{Sample, table};
use crate::net::{Ns, Pod, Switch, names};

/// The pods of the namespace, each with an address of both families in every filter.
const PODS: u32 = 5000;
const TRANSFER: Duration = Duration::from_millis(150);

pub fn run(runs: usize) -> String {
    format!("{}\n{}", throughput(runs * 6), setup(runs * 3))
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

/// The same pods take turns with and without their filters, so that both see the same machine.
fn throughput(runs: usize) -> String {
    let (switch, configs) = (Switch::new(), ["none", "namespace"].map(|isolation| config(1, isolation)));
    let [mut a, mut b] = switch.two_pods(&["eth1"]);
    let mut neighbour = Pod::new("c", &a.node, "10.244.1.3");
    [&mut a, &mut b, &mut neighbour].into_iter().for_each(|pod| pod.configure(&configs[0]).unwrap());
    let filer = switch.machine("filer", &["eth1"]);
    filer.ip("addr add 172.21.0.1/15 dev eth1");
    let paths = [
        ("A pod on another node, IPv4", &b.ns, "172.20.2.2"),
        ("A pod on another node, IPv6", &b.ns, "fd00:20::202"),
        ("A pod on the same node", &neighbour.ns, "172.20.1.3"),
        ("A host outside the range", &filer, "172.21.0.1"),
    ];
    let measure = |isolated: bool| {
        for pod in [&a, &b, &neighbour] {
            let sandbox = pod.sandbox();
            let found = pod.node.block_on(nic::isolate(&sandbox, &configs[usize::from(isolated)], "team")).unwrap();
            assert_eq!(found.needs_peers, isolated);
            pod.node.block_on(nic::admit(&sandbox, peers(PODS), None)).unwrap();
        }
        // The kernel frees the last filter meanwhile.
        std::thread::sleep(TRANSFER);
        paths.map(|(_, to, address)| gigabits(&a.ns, to, address.parse().unwrap()))
    };
    let pairs = Vec::from_iter((0..runs).map(|_| (measure(false), measure(true))));
    let rows = paths.iter().enumerate().map(|(path, (name, ..))| {
        let open = Sample::of(&pairs, |pair| pair.0[path]).median();
        let isolated = Sample::of(&pairs, |pair| pair.1[path]).median();
        let lost = Sample::of(&pairs, |pair| 100.0 * (1.0 - pair.1[path] / pair.0[path])).median();
        format!("{name} | {runs} | {open:.1} Gbit/s | {isolated:.1} Gbit/s | {lost:.1}%")
    });
    table("One TCP stream to | Runs | `isolation: none` | Isolated | Lost, median of pairs", rows)
}

/// Both ends share one core, so all that the filters cost comes off the throughput.
fn gigabits(from: &Ns, to: &Ns, address: IpAddr) -> f64 {
    let listener = to.inside(|| TcpListener::bind((address, 0))).unwrap();
    from.inside(|| {
        let mut core = CpuSet::new();
        core.set(sched_getcpu().unwrap()).unwrap();
        sched_setaffinity(Pid::from_raw(0), &core).unwrap();
        let mut sender = TcpStream::connect_timeout(&listener.local_addr().unwrap(), Duration::from_secs(10)).unwrap();
        let (mut receiver, start) = (listener.accept().unwrap().0, Instant::now());
        let sending = std::thread::spawn(move || {
            let block = vec![7; 1 << 17];
            while start.elapsed() < TRANSFER {
                sender.write_all(&block).unwrap();
            }
        });
        let mut block = vec![0; 1 << 17];
        let bytes: usize = std::iter::repeat_with(|| receiver.read(&mut block).unwrap()).take_while(|n| *n > 0).sum();
        let taken = start.elapsed();
        sending.join().unwrap();
        bytes as f64 * 8e-9 / taken.as_secs_f64()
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
