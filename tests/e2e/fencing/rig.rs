//! A cluster that is armed, and an outside witness of what runs on it.

use std::collections::BTreeSet;
use std::fs;
use std::ops::Deref;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use lab::{
    BUSYBOX, Kind, Lab, OUT_OF_SERVICE, Process, Spec, Turn, WITNESS, condition, eventually, holds_for, items, secs,
};

/// Tests fence the same nodes over and over.
pub const CONFIG: &str = "fencing: {mode: taint, profile: fast, repeatLimit: 0}";
/// Longer than a permit and a proof together, on the fast profile.
pub const LONG_ENOUGH: Duration = secs(8);

/// One test's turn on a cluster.
pub struct Rig {
    lab: Turn,
    resets: Vec<usize>,
    old_events: BTreeSet<String>,
}

/// Three workers that arm. Tests that give the same name take turns on one cluster.
pub fn armed(name: &str) -> Rig {
    let rig = Rig::new(Spec::new(name).install(CONFIG).setup(start_witnesses));
    rig.settle();
    rig
}

/// Runs a pod on every node that appends to a file outside the cluster, named for the node and the pod.
pub fn start_witnesses(lab: &Lab) {
    let field = |name: &str, path: &str| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
    let template = json!({
        "metadata": {"labels": {"app": "witness"}},
        "spec": {
            "terminationGracePeriodSeconds": 1,
            "containers": [{
                "name": "main",
                "image": BUSYBOX,
                "command": ["sh", "-c", "while :; do echo >>/witness/$NODE.$POD; sleep 0.2; done"],
                "env": [field("NODE", "spec.nodeName"), field("POD", "metadata.uid")],
                "volumeMounts": [{"name": "witness", "mountPath": "/witness"}],
            }],
            "volumes": [{"name": "witness", "hostPath": {"path": WITNESS}}],
        },
    });
    let spec = json!({"selector": {"matchLabels": {"app": "witness"}}, "template": template});
    lab.create(Kind::DAEMON_SET, &json!({"metadata": {"name": "witness", "namespace": "default"}, "spec": spec}));
}

impl Deref for Rig {
    type Target = Turn;

    fn deref(&self) -> &Turn {
        &self.lab
    }
}

impl Rig {
    pub fn new(spec: Spec) -> Self {
        let lab = Lab::take(spec);
        let resets = lab.nodes().iter().map(|node| node.resets().len()).collect();
        let old_events = lab.list(Kind::EVENT, "default").iter().map(|event| text(&event["metadata"]["uid"])).collect();
        Self { lab, resets, old_events }
    }

    /// Counts the Events of the cluster's start as this test's.
    pub fn with_all_events(self) -> Self {
        Self { old_events: BTreeSet::new(), ..self }
    }

    /// Waits until every node is armed, untainted, witnessed, and guarded by all the others.
    #[track_caller]
    pub fn settle(&self) {
        let names = self.names();
        for name in &names {
            self.await_armed(name);
        }
        for name in &names {
            let others: Vec<_> = names.iter().filter(|other| *other != name).map(String::as_str).collect();
            self.await_guardians(name, &others);
            self.await_witness(name, SystemTime::now());
        }
    }

    pub fn names(&self) -> Vec<String> {
        self.nodes().iter().map(|node| node.name().to_owned()).collect()
    }

    #[track_caller]
    pub fn await_witness(&self, name: &str, after: SystemTime) {
        eventually(&format!("the witness on {name} writes"), secs(90), || self.last_write(name) > Some(after));
    }

    #[track_caller]
    pub fn await_armed(&self, name: &str) {
        let node = self.node(name);
        eventually(&format!("{name} is armed and untainted"), secs(120), || {
            let record = self.record(name);
            let armed = record["state"] == "Armed" && record["bootID"] == node.boot_id() && node.watchdog().running;
            if armed && !self.is_tainted(name) { Ok(()) } else { Err(record) }
        });
    }

    /// Waits until the node's Lease and its condition both give this reason, and returns the message.
    #[track_caller]
    pub fn await_unarmed(&self, name: &str, reason: &str) -> String {
        eventually(&format!("{name} is unarmed, as {reason}"), secs(120), || {
            let record = self.record(name);
            let shown = self.condition(name, "belay.dev/Armed")["reason"] == reason;
            let right = shown && record["state"] == "Unarmed" && record["why"]["reason"] == reason;
            if right { Ok(text(&record["why"]["message"])) } else { Err(record) }
        })
    }

    #[track_caller]
    pub fn await_guardians(&self, name: &str, wanted: &[&str]) {
        eventually(&format!("{name} has the guardians {wanted:?}"), secs(120), || {
            let guardians: Vec<_> = items(&self.record(name)["guardians"]).iter().map(|g| text(&g["name"])).collect();
            if guardians == wanted { Ok(()) } else { Err(guardians) }
        });
    }

    /// What the node's Lease says.
    pub fn record(&self, name: &str) -> Value {
        self.lease_record(name).unwrap_or_default()
    }

    pub fn condition(&self, name: &str, kind: &str) -> Value {
        condition(&self.get(Kind::NODE, name).unwrap(), kind).cloned().unwrap_or_default()
    }

    pub fn is_tainted(&self, name: &str) -> bool {
        self.taint(name, OUT_OF_SERVICE).is_some()
    }

    /// The messages of this test's Events with this reason about this node.
    pub fn events(&self, name: &str, reason: &str) -> Vec<String> {
        let new = |event: &&Value| !self.old_events.contains(&text(&event["metadata"]["uid"]));
        let wanted = |event: &&Value| event["involvedObject"]["name"] == name && event["reason"] == reason;
        self.list(Kind::EVENT, "default")
            .iter()
            .filter(new)
            .filter(wanted)
            // The kubelet records a `Rebooted` too.
            .filter(|event| event["source"]["component"] == "belay")
            .map(|event| text(&event["message"]))
            .collect()
    }

    #[track_caller]
    pub fn await_event(&self, name: &str, reason: &str) {
        self.await_event_saying(name, reason, "");
    }

    /// Others with this reason may come first: a node that the last test left off reports its boot in this one.
    #[track_caller]
    pub fn await_event_saying(&self, name: &str, reason: &str, words: &str) {
        eventually(&format!("an Event {reason} about {name} says `{words}`"), secs(150), || {
            let events = self.events(name, reason);
            if events.iter().any(|message| message.contains(words)) { Ok(()) } else { Err(events) }
        });
    }

    /// The status line and body of one of the agent's HTTP routes.
    pub fn http(&self, name: &str, path: &str) -> String {
        use std::io::{Read, Write};
        self.node(name)
            .host()
            .in_network(|| {
                let mut reply = String::new();
                let mut stream = std::net::TcpStream::connect("127.0.0.1:9758")?;
                stream.set_read_timeout(Some(secs(5)))?;
                stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
                stream.read_to_string(&mut reply).map(|_| reply)
            })
            .unwrap_or_else(|error| error.to_string())
    }

    /// The value of one series, or zero if it is absent.
    pub fn metric(&self, name: &str, series: &str) -> f64 {
        let text = self.http(name, "/metrics");
        text.lines().find_map(|line| line.strip_prefix(series)?.trim().parse().ok()).unwrap_or(0.0)
    }

    pub fn agent(&self, name: &str) -> Process {
        eventually("the agent runs", secs(90), || self.node(name).agent())
    }

    pub fn keeper(&self, name: &str) -> Process {
        eventually("the keeper runs", secs(90), || self.node(name).keeper())
    }

    /// The nodes that their watchdogs have reset in this test, once for each reset.
    pub fn reset_nodes(&self) -> Vec<String> {
        let before = self.resets.iter().copied().chain(std::iter::repeat(0));
        self.nodes()
            .iter()
            .zip(before)
            .flat_map(|(node, old)| vec![node.name().to_owned(); node.resets().len() - old])
            .collect()
    }

    #[track_caller]
    pub fn await_resets(&self, wanted: &[&str]) {
        eventually(&format!("exactly {wanted:?} have reset"), secs(150), || {
            Some(self.reset_nodes()).filter(|reset| reset == wanted).ok_or_else(|| self.reset_nodes())
        });
    }

    /// Checks for this long that no node has been reset in this test. It needs no API.
    #[track_caller]
    pub fn none_resets_for(&self, span: Duration) {
        holds_for("no node resets", span, || {
            Some(self.reset_nodes()).filter(Vec::is_empty).ok_or_else(|| self.reset_nodes())
        });
    }

    /// Checks for this long that no node has been reset or fenced in this test.
    #[track_caller]
    pub fn nothing_happens_for(&self, span: Duration) {
        holds_for("no node is reset, fenced or tainted", span, || {
            let fenced = |name: &str| self.is_tainted(name) || self.record(name)["state"] == "Fenced";
            self.reset_nodes().is_empty() && !self.nodes().iter().any(|node| fenced(node.name()))
        });
        assert!(self.nodes().iter().all(|node| self.events(node.name(), "Fenced").is_empty()));
    }

    /// When any pod on this node last wrote to the witness.
    pub fn last_write(&self, name: &str) -> Option<SystemTime> {
        let files = fs::read_dir(self.witness()).unwrap().flatten();
        let here = files.filter(|file| file.file_name().to_string_lossy().starts_with(&format!("{name}.")));
        here.filter_map(|file| file.metadata().ok()?.modified().ok()).max()
    }

    /// Causes `fault`, then waits until the node is tainted and its witness is deleted. By the taint the node must be
    /// sealed, or off and its witness silent. A folder is no witness of a seal, so `tests/e2e/seal*` listens on the network.
    #[track_caller]
    pub fn fails_over(&self, name: &str, fault: impl FnOnce()) {
        let mut untainted = SystemTime::now();
        assert!(!self.is_tainted(name));
        fault();
        eventually(&format!("{name} is tainted"), secs(180), || {
            let asked = SystemTime::now();
            let tainted = self.is_tainted(name);
            untainted = if tainted { untainted } else { asked };
            tainted
        });
        let sealed = self.node(name).is_sealed();
        assert!(sealed || !self.node(name).is_on(), "{name} is tainted while it runs unsealed");
        let taint = self.taint(name, OUT_OF_SERVICE).unwrap();
        assert_eq!((&taint["value"], &taint["effect"]), (&json!("nodeshutdown"), &json!("NoExecute")));
        eventually(&format!("the failover of {name} is done"), secs(30), || {
            self.record(name)["fence"]["outcome"] == "FailedOver"
        });
        assert!(self.select(Kind::POD, "default", "app=witness").iter().all(|pod| pod["spec"]["nodeName"] != name));
        assert!(
            self.last_write(name).expect("a witness ran") < untainted || sealed,
            "a pod on {name} wrote after the taint"
        );
    }

    /// Brings a node back, and waits until it is armed again.
    #[track_caller]
    pub fn rejoin(&self, name: &str) {
        self.bring_back(name);
        self.await_armed(name);
    }
}

pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

#[track_caller]
pub fn assert_says(text: &str, wanted: &str) {
    assert!(text.contains(wanted), "expected `{wanted}` in: {text}");
}
