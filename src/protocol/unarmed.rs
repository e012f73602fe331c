//! Why a node is not armed.

use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use super::command::{WatchdogFault, WatchdogFaultKind};
use super::record::Why;

/// Why a node is not armed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum UnarmedReason {
    /// The agent has just started.
    Starting,
    /// The agent or the keeper has been told to end.
    Stopping,
    /// The profile, the device or the Node has changed, which takes a new arming.
    Rearming,
    /// `fencing.mode` is `observe`.
    ObserveMode,
    /// `fencing.mode` is `annotated`, and the Node is not.
    NotAnnotated,
    /// A control-plane Node without its own annotation.
    ControlPlane,
    /// A virtual machine without its own annotation.
    VirtualMachine,
    /// A machine whose watchdog cannot be stopped, without its own annotation.
    Nowayout,
    /// It is fenced by switching it off, and by no watchdog.
    PowerOnly,
    /// `belay disarm` has asked for it, until this time.
    Paused(SystemTime),
    /// `fencing/enabled` has this value.
    Disabled(Arc<str>),
    /// `fencing/mode` has this value.
    UnknownMode(Arc<str>),
    /// The Node was deleted, or belongs to another machine now.
    NoNode,
    /// The kubelet has not reported this boot.
    KubeletBehind,
    /// Belay's taint stands, and waits for this.
    Rejoining(Arc<str>),
    /// It was fenced this many times in a row.
    FencedRepeatedly(u32),
    /// It went down armed this many times in a row, and has no taint.
    ResetRepeatedly(u32),
    /// It has barred its own taint, because it could not disarm through its Lease.
    Withdrawn,
    /// It was sealed, and the API server answered too late for a permit.
    SlowApi,
    /// Someone else's out-of-service taint stands.
    ForeignTaint,
    /// There is no other agent.
    Alone,
    /// There are other agents, but too few answer.
    NoGuardian,
    /// The keeper does not answer.
    NoKeeper,
    /// The keeper cannot save its state.
    CannotSave,
    /// The watchdog cannot be used.
    Watchdog(WatchdogFault),
    /// The node still runs although its watchdog should have fired.
    WatchdogFailed,
}

impl UnarmedReason {
    /// One word for it, as Leases, Events and conditions give it.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Starting => "Starting",
            Self::Stopping => "Stopping",
            Self::Rearming => "Rearming",
            Self::ObserveMode => "ObserveMode",
            Self::NotAnnotated => "NotAnnotated",
            Self::ControlPlane => "ControlPlane",
            Self::VirtualMachine | Self::Nowayout => "NeedsConsent",
            Self::PowerOnly => "PowerOnly",
            Self::Paused(_) => "Paused",
            Self::Disabled(_) => "Disabled",
            Self::UnknownMode(_) => "UnknownMode",
            Self::NoNode => "NoNode",
            Self::KubeletBehind => "KubeletBehind",
            Self::Rejoining(_) => "Rejoining",
            Self::FencedRepeatedly(_) => "FencedRepeatedly",
            Self::ResetRepeatedly(_) => "ResetRepeatedly",
            Self::Withdrawn => "Withdrawn",
            Self::SlowApi => "SlowApi",
            Self::ForeignTaint => "ForeignTaint",
            Self::Alone => "Alone",
            Self::NoGuardian => "NoGuardian",
            Self::NoKeeper => "NoKeeper",
            Self::CannotSave => "CannotSave",
            Self::Watchdog(fault) => match fault.kind {
                WatchdogFaultKind::Missing => "WatchdogMissing",
                WatchdogFaultKind::Busy => "WatchdogBusy",
                WatchdogFaultKind::StopsOnClose => "WatchdogStopsOnClose",
                WatchdogFaultKind::Unusable => "WatchdogUnusable",
            },
            Self::WatchdogFailed => "WatchdogFailed",
        }
    }

    /// Whether it is a fault, as opposed to a choice or a passing phase.
    pub fn is_fault(&self) -> bool {
        matches!(
            self,
            Self::UnknownMode(_)
                | Self::FencedRepeatedly(_)
                | Self::ResetRepeatedly(_)
                | Self::Alone
                | Self::NoGuardian
                | Self::NoKeeper
                | Self::CannotSave
                | Self::Watchdog(_)
                | Self::WatchdogFailed
        )
    }

    /// As the Lease holds it.
    pub fn why(&self) -> Why {
        Why { reason: self.reason().into(), message: self.to_string() }
    }
}

impl fmt::Display for UnarmedReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = match self {
            Self::Starting => "the agent is starting",
            Self::Stopping => {
                "Belay was stopped on this node, which is not protected until Belay runs there again; if that \
                 lasts, see why its pod or unit does not start"
            }
            Self::Rearming => "the profile, the device or the Node changed, so the node arms anew",
            Self::ObserveMode => "fencing.mode is observe, so fences are only reported",
            Self::NotAnnotated => "fencing.mode is annotated; annotate the Node with fencing/mode=taint to arm it",
            Self::ControlPlane => "a control-plane node arms only with its own annotation or label fencing/mode=taint",
            Self::VirtualMachine => {
                "this is a virtual machine, whose watchdog pauses with it, so a pod could run twice after a pause; to \
                 accept that, give the Node the annotation or label fencing/mode=taint"
            }
            Self::Nowayout => {
                "the watchdog cannot be stopped (nowayout), so removing Belay would take a reboot; to accept that, \
                 give the Node the annotation or label fencing/mode=taint"
            }
            Self::PowerOnly => {
                "the node does not fence itself, and fails over only once `belay power` has switched it off"
            }
            Self::Paused(until) => {
                &format!("`belay disarm` keeps the node unarmed until {}", humantime::format_rfc3339_seconds(*until))
            }
            Self::Disabled(value) => &format!("the Node is annotated fencing/enabled={value}"),
            Self::UnknownMode(mode) => {
                &format!("the Node is annotated fencing/mode={mode}, and only taint arms a node")
            }
            Self::NoNode => "the Node was deleted, or belongs to another machine now",
            Self::KubeletBehind => "the kubelet has not reported this boot's ID yet",
            Self::Rejoining(what) => &format!("the node was fenced, and its taint stays until {what}"),
            Self::FencedRepeatedly(times) => &format!(
                "the node went down {times} times in a row, so its taint stays; find the cause, then remove the taint \
                 node.kubernetes.io/out-of-service"
            ),
            Self::ResetRepeatedly(times) => &format!(
                "the node went down armed {times} times in a row, so it stays unarmed; find the cause, then run \
                 `belay disarm --for 1m` with the node's name, after which it arms again"
            ),
            Self::Withdrawn => "the node disarmed while its agent lacked credentials or a Lease, and arms anew",
            Self::SlowApi => {
                "the API server answered too slowly to renew the permit, so the node disarmed to lift its seal"
            }
            Self::ForeignTaint => "the Node has an out-of-service taint that Belay did not put there",
            Self::Alone => "there is no other agent to guard this node; fencing takes at least two nodes",
            Self::NoGuardian => "too few other agents answer heartbeats; let UDP on fencing.port pass between nodes",
            Self::NoKeeper => "belay-keeper does not answer; see its log",
            Self::CannotSave => "belay-keeper cannot save its state; see whether /run is full",
            Self::Watchdog(fault) => &fault.message,
            Self::WatchdogFailed => "the watchdog should have reset this node and did not; test it, then reboot",
        };
        f.write_str(text)
    }
}
