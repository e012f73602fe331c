//! `belay planes`: each plane's pools, who holds them, and the nodes' links.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context as _, bail};

use super::output::{Output, by_message, headed, or_dash, word};
use crate::claims::largest_owners;
use crate::cluster::{Cluster, Failure};
use crate::config::{self, Config};
use crate::protocol::ids::listed;
use crate::status::planes::{AddressRow, LinkRow, LinkState, PlaneRow, Planes, PoolRow, survey};
use crate::text::first_few;

/// The most holders, and the most nodes, in one row of the overview.
const HOLDERS: usize = 3;
const NODES: usize = 8;

#[derive(clap::Args)]
#[command(after_help = "\
Each address of a claimed pool is one of these:
  HELD  A pod has it
  KEPT  Its rank has no pod on the plane now, and is expected back. No other pod gets it
  FREE  Any pod can get it

Exit codes:
  0  The planes were listed
  1  They could not be
  2  The command line is wrong")]
pub struct Args {
    /// Show only these planes, with a row for each address and each node
    #[arg(value_name = "PLANE")]
    names: Vec<String>,
    /// The config that defines the planes [default: the ConfigMap belay-config, or else /etc/belay/config.yaml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Credentials for the API server [default: $KUBECONFIG, ~/.kube/config, or the pod's]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let cluster = Cluster::connect(args.kubeconfig.as_deref()).await?;
    let config = match &args.config {
        Some(path) => Config::load(path)?,
        None => installed_config(&cluster).await?,
    };
    if let Some(name) = args.names.iter().find(|name| config.plane(name).is_none()) {
        bail!("there is no plane {name}; the config has {}", listed(config.planes.iter().map(|plane| &plane.name)));
    }
    let wanted = |plane: &str| args.names.is_empty() || args.names.iter().any(|name| name == plane);
    let planes = survey(&cluster, &config, wanted).await?;
    args.output.show(&planes, |planes| text(planes, !args.names.is_empty()))?;
    Ok(ExitCode::SUCCESS)
}

/// An agent's credentials may not read the ConfigMap, but wherever they are, so is the file.
async fn installed_config(cluster: &Cluster) -> anyhow::Result<Config> {
    let file = Path::new(config::DEFAULT_PATH);
    match cluster.config_text().await {
        Ok(text) => Config::parse(text.as_bytes()).context("invalid config in the ConfigMap belay-config"),
        Err(error) if !matches!(error.failure, Failure::Denied | Failure::NotFound) => Err(error.into()),
        Err(_) if file.exists() => Config::load(file),
        Err(error) => bail!("{error}; give the config with --config"),
    }
}

fn text(all: &Planes, in_detail: bool) -> String {
    let pools = all.planes.iter().flat_map(|plane| plane.pools.iter().map(move |pool| (plane, pool)));
    let headings = ["PLANE", "POOL", "NODES", "SIZE", "HELD", "KEPT", "FREE", "HOLDERS"];
    let mut parts = vec![section("", headings, pools.clone().map(|(plane, pool)| pool_cells(plane, pool)))];
    if in_detail {
        let used = pools.filter_map(|(_, pool)| pool.claims.as_ref()).flat_map(|claims| &claims.addresses);
        // Racks may share a pool.
        parts.push(addresses("", BTreeMap::from_iter(used.map(|it| (it.address, it))).into_values()));
    }
    parts.push(section("", ["PLANE", "MODE", "LINKS UP", "ON"], all.planes.iter().map(plane_cells)));
    let links = all.planes.iter().flat_map(|plane| plane.links.iter().map(move |link| (&plane.name, link)));
    parts.push(match in_detail {
        true => section("", ["PLANE", "NODE", "LINK", "AVOIDED", "MESSAGE"], links.map(link_cells)),
        false => all.planes.iter().map(link_notes).collect(),
    });
    parts.push(addresses("Held, and in no pool of the config:\n", all.outside.iter()));
    parts.push(all.warnings.iter().map(|warning| format!("Warning: {warning}\n")).collect());
    parts.insert(0, if all.planes.is_empty() { "The config has no planes.\n".into() } else { String::new() });
    parts.retain(|part| !part.is_empty());
    parts.join("\n")
}

/// A table under a title, or nothing if it has no rows.
fn section<const N: usize>(title: &str, headings: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.collect();
    if rows.is_empty() { String::new() } else { format!("{title}{}", headed(headings, rows)) }
}

fn pool_cells(plane: &PlaneRow, pool: &PoolRow) -> [String; 8] {
    let labels: Vec<_> = pool.node_selector.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let nodes = match (labels.is_empty(), plane.pools.iter().all(|pool| pool.node_selector.is_empty())) {
        (false, _) => labels.join(","),
        (true, true) => "all".into(),
        (true, false) => "others".into(),
    };
    let claims = pool.claims.as_ref();
    let holders = |rows: &[AddressRow]| largest_owners(rows.iter().map(|row| row.member.as_ref()), HOLDERS);
    [
        plane.name.clone(),
        pool.range.to_string(),
        nodes,
        count(pool.size),
        or_dash(claims.map(|claims| claims.held)),
        or_dash(claims.map(|claims| claims.kept)),
        or_dash(claims.map(|claims| count(claims.free))),
        claims.map_or("(derived addresses)".into(), |claims| holders(&claims.addresses)),
    ]
}

/// An IPv6 pool's size has twenty digits or more.
fn count(addresses: u128) -> String {
    if addresses > u32::MAX.into() { format!("{addresses:.1e}") } else { addresses.to_string() }
}

fn addresses<'a>(title: &str, rows: impl Iterator<Item = &'a AddressRow>) -> String {
    let cells = |row: &AddressRow| {
        let [plane, pod, node] = [&row.plane, &row.pod, &row.node].map(|cell| or_dash(cell.as_ref()));
        [plane, row.address.to_string(), word(&row.state), or_dash(row.member.as_ref()), pod, node]
    };
    section(title, ["PLANE", "ADDRESS", "STATE", "HOLDER", "POD", "NODE"], rows.map(cells))
}

fn plane_cells(plane: &PlaneRow) -> [String; 4] {
    let up: Vec<_> = plane.links.iter().filter(|link| link.state == LinkState::Up).map(|link| &link.node).collect();
    let [share, nodes] = match plane.links.len() {
        0 => ["-".into(), "-".into()],
        all => [format!("{}/{all}", up.len()), listed(first_few(up.into_iter(), NODES))],
    };
    [plane.name.clone(), plane.mode.to_string(), share, nodes]
}

fn link_cells((plane, link): (&String, &LinkRow)) -> [String; 5] {
    let avoided = if link.avoided { "yes" } else { "no" };
    [plane.clone(), link.node.clone(), word(&link.state), avoided.into(), link.message.clone()]
}

/// Why each other node cannot take the plane's pods.
fn link_notes(plane: &PlaneRow) -> String {
    let unfit = plane.links.iter().filter(|link| link.state != LinkState::Up || link.avoided);
    let notes = by_message(unfit.map(|link| (link.node.as_str(), link.message.clone())), "  ");
    if notes.is_empty() { notes } else { format!("Plane {}:\n{notes}", plane.name) }
}
