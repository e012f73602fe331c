//! Workloads under `belay run` whose programs say when they start, and exit when a test tells them to.

use std::ops::Deref;

use serde_json::{Value, json};

use crate::workload::{Tenant, example};
use lab::{Kind, Lab, Run, eventually, items, secs, static_binary};

/// It finds its exit code in the file `exit`.
pub const PROGRAM: &str = r#"echo "start $BELAY_GENERATION $BELAY_DIGEST $MASTER_ADDR"; cd /etc/peers
until [ -s exit ]; do sleep 0.2; done; code=$(cat exit); rm exit; exit $code"#;

/// The group `train` in a namespace of its own.
pub struct Ranks<'a>(pub Tenant<'a>);

impl<'a> Deref for Ranks<'a> {
    type Target = Tenant<'a>;

    fn deref(&self) -> &Tenant<'a> {
        &self.0
    }
}

/// An example as a user would have it: without Belay, with a read-only root, and running `script`. A Job has no Service.
pub fn plain(name: &str, script: &str) -> Vec<Value> {
    let [service, mut workload] = example(name).try_into().unwrap();
    let pod = workload["spec"]["template"]["spec"].as_object_mut().unwrap();
    pod.retain(|key, _| !["initContainers", "volumes", "subdomain"].contains(&key.as_str()));
    let main = &mut pod["containers"][0];
    (main["command"], main["volumeMounts"]) = (json!(["sh", "-c", script]), Value::Null);
    main["securityContext"]["readOnlyRootFilesystem"] = true.into();
    if name == "job" { vec![workload] } else { vec![workload, service] }
}

impl<'a> Ranks<'a> {
    /// Applies `objects` through `belay inject --run` with these flags.
    pub fn start(lab: &'a Lab, namespace: &str, flags: &str, objects: &[Value]) -> Self {
        let tenant = Tenant::new(lab, namespace);
        let manifest = objects.iter().rev().map(Value::to_string).collect::<Vec<_>>().join("\n---\n");
        let mut inject = std::process::Command::new(static_binary("belay"));
        let inject = inject.env_clear().args(["inject", "--run", "-f", "-"]).args(flags.split_whitespace());
        lab.apply(namespace, &inject.feed(&manifest).ok());
        Self(tenant)
    }

    /// The pods that have neither ended nor been deleted, by rank.
    pub fn pods(&self) -> Vec<Value> {
        let mut pods = self.lab.list(Kind::POD, &self.namespace);
        pods.retain(|pod| pod["metadata"]["deletionTimestamp"].is_null() && pod["status"]["phase"] != "Failed");
        pods.sort_by_key(name);
        pods
    }

    /// What the pod has printed, and no earlier pod of its name.
    pub fn output(&self, pod: &Value) -> String {
        let Some(node) = pod["spec"]["nodeName"].as_str() else { return String::new() };
        let folder = format!("{}_{}_{}", self.namespace, name(pod), pod["metadata"]["uid"].as_str().unwrap());
        self.lab.node(node).logs(&folder, "main")
    }

    /// Waits until `size` programs have started this generation with one table, and no later one. Gives their pods.
    #[track_caller]
    pub fn run(&self, generation: u32, size: usize) -> Vec<Value> {
        eventually(&format!("{size} ranks start generation {generation}"), secs(180), || {
            let pods = self.pods();
            let logs: Vec<_> = pods.iter().map(|pod| self.output(pod)).collect();
            let starts: Vec<_> = logs.iter().filter_map(|log| last_start(log)).collect();
            let start = format!("start {generation} ");
            let times = |log: &String| log.lines().filter(|line| line.starts_with(&start)).count();
            assert!(logs.iter().all(|log| times(log) <= 1), "a program has started twice: {logs:#?}");
            let agree = starts.iter().all(|line| *line == starts[0] && line.starts_with(&start));
            if agree && starts.len() == size && pods.len() == size { Ok(pods) } else { Err(logs.join("\n")) }
        })
    }

    /// Makes the pod's program exit.
    pub fn exit(&self, pod: &Value, code: u8) {
        std::fs::write(self.folder(&name(pod)).unwrap().join("exit"), code.to_string()).unwrap();
    }

    /// Waits until each of `pods` has printed `text`.
    #[track_caller]
    pub fn all_say(&self, pods: &[Value], text: &str) {
        for pod in pods {
            eventually(&format!("{} says {text:?}", name(pod)), secs(180), || {
                let log = self.output(pod);
                if log.contains(text) { Ok(()) } else { Err(log) }
            });
        }
    }

    /// Checks that these pods are the same ones still, in the same containers.
    #[track_caller]
    pub fn kept<'p>(&self, pods: impl IntoIterator<Item = &'p Value>) {
        for pod in pods {
            let now = self.pod(&name(pod));
            assert_eq!(now["metadata"]["uid"], pod["metadata"]["uid"]);
            assert!(items(&now["status"]["containerStatuses"]).iter().all(|it| it["restartCount"] == 0), "{now}");
        }
    }

    /// Waits until the Job has this condition.
    #[track_caller]
    pub fn job_ends(&self, condition: &str) {
        eventually(&format!("the Job is {condition}"), secs(180), || {
            let job = self.lab.get(Kind::JOB, &self.at("train")).unwrap();
            lab::condition(&job, condition).map(drop).ok_or(job["status"].to_string())
        });
    }
}

/// The line with which [`PROGRAM`] last started.
pub fn last_start(log: &str) -> Option<&str> {
    log.lines().rfind(|line| line.starts_with("start "))
}

pub fn name(pod: &Value) -> String {
    pod["metadata"]["name"].as_str().unwrap().into()
}

/// How a cause names the pod of this rank.
pub fn called(rank: usize, pods: &[Value]) -> String {
    format!("rank {rank} (pod {} on node {})", name(&pods[rank]), pods[rank]["spec"]["nodeName"].as_str().unwrap())
}
