//! What a witness on the switch hears of a sealed node.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use belay::protocol::seal::SealAllow;
use belay::seal::{self, Seal};
use belay::sys::host::Host;
use belay::sys::pass::Pass;
use belay::sys::socket::bind_to_link;
use nix::libc;
use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

use crate::net::{Ns, Switch, eventually, exchange};
use crate::tenancy::set_qdisc_bypass;

const WITNESS: [&str; 2] = ["10.0.0.2:9", "[fd00::2]:9"];
const BROADCAST: [u8; 6] = [0xff; 6];
/// Marks the tests' own data in a frame.
const TAG: &str = "tag:";

/// A node at 10.0.0.1 and fd00::1 with a made-up root folder, and a witness beside it.
pub struct Site {
    pub node: Arc<Ns>,
    pub root: TempDir,
    witness: Arc<Ns>,
    pub switch: Switch,
    ear: Socket,
    pass: Pass,
    seal: Seal,
}

impl Site {
    pub fn new() -> Self {
        let (switch, root) = (Switch::new(), tempfile::tempdir().unwrap());
        let [node, witness] = [("node", 1), ("witness", 2)].map(|(name, number)| {
            let ns = switch.machine(name, &["eth0"]);
            ns.ip(&format!("addr add 10.0.0.{number}/24 dev eth0; addr add fd00::{number}/64 dev eth0 nodad"));
            ns
        });
        // A switch with this feature would check IP packets, and so hide forged ones.
        let plain = "for f in /proc/sys/net/bridge/bridge-nf-call-*; do [ ! -e $f ] || echo 0 >$f; done";
        switch.0.run(Command::new("sh").args(["-ec", plain]), "");
        node.set_sysctl("ipv4/ip_forward", "1");
        witness.ip("route add default via 10.0.0.1");
        let ear = raw_socket(&witness, "eth0", libc::ETH_P_ALL);
        ear.set_read_timeout(Some(Duration::from_millis(200))).unwrap();
        let pass = Pass::open(root.path()).unwrap();
        let site = Self { seal: Seal::new(Host::at(root.path().into()), pass), node, root, witness, switch, ear, pass };
        site.write("proc/1/mountinfo", "20 1 8:2 / / rw - ext4 /dev/sda2 rw");
        site
    }

    pub fn write(&self, path: &str, text: &str) {
        let path = self.root.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }

    pub fn link(&self, path: &str, target: &str) {
        let path = self.root.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(target, path).unwrap();
    }

    pub fn hold(&mut self, allows: &[SealAllow]) -> Result<(), String> {
        self.node.inside(|| self.seal.hold(allows))
    }

    pub fn survey(&self, allows: &[SealAllow]) -> Result<(), String> {
        self.node.inside(|| seal::survey(&Host::at(self.root.path().into()), self.pass, allows))
    }

    /// A pod at 10.244.`number`.2, whose traffic the node routes.
    pub fn pod(&self, number: u8) -> Ns {
        let (pod, link) = (Ns::new(), format!("pod{number}"));
        self.link(&format!("run/netns/{link}"), &format!("/proc/{}/ns/net", pod.pid()));
        self.node.ip(&format!(
            "link add {link} up type veth peer name eth0 netns {}; addr add 10.244.{number}.1/24 dev {link}",
            pod.pid()
        ));
        pod.ip(&format!("link set eth0 up; addr add 10.244.{number}.2/24 dev eth0"));
        pod.ip(&format!("route add default via 10.244.{number}.1"));
        pod
    }

    /// Whether the witness hears a datagram from `from`, over IPv4.
    pub fn hears(&self, from: &Ns) -> bool {
        say(from, WITNESS[0], "word");
        self.heard().contains("word")
    }

    /// A pod at 10.0.0.3 and fd00::3, on a macvlan of the node's NIC.
    fn plane_pod(&self) -> Ns {
        let pod = Ns::new();
        self.node.ip(&format!("link add data link eth0 netns {} type macvlan mode bridge", pod.pid()));
        pod.ip("link set data up; addr add 10.0.0.3/24 dev data; addr add fd00::3/64 dev data nodad");
        pod
    }

    /// The frames that have come since the last call.
    fn frames(&self) -> Vec<Vec<u8>> {
        let mut buffer = [0; 2000];
        std::iter::from_fn(|| (&self.ear).read(&mut buffer).ok().map(|length| buffer[..length].to_vec())).collect()
    }

    /// The words in them.
    fn heard(&self) -> BTreeSet<String> {
        let word = |frame: &Vec<u8>| Some(String::from_utf8_lossy(frame).split_once(TAG)?.1.to_owned());
        self.frames().iter().filter_map(word).collect()
    }

    fn lift(&mut self) {
        self.node.inside(|| self.seal.lift()).unwrap();
    }

    /// As when the keeper dies, and another starts.
    fn replace_owner(&mut self) {
        self.seal = Seal::new(Host::at(self.root.path().into()), self.pass);
    }

    fn nft(&self, script: &str) -> String {
        self.node.run(Command::new("nft").args(["-f", "-"]), script)
    }

    fn passing_socket(&self, ns: &Ns, to: &str, kind: Type) -> (Socket, SocketAddr) {
        let to: SocketAddr = to.parse().unwrap();
        (ns.inside(|| self.pass.socket(Domain::for_address(to), kind)).unwrap(), to)
    }

    fn say_with_pass(&self, from: &Ns, to: &str, word: &str) {
        let (socket, to) = self.passing_socket(from, to, Type::DGRAM);
        let _ = socket.send_to(format!("{TAG}{word}").as_bytes(), &to.into());
        // A packet that waits for ARP has the pass only while its socket is open.
        std::thread::sleep(Duration::from_millis(100));
    }
}

fn say(from: &Ns, to: &str, word: &str) {
    say_from_port(from, 0, to, word);
}

fn say_from_port(from: &Ns, port: u16, to: &str, word: &str) {
    let socket = from.inside(|| UdpSocket::bind((if to.starts_with('[') { "::" } else { "0.0.0.0" }, port))).unwrap();
    // A link that is not known yet tells the sender of the drop.
    let _ = socket.send_to(format!("{TAG}{word}").as_bytes(), to);
}

fn raw_socket(ns: &Ns, link: &str, ether_type: i32) -> Socket {
    let socket = ns.inside(|| Socket::new(Domain::PACKET, Type::RAW, None)).unwrap();
    bind_to_link(&socket, ns.link(link)["ifindex"].as_u64().unwrap() as u32, ether_type as u16).unwrap();
    socket
}

fn frame(to: [u8; 6], ether_type: i32, body: &[u8], word: &str) -> Vec<u8> {
    [&to[..], &[2, 0, 0, 0, 0, 9], &(ether_type as u16).to_be_bytes(), body, TAG.as_bytes(), word.as_bytes()].concat()
}

/// The headers of a datagram from the node's address to the witness's.
fn udp(from: u16, to: u16) -> Vec<u8> {
    let ip = [0x45, 0, 0, 28, 0, 0, 0, 0, 64, 17, 0, 0, 10, 0, 0, 1, 10, 0, 0, 2];
    [&ip[..], &from.to_be_bytes(), &to.to_be_bytes(), &[0, 8, 0, 0]].concat()
}

fn words<const N: usize>(words: [&str; N]) -> BTreeSet<String> {
    words.map(String::from).into()
}

#[test]
fn only_the_pass_gets_out_until_the_seal_is_lifted() {
    let mut site = Site::new();
    let (pod, neighbour, plane_pod) = (site.pod(1), site.pod(2), site.plane_pod());
    let all_speak = |site: &Site| {
        for (to, family) in WITNESS.into_iter().zip([4, 6]) {
            say(&site.node, to, &format!("host{family}"));
            say(&plane_pod, to, &format!("plane{family}"));
            site.say_with_pass(&site.node, to, &format!("belay{family}"));
        }
        say(&pod, WITNESS[0], "pod");
        site.heard()
    };
    let everyone = words(["host4", "host6", "plane4", "plane6", "belay4", "belay6", "pod"]);
    eventually(|| all_speak(&site) == everyone);

    site.hold(&[]).unwrap();
    assert_eq!(all_speak(&site), words(["belay4", "belay6"]));
    assert_eq!(exchange(&pod, &neighbour, "10.244.2.2"), "10.244.1.2");
    exchange(&site.node, &pod, "10.244.1.2");
    exchange(&site.node, &site.node, "127.0.0.1");

    site.lift();
    site.lift();
    assert_eq!(site.nft("list ruleset"), "");
    eventually(|| all_speak(&site) == everyone);
}

#[test]
fn a_connection_with_the_pass_is_made_from_cold_neighbour_caches() {
    let mut site = Site::new();
    site.hold(&[]).unwrap();
    for address in WITNESS {
        [&site.node, &site.witness].iter().for_each(|ns| ns.ip("neigh flush all"));
        let _server = site.witness.inside(|| TcpListener::bind(address)).unwrap();
        let (socket, to) = site.passing_socket(&site.node, address, Type::STREAM);
        socket.connect_timeout(&to.into(), Duration::from_secs(10)).unwrap();
    }
}

/// TCP counts sends that fail on its own machine, and gives up after seconds. For lost ones it waits a quarter of an hour.
#[test]
fn a_connection_that_first_writes_under_the_seal_outlasts_it() {
    let mut site = Site::new();
    let (pod, plane_pod) = (site.pod(1), site.plane_pod());
    let server = site.witness.inside(|| TcpListener::bind(WITNESS[0])).unwrap();
    let mut connections = [&*site.node, &pod, &plane_pod].map(|ns| {
        // This makes those limits 3 s and 25 s.
        ns.set_sysctl("ipv4/tcp_retries2", "6");
        (ns.inside(|| TcpStream::connect(WITNESS[0])).unwrap(), server.accept().unwrap().0)
    });
    site.hold(&[]).unwrap();
    connections.iter_mut().for_each(|(client, _)| client.write_all(b"tag:held").unwrap());
    std::thread::sleep(Duration::from_secs(5));
    assert_eq!(site.heard(), words([]));
    site.lift();
    for (client, served) in &mut connections {
        assert!(client.take_error().unwrap().is_none());
        served.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
        served.read_exact(&mut [0; 8]).unwrap();
    }
}

#[test]
fn the_node_answers_for_its_own_addresses_and_not_for_those_that_can_move() {
    let mut site = Site::new();
    let _plane_pod = site.plane_pod();
    site.node.ip("addr add 10.0.0.4/24 dev eth0; addr add 10.0.0.5/32 dev eth0");
    site.node.ip("addr add fd00::4/64 dev eth0 nodad; addr add fd00::5/128 dev eth0 nodad");
    let all: Vec<_> = [1, 3, 4, 5].iter().flat_map(|n| [format!("10.0.0.{n}"), format!("fd00::{n}")]).collect();
    let answering = |site: &Site| {
        site.witness.ip("neigh flush all");
        all.iter().for_each(|ip| say(&site.witness, &SocketAddr::new(ip.parse().unwrap(), 9).to_string(), ""));
        site.frames();
        let known = site.witness.show("neigh show nud reachable");
        Vec::from_iter(all.iter().filter(|ip| known.iter().any(|entry| entry["dst"] == **ip)).cloned())
    };
    eventually(|| answering(&site) == all);
    site.hold(&[]).unwrap();
    assert_eq!(answering(&site), ["10.0.0.1", "fd00::1"]);
}

#[test]
fn raw_frames_do_not_get_out_whatever_they_pretend_to_be() {
    let mut site = Site::new();
    let plane_pod = site.plane_pod();
    let arp = [&[0, 1, 8, 0, 6, 4, 0, 1, 2, 0, 0, 0, 0, 9, 10, 0, 0, 1][..], &[0; 6], &[10, 0, 0, 2]].concat();
    let ip6 = |last| [&[0xfd][..], &[0; 14], &[last]].concat();
    let solicitation = [&[0x60, 0, 0, 0, 0, 24, 58, 255][..], &ip6(1), &ip6(2), &[135], &[0; 7], &ip6(2)].concat();
    let forgeries = [
        (BROADCAST, libc::ETH_P_IP, udp(9757, 9757), "heartbeat"),
        ([1, 0x80, 0xc2, 0, 0, 0], libc::ETH_P_IP, udp(9, 9), "ip-to-the-stp-address"),
        (BROADCAST, libc::ETH_P_ARP, arp, "arp-with-data"),
        (BROADCAST, libc::ETH_P_IPV6, solicitation, "solicitation-with-data"),
        (BROADCAST, 0x8809, Vec::new(), "lacp-to-everyone"),
    ];
    let all_forge = |site: &Site| {
        for (ns, link, who) in [(&*site.node, "eth0", "host"), (&plane_pod, "data", "pod")] {
            for ((to, ether_type, body, what), bypass) in forgeries.iter().flat_map(|it| [(it, false), (it, true)]) {
                let socket = raw_socket(ns, link, *ether_type);
                if bypass {
                    set_qdisc_bypass(&socket, true);
                }
                socket.set_mark(site.pass.gid()).unwrap();
                let _ = socket.send(&frame(*to, *ether_type, body, &format!("{who} {what} {bypass}")));
            }
        }
        // Even the right group counts only in the node's own namespace, and so does DHCP.
        site.say_with_pass(&plane_pod, WITNESS[0], "stolen pass");
        say_from_port(&plane_pod, 68, "10.0.0.2:67", "dhcp");
        site.heard()
    };
    eventually(|| all_forge(&site).len() == forgeries.len() * 4 + 2);
    site.hold(&[]).unwrap();
    assert_eq!(all_forge(&site), words([]));
}

#[test]
fn what_keeps_a_link_and_its_address_passes() {
    let mut site = Site::new();
    site.hold(&[]).unwrap();
    // A switch keeps these to itself, so the witness listens on the node's port.
    site.ear = raw_socket(&site.switch.0, "node-eth0", libc::ETH_P_ALL);
    site.ear.set_read_timeout(Some(Duration::from_millis(200))).unwrap();
    for (last, ether_type, word) in [(2, 0x8809, "lacp"), (0xe, 0x88cc, "lldp"), (3, 0x888e, "eapol")] {
        let frame = frame([1, 0x80, 0xc2, 0, 0, last], ether_type, &[], word);
        raw_socket(&site.node, "eth0", ether_type).send(&frame).unwrap();
    }
    let discover = frame(BROADCAST, libc::ETH_P_IP, &udp(68, 67), "dhcp");
    raw_socket(&site.node, "eth0", libc::ETH_P_IP).send(&discover).unwrap();
    assert_eq!(site.heard(), words(["lacp", "lldp", "eapol", "dhcp"]));

    let mut frames = Vec::new();
    let mut await_frame = |site: &Site, wanted: &dyn Fn(&Vec<u8>) -> bool| {
        eventually(|| {
            frames.extend(site.frames());
            frames.iter().any(wanted)
        });
    };
    let member = site.node.inside(|| UdpSocket::bind("[::]:0")).unwrap();
    let index = site.node.link("eth0")["ifindex"].as_u64().unwrap() as u32;
    eventually(|| site.node.show("addr show dev eth0 tentative").iter().all(|link| link["ifname"].is_null()));
    member.join_multicast_v6(&"ff02::4242".parse().unwrap(), index).unwrap();
    await_frame(&site, &|frame| frame.get(62) == Some(&143) && frame.windows(3).any(|it| it == [0, 0x42, 0x42]));
    site.node.ip("link add br0 up type bridge stp_state 1; link set eth0 master br0");
    await_frame(&site, &|frame| frame.starts_with(&[1, 0x80, 0xc2, 0, 0, 0]));
}

#[test]
fn what_the_operator_allows_passes_from_the_nodes_own_namespace_alone() {
    let mut site = Site::new();
    let (pod, plane_pod) = (site.pod(1), site.plane_pod());
    site.witness.ip("addr add 10.0.0.130/24 dev eth0; addr add fd00::130/64 dev eth0 nodad");
    let bastions = ["10.0.0.130:9", "[fd00::130]:9"];
    for ns in [&*site.node, &plane_pod] {
        for address in ["10.0.0.2", "fd00::2", "10.0.0.130", "fd00::130"] {
            exchange(ns, &site.witness, address);
        }
    }
    let network = |address: &str, prefix| SealAllow::Network(address.parse().unwrap(), prefix);
    site.hold(&[SealAllow::Udp(3784), SealAllow::Tcp(22), network("10.0.0.128", 25), network("fd00::100", 120)])
        .unwrap();
    for (ns, who) in [(&*site.node, "host"), (&pod, "pod"), (&plane_pod, "plane")] {
        for ((to, bastion), family) in WITNESS.into_iter().zip(bastions).zip([4, 6]) {
            say(ns, &to.replace(":9", ":3784"), &format!("{who} to {family}"));
            say_from_port(ns, 3784, to, &format!("{who} from {family}"));
            say(ns, bastion, &format!("{who} bastion {family}"));
            say(ns, &to.replace(":9", ":22"), &format!("{who} udp to a tcp port"));
        }
    }
    let allowed = ["host to 4", "host to 6", "host from 4", "host from 6", "host bastion 4", "host bastion 6"];
    assert_eq!(site.heard(), words(allowed));

    let _servers = site.node.inside(|| [22, 23].map(|port| TcpListener::bind(("::", port)).unwrap()));
    let connects = |ip: &str, port| {
        let to = SocketAddr::new(ip.parse::<IpAddr>().unwrap(), port);
        let socket = site.witness.inside(|| Socket::new(Domain::for_address(to), Type::STREAM, None)).unwrap();
        socket.bind(&SocketAddr::new(ip.replace(".1", ".2").replace(":1", ":2").parse().unwrap(), 0).into()).unwrap();
        socket.connect_timeout(&to.into(), Duration::from_secs(2)).is_ok()
    };
    assert!(connects("10.0.0.1", 22) && connects("fd00::1", 22) && !connects("10.0.0.1", 23));
}

#[test]
fn the_seal_outlasts_a_flush_and_its_owner_and_a_successor_lifts_it() {
    let mut site = Site::new();
    assert!(site.hears(&site.node));
    site.hold(&[]).unwrap();
    site.nft("flush ruleset");
    assert!(!site.hears(&site.node));
    site.hold(&[]).unwrap();
    site.replace_owner();
    assert!(!site.hears(&site.node));
    site.hold(&[]).unwrap();
    site.nft("flush ruleset");
    assert!(!site.hears(&site.node));
    site.hold(&[]).unwrap();
    site.replace_owner();
    site.lift();
    assert!(site.hears(&site.node));
}

#[test]
fn the_seal_is_replaced_when_its_own_tables_change_and_not_when_others_do() {
    let mut site = Site::new();
    let listing =
        |site: &Site| site.node.run(Command::new("nft").args("-a list table netdev belay-seal".split(' ')), "");
    // Links report changes for a moment after they have come up.
    let mut others = 0..;
    eventually(|| {
        site.hold(&[]).unwrap();
        let before = listing(&site);
        site.nft(&format!("add table ip other{}", others.next().unwrap()));
        site.hold(&[]).unwrap();
        listing(&site) == before
    });
    for damage in ["flush chain netdev belay-seal seal", "add table netdev belay-seal { flags dormant; }"] {
        site.hold(&[]).unwrap();
        site.nft(damage);
        site.hold(&[]).unwrap();
        site.replace_owner();
        site.say_with_pass(&site.node, WITNESS[0], "belay");
        say(&site.node, WITNESS[0], "host");
        assert_eq!(site.heard(), words(["belay"]));
    }
}

#[test]
fn a_nic_that_appears_is_not_heard_before_or_after_the_next_scan() {
    let mut site = Site::new();
    site.hold(&[]).unwrap();
    site.switch.0.ip(&format!("link add new up master switch type veth peer name eth1 netns {}", site.node.pid()));
    site.node.ip("link set eth1 up; addr add 10.0.0.7/32 dev eth1; route add 10.0.0.2 dev eth1");
    site.switch.0.await_link("new");
    assert!(!site.hears(&site.node));

    site.hold(&[]).unwrap();
    let _ = raw_socket(&site.node, "eth1", libc::ETH_P_IP).send(&frame(BROADCAST, libc::ETH_P_IP, &udp(9, 9), "word"));
    assert!(!site.hears(&site.node));
    site.say_with_pass(&site.node, WITNESS[0], "belay");
    assert_eq!(site.heard(), words(["belay"]));

    // Out of the namespace and back between two scans, with the same name and index.
    let elsewhere = Ns::new();
    site.node.ip(&format!("link set eth1 netns {}", elsewhere.pid()));
    elsewhere.ip(&format!("link set eth1 netns {}", site.node.pid()));
    site.node.ip("link set eth1 up; addr add 10.0.0.7/32 dev eth1; route add 10.0.0.2 dev eth1");
    site.hold(&[]).unwrap();
    assert!(!site.hears(&site.node));
    site.lift();
    eventually(|| site.hears(&site.node));
}

/// Runs `work` while another thread repeats `step`, for a minute at most.
fn beside(step: impl Fn() + Sync, work: impl FnOnce()) {
    let (done, start) = (AtomicBool::new(false), Instant::now());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) && start.elapsed() < Duration::from_secs(60) {
                step();
            }
        });
        work();
        done.store(true, Ordering::Relaxed);
    });
}

#[test]
fn nothing_slips_out_while_the_seal_is_replaced_and_links_come_and_go() {
    let mut site = Site::new();
    assert!(site.hears(&site.node));
    site.hold(&[]).unwrap();
    let (node, elsewhere) = (site.node.clone(), Ns::new());
    let socket = node.inside(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    let flood = || _ = socket.send_to(format!("{TAG}flood").as_bytes(), WITNESS[0]);
    let churn =
        || node.ip(&format!("link add brief type veth peer name end netns {}; link del brief", elsewhere.pid()));
    beside(flood, || beside(churn, || (1..=200).for_each(|port| site.hold(&[SealAllow::Tcp(port)]).unwrap())));
    assert_eq!(site.heard(), words([]));
}

#[test]
fn a_survey_drops_nothing_and_leaves_nothing() {
    let mut site = Site::new();
    assert!(site.hears(&site.node));
    let socket = site.node.inside(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    let sink = site.witness.inside(|| UdpSocket::bind(WITNESS[0])).unwrap();
    sink.set_read_timeout(Some(Duration::from_secs(5))).unwrap();
    let send = || _ = socket.send_to(b"flood", WITNESS[0]).and_then(|_| sink.recv(&mut [0; 8])).unwrap();
    beside(send, || (1..=20).for_each(|port| site.survey(&[SealAllow::Udp(1000 + port)]).unwrap()));
    assert_eq!(site.nft("list ruleset"), "");

    site.hold(&[]).unwrap();
    site.survey(&[SealAllow::Udp(999)]).unwrap();
}

#[test]
fn a_node_with_110_pods_is_sealed_whole() {
    let mut site = Site::new();
    let pods = Vec::from_iter((1..=110).map(|number| site.pod(number)));
    assert!(site.hears(&pods[0]) && site.hears(&pods[109]));
    site.hold(&[]).unwrap();
    pods.iter().for_each(|pod| say(pod, WITNESS[0], "word"));
    assert_eq!(site.heard(), BTreeSet::new());
}
