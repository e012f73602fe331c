//! `belay nodes`: fencing across the cluster, from its Nodes and Leases.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::SystemTime;

use anyhow::bail;

use super::output::{self, Output, by_message, headed, word};
use crate::cluster::Cluster;
use crate::fencing::fleet::{Failover, FencingState, Fleet, Row};
use crate::fencing::power_cover::{PowerController, PowerRow};

#[derive(clap::Args)]
#[command(after_help = "\
ISOLATION says what the node would do if it were cut off now, or in brackets once it is armed:
  seal      Its pods would run on, unheard, until the network is back or they are failed over
  reset     It would reboot; the reason follows the table

POWER, if any node has a power template, names that. In brackets follows the phase of a power fence, or why the node
would not fail over by power.

FAILOVER says what would happen if the node were cut off now:
  ready     It would be proven down or switched off, then tainted, and its pods deleted
  blocked   It would not; the reason follows the table
  underway  It is proven down or is being switched off, and is about to be tainted
  done      It is tainted, and has not rejoined

Exit codes:
  0  The nodes were listed
  1  They could not be
  2  The command line is wrong
  3  With --strict: a listed node's failover is not ready")]
pub struct Args {
    /// Show only these nodes
    #[arg(value_name = "NODE")]
    names: Vec<String>,
    /// Exit with 3 unless each listed node could be failed over now
    #[arg(long)]
    strict: bool,
    /// Credentials for the API server [default: $KUBECONFIG, ~/.kube/config, or the pod's]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let cluster = Cluster::connect(args.kubeconfig.as_deref()).await?;
    let members = cluster.node_list().await?;
    let now = SystemTime::now();
    let mut fleet = Fleet::of(&members, PowerController::find_for(&cluster, &members).await, now);
    if let Some(name) = args.names.iter().find(|name| fleet.nodes.iter().all(|row| row.name != **name)) {
        bail!("there is no node {name}");
    }
    fleet.nodes.retain(|row| args.names.is_empty() || args.names.contains(&row.name));
    if fleet.nodes.iter().any(Row::lacks_agent) {
        // The table is still right for a caller who may not list pods.
        fleet.explain_absent_agents(&cluster.stuck_agent_pods().await.unwrap_or_default());
    }
    args.output.show(&fleet, |fleet| text(fleet, now))?;
    Ok(output::verdict(!args.strict || fleet.nodes.iter().all(|row| row.failover == Failover::Ready)))
}

fn text(fleet: &Fleet, now: SystemTime) -> String {
    let rows = &fleet.nodes;
    let headings = ["NODE", "READY", "AGENT", "FENCING", "ISOLATION", "GUARDIANS", "POWER", "LAST FENCE", "FAILOVER"];
    let lines = rows.iter().map(|row| cells(row, now));
    let table = match rows.iter().any(|row| row.power.is_some()) {
        true => headed(headings, lines),
        false => headed(without_power(headings), lines.map(without_power)),
    };
    let reasons = rows.iter().filter_map(|row| Some((row.name.as_str(), row.why.as_ref()?.message.clone())));
    let actions = rows.iter().filter_map(|row| {
        let once = if row.fencing == Some(FencingState::Armed) { "" } else { "once armed, " };
        Some((row.name.as_str(), format!("{once}{}", row.on_isolation.as_ref()?)))
    });
    let actions = by_message(actions, "  ");
    let heading = if actions.is_empty() { "" } else { "\nIf it is cut off:\n" };
    format!("{table}\n{}\n{}{}{heading}{actions}", summary(rows), by_message(reasons, "  "), power_notes(fleet))
}

fn without_power<T>([node, ready, agent, fencing, isolation, guardians, _, fence, failover]: [T; 9]) -> [T; 8] {
    [node, ready, agent, fencing, isolation, guardians, fence, failover]
}

/// What there is to say of power fencing, beyond each node's reason.
fn power_notes(fleet: &Fleet) -> String {
    let powered = fleet.nodes.iter().filter_map(|row| Some((row, row.power.as_ref()?)));
    let notes = powered.clone().flat_map(|(row, power)| {
        let state = power.fence.as_ref().map(|fence| &fence.message).or(power.why.as_ref().map(|why| &why.message));
        let notes = state.into_iter().chain(power.warning.as_ref().map(|why| &why.message));
        let is_said = |note: &String| row.why.as_ref().is_some_and(|why| why.message == *note);
        notes.filter(move |note| !is_said(note)).map(|note| (row.name.as_str(), note.clone()))
    });
    let mut notes = by_message(notes, "  ");
    if fleet.power_controller == Some(PowerController::Unknown) && powered.count() > 0 {
        notes += "  This assumes that the controller runs: its Lease, belay-power/belay-power, could not be read.\n";
    }
    if notes.is_empty() { notes } else { format!("\nPower fencing:\n{notes}") }
}

fn power_cell(power: &PowerRow) -> String {
    match (&power.fence, &power.why) {
        (Some(fence), _) => format!("{} ({})", power.template, word(&fence.phase)),
        (None, Some(why)) => format!("{} ({})", power.template, why.reason),
        (None, None) => power.template.to_string(),
    }
}

/// A node that has been failed over is no node that could not be.
fn summary(rows: &[Row]) -> String {
    let count = |state| rows.iter().filter(|row| row.failover == state).count();
    let (ready, candidates) = (count(Failover::Ready), count(Failover::Ready) + count(Failover::Blocked));
    let fenced = |state, one: &str, many: &str| match count(state) {
        0 => None,
        1 => Some(format!("1 node {one} failed over.")),
        nodes => Some(format!("{nodes} nodes {many} failed over.")),
    };
    let sentences = [
        fenced(Failover::Done, "has been", "have been"),
        fenced(Failover::Underway, "is being", "are being"),
        (candidates > 0 || rows.is_empty()).then(|| {
            let other = if candidates < rows.len() { "other " } else { "" };
            format!("{ready} of {candidates} {other}nodes could be failed over now.")
        }),
    ];
    sentences.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

fn cells(row: &Row, now: SystemTime) -> [String; 9] {
    let guardians = row.guardians.iter().map(|it| if it.up { it.name.clone() } else { format!("{}(down)", it.name) });
    let fenced = row.last_fence.as_ref().map(|fence| {
        let since = humantime::parse_rfc3339(&fence.at).map(|at| now.duration_since(at).unwrap_or_default());
        since.map_or(fence.at.clone(), |since| format!("{} ago", output::age(since.as_secs())))
    });
    let reason = row.why.as_ref().filter(|_| row.failover == Failover::Blocked).map(|why| format!(" ({})", why.reason));
    let isolation = row.on_isolation.as_ref().map(|it| match row.fencing {
        Some(FencingState::Armed) => word(&it.action),
        _ => format!("({})", word(&it.action)),
    });
    [
        row.name.clone(),
        if row.ready { "yes" } else { "no" }.into(),
        word(&row.agent),
        row.fencing.as_ref().map_or("-".into(), |fencing| word(fencing)),
        isolation.unwrap_or("-".into()),
        if row.guardians.is_empty() { "-".into() } else { guardians.collect::<Vec<_>>().join(",") },
        row.power.as_ref().map_or("-".into(), power_cell),
        fenced.unwrap_or("-".into()),
        word(&row.failover) + &reason.unwrap_or_default(),
    ]
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fencing::fleet::tests::{NOW, fenced, member, power_fence, powered};
    use crate::protocol::node::Taint;
    use crate::protocol::unarmed::UnarmedReason;

    #[test]
    fn each_node_says_whether_it_seals_and_a_stopped_one_that_it_is_not_protected() {
        let seals = json!({"action": "seal", "why": "it can"});
        let unarmed = |reason: UnarmedReason| json!({"state": "Unarmed", "why": reason.why(), "onIsolation": seals});
        let members = [
            member("a", &["b"], json!({"onIsolation": seals})),
            member("b", &["a"], json!({"onIsolation": {"action": "reset", "why": "it has RDMA"}})),
            member("c", &["a"], Value::Null),
            member("d", &[], unarmed(UnarmedReason::ObserveMode)),
            member("e", &[], unarmed(UnarmedReason::Stopping)),
        ];
        let mut fleet = Fleet::of(&members, None, NOW);
        fleet.explain_absent_agents(&["a", "e"].map(|node| (node.into(), "ImagePullBackOff".into())).into());
        let expected = "\
NODE  READY  AGENT    FENCING  ISOLATION  GUARDIANS  LAST FENCE  FAILOVER
a     yes    up       armed    seal       b          -           ready
b     yes    up       armed    reset      a          -           ready
c     yes    up       armed    reset      a          -           ready
d     yes    up       unarmed  (seal)     -          -           blocked (ObserveMode)
e     yes    stopped  unarmed  -          -          -           blocked (Stopping)

3 of 5 nodes could be failed over now.
  e: STOPPED. Its pod is stuck: ImagePullBackOff
  d: fencing.mode is observe, so fences are only reported

If it is cut off:
  d: once armed, seals itself, because it can
  b: resets itself, because it has RDMA
  c: resets itself, because its agent is of a release that cannot seal
  a: seals itself, because it can
";
        let stopped = UnarmedReason::Stopping.to_string();
        assert!(stopped.contains("not protected"));
        assert_eq!(text(&fleet, NOW), expected.replace("STOPPED", &stopped));
    }

    #[test]
    fn each_node_shows_its_power_template_and_what_is_wrong_with_it() {
        let missing = json!({"reason": "TemplateMissing", "message": "it is missing"});
        let mut members = [
            powered("a", json!({"warning": missing})),
            powered("b", json!({"problem": missing})),
            powered("c", power_fence("failing")),
            member("d", &["a"], Value::Null),
            member("e", &["a"], Value::Null),
        ];
        members[3].node.power = members[1].node.power.clone();
        let expected = "\
NODE  READY  AGENT  FENCING  ISOLATION  GUARDIANS  POWER                   LAST FENCE  FAILOVER
a     yes    up     unarmed  -          -          ipmi                    -           ready
b     yes    up     unarmed  -          -          ipmi (TemplateMissing)  -           blocked (TemplateMissing)
c     yes    up     unarmed  -          -          ipmi (failing)          -           blocked (PowerFailing)
d     yes    up     armed    reset      a          ipmi (TemplateMissing)  -           ready
e     yes    up     armed    reset      a          -                       -           ready

3 of 5 nodes could be failed over now.
  c: it is failing
  b: it is missing

Power fencing:
  d: it is missing
  a: its after-hook would not run: it is missing
  This assumes that the controller runs";
        let shown = text(&Fleet::of(&members, Some(PowerController::Unknown), NOW), NOW);
        assert!(shown.starts_with(expected), "{shown}");
    }

    #[test]
    fn a_node_that_has_been_failed_over_is_counted_as_that() {
        let mut members = [member("a", &["b"], fenced(Some("FailedOver"))), member("b", &["a"], Value::Null)];
        members[0].node.taint = Taint::Ours("b1".into());
        let rows = Fleet::of(&members, None, NOW).nodes;
        assert_eq!(summary(&rows[..1]), "1 node has been failed over.");
        assert_eq!(summary(&rows), "1 node has been failed over. 0 of 1 other nodes could be failed over now.");
    }
}
