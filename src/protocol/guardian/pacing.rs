//! Taking turns when many nodes are lost at once, so that their failovers do not flood the API server.
//!
//! A guardian that has lost guardians of its own together with a ward takes the loss to be wide. Each ward then has a turn,
//! which follows from its name, and its guardians follow one another within that. A turn only ever delays a proof.

use std::time::Duration;

use crate::protocol::agent::Agent;
use crate::protocol::choice::share_of;
use crate::protocol::command::{Command, GuardianStatus, Report, WardStatus};
use crate::protocol::ids::NodeName;
use crate::protocol::record::Record;
use crate::protocol::time::Time;
use crate::protocol::world::Base;

/// The turns take this long for each node of the cluster, beyond those whose failovers an API server takes at once.
const FOR_EACH_NODE: Duration = Duration::from_millis(15);
const AT_ONCE: usize = 100;
/// Nodes that fall silent within this time of each other were lost together.
const TOGETHER: Duration = Duration::from_secs(10);
/// The time from one guardian's try to the next one's. A failover that goes well is over by then.
const BETWEEN_GUARDIANS: Duration = Duration::from_secs(2);
/// The survivors have replaced their lost guardians by then.
const AFTERMATH: Duration = Duration::from_secs(120);

/// When the guardians of a ward that was lost with many others first read its Lease.
#[derive(Clone, Copy)]
pub(super) struct Turn(pub Time);

impl Turn {
    /// When `guardian` tries to prove the ward down, if rule 7 lets it by then.
    pub fn to_prove(self, record: &Record, guardian: &NodeName) -> Time {
        let place = record.guardians.iter().position(|it| it.name == *guardian).unwrap_or_default();
        self.0 + record.timing.fence_delay() + BETWEEN_GUARDIANS * place as u32
    }
}

/// The time over which the turns are spread in a cluster of this many nodes.
pub(in crate::protocol) fn all_turns(nodes: usize) -> Duration {
    FOR_EACH_NODE * nodes.saturating_sub(AT_ONCE) as u32
}

impl<W: Base> Agent<W> {
    /// Holds back a ward's first read while answers are still out that would show whether it was lost alone.
    pub(super) async fn await_own_guardians(&self, ward: &NodeName) {
        let Some(heartbeat) = self.report().map(|report| report.timing.heartbeat()) else { return };
        if self.turn_if_silent_for(heartbeat, ward).is_some() {
            self.sleep(heartbeat / 2).await;
            self.command_keeper(Command::Report).await;
        }
    }

    /// The turn of this ward, if it was lost with many others.
    pub(super) fn turn_of(&self, ward: &NodeName) -> Option<Turn> {
        let turn = self.turn_if_silent_for(self.report()?.timing.heartbeat() * 3 / 2, ward)?;
        self.view.borrow_mut().wide_loss = Some(self.world.now());
        Some(turn)
    }

    /// Whether the survivors of a wide loss may still be probing for new guardians.
    pub(super) fn is_aftermath(&self) -> bool {
        self.view().wide_loss.is_some_and(|at| self.world.now() < at + AFTERMATH)
    }

    /// The turn of this ward, if it went silent with guardians of this node's whose last promise is older than `silence`.
    fn turn_if_silent_for(&self, silence: Duration, ward: &NodeName) -> Option<Turn> {
        let view = self.view();
        let all = Some(all_turns(view.nodes)).filter(|all| !all.is_zero())?;
        let report = view.report().filter(|report| !report.unanswered())?;
        let heard = last_heard(report, ward)?;
        let went_too = |contact: &&GuardianStatus| {
            let is_near = |sent: Time| sent.since(heard.answered).max(heard.answered.since(sent)) < TOGETHER;
            contact.name != *ward
                && report.sets.iter().any(|set| set.includes(&contact.uid))
                && contact.promised.is_some_and(|sent| report.now.since(sent) > silence && is_near(sent))
        };
        let is_wide = match report.contacts.iter().filter(went_too).collect::<Vec<_>>()[..] {
            [] => false,
            // In a cluster of many zones, the loss of one takes no more than this.
            [one] => view.alone_in_zone.contains(&one.uid),
            _ => true,
        };
        is_wide.then(|| Turn(heard.missed_at() + share_of(all, ward)))
    }

    /// Waits until then without a call. It ends early if the ward speaks, or if rule 17 needs to see calls fail.
    pub(super) async fn await_turn(&self, ward: &NodeName, until: Time) {
        let speaks = |report: &Report| last_heard(report, ward).is_some_and(|heard| heard.is_on_time(report.now));
        while self.world.now() < until && !self.report().is_some_and(|report| report.unanswered() || speaks(&report)) {
            self.next_tick().await;
        }
    }
}

fn last_heard<'a>(report: &'a Report, ward: &NodeName) -> Option<&'a WardStatus> {
    report.wards.iter().filter(|heard| heard.ward.name == *ward).max_by_key(|heard| heard.answered)
}
