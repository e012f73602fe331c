//! `belay check`: tests a config, and this node against it, before a rollout.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use super::output::Output;
use crate::check::{self, Finding, Level, NodeOptions, Report};
use crate::config::{self, Config};
use crate::keeper::HostPaths;

#[derive(clap::Args)]
#[command(after_help = "\
It changes nothing, and never opens the watchdog. Run it as root on a node, or in the agent's container.
With credentials it also tests the cluster's addresses, the agent's rights, and UDP to a few other nodes.

Examples:
  belay check --config daemonset/config.yaml --offline
  belay check --config config.yaml --kubeconfig ~/.kube/config

Exit codes:
  0  Nothing failed; there may be warnings
  1  A check failed, or the config is invalid
  2  The command line is wrong")]
pub struct Args {
    /// The config file, or the ConfigMap manifest that holds it
    #[arg(long, value_name = "FILE", default_value = config::DEFAULT_PATH)]
    config: PathBuf,
    /// Check the file alone, and neither this machine nor the cluster
    #[arg(long)]
    offline: bool,
    /// Credentials for the API server [default: $KUBECONFIG, ~/.kube/config, or the pod's]
    #[arg(long, value_name = "FILE", conflicts_with = "offline")]
    kubeconfig: Option<PathBuf>,
    /// How long other nodes may take to answer over UDP
    #[arg(long, value_name = "DURATION", default_value = "3s", value_parser = humantime::parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    paths: HostPaths,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let options = NodeOptions { paths: args.paths, kubeconfig: args.kubeconfig, limit: args.timeout };
    let findings = match Config::load(&args.config) {
        Ok(config) => check::run(&config, (!args.offline).then_some(&options)).await,
        Err(error) if args.output.is_json() => vec![Finding::fail("config", format!("{error:#}"), "correct the file")],
        Err(error) => return Err(error),
    };
    let report = Report::of(findings);
    args.output.show(&report, text)?;
    Ok(if report.ok { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn text(report: &Report) -> String {
    let lines = report.findings.iter().map(|finding| {
        let mark = match finding.level {
            Level::Ok => "ok",
            Level::Warn => "warn",
            Level::Fail => "FAIL",
        };
        let fix = finding.fix.as_ref().map(|fix| format!("      fix: {fix}\n"));
        format!("{mark:<6}{}: {}\n{}", finding.check, finding.message, fix.unwrap_or_default())
    });
    lines.collect()
}
