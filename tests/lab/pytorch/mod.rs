//! Real PyTorch in a lab: `examples/pytorch.yaml`, running `train.py` on the CPU with Gloo.
//!
//! PyTorch takes a gigabyte, so it is not in the image. Every pod mounts the one copy in the cache.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use serde::Deserialize;
use serde_json::{Value, json};

use super::command::tool;
use super::{Lab, Output, Run, WITNESS, eventually, image_name, repo, secs, static_binary, tools};

/// The number of pods, each of which runs one rank.
pub const RANKS: u32 = 3;
/// As in `train.py`.
pub const STEPS_PER_CHECKPOINT: u64 = 5;

const IMAGE: &str = "lab.invalid/pytorch:1";
const MOUNT: &str = "/opt/pytorch";
/// conda-forge's packages bring every library but glibc's.
const GLIBC: [&str; 7] =
    ["libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1", "libutil.so.1", "libresolv.so.2"];

/// The kind of object that owns the pods.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Workload {
    /// An Indexed Job, as in the example.
    Job,
    /// A StatefulSet with the same pod template.
    StatefulSet,
}

/// One rank's report of one training step.
#[derive(Clone, Debug, Deserialize)]
pub struct Step {
    /// From 1. It goes on from the checkpoint after a restart.
    pub number: u64,
    /// PyTorch's rank. Under c10d it need not be Belay's.
    pub rank: u32,
    /// `BELAY_GENERATION`, or 0 without `belay run`.
    pub generation: u32,
    /// Twice `number`, if all three ranks have taken part in every step.
    pub weight: f64,
    at: f64,
}

impl Step {
    /// When the step ended.
    pub fn at(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs_f64(self.at)
    }
}

/// One training job, whose pods have the label `app=train` and the container `main`.
pub struct Training<'a> {
    lab: &'a Lab,
    namespace: String,
}

impl Lab {
    /// Gives every node the image that a [`Training`] needs. The first call on a machine downloads PyTorch.
    pub fn load_pytorch(&self) {
        let root = self.dir().join("pytorch");
        tool("cp").arg("-a").arg(self.dir().join("busybox")).arg(&root).run().ok();
        let linked = tool("ldd").arg(prefix().join("bin/python")).run().ok();
        let path_of = |name| linked.split_whitespace().find(|word| word.starts_with('/') && word.contains(name));
        let (loader, libc) = (path_of("/ld-linux").unwrap(), Path::new(path_of("/libc.so").unwrap()));
        let libraries = GLIBC.map(|name| libc.with_file_name(name));
        tool("cp").args(["--dereference", "--parents", loader]).args(libraries).arg(&root).run().ok();

        // The package's own `torchrun` names the folder that it was installed in.
        let torchrun = format!("#!{MOUNT}/bin/python\nfrom torch.distributed.run import main\nmain()\n");
        tool("install").args(["-m755", "/dev/stdin"]).arg(root.join("bin/torchrun")).feed(&torchrun).ok();
        fs::write(root.join("train.py"), include_str!("train.py")).unwrap();
        self.load_image(IMAGE, &root, &[]);
    }
}

impl<'a> Training<'a> {
    /// Makes the volumes for a job in a namespace that this lab has not used before. Needs [`Lab::load_pytorch`].
    pub fn new(lab: &'a Lab, namespace: &str) -> Self {
        let training = Self { lab, namespace: namespace.into() };
        fs::create_dir(training.checkpoints()).unwrap();
        fs::set_permissions(training.checkpoints(), fs::Permissions::from_mode(0o777)).unwrap();
        // Claims, because a `restricted` namespace allows no `hostPath` in a pod.
        let mut objects = Vec::new();
        for (claim, path) in [("checkpoints", Path::new(WITNESS).join(namespace)), ("pytorch", prefix().into())] {
            objects.push(json!({
                "apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": format!("{namespace}-{claim}")},
                "spec": {
                    "accessModes": ["ReadWriteMany"], "capacity": {"storage": "1Gi"}, "hostPath": {"path": path},
                    "claimRef": {"namespace": namespace, "name": claim},
                },
            }));
            let mut object = example().remove(0);
            object["metadata"]["name"] = claim.into();
            objects.push(object);
        }
        lab.apply(namespace, &documents(&objects));
        training
    }

    /// The example's workload, with nothing of Belay in it. Its command is `torchrun` with these further flags.
    pub fn workload(kind: Workload, torchrun_flags: &[&str]) -> Value {
        let mut job = example().remove(1);
        let pod = &mut job["spec"]["template"]["spec"];
        push(&mut pod["volumes"], json!({"name": "pytorch", "persistentVolumeClaim": {"claimName": "pytorch"}}));
        let main = &mut pod["containers"][0];
        push(&mut main["volumeMounts"], json!({"name": "pytorch", "mountPath": MOUNT, "readOnly": true}));
        main["image"] = IMAGE.into();
        // All nodes share this machine's cores.
        main["env"] = json!([{"name": "OMP_NUM_THREADS", "value": "1"}]);
        main["command"].as_array_mut().unwrap().splice(1..1, torchrun_flags.iter().map(|flag| json!(flag)));
        if kind == Workload::Job {
            return job;
        }
        let mut template = job["spec"]["template"].take();
        template["spec"]["restartPolicy"] = "Always".into();
        json!({
            "apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": job["metadata"],
            "spec": {
                "serviceName": "train", "replicas": RANKS, "podManagementPolicy": "Parallel",
                "selector": {"matchLabels": template["metadata"]["labels"]}, "template": template,
            },
        })
    }

    /// The headless Service `train`, for the pods of a [`Training::workload`].
    pub fn service() -> Value {
        json!({
            "apiVersion": "v1", "kind": "Service", "metadata": {"name": "train"},
            "spec": {"clusterIP": "None", "selector": {"app": "train"}},
        })
    }

    /// Pipes `objects` through `belay inject` with these flags, and applies the result.
    pub fn start(&self, objects: &[Value], inject_flags: &[&str]) {
        let mut inject = Command::new(static_binary("belay"));
        inject.env("BELAY_IMAGE", image_name()).args(["inject", "-f", "-"]).args(inject_flags);
        self.lab.apply(&self.namespace, &inject.feed(&documents(objects)).ok());
    }

    /// Makes all ranks exit with 0 after their present step.
    pub fn finish(&self) {
        fs::write(self.checkpoints().join("stop"), "").unwrap();
    }

    /// What the pods have printed, node by node. A kubelet that runs deletes the logs of pods that are gone.
    pub fn log(&self) -> String {
        self.lab.nodes().iter().map(|node| node.logs(&format!("{}_", self.namespace), "main")).collect()
    }

    /// The steps in [`Training::log`], oldest first.
    pub fn steps(&self) -> Vec<Step> {
        let log = self.log();
        let reports = log.lines().filter_map(|line| serde_json::from_str(line.strip_prefix("step ")?).ok());
        let mut steps: Vec<Step> = reports.collect();
        steps.sort_by_key(Step::at);
        steps
    }

    /// Waits until every rank has made a step that is `wanted`, and gives the first such step of each, by rank.
    #[track_caller]
    pub fn await_step(&self, what: &str, wanted: impl Fn(&Step) -> bool) -> Vec<Step> {
        eventually(what, secs(240), || {
            let steps = self.steps();
            let first = |rank| steps.iter().find(|step| step.rank == rank && wanted(step)).cloned();
            (0..RANKS).map(first).collect::<Option<_>>().ok_or_else(|| steps.last().cloned())
        })
    }

    fn checkpoints(&self) -> PathBuf {
        self.lab.witness().join(&self.namespace)
    }
}

/// The conda environment with Python and PyTorch.
fn prefix() -> &'static Path {
    static PREFIX: LazyLock<Output> = LazyLock::new(|| tools::script("tools").arg("pytorch").run());
    tools::printed_path(&PREFIX)
}

/// The claim, and then the Job.
fn example() -> Vec<Value> {
    serde_saphyr::from_multiple(&fs::read_to_string(repo("examples/pytorch.yaml")).unwrap()).unwrap()
}

fn documents(objects: &[Value]) -> String {
    objects.iter().map(|object| format!("---\n{object}\n")).collect()
}

fn push(array: &mut Value, item: Value) {
    array.as_array_mut().unwrap().push(item);
}
