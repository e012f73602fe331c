//! A switch, nodes and pods, each a network namespace that ends with the test. `ip -j` reports on them.

use std::io::{Read, Write};
use std::net::{IpAddr, UdpSocket};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use belay::config::Config;
use belay::nic::{self, Fault, NicError, Nics, PodNics, Sandbox};
use belay::sys::netns::Netns;
use serde_json::Value;

const PATIENCE: Duration = Duration::from_secs(30);

/// A network namespace, held by a process that ends when its input closes.
pub struct Ns(Child);

impl Ns {
    pub fn new() -> Self {
        let mut holder = Command::new("unshare");
        holder.args(["--net", "sh", "-c", "ip link set lo up && echo && exec cat"]);
        let mut holder = holder.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("unshare is installed");
        holder.stdout.as_mut().unwrap().read_exact(&mut [0]).expect("these tests need root and iproute2");
        Self(holder)
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    /// Runs `work` on a thread in this namespace.
    pub fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let enter = || Netns::of_process(self.pid()).unwrap().enter().map(|()| work()).unwrap();
        std::thread::scope(|scope| scope.spawn(enter).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    pub fn block_on<T: Send>(&self, future: impl Future<Output = T> + Send) -> T {
        self.inside(|| tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future))
    }

    /// Runs a command that must succeed, and returns its output.
    pub fn run(&self, command: &mut Command, input: &str) -> String {
        let command = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = self.inside(|| command.spawn()).unwrap_or_else(|error| panic!("{command:?}: {error}"));
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        let (out, err) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
        assert!(output.status.success(), "{command:?} <<< {input}\n{out}{err}");
        out.into_owned()
    }

    /// Runs `ip` commands, separated by semicolons.
    pub fn ip(&self, commands: &str) {
        self.run(Command::new("ip").args(["-batch", "-"]), &commands.replace(';', "\n"));
    }

    /// What `ip -j -d` prints.
    pub fn show(&self, what: &str) -> Vec<Value> {
        let json = self.run(Command::new("ip").args(["-j", "-d", "-N"]).args(what.split(' ')), "");
        serde_json::from_str(&json).unwrap()
    }

    pub fn link(&self, name: &str) -> Value {
        self.show(&format!("-s addr show dev {name}")).remove(0)
    }

    /// The link's global addresses, as `address/length`.
    pub fn addresses(&self, name: &str) -> Vec<String> {
        let link = self.link(name);
        let global = link["addr_info"].as_array().unwrap().iter().filter(|info| info["scope"] == "0");
        global.map(|info| format!("{}/{}", info["local"].as_str().unwrap(), info["prefixlen"])).collect()
    }

    /// How the kernel would send a packet: `LINK` or `LINK via ROUTER`.
    pub fn route(&self, query: &str) -> String {
        let route = self.show(&format!("route get {query}")).remove(0);
        let via = route["gateway"].as_str().map(|via| format!(" via {via}")).unwrap_or_default();
        format!("{}{via}", route["dev"].as_str().unwrap())
    }

    pub fn sysctl(&self, key: &str) -> String {
        self.inside(|| std::fs::read_to_string(format!("/proc/sys/net/{key}"))).unwrap().trim().into()
    }

    pub fn set_sysctl(&self, key: &str, value: &str) {
        self.inside(|| std::fs::write(format!("/proc/sys/net/{key}"), value)).unwrap();
    }

    /// Links, addresses, routes and rules, without what the kernel adds for IPv6 in its own time.
    pub fn snapshot(&self) -> Vec<String> {
        let links = self.show("link").into_iter().map(|link| {
            let name = link["ifname"].as_str().unwrap();
            format!("{} {name} {} {} {:?}", link["ifindex"], link["address"], link["mtu"], self.addresses(name))
        });
        let routing = ["-4 route show table all", "-6 route show table all", "-4 rule", "-6 rule"];
        let routing = routing.iter().flat_map(|what| self.show(what)).map(|item| item.to_string());
        let mut all: Vec<_> =
            links.chain(routing.filter(|item| !item.contains("\"fe80:") && !item.contains("ff00::"))).collect();
        all.sort();
        all
    }

    /// Waits until the kernel has noticed that the link has carrier.
    pub fn await_link(&self, name: &str) {
        eventually(|| self.link(name)["operstate"] == "UP");
    }
}

impl Drop for Ns {
    fn drop(&mut self) {
        drop(self.0.stdin.take());
        let _ = self.0.wait();
    }
}

/// One Ethernet segment.
pub struct Switch(pub Ns);

impl Switch {
    pub fn new() -> Self {
        let ns = Ns::new();
        ns.ip("link add switch up type bridge mcast_snooping 0");
        Self(ns)
    }

    /// A machine with the given NICs, each on a port called `NAME-NIC`.
    pub fn machine(&self, name: &str, nics: &[&str]) -> Arc<Ns> {
        let ns = Ns::new();
        for nic in nics {
            self.0.ip(&format!(
                "link add {name}-{nic} up mtu 9000 master switch type veth peer name {nic} mtu 9000 netns {}",
                ns.pid()
            ));
            ns.ip(&format!("link set {nic} up"));
        }
        for nic in nics {
            ns.await_link(nic);
            self.0.await_link(&format!("{name}-{nic}"));
        }
        Arc::new(ns)
    }

    /// Pod `a` at 10.244.1.2 and pod `b` at 10.244.2.2, on two nodes with the given NICs.
    pub fn two_pods(&self, nics: &[&str]) -> [Pod; 2] {
        [("a", "n1", "10.244.1.2"), ("b", "n2", "10.244.2.2")]
            .map(|(pod, node, ip)| Pod::new(pod, &self.machine(node, nics), ip))
    }
}

/// A pod with a primary NIC and a default route that lead nowhere.
pub struct Pod {
    pub name: String,
    pub ns: Ns,
    pub node: Arc<Ns>,
    pub api: nic::PodInfo,
    pub nics: Nics,
}

impl Pod {
    pub fn new(name: &str, node: &Arc<Ns>, ip: &str) -> Self {
        let ns = Ns::new();
        let (address, default) = if ip.contains(':') { ("64 nodad", "::/0") } else { ("24", "default") };
        node.ip(&format!("link add pod-{name} up type veth peer name eth0 netns {}", ns.pid()));
        ns.ip(&format!("link set eth0 up; addr add dev eth0 {ip}/{address}; route add {default} dev eth0"));
        ns.await_link("eth0");
        let api = nic::PodInfo { namespace: "team".into(), ips: vec![ip.parse().unwrap()], ..nic::PodInfo::default() };
        Self { name: name.into(), ns, node: node.clone(), api, nics: Nics::new() }
    }

    /// A new handle each time, as after an agent restart.
    pub fn sandbox(&self) -> Sandbox {
        self.node.block_on(Sandbox::open(self.ns.pid())).unwrap()
    }

    /// Asks for every plane of `config`.
    pub fn configure(&mut self, config: &Config) -> Result<(), NicError> {
        self.nics =
            self.node.block_on(nic::configure(&self.sandbox(), config, "cluster", &self.api, &names(config)))?;
        // However they were made, the readiness gate must find these NICs whole.
        eventually(|| self.node.block_on(nic::inspect(&self.sandbox(), &self.nics)).unwrap().is_empty());
        Ok(())
    }

    /// Asserts that `config` is refused as described, and that the pod is left as it was.
    #[track_caller]
    pub fn refuses(&mut self, config: &Config, fault: Fault, words: &[&str]) {
        let before = self.ns.snapshot();
        assert_fault(self.configure(config), fault, words);
        assert_eq!(self.ns.snapshot(), before);
    }

    pub fn unconfigure(&self) {
        self.node.block_on(nic::unconfigure(&self.sandbox(), &self.nics)).unwrap();
    }

    pub fn member(&self) -> PodNics<'_> {
        PodNics { pod: &self.name, nics: &self.nics }
    }

    pub fn probe(&self, peers: &[&Pod]) -> Result<(), NicError> {
        let planes: Vec<_> = self.nics.keys().cloned().collect();
        let peers: Vec<_> = peers.iter().map(|peer| peer.member()).collect();
        self.node.block_on(nic::probe(&self.sandbox(), &planes, self.member(), &peers))
    }
}

/// A config with the given planes, each the inside of a YAML flow map, and open to the pods' namespace.
pub fn config(planes: &[impl AsRef<str>]) -> Config {
    let planes: String = planes.iter().map(|plane| format!("- {{{}, namespaces: team}}\n", plane.as_ref())).collect();
    Config::parse(format!("podCIDRs: [10.244.0.0/16]\nplanes:\n{planes}").as_bytes()).unwrap()
}

pub const DATA: &str = "name: data, mode: macvlan, parent: eth1, subnet: 172.20.0.0/16";

pub fn configure_all<'a>(pods: impl IntoIterator<Item = &'a mut Pod>, config: &Config) {
    pods.into_iter().for_each(|pod| pod.configure(config).unwrap());
}

pub fn names(config: &Config) -> Vec<String> {
    config.planes.iter().map(|plane| plane.name.clone()).collect()
}

#[track_caller]
pub fn assert_fault<T: std::fmt::Debug>(result: Result<T, NicError>, fault: Fault, words: &[&str]) {
    let error = result.unwrap_err();
    assert_eq!(error.fault, fault, "{error}");
    words.iter().for_each(|word| assert!(error.to_string().contains(word), "no `{word}` in: {error}"));
}

/// Sends a datagram from a socket that is not bound, gets an answer, and returns the source that `to` saw.
pub fn exchange(from: &Ns, to: &Ns, address: &str) -> String {
    let address: IpAddr = address.parse().unwrap();
    let server = to.inside(|| UdpSocket::bind((address, 0))).unwrap();
    let client = from.inside(|| UdpSocket::bind(if address.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })).unwrap();
    [&server, &client].iter().for_each(|socket| socket.set_read_timeout(Some(PATIENCE)).unwrap());
    client.send_to(&[7; 1000], server.local_addr().unwrap()).unwrap();
    let (_, source) = server.recv_from(&mut [0; 1000]).expect("the datagram arrives");
    server.send_to(&[7; 1000], source).unwrap();
    client.recv(&mut [0; 1000]).expect("the answer arrives");
    source.ip().to_string()
}

#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < PATIENCE, "gave up waiting");
        std::thread::sleep(Duration::from_millis(20));
    }
}
