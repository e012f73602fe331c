//! Jobs that fail, hang, come late, or outlive their leader.

use serde_json::{Value, json};

use super::rig::{HOLD, PAST_A_FENCE, Power, add_flags, node_of, pin, without_watchdog};
use crate::fencing::rig::{assert_says, text};
use lab::{BUSYBOX, Kind, Signal, eventually, holds_for, secs};

fn rig(test: &str) -> Power {
    let power = without_watchdog("power");
    power.start_database(test, "n3");
    power
}

/// Waits until this test has had so many Jobs, and checks meanwhile that `n3` is not tainted.
#[track_caller]
fn await_jobs(power: &Power, count: usize) -> Vec<Value> {
    eventually(&format!("there are {count} Jobs"), secs(150), || {
        assert!(!power.is_tainted("n3") && power.node("n3").is_on());
        Some(power.jobs()).filter(|jobs| jobs.len() >= count)
    })
}

#[test]
#[ignore = "slow: run by make test-long"]
fn a_job_that_fails_is_retried_ever_later_and_says_so_until_the_bmc_is_mended() {
    let power = rig("fails");
    power.change_template(|template| {
        add_flags(template, &["--power-timeout=1", "--power-wait=0"]);
        // As in kube-fencing's examples, nothing in the template keeps the pod off its victim.
        template["template"]["spec"]["affinity"].take();
    });
    power.bmc("n3").fail();
    power.cut("n3");
    power.await_state("n3", "failed");
    let first = text(&power.jobs()[0]["metadata"]["name"]);
    power.await_event_saying("n3", "PowerFailed", &first);
    power.await_counted("failing", 1);
    assert_says(&power.operator("nodes").stdout, "failing");

    let jobs = await_jobs(&power, 4);
    let time = |stamp: &Value| humantime::parse_rfc3339(&text(stamp)).unwrap();
    for (pair, least) in jobs.windows(2).zip([5, 10, 20]) {
        let failed = time(&lab::condition(&pair[0], "Failed").unwrap()["lastTransitionTime"]);
        let pause = time(&pair[1]["metadata"]["creationTimestamp"]).duration_since(failed).unwrap();
        // The stamps are whole seconds.
        assert!(pause >= secs(least - 1), "a Job followed a failure after only {pause:?}");
    }
    power.fails_over("n3", || power.bmc("n3").mend());
    assert!(power.job_pods().iter().all(|pod| node_of(pod) != "n3"));
}

#[test]
#[ignore = "slow: run by make test-long"]
fn a_job_that_hangs_is_ended_and_retried_until_the_bmc_is_mended() {
    let power = rig("hangs");
    power.change_template(|template| {
        add_flags(template, &["--power-timeout=600", "--ipmitool-timeout=600"]);
        template["template"]["spec"]["activeDeadlineSeconds"] = 12.into();
    });
    power.bmc("n3").hang();
    power.cut("n3");
    power.await_running_job();
    assert_eq!(power.state("n3"), "started");
    let first = text(&await_jobs(&power, 2)[0]["metadata"]["name"]);
    power.await_event_saying("n3", "PowerFailed", &first);
    power.fails_over("n3", || power.bmc("n3").mend());
    assert_eq!(power.told_off(), ["n3"]);
}

#[test]
#[ignore = "slow: run by make test-long"]
fn a_node_that_comes_back_while_its_job_is_pending_is_not_hit_and_takes_no_pod_until_the_job_has_ended() {
    let power = rig("pending");
    let (_, standby) = power.leader_and_standby();
    power.change_template(|template| {
        template["template"]["spec"]["initContainers"] =
            json!([{"name": "slow", "image": BUSYBOX, "command": ["sleep", "30"]}]);
        pin(template, standby);
    });
    power.cut("n3");
    assert_eq!(power.await_running_job()["status"]["phase"], "Pending");
    // Now nobody can tell whether the Job's pod has stopped.
    let kubelet = power.node(standby).kubelet();
    kubelet.freeze();

    let spec =
        json!({"nodeSelector": {"kubernetes.io/hostname": "n3"}, "containers": [{"name": "main", "image": BUSYBOX}]});
    power.create(Kind::POD, &json!({"metadata": {"name": "new", "namespace": "pending-n3"}, "spec": spec}));
    power.heal("n3");
    power.await_event("n3", "PowerCancelled");
    holds_for("n3 takes no new pod", secs(15), || {
        power.taint("n3", HOLD).is_some() && node_of(&power.get(Kind::POD, "pending-n3/new").unwrap()).is_empty()
    });
    kubelet.thaw();
    power.await_pod("pending-n3/new");
    power.await_back("n3");
    power.no_command_for(secs(10));
    assert!(power.events("n3", "Fenced").is_empty());
}

#[test]
#[ignore = "slow: run by make test-long"]
fn a_fence_agent_that_ignores_sigterm_does_not_hit_a_node_that_has_come_back() {
    let power = rig("delayed");
    power.change_template(|template| add_flags(template, &["--delay=20"]));
    power.cut("n3");
    power.await_running_job();
    power.heal("n3");
    power.no_command_for(PAST_A_FENCE);
    power.await_back("n3");
}

#[test]
#[ignore = "slow: run by make test-long"]
fn a_new_leader_finishes_the_job_of_one_that_was_killed_and_starts_no_other() {
    let power = rig("leader");
    let (leader, standby) = power.leader_and_standby();
    power.change_template(|template| {
        add_flags(template, &["--delay=15"]);
        pin(template, standby);
    });
    power.fails_over("n3", || {
        power.cut("n3");
        power.await_running_job();
        // Its kubelet would start it again at once.
        power.node(leader).kubelet().freeze();
        power.replica(leader).signal(Signal::SIGKILL);
        eventually("the other replica leads", secs(60), || power.power_leader() == standby);
        power.node(leader).kubelet().thaw();
    });
    power.await_power_replicas();
    holds_for("there is one Job and one command", secs(15), || {
        (power.jobs().len(), power.job_pods().len()) == (1, 1) && power.told_off() == ["n3"]
    });
}
