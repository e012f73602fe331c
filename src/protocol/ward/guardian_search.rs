//! Finding guardians, and following the cluster as it changes.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::protocol::agent::Agent;
use crate::protocol::choice::{Candidate, alone_in_zone, choose, ring_position, share_of, shortlist};
use crate::protocol::command::{Command, Report};
use crate::protocol::ids::{NodeUid, Ward};
use crate::protocol::quorum::{Guardians, MOST_GUARDIANS};
use crate::protocol::record::State;
use crate::protocol::time::{Backoff, Time};
use crate::protocol::world::{Base, LeaseApi, Sample};

/// A guardian that is silent for this long is replaced. A rollout's restart is shorter.
const GIVE_UP: Duration = Duration::from_secs(30);
/// The pause between searches when all is well. They even out the load, and find new zones.
const WHEN_COMPLETE: Duration = Duration::from_secs(600);
/// The shortest and longest pause between searches while guardians are lacking.
const WHEN_LACKING: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));
/// The loss of a zone, or a long outage of the API server, makes a search due on every node at once. So each
/// waits its turn, in a time that is this long for each node of the cluster, up to a limit. So it also sees the load that its
/// neighbours on the ring have added.
const TURN_FOR_EACH_NODE: Duration = Duration::from_millis(30);
const LAST_TURN: Duration = Duration::from_secs(30);

#[derive(Default)]
struct Search {
    /// When each chosen guardian last answered, or was chosen.
    answered: BTreeMap<NodeUid, Time>,
    /// Wards heard at the last search. Another may be a node that has just joined.
    known: Vec<Ward>,
    last: Time,
    next: Time,
    pause: Backoff,
    /// Searches in a row that found too few.
    round: usize,
    /// How long a search that is due has waited with a working API, as of `counted`.
    waited: Duration,
    counted: Option<Time>,
}

impl Search {
    /// Whether a guardian is still worth waiting for.
    fn is_awaited(&self, uid: &NodeUid, report: &Report) -> bool {
        let limit = if report.unanswered() { report.timing.permit().min(GIVE_UP) } else { GIVE_UP };
        self.answered.get(uid).is_some_and(|answered| report.now.since(*answered) < limit)
    }

    fn is_due(&mut self, chosen: &Guardians, report: &Report) -> bool {
        self.answered.retain(|uid, _| chosen.includes(uid));
        for guardian in chosen.iter() {
            let promised = report.contact(&guardian.uid).and_then(|contact| contact.promised);
            let answered = self.answered.entry(guardian.uid.clone()).or_insert(report.now);
            *answered = promised.unwrap_or_default().max(*answered);
        }
        if report.now >= self.next {
            return true;
        }
        let lost = self.round == 0 && chosen.iter().any(|guardian| !self.is_awaited(&guardian.uid, report));
        let newcomer = || {
            let mut speaking = report.wards.iter().filter(|heard| heard.is_on_time(report.now));
            speaking.any(|heard| !self.known.contains(&heard.ward) && chosen.iter().all(|g| g.name != heard.ward.name))
        };
        report.now >= self.last + WHEN_LACKING.0 && (lost || (chosen.len() < MOST_GUARDIANS && newcomer()))
    }

    /// Whether to search now. A node whose guardians give it no permit does not wait. Time without the API does not
    /// count, but neither does a failed write send the node to the back of the queue.
    fn has_turn(&mut self, turn: Duration, due: bool, has_api: bool, report: &Report) -> bool {
        let since = std::mem::replace(&mut self.counted, (due && has_api).then_some(report.now));
        self.waited += since.zip(self.counted).map_or(Duration::ZERO, |(since, now)| now.since(since));
        let now = due && has_api && (report.unanswered() || self.waited >= turn);
        if now || !due {
            (self.waited, self.counted) = (Duration::ZERO, None);
        }
        now
    }
}

impl<W: Base> Agent<W> {
    /// How long this agent puts off work that falls due on every node at once.
    pub(crate) fn own_turn(&self) -> Duration {
        share_of(TURN_FOR_EACH_NODE.mul_f64(self.view().nodes as f64).min(LAST_TURN), &self.me.name)
    }
}

impl<W: Base + LeaseApi> Agent<W> {
    pub(crate) async fn search_for_guardians(&self) {
        let mut search = Search::default();
        loop {
            self.next_tick().await;
            let (report, record) =
                (self.report().filter(|report| report.identity.is_some()), self.view().lease.record.clone());
            let (Some(report), Some(record)) = (report, record) else { continue };
            let chosen = self.view().chosen.clone().unwrap_or_else(|| record.guardians.clone());
            let (due, has_api) = (search.is_due(&chosen, &report), self.view().lease.writes.failing_since.is_none());
            if !search.has_turn(self.own_turn(), due, has_api, &report) {
                continue;
            }
            let speaking = report.wards.iter().filter(|heard| heard.is_on_time(report.now));
            search.known = speaking.map(|heard| heard.ward.clone()).collect();
            let answering = self.find_candidates(&mut search, &chosen).await;
            if let Some(answering) = &answering {
                let better = choose(record.zone.as_deref(), answering);
                // With nobody else to be had, the old guardians may yet come back.
                let better = if better.is_empty() { chosen.clone() } else { better };
                if better != chosen {
                    search.pause = Backoff::default();
                }
                self.view.borrow_mut().alone_in_zone = alone_in_zone(&better, answering);
                self.view.borrow_mut().chosen = Some(better);
            }
            search.last = self.world.now();
            if answering.is_some_and(|answering| answering.len() >= MOST_GUARDIANS) {
                search.next = search.last + WHEN_COMPLETE.saturating_sub(self.own_turn());
                (search.round, search.pause) = (0, Backoff::default());
            } else {
                (search.next, search.round) =
                    (search.last + search.pause.next(WHEN_LACKING.0, WHEN_LACKING.1), search.round + 1);
            }
        }
    }

    /// The candidates that answer heartbeats, and the guardians that may yet, in order of preference.
    async fn find_candidates(&self, search: &mut Search, chosen: &Guardians) -> Option<Vec<Candidate>> {
        let Sample { mut records, total } = self.world.sample_leases(ring_position(&self.me.name)).await.ok()?;
        self.view.borrow_mut().nodes = total;
        for guardian in chosen.iter() {
            if records.iter().all(|record| record.node != guardian.name) {
                records.extend(self.world.lease(&guardian.name).await.ok()?.and_then(|lease| lease.record));
            }
        }
        records.retain(|record| record.node != self.me.name);
        self.view.borrow_mut().alone = records.is_empty();
        let candidates = records.iter().filter(|record| record.state != State::Fenced).map(|record| Candidate {
            guardian: record.guardian(),
            zone: record.zone.clone(),
            load: 0,
            serving: chosen.includes(&record.uid),
        });
        let mut candidates = shortlist(&self.me.name, candidates.collect(), search.round);

        let began = self.world.now();
        let mut report =
            self.command_keeper(Command::Probe(candidates.iter().map(|c| c.guardian.clone()).collect())).await?;
        let until = began + (report.timing.heartbeat() * 4).max(Duration::from_secs(1));
        // Answers are noted as they come, because the keeper forgets a candidate when its probe ends.
        let mut loads = BTreeMap::new();
        loop {
            let answered = report.contacts.iter().filter(|contact| contact.promised >= Some(began));
            loads.extend(answered.map(|contact| (contact.uid.clone(), contact.load)));
            if report.now >= until || candidates.iter().all(|candidate| loads.contains_key(&candidate.guardian.uid)) {
                break;
            }
            self.next_tick().await;
            report = self.report()?;
        }
        candidates.retain_mut(|candidate| {
            let load = loads.get(&candidate.guardian.uid).copied();
            candidate.load = load.unwrap_or(MOST_GUARDIANS as u16);
            load.is_some() || search.is_awaited(&candidate.guardian.uid, &report)
        });
        Some(candidates)
    }
}
