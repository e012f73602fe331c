//! Nodes with no kubelet: a host with a watchdog, the agent and the keeper. Hundreds fit on one machine.

use std::fs;
use std::sync::Arc;

use serde_json::json;

use super::watchdog::WatchdogDevice;
use super::{Host, Kind, Lab, NAMESPACE, Watchdog, WatchdogState, cgroup, network, pki, static_binary};

/// One boot of such a node. It stays off once its watchdog has reset it.
pub struct BareNode {
    /// Its namespaces.
    pub host: Arc<Host>,
    watchdog: Arc<WatchdogDevice>,
}

impl Lab {
    /// Boots a node named `b<number>`, in `zone` unless that is empty, and starts Belay on it. Belay must be installed,
    /// and the controller manager stopped: it would find the node dead.
    pub fn add_bare_node(&self, config: &str, zone: &str) -> BareNode {
        let (site, index) = (&self.site, self.site.next_index());
        let host = Arc::new(Host::start(site, &format!("b{index}"), index));
        self.hosts.lock().unwrap().push(host.clone());
        let dir = site.dir.join(host.name());
        ["lib", "log"].iter().for_each(|folder| fs::create_dir_all(dir.join(folder)).unwrap());
        let token = self.register_without_kubelet(&host, &host.mount_filesystems(&dir, &self.witness()));
        self.patch(Kind::NODE, host.name(), &json!({"metadata": {"labels": {"topology.kubernetes.io/zone": zone}}}));
        let watchdog = WatchdogDevice::new(Watchdog::Normal);
        watchdog.attach(&host, Watchdog::Normal, || {});

        let file = |name: &str, text: &str| {
            fs::write(dir.join(name), text).unwrap();
            format!("--{name}={}", dir.join(name).display())
        };
        let program = |name| static_binary(name).display().to_string();
        let kubeconfig = pki::kubeconfig(&site.dir.join("pki/ca.crt"), &token);
        host.spawn("keeper", &[program("belay-keeper")]);
        host.spawn(
            "agent",
            &[program("belay"), "agent".into(), file("config", config), file("kubeconfig", &kubeconfig)],
        );
        BareNode { host, watchdog }
    }

    /// Starts a program in a control group and a network namespace like those of the pod with this UID, so that the
    /// agent takes it for that pod's. Its output goes to the host's log `pods`.
    pub fn spawn_as_pod(&self, node: &BareNode, uid: &str, words: &[&str]) {
        let group = format!("{}/{}/pod{uid}", self.site.id, node.name());
        cgroup::create(&group);
        let members = cgroup::members(&group);
        let enter = ["sh", "-ec", r#"echo $$ >"$0"; exec unshare --net "$@""#, members.to_str().unwrap()];
        node.host.spawn("pods", &[&enter, words].concat());
    }

    /// Makes the Node of a host that has no kubelet, and returns a token of Belay's ServiceAccount.
    pub(super) fn register_without_kubelet(&self, host: &Host, boot_id: &str) -> String {
        let (name, cidrs) = (host.name(), network::pod_cidrs(&self.site, host.index()));
        let node = json!({
            "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}},
            "spec": {"podCIDR": cidrs[0], "podCIDRs": cidrs},
            "status": {
                "addresses": [{"type": "InternalIP", "address": host.ip()}],
                "nodeInfo": {"bootID": boot_id},
                "conditions": [{"type": "Ready", "status": "True"}],
            },
        });
        self.create(Kind::NODE, &node);
        let path = Kind::SERVICE_ACCOUNT.path(&format!("{NAMESPACE}/belay/token"));
        let granted = self.call("POST", &path, Some(&json!({"spec": {}}))).expect("Belay is not installed");
        granted["status"]["token"].as_str().unwrap().into()
    }
}

impl BareNode {
    /// Its Node's name.
    pub fn name(&self) -> &str {
        self.host.name()
    }

    /// The state of its watchdog.
    pub fn watchdog(&self) -> WatchdogState {
        self.watchdog.state()
    }
}
