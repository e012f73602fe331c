//! A cluster with `belay power`, in which every node has a BMC and has opted in.

use std::ops::Deref;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::fencing::rig::{CONFIG, Rig, start_witnesses, text};
use lab::power::{POWER_NAMESPACE, PowerCommand, power_template};
use lab::{BUSYBOX, Kind, Lab, NodeSpec, Process, Spec, WITNESS, Watchdog, eventually, holds_for, items, secs};

/// The taint that keeps new pods off a node while a Job may switch it off.
pub const HOLD: &str = "power.belay.dev/fencing";
/// Longer than the controller takes to switch off a node that its guardians saw go.
pub const PAST_A_FENCE: Duration = secs(25);

/// One test's turn on such a cluster. It starts with the example's template, and with no other setting.
pub struct Power {
    rig: Rig,
    earlier_jobs: Vec<Value>,
}

/// `n1` and `n2` arm, and run the controller. `n3` has no watchdog. Tests that give the same name take turns.
pub fn without_watchdog(name: &str) -> Power {
    with_n3(name, NodeSpec::default().watchdog(Watchdog::Missing))
}

/// The same, but `n3` is a virtual machine with a watchdog.
pub fn with_virtual_machine() -> Power {
    with_n3("power-vm", NodeSpec::default().virtual_machine())
}

fn with_n3(name: &str, n3: NodeSpec) -> Power {
    let host = NodeSpec::default().hosts_power();
    let power = Power::new(Spec::new(name).node(1, host.clone()).node(2, host).node(3, n3));
    ["n1", "n2"].iter().for_each(|name| power.await_armed(name));
    power.await_unarmed("n3", "PowerOnly");
    power
}

impl Deref for Power {
    type Target = Rig;

    fn deref(&self) -> &Rig {
        &self.rig
    }
}

impl Power {
    pub fn new(spec: Spec) -> Self {
        let setup = |lab: &Lab| {
            start_witnesses(lab);
            lab.add_bmcs();
            lab.install_power();
            lab.apply_power_template(POWER_NAMESPACE);
        };
        let mut power = Self { rig: Rig::new(spec.install(CONFIG).setup(setup)), earlier_jobs: Vec::new() };
        power.change_template(|_| {});
        let unset = json!({"fencing/mode": null, "fencing/timeout": null, "fencing/template": null});
        for name in power.names() {
            power.patch(Kind::NODE, &name, &json!({"metadata": {"annotations": unset}}));
            power.enable_power(&name);
        }
        power.settle();
        power.earlier_jobs = power.jobs().iter().map(|job| job["metadata"]["uid"].clone()).collect();
        power
    }

    /// Waits until every node is covered, witnessed and guarded, and the leader has seen it renew.
    #[track_caller]
    pub fn settle(&self) {
        self.await_power_replicas();
        self.power_leader();
        let (names, start) = (self.names(), SystemTime::now());
        let renewal = |name: &String| self.get(Kind::LEASE, &format!("kube-node-lease/{name}")).unwrap()["spec"].take();
        let renewals = Vec::from_iter(names.iter().map(renewal));
        for (name, before) in names.iter().zip(renewals) {
            self.await_back(name);
            eventually(&format!("{name} has guardians"), secs(120), || {
                items(&self.record(name)["guardians"]).len() >= 2
            });
            self.await_witness(name, start);
            eventually(&format!("the kubelet on {name} renews its Lease"), secs(60), || renewal(name) != before);
        }
    }

    /// Waits until the node is covered, and bears no trace of a fence.
    #[track_caller]
    pub fn await_back(&self, name: &str) {
        eventually(&format!("{name} is covered, and has no taint and no fencing/state"), secs(120), || {
            let (status, state, taints) = (self.power_status(name), self.state(name), self.taints(name));
            let covered = status.is_object() && status["problem"].is_null() && status["fence"].is_null();
            let untainted = taints.iter().all(|taint| taint.starts_with("example.com/"));
            if covered && state.is_empty() && untainted { Ok(()) } else { Err((status.to_string(), state, taints)) }
        });
    }

    /// Heals a node that is off, switches it on, and waits until it is back.
    #[track_caller]
    pub fn switch_on(&self, name: &str) {
        assert!(!self.node(name).is_on(), "{name} is on");
        self.bring_back(name);
        self.await_ready(name);
        self.await_back(name);
    }

    /// Replaces the template with what `change` makes of the example.
    pub fn change_template(&self, change: impl FnOnce(&mut Value)) {
        let mut template = power_template();
        change(&mut template);
        self.put_template(&template);
    }

    pub fn put_template(&self, template: &Value) {
        let name = format!("{POWER_NAMESPACE}/{}", text(&template["metadata"]["name"]));
        match self.get(Kind::POD_TEMPLATE, &name) {
            None => drop(self.create(Kind::POD_TEMPLATE, template)),
            Some(_) => assert_eq!(self.request("PUT", &Kind::POD_TEMPLATE.path(&name), Some(template)).unwrap().0, 200),
        }
    }

    /// Starts a StatefulSet of one pod on this node, which writes to the witness, and returns the pod's name.
    #[track_caller]
    pub fn start_database(&self, test: &str, node: &str) -> String {
        let namespace = self.namespace(&format!("{test}-{node}"));
        let here = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
        let preferred = json!([{"weight": 100, "preference": here}]);
        let pod = json!({
            "terminationGracePeriodSeconds": 1,
            "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}},
            "containers": [{
                "name": "main",
                "image": BUSYBOX,
                "command": ["sh", "-c", "while :; do echo >>/witness/$NODE.db; sleep 0.5; done"],
                "env": [{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
                "volumeMounts": [{"name": "witness", "mountPath": "/witness"}],
            }],
            "volumes": [{"name": "witness", "hostPath": {"path": WITNESS}}],
        });
        let labels = json!({"app": "db"});
        let spec =
            json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
        self.create(Kind::STATEFUL_SET, &json!({"metadata": {"name": "db", "namespace": namespace}, "spec": spec}));
        let name = format!("{namespace}/db-0");
        assert_eq!(self.await_pod(&name)["spec"]["nodeName"], node);
        name
    }

    /// Waits until the pod runs on a node other than these.
    #[track_caller]
    pub fn await_moved(&self, pod: &str, lost: &[&str]) {
        eventually(&format!("{pod} runs on none of {lost:?}"), secs(120), || {
            self.get(Kind::POD, pod).is_some_and(|it| lab::is_ready(&it) && !lost.contains(&&*node_of(&it)))
        });
    }

    /// The Jobs of this test, oldest first.
    pub fn jobs(&self) -> Vec<Value> {
        let mut jobs = self.list(Kind::JOB, POWER_NAMESPACE);
        jobs.retain(|job| !self.earlier_jobs.contains(&job["metadata"]["uid"]));
        jobs.sort_by_key(|job| text(&job["metadata"]["creationTimestamp"]));
        jobs
    }

    /// Their pods.
    pub fn job_pods(&self) -> Vec<Value> {
        let mut pods = self.list(Kind::POD, POWER_NAMESPACE);
        pods.retain(|pod| {
            is_job_pod(pod) && !self.earlier_jobs.contains(&pod["metadata"]["ownerReferences"][0]["uid"])
        });
        pods
    }

    /// Waits until a container of a Job runs, and returns its pod.
    #[track_caller]
    pub fn await_running_job(&self) -> Value {
        let runs = |pod: &Value| {
            let lists = ["initContainerStatuses", "containerStatuses"].map(|list| items(&pod["status"][list]));
            lists.concat().iter().any(|container| container["state"]["running"].is_object())
        };
        eventually("a Job's container runs", secs(90), || self.job_pods().into_iter().find(runs))
    }

    /// The annotation `fencing/state`, or nothing.
    pub fn state(&self, name: &str) -> String {
        text(&self.get(Kind::NODE, name).unwrap()["metadata"]["annotations"]["fencing/state"])
    }

    #[track_caller]
    pub fn await_state(&self, name: &str, state: &str) {
        eventually(&format!("{name} has fencing/state={state}"), secs(120), || {
            if self.state(name) == state { Ok(()) } else { Err(self.power_status(name).to_string()) }
        });
    }

    /// The keys of the node's taints.
    pub fn taints(&self, name: &str) -> Vec<String> {
        items(&self.get(Kind::NODE, name).unwrap()["spec"]["taints"]).iter().map(|taint| text(&taint["key"])).collect()
    }

    /// The nodes whose BMC has been told to switch off in this test, once for each time.
    pub fn told_off(&self) -> Vec<String> {
        let times = |name: &str| self.bmc(name).commands().iter().filter(|it| **it == PowerCommand::Off).count();
        self.names().into_iter().flat_map(|name| vec![name.clone(); times(&name)]).collect()
    }

    /// Checks for this long that no BMC gets a command. It needs no API.
    #[track_caller]
    pub fn no_command_for(&self, span: Duration) {
        holds_for("no BMC gets a command", span, || Some(self.told_off()).filter(Vec::is_empty).ok_or(self.told_off()));
    }

    /// The same, and that this test has had no Job.
    #[track_caller]
    pub fn no_job_for(&self, span: Duration) {
        self.no_command_for(span);
        assert_eq!(self.jobs(), Vec::<Value>::new());
    }

    /// Waits until the leader's metrics count this many fences in this phase.
    #[track_caller]
    pub fn await_counted(&self, phase: &str, count: u8) {
        let (leader, series) = (self.node(&self.power_leader()), format!(r#"belay_power_fences{{phase="{phase}"}} "#));
        eventually(&format!("the leader reports {series}{count}"), secs(60), || {
            let metrics = leader.sh("curl --silent --max-time 5 127.0.0.1:9759/metrics").stdout;
            let value = metrics.lines().find_map(|line| line.strip_prefix(&series)?.parse().ok());
            if value == Some(f64::from(count)) { Ok(()) } else { Err(value) }
        });
    }

    /// The process of `belay power` on a node.
    pub fn replica(&self, name: &str) -> Process {
        eventually("the replica runs", secs(60), || {
            self.node(name).host().processes(|words| words.starts_with(&["/belay", "power"])).pop()
        })
    }

    /// Of `n1` and `n2`, the one that leads and the other.
    pub fn leader_and_standby(&self) -> (&'static str, &'static str) {
        if self.power_leader() == "n1" { ("n1", "n2") } else { ("n2", "n1") }
    }
}

pub fn is_job_pod(pod: &Value) -> bool {
    pod["metadata"]["ownerReferences"][0]["kind"] == "Job"
}

pub fn node_of(pod: &Value) -> String {
    text(&pod["spec"]["nodeName"])
}

/// Gives the template's `fence_ipmilan` these further flags.
pub fn add_flags(template: &mut Value, flags: &[&str]) {
    template["template"]["spec"]["containers"][0]["args"] = json!(flags);
}

/// Lets the template's pods run only on this node.
pub fn pin(template: &mut Value, node: &str) {
    template["template"]["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": node});
}
