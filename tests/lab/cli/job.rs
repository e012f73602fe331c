//! A job of three ranks that print their steps, as `examples/counter.yaml` does. The demo and the benchmarks share it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::SystemTime;

use serde_json::{Value, json};

use lab::{BUSYBOX, Lab, Run, WITNESS, eventually, repo, secs, static_binary};

pub const RANKS: usize = 3;

/// The only job in its namespace. Each rank prints a line with ` starts ` in it, and then lines that begin `step `.
pub struct Job<'a> {
    pub lab: &'a Lab,
    pub namespace: String,
}

/// When a job came back to work.
#[derive(Clone, Copy, Debug)]
pub struct Resumed {
    /// The last of its programs had started.
    pub started: SystemTime,
    /// Every rank had made a step.
    pub stepped: SystemTime,
}

/// The example's claim, Service and StatefulSet.
pub fn counter() -> [Value; 3] {
    let example = fs::read_to_string(repo("examples/counter.yaml")).unwrap();
    let mut objects: [Value; 3] = serde_saphyr::from_multiple(&example).unwrap().try_into().unwrap();
    objects[2]["spec"]["template"]["spec"]["containers"][0]["image"] = BUSYBOX.into();
    objects
}

/// `objects` as one manifest.
pub fn manifest(objects: &[Value]) -> String {
    objects.iter().map(|object| format!("---\n{object}\n")).collect()
}

/// What `belay inject --run` makes of `objects`, with these further flags.
pub fn inject(objects: &[Value], flags: &[&str]) -> String {
    Command::new(static_binary("belay")).args(["inject", "--run", "-f", "-"]).args(flags).feed(&manifest(objects)).ok()
}

impl Job<'_> {
    /// Makes the volume for the example's claim.
    pub fn provision(&self) {
        let (namespace, folder) = (&self.namespace, self.lab.witness().join(&self.namespace));
        fs::create_dir(&folder).unwrap();
        fs::set_permissions(folder, fs::Permissions::from_mode(0o777)).unwrap();
        let volume = json!({
            "apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": namespace},
            "spec": {
                "accessModes": ["ReadWriteMany"], "capacity": {"storage": "1Gi"},
                "hostPath": {"path": format!("{WITNESS}/{namespace}")},
                "claimRef": {"namespace": namespace, "name": "checkpoints"},
            },
        });
        self.lab.apply(namespace, &volume.to_string());
    }

    /// What all ranks have printed after `since`, in order.
    pub fn log(&self, since: SystemTime) -> Vec<(SystemTime, String)> {
        let pods = format!("{}_", self.namespace);
        let mut lines: Vec<_> = self.lab.nodes().iter().flat_map(|node| node.timed_logs(&pods, "main")).collect();
        lines.retain(|(at, _)| *at > since);
        lines.sort();
        lines
    }

    /// Whether all ranks have started after `since`, and have made a step since then.
    pub fn resumed(&self, since: SystemTime) -> Option<Resumed> {
        let log = self.log(since);
        let starts: Vec<_> = log.iter().filter(|(_, line)| line.contains(" starts ")).map(|(at, _)| *at).collect();
        let started = *starts.last().filter(|_| starts.len() >= RANKS)?;
        let mut steps = log.iter().filter(|(at, line)| *at > started && line.starts_with("step "));
        Some(Resumed { started, stepped: steps.nth(RANKS - 1)?.0 })
    }

    /// Waits until [`Job::resumed`].
    #[track_caller]
    pub fn await_steps(&self, since: SystemTime) -> Resumed {
        eventually("every rank makes a step", secs(180), || self.resumed(since).ok_or_else(|| self.log(since)))
    }
}
