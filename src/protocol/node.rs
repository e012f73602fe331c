//! What fencing reads from a Node, and what that allows.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::ids::{BootId, NodeName, NodeUid, Version};
use super::operator_request::OperatorRequest;
use super::power::status::NodePower;
use super::record::{NodeMode, Record};
use super::unarmed::UnarmedReason;

/// The taint's key.
pub const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";
/// The taint's value.
pub const NODE_SHUTDOWN: &str = "nodeshutdown";
/// The taint's effect.
pub const NO_EXECUTE: &str = "NoExecute";
/// The key of the taint that keeps new pods off a fenced node until it has that one. Its value is the boot's ID.
pub const FENCED_TAINT: &str = "belay.dev/fenced";
/// Its effect.
pub const NO_SCHEDULE: &str = "NoSchedule";

/// One version of a Node.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    /// Its name.
    pub name: NodeName,
    /// Its UID.
    pub uid: NodeUid,
    /// The version.
    pub version: Version,
    /// The boot that its kubelet last reported.
    pub kubelet_boot: Option<BootId>,
    /// The boot that its agent last reported, in `belay.dev/boot-id`.
    pub agent_boot: Option<BootId>,
    /// Its Ready condition is true.
    pub ready: bool,
    /// Its kubelet reports that the container runtime is down.
    pub runtime_down: bool,
    /// It has a control-plane role.
    pub control_plane: bool,
    /// Its failure domain.
    pub zone: Option<Arc<str>>,
    /// Its addresses.
    pub addresses: Vec<IpAddr>,
    /// The most pods that its kubelet runs.
    pub pod_capacity: u16,
    /// The annotation `fencing/mode`, or else the label.
    pub mode: Option<Arc<str>>,
    /// The annotation `fencing/enabled`.
    pub enabled: Option<Arc<str>>,
    /// Until when `belay disarm` keeps it unarmed, by its own wall clock.
    pub disarmed_until: Option<SystemTime>,
    /// An operator's request for a fence.
    pub fence_request: Option<OperatorRequest>,
    /// The annotation `belay.dev/fencing` says `fenced`, as it does from the first step of a failover.
    pub says_fenced: bool,
    /// Its out-of-service taint.
    pub taint: Taint,
    /// The boot for which it has the taint [`FENCED_TAINT`].
    pub no_schedule: Option<BootId>,
    /// What only power fencing cares for.
    pub power: NodePower,
}

/// The state of a Node's out-of-service taint.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Taint {
    /// There is none.
    Absent,
    /// Someone removed Belay's by hand, and the annotation that marked it is left.
    Lifted(BootId),
    /// Belay put it there, for this boot.
    Ours(BootId),
    /// Someone else did.
    Foreign,
}

/// A change to a Node, made by compare-and-swap. It touches nothing but what it names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Edit {
    /// Set `belay.dev/boot-id`.
    SetBootId(BootId),
    /// Set it to what shows that this boot has withdrawn, and say that the node is unarmed.
    Withdraw(BootId),
    /// Add the taint in place of the `NoSchedule` one, and mark it as Belay's for this boot.
    Taint(BootId),
    /// Remove Belay's taint and its mark.
    Untaint,
    /// Add the taint [`FENCED_TAINT`] for this boot.
    NoSchedule(BootId),
    /// Remove that taint.
    AllowScheduling,
    /// Remove an operator's request for a fence.
    DropRequest,
}

/// Which nodes arm.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// None. Each fence that would have been made is reported.
    #[default]
    Observe,
    /// Those with the annotation or label `fencing/mode=taint`.
    Annotated,
    /// Those, and every worker that is a physical machine with a watchdog that can be stopped.
    Taint,
}

impl Node {
    /// Whether, for all that the API knows, this Node is still the boot that `record` is about (rule 8b).
    pub fn is_still(&self, record: &Record) -> bool {
        let boot = Some(&record.boot);
        self.uid == record.uid && self.kubelet_boot.as_ref() == boot && self.agent_boot.as_ref() == boot
    }

    /// Whether it shows that `boot` has withdrawn (rule 3i).
    pub fn shows_withdrawn(&self, boot: &BootId) -> bool {
        self.agent_boot == Some(boot.withdrawn())
    }

    /// Whether the config and the annotations let this node arm, or observe.
    pub fn desired_mode(&self, mode: Mode) -> Result<NodeMode, UnarmedReason> {
        // Any value but "true" disarms: a mistyped "false" must not leave a node armed during maintenance.
        if let Some(value) = self.enabled.as_ref().filter(|value| !value.eq_ignore_ascii_case("true")) {
            return Err(UnarmedReason::Disabled(value.clone()));
        }
        match (mode, &self.mode) {
            (_, Some(other)) if &**other != "taint" => Err(UnarmedReason::UnknownMode(other.clone())),
            (Mode::Observe, None) if self.control_plane => Err(UnarmedReason::ObserveMode),
            (Mode::Observe, _) => Ok(NodeMode::Observing),
            (Mode::Annotated, None) => Err(UnarmedReason::NotAnnotated),
            (Mode::Taint, None) if self.control_plane => Err(UnarmedReason::ControlPlane),
            (Mode::Annotated | Mode::Taint, _) => Ok(NodeMode::Armed),
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn node() -> Node {
        Node {
            name: "n".into(),
            uid: "u".into(),
            version: Version { uid: "u".into(), revision: "1".into() },
            kubelet_boot: None,
            agent_boot: None,
            ready: true,
            runtime_down: false,
            control_plane: false,
            zone: None,
            addresses: vec![],
            pod_capacity: 0,
            mode: None,
            enabled: None,
            disarmed_until: None,
            fence_request: None,
            says_fenced: false,
            taint: Taint::Absent,
            no_schedule: None,
            power: NodePower::default(),
        }
    }

    fn desired_mode(mode: Mode, control_plane: bool, annotation: Option<&str>, enabled: Option<&str>) -> String {
        let node = Node { control_plane, mode: annotation.map(Into::into), enabled: enabled.map(Into::into), ..node() };
        node.desired_mode(mode).map_or_else(|reason| reason.reason().into(), |mode| format!("{mode:?}"))
    }

    #[test]
    fn observe_mode_arms_no_node_whatever_its_annotations() {
        assert_eq!(desired_mode(Mode::Observe, false, Some("taint"), Some("true")), "Observing");
        assert_eq!(desired_mode(Mode::Observe, true, None, None), "ObserveMode");
    }

    #[test]
    fn annotated_mode_arms_only_annotated_nodes() {
        assert_eq!(desired_mode(Mode::Annotated, false, Some("taint"), None), "Armed");
        assert_eq!(desired_mode(Mode::Annotated, false, None, Some("true")), "NotAnnotated");
    }

    #[test]
    fn a_control_plane_node_arms_only_by_its_own_annotation() {
        assert_eq!(desired_mode(Mode::Taint, false, None, None), "Armed");
        assert_eq!(desired_mode(Mode::Taint, true, None, None), "ControlPlane");
        assert_eq!(desired_mode(Mode::Taint, true, Some("taint"), None), "Armed");
    }

    #[test]
    fn any_other_annotation_value_disarms() {
        for mode in ["flush", "delete", "none", "Taint", ""] {
            assert_eq!(desired_mode(Mode::Taint, false, Some(mode), None), "UnknownMode");
        }
        for enabled in ["false", "False", "no", "0", ""] {
            assert_eq!(desired_mode(Mode::Taint, false, Some("taint"), Some(enabled)), "Disabled");
        }
    }
}
