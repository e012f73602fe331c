//! The cluster, first without Belay and then with it, and the loss of one of its nodes.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};

use crate::figures::seconds;
use crate::job::Job;
use crate::scenario::{self};
use lab::{Kind, Lab, Node, OUT_OF_SERVICE, eventually, is_tainted, items, secs};

/// How long stock Kubernetes gets to recover.
pub const CAP: Duration = secs(150);

pub struct Rig {
    pub lab: Lab,
    pub has_belay: bool,
    namespaces: Cell<usize>,
}

/// A node that has lost power, and has been tainted.
pub struct Loss<'a> {
    rig: &'a Rig,
    node: Arc<Node>,
    pub at: SystemTime,
    /// Only with Belay.
    pub proof: Option<SystemTime>,
    pub taint: SystemTime,
}

impl Rig {
    pub fn boot(with_pytorch: bool) -> Self {
        let lab = scenario::boot();
        if with_pytorch {
            lab.load_pytorch();
        }
        Self { lab, has_belay: false, namespaces: Cell::new(0) }
    }

    pub fn install_belay(&mut self) {
        self.lab.install(&scenario::CONFIG.replace("profile: fast", "profile: fast, repeatLimit: 0"));
        scenario::arm(&self.lab);
        self.await_full_guard();
        self.has_belay = true;
    }

    /// A new namespace for each run, so that no back-off is left over from the last.
    pub fn new_job(&self) -> Job<'_> {
        let name = format!("run{}", self.namespaces.replace(self.namespaces.get() + 1));
        Job { lab: &self.lab, namespace: self.lab.namespace(&name) }
    }

    /// Waits until the job works and its pods are Ready, and gives the node of this rank.
    pub fn node_of(&self, job: &Job, rank: usize) -> Arc<Node> {
        job.await_steps(UNIX_EPOCH);
        let pods = self.lab.list(Kind::POD, &job.namespace);
        let name = |pod: &Value| pod["metadata"]["name"].as_str().unwrap().to_owned();
        let pods: Vec<_> =
            pods.iter().map(|pod| self.lab.await_pod(&format!("{}/{}", job.namespace, name(pod)))).collect();
        self.lab.node(pods[rank]["spec"]["nodeName"].as_str().unwrap())
    }

    /// Waits until the cluster is at rest, and at any phase of the heartbeats and of the kubelets' polls.
    pub fn rest(&self) {
        std::thread::sleep(secs(2) + secs(1).mul_f64(fastrand::f64()));
    }

    pub fn cut_power(&self, node: Arc<Node>) -> Loss<'_> {
        self.rest();
        let (nodes, at) = (self.lab.watch(Kind::NODE, ""), SystemTime::now());
        let taint = std::thread::scope(|scope| {
            // It returns only once the kernel has cleared the node's processes away.
            scope.spawn(|| node.crash());
            if !self.has_belay {
                let taint = json!({"key": OUT_OF_SERVICE, "value": "nodeshutdown", "effect": "NoExecute"});
                self.lab.patch(Kind::NODE, node.name(), &json!({"spec": {"taints": [taint]}}));
            }
            eventually("the taint", secs(60), || nodes.first(is_tainted))
        });
        let proof = self.has_belay.then(|| {
            humantime::parse_rfc3339(self.lab.lease_record(node.name()).unwrap()["fence"]["at"].as_str().unwrap())
                .unwrap()
        });
        Loss { rig: self, node, at, proof, taint }
    }

    /// Waits for what follows a fault at `since`. Only stock Kubernetes may fail to get there.
    #[track_caller]
    pub fn within_cap<T>(&self, since: SystemTime, check: impl Fn() -> Option<T>) -> Option<T> {
        let is_late = || !self.has_belay && SystemTime::now() > since + CAP;
        eventually("the recovery", CAP * 2, || check().map(Some).or_else(|| is_late().then_some(None)))
    }

    /// Deletes the jobs, and waits until their pods have gone.
    pub fn remove(&self, jobs: &[&Job]) {
        for job in jobs {
            self.lab.kubectl(&["delete", "-n", &job.namespace, "--all", "--wait=false", "sts,job,rs,pod"]).ok();
        }
        eventually("the pods go", secs(180), || {
            jobs.iter().all(|it| self.lab.list(Kind::POD, &it.namespace).is_empty())
        });
    }

    /// Waits until each node is armed in its present boot, and guarded by both others.
    fn await_full_guard(&self) {
        for node in self.lab.nodes() {
            eventually(&format!("{} is armed", node.name()), secs(180), || {
                let record = self.lab.lease_record(node.name()).unwrap_or_default();
                let armed = record["state"] == "Armed" && record["bootID"] == *node.boot_id();
                if armed && items(&record["guardians"]).len() == 2 { Ok(()) } else { Err(record) }
            });
        }
    }
}

impl Loss<'_> {
    /// Boots the node, and waits until it can take pods and be lost again.
    pub fn mend(&self) {
        let (lab, name) = (&self.rig.lab, self.node.name());
        self.node.boot();
        if self.rig.has_belay {
            self.rig.await_full_guard();
        } else {
            lab.kubectl(&["taint", "node", name, &format!("{OUT_OF_SERVICE}-")]).ok();
        }
        lab.await_ready(name);
        eventually("the taints go", secs(60), || {
            items(&lab.get(Kind::NODE, name).unwrap()["spec"]["taints"]).is_empty()
        });
    }
}

/// The seconds from `start` to an `end` that may never have come.
pub fn until(start: SystemTime, end: Option<SystemTime>) -> f64 {
    end.map_or(f64::INFINITY, |end| seconds(start, end))
}
