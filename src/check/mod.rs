//! What `belay check` tests. Nothing here changes the host or the cluster.

mod addresses;
mod isolation;
mod planes;
mod platform;
mod power;
mod reach;
mod watchdog;

use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;

use self::isolation::Role;
use crate::cluster::Cluster;
use crate::cluster::access::{Access, SERVICE_ACCOUNT};
use crate::config::Config;
use crate::fencing::power_cover::PowerController;
use crate::keeper::HostPaths;
use crate::keeper::control::Link;
use crate::protocol::command::{Command, WatchdogState};
use crate::protocol::control::Request;
use crate::protocol::ids::listed;
use crate::protocol::node::Node;
use crate::text::first_few;

/// The most items that one finding names.
const NAMED: usize = 6;

/// The findings, as `belay check -o json` prints them.
#[derive(Debug, Serialize)]
pub struct Report {
    /// The version of this format.
    pub version: u32,
    /// Nothing failed.
    pub ok: bool,
    /// Every finding.
    pub findings: Vec<Finding>,
}

/// The result of one check.
#[derive(Debug, Serialize)]
pub struct Finding {
    /// How bad it is.
    pub level: Level,
    /// What was checked, such as `watchdog` or `plane data`.
    pub check: String,
    /// What was found.
    pub message: String,
    /// What to do, unless all is well.
    pub fix: Option<String>,
}

/// How bad a finding is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    /// All is well.
    Ok,
    /// It may be meant, or could not be told for sure.
    Warn,
    /// Belay would not work as configured.
    Fail,
}

/// Where the check runs.
pub struct NodeOptions {
    /// The host, and its keeper if it has one.
    pub paths: HostPaths,
    /// Credentials for the API server, if they were named.
    pub kubeconfig: Option<PathBuf>,
    /// How long other nodes may take to answer.
    pub limit: Duration,
}

/// Checks a valid config, and the host and the cluster if `options` says where they are.
pub async fn run(config: &Config, options: Option<&NodeOptions>) -> Vec<Finding> {
    let fencing = format!("mode {:?}, profile {:?}", config.fencing.mode, config.fencing.profile).to_lowercase();
    let mut found = vec![Finding::ok("config", "valid"), Finding::ok("fencing", fencing)];
    for plane in &config.planes {
        found.extend(planes::check(plane, options.is_some()).await);
    }
    let Some(options) = options else { return found };
    let keeper = Link::new(&options.paths.keeper_dir).call(&Request::Command(Command::Report)).await.ok();
    let held =
        keeper.as_ref().filter(|it| it.report.watchdog != WatchdogState::Idle).and_then(|it| it.report.params.as_ref());
    let (has_keeper, mut role, mut own, watchdog_at) = (keeper.is_some(), Role::default(), None, found.len());
    found.push(reach::port(config.fencing.port.get(), keeper.as_ref().and_then(|it| it.listening.clone().ok())));
    match Cluster::connect_on_node(options.kubeconfig.as_deref(), &options.paths.host()).await {
        Ok(cluster) => {
            if let Err(error) = in_cluster(config, options, &cluster, &mut role, &mut own, &mut found).await {
                found.push(Finding::fail("cluster", error, "check the credentials, and the way to the API server"));
            }
        }
        Err(error) if options.kubeconfig.is_some() => {
            found.push(Finding::fail("cluster", format!("{error:#}"), "correct --kubeconfig"));
        }
        Err(_) => {
            let skipped = "there are no credentials, so RBAC, other nodes' addresses and UDP reach were not checked";
            found.push(Finding::warn("cluster", skipped, "pass --kubeconfig"));
        }
    }
    let host = options.paths.host();
    found.extend(platform::selinux(&host));
    let consented = own.as_ref().is_some_and(|node| node.mode.as_deref() == Some("taint"));
    if let Some(finding) = own.and_then(|node| watchdog::not_needed(&config.fencing, &host, &node)) {
        found.insert(watchdog_at, finding);
        return found;
    }
    found.splice(
        watchdog_at..watchdog_at,
        watchdog::check(&config.fencing, &host, held.map(|it| &*it.device), consented),
    );
    found.push(isolation::check(&config.fencing, &options.paths, has_keeper, role));
    found
}

async fn in_cluster(
    config: &Config,
    options: &NodeOptions,
    cluster: &Cluster,
    role: &mut Role,
    own_node: &mut Option<Node>,
    found: &mut Vec<Finding>,
) -> anyhow::Result<()> {
    role.api_is_local = cluster.is_on_this_node();
    let access = cluster.agent_access().await?;
    found.push(rights(&access));
    if access.is_calling_agent {
        found.extend(platform::flow_control(cluster.leases_have_own_level().await?));
    }
    let members = cluster.node_list().await?;
    let own: Vec<_> = crate::sys::host::networks().iter().map(|(_, network)| network.addr()).collect();
    let here = members.iter().position(|it| it.node.addresses.iter().any(|ip| own.contains(ip)));
    role.control_plane = here.map(|here| members[here].node.control_plane);
    *own_node = here.map(|here| members[here].node.clone());
    if let Some(controller) = PowerController::find_for(cluster, &members).await {
        found.extend(power::check(config.fencing.mode, &members, controller));
    }
    found.extend(addresses::check(config, &members, &cluster.api_service_ips().await?));
    found.extend(reach::others(&config.fencing, cluster, &members, here, options.limit).await);
    found.extend(isolation::webhooks(&config.fencing, cluster).await);
    Ok(())
}

fn rights(Access { user, needed, lacking, .. }: &Access) -> Finding {
    if lacking.is_empty() {
        return Finding::ok("rbac", format!("{user} has all {needed} rights that an agent needs"));
    }
    if user != SERVICE_ACCOUNT {
        let fix = "bind this identity to the roles in daemonset/rbac.yaml, or check with an administrator's";
        return Finding::fail("rbac", format!("{user} may not {}", some_of(lacking)), fix);
    }
    match lacking.len() == *needed {
        true => Finding::warn("rbac", "Belay is not installed yet", "`kubectl apply -k daemonset/` grants its rights"),
        false => Finding::fail("rbac", format!("{user} may not {}", some_of(lacking)), "apply daemonset/rbac.yaml"),
    }
}

fn some_of(items: &[impl ToString]) -> String {
    listed(first_few(items.iter().map(ToString::to_string), NAMED))
}

impl Report {
    /// The report of these findings.
    pub fn of(findings: Vec<Finding>) -> Self {
        Self { version: 1, ok: findings.iter().all(|finding| finding.level != Level::Fail), findings }
    }
}

impl Finding {
    fn ok(check: &str, message: impl ToString) -> Self {
        Self { level: Level::Ok, check: check.into(), message: message.to_string(), fix: None }
    }

    fn warn(check: &str, message: impl ToString, fix: impl ToString) -> Self {
        Self { level: Level::Warn, fix: Some(fix.to_string()), ..Self::ok(check, message) }
    }

    /// A failure.
    pub fn fail(check: &str, message: impl ToString, fix: impl ToString) -> Self {
        Self { level: Level::Fail, ..Self::warn(check, message, fix) }
    }

    /// A failure from one of Belay's errors, which read "what is wrong; what to do".
    fn from_error(check: &str, error: &str, otherwise: &str) -> Self {
        let (message, fix) = error.split_once("; ").unwrap_or((error, otherwise));
        Self::fail(check, message, fix)
    }
}
