//! One run of each fault, and the times that it gives.

use std::time::SystemTime;

use serde_json::{Value, json};

use super::Times;
use super::rig::{Loss, Rig, until};
use super::workloads;
use crate::job::{Job, RANKS, Resumed};
use lab::pytorch::Workload;
use lab::{Kind, Signal, Watch, condition, eventually, is_ready, items, secs};

pub const CROWD: usize = 60;
/// The times that the drawing shows.
pub const HEADLINE: [&str; 4] = [
    "Power loss until the proof",
    "Power loss until the rank has a new pod",
    "Power loss until all programs have started",
    "Power loss until the next step",
];

pub fn crash(rig: &Rig, run: usize) -> Times {
    let job = workloads::counter(rig, Workload::StatefulSet);
    let is_program = |words: &[&str]| matches!(words, ["sh", "-c", script] if script.contains("/checkpoints"));
    let program = rig.node_of(&job, run % RANKS).host().processes(is_program);
    rig.rest();
    let at = SystemTime::now();
    program.iter().for_each(|process| process.signal(Signal::SIGKILL));
    let resumed = rig.within_cap(at, || job.resumed(at));
    rig.remove(&[&job]);
    vec![
        ("Crash until all programs have started".into(), until(at, resumed.map(|it| it.started))),
        ("Crash until the next step".into(), until(at, resumed.map(|it| it.stepped))),
    ]
}

/// The node holds rank 0 of the StatefulSet in one run, and rank 0 of the Job in the next.
pub fn node(rig: &Rig, run: usize) -> Times {
    let jobs = [Workload::StatefulSet, Workload::Job].map(|kind| workloads::counter(rig, kind));
    let nodes = jobs.each_ref().map(|job| rig.node_of(job, 0));
    let replacements = jobs.each_ref().map(Replacement::watch);
    let loss = rig.cut_power(nodes[run % 2].clone());
    let resumed = jobs.each_ref().map(|job| rig.within_cap(loss.at, || job.resumed(loss.at)));

    let mut times = vec![("Power loss until the taint".into(), until(loss.at, Some(loss.taint)))];
    for ((kind, replacement), resumed) in ["StatefulSet", "Job"].iter().zip(replacements).zip(resumed) {
        let stages = replacement.stages(resumed).into_iter();
        times.extend(stages.map(|(what, at)| (format!("{kind}: taint until {what}"), until(loss.taint, at))));
    }
    loss.mend();
    rig.remove(&jobs.each_ref());
    times
}

pub fn crowded(rig: &Rig, run: usize) -> Times {
    let (lab, job) = (&rig.lab, workloads::counter(rig, Workload::StatefulSet));
    let node = rig.node_of(&job, run % RANKS);
    // Apart, because the API server ends a watch that falls behind, as one on the whole crowd would.
    let others @ [watched, rest] = &[rig.new_job(), rig.new_job()];
    for (pods, manifest) in others.iter().zip(workloads::crowd(node.name(), CROWD)) {
        lab.apply(&pods.namespace, &manifest);
    }
    eventually("the other pods run", secs(300), || {
        std::thread::sleep(secs(1));
        others.iter().flat_map(|it| lab.list(Kind::POD, &it.namespace)).filter(is_ready).count() == CROWD
    });
    let (replacement, pods) = (Replacement::watch(&job), lab.watch(Kind::POD, &watched.namespace));
    let loss = rig.cut_power(node);
    let resumed = rig.within_cap(loss.at, || job.resumed(loss.at));

    let first = |app: &str, wanted: fn(&Value) -> bool| {
        rig.within_cap(loss.at, || pods.first(|pod| pod["metadata"]["labels"]["app"] == app && wanted(pod)))
    };
    let is_unready = |pod: &Value| condition(pod, "Ready").is_some_and(|ready| ready["status"] == "False");
    let has_failed = |pod: &Value| pod["status"]["phase"] == "Failed" && condition(pod, "DisruptionTarget").is_some();
    let stages = replacement.stages(resumed);
    let events = [
        ("the StatefulSet has a new pod", stages[0].1),
        ("a Job's pod has failed, with `DisruptionTarget`", first("job", has_failed)),
        ("a pod that tolerates the taint is unready", first("tolerant", is_unready)),
        ("a pod with a finalizer is unready", first("held", is_unready)),
    ];
    let mut times = from_the_loss(&loss, stages[0].1, resumed);
    times.extend(
        events.iter().chain(&stages[1..]).map(|(what, at)| (format!("Taint until {what}"), until(loss.taint, *at))),
    );
    if let Some(proof) = loss.proof {
        times.extend(events.map(|(what, at)| (format!("Proof until {what}"), until(proof, at))));
    }

    lab.patch(Kind::POD, &format!("{}/held", watched.namespace), &json!({"metadata": {"finalizers": null}}));
    // Before the node is back, or it would start them all again.
    lab.delete(Kind::JOB, &format!("{}/job", watched.namespace));
    lab.kubectl(&["delete", "-n", &rest.namespace, "rs/crowd"]).ok();
    loss.mend();
    rig.remove(&[&job, watched, rest]);
    times
}

/// Stock Kubernetes never loses rank 0, whose new address torchrun could not learn from the shared volume.
pub fn pytorch(rig: &Rig, run: usize) -> Times {
    let job = workloads::pytorch(rig);
    let node = rig.node_of(&job, if rig.has_belay { run % RANKS } else { 1 });
    let replacement = Replacement::watch(&job);
    let loss = rig.cut_power(node);
    let resumed = rig.within_cap(loss.at, || job.resumed(loss.at));

    let mut times = from_the_loss(&loss, replacement.stages(resumed)[0].1, resumed);
    let own_start = resumed.map_or(f64::INFINITY, |it| until(it.started, Some(it.stepped)));
    times.push(("PyTorch's own start".into(), own_start));
    let rest = |proof| ("Proof until all programs have started".into(), until(proof, resumed.map(|it| it.started)));
    times.extend(loss.proof.map(rest));
    // So that the node does not boot beside a job that takes both cores.
    rig.lab.delete(Kind::STATEFUL_SET, &format!("{}/train", job.namespace));
    loss.mend();
    rig.remove(&[&job]);
    times
}

fn from_the_loss(loss: &Loss, replaced: Option<SystemTime>, resumed: Option<Resumed>) -> Times {
    let moments = [loss.proof, replaced, resumed.map(|it| it.started), resumed.map(|it| it.stepped)];
    let times = HEADLINE.iter().zip(moments).map(|(name, at)| (name.to_string(), until(loss.at, at)));
    times.skip(loss.proof.is_none().into()).collect()
}

/// Follows the pod that takes the place of a lost one.
struct Replacement<'a> {
    job: &'a Job<'a>,
    old: Vec<Value>,
    pods: Watch,
}

impl<'a> Replacement<'a> {
    fn watch(job: &'a Job) -> Self {
        let old = job.lab.list(Kind::POD, &job.namespace).into_iter().map(|mut pod| pod["metadata"]["uid"].take());
        Self { job, old: old.collect(), pods: job.lab.watch(Kind::POD, &job.namespace) }
    }

    /// When it reached each stage, of which the first is its creation.
    fn stages(&self, resumed: Option<Resumed>) -> Vec<(&'static str, Option<SystemTime>)> {
        let (lab, namespace) = (self.job.lab, &self.job.namespace);
        let is_new = |pod: &Value| !self.old.contains(&pod["metadata"]["uid"]);
        let reached = |wanted: fn(&Value) -> bool| self.pods.first(|pod| is_new(pod) && wanted(pod));
        // Without Belay, a program can run before its pod's status says so.
        let has_address = |pod: &Value| !items(&pod["status"]["podIPs"]).is_empty();
        let published = resumed.map(|_| eventually("the new pod's address", secs(30), || reached(has_address)));
        let first_line = lab.list(Kind::POD, namespace).into_iter().find(is_new).and_then(|pod| {
            let [name, uid] = ["name", "uid"].map(|key| pod["metadata"][key].as_str().unwrap());
            let lines =
                lab.node(pod["spec"]["nodeName"].as_str()?).timed_logs(&format!("{namespace}_{name}_{uid}"), "main");
            Some(lines.first()?.0)
        });
        vec![
            ("the new pod is created", reached(|_| true)),
            ("it is scheduled", reached(|pod| pod["spec"]["nodeName"].is_string())),
            ("its container runs", first_line),
            ("its address is published", published),
            ("all programs have started", resumed.map(|it| it.started)),
        ]
    }
}
