//! What a pod can and cannot do through the socket, and what it leaves behind in the agent.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::groups_lab::spec;
use crate::workload::{Tenant, bare_pod, column, example, service, with};
use lab::{Kind, Lab, Node, eventually, secs};

/// Runs a script on the pod's node as root, in the pod's cgroup, which is all that tells the agent who calls. The
/// pod's image has no curl. In the script, `call` is curl on the agent's socket.
pub fn as_pod(tenant: &Tenant, pod: &str, script: &str) -> String {
    let object = tenant.pod(pod);
    let sandbox =
        std::fs::read_to_string(tenant.lab.pod_network(&tenant.at(pod)).ancestors().nth(2).unwrap().join("cgroup"))
            .unwrap();
    let v1 = sandbox.lines().find_map(|line| Some(format!("/pids{}", line.split_once(":pids:")?.1)));
    let cgroup = v1.unwrap_or_else(|| sandbox.trim().trim_start_matches("0::").into());
    let call =
        r#"call() { curl -sN --unix-socket /run/belay/belay.sock -w ' %{http_code}\n' "${@:2}" "http://belay$1"; }"#;
    let script = format!("echo $$ >/sys/fs/cgroup{cgroup}/cgroup.procs; {call}; {script}");
    tenant.lab.node(object["spec"]["nodeName"].as_str().unwrap()).sh(&script).ok()
}

fn on_n1(name: &str, flags: &str) -> Value {
    with(bare_pod(name, flags), json!({"spec": {"nodeName": "n1"}}))
}

#[test]
fn a_pod_sees_only_its_own_namespace_and_cannot_change_the_sockets_folder() {
    let lab = Lab::share(spec());
    let (one, two) = (Tenant::new(&lab, "tenant-one"), Tenant::new(&lab, "tenant-two"));
    let mut mine = on_n1("mine", "--size 1");
    let mounts = mine["spec"]["containers"][0]["volumeMounts"].as_array_mut().unwrap();
    mounts.push(json!({"name": "belay-socket", "mountPath": "/run/belay", "readOnly": false}));
    one.create_all(&[service(), mine]);
    two.create_all(&[service(), on_n1("theirs", "--size 1")]);
    two.group(&["theirs"]);
    lab.await_pod(&one.at("mine"));

    for call in ["call /v1/peers", "call /v1/wait -d '{\"size\": 1}'"] {
        let answer = as_pod(&one, "mine", call);
        let last: Value = serde_json::from_str(answer.lines().rev().nth(1).unwrap()).unwrap();
        assert_eq!((column(&last["table"], "pod"), &last["event"]), (vec!["mine".into()], &json!("peers")));
    }
    let answer = as_pod(&one, "mine", "call /v1/status");
    assert!(answer.ends_with(" 403") && !answer.contains("tenant-two"), "{answer}");
    assert!(lab.belay("n1", &["status"]).stdout.contains("tenant-two/train, 1 of 1, here theirs"));

    let nested = r#"export -f call; unshare -Urn bash -c 'call /v1/wait -d "$0"' '{"size": 1, "planes": ["data"]}'"#;
    let answer = as_pod(&one, "mine", nested);
    assert!(answer.contains("a network namespace of its own making"), "{answer}");

    let inside =
        lab.exec(&one.at("mine"), "main", &["sh", "-c", "ls -A /run/belay; grep /run/belay /proc/mounts"]).ok();
    assert!(inside.starts_with("belay.sock\n") && inside.lines().count() == 2 && inside.contains(" ro,"), "{inside}");
}

#[test]
#[ignore = "slow: run by make test-long"]
fn a_pod_that_holds_all_its_connections_and_fills_the_queue_keeps_no_other_out() {
    let lab = Lab::share(spec());
    let (noisy, quiet) = (Tenant::new(&lab, "noisy"), Tenant::new(&lab, "quiet"));
    noisy.create_all(&[service(), on_n1("noisy", "--size 1")]);
    lab.await_pod(&noisy.at("noisy"));
    let flag = |name: &str| lab.node("n1").host().path(&format!("/run/noisy-{name}"));
    let script = "for n in $(seq 16); do call '/v1/peers?watch=true' -m 300 >/run/noisy-$n & done
                  for n in $(seq 16); do until [ -s /run/noisy-$n ] || ((SECONDS > 120)); do sleep 0.1; done; done
                  perl -MSocket -e 'until (-e q(/run/noisy-stop) || time - $^T > 30) { socket(S, PF_UNIX, SOCK_STREAM, 0);
                    connect(S, sockaddr_un(q(/run/belay/belay.sock))); close(S) }' &
                  touch /run/noisy-full
                  until [ -e /run/noisy-stop ] || ((SECONDS > 240)); do call '/v1/peers?size=[1-50]' || true; sleep 0.1; done
                  for job in $(jobs -p); do kill $(cat /proc/$job/task/$job/children) || true; done";
    let answers = std::thread::scope(|scope| {
        let noise = scope.spawn(|| as_pod(&noisy, "noisy", script));
        eventually("the noisy pod holds 16 connections", secs(120), || flag("full").exists());
        quiet.create_all(&[service(), on_n1("quiet", "--size 1 --plane data")]);
        quiet.group(&["quiet"]);
        std::fs::write(flag("stop"), "").unwrap();
        noise.join().unwrap()
    });
    assert!(
        answers.contains("a pod may hold 16 connections at once\"}\n 429") && !answers.contains(" 200"),
        "{answers}"
    );
    let log = quiet.log("quiet");
    assert!(!log.contains("too many") && !log.contains("cannot reach the agent"), "{log}");
}

const TCP: &str = "TCP sockets";
/// The API client keeps its idle connections for 90 s. There are as many as it had calls under way at once.
const IDLE_CONNECTIONS: usize = 12;

/// What a node holds for pods: the agent's descriptors by kind, plane addresses on the parent, and CSI mounts.
fn resources(node: &Node) -> BTreeMap<String, usize> {
    let process = format!("/proc/{}", node.agent().unwrap().pid);
    let descriptors = std::fs::read_dir(format!("{process}/fd")).unwrap().flatten();
    let targets: Vec<_> = descriptors.filter_map(|entry| std::fs::read_link(entry.path()).ok()).collect();
    let tcp = std::fs::read_to_string(format!("{process}/net/tcp")).unwrap();
    let tcp: Vec<_> =
        tcp.lines().filter_map(|line| Some(format!("socket:[{}]", line.split_whitespace().nth(9)?))).collect();
    let mut held = BTreeMap::new();
    for target in targets.iter().map(|target| target.to_string_lossy().into_owned()) {
        let kind = if tcp.contains(&target) { TCP.into() } else { target.replace(|it: char| it.is_ascii_digit(), "") };
        *held.entry(kind).or_default() += 1;
    }
    // A static binary opens this once, when it first needs random bytes.
    held.remove("/dev/urandom").inspect(|count| assert_eq!(*count, 1));
    held.insert("MACs on eth1".into(), node.sh("bridge fdb show dev eth1").ok().lines().count());
    held.insert("CSI mounts".into(), node.sh("cat /proc/mounts").ok().matches("kubernetes.io~csi").count());
    held
}

/// The watches that the API server has open on pods, slices and jobs in single namespaces.
fn watches(lab: &Lab) -> u32 {
    let metrics = lab.api_metrics();
    let lines = metrics.lines().filter(|line| line.starts_with("apiserver_longrunning_requests{"));
    let ours = lines.filter(|line| !line.contains("scope=\"cluster\"") && line.contains("verb=\"WATCH\""));
    let ours = ours.filter(|line| ["\"pods\"", "\"endpointslices\"", "\"jobs\""].iter().any(|it| line.contains(it)));
    ours.map(|line| line.rsplit(' ').next().unwrap().parse::<u32>().unwrap()).sum()
}

#[test]
#[ignore = "slow: run by make test-long"]
fn two_hundred_pods_come_and_go_and_leave_no_descriptor_watch_link_or_mount() {
    const SIZE: usize = 10;
    let lab = Lab::take(spec());
    let tenant = Tenant::new(&lab, "churn");
    let all_resources = || lab.nodes().iter().map(|node| resources(node)).collect::<Vec<_>>();
    eventually("the pods of earlier tests are gone", secs(120), || {
        watches(&lab) == 0 && all_resources().iter().all(|held| held["CSI mounts"] == 0)
    });
    let before = all_resources();

    let [service, mut job] = example("job").try_into().unwrap();
    // `belay wait` as the only container halves the cost of a pod.
    let pod = &mut job["spec"]["template"]["spec"];
    pod["containers"] = pod["initContainers"].take();
    pod["automountServiceAccountToken"] = false.into();
    let job = with(job, json!({"spec": {"completions": SIZE, "parallelism": SIZE, "backoffLimit": 0}}));
    let run = &|name: String| {
        let named = json!({"metadata": {"name": name}});
        let selector = json!({"spec": {"selector": {"batch.kubernetes.io/job-name": name}}});
        let subdomain = json!({"spec": {"template": {"spec": {"subdomain": name}}}});
        tenant.create(&with(with(service.clone(), named.clone()), selector));
        tenant.create(&with(with(job.clone(), named), subdomain));
        eventually(&format!("all pods of {name} pass"), secs(240), || {
            let status = lab.get(Kind::JOB, &tenant.at(&name)).unwrap()["status"].take();
            assert!(status["failed"].is_null(), "{status}");
            status["succeeded"] == SIZE
        });
    };
    std::thread::scope(|scope| {
        let lanes =
            [0, 1, 2, 3].map(|lane| scope.spawn(move || (0..5).for_each(|nth| run(format!("job-{lane}-{nth}")))));
        eventually("the count of watches sees the groups", secs(120), || watches(&lab) > 0);
        lanes.into_iter().for_each(|lane| lane.join().unwrap());
    });
    eventually("all is as it began", secs(150), || {
        let (after, watches) = (all_resources(), watches(&lab));
        let within = |(after, before): (&BTreeMap<String, usize>, &BTreeMap<String, usize>)| {
            let spare = |kind: &str| if kind == TCP { IDLE_CONNECTIONS } else { 0 };
            after.iter().all(|(kind, count)| *count <= before.get(kind).unwrap_or(&0) + spare(kind))
        };
        if watches == 0 && after.iter().zip(&before).all(within) { Ok(()) } else { Err((watches, after, &before)) }
    });
}
