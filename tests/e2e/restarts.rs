//! Containers and members that start again in a group that only uses `belay wait`.

use serde_json::{Value, json};

use crate::groups_lab::spec;
use crate::workload::{Tenant, column, example, statefulset};
use lab::{Kind, Lab, eventually, holds_for, items, secs};

const TRAIN: [&str; 3] = ["train-0", "train-1", "train-2"];

/// Deletes the pod, and waits until its replacement exists.
fn replace(tenant: &Tenant, pod: &str) -> Value {
    let old = tenant.pod(pod)["metadata"]["uid"].take();
    tenant.lab.delete(Kind::POD, &tenant.at(pod));
    eventually(&format!("{pod} is replaced"), secs(120), || {
        Some(tenant.pod(pod)).filter(|new| new["metadata"]["uid"] != old)
    })
}

#[test]
fn a_container_that_restarts_reads_the_present_table() {
    let lab = Lab::share(spec());
    let tenant = Tenant::new(&lab, "refresh");
    let [service, mut set] = statefulset(2, "--plane data");
    let script = ". /etc/peers/env; echo master $MASTER_ADDR; until rm /dev/shm/exit 2>/dev/null; do sleep 0.2; done";
    set["spec"]["template"]["spec"]["containers"][0]["command"] = json!(["sh", "-c", script]);
    tenant.create_all(&[service, set]);
    let before = tenant.group(&TRAIN[..2]);
    lab.await_pod(&tenant.at("train-1"));

    replace(&tenant, "train-0");
    let after = tenant.table("train-0");
    eventually("the survivor's files follow", secs(60), || tenant.table("train-1")["digest"] == after["digest"]);
    lab.exec(&tenant.at("train-1"), "main", &["touch", "/dev/shm/exit"]);
    let said = [before, after]
        .map(|table| format!("master {}\n", table["peers"][0]["planes"]["data"]["ips"][0].as_str().unwrap()));
    assert_ne!(said[0], said[1]);
    eventually("its next container has the new address", secs(120), || {
        let log = lab.logs(&tenant.at("train-1"), "main");
        if log == said.concat() { Ok(()) } else { Err(log) }
    });
}

#[test]
fn a_database_keeps_its_quorum_while_one_member_cannot_be_scheduled() {
    let lab = Lab::share(spec());
    let tenant = Tenant::new(&lab, "database");
    let [service, mut set] = statefulset(3, "--plane data");
    set["spec"]["updateStrategy"] = json!({"type": "OnDelete"});
    let place = |selector: Value| {
        lab.patch(
            Kind::STATEFUL_SET,
            &tenant.at("train"),
            &json!({"spec": {"template": {"spec": {"nodeSelector": selector}}}}),
        );
        eventually("the controller has seen that", secs(60), || {
            let set = lab.get(Kind::STATEFUL_SET, &tenant.at("train")).unwrap();
            set["status"]["observedGeneration"] == set["metadata"]["generation"]
        });
    };
    tenant.create_all(&[service, set]);
    let whole = tenant.group(&TRAIN);
    place(json!({"no": "such"}));
    replace(&tenant, "train-0");
    place(Value::Null);

    let second = replace(&tenant, "train-1");
    lab.await_pod(&tenant.at("train-1"));
    assert_eq!(column(&tenant.table("train-1"), "pod"), TRAIN[1..]);
    eventually("the third member's files stay whole, with the second's new address", secs(60), || {
        let peers = tenant.table("train-2")["peers"].take();
        assert_eq!(peers[0], whole["peers"][0]);
        peers[1]["uid"] == second["metadata"]["uid"]
    });
    let group = tenant.groups("-o json").json()["groups"][0].take();
    assert_eq!((&group["state"], &group["present"]), (&json!("running"), &json!(2)));
    assert!(group["waitsFor"].as_str().unwrap().starts_with("2 of 3; rank 0 unschedulable"), "{group}");

    // No pod is left that has seen the set whole, and one member alone is no majority.
    place(json!({"no": "such"}));
    TRAIN[1..].iter().for_each(|pod| drop(replace(&tenant, pod)));
    place(Value::Null);
    replace(&tenant, "train-1");
    tenant.await_event("train-1", "WaitingForPeers", "1 of 3, and 2 are needed; ranks 0, 2 unschedulable");
    replace(&tenant, "train-2");
    TRAIN[1..].iter().for_each(|pod| drop(lab.await_pod(&tenant.at(pod))));
}

#[test]
#[ignore = "slow: run by make test-long"]
fn the_pods_of_a_job_without_a_service_or_a_barrier_stay_groups_of_one_and_their_failure_is_shown() {
    let lab = Lab::share(spec());
    let tenant = Tenant::new(&lab, "alone");
    let [_, mut job] = example("job").try_into().unwrap();
    job["spec"]["backoffLimit"] = 0.into();
    let pod = &mut job["spec"]["template"]["spec"];
    (pod["subdomain"], pod["initContainers"][0]["args"]) =
        (Value::Null, json!(["wait", "--no-barrier", "--out", "/etc/peers"]));
    pod["containers"][0]["command"] = json!(["sh", "-c", "until [ -e /dev/shm/exit ]; do sleep 0.2; done; exit 1"]);
    tenant.create(&job);
    let pods = eventually("its pods run", secs(120), || {
        let pods = lab.list(Kind::POD, "alone");
        let names = pods.iter().filter(|pod| pod["status"]["phase"] == "Running").map(crate::ranks::name);
        Some(names.collect::<Vec<_>>()).filter(|names| names.len() == 3)
    });
    holds_for("each has only itself", secs(3), || pods.iter().all(|pod| items(&tenant.table(pod)["peers"]).len() == 1));

    lab.exec(&tenant.at(&pods[0]), "main", &["touch", "/dev/shm/exit"]);
    eventually("the group has failed", secs(120), || tenant.groups("-o json").json()["groups"][0]["state"] == "failed");
}
