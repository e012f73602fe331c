//! The shipped DaemonSet on a guest that is a whole node, with systemd, cgroup v2 and the systemd cgroup driver.

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::fencing::rig::{Rig, assert_says, text};
use crate::ranks::{Ranks, name};
use crate::readiness::{GATE, await_state, state};
use crate::workload::{Tenant, bare_pod, column, example, with};
use lab::{CONTROL_PLANE, GuestNode, Kind, NAMESPACE, Spec, Traffic, eventually, holds_for, is_ready, items, secs};

const GUEST: &str = "n3";
/// What a boot or a pod's start may take under emulation, on a busy machine.
const SLOW: Duration = secs(900);
/// On this profile Kubernetes finds a cut-off node unready well before its guardians can prove it down.
const CONFIG: &str = "fencing: {mode: taint, profile: patient}\npodCIDRs: [10.244.0.0/16]\n\
                      planes: [{name: data, mode: macvlan, parent: eth1, subnet: 172.20.0.0/16, namespaces: ['*']}]";

#[test]
#[ignore = "slow: run by make test-long"]
fn the_whole_job_runs_on_a_node_with_systemd_and_cgroup_v2() {
    let (rig, mut guest) = boot(CONFIG);
    let system = guest.sh("cat /proc/1/comm; stat -fc %T /sys/fs/cgroup; cat /proc/self/cgroup").ok();
    assert_eq!(system, "systemd\ncgroup2fs\n0::/system.slice/commands.service");
    assert_says(&rig.belay(GUEST, &["check"]).ok(), "this node seals itself");

    let job = start_job(&rig);
    let pods = await_steps(&job, 1);
    let rank = pods.iter().find(|pod| pod["spec"]["nodeName"] == GUEST).expect("a rank runs on the guest");
    assert_slice(&guest, rank, "kubepods");
    let tenant = pods_of_the_other_classes_start_together(&rig, &guest);

    note("a short cut");
    let outsider = rig.add_host("outsider");
    let answers = || outsider.sh(&format!("busybox ping -c 3 -w 5 {}", guest.ip())).success();
    assert!(answers());
    cut_from_the_cluster(&rig);
    eventually("the guest seals itself", secs(90), || slowly(guest.is_sealed()));
    assert!(!answers(), "the sealed guest is heard");
    await_state(&rig, Kind::POD, &job.at(&name(rank)), "Ready", "False/");
    rig.heal_all();
    eventually("the seal lifts", secs(90), || slowly(!guest.is_sealed()));
    await_state(&rig, Kind::NODE, GUEST, "Ready", "True/KubeletReady");
    for pod in [job.at(&name(rank)), tenant.at("burstable"), tenant.at("besteffort")] {
        rig.await_pod(&pod);
    }
    assert_eq!(state(&tenant.pod("burstable"), GATE), "True/PlanesUp");
    await_steps(&job, 1);
    job.kept(&pods);
    assert!(answers() && rig.is_armed(GUEST) && rig.events(GUEST, "Fenced").is_empty());

    note("a long cut");
    cut_from_the_cluster(&rig);
    eventually("the guest is tainted", secs(300), || rig.is_tainted(GUEST));
    assert!(guest.is_sealed() && !answers(), "the guest is tainted while it can be heard");
    let moved = await_steps(&job, 2);
    assert!(moved.iter().all(|pod| pod["spec"]["nodeName"] != GUEST));
    job.kept(pods.iter().filter(|pod| *pod != rank));
    rig.heal_all();
    eventually("the guest learns that it is fenced, and resets", secs(120), || guest.reset());

    note("the next boot");
    guest.boot();
    await_armed(&rig, &guest);
    // The spread puts the next pod of this rank on the node that has none.
    rig.delete(Kind::POD, &job.at(&name(rank)));
    assert!(await_steps(&job, 3).iter().any(|pod| pod["spec"]["nodeName"] == GUEST));

    note("the rank runs out of memory");
    // On cgroup v2 the kernel kills the whole container for that, and so `belay run` too.
    rig.exec(&job.at(&name(rank)), "main", &["tail", "/dev/zero"]);
    await_steps(&job, 4);
    // The group starts again without waiting for the kubelet's report.
    let killed = eventually("the kubelet reports how the container ended", SLOW, || {
        job.pod(&name(rank))["status"]["containerStatuses"][0]["lastState"]["terminated"]["exitCode"].as_u64()
    });
    assert_eq!(killed, 137);

    note("a reboot, with no API server at first");
    holds_back(&rig, &guest, "reboot");
    rig.heal(GUEST);
    ends_unarmed(&rig, &guest);
    assert!(guest.reset().is_some_and(|reset| !reset.by_chip) && guest.console().contains("reboot: Restarting system"));
    assert!(rig.reset_nodes().is_empty());
}

#[test]
#[ignore = "slow: run by make test-long"]
fn under_the_systemd_driver_a_dead_keeper_or_a_poweroff_costs_no_reset_and_a_cut_does() {
    let (rig, mut guest) = boot(&CONFIG.replace("patient", "patient, onIsolation: reset"));
    let epoch = || rig.record(GUEST)["epoch"].as_u64();
    let (first, first_epoch) = (keeper(&guest, None), epoch());
    // As a package upgrade does. systemd reads the scopes, and the unit that must hold the shutdown below, from files again.
    guest.sh("systemctl daemon-reload; systemctl daemon-reexec; systemctl restart containerd kubelet").ok();
    assert_eq!((keeper(&guest, None), epoch()), (first.clone(), first_epoch));

    note("the keeper leaves its scope");
    // It does this itself on a kernel that budgets real-time scheduling by group. systemd then removes the scope.
    let scope = guest.sh(&format!("cut -d: -f3 /proc/{first}/cgroup; echo {first} >/sys/fs/cgroup/cgroup.procs")).ok();
    eventually("the scope goes", secs(60), || slowly(!guest.sh(&format!("test -e /sys/fs/cgroup{scope}")).success()));
    let pod = name(&rig.belay_pod(GUEST).unwrap());
    eventually("the kubelet still reports its pods' usage", secs(120), || {
        let summary = rig.request("GET", &format!("/api/v1/nodes/{GUEST}/proxy/stats/summary"), None);
        slowly(if matches!(&summary, Ok((200, body)) if body.contains(&pod)) { Ok(()) } else { Err(summary) })
    });
    holds_for("the node stays armed", secs(20), || rig.is_armed(GUEST) && epoch() == first_epoch);
    let containers = rig.await_pod(&format!("{NAMESPACE}/{pod}"))["status"]["containerStatuses"].take();
    assert!(items(&containers).iter().all(|container| container["restartCount"] == 0), "{containers}");
    rig.delete(Kind::POD, &format!("{NAMESPACE}/{pod}"));
    await_armed(&rig, &guest);
    assert!(epoch() > first_epoch && !guest.sh(&format!("test -e /proc/{first}")).success());

    note("the keeper dies");
    let (second, second_epoch) = (keeper(&guest, None), epoch());
    guest.sh(&format!("kill -KILL {second}")).ok();
    let stand_in = keeper(&guest, Some(&second));
    let agent = guest.sh(&format!("cut -d' ' -f4 /proc/{stand_in}/stat")).ok();
    assert_eq!(guest.sh(&format!("cat /proc/{agent}/comm")).ok(), "belay");
    holds_for("the guest stays up", secs(20), || guest.reset().is_none());
    eventually("the pod's keeper is back", SLOW, || rig.belay_pod(GUEST).as_ref().is_some_and(is_ready));
    assert_eq!(epoch(), second_epoch);

    note("a poweroff, with no API server and an agent that crashes");
    holds_back(&rig, &guest, "poweroff");
    // The stand-in goes with it.
    guest.sh(&format!("kill -KILL {agent}")).ok();
    keeper(&guest, Some(&stand_in));
    rig.heal(GUEST);
    ends_unarmed(&rig, &guest);
    assert!(guest.has_powered_off());

    note("the next boot");
    guest.boot();
    await_armed(&rig, &guest);
    let cut = SystemTime::now();
    rig.cut(GUEST);
    eventually("the guest is tainted", secs(300), || rig.is_tainted(GUEST));
    let reset = guest.reset().expect("the guest was tainted while it ran");
    let proof = humantime::parse_rfc3339(&text(&rig.record(GUEST)["fence"]["at"])).unwrap();
    println!("reset {:.1?} after the cut", reset.at.duration_since(cut).unwrap());
    assert!(reset.by_chip && reset.at <= proof, "{reset:?}, and the proof at {proof:?}");
}

/// Two lab nodes and the guest, all armed. The tests take turns, since each guest keeps a core busy.
fn boot(config: &str) -> (Rig, GuestNode) {
    let rig = Rig::new(Spec::new("guest-node").nodes(2));
    rig.discard();
    rig.install(config);
    note("the first boot");
    let guest = rig.add_guest_node();
    // A virtual machine arms only if its own Node says so.
    rig.annotate_node(GUEST, "fencing/mode", Some("taint"));
    await_armed(&rig, &guest);
    (rig, guest)
}

#[track_caller]
fn await_armed(rig: &Rig, guest: &GuestNode) {
    let boot = guest.boot_id();
    eventually("the guest is Ready, armed and untainted", SLOW, || {
        assert!(guest.reset().is_none(), "the guest has reset");
        let (record, node) = (rig.record(GUEST), rig.get(Kind::NODE, GUEST).unwrap());
        let armed = record["state"] == "Armed" && record["bootID"] == boot && items(&record["guardians"]).len() == 2;
        let ready = items(&node["spec"]["taints"]).is_empty() && rig.belay_pod(GUEST).as_ref().is_some_and(is_ready);
        if armed && ready { Ok(()) } else { Err((record, node["spec"].clone())) }
    });
    assert_eq!(guest.sh("cd /sys/class/watchdog/watchdog0; cat identity state").ok(), "i6300ESB timer\nactive");
    note("armed");
}

/// `examples/counter.yaml` on the plane, with a Guaranteed pod on each node.
fn start_job(rig: &Rig) -> Ranks<'_> {
    let [_claim, service, mut set] = example("counter").try_into().unwrap();
    let pod = &mut set["spec"]["template"]["spec"];
    pod["volumes"] = json!([{"name": "checkpoints", "emptyDir": {}}]);
    pod["topologySpreadConstraints"] = json!([{
        "maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "DoNotSchedule",
        "nodeTaintsPolicy": "Honor", "labelSelector": {"matchLabels": {"app": "count"}},
    }]);
    let main = &mut pod["containers"][0];
    main["resources"] = json!({"limits": {"cpu": "500m", "memory": "256Mi"}});
    main["command"][2] = format!("echo start $BELAY_GENERATION\n{}", text(&main["command"][2])).into();
    Ranks::start(rig, "job", "--plane data", &[set, service])
}

/// Waits until steps of this generation go round the ring, as a rank on a lab node sees them. Gives the pods.
#[track_caller]
fn await_steps(job: &Ranks, generation: u32) -> Vec<Value> {
    let steps = || {
        let pods = job.pods();
        let log = job.output(pods.iter().find(|pod| pod["spec"]["nodeName"] != GUEST)?);
        assert!(!log.contains(&format!("start {}\n", generation + 1)), "the job has started again:\n{log}");
        Some(log.split_once(&format!("start {generation}\n"))?.1.matches("\nstep ").count())
    };
    let before = eventually(&format!("generation {generation} starts"), SLOW, steps);
    eventually("the job makes steps", SLOW, || steps() > Some(before + 2));
    note(&format!("generation {generation} makes steps"));
    job.pods()
}

/// Runs `belay wait` in a Burstable and a BestEffort pod on the guest, and in one on a lab node.
fn pods_of_the_other_classes_start_together<'a>(rig: &'a Rig, guest: &GuestNode) -> Tenant<'a> {
    let tenant = Tenant::new(rig, "wait");
    tenant.create(&crate::workload::service());
    let pod = |name, node, resources: Value| {
        let mut pod = bare_pod(name, "--size 3 --plane data --timeout 15m");
        pod["spec"]["containers"][0]["resources"] = resources;
        pod["spec"]["initContainers"][0]["resources"] = Value::Null;
        with(pod, json!({"spec": {"nodeName": node, "readinessGates": [{"conditionType": GATE}]}}))
    };
    tenant.create_all(&[
        pod("besteffort", GUEST, Value::Null),
        pod("burstable", GUEST, json!({"requests": {"cpu": "10m"}})),
        pod("outside", "n1", Value::Null),
    ]);
    for (rank, class) in ["besteffort", "burstable"].into_iter().enumerate() {
        eventually(&format!("the pod {class} is Ready"), SLOW, || is_ready(&tenant.pod(class)));
        assert_slice(guest, &tenant.pod(class), &format!("kubepods-{class}"));
        let table = rig.exec(&tenant.at(class), "main", &["cat", "/etc/peers/peers.json"]).json();
        assert_eq!(column(&table, "pod"), ["besteffort", "burstable", "outside"]);
        assert_eq!(table, with(tenant.table("outside"), json!({"rank": rank})));
        let address = text(&table["peers"][rank]["planes"]["data"]["ips"][0]);
        rig.sh_in_pod_network(&tenant.at("outside"), &format!("busybox ping -c 1 -w 20 {address}")).ok();
    }
    tenant
}

/// Checks that the pod's containers are scopes in a slice that is named as the systemd driver does it.
#[track_caller]
fn assert_slice(guest: &GuestNode, pod: &Value, parent: &str) {
    let slice = format!("{parent}.slice/{parent}-pod{}.slice", text(&pod["metadata"]["uid"]).replace('-', "_"));
    guest.sh(&format!("grep -qs '^0::.*/{slice}/cri-containerd-.*scope$' /proc/[0-9]*/cgroup")).ok();
}

/// Leaves the guest's way to other hosts open, so that those can tell whether it is heard.
fn cut_from_the_cluster(rig: &Rig) {
    for other in [CONTROL_PLANE, "n1", "n2"] {
        rig.block_both(GUEST, other, Traffic::All);
    }
}

/// Waits until a keeper other than `dead` has the watchdog, with real-time priority and in a scope of Belay's pod. Gives its PID.
#[track_caller]
fn keeper(guest: &GuestNode, dead: Option<&str>) -> String {
    let holder = "for comm in $(grep -lsx belay-keeper /proc/[0-9]*/comm); do
                      ! ls -l ${comm%comm}fd | grep -q /dev/watchdog || echo $comm | cut -d/ -f3
                  done";
    let pid = eventually("a keeper has the watchdog", secs(60), || {
        slowly(Some(guest.sh(holder).ok()).filter(|pid| !pid.is_empty() && Some(pid.as_str()) != dead))
    });
    let seen = guest.sh(&format!("chrt --pid {pid}; cat /proc/{pid}/cgroup")).ok();
    assert!(seen.contains("SCHED_RR") && seen.contains("/kubepods-burstable-pod"), "{seen}");
    pid
}

/// Runs `systemctl VERB` while the API server is out of reach, and checks that no container is stopped meanwhile.
#[track_caller]
fn holds_back(rig: &Rig, guest: &GuestNode, verb: &str) {
    let scopes = || guest.sh("systemctl list-units --plain --no-legend --state running 'cri-*' | cut -d' ' -f1").ok();
    let before = scopes();
    assert!(before.lines().count() >= 3, "{before}");
    rig.block_api(GUEST);
    guest.sh(&format!("systemctl {verb}")).ok();
    let waits = || guest.sh("systemctl is-active belay-shutdown || true").ok() == "deactivating";
    eventually("the shutdown waits", secs(60), || slowly(waits()));
    holds_for("the shutdown waits, and every container runs", secs(10), || slowly(waits() && scopes() == before));
}

/// Waits for the end of a shutdown, which must come sooner than the 5 minutes that Belay would hold it back.
#[track_caller]
fn ends_unarmed(rig: &Rig, guest: &GuestNode) {
    eventually("the guest ends", secs(240), || guest.has_powered_off() || guest.reset().is_some());
    note("ended");
    holds_for("the guest is unarmed and untainted", secs(10), || {
        let record = rig.record(GUEST);
        let stopped = record["state"] == "Unarmed" && record["why"]["reason"] == "Stopping";
        if stopped && !rig.is_tainted(GUEST) { Ok(()) } else { Err(record) }
    });
}

/// Spaces the polls of a guest, for which each command is much work.
fn slowly<T>(seen: T) -> T {
    std::thread::sleep(secs(1));
    seen
}

fn note(stage: &str) {
    println!("{} {stage}", humantime::format_rfc3339_seconds(SystemTime::now()));
}
