//! Real PyTorch trains with Belay's variables alone, in a cluster that has no DNS.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::workload::Tenant;
use lab::pytorch::{RANKS, STEPS_PER_CHECKPOINT, Step, Training, Workload};
use lab::{Kind, Lab, OUT_OF_SERVICE, Spec, eventually, is_ready, items, secs};

const CONFIG: &str = r#"
podCIDRs: [10.244.0.0/16]
planes:
  - {name: data, mode: macvlan, parent: eth1, subnet: 172.20.0.0/16, namespaces: ["*"]}
  - {name: six, mode: macvlan, parent: eth2, subnet: "fd00:20::/64", namespaces: ["*"]}
"#;
const C10D: &str = "--rdzv-backend=c10d";

fn pods(tenant: &Tenant) -> Vec<Value> {
    tenant.lab.select(Kind::POD, &tenant.namespace, "app=train")
}

fn text<'a>(object: &'a Value, pointer: &str) -> &'a str {
    object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

#[track_caller]
fn assert_all_ranks_took_part(steps: &[Step]) {
    assert!(steps.iter().all(|step| (step.weight - 2.0 * step.number as f64).abs() < 0.1), "{steps:?}");
}

#[track_caller]
fn finish_job(tenant: &Tenant, training: &Training) {
    training.finish();
    eventually("every rank of the Job succeeds", secs(120), || {
        let status = tenant.lab.get(Kind::JOB, &tenant.at("train")).unwrap()["status"].take();
        if status["succeeded"] == RANKS { Ok(()) } else { Err(status) }
    });
}

/// Runs a Job whose shell sources `env` after the assignments in `own`. Gives the addresses that its pods connect to.
fn train_after_wait(name: &str, inject_flags: &[&str], own: &str, torchrun_flags: &[&str]) -> Vec<String> {
    let lab = Lab::take(Spec::new("pytorch").install(CONFIG).setup(Lab::load_pytorch));
    let tenant = Tenant::new(&lab, name);
    let training = Training::new(&lab, name);
    let mut job = Training::workload(Workload::Job, torchrun_flags);
    job["spec"]["backoffLimit"] = 0.into();
    let pod = &mut job["spec"]["template"]["spec"];
    pod["subdomain"] = "train".into();
    let command = &mut pod["containers"][0]["command"];
    let words: Vec<_> = items(command).iter().filter_map(Value::as_str).collect();
    *command = json!(["sh", "-ec", format!("{own}\n. /etc/peers/env; exec {}", words.join(" "))]);
    training.start(&[Training::service(), job], inject_flags);

    let steps = training.await_step("the job trains", |step| step.number > STEPS_PER_CHECKPOINT);
    assert_all_ranks_took_part(&steps);
    let connections = |pod: &Value| {
        let pod = tenant.at(text(pod, "/metadata/name"));
        lab.sh_in_pod_network(&pod, "ss -Htn state established | awk '{ print $4 }'").ok()
    };
    let remotes = pods(&tenant).iter().map(connections).collect::<Vec<_>>().join("\n");
    finish_job(&tenant, &training);
    remotes.lines().map(str::to_owned).collect()
}

/// The store is on `port`, and Gloo uses the same network as the store.
#[track_caller]
fn assert_uses(remotes: &[String], network: &str, port: u16) {
    assert!(remotes.iter().all(|remote| remote.contains(network)), "{remotes:?}");
    assert!(remotes.iter().any(|remote| remote.ends_with(&format!(":{port}"))), "{remotes:?}");
}

#[test]
#[ignore = "slow: run by make test-long"]
fn the_static_rendezvous_trains_on_a_plane_with_the_users_own_port() {
    let remotes = train_after_wait("static-plane", &["--plane", "data"], "export MASTER_PORT=23456", &[]);
    assert_uses(&remotes, "172.20.", 23456);
}

#[test]
#[ignore = "slow: run by make test-long"]
fn the_static_rendezvous_trains_on_primary_addresses() {
    assert_uses(&train_after_wait("static-primary", &[], "", &[]), "10.244.", 29500);
}

#[test]
#[ignore = "slow: run by make test-long"]
fn the_c10d_rendezvous_trains_on_a_plane_with_the_users_own_endpoint() {
    let flags = [C10D, "--rdzv-endpoint=$MASTER_ADDR:29400"];
    assert_uses(&train_after_wait("c10d-plane", &["--plane", "data"], "", &flags), "172.20.", 29400);
}

#[test]
#[ignore = "slow: run by make test-long"]
fn the_c10d_rendezvous_trains_on_an_ipv6_plane() {
    assert_uses(&train_after_wait("c10d-six", &["--plane", "six"], "", &[C10D]), "fd00:20:", 29500);
}

#[test]
#[ignore = "slow: run by make test-long"]
fn the_c10d_rendezvous_trains_on_primary_addresses() {
    assert_uses(&train_after_wait("c10d-primary", &[], "", &[C10D]), "10.244.", 29500);
}

/// The UID and the node of each pod that runs, by Belay's rank. None of their containers may have restarted.
fn running(tenant: &Tenant) -> BTreeMap<String, (String, String)> {
    let place = |pod: &Value| {
        let labels = &pod["metadata"]["labels"];
        let keys = ["apps.kubernetes.io/pod-index", "batch.kubernetes.io/job-completion-index"];
        let rank = keys.iter().find_map(|key| labels[key].as_str()).unwrap();
        assert_eq!(pod["status"]["containerStatuses"][0]["restartCount"], 0, "the container of rank {rank} restarted");
        (rank.into(), (text(pod, "/metadata/uid").into(), text(pod, "/spec/nodeName").into()))
    };
    eventually("the API shows one running pod for each rank", secs(60), || {
        let running: Vec<_> = pods(tenant).into_iter().filter(is_ready).collect();
        (running.len() == RANKS as usize).then(|| running.iter().map(place).collect())
    })
}

/// Waits until any node could be proved down by the other two.
fn await_armed(lab: &Lab) {
    for node in lab.nodes() {
        eventually(&format!("{} is armed, with two guardians", node.name()), secs(120), || {
            let record = lab.lease_record(node.name()).unwrap_or_default();
            let armed = record["state"] == "Armed" && record["bootID"] == node.boot_id();
            let ready =
                armed && items(&record["guardians"]).len() == 2 && lab.taint(node.name(), OUT_OF_SERVICE).is_none();
            if ready { Ok(()) } else { Err(record) }
        });
    }
}

/// Cuts the power of one rank's node in `generation`, and checks the next training step. Gives that node.
fn lose_node(tenant: &Tenant, training: &Training, generation: u32, rank: &str) -> String {
    let before = running(tenant);
    let lost = &before[rank].1;
    tenant.lab.node(lost).crash();
    let resumed = training.await_step("training resumes", |step| step.generation > generation);
    assert_all_ranks_took_part(&resumed);

    let steps = training.steps();
    let last = steps.iter().filter(|step| step.generation == generation).map(|step| step.number).max().unwrap();
    let checkpoint = resumed[0].number - 1;
    assert!(
        resumed.iter().all(|step| (step.generation, step.number) == (generation + 1, checkpoint + 1)),
        "{resumed:?}"
    );
    assert!(checkpoint > 0 && checkpoint.abs_diff(last) <= STEPS_PER_CHECKPOINT, "from step {last} to {checkpoint}");

    for (rank, (uid, node)) in running(tenant) {
        let (old_uid, old_node) = &before[&rank];
        assert_eq!(uid == *old_uid, old_node != lost, "rank {rank} was on {old_node}, and is on {node}");
    }
    training.await_step("there is a newer checkpoint", |step| step.number > last + 2 * STEPS_PER_CHECKPOINT);
    lost.clone()
}

/// Loses the node of rank 0, and then that of another rank.
fn survive_two_losses(name: &str, objects: &[Value], inject_flags: &[&str], then: impl Fn(&Tenant, &Training)) {
    let config = format!("{CONFIG}fencing: {{mode: taint, profile: fast}}");
    let lab = Lab::take(Spec::new(name).install(&config).setup(Lab::load_pytorch));
    let tenant = Tenant::new(&lab, name);
    let training = Training::new(&lab, name);
    await_armed(&lab);
    training.start(objects, inject_flags);
    let first = training.await_step("the job trains", |step| step.number > 2 * STEPS_PER_CHECKPOINT);
    assert!(first.iter().all(|step| step.generation == 1), "{first:?}");

    let lost = lose_node(&tenant, &training, 1, "0");
    lab.node(&lost).boot();
    await_armed(&lab);

    let places = running(&tenant);
    let (rank, _) = places.iter().find(|(_, (_, node))| *node != places["0"].1).expect("a rank on another node");
    lose_node(&tenant, &training, 2, rank);
    then(&tenant, &training);
    lab.discard();
}

#[test]
#[ignore = "slow: run by make test-long"]
fn a_statefulset_with_c10d_on_a_plane_trains_on_from_its_checkpoint_after_each_lost_node() {
    let objects = [Training::service(), Training::workload(Workload::StatefulSet, &[C10D])];
    survive_two_losses("pytorch-statefulset", &objects, &["--run", "--plane", "data"], |_, _| ());
}

#[test]
#[ignore = "slow: run by make test-long"]
fn the_example_job_trains_on_from_its_checkpoint_after_each_lost_node_and_completes() {
    survive_two_losses("pytorch-job", &[Training::workload(Workload::Job, &[])], &["--run"], finish_job);
}
