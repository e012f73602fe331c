//! Where each kind of object keeps its pod templates, and what in it would keep the barrier shut.

use crate::yaml::tree::Node;

pub const KNOWN: &str = "Belay knows StatefulSet, Job, CronJob, JobSet, Volcano's Job, LeaderWorkerSet and MPIJob, \
                         and with --size, --min or --no-barrier also Pod, Deployment and ReplicaSet";

/// The `spec` of each pod that `object` makes, if it is a workload that can wait with these flags.
pub fn pod_specs<'a>(object: &'a mut Node, flags: &[String]) -> Vec<&'a mut Node> {
    let counted = has(flags, &["--size", "--min", "--no-barrier"]);
    let path = match kind(object) {
        ("apps", "StatefulSet") | ("batch", "Job") => "spec.template.spec",
        ("apps", "Deployment" | "ReplicaSet") if counted => "spec.template.spec",
        ("v1", "Pod") if counted => "spec",
        ("batch", "CronJob") => "spec.jobTemplate.spec.template.spec",
        ("batch.volcano.sh", "Job") => "spec.tasks.*.template.spec",
        ("leaderworkerset.x-k8s.io", "LeaderWorkerSet") => "spec.leaderWorkerTemplate.*.spec",
        ("kubeflow.org", "MPIJob") => "spec.mpiReplicaSpecs.*.template.spec",
        ("jobset.x-k8s.io", "JobSet") => {
            let preludes = preludes(object);
            let mut jobs = object.all_mut("spec.replicatedJobs.*");
            jobs.retain(|job| !is_among(job, &preludes));
            return jobs.into_iter().flat_map(|job| job.all_mut("template.spec.template.spec")).collect();
        }
        _ => return Vec::new(),
    };
    object.all_mut(path)
}

pub fn warnings(object: &Node, flags: &[String]) -> Vec<String> {
    let is = |path: &str, value: &str| object.text_at(path) == Some(value);
    let mut warnings = Vec::new();
    let mut warn = |when: bool, unless: &[&str], text: &str| {
        warnings.extend((when && !has(flags, unless) && !has(flags, &["--no-barrier"])).then(|| text.to_owned()));
    };
    let mut ordered = |when: bool, fix: &str| {
        warn(
            when,
            &["--min", "--selector"],
            &format!("its pods start in turn, so the first cannot wait for the rest; {fix}"),
        );
    };
    match kind(object) {
        ("apps", "StatefulSet") => {
            ordered(!is("spec.podManagementPolicy", "Parallel"), "set podManagementPolicy: Parallel");
        }
        ("leaderworkerset.x-k8s.io", "LeaderWorkerSet") => {
            ordered(is("spec.startupPolicy", "LeaderReady"), "set startupPolicy: LeaderCreated");
        }
        ("jobset.x-k8s.io", "JobSet") => {
            let mut needs = object.items_at("spec.replicatedJobs").iter().flat_map(|job| job.items_at("dependsOn"));
            ordered(is("spec.startupPolicy.startupPolicyOrder", "InOrder"), "set startupPolicyOrder: AnyOrder");
            ordered(needs.any(|need| need.text_at("status") == Some("Ready")), "remove dependsOn");
            let mut jobs =
                object.items_at("spec.replicatedJobs").iter().filter(|job| !is_among(job, &preludes(object)));
            let in_batches = jobs.any(|job| job.at("template.spec").is_some_and(runs_in_batches));
            ordered(in_batches, "make parallelism equal completions");
        }
        ("batch.volcano.sh", "Job") => {
            ordered(
                object.items_at("spec.tasks").iter().any(|task| task.at("dependsOn").is_some()),
                "remove dependsOn",
            );
            warn(object.at("spec.plugins.svc").is_none(), &["--service"], "it has no Service; add plugins: {svc: []}");
        }
        ("kubeflow.org", "MPIJob") => {
            let last = is("spec.launcherCreationPolicy", "WaitForWorkersReady");
            ordered(last && is("spec.runLauncherAsWorker", "true"), "set launcherCreationPolicy: AtStartup");
        }
        ("batch", kind @ ("Job" | "CronJob")) => {
            let Some(job) = object.at(if kind == "Job" { "spec" } else { "spec.jobTemplate.spec" }) else {
                return Vec::new();
            };
            ordered(runs_in_batches(job), "make parallelism equal completions");
            let no_ranks = "its pods have no ranks; set completionMode: Indexed, or pass --size";
            warn(job.text_at("completionMode") != Some("Indexed"), &["--size", "--min"], no_ranks);
            let no_service = "its pods name no Service; set subdomain in the template, or pass --service";
            warn(job.at("template.spec.subdomain").is_none(), &["--service"], no_service);
        }
        ("apps", "Deployment" | "ReplicaSet") | ("v1", "Pod") => {
            warn(
                true,
                &["--size", "--min"],
                "left as it is, because it does not say how large its group is; pass --size, --min or --no-barrier",
            );
        }
        _ => {}
    }
    warnings
}

/// A JobSet's jobs that must complete before another starts, and so are no part of the group.
fn preludes(set: &Node) -> Vec<String> {
    let needs = set.items_at("spec.replicatedJobs").iter().flat_map(|job| job.items_at("dependsOn"));
    let preludes = needs.filter(|need| need.text_at("status") == Some("Complete"));
    preludes.filter_map(|need| Some(need.text_at("name")?.into())).collect()
}

fn is_among(job: &Node, names: &[String]) -> bool {
    names.iter().any(|name| job.text_at("name") == Some(name))
}

/// Whether a Job's `spec` has more completions than pods at a time.
fn runs_in_batches(job: &Node) -> bool {
    let number = |key: &str| job.text_at(key)?.parse::<u64>().ok();
    number("completions") > number("parallelism").or(Some(1))
}

/// Its API group, or `v1` for the core group, and its kind.
fn kind(object: &Node) -> (&str, &str) {
    let group = object.text_at("apiVersion").and_then(|version| version.split('/').next());
    (group.unwrap_or_default(), object.text_at("kind").unwrap_or_default())
}

fn has(flags: &[String], any_of: &[&str]) -> bool {
    flags.iter().any(|flag| any_of.contains(&flag.as_str()))
}
