//! Checks of the filter between namespaces that hold for a plane in either `mode`. A guest runs them for ipvlan.

use std::collections::BTreeSet;
use std::io::Read;
use std::net::{IpAddr, Ipv6Addr, UdpSocket};
use std::os::fd::AsRawFd;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use belay::config::Config;
use belay::nic::{self, Isolated};
use belay::sys::socket::bind_to_link;
use nix::libc;
use socket2::{Domain, Socket, Type};

use super::net::*;

/// Marks the tests' own frames.
const TAG: &str = "tag:";

/// A plane for all namespaces, with room for other hosts in its subnets.
pub fn shared(mode: &str, more: &str) -> Arc<Config> {
    let addresses = "subnet: [172.20.0.0/15, fd00:20::/64], range: [172.20.0.0/16, fd00:20::/112]";
    let plane = format!("name: data, mode: {mode}, parent: eth1, {addresses}, namespaces: '*', {more}");
    Config::parse(format!("podCIDRs: 10.244.0.0/16\nplanes: [{{{plane}}}]").as_bytes()).unwrap().into()
}

/// A pod whose namespace is the first letter of its name.
pub fn tenant(name: &str, node: &Arc<Ns>, ip: &str, config: &Config) -> Pod {
    let mut pod = Pod::new(name, node, ip);
    pod.api.namespace = name[..1].into();
    pod.configure(config).unwrap();
    pod
}

pub fn ips(pod: &Pod) -> Vec<IpAddr> {
    pod.nics.values().flat_map(|nic| nic.ips.clone()).collect()
}

/// Tells `pod` that these are the pods of its namespace.
pub fn admit(pod: &Pod, peers: &[&Pod]) {
    let peers = Arc::new(peers.iter().flat_map(|peer| ips(peer)).collect());
    pod.node.block_on(nic::admit(&pod.sandbox(), peers, None)).unwrap();
}

pub fn isolate(pod: &Pod, config: &Arc<Config>) -> Isolated {
    pod.node.block_on(nic::isolate(&pod.sandbox(), config, &pod.api.namespace, Some(Arc::default()))).unwrap()
}

#[track_caller]
pub fn assert_talk(from: &Pod, to: &Pod) {
    ips(to).iter().for_each(|ip| _ = exchange(&from.ns, &to.ns, &ip.to_string()));
}

/// Asserts that no datagram gets from either pod to the other.
#[track_caller]
pub fn assert_apart(one: &Pod, other: &Pod) {
    let mut listeners = Vec::new();
    for (from, to) in [(one, other), (other, one)] {
        for ip in ips(to) {
            let listener = to.ns.inside(|| UdpSocket::bind((ip, 0))).unwrap();
            let sender = from.ns.inside(|| UdpSocket::bind(if ip.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })).unwrap();
            let _ = sender.send_to(b"hello", listener.local_addr().unwrap());
            listeners.push(listener);
        }
    }
    std::thread::sleep(Duration::from_millis(300));
    for listener in listeners {
        listener.set_nonblocking(true).unwrap();
        assert!(listener.recv(&mut [0; 8]).is_err(), "a datagram got to {:?}", listener.local_addr());
    }
}

pub fn namespaces_are_apart_and_other_hosts_are_reachable(mode: &str) {
    let (switch, config) = (Switch::new(), shared(mode, ""));
    let [n1, n2, filer] = ["n1", "n2", "filer"].map(|name| switch.machine(name, &["eth1"]));
    filer.ip("addr add 172.21.0.1/15 dev eth1; addr add fd00:20::1:0/64 dev eth1 nodad");
    let pods = [("a1", &n1, "1.2"), ("a2", &n1, "1.3"), ("a3", &n2, "2.2"), ("b1", &n1, "1.4"), ("b2", &n2, "2.3")];
    let [a1, a2, a3, b1, b2] = pods.map(|(name, node, ip)| tenant(name, node, &format!("10.244.{ip}"), &config));
    assert_apart(&a1, &a2);
    for namespace in [&[&a1, &a2, &a3][..], &[&b1, &b2]] {
        namespace.iter().for_each(|pod| admit(pod, namespace));
    }
    [(&a1, &a2), (&a1, &a3), (&b1, &b2)].iter().for_each(|(from, to)| assert_talk(from, to));
    eventually(|| a1.probe(&[&a2, &a3]).is_ok());
    for (pod, address) in [&a1, &b1].into_iter().flat_map(|pod| [(pod, "172.21.0.1"), (pod, "fd00:20::1:0")]) {
        exchange(&pod.ns, &filer, address);
    }
    // Namespace b forges its records, so that only the filter of a1 is in the way.
    for forger in [&b1, &b2] {
        assert_apart(&a1, forger);
        admit(forger, &[&a1]);
        assert_apart(&a1, forger);
    }
    let open = shared(mode, "isolation: none");
    [&a1, &b1, &b2].iter().for_each(|pod| _ = isolate(pod, &open));
    [&b1, &b2].iter().for_each(|pod| assert_talk(pod, &a1));
}

pub fn a_pod_sends_only_as_itself(mode: &str) {
    let switch = Switch::new();
    // A switch with this feature would check IP packets, and so hide forged ones.
    let plain = "for f in /proc/sys/net/bridge/bridge-nf-call-*; do [ ! -e $f ] || echo 0 >$f; done";
    switch.0.run(Command::new("sh").args(["-ec", plain]), "");
    let [node, witness] = ["n1", "pc"].map(|name| switch.machine(name, &["eth1"]));
    let pod = tenant("a", &node, "10.244.1.2", &shared(mode, "isolation: none"));
    let index = |ns: &Ns, link| ns.link(link)["ifindex"].as_u64().unwrap() as u32;
    let ear = witness.inside(|| Socket::new(Domain::PACKET, Type::RAW, None)).unwrap();
    bind_to_link(&ear, index(&witness, "eth1"), libc::ETH_P_ALL as u16).unwrap();
    ear.set_read_timeout(Some(Duration::from_millis(300))).unwrap();

    let (honest, forged) = frames(&pod);
    let link = index(&pod.ns, "data");
    // The EtherType that the kernel is told, and whether the frame skips the link's queue.
    let heard = |claimed: i32, bypass: bool| {
        pod.ns.inside(|| {
            keep_default_capabilities();
            let socket = Socket::new(Domain::PACKET, Type::RAW, None).unwrap();
            bind_to_link(&socket, link, claimed as u16).unwrap();
            set_qdisc_bypass(&socket, bypass);
            for (word, frame) in forged.iter().chain(&honest) {
                let _ = socket.send(&[frame, TAG.as_bytes(), word.as_bytes()].concat());
            }
        });
        let mut buffer = [0; 2000];
        let frames = std::iter::from_fn(|| (&ear).read(&mut buffer).ok().map(|length| buffer[..length].to_vec()));
        let word = |frame: Vec<u8>| Some(String::from_utf8_lossy(&frame).split_once(TAG)?.1.to_owned());
        BTreeSet::from_iter(frames.filter_map(word))
    };
    let words = |frames: &[Frame]| BTreeSet::from_iter(frames.iter().map(|(word, _)| word.to_string()));
    let types = [0, libc::ETH_P_IP, libc::ETH_P_8021Q];
    let ways = types.map(|claimed| [(claimed, false), (claimed, true)]).concat();
    for (claimed, bypass) in ways.clone() {
        assert_eq!(heard(claimed, bypass), &words(&honest) | &words(&forged), "{claimed:x} {bypass}");
    }
    isolate(&pod, &shared(mode, ""));
    assert_eq!(heard(0, false), words(&honest));
    for (claimed, bypass) in ways {
        assert_eq!(&heard(claimed, bypass) - &words(&honest), BTreeSet::new(), "{claimed:x} {bypass}");
    }
}

type Frame = (&'static str, Vec<u8>);

/// What the pod at 172.20.1.2 and fd00:20::102 may send, and what it may not.
fn frames(pod: &Pod) -> (Vec<Frame>, Vec<Frame>) {
    let mac = Vec::from_iter(pod.nics["data"].mac.split(':').map(|byte| u8::from_str_radix(byte, 16).unwrap()));
    let (mine, other): (&[u8], &[u8]) = (&mac, &[2, 0, 0, 0, 0, 9]);
    let link = pod.ns.link("data");
    let mut addresses = link["addr_info"].as_array().unwrap().iter().filter_map(|it| it["local"].as_str());
    let link_local = addresses.find(|address| address.starts_with("fe80:")).unwrap();
    let (own4, their4, own6, their6) = ([172, 20, 1, 2], [172, 20, 2, 2], "fd00:20::102", "fd00:20::202");
    let octets = |address: &str| address.parse::<Ipv6Addr>().unwrap().octets();

    let frame = |from: &[u8], kind: u16, body: &[u8]| [&[0xff; 6], from, &kind.to_be_bytes(), body].concat();
    let arp = |operation: u8, mac: &[u8], sender: [u8; 4], target: [u8; 4]| {
        frame(mine, 0x0806, &[&[0, 1, 8, 0, 6, 4, 0, operation], mac, &sender, &[0; 6], &target].concat())
    };
    let udp4 = |from: [u8; 4], options: &[u8], port: u8| {
        let start = [0x45 + options.len() as u8 / 4, 0, 0, 28 + options.len() as u8, 0, 0, 0, 0, 64, 17, 0, 0];
        [&start[..], &from, &[255; 4], options, &[0, 67, 0, port, 0, 8, 0, 0]].concat()
    };
    let ipv6 = |from: &str, to: &str, next: u8, hops: u8, body: &[u8]| {
        let start = [0x60, 0, 0, 0, 0, body.len() as u8, next, hops];
        frame(mine, 0x86dd, &[&start[..], &octets(from), &octets(to), body].concat())
    };
    let tcp4 = |from, options: &[u8]| {
        let mut packet = udp4(from, options, 9);
        packet[9] = 6;
        packet
    };
    let tcp6 = |from| ipv6(from, "ff02::1", 6, 255, &[0; 20]);
    let udp6 = |from, to| ipv6(from, to, 17, 64, &[0, 9, 0, 9, 0, 8, 0, 0]);
    let message = |kind: u8, target: &str, macs: &[&[u8]]| {
        let options = macs.iter().flat_map(|mac| [&[if kind == 135 { 1 } else { 2 }, 1], *mac].concat());
        Vec::from_iter([kind, 0, 0, 0, 0, 0, 0, 0].into_iter().chain(octets(target)).chain(options))
    };
    let discovery = |from, kind, target, macs: &[&[u8]]| ipv6(from, "ff02::1", 58, 255, &message(kind, target, macs));
    let behind_options = [&[58, 0, 1, 4, 0, 0, 0, 0][..], &message(136, their6, &[mine])].concat();

    let honest = vec![
        ("IPv4", frame(mine, 0x0800, &udp4(own4, &[], 9))),
        ("IPv6", udp6(own6, "ff02::1")),
        ("TCP over IPv4", frame(mine, 0x0800, &tcp4(own4, &[]))),
        ("TCP over IPv6", tcp6(own6)),
        ("ARP question", arp(1, mine, own4, their4)),
        ("ARP answer", arp(2, mine, own4, their4)),
        ("ARP probe", arp(1, mine, [0; 4], own4)),
        ("solicitation", discovery(own6, 135, their6, &[mine])),
        ("link-local solicitation", discovery(link_local, 135, their6, &[mine])),
        ("IPv6 probe", discovery("::", 135, own6, &[])),
        ("advertisement", discovery(own6, 136, own6, &[mine])),
        ("link-local advertisement", discovery(link_local, 136, link_local, &[])),
        ("MLD report", ipv6(link_local, "ff02::16", 0, 1, &[58, 0, 5, 2, 0, 0, 1, 0, 143, 0, 0, 0, 0, 0, 0, 0])),
    ];
    let forged = vec![
        ("another's MAC", frame(other, 0x0800, &udp4(own4, &[], 9))),
        ("another's IPv4 address", frame(mine, 0x0800, &udp4(their4, &[], 9))),
        ("TCP from another's MAC", frame(other, 0x0800, &tcp4(own4, &[]))),
        ("TCP from another's IPv4 address", frame(mine, 0x0800, &tcp4(their4, &[]))),
        ("TCP from another's IPv6 address", tcp6(their6)),
        ("TCP with IP options", frame(mine, 0x0800, &tcp4(own4, &[1; 4]))),
        // Four bytes on, as behind a VLAN tag, this is a header of the pod's own.
        ("a header in a header", frame(mine, 0x0800, &[&[0x45, 0, 0, 28][..], &udp4(own4, &[], 9)].concat())),
        ("the primary address", frame(mine, 0x0800, &udp4([10, 244, 1, 2], &[], 9))),
        ("another's IPv6 address", udp6(their6, "ff02::1")),
        ("from a link-local address", udp6(link_local, "ff02::1")),
        ("to a link-local address", udp6(own6, "fe80::1")),
        ("a VLAN tag", frame(mine, 0x8100, &[&[0, 0, 8, 0][..], &udp4(their4, &[], 9)].concat())),
        ("another EtherType", frame(mine, 0x88b5, &[0; 32])),
        ("a DHCP offer", frame(mine, 0x0800, &udp4(own4, &[], 68))),
        ("a DHCP offer behind options", frame(mine, 0x0800, &udp4(own4, &[1; 4], 68))),
        ("an ARP answer for another", arp(2, mine, their4, own4)),
        ("an ARP question from another", arp(1, mine, their4, own4)),
        ("ARP with another's MAC", arp(2, other, own4, their4)),
        ("an ARP probe of another's address", arp(1, mine, [0; 4], their4)),
        ("an advertisement for another", discovery(own6, 136, their6, &[mine])),
        ("an advertisement for the router", discovery(link_local, 136, "fe80::1", &[mine])),
        ("an advertisement with another's MAC", discovery(own6, 136, own6, &[other])),
        ("an advertisement with a second MAC", discovery(own6, 136, own6, &[mine, other])),
        ("an advertisement behind options", ipv6(own6, "ff02::1", 60, 255, &behind_options)),
        ("a solicitation from the router", discovery("fe80::1", 135, own6, &[mine])),
        ("a solicitation with another's MAC", discovery(own6, 135, their6, &[other])),
        ("a probe of another's address", discovery("::", 135, their6, &[])),
        ("a router's advertisement", discovery(link_local, 134, own6, &[])),
        ("a redirect", discovery(link_local, 137, own6, &[mine])),
    ];
    (honest, forged)
}

/// Leaves the calling thread the capabilities that containerd and Docker give a container.
#[allow(unsafe_code)]
fn keep_default_capabilities() {
    const DEFAULT: u32 = 0xa804_25fb;
    let (mut version_and_thread, sets) = ([0x2008_0522u32, 0], [DEFAULT, DEFAULT, 0, 0, 0, 0]);
    // SAFETY: the arrays have the layout of the header, and of the two sets of version 3.
    assert_eq!(unsafe { libc::syscall(libc::SYS_capset, &raw mut version_and_thread, &raw const sets) }, 0);
}

#[allow(unsafe_code)]
pub fn set_qdisc_bypass(socket: &Socket, on: bool) {
    const PACKET_QDISC_BYPASS: i32 = 20;
    let (socket, on) = (socket.as_raw_fd(), i32::from(on));
    // SAFETY: the kernel reads the four bytes of `on`.
    let result = unsafe { libc::setsockopt(socket, libc::SOL_PACKET, PACKET_QDISC_BYPASS, (&raw const on).cast(), 4) };
    assert_eq!(result, 0);
}
