//! Power fencing in a lab: a BMC for each node, an image with the real `fence_ipmilan`, and `daemonset/power`.

mod bmc;

use std::fs;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use serde_json::{Value, json};

pub(crate) use self::bmc::BMC_PREFIX;
pub use self::bmc::{BMC_LOGIN, Bmc, PowerCommand};
use super::{Kind, Lab, NodeSpec, Output, Run, eventually, is_ready, repo, secs, tools};

/// Where the controller, its templates and its Jobs are.
pub const POWER_NAMESPACE: &str = "belay-power";
/// An image with `fence_ipmilan` and no shell. Nodes have it after [`Lab::add_bmcs`].
pub const FENCE_AGENTS: &str = "lab.invalid/fence-agents:1";

impl NodeSpec {
    /// Lets a replica of `belay power` run there.
    pub fn hosts_power(self) -> Self {
        self.label("node-restriction.kubernetes.io/belay-power", "true")
    }
}

impl Lab {
    /// Gives each node a BMC, and the image [`FENCE_AGENTS`].
    pub fn add_bmcs(&self) {
        for node in self.nodes() {
            let name = node.name().to_owned();
            let bmc = Bmc::start(&self.site, self.add_host(&format!("{BMC_PREFIX}{name}")), node, programs());
            self.bmcs.lock().unwrap().insert(name, bmc.into());
        }
        self.load_image(FENCE_AGENTS, &programs().join("image"), &[]);
    }

    /// A node's BMC.
    #[track_caller]
    pub fn bmc(&self, node: &str) -> Arc<Bmc> {
        let found = self.bmcs.lock().unwrap().get(node).cloned();
        found.unwrap_or_else(|| panic!("{node} has no BMC; call add_bmcs"))
    }

    /// Applies `daemonset/power` exactly as it ships, and waits for its replicas. Two nodes need [`NodeSpec::hosts_power`].
    pub fn install_power(&self) {
        self.kubectl(&["apply", "-k", repo("daemonset/power").to_str().unwrap()]).ok();
        self.await_service_account(POWER_NAMESPACE);
        self.await_power_replicas();
    }

    /// Waits until both replicas of `belay power` are Ready.
    #[track_caller]
    pub fn await_power_replicas(&self) {
        eventually("two replicas of belay power are Ready", secs(120), || {
            let mut pods = self.list(Kind::POD, POWER_NAMESPACE);
            pods.retain(|pod| pod["metadata"]["ownerReferences"][0]["kind"] == "ReplicaSet" && is_ready(pod));
            if pods.len() == 2 { Ok(()) } else { Err(pods.len()) }
        });
    }

    /// The node of the replica that leads. Waits for its next renewal, so that it is not one that has gone.
    #[track_caller]
    pub fn power_leader(&self) -> String {
        let lease = self.await_renewal(&format!("{POWER_NAMESPACE}/belay-power"));
        lease["spec"]["holderIdentity"].as_str().unwrap().into()
    }

    /// Waits until a Lease, named as `namespace/name`, is next renewed, and returns it.
    #[track_caller]
    pub fn await_renewal(&self, lease: &str) -> Value {
        let before = self.get(Kind::LEASE, lease).unwrap_or_default();
        eventually(&format!("the Lease {lease} is renewed"), secs(120), || {
            self.get(Kind::LEASE, lease).filter(|now| now["spec"]["renewTime"] != before["spec"]["renewTime"])
        })
    }

    /// Applies [`power_template`] and the Secret that it reads.
    pub fn apply_power_template(&self, namespace: &str) {
        let login = json!({"username": BMC_LOGIN.0, "password": BMC_LOGIN.1});
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "bmc"}, "stringData": login});
        let mut template = power_template();
        template["metadata"]["namespace"] = namespace.into();
        self.apply(namespace, &format!("{secret}\n---\n{template}"));
    }

    /// Opts a node in to power fencing through its own BMC, as an operator would.
    pub fn enable_power(&self, node: &str) {
        let annotations = json!({"fencing/enabled": "true", "fencing/id": self.bmc(node).ip().to_string()});
        self.patch(Kind::NODE, node, &json!({"metadata": {"annotations": annotations}}));
    }

    /// What the controller says of a node in its annotation, or null.
    pub fn power_status(&self, node: &str) -> Value {
        let node = self.get(Kind::NODE, node).unwrap_or_default();
        let status = node["metadata"]["annotations"]["power.belay.dev/status"].as_str();
        status.map(|text| serde_json::from_str(text).unwrap()).unwrap_or_default()
    }
}

/// The PodTemplate in `examples/power-template.yaml`, with the lab's image.
pub fn power_template() -> Value {
    let example = fs::read_to_string(repo("examples/power-template.yaml")).unwrap();
    let mut template: Value = serde_saphyr::from_str(&example).unwrap();
    template["template"]["spec"]["containers"][0]["image"] = FENCE_AGENTS.into();
    template
}

fn programs() -> &'static Path {
    static PROGRAMS: LazyLock<Output> = LazyLock::new(|| tools::script("tools").arg("power").run());
    tools::printed_path(&PROGRAMS)
}
