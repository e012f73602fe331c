//! `belay groups`: the groups of pods in a cluster, from a laptop.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::ensure;

use super::output::{Output, headed, or_dash, table};
use crate::cluster::Cluster;
use crate::peers::survey::{GroupSummary, survey};

#[derive(clap::Args)]
#[command(after_help = "A group appears once one of its pods has called belay wait or belay run.")]
pub struct Args {
    /// Show this group, with a row for each rank
    #[arg(value_name = "NAME")]
    name: Option<String>,
    /// The namespace to look in [default: that of the kubeconfig's context]
    #[arg(long, short, value_name = "NAMESPACE")]
    namespace: Option<String>,
    /// Look in every namespace
    #[arg(long, short = 'A', conflicts_with = "namespace")]
    all_namespaces: bool,
    /// Credentials for the API server [default: $KUBECONFIG, ~/.kube/config, or the pod's]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

#[derive(serde::Serialize)]
struct Listing {
    groups: Vec<GroupSummary>,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    if let Some(namespace) = &args.namespace {
        ensure!(crate::config::is_dns_label(namespace), "{namespace:?} is not the name of a namespace");
    }
    let cluster = Cluster::connect(args.kubeconfig.as_deref()).await?;
    let namespace = (!args.all_namespaces).then(|| args.namespace.unwrap_or_else(|| cluster.default_namespace()));
    // The name of a LeaderWorkerSet's Service stands for all its groups.
    let is_named =
        |group: &str, name: &str| group.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'));
    let groups =
        survey(&cluster, namespace.as_deref(), |group| args.name.as_ref().is_none_or(|name| is_named(group, name)))
            .await?;
    let place = namespace.map_or("any namespace".into(), |namespace| format!("namespace {namespace}"));
    if let Some(name) = &args.name {
        ensure!(!groups.is_empty(), "there is no group {name} in {place}");
    }
    args.output.show(&Listing { groups }, |Listing { groups }| match args.name {
        Some(_) => groups.iter().map(details).collect::<Vec<_>>().join("\n"),
        None if groups.is_empty() => format!("There are no groups in {place}."),
        None => overview(groups),
    })?;
    Ok(ExitCode::SUCCESS)
}

fn overview(groups: &[GroupSummary]) -> String {
    let cells = |group: &GroupSummary| {
        let [generation, restarts] = [group.generation, group.restarts].map(or_dash);
        let waits_for = or_dash(group.waits_for.as_ref());
        [group.namespace.clone(), group.name.clone(), state(group), presence(group), generation, restarts, waits_for]
    };
    headed(["NAMESPACE", "GROUP", "STATE", "PRESENT", "GENERATION", "RESTARTS", "WAITS FOR"], groups.iter().map(cells))
}

fn details(group: &GroupSummary) -> String {
    let counted = |(restarts, failures)| format!("{restarts}; failures that count towards --max-restarts: {failures}");
    let summary = [
        ("Group:", Some(format!("{}/{}", group.namespace, group.name))),
        ("Workload:", group.workload.clone()),
        ("State:", Some(state(group))),
        ("Present:", Some(presence(group))),
        ("Generation:", group.generation.map(|generation| generation.to_string())),
        ("Restarts:", group.restarts.zip(group.failures).map(counted)),
        ("Last cause:", group.last_restart.as_ref().map(|cause| format!("{}, at {}", cause.message, cause.at))),
        ("Waits for:", group.waits_for.clone()),
    ];
    let ranks = group.ranks.iter().map(|it| {
        [
            it.rank.to_string(),
            or_dash(it.pod.as_ref()),
            or_dash(it.node.as_ref()),
            or_dash(it.address),
            it.state.clone(),
        ]
    });
    let summary = table(summary.into_iter().filter_map(|(label, text)| Some([label.into(), text?])));
    format!("{summary}\n{}", headed(["RANK", "POD", "NODE", "ADDRESS", "STATE"], ranks))
}

fn state(group: &GroupSummary) -> String {
    format!("{:?}", group.state).to_lowercase()
}

fn presence(group: &GroupSummary) -> String {
    format!("{}/{}", group.present, group.size.map_or("?".into(), |size| size.to_string()))
}
