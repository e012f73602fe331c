//! Looking into pods. A pod is named `namespace/name`.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use k8s_openapi::jiff::Timestamp;
use serde_json::Value;

use super::host::in_namespace;
use super::{Kind, Lab, Node, Output, Run, condition, eventually, secs};

impl Lab {
    /// Waits until a pod is Ready, and returns it.
    #[track_caller]
    pub fn await_pod(&self, pod: &str) -> Value {
        eventually(&format!("pod {pod} is Ready"), secs(120), || match self.get(Kind::POD, pod) {
            Some(object) if is_ready(&object) => Ok(object),
            other => Err(other.map(|object| object["status"].to_string())),
        })
    }

    /// `kubectl exec`. An empty `container` means the default one.
    pub fn exec(&self, pod: &str, container: &str, words: &[&str]) -> Output {
        let (namespace, name) = split(pod);
        self.kubectl_command().args(["exec", "-n", namespace, name, "-c", container, "--"]).args(words).run()
    }

    /// All that a container has printed, in every run, from its nodes' disks. Needs neither API nor kubelet.
    pub fn logs(&self, pod: &str, container: &str) -> String {
        let (namespace, name) = split(pod);
        self.nodes().iter().map(|node| node.logs(&format!("{namespace}_{name}_"), container)).collect()
    }

    /// When a container first printed a line that starts with `text`, by containerd's stamp.
    pub fn logged_at(&self, pod: &str, container: &str, text: &str) -> Option<SystemTime> {
        let (namespace, name) = split(pod);
        let mut lines =
            self.nodes().into_iter().flat_map(|it| it.timed_logs(&format!("{namespace}_{name}_"), container));
        lines.find_map(|(at, said)| said.starts_with(text).then_some(at))
    }

    /// Runs a shell script with this machine's programs, such as `ip -j`, in a pod's network namespace.
    /// It works as soon as the pod has its sandbox, so also while init containers run.
    #[track_caller]
    pub fn sh_in_pod_network(&self, pod: &str, script: &str) -> Output {
        let mut command = super::command::tool("nsenter");
        command.arg(format!("--net={}", self.pod_network(pod).display())).args(["bash", "-ec", script]).run()
    }

    /// Runs `work` on a thread in a pod's network namespace.
    #[track_caller]
    pub fn in_pod_network<T: Send>(&self, pod: &str, work: impl FnOnce() -> T + Send) -> T {
        in_namespace(&self.pod_network(pod), work)
    }

    /// The path of a pod's network namespace. Waits for its sandbox.
    #[track_caller]
    pub fn pod_network(&self, pod: &str) -> PathBuf {
        eventually(&format!("pod {pod} has a sandbox"), secs(60), || {
            let object = self.get(Kind::POD, pod)?;
            let uid = object["metadata"]["uid"].as_str()?;
            // The sandbox's is the oldest, and lasts as long as the pod.
            let processes =
                self.node(object["spec"]["nodeName"].as_str()?).host().processes(|words| words[0] == "sleep");
            let mut dirs = processes.iter().map(|process| PathBuf::from(format!("/proc/{}", process.pid)));
            let in_pod =
                |dir: &PathBuf| fs::read_to_string(dir.join("cgroup")).is_ok_and(|groups| groups.contains(uid));
            Some(dirs.find(in_pod)?.join("ns/net"))
        })
    }
}

impl Node {
    /// What `container` has printed on this node, oldest first, in pods whose `namespace_name_uid` starts so.
    pub fn logs(&self, pods: &str, container: &str) -> String {
        let mut all = String::new();
        for line in self.raw_logs(pods, container).lines() {
            if let [_, _, tag, text] = line.splitn(4, ' ').collect::<Vec<_>>()[..] {
                all += text;
                all += if tag == "F" { "\n" } else { "" };
            }
        }
        all
    }

    /// The lines of [`Node::logs`], each with containerd's stamp.
    pub fn timed_logs(&self, pods: &str, container: &str) -> Vec<(SystemTime, String)> {
        let timed = |line: &str| {
            let [time, _, _, said] = line.splitn(4, ' ').collect::<Vec<_>>()[..] else { return None };
            Some((time.parse::<Timestamp>().unwrap().into(), said.into()))
        };
        self.raw_logs(pods, container).lines().filter_map(timed).collect()
    }

    /// Each line is a time, a stream, F for a full line or P for a part, and the text.
    fn raw_logs(&self, pods: &str, container: &str) -> String {
        let pods = entries(&self.disk_path("log/pods")).filter(|dir| file_name(dir).starts_with(pods));
        let files: Vec<_> = pods.flat_map(|dir| entries(&dir.join(container))).collect();
        let mut texts: Vec<_> = files.iter().map(|file| fs::read(file).unwrap_or_default()).collect();
        texts.sort();
        String::from_utf8_lossy(&texts.concat()).into_owned()
    }
}

/// Whether a pod is Ready and not being deleted.
pub fn is_ready(pod: &Value) -> bool {
    condition(pod, "Ready").is_some_and(|ready| ready["status"] == "True")
        && pod["metadata"]["deletionTimestamp"].is_null()
}

/// What a folder holds, or nothing if it is absent.
pub fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

pub fn file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

#[track_caller]
fn split(pod: &str) -> (&str, &str) {
    pod.split_once('/').unwrap_or_else(|| panic!("name the pod as namespace/{pod}"))
}
