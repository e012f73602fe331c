//! Group, rank, size and attempt in each framework, and from flags.

use super::*;

const INDEX: &str = "batch.kubernetes.io/job-completion-index";

#[test]
fn a_statefulset_counts_from_its_first_ordinal_and_leaves_out_other_owners() {
    let mut world = World::new(json!({"replicas": 2, "ordinals": {"start": 7}, "podManagementPolicy": "Parallel"}));
    world.replica(8, "b");
    world.replica(7, "a");
    world.replica(9, "scaled-away");
    world.replica(7, "stranger").controller.as_mut().unwrap().uid = "another".into();
    assert_eq!(world.passes("b"), ["a", "b"]);
    assert_eq!(world.waits("scaled-away"), "StatefulSet train has no rank for this pod");
    world.request.size = Some(1);
    assert_eq!(world.passes("a"), ["a"]);
    world.refuses("b", &["no rank below --size 1"]);
    world.pod("a").labels.remove("apps.kubernetes.io/pod-index");
    world.refuses("a", &["lacks the index labels of StatefulSet train", "--rank-label"]);
}

#[test]
fn ordered_ready_is_refused_unless_the_later_pods_exist_or_are_not_needed() {
    let mut world = World::statefulset(3);
    world.owner["spec"]["podManagementPolicy"] = "OrderedReady".into();
    assert_eq!(world.passes("train-0").len(), 3);
    world.remove("train-2");
    world.refuses("train-0", &["can never open: rank 2 cannot start", "podManagementPolicy: Parallel", "--min"]);
    world.request.min = Some(2);
    assert_eq!(world.passes("train-1").len(), 2);
    world.remove("train-1");
    world.refuses("train-0", &["ranks 1-2"]);
    (world.request.min, world.request.no_barrier) = (None, true);
    assert_eq!(world.passes("train-0"), ["train-0"]);
}

#[test]
fn an_indexed_job_needs_all_its_completions_at_once_and_says_when_it_is_suspended() {
    let mut world = World::new(json!({"completions": 3, "parallelism": 2}));
    world.add("b", "batch/v1 Job", &[(INDEX, "1")]);
    world.add("a", "batch/v1 Job", &[(INDEX, "0")]);
    world.refuses("a", &["rank 2", "parallelism is less than completions"]);
    world.owner["spec"] = json!({"completions": 3, "parallelism": 3, "suspend": true});
    assert_eq!(world.waits("a"), "2 of 3; Job train is suspended; rank 2 without a pod");
    world.add("c", "batch/v1 Job", &[(INDEX, "2")]);
    assert_eq!(world.passes("c"), ["a", "b", "c"]);
}

fn jobset() -> World {
    let job = |name, replicas, pods| json!({"name": name, "replicas": replicas, "template": {"spec": {"completions": pods, "parallelism": pods}}});
    World::new(json!({"replicatedJobs": [job("driver", 1, 1), job("workers", 2, 2)]}))
}

/// A pod's name is its replicated job, its Job's index, its own index and its attempt.
fn add_to_jobset(world: &mut World, names: &[&str]) {
    for name in names {
        let [task, job, index, attempt] = name.split('-').collect::<Vec<_>>().try_into().unwrap();
        let labels = [
            ("jobset.sigs.k8s.io/jobset-name", "train"),
            ("jobset.sigs.k8s.io/replicatedjob-name", task),
            ("jobset.sigs.k8s.io/job-index", job),
            ("jobset.sigs.k8s.io/restart-attempt", attempt),
            (INDEX, index),
        ];
        world.add(name, "batch/v1 Job", &labels);
    }
}

const JOBSET: [&str; 5] = ["driver-0-0-1", "workers-0-0-1", "workers-0-1-1", "workers-1-0-1", "workers-1-1-1"];

#[test]
fn a_jobset_counts_pods_across_its_jobs_and_never_an_earlier_attempts() {
    let mut world = jobset();
    add_to_jobset(&mut world, &JOBSET[..4]);
    add_to_jobset(&mut world, &["workers-1-1-0", "driver-0-0-0"]);
    assert_eq!(world.waits(JOBSET[0]), "4 of 5; rank 4 without a pod");
    add_to_jobset(&mut world, &JOBSET[4..]);
    assert_eq!(world.passes(JOBSET[3]), JOBSET);
    assert_eq!(world.table(JOBSET[3]).rank, Some(3));

    world.request.selector = Some(format!("{INDEX}=0"));
    world.refuses(JOBSET[0], &["Pass --size"]);
    world.request.size = Some(3);
    assert_eq!(world.passes(JOBSET[0]), [JOBSET[0], JOBSET[1], JOBSET[3]]);
}

#[test]
fn the_pods_of_a_job_that_its_jobset_restarted_alone_are_no_peers() {
    let mut world = jobset();
    add_to_jobset(&mut world, &JOBSET);
    world.owner["status"] = json!({"replicatedJobsStatus": [{"name": "workers", "jobRestarts": [0, 1]}]});
    world.pod(JOBSET[4]).labels.insert("jobset.sigs.k8s.io/job-restart-attempt".into(), "1".into());
    assert_eq!(world.waits(JOBSET[0]), "4 of 5; rank 3 without a pod");
    assert_eq!(world.waits(JOBSET[3]), "this pod is not of the present attempt of JobSet train");
    (world.request.selector, world.request.min) = (Some("app".into()), Some(1));
    assert_eq!(world.passes(JOBSET[0]), [JOBSET[0], JOBSET[1], JOBSET[2], JOBSET[4]]);
    assert!(world.table(JOBSET[0]).tasks.is_empty());
}

#[test]
fn in_order_and_depends_on_are_refused_with_a_selector_that_works() {
    let (mut in_order, mut depends) = (jobset(), jobset());
    in_order.owner["spec"]["startupPolicy"] = json!({"startupPolicyOrder": "InOrder"});
    depends.owner["spec"]["replicatedJobs"][1]["dependsOn"] = json!([{"name": "driver", "status": "Ready"}]);
    for (mut world, cause) in [(in_order, "InOrder"), (depends, "dependsOn")] {
        add_to_jobset(&mut world, &JOBSET[..1]);
        let selector = "jobset.sigs.k8s.io/replicatedjob-name=driver";
        world.refuses(JOBSET[0], &["ranks 1-4", cause, selector]);
        world.request.selector = Some(selector.into());
        assert_eq!(world.passes(JOBSET[0]), JOBSET[..1]);
        add_to_jobset(&mut world, &JOBSET[1..]);
        world.request.selector = Some(selector.replace('=', "!="));
        assert_eq!(world.passes(JOBSET[1]), JOBSET[1..]);
        world.request.selector = None;
        assert_eq!(world.passes(JOBSET[1]), JOBSET);
    }
}

#[test]
fn a_job_that_must_complete_first_is_no_part_of_the_group() {
    let mut world = jobset();
    world.owner["spec"]["replicatedJobs"][1]["dependsOn"] = json!([{"name": "driver", "status": "Complete"}]);
    add_to_jobset(&mut world, &JOBSET[..1]);
    world.refuses(JOBSET[0], &["dependsOn"]);
    world.pod(JOBSET[0]).stage = Stage::Succeeded;
    add_to_jobset(&mut world, &JOBSET[1..]);
    assert_eq!(world.passes(JOBSET[1]), JOBSET[1..]);
}

pub fn volcano() -> World {
    let mut world =
        World::new(json!({"tasks": [{"name": "ps", "replicas": 1}, {"name": "gpu-worker", "replicas": 2}]}));
    for (task, index) in [("gpu-worker", "1"), ("gpu-worker", "0"), ("ps", "0")] {
        let labels = [("volcano.sh/task-spec", task), ("volcano.sh/task-index", index)];
        let pod = world.add(&format!("{task}-{index}"), "batch.volcano.sh/v1alpha1 Job", &labels);
        pod.annotations.insert("volcano.sh/job-version".into(), "2".into());
    }
    world
}

#[test]
fn volcano_ranks_run_through_the_tasks_of_one_version_whatever_the_retry_count() {
    let mut world = volcano();
    world.pod("gpu-worker-1").annotations.insert("volcano.sh/job-retry-count".into(), "1".into());
    world.pod("gpu-worker-1").labels.remove("volcano.sh/task-index");
    assert_eq!(world.passes("ps-0"), ["ps-0", "gpu-worker-0", "gpu-worker-1"]);
    world.pod("gpu-worker-0").annotations.insert("volcano.sh/job-version".into(), "1".into());
    assert_eq!(world.waits("ps-0"), "2 of 3; rank 1 without a pod");
}

#[test]
fn a_volcano_task_is_held_by_what_it_depends_on_unless_another_task_will_do() {
    let mut world = volcano();
    world.remove("ps-0");
    world.owner["spec"]["tasks"][0]["dependsOn"] = json!({"name": ["gpu-worker", "other"], "iteration": "all"});
    world.refuses("gpu-worker-0", &["rank 0", "dependsOn", "--selector volcano.sh/task-spec=gpu-worker"]);
    world.owner["spec"]["tasks"][0]["dependsOn"]["iteration"] = "any".into();
    assert_eq!(world.waits("gpu-worker-0"), "2 of 3; rank 0 without a pod");
}

#[test]
fn a_job_with_too_many_tasks_is_refused_though_they_have_no_pods() {
    let mut world = volcano();
    world.owner["spec"]["tasks"].as_array_mut().unwrap().resize(256, json!({"name": "idle", "replicas": 0}));
    assert_eq!(world.passes("ps-0").len(), 3);
    let mut depends = world.clone();
    depends.owner["spec"]["tasks"][0]["dependsOn"] = json!({"name": vec!["idle"; 257]});
    depends.refuses("ps-0", &["at most 256 tasks"]);
    world.owner["spec"]["tasks"].as_array_mut().unwrap().push(json!({}));
    world.refuses("ps-0", &["at most 256 tasks"]);
}

#[test]
fn a_group_is_outdated_once_another_owner_adopts_the_caller() {
    let mut world = World::statefulset(1);
    let spec = world.group_state("train-0").unwrap().spec;
    let pod = world.pod("train-0");
    assert!(!spec.is_outdated_for(pod));
    pod.controller.as_mut().unwrap().uid = "new".into();
    assert!(spec.is_outdated_for(pod));
    pod.controller = None;
    assert!(!spec.is_outdated_for(pod));
}

fn add_to_lws(world: &mut World, uid: &str, group: &str, index: &str, owner: &str) {
    let key = |name: &str| format!("leaderworkerset.sigs.k8s.io/{name}");
    let pod = world.add(uid, "apps/v1 StatefulSet", &[("apps.kubernetes.io/pod-index", "9")]);
    let labels = [("name", "serve"), ("group-index", group), ("worker-index", index), ("group-key", "same")];
    pod.labels.extend(labels.map(|(name, value)| (key(name), value.into())));
    pod.annotations.insert(key("size"), "2".into());
    pod.controller.as_mut().unwrap().uid = owner.into();
    pod.name = format!("serve-{group}");
    if index != "0" {
        pod.annotations.insert(key("leader-name"), pod.name.clone());
        pod.name += &format!("-{index}");
    }
}

/// The workers' StatefulSet, owned by the leader pod with this UID.
fn lws_workers(uid: &str, leader: &str) -> Option<Owner> {
    let controller = Some(Controller { uid: leader.into(), ..Controller::default() });
    Some(Owner { uid: uid.into(), controller, body: Value::Null })
}

#[test]
fn an_lws_group_is_one_leader_pod_and_the_workers_that_it_owns() {
    let mut world = World::new(json!({"startupPolicy": "LeaderCreated", "leaderWorkerTemplate": {"size": 5}}));
    add_to_lws(&mut world, "other-leader", "0", "0", "leaders");
    add_to_lws(&mut world, "leader", "1", "0", "leaders");
    add_to_lws(&mut world, "worker", "1", "1", "workers");
    world.subgroup_owner = lws_workers("workers", "leader");
    assert_eq!(world.passes("worker"), ["leader", "worker"]);
    assert_eq!(world.table("leader").group, "ml/train/1");

    world.remove("leader");
    add_to_lws(&mut world, "new-leader", "1", "0", "leaders");
    assert_eq!(world.waits("new-leader"), "1 of 2; rank 1 without a pod");
    world.subgroup_owner = lws_workers("new-workers", "new-leader");
    assert!(world.waits("worker").contains("not of the present attempt"));
    world.owner["spec"]["startupPolicy"] = "LeaderReady".into();
    world.refuses("new-leader", &["LeaderReady", "LeaderCreated"]);
    add_to_lws(&mut world, "new-worker", "1", "1", "new-workers");
    assert_eq!(world.passes("new-leader"), ["new-leader", "new-worker"]);

    let index = "leaderworkerset.sigs.k8s.io/worker-index";
    (world.request.selector, world.request.size) = (Some(format!("{index}!=0")), Some(1));
    assert_eq!(world.passes("new-worker"), ["new-worker"]);
    world.remove("other-leader");
    (world.request.selector, world.request.rank_label, world.request.size) = (None, Some(index.into()), Some(2));
    assert_eq!(world.passes("new-leader"), ["new-leader", "new-worker"]);
    world.remove("new-worker");
    world.subgroup_owner = lws_workers("workers", "leader");
    assert_eq!(world.waits("new-leader"), "1 of 2; rank 1 without a pod");
}

pub fn mpijob(inside: bool) -> World {
    let replicas = json!({"Launcher": {"replicas": 1}, "Worker": {"replicas": 2}});
    let mut world =
        World::new(json!({"runLauncherAsWorker": inside, "slotsPerWorker": 4, "mpiReplicaSpecs": replicas}));
    for (name, role, index) in [("w1", "worker", 1), ("w0", "worker", 0), ("launcher", "launcher", 0)] {
        let pod = world.add(name, if role == "worker" { "kubeflow.org/v2beta1 MPIJob" } else { "batch/v1 Job" }, &[]);
        let index = (index + u32::from(inside)).to_string();
        let labels = [("operator-name", "mpi-operator"), ("job-name", "train"), ("job-role", role)];
        let labels = labels.into_iter().chain((role == "worker").then_some(("replica-index", index.as_str())));
        pod.labels.extend(labels.map(|(key, value)| (format!("training.kubeflow.org/{key}"), value.into())));
    }
    world
}

#[test]
fn an_mpi_launcher_outside_the_group_waits_for_workers_that_do_not_wait_for_it() {
    let mut world = mpijob(false);
    world.owner["spec"]["launcherCreationPolicy"] = "WaitForWorkersReady".into();
    assert_eq!(world.table("launcher").rank, None);
    assert_eq!(world.table("launcher").digest, world.table("w0").digest);
    assert_eq!(world.quorum("launcher").sample().len(), 2);
    world.remove("launcher");
    assert_eq!(world.passes("w1"), ["w0", "w1"]);
}

#[test]
fn an_mpi_launcher_inside_the_group_is_rank_0() {
    let mut world = mpijob(true);
    assert_eq!(world.passes("w1"), ["launcher", "w0", "w1"]);
    world.remove("launcher");
    assert_eq!(world.waits("w1"), "2 of 3; rank 0 without a pod");
    world.owner["spec"]["launcherCreationPolicy"] = "WaitForWorkersReady".into();
    world.refuses("w1", &["WaitForWorkersReady", "AtStartup"]);
}

#[test]
fn flags_cover_pods_of_no_framework() {
    let mut world = World::new(Value::Null);
    for (name, rank) in [("web-10", "0"), ("web-9", "2"), ("api", "1")] {
        world.add(name, "apps/v1 ReplicaSet", &[("rank", rank)]);
    }
    world.refuses("api", &["Pass --size"]);
    world.request.size = Some(2);
    assert!(world.waits("api").contains("3 pods match, which is more than --size"));
    world.request.size = Some(3);
    assert_eq!(world.passes("api"), ["api", "web-9", "web-10"]);
    world.release("api");
    world.pod("api").stage = Stage::Succeeded;
    assert_eq!(world.passes("web-9"), ["api", "web-9", "web-10"]);

    world.pod("api").stage = Stage::Scheduled;
    world.request.rank_label = Some("rank".into());
    assert_eq!(world.passes("api"), ["web-10", "api", "web-9"]);
    world.request.rank_label = Some("app".into());
    world.refuses("api", &["label app is missing or not a number"]);
    world.request.selector = Some("rank=0".into());
    world.refuses("api", &["--selector rank=0 does not select pod api"]);
    world.pod("api").labels.clear();
    world.refuses("api", &["Service ml/train does not select pod api"]);
}
