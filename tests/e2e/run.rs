//! Groups under `belay inject --run`, in `restricted` namespaces. `fencing::recovery` has the loss of a node.

use serde_json::{Value, json};

use crate::groups_lab::spec;
use crate::ranks::{PROGRAM, Ranks, called, last_start, name, plain};
use crate::workload::with;
use lab::{Kind, Lab, NAMESPACE, Net, Signal, eventually, holds_for, image_name, items, secs};

const PEER_GROUP: Kind = Kind("/apis/belay.dev/v1", "peergroups");
const MEMBER: Kind = Kind("/apis/belay.dev/v1", "peergroupmembers");

fn kill_container(lab: &Lab, pod: &Value) {
    let (node, uid) = (lab.node(pod["spec"]["nodeName"].as_str().unwrap()), pod["metadata"]["uid"].as_str().unwrap());
    let is_in_pod =
        |pid| std::fs::read_to_string(format!("/proc/{pid}/cgroup")).is_ok_and(|groups| groups.contains(uid));
    let supervisors = node.host().processes(|words| words[0] == "/run/belay-bin/belay");
    supervisors.iter().find(|process| is_in_pod(process.pid)).unwrap().signal(Signal::SIGKILL);
}

#[test]
fn a_crash_a_deleted_pod_and_a_change_of_size_each_restart_all_ranks_once() {
    let lab = Lab::share(spec());
    // Each program has a worker in a session of its own, and both ignore SIGTERM.
    let stubborn = format!("trap '' TERM; pidof tail && echo met an old worker; setsid tail -f /dev/null & {PROGRAM}");
    let mut objects = plain("statefulset", &stubborn);
    objects[0]["spec"]["podManagementPolicy"] = "OrderedReady".into();
    let ranks = Ranks::start(&lab, "restarts", "--plane data --stop-timeout 1s", &objects);
    let first = ranks.run(1, 3);

    ranks.exit(&first[1], 3);
    ranks.run(2, 3);
    let cause = format!("{} exited with code 3", called(1, &first));
    ranks.all_say(&first, &format!("generation 1 ends: {cause}"));
    ranks.await_event("train-2", "GroupRestarted", &format!("generation 2 starts, because {cause}"));
    let leader = lab.node(first[0]["spec"]["nodeName"].as_str().unwrap());
    let metrics = leader.sh("curl -s 127.0.0.1:9758/metrics").ok();
    for series in ["belay_group_restarts_total{cause=\"program\"} ", "belay_group_recovery_seconds_count "] {
        assert!(metrics.lines().any(|line| line.strip_prefix(series).is_some_and(|count| count != "0")), "{metrics}");
    }

    lab.delete(Kind::POD, &ranks.at("train-0"));
    let second = ranks.run(3, 3);
    ranks.all_say(&second, &format!("because {} was lost: its pod was deleted", called(0, &first)));
    let master = ranks.pod("train-0")["status"]["podIP"].as_str().unwrap().replace("10.244.", "172.20.");
    assert!(ranks.output(&first[2]).trim_end().ends_with(&master));

    let scale = |size: u32| lab.patch(Kind::STATEFUL_SET, &ranks.at("train"), &json!({"spec": {"replicas": size}}));
    scale(4);
    ranks.all_say(&ranks.run(4, 4), "because the group's size changed from 3 to 4");
    scale(3);
    ranks.run(5, 3);
    ranks.kept(&second);
    ranks.kept(&first[1..]);
    assert!(second.iter().all(|pod| !ranks.output(pod).contains("met an old worker")));

    let overview = ranks.groups("").ok();
    let row: Vec<_> = overview.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!(row, ["restarts", "train", "running", "3/3", "5", "4", "-"], "{overview}");
    let group = ranks.groups("train -o json").json()["groups"][0].take();
    assert_eq!((&group["failures"], &group["ranks"][0]["address"]), (&json!(1), &json!(master)));
    assert!(ranks.groups("other").stderr.contains("there is no group other in namespace restarts"));

    lab.delete(Kind::STATEFUL_SET, &ranks.at("train"));
    eventually("nothing of the group is left", secs(120), || {
        [PEER_GROUP, MEMBER].iter().all(|kind| lab.list(*kind, "restarts").is_empty())
    });
}

#[test]
fn a_container_that_is_killed_whole_restarts_the_others() {
    let lab = Lab::share(spec());
    let ranks = Ranks::start(&lab, "killed", "--size 3", &plain("statefulset", PROGRAM));
    let pods = ranks.run(1, 3);
    let second = lab.exec(&ranks.at("train-1"), "main", &["/run/belay-bin/belay", "run", "--", "true"]);
    assert!(second.stderr.contains("another belay run is active in this pod"), "{}", second.stderr);

    kill_container(&lab, &pods[1]);
    let others = [pods[0].clone(), pods[2].clone()];
    ranks.all_say(&others, &format!("generation 1 ends: {} was lost: its container has ended", called(1, &pods)));
    ranks.run(2, 3);
}

#[test]
#[ignore = "slow: run by make test-long"]
fn a_group_whose_newest_container_is_dead_still_shows_its_generation() {
    let lab = Lab::share(spec());
    let mut objects = plain("job", PROGRAM);
    let containers = objects[0]["spec"]["template"]["spec"]["containers"].as_array_mut().unwrap();
    // It keeps the pod alive, so nothing replaces the dead container.
    let idle = json!({"name": "idle", "command": ["sh", "-c", "trap exit TERM; sleep 9999 & wait"]});
    containers.push(with(containers[0].clone(), idle));
    let ranks = Ranks::start(&lab, "dead", "--container main", &objects);
    let pods = ranks.run(1, 3);
    let newest = (0..3).max_by_key(|rank| pods[*rank]["metadata"]["creationTimestamp"].as_str()).unwrap();
    kill_container(&lab, &pods[newest]);
    eventually("the group is seen to wait for it", secs(120), || {
        let all = lab.belay("n1", &["groups", "-A", "-o", "json"]).json();
        let group = items(&all["groups"]).iter().find(|group| group["namespace"] == "dead").unwrap().clone();
        let waits = group["waitsFor"] == format!("2 of 3; rank {newest} not in belay run");
        if waits && group["generation"] == 2 { Ok(()) } else { Err(group) }
    });
}

#[test]
fn a_job_outlasts_a_failure_after_one_rank_has_finished_and_then_completes() {
    let lab = Lab::share(spec());
    let objects = plain("job", PROGRAM).into_iter().map(|job| with(job, json!({"spec": {"backoffLimit": 0}})));
    let ranks = Ranks::start(&lab, "finishing", "", &objects.collect::<Vec<_>>());
    let pods = ranks.run(1, 3);
    ranks.exit(&pods[0], 0);
    ranks.all_say(&pods[..1], "the program has finished, and other ranks have not");
    let details = ranks.groups("train").ok();
    assert!(details.lines().any(|line| line.starts_with('0') && line.ends_with("finished")), "{details}");
    ranks.exit(&pods[2], 1);
    ranks.run(2, 3);
    pods.iter().for_each(|pod| ranks.exit(pod, 0));
    ranks.job_ends("Complete");
    ranks.kept(&pods);
}

#[test]
fn a_program_that_always_fails_ends_the_job_with_its_own_code_in_an_image_without_a_shell() {
    let lab = Lab::share(spec());
    let mut objects = plain("job", "");
    // Enough to replace the first pods, which must not make the group begin again.
    objects[0]["spec"]["backoffLimit"] = 3.into();
    let main = &mut objects[0]["spec"]["template"]["spec"]["containers"][0];
    (main["image"], main["command"], main["args"]) =
        (image_name().into(), json!(["/belay"]), json!(["rank-$(BELAY_RANK)"]));
    let ranks = Ranks::start(&lab, "failing", "--max-restarts 2", &objects);
    ranks.job_ends("Failed");
    let pods = lab.list(Kind::POD, "failing");
    let logs: String = pods.iter().map(|pod| ranks.output(pod)).collect();
    assert!(logs.contains("generation 3 starts") && !logs.contains("generation 4 starts"), "{logs}");
    assert!(logs.contains("unrecognized subcommand 'rank-"), "{logs}");
    let ended = |pod: &Value| pod["status"]["containerStatuses"][0]["state"]["terminated"].clone();
    let gave_up =
        pods.iter().filter(|pod| ended(pod)["message"].to_string().contains("failure 3 with --max-restarts 2"));
    let gave_up: Vec<_> = gave_up.collect();
    assert!(gave_up.len() > 3 && gave_up.iter().all(|pod| ended(pod)["exitCode"] == 2), "{logs}");
    ranks.await_event(&name(gave_up[0]), "GroupFailed", "exited with code 2");
}

#[test]
fn an_api_outage_new_agents_and_a_new_owner_restart_nothing() {
    let lab = Lab::take(spec());
    let ranks = Ranks::start(&lab, "silence", "--plane data", &plain("statefulset", PROGRAM));
    let pods = ranks.run(1, 3);
    let undisturbed = |span| {
        holds_for("no program is stopped", secs(span), || !pods.iter().any(|pod| ranks.output(pod).contains(" ends")));
    };
    lab.api_server().stop();
    lab.node("n1").agent().unwrap().signal(Signal::SIGKILL);
    undisturbed(8);
    lab.api_server().start();
    lab.await_api();
    lab.kubectl(&["delete", "pods", "--all", "--namespace", NAMESPACE]).ok();
    lab.await_rollout();
    let mut set = lab.get(Kind::STATEFUL_SET, &ranks.at("train")).unwrap();
    eventually("every agent follows the group again", secs(120), || {
        pods.iter().all(|pod| {
            lab.belay(pod["spec"]["nodeName"].as_str().unwrap(), &["status"]).stdout.contains("silence/train, 3 of 3")
        })
    });
    lab.kubectl(&["delete", "statefulset", "train", "--cascade=orphan", "--namespace", "silence"]).ok();
    set["metadata"] = json!({"name": "train"});
    ranks.create(&set);
    eventually("the pods are adopted", secs(120), || {
        ranks.pods().iter().all(|pod| !items(&pod["metadata"]["ownerReferences"]).is_empty())
    });
    undisturbed(3);

    ranks.exit(&pods[2], 1);
    ranks.run(2, 3);
    ranks.kept(&pods);
}

#[test]
#[ignore = "slow: run by make test-long"]
fn ranks_may_finish_minutes_apart() {
    let lab = Lab::share(spec());
    let ranks = Ranks::start(&lab, "apart", "--timeout 1m", &plain("job", PROGRAM));
    let pods = ranks.run(1, 3);
    for pod in &pods[..2] {
        ranks.exit(pod, 0);
        holds_for("the last rank runs on", secs(65), || !ranks.output(&pods[2]).contains(" ends"));
    }
    ranks.exit(&pods[2], 0);
    ranks.job_ends("Complete");
    let starts = |pod| ranks.output(pod).lines().filter(|line| line.starts_with("start ")).count();
    assert_eq!(pods.iter().map(starts).collect::<Vec<_>>(), [1; 3]);
}

#[test]
#[ignore = "slow: run by make test-long"]
fn with_min_a_rank_whose_plane_is_down_is_left_out_until_it_is_back() {
    let lab = Lab::take(spec());
    let mut objects = plain("statefulset", PROGRAM);
    let apart = json!({"labelSelector": objects[0]["spec"]["selector"], "topologyKey": "kubernetes.io/hostname"});
    objects[0]["spec"]["template"]["spec"]["affinity"] =
        json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}});
    let ranks = Ranks::start(&lab, "plane-down", "--plane data --min 2", &objects);
    let generation_of = |pod: &Value| last_start(&ranks.output(pod))?.split(' ').nth(1)?.parse::<u32>().ok();
    let first = eventually("all three have started", secs(180), || {
        let generations: Vec<_> = ranks.pods().iter().filter_map(generation_of).collect();
        generations.first().copied().filter(|first| generations == [*first; 3])
    });
    let pods = ranks.run(first, 3);
    let node = pods[0]["spec"]["nodeName"].as_str().unwrap();

    lab.cut_from(node, Net::Data);
    ranks.exit(&pods[1], 1);
    // An earlier generation may have had two ranks too, before the third pod came.
    for rank in [1, 2] {
        ranks.all_say(
            &pods[rank..=rank],
            &format!("generation {} starts as rank {rank} of 3, with 2 present", first + 1),
        );
    }
    assert!(ranks.groups("").ok().contains("rank 0 cut off from its peers"));
    lab.delete(Kind::POD, &ranks.at("train-0"));
    let new = eventually("rank 0 has a new pod", secs(120), || {
        ranks.pods().into_iter().find(|pod| name(pod) == "train-0" && pod["spec"]["nodeName"] == node)
    });
    ranks.all_say(&[new], "dead path");
    holds_for("the rest run on", secs(5), || {
        !ranks.output(&pods[1]).contains(&format!("generation {} ends", first + 1))
    });

    lab.heal(node);
    ranks.run(first + 2, 3);
    ranks.kept(&pods[1..]);
}

#[test]
#[ignore = "slow: run by make test-long"]
fn an_evicted_rank_that_exits_with_0_is_replaced_in_a_job_with_a_success_policy() {
    let lab = Lab::share(spec());
    let mut objects = plain("job", &format!("trap 'exit 0' TERM; {PROGRAM}"));
    objects[0]["spec"]["successPolicy"] = json!({"rules": [{"succeededIndexes": "0"}]});
    let ranks = Ranks::start(&lab, "evicted", "", &objects);
    let pods = ranks.run(1, 3);
    lab.delete(Kind::POD, &ranks.at(&name(&pods[1])));
    ranks.run(2, 3);
}
