//! What runs when a fault strikes: under `belay run`, or with the best that a user can do without it.
//!
//! Without Belay a program exits when its peers fall silent, the kubelet starts it again, and it waits for them. The
//! lab has no DNS, so the ranks look each other up in their shared volume, which is as good as a DNS with no cache.

use serde_json::{Value, json};

use super::rig::Rig;
use crate::job::{self, Job, RANKS};
use lab::BUSYBOX;
use lab::pytorch::{Training, Workload};

const FINALIZER: &str = "example.com/hold";
const PUBLISH: &str = "echo $POD_IP >/checkpoints/address$INDEX";
/// `train.py`, with a timeout of 10 s where PyTorch's own is half an hour.
const IMPATIENT: &str = "import datetime, functools, train; \
    train.dist.init_process_group = functools.partial(train.dist.init_process_group, timeout=datetime.timedelta(0, 10)); \
    train.main()";

/// Starts `examples/counter.yaml`.
pub fn counter(rig: &Rig, kind: Workload) -> Job<'_> {
    let (job, [claim, service, mut set]) = (rig.new_job(), job::counter());
    job.provision();
    if !rig.has_belay {
        let script = &mut set["spec"]["template"]["spec"]["containers"][0]["command"][2];
        let changes = [
            ("next=", format!("{PUBLISH}; BELAY_RANK=$INDEX #")),
            ("until nc", format!("until next=$(cat /checkpoints/address$(((INDEX + 1) % {RANKS})) 2>&-) && nc")),
            // Only the second step shows that the ring is whole.
            ("read -r step; do", "read -t ${limit:-3600} -r step; do limit=${stepped:+5}; stepped=1".into()),
        ];
        for (old, new) in changes {
            let text = script.as_str().unwrap();
            assert!(text.contains(old), "the example no longer has {old}");
            *script = text.replace(old, &new).into();
        }
    }
    match kind {
        Workload::StatefulSet => start(rig, &job, set, "apps.kubernetes.io/pod-index", &[claim, service]),
        Workload::Job => {
            let mut object = indexed_job(set, RANKS);
            if !rig.has_belay {
                object["spec"]["template"]["spec"]["restartPolicy"] = "OnFailure".into();
            }
            start(rig, &job, object, "batch.kubernetes.io/job-completion-index", &[claim]);
        }
    }
    job
}

/// Starts `examples/pytorch.yaml` as a StatefulSet.
pub fn pytorch(rig: &Rig) -> Job<'_> {
    let (job, mut set) = (rig.new_job(), Training::workload(Workload::StatefulSet, &[]));
    Training::new(&rig.lab, &job.namespace);
    if !rig.has_belay {
        let script = format!(
            "{PUBLISH}; echo rank $INDEX starts torchrun; until [ -s /checkpoints/address0 ]; do sleep 0.1; done; \
             GLOO_SOCKET_IFNAME=eth0 exec torchrun --nnodes={RANKS} --node-rank=$INDEX --local-addr=$POD_IP \
             --master-addr=$(cat /checkpoints/address0) --no-python /opt/pytorch/bin/python -c '{IMPATIENT}'"
        );
        set["spec"]["template"]["spec"]["containers"][0]["command"] = json!(["sh", "-c", script]);
    }
    start(rig, &job, set, "apps.kubernetes.io/pod-index", &[Training::service()]);
    job
}

/// An Indexed Job with the pods of a StatefulSet.
pub fn indexed_job(mut set: Value, size: usize) -> Value {
    let mut template = set["spec"]["template"].take();
    template["spec"]["restartPolicy"] = "Never".into();
    json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": set["metadata"], "spec": {
        "completionMode": "Indexed", "completions": size, "parallelism": size, "template": template,
    }})
}

/// Puts one rank on each node.
fn start(rig: &Rig, job: &Job, mut workload: Value, index_label: &str, others: &[Value]) {
    let template = &mut workload["spec"]["template"];
    template["spec"]["terminationGracePeriodSeconds"] = 1.into();
    template["spec"]["topologySpreadConstraints"] = json!([{
        "maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "DoNotSchedule",
        "nodeTaintsPolicy": "Honor", "labelSelector": {"matchLabels": template["metadata"]["labels"]},
    }]);
    if !rig.has_belay {
        let field = |name, path| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
        let main = &mut template["spec"]["containers"][0];
        let own = [field("POD_IP", "status.podIP".into()), field("INDEX", format!("metadata.labels['{index_label}']"))];
        main["env"] = [lab::items(&main["env"]), &own].concat().into();
    }
    let objects = [others, &[workload]].concat();
    let manifest = if rig.has_belay { job::inject(&objects, &[]) } else { job::manifest(&objects) };
    rig.lab.apply(&job.namespace, &manifest);
}

/// The manifests of `count` pods that sleep on `node`: three whose label `app` is `job`, `tolerant` and `held`, and the rest.
pub fn crowd(node: &str, count: usize) -> [String; 2] {
    let pod = |app: &str| {
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": app, "labels": {"app": app}}, "spec": {
            "nodeSelector": {"kubernetes.io/hostname": node},
            "terminationGracePeriodSeconds": 1,
            "containers": [{"name": "main", "image": BUSYBOX, "command": ["sleep", "9999"]}],
        }})
    };
    let template = |app| json!({"metadata": {"labels": {"app": app}}, "spec": pod(app)["spec"]});
    let set = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": {"name": "crowd"}, "spec": {
        "replicas": count - 3, "selector": {"matchLabels": {"app": "crowd"}}, "template": template("crowd"),
    }});
    let mut job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "job"}, "spec": {
        "podFailurePolicy": {"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]},
        "template": template("job"),
    }});
    job["spec"]["template"]["spec"]["restartPolicy"] = "Never".into();
    let (mut tolerant, mut held) = (pod("tolerant"), pod("held"));
    tolerant["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
    held["metadata"]["finalizers"] = json!([FINALIZER]);
    [job::manifest(&[job, tolerant, held]), job::manifest(&[set])]
}
