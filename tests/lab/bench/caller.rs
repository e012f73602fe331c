//! Pods whose init container waits for its group in some way, and says when it begins and ends.

use std::fs;
use std::ops::Range;
use std::time::SystemTime;

use serde_json::{Value, json};

use lab::{Kind, Lab, Run, Spec, eventually, repo, secs, static_binary};

const IMAGE: &str = "lab.invalid/caller:1";
const INIT: &str = "belay-wait";

/// The planes `rail0` to `rail7`, in 172.20.0.0/16 to 172.27.0.0/16.
pub fn rails() -> impl Iterator<Item = (String, u8)> + Clone {
    (0..8).map(|rail| (format!("rail{rail}"), 20 + rail))
}

/// `belay wait` for a group of `size`, on that many of the [`rails`].
pub fn belay_wait(size: usize, planes: usize) -> String {
    let planes: String = rails().take(planes).map(|(name, _)| format!(" --plane {name}")).collect();
    format!("/belay wait --out /etc/peers --size {size} --rank-label rank{planes}")
}

/// Three nodes with Belay, the [`rails`], and an image that has both a shell and `/belay`.
pub fn boot() -> Lab {
    boot_with("")
}

/// The same, with more lines under `planes`.
pub fn boot_with(planes: &str) -> Lab {
    let plane = |(name, net)| {
        format!("- {{name: {name}, mode: macvlan, parent: eth1, subnet: 172.{net}.0.0/16, namespaces: '*'}}\n")
    };
    let config = format!("podCIDRs: [10.244.0.0/16]\nplanes:\n{}{planes}", rails().map(plane).collect::<String>());
    let lab = Lab::boot(Spec::new("callers").install(&config));
    let root = lab.dir().join("caller");
    std::process::Command::new("cp").arg("-a").arg(lab.dir().join("busybox")).arg(&root).run().ok();
    fs::copy(static_binary("belay"), root.join("belay")).unwrap();
    lab.load_image(IMAGE, &root, &[]);
    lab
}

/// The pods of one Service in the namespace `default`. The pod of rank 3 is `NAME-3`.
pub struct Group<'a> {
    pub lab: &'a Lab,
    pub name: String,
    pub restart_policy: &'static str,
}

impl Group<'_> {
    pub fn create_service(&self) {
        let spec = json!({"clusterIP": "None", "publishNotReadyAddresses": true, "selector": {"app": self.name}});
        self.lab.create(Kind::SERVICE, &json!({"metadata": {"name": self.name, "namespace": "default"}, "spec": spec}));
    }

    pub fn pod(&self, rank: usize) -> String {
        format!("default/{}-{rank}", self.name)
    }

    /// The pod of the shipped example, on `node`, with `script` as its init container.
    pub fn manifest(&self, rank: usize, node: &str, script: &str) -> Value {
        static TEMPLATE: std::sync::LazyLock<Value> = std::sync::LazyLock::new(|| {
            let example = fs::read_to_string(repo("examples/statefulset.yaml")).unwrap();
            serde_saphyr::from_multiple::<Value>(&example).unwrap()[1]["spec"]["template"]["spec"].take()
        });
        let (name, mut spec) = (format!("{}-{rank}", self.name), TEMPLATE.clone());
        (spec["nodeName"], spec["hostname"], spec["subdomain"]) = (node.into(), json!(name), json!(self.name));
        (spec["initContainers"][0]["image"], spec["containers"][0]["image"]) = (IMAGE.into(), IMAGE.into());
        spec["restartPolicy"] = self.restart_policy.into();
        // It lingers, because all nodes share this machine's cores, and a container's end takes 40 ms of them.
        spec["initContainers"][0]["args"] = json!(["sh", "-ec", format!("echo begins; {script}; echo ends; sleep 1")]);
        spec["containers"][0]["command"] = json!(["sh", "-c", "trap exit TERM; sleep 9999 & wait"]);
        let labels = json!({"app": self.name, "rank": rank.to_string()});
        json!({"metadata": {"name": name, "namespace": "default", "labels": labels}, "spec": spec})
    }

    /// Starts the pod of this rank, on the nodes in turn.
    pub fn start(&self, rank: usize, script: &str) {
        self.lab.create(Kind::POD, &self.manifest(rank, &format!("n{}", rank % 3 + 1), script));
    }

    /// Waits for the moment at which the pod `begins` or `ends` its wait.
    pub fn moment(&self, rank: usize, word: &str) -> SystemTime {
        let pod = self.pod(rank);
        eventually(&format!("{pod} {word}"), secs(300), || {
            self.lab.logged_at(&pod, INIT, word).ok_or_else(|| self.log(rank))
        })
    }

    pub fn log(&self, rank: usize) -> String {
        self.lab.logs(&self.pod(rank), INIT)
    }

    /// Deletes pods and their logs, and waits until they are gone.
    pub fn remove(&self, ranks: Range<usize>) {
        ranks.clone().for_each(|rank| self.lab.delete(Kind::POD, &self.pod(rank)));
        eventually("the pods go", secs(120), || {
            ranks.clone().all(|it| self.lab.get(Kind::POD, &self.pod(it)).is_none())
        });
        for node in self.lab.nodes() {
            node.sh(&format!("rm -rf /var/log/pods/default_{}-*", self.name)).ok();
        }
    }
}
