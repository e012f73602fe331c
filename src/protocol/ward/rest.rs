//! When the node's Lease may rest: it is then renewed once a minute, in place of every 10 s.
//!
//! A frequent write shows the agent that it has lost the API server, and shows others that the node is up. A kubelet that
//! the agent sees renewing its own Lease does both already.

use std::time::Duration;

use super::lease_writer::Facts;
use crate::protocol::ids::Version;
use crate::protocol::time::Time;
use crate::protocol::world::Watched;

/// How late a kubelet's renewal may be. A kubelet adds up to 4% to each wait, and the power controller allows 3 s.
const OVERDUE: Duration = Duration::from_secs(1);

/// What the writer has seen of its kubelet's Lease.
#[derive(Default)]
pub(super) struct Rest {
    version: Option<Version>,
    /// When the next renewal is overdue. The version with which a watch starts or resumes may be of any age.
    until: Time,
}

impl Rest {
    pub fn observe(&mut self, facts: &Facts) {
        let last = self.version.take();
        let Watched::Seen(kubelet) = &facts.kubelet else { return };
        if last.is_some_and(|last| last != kubelet.version) {
            self.until = facts.now + kubelet.renewal + OVERDUE;
        }
        self.version = Some(kubelet.version.clone());
    }

    /// Whether nobody needs a newer Lease. `belay fence` quotes it, and `belay disarm` may wait for it.
    pub fn is_allowed(&self, facts: &Facts) -> bool {
        let Some(node) = facts.view.node.as_ref().filter(|_| facts.view.report().is_some()) else { return false };
        let requested = node.fence_request.is_some()
            || node.power.marks.request.is_some()
            || node.disarmed_until.is_some_and(|until| until > facts.wall_clock);
        facts.now < self.until && node.ready && !requested
    }
}
