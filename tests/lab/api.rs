//! The API server as the cluster's administrator sees it, from the control plane's host, so that no cut hides it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http_body_util::BodyExt;
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::{Value, json};

use super::command::quote;
use super::{Host, Lab, Output, Run, eventually, host, secs, tools};

/// A kind of object: its API prefix and its plural. An object's name is `name` or `namespace/name`.
#[derive(Clone, Copy, Debug)]
pub struct Kind(pub &'static str, pub &'static str);

#[allow(missing_docs)]
impl Kind {
    pub const CONFIG_MAP: Self = Self("/api/v1", "configmaps");
    pub const DAEMON_SET: Self = Self("/apis/apps/v1", "daemonsets");
    pub const ENDPOINT_SLICE: Self = Self("/apis/discovery.k8s.io/v1", "endpointslices");
    pub const EVENT: Self = Self("/api/v1", "events");
    pub const JOB: Self = Self("/apis/batch/v1", "jobs");
    pub const LEASE: Self = Self("/apis/coordination.k8s.io/v1", "leases");
    pub const NAMESPACE: Self = Self("/api/v1", "namespaces");
    pub const NODE: Self = Self("/api/v1", "nodes");
    pub const POD: Self = Self("/api/v1", "pods");
    pub const POD_TEMPLATE: Self = Self("/api/v1", "podtemplates");
    pub const SECRET: Self = Self("/api/v1", "secrets");
    pub const SERVICE: Self = Self("/api/v1", "services");
    pub const SERVICE_ACCOUNT: Self = Self("/api/v1", "serviceaccounts");
    pub const STATEFUL_SET: Self = Self("/apis/apps/v1", "statefulsets");
    pub const VOLUME_ATTACHMENT: Self = Self("/apis/storage.k8s.io/v1", "volumeattachments");
    pub const WEBHOOKS: Self = Self("/apis/admissionregistration.k8s.io/v1", "validatingwebhookconfigurations");

    /// The URL path of one object.
    pub fn path(self, name: &str) -> String {
        let (namespace, name) = name.split_once('/').unwrap_or(("", name));
        format!("{}/{name}", self.collection(namespace))
    }

    pub(super) fn collection(self, namespace: &str) -> String {
        match namespace {
            "" => format!("{}/{}", self.0, self.1),
            _ => format!("{}/namespaces/{namespace}/{}", self.0, self.1),
        }
    }
}

/// The elements of a JSON array, or none if it is absent.
pub fn items(array: &Value) -> &[Value] {
    array.as_array().map_or(&[], Vec::as_slice)
}

/// The condition of this type in an object's status.
pub fn condition<'a>(object: &'a Value, kind: &str) -> Option<&'a Value> {
    items(&object["status"]["conditions"]).iter().find(|condition| condition["type"] == kind)
}

/// These calls fork nothing, so they are cheap enough to poll.
impl Lab {
    /// An object, or `None` if it does not exist.
    #[track_caller]
    pub fn get(&self, kind: Kind, name: &str) -> Option<Value> {
        self.call("GET", &kind.path(name), None)
    }

    /// The objects in a namespace, or everywhere if it is `""`.
    #[track_caller]
    pub fn list(&self, kind: Kind, namespace: &str) -> Vec<Value> {
        self.select(kind, namespace, "")
    }

    /// The objects with these labels, as in `app=train,role=worker`.
    #[track_caller]
    pub fn select(&self, kind: Kind, namespace: &str, labels: &str) -> Vec<Value> {
        let list = self.call("GET", &format!("{}?labelSelector={labels}", kind.collection(namespace)), None);
        items(&list.unwrap_or_else(|| panic!("the API has no {kind:?}"))["items"]).to_vec()
    }

    /// Creates an object in the namespace that it names.
    #[track_caller]
    pub fn create(&self, kind: Kind, object: &Value) -> Value {
        let path = kind.collection(object["metadata"]["namespace"].as_str().unwrap_or(""));
        self.call("POST", &path, Some(object)).unwrap_or_else(|| panic!("{path} does not exist"))
    }

    /// Applies a JSON merge patch. `name` may end in `/status` if it has its namespace, or starts with `/`.
    #[track_caller]
    pub fn patch(&self, kind: Kind, name: &str, patch: &Value) -> Value {
        self.call("PATCH", &kind.path(name), Some(patch)).unwrap_or_else(|| panic!("no {name} in {}", kind.1))
    }

    /// Asks for an object to be deleted, if it exists. Does not wait.
    #[track_caller]
    pub fn delete(&self, kind: Kind, name: &str) {
        self.call("DELETE", &kind.path(name), Some(&json!({"propagationPolicy": "Background"})));
    }

    /// Sets a Node's annotation, or removes it.
    #[track_caller]
    pub fn annotate_node(&self, node: &str, key: &str, value: Option<&str>) {
        self.patch(Kind::NODE, node, &json!({"metadata": {"annotations": {key: value}}}));
    }

    /// One request that may fail: the status and body, or why there was no answer within 10 s.
    pub fn request(&self, method: &str, path: &str, body: Option<&Value>) -> Result<(u16, String), String> {
        let media = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let body = body.map(|body| body.to_string().into_bytes()).unwrap_or_default();
        let request = http::Request::builder().method(method).uri(path).header("content-type", media);
        self.api.send(request.body(body.into()).unwrap())
    }

    /// Makes a namespace for one test, and waits until pods can be created in it. It goes when the turn ends.
    pub fn namespace(&self, name: &str) -> String {
        self.create(Kind::NAMESPACE, &json!({"metadata": {"name": name}}));
        self.namespaces.lock().unwrap().push((std::thread::current().id(), name.into()));
        self.await_service_account(name);
        name.into()
    }

    pub(super) fn await_service_account(&self, namespace: &str) {
        eventually(&format!("{namespace} can take pods"), secs(120), || {
            self.get(Kind::SERVICE_ACCOUNT, &format!("{namespace}/default"))?;
            self.get(Kind::CONFIG_MAP, &format!("{namespace}/kube-root-ca.crt"))
        });
    }

    /// The API server's metrics.
    #[track_caller]
    pub fn api_metrics(&self) -> String {
        self.request_with_retries("GET", "/metrics", None).expect("the API server has metrics")
    }

    #[track_caller]
    pub(super) fn call(&self, method: &str, path: &str, body: Option<&Value>) -> Option<Value> {
        self.request_with_retries(method, path, body).map(|text| serde_json::from_str(&text).unwrap())
    }

    #[track_caller]
    fn request_with_retries(&self, method: &str, path: &str, body: Option<&Value>) -> Option<String> {
        let (start, mut unanswered) = (Instant::now(), false);
        loop {
            match self.request(method, path, body) {
                Ok((200..300, text)) => return Some(text),
                Ok((404, _)) => return None,
                // The try that had no answer went through.
                Ok((409, _)) if unanswered && method == "POST" => {
                    let name = body.and_then(|body| body["metadata"]["name"].as_str()).unwrap();
                    return self.request_with_retries("GET", &format!("{path}/{name}"), None);
                }
                // A server that has just started turns clients away, and one that shares two cores can be slow.
                result @ (Ok((429 | 503 | 504, _)) | Err(_)) if start.elapsed() < secs(60) => {
                    unanswered |= matches!(result, Err(_) | Ok((504, _)));
                    std::thread::sleep(secs(1) / 5);
                }
                other => panic!("{method} {path}: {other:?}"),
            }
        }
    }
}

/// These run kubectl, which costs about 0.1 s of CPU each time.
impl Lab {
    /// Runs kubectl as the administrator.
    pub fn kubectl(&self, args: &[&str]) -> Output {
        self.kubectl_command().args(args).run()
    }

    /// `kubectl apply`. Objects that name no namespace go to `namespace`.
    #[track_caller]
    pub fn apply(&self, namespace: &str, yaml: &str) {
        self.kubectl_command().args(["apply", "--namespace", namespace, "--filename", "-"]).feed(yaml).ok();
    }

    /// kubectl, to be given arguments.
    pub fn kubectl_command(&self) -> Command {
        let mut command = self.control.host.command("kubectl");
        command.env("KUBECONFIG", self.kubeconfig()).env("HOME", &self.site.dir);
        command
    }

    /// Writes a script that runs kubectl on this lab, with its caller's folder and files.
    pub fn write_kubectl(&self, script: &Path) {
        let word = |path: PathBuf| quote(path.to_str().unwrap());
        let (network, kubectl) = (word(self.control.host.namespace("net")), word(tools::bin().join("kubectl")));
        let text = format!(
            "#!/bin/sh\nKUBECONFIG={} NO_PROXY='*' exec nsenter --net={network} {kubectl} \"$@\"\n",
            word(self.kubeconfig())
        );
        fs::write(script, text).unwrap();
        fs::set_permissions(script, fs::Permissions::from_mode(0o755)).unwrap();
    }

    /// The administrator's kubeconfig. It works on any of the lab's hosts.
    pub fn kubeconfig(&self) -> PathBuf {
        self.site.kubeconfig("admin")
    }
}

/// A client whose only thread is in the control plane's network namespace.
pub struct Client {
    pub(super) client: kube::Client,
    pub(super) runtime: tokio::runtime::Runtime,
}

impl Client {
    pub fn new(control_plane: Arc<Host>, kubeconfig: PathBuf) -> Self {
        let network = control_plane.namespace("net");
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(1).on_thread_start(move || host::enter(&network)).enable_all().build();
        let runtime = runtime.unwrap();
        let client = runtime.block_on(async {
            let file = Kubeconfig::read_from(kubeconfig).unwrap();
            let mut config = kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await.unwrap();
            (config.default_retry, config.proxy_url) = (false, None);
            kube::Client::try_from(config).unwrap()
        });
        Self { client, runtime }
    }

    fn send(&self, request: http::Request<kube::client::Body>) -> Result<(u16, String), String> {
        let client = self.client.clone();
        let exchange = async move {
            let response = client.send(request).await?;
            let status = response.status().as_u16();
            let body = response.into_body().collect().await?.to_bytes();
            kube::Result::Ok((status, String::from_utf8_lossy(&body).into_owned()))
        };
        // Spawned, because the connection must be made on the runtime's thread, not on the caller's.
        let task = self.runtime.spawn(async { tokio::time::timeout(Duration::from_secs(10), exchange).await });
        match self.runtime.block_on(task).unwrap() {
            Ok(result) => result.map_err(|error: kube::Error| format!("{error:?}")),
            Err(_) => Err("no answer".into()),
        }
    }
}
