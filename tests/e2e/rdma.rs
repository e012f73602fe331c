//! RDMA in the table and in `env`, with soft-RoCE in two guests. The test plays their kubelets.
//!
//! The first guest shares its RDMA devices with all pods, as Linux does by default. The second is in the exclusive
//! mode that SR-IOV clusters use. Soft-RoCE receives only on the link that it was added to, so the transfers use
//! devices on the pods' own links.

use std::path::Path;

use serde_json::{Value, json};

use lab::{BUSYBOX, Guest, GuestSpec, Kind, Lab, Output, Spec, eventually, secs, tools};

const CONFIG: &str = "
podCIDRs: [10.244.0.0/16]
planes:
  - {name: vf, mode: adopt, subnet: 192.168.7.0/24, namespaces: '*'}
  - {name: rail, mode: macvlan, parent: eth2, subnet: 172.20.0.0/16, namespaces: '*'}
";
const MESSAGES: u64 = 16;
const MESSAGE_BYTES: u64 = 65536;

#[test]
#[ignore = "slow: run by make test-long"]
fn pods_transfer_over_soft_roce_with_the_values_from_the_table_and_env() {
    let lab = Lab::take(Spec::new("rdma").nodes(0).install(CONFIG));
    let spec = guest_spec(&tools::fetch("rdma"));
    let (shared, exclusive) = (boot(&lab, &spec, "shared"), boot(&lab, &spec, "exclusive"));
    let service = json!({"clusterIP": "None", "publishNotReadyAddresses": true, "selector": {"app": "train"}});
    lab.create(Kind::SERVICE, &json!({"metadata": {"name": "train", "namespace": "default"}, "spec": service}));
    let pods = [Pod::start(&lab, &shared, "train", 0), Pod::start(&lab, &exclusive, "train", 1)];

    pods_share_their_parents_device(&lab, &pods);
    pods_use_a_device_of_their_own(&pods);
    pods_use_two_devices_with_different_indexes(&pods);
}

fn pods_share_their_parents_device(lab: &Lab, pods: &[Pod; 2]) {
    let neighbour = Pod::start(lab, pods[0].guest, "alone", 2);
    neighbour.sh("belay wait --no-barrier --plane rail --out .").ok();
    let first = neighbour.own_rdma("rail", "parent");
    let table = wait(pods, "rail");
    let second = pods[0].own_rdma("rail", "parent");
    assert_ne!(first["gidIndex"], second["gidIndex"]);
    assert_eq!(table["peers"][0]["planes"]["rail"]["rdma"], second);
    // The second guest's pod cannot open its node's device.
    assert_eq!(table["peers"][1]["planes"]["rail"].get("rdma"), None);
    assert_eq!(pods[1].settings(), "");

    // The address that the agent puts back takes the first free entry, which was the neighbour's.
    neighbour.end(lab);
    pods[0].sh("ip -4 address flush dev rail").ok();
    eventually("the peer hears of the new index", secs(120), || {
        let table = pods[1].sh("belay peers --size 2 --rank-label rank --plane rail --out . && cat peers.json").json();
        let rdma = &table["peers"][0]["planes"]["rail"]["rdma"];
        if *rdma == first { Ok(()) } else { Err(rdma.clone()) }
    });
    wait(pods, "rail");
    assert_eq!(pods[0].own_rdma("rail", "parent"), first);
}

fn pods_use_a_device_of_their_own(pods: &[Pod; 2]) {
    for (rank, pod) in pods.iter().enumerate() {
        pod.guest.sh(&format!("ip link set eth1 netns {}", pod.name)).ok();
        pod.sh("ip link set eth1 up").ok();
        pod.add_device("vf", "eth1");
        // These lead nowhere, and take the entries that a library would choose by itself.
        for other in 0..=rank {
            pod.sh(&format!("ip address add 192.0.2.{}/32 dev eth1", 10 * rank + other + 1)).ok();
        }
        pod.sh(&format!("ip address add 192.168.7.{}/24 dev eth1", rank + 1)).ok();
    }
    wait(pods, "vf");
    let indexes = pods.each_ref().map(|pod| pod.own_rdma("vf", "vf")["gidIndex"].take());
    assert_ne!(indexes[0], indexes[1]);
    for (pod, index) in pods.iter().zip(&indexes) {
        let nccl = format!("NCCL_IB_GID_INDEX={index} NCCL_IB_HCA==vf:1");
        assert_eq!(pod.settings(), format!("{nccl} UCX_IB_GID_INDEX={index} UCX_NET_DEVICES=vf:1,eth1"));
    }
    transfer(pods, &["vf"], |pod| verbs(&pod.own_rdma("vf", "vf")));
    transfer(pods, &["vf"], |_| ucx());
}

fn pods_use_two_devices_with_different_indexes(pods: &[Pod; 2]) {
    pods.iter().for_each(|pod| pod.add_device("rail", "rail"));
    wait(pods, "rail,vf");
    for (rank, pod) in pods.iter().enumerate() {
        let subnets = format!("UCX_IB_ROCE_SUBNETS={}/32,192.168.7.{}/32", pod.own_nic("rail")["ips"][0], rank + 1);
        let expected = format!("NCCL_IB_HCA==rail:1,vf:1 {subnets} UCX_NET_DEVICES=rail:1,vf:1,rail,eth1");
        assert_eq!(pod.settings(), expected.replace('"', ""));
    }
    transfer(pods, &["rail"], |pod| verbs(&pod.own_rdma("rail", "rail")));
    transfer(pods, &["rail", "vf"], |_| ucx());
}

fn verbs(rdma: &Value) -> String {
    let (device, port, index) = (&rdma["device"], &rdma["port"], &rdma["gidIndex"]);
    format!("ibv_rc_pingpong -d {device} -i {port} -g {index} -n {MESSAGES} -s {MESSAGE_BYTES} --events --chk")
}

/// It has only `env` to go by.
fn ucx() -> String {
    format!("ucx_perftest -t tag_bw -n {MESSAGES} -s {MESSAGE_BYTES} -w 0")
}

/// Runs a server in rank 0 and its client in rank 1, and checks that the server's `devices` received the data.
fn transfer(pods: &[Pod; 2], devices: &[&str], program: impl Fn(&Pod) -> String + Sync) {
    let received = || {
        let count = |device| pods[0].sh(&format!("rdma -j statistic show link {device}/1"));
        devices.iter().map(|device| count(device).json()[0]["rcvd_bytes"].as_u64().unwrap()).sum::<u64>()
    };
    let (before, [server, client]) = (received(), pods.each_ref().map(&program));
    pods[0].sh(&format!("rm -f code; . ./env; (set +e; timeout 150 {server} >log 2>&1; echo $? >code) &")).ok();
    eventually("the server listens", secs(60), || pods[0].sh("netstat -ltn | grep -q LISTEN").success());
    let report = pods[1].sh(&format!(". ./env; timeout 150 {client} $MASTER_ADDR"));
    eventually("the server ends", secs(160), || pods[0].sh("test -s code").success());
    let served = pods[0].sh("cat log; exit $(cat code)").ok();
    assert!(!served.contains("invalid data"), "{served}");
    let (report, bytes) = (report.ok(), received() - before);
    println!("{client}: {devices:?} received {bytes} bytes");
    assert!(bytes >= MESSAGES * MESSAGE_BYTES, "only {bytes} bytes came by RDMA:\n{report}");
}

/// Takes both pods through the barrier, and returns the table of the second.
fn wait(pods: &[Pod; 2], planes: &str) -> Value {
    let wait = format!("belay wait --size 2 --rank-label rank --plane {planes} --out . --timeout 150s");
    std::thread::scope(|scope| pods.iter().for_each(|pod| _ = scope.spawn(|| pod.sh(&wait).ok())));
    pods[1].sh("cat peers.json").json()
}

fn guest_spec(tools: &Path) -> GuestSpec {
    let conda = tools.join("conda");
    let mut providers = std::fs::read_dir(conda.join("lib/libibverbs")).unwrap().map(|entry| entry.unwrap().path());
    let provider = providers.find(|path| path.to_str().unwrap().contains("/librxe-")).unwrap();
    let files = ["bin/ibv_devinfo", "bin/ibv_rc_pingpong", "bin/ucx_perftest", "lib/ucx/libuct_ib.so.0"];
    let profile = format!("export PATH={0}/bin:$PATH RDMAV_DRIVERS={0}/lib/libibverbs/librxe", conda.display());
    let spec = GuestSpec::default().kernel(&tools.join("kernel")).program("rdma").file("/etc/profile", profile);
    let spec = files.iter().fold(spec.in_place(&provider), |spec, file| spec.in_place(&conda.join(file)));
    ["macvlan", "rdma_rxe", "ib_uverbs", "nf_tables"].into_iter().fold(spec, GuestSpec::load)
}

fn boot(lab: &Lab, spec: &GuestSpec, mode: &str) -> Guest {
    let guest = lab.boot_guest(spec);
    guest.sh(&format!("mkdir /dev/shm; rdma system set netns {mode}; rdma link add parent type rxe netdev eth2")).ok();
    lab.register_guest(&guest, CONFIG);
    guest.spawn(&format!("/belay agent --node {} --kubeconfig /etc/belay/kubeconfig", guest.name()));
    eventually("the agent listens", secs(120), || guest.sh("test -S /run/belay/belay.sock").success());
    guest
}

/// A network namespace, a control group and a folder in a guest, and its object in the API.
struct Pod<'a> {
    guest: &'a Guest,
    name: String,
    cgroup: String,
}

impl<'a> Pod<'a> {
    fn start(lab: &Lab, guest: &'a Guest, app: &str, number: u8) -> Self {
        let (name, ip) = (format!("{app}-{number}"), format!("10.244.96.{}", number + 1));
        let object = json!({
            "metadata": {"name": name, "namespace": "default", "labels": {"app": app, "rank": number.to_string()}},
            "spec": {
                "nodeName": guest.name(), "hostname": name, "subdomain": (app == "train").then_some(app),
                "tolerations": [{"operator": "Exists"}], "terminationGracePeriodSeconds": 0,
                "containers": [{"name": "main", "image": BUSYBOX}],
            },
        });
        let uid = lab.create(Kind::POD, &object)["metadata"]["uid"].take();
        let pod = Self { guest, name, cgroup: format!("/sys/fs/cgroup/pod{}", uid.as_str().unwrap()) };
        guest.sh(&format!("mkdir {} /tmp/{name}; ip netns add {name}", pod.cgroup, name = pod.name)).ok();
        pod.sh(&format!("ip link set lo up; ip address add {ip}/32 dev lo; setsid sleep 9999 &")).ok();
        let status = json!({"status": {"phase": "Running", "podIP": ip, "podIPs": [{"ip": ip}]}});
        lab.patch(Kind::POD, &format!("default/{}/status", pod.name), &status);
        pod
    }

    fn end(self, lab: &Lab) {
        lab.delete(Kind::POD, &format!("default/{}", self.name));
        self.guest.sh(&format!("echo 1 >{}/cgroup.kill; ip netns delete {}", self.cgroup, self.name)).ok();
        let gids = "cat /sys/class/infiniband/parent/ports/1/gids/? | grep -c ffff:ac14";
        eventually("its GID goes", secs(60), || self.guest.sh(gids).stdout.trim() == "1");
    }

    fn sh(&self, script: &str) -> Output {
        let Self { guest, name, cgroup } = self;
        let prelude = format!(r#". /etc/profile; ip() {{ /usr/local/bin/ip "$@"; }}; cd /tmp/{name}"#);
        let enter = format!("echo $$ >{cgroup}/cgroup.procs; ip netns exec {name}");
        guest.sh(&format!("{enter} sh -e <<'END'\n{prelude}\n{script}\nEND"))
    }

    /// Gives one of the pod's links a device, as a virtual function has one.
    fn add_device(&self, device: &str, link: &str) {
        self.sh(&format!("rdma link add {device} type rxe netdev {link}")).ok();
        if !self.sh(&format!("test -e /sys/class/infiniband/{device}")).success() {
            self.guest.sh(&format!("rdma dev set {device} netns {}", self.name)).ok();
        }
    }

    fn own_nic(&self, plane: &str) -> Value {
        let table = self.sh("cat peers.json").json();
        table["peers"][table["rank"].as_u64().unwrap() as usize]["planes"][plane].clone()
    }

    /// What its table says of its own NIC, once libibverbs has confirmed that.
    fn own_rdma(&self, plane: &str, device: &str) -> Value {
        let nic = self.own_nic(plane);
        let rdma = &nic["rdma"];
        assert_eq!((&rdma["device"], &rdma["port"]), (&device.into(), &1.into()), "{nic}");
        let listed = self.sh(&format!("test -c {}; ibv_devinfo -v -d {device} | tr -d ' \t'", rdma["deviceFile"])).ok();
        let entry = format!("GID[{}]:::ffff:{},RoCEv2", rdma["gidIndex"], nic["ips"][0].as_str().unwrap());
        assert!(listed.contains(&entry), "no {entry} in:\n{listed}");
        rdma.clone()
    }

    /// What `env` sets about RDMA, on one line.
    fn settings(&self) -> String {
        self.sh(". ./env; env | grep -E '^(NCCL_IB|UCX)_' | sort | xargs").ok()
    }
}
