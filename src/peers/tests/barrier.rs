//! When the barrier opens, and what it says until then.

use proptest::prelude::*;

use super::*;

#[test]
fn every_member_gets_one_table_in_a_format_that_stays() {
    let api = FakeApi::statefulset(2);
    let peer = |rank: u32| {
        let (name, ip) = (format!("train-{rank}"), format!("10.244.0.{}", rank + 1));
        let nic = json!({"interface": "data", "ips": [format!("172.20.0.{}", rank + 1)], "mac": "02:00", "mtu": 1500});
        json!({"rank": rank, "pod": name, "uid": name, "host": format!("{name}.train"), "node": "n1",
               "ip": ip, "ips": [ip], "planes": {"data": nic}})
    };
    for rank in 0..2 {
        let expected = json!({"version": 1, "group": "ml/train", "size": 2, "rank": rank, "digest": "7ec267fbc34ab197514394273ce4ad62",
                              "planes": ["data"], "framework": "StatefulSet", "peers": [peer(0), peer(1)]});
        assert_eq!(json!(api.table(&format!("train-{rank}"))), expected);
    }
    let record = json!({"version": 1, "uid": "train-0", "sandbox": "sandbox", "ips": ["10.244.0.1"],
                        "planes": peer(0)["planes"]});
    assert_eq!(serde_json::from_str::<Value>(&api.pods[0].annotations[ANNOTATION]).unwrap(), record);
}

#[test]
fn progress_names_each_missing_rank_and_its_cause() {
    let mut api = FakeApi::statefulset(8);
    api.hold("train-3", Stage::Gated(vec!["kueue.x-k8s.io/topology".into()]));
    api.hold("train-5", Stage::Unschedulable(String::new()));
    let expected = "6 of 8; rank 3 held by scheduling gate kueue.x-k8s.io/topology; rank 5 unschedulable";
    assert_eq!(api.waits("train-0"), expected);

    let mut api = FakeApi::statefulset(9);
    ["train-1", "train-2", "train-8"].iter().for_each(|uid| api.remove(uid));
    api.hold("train-3", Stage::Unschedulable("0/3 nodes are available: 3 Insufficient cpu. preemption: no.".into()));
    api.hold("train-4", Stage::Stuck { container: "fetch".into(), reason: "ImagePullBackOff".into() });
    api.hold("train-5", Stage::Scheduled);
    api.pod("train-6").annotations.clear();
    api.edit_record("train-7", |record| record.planes.clear());
    let expected = "1 of 9; ranks 1-2, 8 without a pod; \
                    rank 3 unschedulable (0/3 nodes are available: 3 Insufficient cpu); \
                    rank 4 stuck in init container fetch (ImagePullBackOff); rank 5 without an IP yet; \
                    rank 6 yet to call belay wait; rank 7 without plane data";
    assert_eq!(api.waits("train-0"), expected);
}

#[test]
fn a_terminating_pod_never_holds_the_rank_that_it_shares_with_its_replacement() {
    let mut api = FakeApi::statefulset(2);
    api.release("train-1");
    api.pod("train-1").terminating = true;
    assert_eq!(api.waits("train-0"), "1 of 2; rank 1 terminating, and not replaced yet");
    api.replica(1, "new");
    assert_eq!(api.passes("train-0"), ["train-0", "new"]);
    assert_eq!(api.waits("train-1"), "this pod is terminating");

    api.pod("train-1").terminating = false;
    assert_eq!(api.waits("train-0"), "1 of 2; rank 1 claimed by both train-1 and train-1");
    let listed = ["train-0", "train-1", "new"].map(String::from).into();
    api.slices = Some(vec![
        Slice { listed, terminating: vec![] },
        Slice { listed: vec![], terminating: vec!["train-1".into()] },
    ]);
    assert_eq!(api.passes("train-0"), ["train-0", "new"], "a slice may know before the watch on pods does");
}

#[test]
fn a_replacement_passes_alone_and_probes_the_others() {
    let mut api = FakeApi::statefulset(3);
    ["train-0", "train-1", "train-2"].iter().for_each(|uid| api.release(uid));
    assert!(api.quorum("train-1").sample().is_empty());
    api.remove("train-1");
    api.replica(1, "new");
    assert_eq!(api.passes("new"), ["train-0", "new", "train-2"]);
    assert_eq!(api.quorum("new").sample().len(), 2);
}

#[test]
fn a_peer_that_passed_and_exited_counts_unprobed_but_only_for_its_digest() {
    let mut api = FakeApi::statefulset(3);
    let before = api.table("train-1");
    api.release("train-0");
    (api.pod("train-0").stage, api.pod("train-0").ips) = (Stage::Succeeded, vec![]);
    assert_eq!(api.table("train-1"), before);
    assert_eq!(api.quorum("train-1").sample().iter().map(|pod| &pod.uid).collect::<Vec<_>>(), ["train-2"]);

    api.pod("train-2").stage = Stage::Failed;
    assert!(api.waits("train-1").contains("rank 2 failed, and not replaced yet"));
    api.replica(2, "new");
    assert_eq!(api.waits("train-1"), "2 of 3; rank 0 finished without this membership");
}

#[test]
fn a_failed_pod_is_no_peer_although_it_passed() {
    let mut api = FakeApi::statefulset(2);
    api.release("train-0");
    api.pod("train-0").stage = Stage::Failed;
    assert_eq!(api.waits("train-1"), "1 of 2; rank 0 failed, and not replaced yet");
    api.request.no_barrier = true;
    assert_eq!(api.passes("train-1"), ["train-1"]);
}

#[test]
fn nobody_waits_for_an_index_that_the_job_will_not_run_again() {
    let mut api = FakeApi::new(json!({"completions": 2, "parallelism": 2}));
    api.add("retry", "batch/v1 Job", &[("batch.kubernetes.io/job-completion-index", "1")]);
    assert_eq!(api.waits("retry"), "1 of 2; rank 0 without a pod");
    api.owner["status"] = json!({"completedIndexes": "0"});
    assert_eq!(api.passes("retry"), ["retry"]);
    api.owner["status"] = json!({"failedIndexes": "0"});
    api.refuses("retry", &["Job train has given up on rank 0"]);
}

#[test]
fn a_peer_that_passed_counts_while_only_the_slices_know_that_it_exited() {
    let mut api = FakeApi::statefulset(2);
    api.slices = Some(vec![Slice { listed: vec!["train-1".into()], terminating: vec![] }]);
    assert_eq!(api.waits("train-1"), "1 of 2; rank 0 not in the Service's EndpointSlices yet");
    let slices = api.slices.take();
    api.release("train-0");
    api.slices = slices;
    assert_eq!(api.passes("train-1"), ["train-0", "train-1"]);
}

#[test]
fn a_copied_left_over_or_unreadable_record_does_not_count() {
    let api = FakeApi::statefulset(2);
    let (copy, own) = (&api.pods[0].annotations[ANNOTATION], &api.pods[1].annotations[ANNOTATION]);
    let records = [
        copy.replace("10.244.0.1", "10.244.0.2"),
        own.replace("10.244.0.2", "10.244.9.9"),
        own.replace("\"version\":1", "\"version\":2"),
        own.replace("[\"172.20.0.2\"]", "[]"),
        "{".into(),
    ];
    for record in records {
        let mut api = api.clone();
        api.pod("train-1").annotations.insert(ANNOTATION.into(), record);
        assert_eq!(api.waits("train-0"), "1 of 2; rank 1 yet to call belay wait");
    }
    let barrier = Barrier { record: Some(PodRecord::new(&api.pods[0], "a new sandbox")), ..api.barrier("train-0") };
    assert!(matches!(barrier.evaluate(&api.group_state("train-0").unwrap()), Ok(BarrierState::Wait(_))));
}

#[test]
fn min_needs_that_many_with_the_caller_and_no_barrier_only_the_caller() {
    let mut api = FakeApi::statefulset(5);
    ["train-0", "train-3", "train-4"].iter().for_each(|uid| api.hold(uid, Stage::Unscheduled));
    api.request.min = Some(3);
    assert_eq!(api.waits("train-1"), "2 of 5, and 3 are needed; ranks 0, 3-4 not scheduled yet");
    api.request.min = Some(2);
    assert_eq!((api.passes("train-2").len(), api.table("train-2").size), (2, 5));
    assert!(api.waits("train-0").starts_with("2 of 5"));
    (api.request.min, api.request.no_barrier) = (None, true);
    assert_eq!(api.table("train-2").rank, Some(2));
}

#[test]
fn a_pod_is_probed_only_by_those_that_it_probes() {
    for size in [9, 10, 23] {
        let api = FakeApi::statefulset(size);
        let sample = |uid: &str| api.quorum(uid).sample();
        let probed = sample("train-4");
        assert!((6..=8).contains(&probed.len()));
        assert!(probed.iter().all(|peer| sample(&peer.uid).iter().any(|pod| pod.uid == "train-4")), "of {size}");
    }
}

#[test]
fn peers_that_have_passed_are_kept_for_when_no_sampled_one_answers() {
    let mut api = FakeApi::statefulset(4);
    api.request.min = Some(2);
    let uids =
        |pods: Vec<Arc<crate::peers::member::GroupMember>>| pods.iter().map(|it| it.uid.clone()).collect::<Vec<_>>();
    assert!(api.quorum("train-1").passed().is_empty());
    ["train-0", "train-1", "train-3"].iter().for_each(|uid| api.release(uid));
    api.pod("train-3").stage = Stage::Succeeded;
    assert_eq!(uids(api.quorum("train-1").sample()), ["train-2"]);
    assert_eq!(uids(api.quorum("train-1").passed()), ["train-3", "train-0"]);
}

#[test]
fn a_list_has_live_pods_that_never_called_unless_it_asks_for_a_plane() {
    let mut api = FakeApi::statefulset(2);
    api.pod("train-1").annotations.clear();
    for (planes, count) in [(vec![], 2), (vec!["data".into()], 1)] {
        let outcome = Barrier { mode: BarrierMode::List, planes, ..api.barrier("train-0") }
            .evaluate(&api.group_state("train-0").unwrap());
        assert!(matches!(outcome, Ok(BarrierState::Open(quorum)) if quorum.members.len() == count));
    }
}

#[test]
fn five_thousand_peers_in_many_slices_of_two_families_pass_with_eight_probes_each() {
    let mut api = FakeApi::statefulset(5000);
    let slices = api
        .pods
        .chunks(100)
        .map(|pods| Slice { listed: pods.iter().map(|pod| pod.uid.clone()).collect(), terminating: vec![] });
    api.slices = Some(slices.clone().chain([Slice::default()]).chain(slices).collect());
    let quorum = api.quorum("train-4999");
    let sample: Vec<_> = quorum.sample().iter().map(|pod| pod.name.clone()).collect();
    assert_eq!((quorum.members.len(), sample.len()), (5000, 8));
    assert!(sample.contains(&"train-0".into()) && sample.contains(&"train-4998".into()));

    for (nth, pod) in api.pods.iter_mut().enumerate().skip(1) {
        pod.stage = Stage::Gated(vec![format!("gate-{}", nth % 50)]);
        pod.annotations.clear();
    }
    let reason = api.waits("train-0");
    assert!(reason.len() < 800 && reason.ends_with("and 4399 more"), "{reason}");
}

#[test]
fn a_group_over_the_limit_is_refused_before_anything_is_allocated_for_it() {
    let mut api = FakeApi::statefulset(1);
    api.owner["spec"]["replicas"] = u64::MAX.into();
    api.refuses("train-0", &["at most 10000 ranks"]);
    let mut api = FakeApi::new(Value::Null);
    api.add("a", "", &[("rank", "4294967295")]);
    (api.request.rank_label, api.request.min) = (Some("rank".into()), Some(1));
    api.refuses("a", &["at most 10000 ranks"]);
}

proptest! {
    #[test]
    fn all_who_pass_have_one_digest_and_one_sound_pod_for_each_rank(
        states in prop::collection::vec((0..3u32, 0..8u8), 1..7),
    ) {
        let mut api = FakeApi::new(json!({"replicas": 3, "podManagementPolicy": "Parallel"}));
        for (nth, (rank, state)) in states.iter().enumerate() {
            let pod = api.replica(*rank, &nth.to_string());
            match state {
                0 => pod.terminating = true,
                1 => pod.stage = Stage::Failed,
                2 => pod.annotations.clear(),
                _ => {}
            }
        }
        let active = |rank| states.iter().filter(move |(at, state)| *at == rank && *state >= 2);
        let whole = (0..3).all(|rank| active(rank).count() == 1 && active(rank).all(|(_, state)| *state > 2));
        let mut digests = std::collections::BTreeSet::new();
        for (nth, (_, state)) in states.iter().enumerate() {
            api.pods.rotate_left(1);
            let outcome = api.outcome(&nth.to_string()).unwrap();
            prop_assert_eq!(matches!(outcome, BarrierState::Open(_)), whole && *state > 2);
            digests.extend(if let BarrierState::Open(quorum) = outcome { Some(quorum.digest) } else { None });
        }
        prop_assert_eq!(digests.len(), usize::from(whole));
    }
}
