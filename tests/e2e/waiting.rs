//! `belay wait` explains itself, and gets the awkward starts right.

use serde_json::{Value, json};

use crate::groups_lab::spec;
use crate::workload::{Tenant, WAIT, bare_pod, column, example, service, statefulset, with};
use lab::{Kind, Lab, Run, Signal, condition, eventually, items, secs, static_binary};

const GATE: &str = "kueue.x-k8s.io/topology";

fn ungate(tenant: &Tenant, pod: &str) {
    tenant.lab.patch(Kind::POD, &tenant.at(pod), &json!({"spec": {"schedulingGates": null}}));
}

fn phase(tenant: &Tenant, pod: &str) -> Value {
    tenant.pod(pod)["status"]["phase"].take()
}

/// The Job example without Belay, with a scheduling gate, and then through `belay inject`.
fn inject_gated_job(tenant: &Tenant) {
    let [service, mut job] = example("job").try_into().unwrap();
    let pod = job["spec"]["template"]["spec"].as_object_mut().unwrap();
    pod.retain(|key, _| !["initContainers", "volumes"].contains(&key.as_str()));
    pod["containers"][0]["volumeMounts"].take();
    pod.insert("schedulingGates".into(), json!([{"name": GATE}]));
    let mut inject = std::process::Command::new(static_binary("belay"));
    let manifest =
        inject.env_clear().args(["inject", "-f", "-", "--plane", "data"]).feed(&format!("{service}\n---\n{job}"));
    tenant.lab.apply(&tenant.namespace, &manifest.ok());
}

#[test]
fn an_injected_job_is_suspended_and_resumed_and_its_gates_lift_one_at_a_time() {
    let lab = Lab::share(spec());
    let tenant = Tenant::new(&lab, "gates");
    inject_gated_job(&tenant);
    let first = tenant.job_pod("train", 0);
    ungate(&tenant, &first);
    tenant.await_log(&first, &format!("1 of 3; ranks 1-2 held by scheduling gate {GATE}"));

    let suspend = |suspend: bool| lab.patch(Kind::JOB, &tenant.at("train"), &json!({"spec": {"suspend": suspend}}));
    suspend(true);
    eventually("the suspended job has no pods", secs(120), || lab.list(Kind::POD, "gates").is_empty());
    suspend(false);
    let pods = [0, 1, 2].map(|index| tenant.job_pod("train", index));
    ungate(&tenant, &pods[2]);
    tenant.await_log(&pods[2], &format!("1 of 3; ranks 0-1 held by scheduling gate {GATE}"));
    ungate(&tenant, &pods[0]);
    tenant.await_log(&pods[2], &format!("2 of 3; rank 1 held by scheduling gate {GATE}"));
    ungate(&tenant, &pods[1]);
    eventually("the job completes", secs(120), || pods.iter().all(|pod| phase(&tenant, pod) == "Succeeded"));
    let master = tenant.pod(&pods[0])["status"]["podIP"].as_str().unwrap().replace("10.244.", "172.20.");
    for (rank, pod) in pods.iter().enumerate() {
        assert_eq!(lab.logs(&tenant.at(pod), "main"), format!("node {rank} of 3, master {master}\n"));
    }
}

#[test]
fn a_terminating_pod_gives_way_to_its_replacement() {
    let lab = Lab::share(spec());
    let tenant = Tenant::new(&lab, "terminating");
    let ranked = |name, rank: &str, flags| {
        let pod = bare_pod(name, &format!("--plane data --size 2 --rank-label rank {flags}"));
        with(pod, json!({"metadata": {"labels": {"rank": rank}}, "spec": {"terminationGracePeriodSeconds": 600}}))
    };
    let mut old = ranked("old", "0", "--no-barrier");
    old["spec"]["containers"][0]["command"] = json!(["sh", "-c", "until [ -e /etc/peers/end ]; do sleep 1; done"]);
    tenant.create_all(&[service(), old]);
    lab.await_pod(&tenant.at("old"));
    lab.delete(Kind::POD, &tenant.at("old"));
    tenant.create(&ranked("waiter", "1", ""));
    tenant.await_log("waiter", "1 of 2; rank 0 terminating, and not replaced yet");
    tenant.create(&with(ranked("big", "0", ""), json!({"spec": {"nodeSelector": {"no": "such"}}})));
    tenant.await_log("waiter", "1 of 2; rank 0 unschedulable (0/");
    tenant.await_log("waiter", "didn't match Pod's node affinity/selector");
    tenant.remove("big");
    tenant.create(&ranked("new", "0", ""));
    tenant.group(&["new", "waiter"]);
    assert_eq!(phase(&tenant, "old"), "Running");
    std::fs::write(tenant.folder("old").unwrap().join("end"), "").unwrap();
    tenant.remove("old");
}

#[test]
fn ordered_ready_fails_at_once_with_the_fix_and_min_lets_it_start() {
    let lab = Lab::share(spec());
    let tenant = Tenant::new(&lab, "ordered");
    let ordered = |flags| {
        let [_, set] = statefulset(2, flags);
        with(set, json!({"spec": {"podManagementPolicy": "OrderedReady"}}))
    };
    tenant.create_all(&[service(), ordered("--plane data")]);
    tenant.fails("train-0", "rank 1 cannot start while this pod waits");
    tenant.await_log("train-0", "Set podManagementPolicy: Parallel, or pass --min or --no-barrier");
    assert_eq!(tenant.links("train-0"), ["lo", "eth0"]);

    tenant.create(&with(ordered("--plane data --min 1"), json!({"metadata": {"name": "quorum"}})));
    tenant.await_log("quorum-0", "released: 1 of 2");
    assert_eq!(column(&tenant.table("quorum-1"), "pod"), ["quorum-0", "quorum-1"]);
}

#[test]
fn a_quorum_spares_a_dead_peer_and_no_barrier_needs_no_service() {
    let lab = Lab::share(spec());
    let tenant = Tenant::new(&lab, "quorum");
    let configured = |name| bare_pod(name, "--plane data --no-barrier");
    let loner =
        with(configured("loner"), json!({"metadata": {"labels": {"app": "none"}}, "spec": {"subdomain": null}}));
    tenant.create_all(&[service(), loner, configured("alive"), configured("dead")]);
    assert_eq!(tenant.group(&["loner"])["group"], "quorum/loner");
    assert!(tenant.links("loner").contains(&"data".into()));
    ["alive", "dead"].iter().for_each(|pod| drop(tenant.table(pod)));
    // A filter, because the agent would bring a link that is down up again.
    let drop_input = "nft 'add table ip t; add chain ip t c { type filter hook input priority 0; }; add rule ip t c iifname data drop'";
    lab.sh_in_pod_network(&tenant.at("dead"), drop_input).ok();

    tenant.create(&bare_pod("strict", "--plane data --min 3"));
    tenant.await_log("strict", "3 of 3; plane data");
    tenant.remove("strict");
    tenant.create(&bare_pod("tolerant", "--plane data --min 2"));
    assert_eq!(column(&tenant.table("tolerant"), "pod"), ["alive", "dead", "tolerant"]);

    // By its second wait, the later of these two has only the dead peer left to sample.
    ["alive", "tolerant"].iter().for_each(|pod| tenant.remove(pod));
    for name in ["one", "two"] {
        let mut pod = bare_pod(name, "--plane data --min 2");
        let again = with(pod["spec"]["initContainers"][0].clone(), json!({"name": "again"}));
        pod["spec"]["initContainers"].as_array_mut().unwrap().push(again);
        tenant.create(&pod);
    }
    eventually("both pass twice", secs(120), || ["one", "two"].iter().all(|pod| phase(&tenant, pod) == "Running"));
}

#[test]
#[ignore = "slow: run by make test-long"]
fn a_group_spans_many_slices_of_two_families() {
    const OTHERS: usize = 230;
    let lab = Lab::share(spec());
    let tenant = Tenant::new(&lab, "slices");
    tenant.create(&with(service(), json!({"spec": {"ipFamilyPolicy": "RequireDualStack"}})));
    tenant.create(&bare_pod("real", &format!("--size {}", OTHERS + 1)));
    // No node could run this many at once, so they get what a kubelet and an agent would write.
    for nth in 0..OTHERS {
        let name = format!("stand-in-{nth}");
        let pod = tenant.create(&with(bare_pod(&name, ""), json!({"spec": {"schedulerName": "none"}})));
        let ips = [format!("10.244.200.{nth}"), format!("fd00:244::c8{nth:02x}")];
        let record = json!({"version": 1, "uid": pod["metadata"]["uid"], "sandbox": "s", "ips": ips, "planes": {}});
        let status = json!({"podIP": ips[0], "podIPs": ips.each_ref().map(|ip| json!({"ip": ip}))});
        let patch = json!({"metadata": {"annotations": {"belay.dev/member": record.to_string()}}, "status": status});
        lab.patch(Kind::POD, &tenant.at(&format!("{name}/status")), &patch);
    }
    let table = tenant.table("real");
    assert_eq!(column(&table, "pod")[1..], (0..OTHERS).map(|nth| format!("stand-in-{nth}")).collect::<Vec<_>>());
    assert!(items(&table["peers"]).iter().all(|peer| items(&peer["ips"]).len() == 2));
    eventually("there are three slices of each family", secs(60), || {
        lab.list(Kind::ENDPOINT_SLICE, "slices").len() >= 6
    });
}

#[test]
fn a_watch_follows_an_elastic_job_and_rewrites_its_files() {
    let lab = Lab::share(spec());
    let tenant = Tenant::new(&lab, "elastic");
    let [service, mut set] = statefulset(1, "--plane data");
    let pod = &mut set["spec"]["template"]["spec"];
    let watch = json!({"name": "watch", "args": ["peers", "--watch", "--out", "/etc/peers"]});
    let sidecar = with(pod["initContainers"][0].clone(), watch);
    pod["containers"].as_array_mut().unwrap().push(sidecar);
    tenant.create_all(&[service, set.clone()]);
    for size in [1, 2, 1] {
        if size == 2 {
            let orphan = ["delete", "--namespace", "elastic", "statefulset", "train", "--cascade=orphan"];
            lab.kubectl_command().args(orphan).feed("").ok();
            tenant.create(&set);
        }
        lab.patch(Kind::STATEFUL_SET, &tenant.at("train"), &json!({"spec": {"replicas": size}}));
        eventually(&format!("train-0 sees {size} peers"), secs(120), || {
            let log = lab.logs(&tenant.at("train-0"), "watch");
            let table = log.lines().rev().find_map(|line| serde_json::from_str::<Value>(line).ok());
            let seen = table.is_some_and(|table| table["size"] == size && items(&table["peers"]).len() == size);
            if seen { Ok(()) } else { Err(log) }
        });
        let hostfile = tenant.file("train-0", "hostfile");
        assert_eq!(hostfile.lines().filter(|line| line.starts_with("172.20.")).count(), size, "{hostfile}");
    }
}

/// Lets `fast` pass and exit while the agent of `slow`'s node is frozen.
#[test]
#[ignore = "slow: run by make test-long"]
fn a_peer_that_passes_and_exits_at_once_leaves_nobody_waiting() {
    let lab = Lab::take(spec());
    let tenant = Tenant::new(&lab, "exits");
    let on = |name, node| with(bare_pod(name, "--plane data --size 2"), json!({"spec": {"nodeName": node}}));
    let mut fast = on("fast", "n2");
    fast["spec"]["containers"][0]["command"] = json!(["true"]);
    tenant.create_all(&[service(), on("slow", "n1")]);
    tenant.await_log("slow", "1 of 2; rank 1 without a pod");
    let agent = lab.node("n1").agent().unwrap();
    agent.signal(Signal::SIGSTOP);
    tenant.create(&fast);
    eventually("fast has exited, and its sandbox has gone", secs(120), || {
        let pod = tenant.pod("fast");
        let sandbox = condition(&pod, "PodReadyToStartContainers");
        pod["status"]["phase"] == "Succeeded" && sandbox.is_some_and(|ready| ready["status"] == "False")
    });
    agent.signal(Signal::SIGCONT);
    assert_eq!(column(&tenant.table("slow"), "pod"), ["fast", "slow"]);
}

#[test]
#[ignore = "slow: run by make test-long"]
fn only_a_pod_that_can_end_waits_until_its_release_is_recorded() {
    let lab = Lab::take(spec());
    let tenant = Tenant::new(&lab, "unrecorded");
    let refusal =
        lab.refuse("pods", "object.metadata.?annotations[?'belay.dev/member'].orValue('').contains('released')");
    let endless = with(bare_pod("endless", "--size 2"), json!({"spec": {"restartPolicy": "Always"}}));
    tenant.create_all(&[service(), endless]);
    eventually("the refusal is in force", secs(60), || {
        let trial = "annotate -n unrecorded pod endless belay.dev/member=released --overwrite --dry-run=server \
                     --as system:serviceaccount:belay-system:belay";
        lab.kubectl(&Vec::from_iter(trial.split_whitespace())).stderr.contains("refused by the test")
    });
    tenant.create(&bare_pod("job", "--size 2"));
    let table = tenant.table("endless");
    tenant.await_log("job", "refused by the test");

    drop(refusal);
    assert_eq!(tenant.table("job")["digest"], table["digest"]);
    eventually("the first release is recorded after all", secs(60), || {
        tenant.pod("endless")["metadata"]["annotations"]["belay.dev/member"].to_string().contains("released")
    });
}

#[test]
fn a_wait_and_its_csi_volume_outlast_a_new_agent_and_an_api_outage() {
    let lab = Lab::take(spec());
    let (tenant, node) = (Tenant::new(&lab, "outage"), lab.node("n1"));
    let on_n1 = |name| with(bare_pod(name, "--plane data --size 2"), json!({"spec": {"nodeName": "n1"}}));
    let mounts = |pod: &Value| {
        let volume = format!("{}/volumes/kubernetes.io~csi/", pod["metadata"]["uid"].as_str().unwrap());
        node.sh("cat /proc/mounts").ok().matches(&volume).count()
    };
    tenant.create(&service());
    let first = tenant.create(&on_n1("a"));
    tenant.await_log("a", "1 of 2; rank 1 without a pod");
    let link = || lab.sh_in_pod_network(&tenant.at("a"), "ip -j link show data").json()[0]["ifindex"].take();
    let (before, mounted) = (link(), mounts(&first));
    assert!(mounted > 0);

    let idle = json!({"metadata": {"labels": {"app": "none"}}, "spec": {"initContainers": null}});
    let mut idle = with(on_n1("rebooted"), idle);
    idle["spec"]["containers"][0]["command"] = json!(["sleep", "9999"]);
    let uid = tenant.create(&idle)["metadata"]["uid"].take();
    let record = json!({"version": 1, "uid": uid, "sandbox": "old-1-1", "ips": ["10.244.1.250"], "planes": {}});
    let annotations = json!({"belay.dev/member": record.to_string()});
    lab.patch(Kind::POD, &tenant.at("rebooted"), &json!({"metadata": {"annotations": annotations}}));
    let stale = |pod| tenant.pod(pod)["metadata"]["annotations"]["belay.dev/member"].to_string().contains("stale");

    let agent = lab.belay_pod("n1").unwrap();
    lab.delete(Kind::POD, &format!("belay-system/{}", agent["metadata"]["name"].as_str().unwrap()));
    tenant.await_log("a", "cannot reach the agent");
    lab.await_rollout();
    eventually("a waits at the new agent", secs(120), || tenant.log("a").ends_with("rank 1 without a pod\n"));
    eventually("the record from another boot is marked", secs(60), || stale("rebooted"));
    assert!(!stale("a"));
    let status = lab.belay("n1", &["status"]).stdout;
    assert!(status.contains("outage/train, 1 of 2, here a; waiting: 1 of 2; rank 1 without a pod"), "{status}");

    lab.api_server().stop();
    tenant.await_log("a", "1 of 2; rank 1 without a pod; cannot watch the group's");
    lab.api_server().start();
    lab.await_api();
    tenant.create(&on_n1("b"));
    tenant.group(&["a", "b"]);
    let status = &tenant.pod("a")["status"]["initContainerStatuses"][0];
    assert_eq!((&status["name"], &status["restartCount"]), (&json!(WAIT), &json!(0)));
    assert_eq!((link(), mounts(&first)), (before, mounted));
    tenant.remove("a");
    eventually("the new agent unmounts what the old one mounted", secs(60), || mounts(&first) == 0);
}

#[test]
#[ignore = "slow: run by make test-long"]
fn an_agent_that_starts_in_an_api_outage_serves_new_pods_after_it() {
    let lab = Lab::take(spec());
    let (tenant, node) = (Tenant::new(&lab, "register"), lab.node("n1"));
    lab.api_server().stop();
    node.agent().unwrap().signal(Signal::SIGKILL);
    eventually("the kubelet fails to register the driver", secs(120), || {
        node.belay_logs("agent").contains("did not register the CSI driver")
    });
    lab.api_server().start();
    lab.await_api();
    tenant.create(&service());
    tenant.create(&with(bare_pod("a", "--size 1"), json!({"spec": {"nodeName": "n1"}})));
    tenant.group(&["a"]);
}
