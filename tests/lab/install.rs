//! Installing Belay from the manifests that ship.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use serde_json::{Value, json};

use super::pods::{entries, file_name, is_ready};
use super::{Kind, Lab, Node, Output, Run, eventually, items, repo, secs, static_binary};

/// Where Belay is installed.
pub const NAMESPACE: &str = "belay-system";
/// The key of the taint that a fenced node gets.
pub const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";

impl Lab {
    /// Applies `daemonset/` with this `config.yaml`, and waits for the rollout.
    pub fn install(&self, config: &str) {
        self.kubectl(&["apply", "-k", self.manifests(config).to_str().unwrap()]).ok();
        self.await_rollout();
    }

    /// Applies `daemonset/` exactly as it ships, and waits for the rollout.
    pub fn install_as_shipped(&self) {
        self.kubectl(&["apply", "-k", repo("daemonset").to_str().unwrap()]).ok();
        self.await_rollout();
    }

    /// Replaces the config, restarts all of Belay's pods at once, and waits until the new ones are Ready.
    pub fn configure(&self, config: &str) {
        self.configure_without_waiting(config);
        self.await_rollout();
    }

    /// [`Lab::configure`] for a config with which the pods may never be Ready.
    pub fn configure_without_waiting(&self, config: &str) {
        self.patch(Kind::CONFIG_MAP, &format!("{NAMESPACE}/belay-config"), &json!({"data": {"config.yaml": config}}));
        for pod in self.list(Kind::POD, NAMESPACE) {
            self.delete(Kind::POD, &format!("{NAMESPACE}/{}", pod["metadata"]["name"].as_str().unwrap()));
        }
    }

    /// Replaces the config, restarts nothing, and waits until `applied` says that it is in force.
    #[track_caller]
    pub fn reload(&self, config: &str, what: &str, applied: impl Fn() -> bool) {
        let map = self.patch(
            Kind::CONFIG_MAP,
            &format!("{NAMESPACE}/belay-config"),
            &json!({"data": {"config.yaml": config}}),
        );
        let start = Instant::now();
        eventually(what, secs(120), || {
            // The kubelet refreshes a pod's volumes about once a minute, and when the pod changes.
            let nudge = format!("{} {}", map["metadata"]["resourceVersion"], start.elapsed().as_secs() / 2);
            for pod in self.list(Kind::POD, NAMESPACE) {
                let pod = format!("{NAMESPACE}/{}", pod["metadata"]["name"].as_str().unwrap());
                self.patch(Kind::POD, &pod, &json!({"metadata": {"annotations": {"nudge": nudge}}}));
            }
            applied()
        });
    }

    /// A copy of `daemonset/` with this `config.yaml`, for `kubectl apply -k` and `delete -k`.
    pub fn manifests(&self, config: &str) -> PathBuf {
        self.manifests_from(&repo("daemonset"), config)
    }

    /// [`Lab::manifests`] for the `daemonset/` of another release. Each copy replaces the last.
    pub fn manifests_from(&self, source: &Path, config: &str) -> PathBuf {
        let dir = self.site.dir.join("daemonset");
        fs::create_dir_all(&dir).unwrap();
        for file in entries(source).filter(|file| file.is_file()) {
            fs::copy(&file, dir.join(file_name(&file))).unwrap();
        }
        let mut map = read_yaml(&source.join("config.yaml"));
        map["data"]["config.yaml"] = config.into();
        fs::write(dir.join("config.yaml"), map.to_string()).unwrap();
        dir
    }

    /// Waits until Belay's pod is Ready on every node that is on and has the image.
    pub fn await_rollout(&self) {
        for node in self.nodes().iter().filter(|node| node.is_on() && node.has_belay_image()) {
            eventually(&format!("Belay's pod on {} is Ready", node.name()), secs(120), || {
                let pod = self.belay_pod(node.name());
                if pod.as_ref().is_some_and(is_ready) { Ok(()) } else { Err(pod.map(|pod| pod["status"].to_string())) }
            });
        }
    }

    /// Belay's pod on a node, unless it is being deleted.
    pub fn belay_pod(&self, node: &str) -> Option<Value> {
        let pods = self.select(Kind::POD, NAMESPACE, "app.kubernetes.io/name=belay");
        pods.into_iter().find(|pod| pod["spec"]["nodeName"] == node && pod["metadata"]["deletionTimestamp"].is_null())
    }

    /// Runs `belay ARGS` in the agent's container on a node, through `kubectl exec`.
    #[track_caller]
    pub fn belay(&self, node: &str, args: &[&str]) -> Output {
        let pod = self.belay_pod(node).unwrap_or_else(|| panic!("Belay has no pod on {node}"));
        let pod = format!("{NAMESPACE}/{}", pod["metadata"]["name"].as_str().unwrap());
        self.exec(&pod, "agent", &[&["/belay"], args].concat())
    }

    /// Runs `belay WORDS` as the cluster's administrator does, outside the nodes.
    pub fn operator(&self, words: &str) -> Output {
        let mut command = self.control_plane().command(static_binary("belay").to_str().unwrap());
        command.args(words.split_whitespace()).arg("--kubeconfig").arg(self.kubeconfig()).run()
    }

    /// The record in a node's Lease, if it has one.
    pub fn lease_record(&self, node: &str) -> Option<Value> {
        record_in(&self.get(Kind::LEASE, &format!("{NAMESPACE}/{node}"))?)
    }

    /// Whether the node's Lease says `Armed`.
    pub fn is_armed(&self, node: &str) -> bool {
        self.lease_record(node).is_some_and(|record| record["state"] == "Armed")
    }

    /// The Node's taint with this key.
    #[track_caller]
    pub fn taint(&self, node: &str, key: &str) -> Option<Value> {
        items(&self.get(Kind::NODE, node)?["spec"]["taints"]).iter().find(|taint| taint["key"] == key).cloned()
    }
}

impl Node {
    /// What a container of Belay's pods, `agent` or `keeper`, has printed on this node.
    pub fn belay_logs(&self, container: &str) -> String {
        self.logs(&format!("{NAMESPACE}_"), container)
    }
}

/// Whether a Node has a taint with this key.
pub fn has_taint(node: &Value, key: &str) -> bool {
    items(&node["spec"]["taints"]).iter().any(|taint| taint["key"] == key)
}

/// Whether a Node has the out-of-service taint.
pub fn is_tainted(node: &Value) -> bool {
    has_taint(node, OUT_OF_SERVICE)
}

/// The record that a Lease holds.
pub fn record_in(lease: &Value) -> Option<Value> {
    serde_json::from_str(lease["metadata"]["annotations"]["belay.dev/record"].as_str()?).ok()
}

/// The Belay image as `daemonset/` names it, with its tag.
pub fn image_name() -> String {
    image_name_in(&repo("daemonset"))
}

/// The Belay image that a folder of manifests names, with its tag.
pub fn image_name_in(manifests: &Path) -> String {
    let image = &read_yaml(&manifests.join("kustomization.yaml"))["images"][0];
    format!("{}:{}", image["newName"].as_str().unwrap(), image["newTag"].as_str().unwrap())
}

fn read_yaml(file: &Path) -> Value {
    serde_saphyr::from_str(&fs::read_to_string(file).unwrap()).unwrap()
}
