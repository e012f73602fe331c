//! Requests to the real API server with the credentials that a node holds. Each write is a dry run.

use std::path::Path;

use serde_json::{Value, json};

use lab::{Kind, Lab, NAMESPACE, Run};

/// A client with an agent's or a kubelet's identity.
pub struct Caller<'a> {
    lab: &'a Lab,
    headers: Vec<String>,
    /// How Belay's policies begin a refusal to this caller.
    subject: &'static str,
}

/// A request's method, path and body.
pub type Write = (&'static str, String, Value);

impl<'a> Caller<'a> {
    /// With a token like the one in Belay's pod on `node`, or with one that is bound to nothing.
    pub fn agent(lab: &'a Lab, node: Option<&str>) -> Self {
        let pod = node.map(|node| lab.belay_pod(node).unwrap());
        let bound = pod.map(|pod| json!({"apiVersion": "v1", "kind": "Pod", "name": pod["metadata"]["name"]}));
        let path = Kind::SERVICE_ACCOUNT.path(&format!("{NAMESPACE}/belay/token"));
        let (_, granted) = lab.request("POST", &path, Some(&json!({"spec": {"boundObjectRef": bound}}))).unwrap();
        let granted: Value = serde_json::from_str(&granted).unwrap();
        Self { lab, headers: vec![bearer(&granted["status"])], subject: "a Belay agent" }
    }

    /// Under the name and group that a systemd install's certificate has.
    pub fn systemd_agent(lab: &'a Lab, node: &str) -> Self {
        let headers = vec![
            bearer(&read(&lab.kubeconfig())["users"][0]["user"]),
            format!("Impersonate-User: belay:node:{node}"),
            "Impersonate-Group: belay:agents".into(),
        ];
        Self { lab, headers, subject: "a Belay agent" }
    }

    /// A [`Caller::systemd_agent`] whom RBAC allows it all, so that only the policy refuses.
    pub fn unchecked_agent(lab: &'a Lab, node: &str) -> Self {
        let mut agent = Self::systemd_agent(lab, node);
        agent.headers.push("Impersonate-Group: system:masters".into());
        agent
    }

    /// With the credentials of the kubelet on `node`, which need not have joined yet.
    pub fn kubelet(lab: &'a Lab, node: &str) -> Self {
        let kubeconfig = read(&lab.kubeconfig().with_file_name(format!("{node}.kubeconfig")));
        Self { lab, headers: vec![bearer(&kubeconfig["users"][0]["user"])], subject: "a kubelet" }
    }

    pub fn send(&self, method: &str, path: &str, body: &Value) -> Value {
        let cluster = &read(&self.lab.kubeconfig())["clusters"][0]["cluster"];
        let media = if method == "PATCH" { "strategic-merge-patch+json" } else { "json" };
        let mut curl = self.lab.control_plane().command("curl");
        curl.args(["--silent", "--show-error", "--max-time", "30", "--data-binary", "@-", "--request", method]);
        // Over HTTP/2, a server that answers before it has read the body resets the stream, and curl fails.
        curl.arg("--http1.1");
        curl.args(["--cacert", cluster["certificate-authority"].as_str().unwrap()]);
        for header in self.headers.iter().chain([&format!("Content-Type: application/{media}")]) {
            curl.args(["--header", header]);
        }
        curl.arg(format!("{}{path}?dryRun=All", cluster["server"].as_str().unwrap())).feed(&body.to_string()).json()
    }

    #[track_caller]
    pub fn may(&self, (method, path, body): Write) {
        let answer = self.send(method, &path, &body);
        assert!(answer["status"] != "Failure", "{method} {path} {body}: {}", answer["message"]);
    }

    /// The refusal must be the policy's own, and not an error in its expressions.
    #[track_caller]
    pub fn may_not(&self, (method, path, body): Write, because: &str) {
        let answer = self.send(method, &path, &body);
        let start = format!("denied request: {} may", self.subject);
        let refusal = answer["message"].as_str().and_then(|text| text.split_once(&start));
        assert!(refusal.is_some_and(|(_, why)| why.contains(because)), "{method} {path} {body}: {answer}");
    }

    /// For what Kubernetes' own authorizers and admission plugins refuse.
    #[track_caller]
    pub fn is_forbidden(&self, (method, path, body): Write) {
        let answer = self.send(method, &path, &body);
        assert_eq!(answer["code"], 403, "{method} {path} {body}: {answer}");
    }
}

pub fn patch(kind: Kind, name: &str, body: Value) -> Write {
    ("PATCH", kind.path(name), body)
}

pub fn annotate(kind: Kind, name: &str, key: &str) -> Write {
    patch(kind, name, json!({"metadata": {"annotations": {key: "x"}}}))
}

pub fn set_condition(kind: Kind, name: &str, condition: &str, status: &str) -> Write {
    let body = json!({"status": {"conditions": [{"type": condition, "status": status, "reason": "Test"}]}});
    ("PATCH", format!("{}/status", kind.path(name)), body)
}

fn bearer(holder: &Value) -> String {
    format!("Authorization: Bearer {}", holder["token"].as_str().unwrap())
}

fn read(kubeconfig: &Path) -> Value {
    serde_json::from_str(&std::fs::read_to_string(kubeconfig).unwrap()).unwrap()
}
