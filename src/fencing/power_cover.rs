//! Whether the power controller would switch a node off, judged from what it has written on the Node.
//!
//! This only informs. It reads no PodTemplate, so an agent's credentials are enough.

use std::sync::Arc;
use std::time::SystemTime;

use serde::Serialize;

use super::fleet::is_recent;
use crate::cluster::Cluster;
use crate::cluster::node_list::ListedNode;
use crate::protocol::node::{Mode, Node, Taint};
use crate::protocol::power::status::{Phase, PowerStatus};
use crate::protocol::record::Why;
use crate::protocol::unarmed::UnarmedReason;

/// Whether a replica of `belay power` leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum PowerController {
    /// One renews the leader's Lease.
    Up,
    /// None has lately, or none is installed.
    Down,
    /// That Lease could not be read, so the controller is taken to run.
    Unknown,
}

/// Power fencing of one node, as `belay nodes -o json` prints it.
#[derive(Debug, Serialize)]
pub struct PowerRow {
    /// The name of its PodTemplate.
    pub template: Arc<str>,
    /// It would be switched off and failed over, if it were lost now and the budget had room.
    pub ready: bool,
    /// Why not.
    pub why: Option<Why>,
    /// A fault that would not stop that.
    pub warning: Option<Why>,
    /// The fence that is under way, or that the node has yet to come back from.
    pub fence: Option<PowerFenceRow>,
}

/// One power fence.
#[derive(Debug, Serialize)]
pub struct PowerFenceRow {
    /// How far it has come.
    pub phase: Phase,
    /// The same for people, with the cause of a refusal or a failure.
    pub message: String,
    /// How many fencing Jobs it has had.
    pub attempts: u32,
    /// Its latest Job, while any may still run.
    pub job: Option<Arc<str>>,
}

impl PowerController {
    /// Reads the leader's Lease.
    pub async fn find(cluster: &Cluster) -> Self {
        match cluster.power_leader_renewed().await {
            Ok(renewed) if is_recent(renewed, SystemTime::now()) => Self::Up,
            Ok(_) => Self::Down,
            Err(_) => Self::Unknown,
        }
    }

    /// The same, unless none of `members` has any use for a controller.
    pub async fn find_for(cluster: &Cluster, members: &[ListedNode]) -> Option<Self> {
        members.iter().find_map(|member| template(&member.node))?;
        Some(Self::find(cluster).await)
    }
}

impl PowerRow {
    /// `None` for a node that has neither opted in nor names a template.
    pub(super) fn of(member: &ListedNode, controller: PowerController, now: SystemTime) -> Option<Self> {
        let power = &member.node.power;
        let why = switchable(member, controller, now).map_or_else(Some, |status| short_of_a_failover(member, status));
        Some(Self {
            template: template(&member.node)?.clone(),
            ready: why.is_none(),
            why,
            warning: hook_warning(&member.node),
            fence: power.fence().map(|fence| PowerFenceRow {
                phase: fence.phase,
                message: fence.message.clone(),
                attempts: fence.attempts,
                job: fence.job.as_ref().map(|job| job.name.clone()),
            }),
        })
    }
}

/// The name of the node's PodTemplate, if it has opted in or names one.
pub fn template(node: &Node) -> Option<&Arc<str>> {
    node.power.status().map(|status| &status.template).or(node.power.template.as_ref())
}

/// What is wrong with the node's after-hook.
pub fn hook_warning(node: &Node) -> Option<Why> {
    let warning = node.power.status()?.warning.as_ref()?;
    Some(because(&warning.reason, &format!("its after-hook would not run: {}", warning.message)))
}

/// The node's status if the controller, the annotations and the template are in order, whatever its agent does.
pub fn set_up(node: &Node, controller: PowerController) -> Result<&PowerStatus, Why> {
    if let Some(value) = node.enabled.as_ref().filter(|value| !value.eq_ignore_ascii_case("true")) {
        return Err(UnarmedReason::Disabled(value.clone()).why());
    }
    match (node.power.status(), controller) {
        (_, PowerController::Down) => Err(because(
            "NoController",
            "no power controller leads, so nothing would switch the node off; run `kubectl apply -k daemonset/power`, \
             or see why its pods in the namespace belay-power do not run",
        )),
        (Some(status), _) => status.problem.clone().map_or(Ok(status), Err),
        (None, _) if node.enabled.is_some() => Err(because(
            "NotCovered",
            "no power controller has taken the node on; see whether one runs in the namespace belay-power",
        )),
        (None, _) => Err(because(
            "NotEnabled",
            "the node names a fencing/template and has not opted in; annotate it with fencing/enabled=true",
        )),
    }
}

/// The node's status if a Job could be started for it now, in the controller's own order of checks.
pub(super) fn switchable(
    member: &ListedNode,
    controller: PowerController,
    now: SystemTime,
) -> Result<&PowerStatus, Why> {
    let node = &member.node;
    let status = set_up(node, controller)?;
    if let Some(until) = node.disarmed_until.filter(|until| *until > now) {
        return Err(UnarmedReason::Paused(until).why());
    }
    let Some(record) = member.record() else {
        return Err(because("NoAgent", "power fencing needs a Lease from the node's agent; see why that does not run"));
    };
    match record.mode_setting {
        None => Err(because("OldAgent", "the node's agent is of a release without power fencing; upgrade it")),
        Some(Mode::Observe) => Err(UnarmedReason::ObserveMode.why()),
        _ if member.has_withdrawn() => Err(UnarmedReason::Withdrawn.why()),
        _ if !node.is_still(record) => {
            Err(because("Rebooted", "the node has booted again, and its agent and kubelet have not both said so yet"))
        }
        _ if node.taint == Taint::Foreign => Err(UnarmedReason::ForeignTaint.why()),
        _ if record.mode().is_none() || matches!(node.taint, Taint::Ours(_)) => {
            Err(because("Fenced", "the node is fenced, and has not rejoined"))
        }
        _ => Ok(status),
    }
}

fn short_of_a_failover(member: &ListedNode, status: &PowerStatus) -> Option<Why> {
    if !status.fails_over {
        return Some(because("ModeNone", "with fencing/mode=none the node is switched off, and its pods are left"));
    }
    let wait = "Belay was stopped on the node, which may be rebooting, so it is switched off only after 10 minutes";
    member.record()?.is_stopped().then(|| because(UnarmedReason::Stopping.reason(), wait))
}

fn because(reason: &str, message: &str) -> Why {
    Why { reason: reason.into(), message: message.into() }
}
