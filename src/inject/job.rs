//! Fits a plan to each task of one job, and refuses a job whose pods would never pass the barrier.
//!
//! It judges by the layout that the agent will make of the same job.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, anyhow, bail, ensure};
use serde_json::Value;

use super::plan::{self, Plan, Subdomain};
use super::stages::Stages;
use super::{Injection, run};
use crate::peers::MAX_GROUP_SIZE;
use crate::workloads::{Framework, Layout, MAX_TASKS, Position, ServiceUse, Terms, WorkloadKind};
use crate::yaml::tree::Node;

/// The most dependencies in one job. Judging its start-up order takes time that grows with their cube.
const MAX_DEPENDENCIES: usize = 64;

/// What has been done to a manifest so far.
#[derive(Default)]
pub struct Outcome {
    pub changed: usize,
    pub warnings: Vec<String>,
    /// The name of every task that was seen.
    pub tasks: BTreeSet<String>,
}

/// The selector of each Service in a manifest, by namespace and name.
pub struct Services(HashMap<(String, String), Value>);

/// One pod template.
struct Part<'a> {
    task: String,
    spec: &'a mut Node,
    /// None if it is to have no Belay.
    plan: Option<Plan>,
}

impl Injection {
    pub(super) fn add_to_job(
        &self,
        (kind, framework): (&WorkloadKind, &Framework),
        spec: &mut Node,
        (services, namespace, job_name): (&Services, &str, Option<&str>),
        outcome: &mut Outcome,
    ) -> anyhow::Result<()> {
        let mut job = spec.to_json();
        (kind.defaults)(&mut job);
        let layout = framework.layout_of(&job);
        let dependencies: usize = layout.tasks.iter().map(|task| task.depends_on.len()).sum();
        ensure!(
            layout.check_tasks().is_ok() && dependencies <= MAX_DEPENDENCIES,
            "it is over the limit of {MAX_TASKS} tasks, or of {MAX_DEPENDENCIES} dependencies between them"
        );
        let label = framework.task_label;
        let part = |(task, spec): (String, _)| {
            let admits = |plan: &&Plan| label.is_none_or(|label| plan.selector().admits(label, &task));
            Part { plan: self.plan_for(&task).filter(admits).cloned(), task, spec }
        };
        let mut parts: Vec<_> = (kind.pod_specs)(spec).into_iter().map(part).collect();
        outcome.tasks.extend(parts.iter().map(|part| part.task.clone()).filter(|task| !task.is_empty()));
        if parts.iter().all(|part| part.plan.is_none()) {
            return Ok(());
        }
        if let Some(label) = label {
            self.spare_lone_stages(&layout, &mut parts, outcome);
            check_labels(&layout, framework, &parts)?;
            select_stages(&layout, label, &mut parts)?;
        }
        let subdomain = services.subdomain(framework, (namespace, job_name), &job, &parts);
        let in_task = |task: &str| format!("task {task}");
        let named =
            |task: &str, error: anyhow::Error| if task.is_empty() { error } else { error.context(in_task(task)) };
        for Part { task, spec, plan } in &mut parts {
            let Some(plan) = plan else { continue };
            fit(plan, (kind, framework), (&job, &layout), (task, spec), subdomain)
                .map_err(|error| named(task, error))?;
        }
        for part in &parts {
            check_peers(part, &parts, framework, &layout).map_err(|error| named(&part.task, error))?;
        }
        let is_ordered = |part: &Part| part.plan.as_ref().is_some_and(|plan| plan.request.follow_workload);
        if parts.iter().any(is_ordered)
            && layout.size() <= MAX_GROUP_SIZE.into()
            && layout.tasks.iter().any(|task| !layout.held_back_by(&task.name, Some(0)).is_empty())
        {
            let note = "its pods start in turn, so with --follow-workload none waits for those that start after it";
            outcome.warnings.push(format!("{note}; their addresses reach its files later"));
        }
        for Part { spec, plan, .. } in parts {
            match plan {
                Some(plan) => {
                    outcome.warnings.extend(plan.add_to(spec)?);
                    outcome.changed += 1;
                }
                None if plan::is_in(spec) => plan::remove_from(spec)?,
                None => {}
            }
        }
        Ok(())
    }

    /// In a pipeline, a stage of one pod has no peers. It is left out unless it was asked for, or all are like it.
    fn spare_lone_stages(&self, layout: &Layout, parts: &mut [Part], outcome: &mut Outcome) {
        let chosen = chosen(parts);
        // If the stages are in doubt, each task's own selector may yet settle them.
        let Ok(stages) = Stages::new(layout, |task| chosen.contains(task)) else { return };
        let is_lone = |task: &str| stages.is_lone(task);
        if !self.tasks.is_empty() || !stages.is_pipeline() || chosen.iter().all(|task| is_lone(task)) {
            return;
        }
        let has_own_flags = |task: &str| self.task_plans.iter().any(|(name, _)| name.eq_ignore_ascii_case(task));
        for part in parts.iter_mut().filter(|it| is_lone(&it.task) && !has_own_flags(&it.task) && !plan::is_in(it.spec))
        {
            if part.plan.take().is_some() {
                let task = &part.task;
                outcome.warnings.push(format!(
                    "task {task} is left as it is, since its one pod has no peers; --task can choose it"
                ));
            }
        }
    }
}

fn chosen(parts: &[Part]) -> BTreeSet<String> {
    parts.iter().filter(|part| part.plan.is_some()).map(|part| part.task.clone()).collect()
}

/// Refuses a task to which the agent would give no ranks, because only others have the injector's label.
fn check_labels(layout: &Layout, framework: &Framework, parts: &[Part]) -> anyhow::Result<()> {
    let Some(labelled) = layout.tasks.iter().find(|task| task.labelled) else { return Ok(()) };
    let needs_ranks = |part: &&Part| part.plan.as_ref().is_some_and(|plan| !plan.gives_ranks(framework));
    for Part { task, .. } in parts.iter().filter(needs_ranks) {
        ensure!(
            !layout.tasks.iter().any(|it| it.name == *task && !it.labelled && !it.unranked),
            "task {task} would have no ranks, since task {} has the label belay.dev/inject and it has not; \
             label both or neither, or leave it out with --task",
            labelled.name
        );
    }
    Ok(())
}

/// Makes the chosen tasks of each stage a group, with a selector wherever the agent would take other tasks.
fn select_stages(layout: &Layout, label: &str, parts: &mut [Part]) -> anyhow::Result<()> {
    let chosen = chosen(parts);
    for Part { task, plan, .. } in parts {
        let Some(plan) = plan.as_mut().filter(|plan| plan.request.rank_label.is_none()) else { continue };
        let selector = plan.selector();
        if !selector.is_only_about(Some(label)) {
            continue;
        }
        let stages = Stages::new(layout, |other| chosen.contains(other) && selector.admits(label, other))?;
        let peers: Vec<_> = stages.of(task).into_iter().map(|task| task.name.as_str()).collect();
        let taken = narrowed(layout, |task| selector.admits(label, task)).ranked_tasks();
        if taken != narrowed(layout, |it| peers.contains(&it)).ranked_tasks() {
            plan.select(label, &peers);
        }
    }
    Ok(())
}

fn narrowed(layout: &Layout, wanted: impl Fn(&str) -> bool) -> Layout {
    let mut layout = layout.clone();
    layout.narrow(wanted);
    layout
}

/// The part of the job that is the group of a pod with this plan.
fn group_of(plan: &Plan, framework: &Framework, layout: &Layout) -> Layout {
    let selector = plan.selector();
    narrowed(layout, |task| framework.task_label.is_none_or(|label| selector.admits(label, task)))
}

/// Adds the flags that one task needs in order to start.
fn fit(
    plan: &mut Plan,
    (kind, framework): (&WorkloadKind, &Framework),
    (job, layout): (&Value, &Layout),
    (task, spec): (&str, &Node),
    subdomain: Subdomain,
) -> anyhow::Result<()> {
    let indexed = layout.tasks.iter().all(|task| !task.by_name);
    let has_service = plan.settle_service(Some(framework), indexed, subdomain);
    plan.check_described(Some(framework), indexed, has_service)?;
    let probed = run::has_probe(spec, &["readinessProbe", "startupProbe"]);
    let by_service = has_service && (!indexed || framework.service == ServiceUse::None);
    let (group, mut in_order) = (group_of(plan, framework, layout), Ok(()));
    if !plan.request.no_barrier {
        let by_flags = plan.gives_ranks(framework) || by_service;
        // Flags can gather the pods of several workloads, but no pod that the start-up order holds back.
        if !by_flags || plan.request.selector.is_none() {
            in_order = fit_to_order(plan, &group, task, probed, by_flags);
        }
    }
    let mut terms = Terms {
        task: task.into(),
        runs: plan.runs(),
        waits: !plan.request.no_barrier,
        probed,
        has_service,
        size: plan.request.size,
        min: plan.request.min,
        selector: plan.request.selector.clone(),
        max_restarts: plan.max_restarts,
        sized_later: false,
    };
    (kind.review)(job, &mut terms).map_err(|cause| anyhow!(cause))?;
    // A TrainJob gives its runtime's tasks their sizes.
    if !plan.gives_ranks(framework) && !terms.sized_later {
        check_ranks(plan, &group, task)?;
    }
    in_order?;
    (plan.request.selector, plan.max_restarts, plan.sized_later) =
        (terms.selector, terms.max_restarts, terms.sized_later);
    Ok(plan.request.validate()?)
}

/// Refuses a group that has no ranks, or none for some pods of `task`.
fn check_ranks(plan: &Plan, group: &Layout, task: &str) -> anyhow::Result<()> {
    ensure!(
        plan.request.no_barrier || !group.tasks.iter().all(|task| task.unranked),
        "its pods have no ranks, so its group would be empty; choose the workers too, or pass --no-barrier"
    );
    let end = group.spans().find(|(it, ranks)| it.name == task && !ranks.is_empty()).map_or(0, |(_, ranks)| ranks.end);
    if let Some(size) = plan.request.size.filter(|size| *size < end) {
        bail!("its pods have ranks up to {}, and would fail under --size {size}; pass --min in its place", end - 1);
    }
    Ok(())
}

/// Makes the first pod of `task` wait for no more pods than can be there while it waits.
fn fit_to_order(plan: &mut Plan, group: &Layout, task: &str, probed: bool, by_flags: bool) -> anyhow::Result<()> {
    ensure!(group.size() <= MAX_GROUP_SIZE.into(), "a group may have at most {MAX_GROUP_SIZE} ranks");
    let (size, ready) = (group.size() as u32, plan.runs() && !probed);
    // A LeaderWorkerSet's leader may be made from the workers' template, so the first task answers for itself too.
    let first = |task: &str| {
        let index = group.tasks.iter().find(|it| it.name == task).map_or(0, |it| it.first_index);
        group.placer()(&Position::new(task, index)).rank()
    };
    let tasks = [task, if group.tasks.first().is_some_and(|it| it.name == "leader") { "leader" } else { task }];
    let blocked = |ready| {
        let ranks = tasks.iter().map(|task| group.blocked_by(task, first(task), ready));
        ranks.map(|ranks| ranks.iter().filter(|rank| plan.request.size.is_none_or(|size| **rank < size)).count()).max()
    };
    let (for_good, now) = (blocked(true).unwrap_or(0) as u32, blocked(ready).unwrap_or(0) as u32);
    let request = &mut plan.request;
    // A manifest does not say how many pods a DaemonSet has.
    if let Some(asked) = request.min.or(request.size).filter(|asked| !by_flags && size > 0 && *asked > size) {
        bail!("it would wait for {asked} pods, and its group has {size}; lower --min or --size");
    }
    if request.min.is_none() && !by_flags {
        let is_elastic =
            request.size.is_none() && group.spare > 0 && group.tasks.iter().any(|it| !it.unranked && it.spare > 0);
        if matches!(plan.method, plan::Method::Wait { .. }) {
            request.follow_workload |= now > for_good || is_elastic;
        } else if is_elastic {
            request.min = Some(least(group)?);
        }
    }
    let (blocked, size) =
        (if request.follow_workload && !by_flags { for_good } else { now }, request.size.unwrap_or(size));
    if blocked > 0 && request.min.unwrap_or(size) > size.saturating_sub(blocked) {
        let order = group.order_fix.unwrap_or_default();
        let or_wait = if now > for_good && plan.runs() { ", or leave out --run" } else { "" };
        let most = size.saturating_sub(blocked).max(1);
        bail!(
            "its first pod would wait for ever; pass --no-barrier or --min {most}{or_wait}. In a new workload: {order}"
        );
    }
    Ok(())
}

/// The `--min` that says what `group` needs, if one number can.
fn least(group: &Layout) -> anyhow::Result<u32> {
    let size = group.size() as u32;
    let spare = group.spare_among(&Vec::from_iter(0..size));
    let least = (size - spare).max(1);
    if let Some(task) = group.tasks.iter().find(|task| u64::from(task.spare) < task.ranks().min(spare.into())) {
        bail!(
            "the job can run with {least} of its {size} pods, but belay run cannot tell which, and could go on with \
             too few of task {}; leave out --run, or pass --size {size} to wait for all, or --min {least} to take any",
            task.name
        );
    }
    Ok(least)
}

/// Refuses a task that would wait for pods which never count for it.
fn check_peers(part: &Part, parts: &[Part], framework: &Framework, layout: &Layout) -> anyhow::Result<()> {
    let Some(plan) = &part.plan else { return Ok(()) };
    if plan.request.allows_partial() || plan.gives_ranks(framework) {
        return Ok(());
    }
    let group = group_of(plan, framework, layout);
    let ranked = group.ranked_tasks();
    for other in parts.iter().filter(|other| ranked.contains(&other.task)) {
        let waits = format!("it would wait for ever for task {}, which", other.task);
        let fix = "give both the same flags, or give this one --no-barrier";
        let theirs = other.plan.as_ref().with_context(|| format!("{waits} is not chosen; {fix}"))?;
        if let Some(plane) = plan.request.planes.iter().find(|plane| !theirs.request.planes.contains(plane)) {
            bail!("{waits} lacks plane {plane}; {fix}");
        }
        let group = |plan: &Plan| {
            let request = plan.request.clone();
            (plan.runs(), request.no_barrier, request.service, request.size, request.rank_label, request.selector)
        };
        ensure!(!plan.runs() || group(plan) == group(theirs), "{waits} is not in the same group of belay run; {fix}");
    }
    Ok(())
}

impl Services {
    pub fn among<'a>(objects: impl Iterator<Item = &'a Node>) -> Self {
        let services =
            objects.filter(|it| (it.text_at("apiVersion"), it.text_at("kind")) == (Some("v1"), Some("Service")));
        let entry = |service: &Node| {
            let [namespace, name] =
                ["metadata.namespace", "metadata.name"].map(|it| service.text_at(it).unwrap_or_default());
            Some(((namespace.to_owned(), name.to_owned()), service.at("spec.selector")?.to_json()))
        };
        Self(services.filter_map(entry).collect())
    }

    /// The same for all of a job's pods, since they must agree on whether they have a Service. `job_name` is that
    /// of a Job, which its pods get as a label.
    fn subdomain(
        &self,
        framework: &Framework,
        (namespace, job_name): (&str, Option<&str>),
        job: &Value,
        parts: &[Part],
    ) -> Subdomain {
        let name = job["serviceName"].as_str().or_else(|| parts.iter().find_map(|part| part.spec.text_at("subdomain")));
        let Some(name) = name.filter(|name| !name.is_empty()) else { return Subdomain::Unset };
        let selector = self.0.get(&(namespace.into(), name.into())).and_then(Value::as_object);
        let labels = &job["template"]["metadata"]["labels"];
        let matches = |(key, value): (&String, &Value)| match key.trim_start_matches("batch.kubernetes.io/") {
            "job-name" => job_name.is_some_and(|name| value == name),
            _ => labels[key] == *value,
        };
        let is_users = framework.service == ServiceUse::User;
        match selector.is_some_and(|selector| is_users && !selector.is_empty() && selector.iter().all(matches)) {
            true => Subdomain::Served,
            false => Subdomain::Doubtful,
        }
    }
}
