//! A claimed address moves only once its last NIC is known to be gone.

use serde_json::Value;

use crate::claims_lab::{CONFIG, addresses, claims, move_to, nic, nodes_with, place_next, replace, spec, start_set};
use crate::fencing::rig::{self, Rig, start_witnesses};
use crate::workload::Tenant;
use lab::{Kind, Lab, Signal, Spec, eventually, secs};

/// Starts two ranks, and gives the NIC of rank 1 on `n2`. Its replacement will come to `n3`.
fn rank_on_n2(tenant: &Tenant) -> Value {
    let table = start_set(tenant, "lasting", &["n1", "n2"]);
    place_next(tenant, "n3");
    nic(&table, 1, "lasting").clone()
}

fn force_delete(tenant: &Tenant) {
    let words = ["delete", "pod", "train-1", "--force", "--grace-period=0", "-n", &tenant.namespace];
    replace(tenant, &["train-1"], || _ = tenant.lab.kubectl(&words).ok());
}

#[track_caller]
fn assert_has_moved(tenant: &Tenant, old: &Value) {
    assert_eq!(nic(&tenant.table("train-1"), 1, "lasting"), old);
    for address in addresses(old) {
        tenant.connect("train-0", "train-1", address);
    }
}

#[test]
#[ignore = "slow: run by make test-long"]
fn a_pod_that_was_force_deleted_on_a_silent_node_keeps_its_address_and_its_replacement_takes_another() {
    let lab = Lab::take(spec());
    let tenant = Tenant::new(&lab, "silent");
    let old = rank_on_n2(&tenant);
    lab.block_api("n2");
    force_delete(&tenant);
    tenant.await_log("train-1", "pod train-1 on node n2 holds this rank's address");
    let new = nic(&tenant.table("train-1"), 1, "lasting").clone();
    assert_ne!(new["mac"], old["mac"]);
    for (old, new) in addresses(&old).into_iter().zip(addresses(&new)) {
        assert_eq!([old, new].map(|address| nodes_with(&lab, address)), [["n2"], ["n3"]]);
    }

    lab.heal("n2");
    eventually("n2 gives the old addresses up", secs(180), || {
        claims(&lab, "lasting").iter().all(|claim| claim["holder"]["node"] != "n2")
    });
    assert!(addresses(&old).into_iter().all(|address| nodes_with(&lab, address).is_empty()));
    assert_eq!(nic(&move_to(&tenant, "train-1", "n2"), 1, "lasting"), &new, "its peers know the new one");
}

#[test]
#[ignore = "slow: run by make test-long"]
fn an_agent_removes_the_nic_of_a_force_deleted_pod_that_still_runs() {
    let lab = Lab::take(spec());
    let tenant = Tenant::new(&lab, "still-runs");
    let old = rank_on_n2(&tenant);
    // The agent that hears of the deletion is not the one that made the NIC.
    lab.node("n2").agent().unwrap().signal(Signal::SIGKILL);
    let network = lab.pod_network(&tenant.at("train-1"));
    eventually("n2 has a new agent", secs(120), || lab.belay("n2", &["status"]).stdout.contains("n2"));
    lab.node("n2").kubelet().freeze();
    force_delete(&tenant);
    assert_has_moved(&tenant, &old);
    assert!(network.exists());
    assert!(addresses(&old).into_iter().all(|address| nodes_with(&lab, address) == ["n3"]));
}

#[test]
#[ignore = "slow: run by make test-long"]
fn a_rank_takes_its_address_from_a_node_that_has_rebooted_without_belay() {
    let lab = Lab::take(spec());
    let tenant = Tenant::new(&lab, "rebooted");
    let old = rank_on_n2(&tenant);
    lab.node("n2").crash();
    lab.node("n2").boot_without_belay_image();
    lab.await_ready("n2");
    force_delete(&tenant);
    assert_has_moved(&tenant, &old);
    lab.discard();
}

#[test]
#[ignore = "slow: run by make test-long"]
fn a_rank_takes_its_address_from_a_node_that_has_been_deleted() {
    let lab = Lab::take(spec());
    let tenant = Tenant::new(&lab, "deleted");
    let old = rank_on_n2(&tenant);
    lab.discard();
    lab.remove_node("n2");
    force_delete(&tenant);
    assert_has_moved(&tenant, &old);
}

#[test]
#[ignore = "slow: run by make test-long"]
fn a_rank_fails_over_from_a_fenced_node_with_its_address() {
    let rig = Rig::new(Spec::new("claims-fenced").install(&format!("{CONFIG}{}", rig::CONFIG)).setup(start_witnesses));
    rig.settle();
    let tenant = Tenant::new(&rig, "fenced");
    let old = rank_on_n2(&tenant);
    replace(&tenant, &["train-1"], || rig.fails_over("n2", || rig.cut_from("n2", lab::Net::Mgmt)));
    assert_has_moved(&tenant, &old);
    assert!(!tenant.log("train-1").contains("holds this rank's address"), "{}", tenant.log("train-1"));

    rig.rejoin("n2");
    assert!(addresses(&old).into_iter().all(|address| nodes_with(&rig, address) == ["n3"]));
    assert!(claims(&rig, "lasting").iter().all(|claim| claim["holder"].is_object()));
    assert!(rig.get(Kind::POD, &tenant.at("train-1")).is_some_and(|pod| pod["spec"]["nodeName"] == "n3"));
}

#[test]
#[ignore = "slow: run by make test-long"]
fn a_pod_keeps_its_address_through_a_lost_link_a_new_sandbox_and_a_reboot() {
    let lab = Lab::take(spec());
    let tenant = Tenant::new(&lab, "same-pod");
    let (old, pod) = (rank_on_n2(&tenant), tenant.at("train-1"));
    let holders = || {
        let of_rank = claims(&lab, "lasting").into_iter().filter(|it| it["member"]["namespace"] == "same-pod");
        of_rank.filter(|it| it["member"]["index"] == 1).map(|mut it| it["holder"].take()).collect::<Vec<_>>()
    };
    let await_nic = |before: &[Value]| {
        eventually("the pod has its addresses again", secs(180), || {
            holders().iter().all(|holder| holder.is_object() && !before.contains(holder))
                && addresses(&old).into_iter().all(|address| nodes_with(&lab, address) == ["n2"])
        });
        assert_eq!(holders().len(), 2);
        assert_has_moved(&tenant, &old);
    };
    lab.sh_in_pod_network(&pod, "ip link delete lasting").ok();
    await_nic(&[]);

    let (before, network) = (holders(), lab.pod_network(&pod));
    let sandboxes = lab.node("n2").host().processes(|words| words[0] == "sleep");
    sandboxes.iter().find(|it| network.starts_with(format!("/proc/{}", it.pid))).unwrap().signal(Signal::SIGKILL);
    await_nic(&before);

    let before = holders();
    lab.node("n2").crash();
    lab.node("n2").boot();
    lab.await_ready("n2");
    await_nic(&before);
}
