//! Why a NIC could not be configured, or failed its preflight.

/// A failure whose text names the plane, the cause and the fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct NicError {
    /// The kind of failure.
    pub fault: Fault,
    message: String,
}

/// The kinds of failure that callers tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The config has no such plane.
    UnknownPlane,
    /// The plane is not open to the pod's namespace.
    Closed,
    /// This pod cannot join the plane: it is outside `podCIDRs`, say, or has no NIC to adopt.
    Incompatible,
    /// The node has no NIC that can serve as the plane's parent.
    Parent,
    /// None of the plane's pools selects the node. Its label may be yet to come.
    NoPool,
    /// The kernel refused.
    Kernel,
    /// Something is not there yet, such as the pod's IP in the API or carrier on the parent.
    NotYet,
    /// A peer answers no probe.
    DeadPath,
    /// Two pods have different MTUs, or the path between them drops full-size packets.
    MtuMismatch,
    /// Two NICs hold one address.
    DuplicateAddress,
}

impl NicError {
    /// Whether the same call may work later, with nothing changed by hand. If not, fail the wait at once.
    pub fn is_retryable(&self) -> bool {
        matches!(self.fault, Fault::NotYet | Fault::NoPool | Fault::DeadPath)
    }

    /// For `map_err`. `what` reads like "open a netlink socket".
    pub(super) fn kernel(what: &str) -> impl FnOnce(std::io::Error) -> Self {
        move |error| Fault::Kernel.because(format!("cannot {what}: {error}"))
    }
}

impl Fault {
    pub(super) fn because(self, message: impl Into<String>) -> NicError {
        NicError { fault: self, message: message.into() }
    }

    pub(super) fn on(self, plane: &str, detail: impl std::fmt::Display) -> NicError {
        self.because(format!("plane {plane}: {detail}"))
    }
}
