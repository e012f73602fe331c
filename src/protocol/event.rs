//! What an agent tells operators. Each event becomes a log line, an Event and a count.

use super::ids::{NodeName, NodeUid};
use super::record::Record;

/// Something that happened to a node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FenceEvent {
    /// The node.
    pub node: NodeName,
    /// Its UID.
    pub uid: NodeUid,
    /// What happened.
    pub reason: EventReason,
    /// Events of one reason, node and occasion are the same event, whichever agents give them.
    pub occasion: String,
    /// The detail.
    pub message: String,
}

/// What a [`FenceEvent`] is about. The names are the reasons of the Kubernetes Events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum EventReason {
    /// The node armed.
    Armed,
    /// It disarmed, by choice.
    Disarmed,
    /// It should be armed and cannot be.
    CannotArm,
    /// A guardian granted its fence request.
    FenceGranted,
    /// A guardian would grant its fence request, but the budget is spent.
    FenceRefused,
    /// It is proven to be down.
    Fenced,
    /// It is tainted, and its pods are deleted.
    FailedOver,
    /// It is tainted, but some of its pods are not gone.
    PodsRemain,
    /// It is proven to be down, but Belay does not taint it.
    NotTainted,
    /// It is silent, and too few of its guardians are left to prove that it is down.
    CannotProve,
    /// Observe mode: it would have been fenced.
    WouldFence,
    /// Observe mode: it would have reset itself.
    WouldReset,
    /// Observe mode: it would have sealed itself.
    WouldSeal,
    /// It was sealed, and is no longer.
    Unsealed,
    /// It is back from a reset.
    Rebooted,
    /// Its taint is removed.
    Rejoined,
    /// It runs, although its Lease says that this boot is over.
    RunningWhileFenced,
    /// It is lost, and will be switched off unless it is back within its `fencing/timeout`.
    PowerPending,
    /// A Job to switch it off has been started.
    PowerStarted,
    /// That Job has failed.
    PowerFailed,
    /// It should be switched off, and may not be.
    PowerRefused,
    /// There is no cause to switch it off any more.
    PowerCancelled,
    /// That Job has succeeded.
    SwitchedOff,
    /// Observe mode: it would have been switched off.
    WouldSwitchOff,
    /// The Job of its after-hook has failed.
    HookFailed,
}

impl EventReason {
    /// Whether an operator should look.
    pub fn is_warning(self) -> bool {
        !matches!(self, Self::Armed | Self::Disarmed | Self::Rejoined | Self::PowerCancelled)
    }
}

impl FenceEvent {
    /// An event about the boot that `record` names. `occasion` tells it from others of that boot.
    pub fn about(record: &Record, reason: EventReason, occasion: u64, message: String) -> Self {
        let occasion = format!("{}/{occasion}", record.boot);
        Self { node: record.node.clone(), uid: record.uid.clone(), reason, occasion, message }
    }
}
