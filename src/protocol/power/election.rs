//! Which replica leads. Its rounds also show whether the API server works (rule 19).

use std::time::Duration;

use super::Controller;
use super::world::PowerWorld;
use crate::protocol::ids::Version;
use crate::protocol::time::Time;
use crate::protocol::world::{Api, ApiFailure};

const ROUND: Duration = Duration::from_secs(2);
/// How long the leader's Lease stands still before another replica takes it.
const TAKE_OVER: Duration = Duration::from_secs(8);

impl<W: PowerWorld> Controller<W> {
    pub(super) async fn stand_for_election(&self) {
        let mut seen = None;
        loop {
            let sent = self.world.now();
            let leads = match self.hold_round(&mut seen).await {
                Ok(leads) => Some(leads),
                Err(ApiFailure::Conflict) => Some(false),
                Err(_) => None,
            };
            if let Some(leads) = leads {
                self.liveness.borrow_mut().note_contact(sent, self.world.now());
                if self.elected.replace(leads) != leads {
                    self.world.info(if leads { "this replica leads" } else { "another replica leads" });
                }
            }
            self.world.sleep_until(sent + if leads.is_some() { ROUND } else { ROUND / 4 }).await;
        }
    }

    /// True if this replica has written the Lease. `seen` is the version that it last read, and since when.
    async fn hold_round(&self, seen: &mut Option<(Version, Time)>) -> Api<bool> {
        let leader = self.world.leader().await?;
        if let Some((version, _)) = leader.as_ref().filter(|(_, holder)| *holder != self.node) {
            let now = self.world.now();
            let since = seen.take().filter(|(last, _)| last == version).map_or(now, |(_, since)| since);
            *seen = Some((version.clone(), since));
            if now.since(since) < TAKE_OVER {
                return Ok(false);
            }
        }
        self.world.write_leader(leader.as_ref().map(|(version, _)| version), &self.node).await.map(|()| true)
    }
}
