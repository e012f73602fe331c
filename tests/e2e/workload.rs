//! Workloads for the tests of groups, all made from `examples/`.

use std::net::{IpAddr, TcpListener, TcpStream};
use std::path::PathBuf;

use serde_json::{Value, json};

use lab::{BUSYBOX, Kind, Lab, Output, eventually, image_name, items, repo, secs};

/// The init container of every example.
pub const WAIT: &str = "belay-wait";

/// The objects in `examples/<name>.yaml`, with the lab's images.
pub fn example(name: &str) -> Vec<Value> {
    let text = std::fs::read_to_string(repo(&format!("examples/{name}.yaml"))).unwrap();
    let text = text.replace("image: busybox", &format!("image: {BUSYBOX}"));
    serde_saphyr::from_multiple(&text.replace("belay.invalid/belay:0.1.0", &image_name())).unwrap()
}

/// Makes a pod template run `belay wait` with these flags. It loses the affinity for the example's plane.
pub fn set_flags(template: &mut Value, flags: &str) {
    let words = ["wait", "--out", "/etc/peers"].into_iter().chain(flags.split_whitespace());
    template["spec"]["initContainers"][0]["args"] = words.collect();
    template["spec"]["affinity"].as_object_mut().and_then(|affinity| affinity.remove("nodeAffinity"));
}

/// The Service and the StatefulSet `train`, with this many replicas that run `belay wait` with `flags`.
pub fn statefulset(replicas: u32, flags: &str) -> [Value; 2] {
    let [service, mut set] = example("statefulset").try_into().unwrap();
    set["spec"]["replicas"] = replicas.into();
    set_flags(&mut set["spec"]["template"], flags);
    [service, set]
}

/// The Service `train`.
pub fn service() -> Value {
    example("statefulset").remove(0)
}

/// A pod with no owner that the Service `train` selects. It runs `belay wait` with `flags`, once.
pub fn bare_pod(name: &str, flags: &str) -> Value {
    let [_, set] = statefulset(1, flags);
    let mut pod = pod_from(&set["spec"]["template"], name, "train");
    pod["spec"]["restartPolicy"] = "Never".into();
    pod
}

/// A pod from a template, with the host name and subdomain that controllers give it.
pub fn pod_from(template: &Value, name: &str, subdomain: &str) -> Value {
    let identity = json!({"metadata": {"name": name}, "spec": {"hostname": name, "subdomain": subdomain}});
    with(with(json!({"apiVersion": "v1", "kind": "Pod"}), template.clone()), identity)
}

/// `base`, with `more` merged in.
pub fn with(mut base: Value, more: Value) -> Value {
    match more {
        Value::Object(fields) if base.is_object() => {
            for (key, value) in fields {
                base[&key] = with(base[&key].take(), value);
            }
            base
        }
        other => other,
    }
}

/// One field of every peer in a table.
pub fn column(table: &Value, field: &str) -> Vec<String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    items(&table["peers"]).iter().map(|peer| text(&peer[field])).collect()
}

/// One test's namespace. It enforces the `restricted` Pod Security level. Pods are named without it.
pub struct Tenant<'a> {
    pub lab: &'a Lab,
    pub namespace: String,
}

impl<'a> Tenant<'a> {
    pub fn new(lab: &'a Lab, name: &str) -> Self {
        let namespace = lab.namespace(name);
        let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
        lab.patch(Kind::NAMESPACE, name, &json!({"metadata": {"labels": labels}}));
        Self { lab, namespace }
    }

    /// `namespace/name`.
    pub fn at(&self, name: &str) -> String {
        format!("{}/{name}", self.namespace)
    }

    /// Creates an object of any kind here, and returns it as stored.
    #[track_caller]
    pub fn create(&self, object: &Value) -> Value {
        let (version, kind) = (object["apiVersion"].as_str().unwrap(), object["kind"].as_str().unwrap());
        let prefix = if version == "v1" { "/api/v1".into() } else { format!("/apis/{version}") };
        let kind = Kind(prefix.leak(), format!("{}s", kind.to_lowercase()).leak());
        self.lab.create(kind, &with(object.clone(), json!({"metadata": {"namespace": self.namespace}})))
    }

    #[track_caller]
    pub fn create_all(&self, objects: &[Value]) {
        objects.iter().for_each(|object| drop(self.create(object)));
    }

    #[track_caller]
    pub fn pod(&self, pod: &str) -> Value {
        eventually(&format!("pod {pod} exists"), secs(120), || self.lab.get(Kind::POD, &self.at(pod)))
    }

    /// Waits for the Job's pod of this index, and gives its name. The pod of a Job that is not Indexed has index 0.
    #[track_caller]
    pub fn job_pod(&self, job: &str, index: u32) -> String {
        eventually(&format!("Job {job} has pod {index}"), secs(120), || {
            let pods = self.lab.select(Kind::POD, &self.namespace, &format!("batch.kubernetes.io/job-name={job}"));
            let mut pods = pods.iter().map(|pod| &pod["metadata"]);
            let key = "batch.kubernetes.io/job-completion-index";
            Some(
                pods.find(|pod| pod["labels"][key].as_str().unwrap_or("0") == index.to_string())?["name"]
                    .as_str()?
                    .into(),
            )
        })
    }

    /// Deletes a pod, and waits until it is gone.
    #[track_caller]
    pub fn remove(&self, pod: &str) {
        self.lab.delete(Kind::POD, &self.at(pod));
        eventually(&format!("pod {pod} is gone"), secs(120), || self.lab.get(Kind::POD, &self.at(pod)).is_none());
    }

    /// The pod's `/etc/peers` on its node, while the pod runs.
    pub fn folder(&self, pod: &str) -> Option<PathBuf> {
        let pod = self.lab.get(Kind::POD, &self.at(pod))?;
        let (node, uid) = (pod["spec"]["nodeName"].as_str()?, pod["metadata"]["uid"].as_str()?);
        let path = format!("/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~empty-dir/belay-peers");
        Some(self.lab.node(node).host().path(&path))
    }

    /// Waits until the pod has this output file.
    #[track_caller]
    pub fn file(&self, pod: &str, name: &str) -> String {
        eventually(&format!("{pod} has {name}"), secs(180), || {
            let text = self.folder(pod).and_then(|folder| std::fs::read_to_string(folder.join(name)).ok());
            text.ok_or_else(|| self.log(pod))
        })
    }

    /// Waits until the pod is released, and gives its `peers.json`.
    #[track_caller]
    pub fn table(&self, pod: &str) -> Value {
        serde_json::from_str(&self.file(pod, "peers.json")).unwrap()
    }

    /// Waits until all `pods` are released, and checks that each has one table, in which they hold the ranks in order.
    #[track_caller]
    pub fn group(&self, pods: &[impl AsRef<str>]) -> Value {
        let pods: Vec<&str> = pods.iter().map(AsRef::as_ref).collect();
        let first = self.table(pods[0]);
        assert_eq!(column(&first, "pod"), pods);
        assert_eq!(first["size"], pods.len());
        for (rank, pod) in pods.iter().enumerate() {
            assert_eq!(self.table(pod), with(first.clone(), json!({"rank": rank})));
            assert_eq!(first["peers"][rank]["uid"], self.pod(pod)["metadata"]["uid"]);
        }
        first
    }

    /// What `belay wait` has printed in the pod.
    pub fn log(&self, pod: &str) -> String {
        self.lab.logs(&self.at(pod), WAIT)
    }

    /// Waits until `belay wait` in the pod has printed `text`.
    #[track_caller]
    pub fn await_log(&self, pod: &str, text: &str) {
        eventually(&format!("{pod} says {text:?}"), secs(180), || {
            let log = self.log(pod);
            if log.contains(text) { Ok(()) } else { Err(log) }
        });
    }

    /// Waits until `belay wait` has failed in the pod, with `cause` in its termination message and its log.
    #[track_caller]
    pub fn fails(&self, pod: &str, cause: &str) {
        let ended = eventually(&format!("belay wait ends in {pod}"), secs(180), || {
            let status = self.pod(pod)["status"]["initContainerStatuses"][0].clone();
            let ended = ["state", "lastState"].iter().find_map(|key| status[key].get("terminated").cloned());
            ended.ok_or_else(|| self.log(pod))
        });
        assert_eq!(ended["exitCode"], 1, "{ended}");
        assert!(ended["message"].as_str().is_some_and(|message| message.contains(cause)), "{ended}");
        self.await_log(pod, cause);
    }

    /// Waits until the pod has an Event with this reason that says `text`.
    #[track_caller]
    pub fn await_event(&self, pod: &str, reason: &str, text: &str) {
        eventually(&format!("{pod} has an Event {reason} that says {text:?}"), secs(120), || {
            let events = self.lab.list(Kind::EVENT, &self.namespace).into_iter();
            let events = events.filter(|event| event["involvedObject"]["name"] == pod && event["reason"] == reason);
            let messages: Vec<_> = events.map(|event| event["message"].to_string()).collect();
            if messages.iter().any(|message| message.contains(text)) { Ok(()) } else { Err(messages) }
        });
    }

    /// Runs `belay groups` on this namespace, from outside the cluster's nodes.
    pub fn groups(&self, words: &str) -> Output {
        self.lab.operator(&format!("groups -n {} {words}", self.namespace))
    }

    /// The names of the links in the pod, up or down, less the tunnels that some kernels put in every namespace.
    pub fn links(&self, pod: &str) -> Vec<String> {
        let links = self.lab.sh_in_pod_network(&self.at(pod), "ip -j -d link show").json();
        let is_made = |link: &&Value| link["linkinfo"]["info_data"]["remote"].is_null();
        items(&links).iter().filter(is_made).filter_map(|link| link["ifname"].as_str().map(str::to_owned)).collect()
    }

    /// Connects from one pod to `address` in another, and gives the source address that arrives there.
    pub fn connect(&self, from: &str, to: &str, address: IpAddr) -> IpAddr {
        let listener = self.lab.in_pod_network(&self.at(to), || TcpListener::bind((address, 0)).unwrap());
        let target = listener.local_addr().unwrap();
        let _stream =
            self.lab.in_pod_network(&self.at(from), || TcpStream::connect_timeout(&target, secs(20)).unwrap());
        listener.accept().unwrap().1.ip()
    }
}
