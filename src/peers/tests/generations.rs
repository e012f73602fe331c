//! The decisions behind `belay run`, with each rank's turn taken by hand or at random.

use std::time::{Duration, SystemTime};

use proptest::prelude::*;

use super::*;
use crate::peers::barrier::RunTerms;
use crate::peers::generation::loss::Roster;
use crate::peers::generation::member::{Situation, Step};
use crate::peers::generation::record::CauseKind;
use crate::peers::generation::{Cause, GroupRecord, MemberRecord, Order, Phase, Program, Report};

/// A group whose pods use `belay run`, with what their agents have stored.
struct Run {
    api: FakeApi,
    record: Option<GroupRecord>,
    members: BTreeMap<String, Arc<MemberRecord>>,
    /// The containers that have not exited, by their pod's UID.
    containers: BTreeMap<String, Container>,
    exits: BTreeMap<String, u8>,
    /// The pods whose probes fail.
    cut_off: Vec<&'static str>,
    /// The digest with which each generation started.
    started: BTreeMap<u32, String>,
    max_restarts: u32,
    now: SystemTime,
}

#[derive(Default)]
struct Container {
    report: Report,
    roster: Option<Arc<Roster>>,
    /// Told to stop, which takes it another turn.
    stopping: bool,
    needed: bool,
    waits_for: String,
}

impl Run {
    fn new(api: FakeApi) -> Self {
        let containers = api.pods.iter().map(|pod| (pod.uid.clone(), Container::default())).collect();
        let (members, exits, started) = Default::default();
        let mut run = Self {
            api,
            record: None,
            members,
            containers,
            exits,
            cut_off: Vec::new(),
            started,
            max_restarts: 2,
            now: SystemTime::UNIX_EPOCH,
        };
        run.settle();
        run
    }

    fn statefulset(size: u32) -> Self {
        let mut api = FakeApi::statefulset(size);
        api.pods.iter_mut().for_each(|pod| pod.restarts_always = true);
        Self::new(api)
    }

    /// An Indexed Job, with more in its `spec`.
    fn job(size: u32, mut spec: Value) -> Self {
        (spec["completions"], spec["parallelism"]) = (size.into(), size.into());
        let mut api = FakeApi::new(spec);
        for index in 0..size {
            api.indexed(index, &format!("train-{index}"));
        }
        Self::new(api)
    }

    /// Pods whose ranks come from their names.
    fn named(names: &[&str], request: GroupRequest) -> Self {
        let mut api = FakeApi { request, ..FakeApi::default() };
        for name in names {
            api.add(name, "batch/v1 Job", &[]);
        }
        Self::new(api)
    }

    /// Makes a pod for `rank`, like those that the group began with.
    fn add(&mut self, rank: u32, uid: &str) {
        let restarts_always = self.api.owner["spec"]["replicas"].is_number();
        let pod = if restarts_always { self.api.replica(rank, uid) } else { self.api.indexed(rank, uid) };
        pod.restarts_always = restarts_always;
        self.containers.insert(uid.into(), Container::default());
    }

    fn remove(&mut self, uid: &str) {
        self.api.remove(uid);
        self.containers.remove(uid);
        self.members.remove(uid);
    }

    fn exit(&mut self, uid: &str, code: u8) {
        let container = self.containers.get_mut(uid).unwrap();
        if container.report.program == Program::Running && !container.stopping {
            container.report.program = if code == 0 { Program::Finished } else { Program::Failed(code) };
        }
    }

    /// The container dies, and its agent says so.
    fn kill(&mut self, uid: &str) {
        self.containers.remove(uid);
        self.api.edit_record(uid, |record| record.runs = false);
    }

    fn restart_agents(&mut self) {
        self.containers.values_mut().for_each(|container| container.roster = None);
    }

    fn settle(&mut self) {
        for _ in 0..16 {
            Vec::from_iter(self.containers.keys().cloned()).iter().for_each(|uid| self.turn(uid));
        }
    }

    fn turn(&mut self, uid: &str) {
        let Some(mut container) = self.containers.remove(uid) else { return };
        if std::mem::take(&mut container.stopping) {
            container.report.program = Program::Stopped;
        }
        let report = container.report.clone();
        let record = self.record.clone().unwrap_or_else(|| GroupRecord::implied_by(&report));
        let situation = Situation {
            barrier: Barrier {
                run: Some(RunTerms { ready: true, exited: record.exited.clone() }),
                ..self.api.barrier(uid)
            },
            roster: container.roster.clone(),
            report,
            max_restarts: self.max_restarts,
            record,
            is_stored: self.record.is_some(),
            state: Arc::new(self.api.group_state(uid).unwrap()),
            trusts_unseen: false,
            restarts_always: self.api.pod(uid).restarts_always,
            now: self.now,
        };
        let step = situation.decide(&Vec::from_iter(self.members.values().cloned())).unwrap();
        let cut_off = self.cut_off.contains(&uid);
        if matches!(step, Step::Prepare(_) | Step::Probe(..)) {
            self.api.edit_record(uid, |record| record.cut_off = cut_off);
        }
        match step {
            Step::Prepare(_) | Step::Probe(..) if cut_off => container.waits_for = "its probes".into(),
            Step::Probe(_, None) => {}
            Step::Wait(reason) => container.waits_for = reason,
            Step::Gather(reason) => {
                self.api.edit_record(uid, |record| record.runs = true);
                container.waits_for = reason;
            }
            Step::Announce(reason) => {
                self.members.insert(uid.into(), Arc::new(situation.announcement()));
                container.waits_for = reason;
            }
            Step::Prepare(quorum) => {
                container.roster = Some(Arc::new(Roster::new(&quorum, &situation.state)));
                container.report = Report {
                    generation: situation.record.generation,
                    digest: quorum.digest,
                    program: Program::Prepared,
                };
            }
            Step::Remember(roster) => container.roster = Some(Arc::new(roster)),
            Step::Write(record) | Step::Notice(record) | Step::Probe(_, Some(record)) => self.record = Some(record),
            Step::Inquire(loss) => {
                let cause = Cause {
                    kind: CauseKind::Pod,
                    message: format!("rank {} was lost", loss.rank),
                    code: None,
                    at: String::new(),
                };
                self.record = Some(situation.after_loss(cause));
            }
            Step::Order(Order::Stop { .. }) => container.stopping = true,
            Step::Order(Order::Start { needed, .. }) => {
                container.needed = needed;
                self.start(uid, &mut container.report);
            }
            Step::Order(Order::Exit { code, .. }) => return self.exits.extend([(uid.into(), code)]),
            Step::Order(order) => panic!("{order:?}"),
        }
        self.containers.insert(uid.into(), container);
    }

    fn start(&mut self, uid: &str, report: &mut Report) {
        let is_old = |other: &Report| other.program == Program::Running && other.generation != report.generation;
        let mut ranked = self.containers.iter().filter(|(other, _)| uid != "launcher" && *other != "launcher");
        assert!(!ranked.any(|(_, other)| is_old(&other.report)), "a new program meets an old one");
        assert_eq!(*self.started.entry(report.generation).or_insert(report.digest.clone()), report.digest);
        report.program = Program::Running;
    }

    /// The generation in which every container that is not cut off runs its program, and the failures that have counted.
    #[track_caller]
    fn runs(&mut self) -> (u32, u32) {
        self.settle();
        let record = self.record.as_ref().unwrap();
        let connected = self.containers.iter().filter(|(uid, _)| !self.cut_off.contains(&uid.as_str()));
        for (uid, Container { report, waits_for, .. }) in connected {
            assert_eq!(
                (report.program, report.generation),
                (Program::Running, record.generation),
                "{uid}: {waits_for}"
            );
        }
        (record.generation, record.failures)
    }

    fn waits_for(&mut self, uid: &str) -> &str {
        self.settle();
        &self.containers[uid].waits_for
    }

    fn cause(&self) -> String {
        self.record.as_ref().unwrap().cause_message().unwrap()
    }
}

impl FakeApi {
    fn indexed(&mut self, index: u32, uid: &str) -> &mut Pod {
        self.add(uid, "batch/v1 Job", &[("batch.kubernetes.io/job-completion-index", &index.to_string())])
    }
}

#[test]
fn failures_count_once_for_the_group_and_the_last_ends_a_job_for_good_with_its_code() {
    let mut run = Run::job(3, json!({}));
    for failures in 0..3 {
        assert_eq!(run.runs(), (failures + 1, failures));
        ["train-1", "train-2"].iter().for_each(|uid| run.exit(uid, 7));
    }
    run.settle();
    assert_eq!(run.cause(), "rank 1 (pod train-1 on node n1) exited with code 7");
    run.remove("train-0");
    run.add(0, "new");
    run.settle();
    assert_eq!((Vec::from_iter(run.exits.into_values()), run.started.len()), (vec![7; 4], 3));
}

#[test]
fn a_statefulset_that_has_given_up_or_finished_begins_anew_with_its_containers() {
    for code in [7, 0] {
        let mut run = Run::statefulset(2);
        run.max_restarts = 0;
        ["train-0", "train-1"].iter().for_each(|uid| run.exit(uid, code));
        run.settle();
        assert_eq!(Vec::from_iter(run.exits.values()), [&code; 2]);
        run.containers = run.exits.keys().map(|uid| (uid.clone(), Container::default())).collect();
        assert_eq!(run.runs().1, 0);
    }
}

#[test]
fn a_failure_that_follows_from_a_lost_peer_is_put_down_to_that_peer() {
    let mut run = Run::job(3, json!({}));
    run.max_restarts = 0;
    // Its node is dead, and nobody knows yet.
    run.containers.remove("train-2");
    run.exit("train-0", 1);
    assert_eq!(run.waits_for("train-0"), "3 of 3; rank 2 not ready to start");
    run.remove("train-2");
    assert_eq!(run.waits_for("train-1"), "2 of 3; rank 2 without a pod");
    run.add(2, "new");
    assert_eq!((run.runs(), run.cause().as_str()), ((2, 0), "rank 2 was lost"));

    // The same for a container that was killed with its program.
    run.containers.insert("new".into(), Container::default());
    run.exit("train-0", 1);
    run.turn("train-0");
    assert_eq!(
        (run.runs(), run.cause().as_str()),
        ((3, 0), "rank 2 (pod new on node n1) has started in a new container")
    );
}

#[test]
fn a_second_loss_during_a_restart_makes_no_second_restart() {
    let mut run = Run::statefulset(4);
    run.remove("train-0");
    run.settle();
    run.add(0, "new-0");
    run.turn("train-2");
    run.turn("train-2");
    run.remove("train-3");
    run.settle();
    run.add(3, "new-3");
    assert_eq!(run.runs(), (2, 0));
}

#[test]
fn a_pod_that_failed_or_is_on_a_fenced_node_ends_the_generation() {
    let faults: [fn(&mut Pod); 2] =
        [|pod| pod.stage = Stage::Failed, |pod| pod.readiness.unready = Some("NodeFenced".into())];
    for (fault, why) in faults.into_iter().zip(["failed, and not replaced yet", "on a fenced node"]) {
        let mut run = Run::statefulset(2);
        run.containers.remove("train-0");
        fault(run.api.pod("train-0"));
        assert_eq!(run.waits_for("train-1"), format!("1 of 2; rank 0 {why}"));
    }
}

#[test]
fn no_generation_starts_while_a_deleted_pod_may_still_run_its_program() {
    let mut run = Run::job(2, json!({}));
    (run.api.pod("train-1").terminating, run.api.pod("train-1").grace_ends) = (true, Some(30));
    run.add(1, "new");
    assert_eq!(run.waits_for("train-0"), "2 of 2; pod train-1 has left the group, and may still run its program");
    assert_eq!(run.containers.remove("train-1").unwrap().report.program, Program::Running, "the kubelet stops it");
    run.now += Duration::from_secs(32);
    assert_eq!(run.runs(), (2, 0));
}

#[test]
fn a_dead_container_ends_its_generation_and_none_starts_without_it() {
    let mut run = Run::statefulset(3);
    run.kill("train-0");
    assert_eq!(run.waits_for("train-1"), "2 of 3; rank 0 not in belay run");
    run.containers.insert("train-0".into(), Container::default());
    while run.members["train-2"].generation < 2 {
        ["train-0", "train-2"].iter().for_each(|uid| run.turn(uid));
    }
    run.kill("train-2");
    assert_eq!(run.waits_for("train-1"), "2 of 3; rank 2 not in belay run");
    run.containers.insert("train-2".into(), Container::default());
    assert_eq!(run.runs(), (2, 0));
}

#[test]
fn a_rank_that_left_without_a_word_and_succeeded_has_finished() {
    let mut run = Run::job(2, json!({}));
    run.kill("train-0");
    run.api.pod("train-0").stage = Stage::Succeeded;
    assert_eq!(run.runs(), (1, 0));
    run.exit("train-1", 0);
    run.settle();
    assert_eq!(run.exits["train-1"], 0);
}

#[test]
fn a_change_of_size_restarts_once() {
    let mut run = Run::statefulset(2);
    run.api.owner["spec"]["replicas"] = 3.into();
    run.settle();
    run.add(2, "train-2");
    assert_eq!((run.runs(), run.cause().as_str()), ((2, 0), "the group's size changed from 2 to 3"));
    run.api.owner["spec"]["replicas"] = 1.into();
    assert!(run.waits_for("train-0").contains("has left the group"));
    ["train-1", "train-2"].iter().for_each(|uid| run.remove(uid));
    assert_eq!(run.runs(), (3, 0));
}

#[test]
fn with_min_the_rest_go_on_and_a_newcomer_joins_them() {
    let mut run = Run::statefulset(3);
    run.api.request.min = Some(2);
    run.remove("train-0");
    assert_eq!(run.runs(), (2, 0));
    run.restart_agents();
    assert_eq!(run.runs(), (2, 0));
    run.add(0, "new");
    assert_eq!(run.runs(), (3, 0));
}

#[test]
fn with_min_a_rank_that_is_cut_off_from_its_plane_neither_stops_nor_holds_up_the_rest() {
    let mut run = Run::statefulset(3);
    run.api.request.min = Some(2);
    run.cut_off = vec!["train-0", "new"];
    run.exit("train-1", 1);
    assert_eq!((run.runs(), run.cause().as_str()), ((2, 0), "rank 0 was lost"));
    run.remove("train-0");
    run.add(0, "new");
    assert_eq!(run.runs(), (2, 0));
    run.restart_agents();
    assert_eq!(run.runs(), (2, 0));
    run.exit("train-1", 1);
    assert_eq!(run.runs(), (3, 1), "a failure that has nothing to do with it counts");
    run.cut_off.clear();
    assert_eq!(run.runs(), (4, 1));
}

#[test]
fn with_min_a_rank_that_was_prepared_before_its_plane_went_down_probes_again() {
    let mut run = Run::statefulset(3);
    run.api.request.min = Some(2);
    run.cut_off = vec!["train-0", "train-2"];
    run.exit("train-1", 1);
    run.settle();
    assert_eq!(run.containers["train-1"].report.program, Program::Prepared);
    run.cut_off.push("train-1");
    assert_eq!(run.waits_for("train-1"), "its probes");
    run.cut_off = vec!["train-1"];
    assert_eq!(run.runs().0, 2);
}

#[test]
fn a_pod_that_only_moves_the_ranks_of_others_restarts_nothing_when_an_agent_restarts() {
    let mut run = Run::named(&["m", "p"], GroupRequest { min: Some(2), ..GroupRequest::default() });
    run.api.add("b", "batch/v1 Job", &[]);
    run.api.hold("b", Stage::Scheduled);
    run.restart_agents();
    assert_eq!(run.runs(), (1, 0));
}

#[test]
fn a_pod_that_has_finished_is_not_waited_for_when_a_replacement_moves_its_rank() {
    for (finished, lost, new) in [("m", "x", "b"), ("p", "m", "z"), ("x", "m", "z"), ("m", "p", "z")] {
        let mut run = Run::named(&["m", "p", "x"], GroupRequest { size: Some(3), ..GroupRequest::default() });
        run.exit(finished, 0);
        run.settle();
        run.api.pod(finished).stage = Stage::Succeeded;
        run.remove(lost);
        run.settle();
        run.api.add(new, "batch/v1 Job", &[]);
        run.containers.insert(new.into(), Container::default());
        assert_eq!(run.runs(), (2, 0), "{finished} {lost} {new}");
    }
}

#[test]
fn every_rank_that_is_not_always_restarted_is_told_that_a_stop_must_not_pass_for_its_end() {
    let needed = |run: Run| run.containers["train-1"].needed;
    assert!(needed(Run::job(2, json!({"successPolicy": {"rules": [{"succeededIndexes": "0"}]}}))));
    assert!(needed(Run::job(2, json!({}))) && !needed(Run::statefulset(2)));
}

#[test]
fn a_rank_that_has_finished_stays_and_starts_again_after_a_failure_or_a_loss() {
    let mut run = Run::job(3, json!({}));
    run.exit("train-0", 0);
    assert_eq!(run.waits_for("train-0"), "the program has finished, and other ranks have not");
    run.exit("train-1", 3);
    assert_eq!(run.runs(), (2, 1));

    run.exit("train-0", 0);
    run.settle();
    run.remove("train-0");
    run.restart_agents();
    run.add(0, "new");
    assert_eq!(run.runs(), (3, 1));
    ["new", "train-1", "train-2"].iter().for_each(|uid| run.exit(uid, 0));
    run.settle();
    assert_eq!((Vec::from_iter(run.exits.into_values()), run.started.len()), (vec![0; 3], 3));
}

#[test]
fn where_one_rank_can_end_the_job_it_exits_at_once_and_is_not_waited_for() {
    let mut run = Run::job(3, json!({"successPolicy": {"rules": [{"succeededIndexes": "0"}]}}));
    run.exit("train-0", 0);
    assert_eq!((run.runs(), run.exits["train-0"]), ((1, 0), 0));
    run.remove("train-0");
    run.restart_agents();
    assert_eq!(run.runs(), (1, 0));
    run.exit("train-1", 3);
    assert_eq!(run.runs(), (2, 1));
}

#[test]
fn a_launcher_without_a_rank_follows_its_workers_and_ends_alone() {
    let mut run = Run::new(super::frameworks::mpijob(false));
    assert_eq!(run.runs(), (1, 0));
    run.exit("launcher", 1);
    assert_eq!((run.runs(), run.cause().as_str()), ((2, 1), "pod launcher on node n1 exited with code 1"));
    run.exit("launcher", 0);
    assert_eq!((run.runs(), run.exits["launcher"]), ((2, 1), 0));
}

#[test]
fn an_agent_that_was_away_restarts_nothing_unless_the_pods_have_changed() {
    let mut run = Run::statefulset(2);
    run.restart_agents();
    run.api.slices = Some(Vec::new());
    assert_eq!(run.runs(), (1, 0));
    run.api.slices = None;
    run.restart_agents();
    run.remove("train-1");
    assert_eq!(run.waits_for("train-0"), "1 of 2; rank 1 without a pod");
    assert!(run.cause().ends_with("was away: 1 of 2; rank 1 without a pod"));
}

#[test]
fn a_group_outlasts_the_deletion_of_its_record() {
    let mut run = Run::statefulset(2);
    run.exit("train-0", 1);
    assert_eq!(run.runs(), (2, 1));
    run.record = None;
    run.settle();
    assert!(run.record.is_none() && run.containers.values().all(|it| it.report.program == Program::Running));
    run.remove("train-0");
    run.add(0, "new");
    assert_eq!(run.runs().0, 3);

    let mut run = Run::statefulset(2);
    run.record = None;
    run.containers.insert("train-0".into(), Container::default());
    assert_eq!(run.runs().0, 2);
}

#[test]
fn the_stored_formats_and_names_of_version_1_stay_as_they_are() {
    let cause = json!({"kind": "program", "message": "m", "code": 3, "at": "2026-01-02T03:04:05.678Z"});
    let group = json!({"version": 1, "generation": 2, "phase": "Running", "digest": "d", "remainingDigest": "r",
                       "exited": "0-2,7", "failures": 1, "cause": cause, "wasWhole": true});
    assert_eq!(json!(serde_json::from_value::<GroupRecord>(group.clone()).unwrap()), group);
    let member = json!({"version": 1, "uid": "u", "generation": 2, "digest": "d", "state": "Prepared"});
    assert_eq!(json!(serde_json::from_value::<MemberRecord>(member.clone()).unwrap()), member);
    let state = FakeApi::statefulset(1).group_state("train-0").unwrap();
    assert_eq!(state.spec.key(&state.layout).name, "train-27aeea7d4a61b46e");
}

proptest! {
    #[test]
    fn with_min_the_ranks_that_have_their_plane_run_again_whenever_it_came_and_went(
        events in prop::collection::vec((0..16u8, 0..3usize), 0..120),
        down in prop::option::of(0..3usize),
    ) {
        const UIDS: [&str; 3] = ["train-0", "train-1", "train-2"];
        let mut run = Run::statefulset(3);
        (run.max_restarts, run.api.request.min) = (u32::MAX, Some(2));
        for (event, rank) in events {
            let uid = UIDS[rank];
            match event {
                0 => run.exit(uid, 1),
                1 => run.cut_off.push(uid),
                2 => run.cut_off.retain(|other| *other != uid),
                3 => run.containers.get_mut(uid).unwrap().roster = None,
                _ => run.turn(uid),
            }
        }
        run.cut_off = Vec::from_iter(down.map(|rank| UIDS[rank]));
        run.runs();
    }

    /// [`Run::start`] checks that no new program meets an old one, and that a generation has one table.
    #[test]
    fn whatever_happens_in_whatever_order_all_ranks_run_again_together(
        events in prop::collection::vec((0..24u8, 0..3u32), 0..120),
    ) {
        let mut run = Run::statefulset(3);
        run.max_restarts = u32::MAX;
        let (mut uids, mut faults, mut crashes) = (["train-0", "train-1", "train-2"].map(String::from), 0, 0);
        for (nth, (event, rank)) in events.into_iter().enumerate() {
            let uid = uids[rank as usize].clone();
            match event {
                0 => run.exit(&uid, 1),
                1 => {
                    run.remove(&uid);
                    uids[rank as usize] = format!("new-{nth}");
                    run.add(rank, &uids[rank as usize]);
                }
                2 => drop(run.containers.insert(uid, Container::default())),
                3 => run.containers.get_mut(&uid).unwrap().roster = None,
                _ => run.turn(&uid),
            }
            (faults, crashes) = (faults + u32::from(event < 3), crashes + u32::from(event == 0));
        }
        let (generation, failures) = run.runs();
        prop_assert!(generation <= 1 + faults && failures <= crashes, "{generation} {failures}");
        prop_assert_eq!(run.record.unwrap().phase, Phase::Running);
    }
}
