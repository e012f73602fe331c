//! Runs the reference CNI plugins as Multus would, for these tests and the end-to-end ones.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

/// The annotation in which Multus reports a pod's networks.
pub const STATUS: &str = "k8s.v1.cni.cncf.io/network-status";

/// Gives the namespace `netns` the NIC `interface`, from a `chain` of the `plugins`. The first gets `addresses` from
/// the `static` IPAM. Call it from the node's network namespace.
pub fn attach(plugins: &Path, netns: &Path, interface: &str, addresses: &Value, chain: &[Value]) {
    let mut result = Value::Null;
    for plugin in chain {
        let mut config = plugin.clone();
        (config["cniVersion"], config["name"]) = ("0.4.0".into(), "fast-net".into());
        match result {
            Value::Null => config["ipam"] = json!({"type": "static", "addresses": addresses}),
            earlier => config["prevResult"] = earlier,
        }
        let mut command = Command::new(plugins.join(plugin["type"].as_str().unwrap()));
        command.env("CNI_COMMAND", "ADD").env("CNI_PATH", plugins).env("CNI_CONTAINERID", "test");
        command.env("CNI_IFNAME", interface).env("CNI_NETNS", netns).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        child.stdin.take().unwrap().write_all(config.to_string().as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success(), "{config}: {}", String::from_utf8_lossy(&output.stdout));
        result = serde_json::from_slice(&output.stdout).unwrap();
    }
}
