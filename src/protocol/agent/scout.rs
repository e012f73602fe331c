//! Finding guardians, and following the cluster as it changes.

use std::collections::BTreeMap;
use std::time::Duration;

use super::super::choice::{Candidate, choose, cluster_size, ring_position, shortlist};
use super::super::command::{Order, Report};
use super::super::guardians::{Guardians, MOST_GUARDIANS};
use super::super::ids::{NodeName, NodeUid, Ward};
use super::super::record::State;
use super::super::time::{Backoff, Time};
use super::{Agent, World};

/// A guardian that is silent for this long is replaced. A rollout's restart is shorter.
const GIVE_UP: Duration = Duration::from_secs(30);
/// The pause between surveys when all is well. They even out the load, and find new zones.
const AT_LEISURE: Duration = Duration::from_secs(600);
/// The shortest and longest pause between surveys while guardians are lacking.
const IN_NEED: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));
/// The loss of a zone, or a long outage of the API server, makes a survey due on every node at once. So each
/// waits its turn, in a time that is this long for each node of the cluster, up to a limit.
const TURN_FOR_EACH_NODE: Duration = Duration::from_millis(30);
const LAST_TURN: Duration = Duration::from_secs(30);

#[derive(Default)]
struct Scout {
    /// When each chosen guardian last answered, or was chosen.
    answered: BTreeMap<NodeUid, Time>,
    /// Wards heard at the last survey. Another may be a node that has just joined.
    known: Vec<Ward>,
    last: Time,
    next: Time,
    pause: Backoff,
    /// Surveys in a row that found too few.
    round: usize,
    /// How long a survey that is due waits, how long one has, and when that was last counted.
    turn: Duration,
    waited: Duration,
    counted: Option<Time>,
}

impl Scout {
    /// Whether a guardian is still worth waiting for.
    fn has_hope(&self, uid: &NodeUid, report: &Report) -> bool {
        let patience = if report.unanswered() { report.timing.permit().min(GIVE_UP) } else { GIVE_UP };
        self.answered.get(uid).is_some_and(|answered| report.now.since(*answered) < patience)
    }

    fn survey_due(&mut self, chosen: &Guardians, report: &Report) -> bool {
        self.answered.retain(|uid, _| chosen.includes(uid));
        for guardian in chosen.iter() {
            let promised = report.contact(&guardian.uid).and_then(|contact| contact.promised);
            let answered = self.answered.entry(guardian.uid.clone()).or_insert(report.now);
            *answered = promised.unwrap_or_default().max(*answered);
        }
        if report.now >= self.next {
            return true;
        }
        let lost = self.round == 0 && chosen.iter().any(|guardian| !self.has_hope(&guardian.uid, report));
        let newcomer = || {
            let mut speaking = report.wards.iter().filter(|heard| report.now < heard.missed_at());
            speaking.any(|heard| !self.known.contains(&heard.ward) && chosen.iter().all(|g| g.name != heard.ward.name))
        };
        report.now >= self.last + IN_NEED.0 && (lost || (chosen.len() < MOST_GUARDIANS && newcomer()))
    }

    /// Whether to survey now. A node whose guardians give it no permit does not wait. Time without the API does not
    /// count, but neither does a failed write send the node to the back of the queue.
    fn has_turn(&mut self, due: bool, has_api: bool, report: &Report) -> bool {
        let since = std::mem::replace(&mut self.counted, (due && has_api).then_some(report.now));
        self.waited += since.zip(self.counted).map_or(Duration::ZERO, |(since, now)| now.since(since));
        let now = due && has_api && (report.unanswered() || self.waited >= self.turn);
        if now || !due {
            (self.waited, self.counted) = (Duration::ZERO, None);
        }
        now
    }
}

/// Neighbours on the ring get turns that are far apart, so each sees the load that the other has added.
fn turn(me: &NodeName, nodes: usize) -> Duration {
    let all = TURN_FOR_EACH_NODE.mul_f64(nodes as f64).min(LAST_TURN);
    all.mul_f64(f64::from(ring_position(me).reverse_bits()) / f64::from(u16::MAX))
}

impl<W: World> Agent<W> {
    pub(super) async fn scout(&self) {
        let mut scout = Scout::default();
        loop {
            self.next_pulse().await;
            let (report, record) =
                (self.report().filter(|report| report.identity.is_some()), self.view().record.clone());
            let (Some(report), Some(record)) = (report, record) else { continue };
            let chosen = self.view().chosen.clone().unwrap_or_else(|| record.guardians.clone());
            let (due, has_api) = (scout.survey_due(&chosen, &report), self.view().writes.failing_since.is_none());
            if !scout.has_turn(due, has_api, &report) {
                continue;
            }
            let speaking = report.wards.iter().filter(|heard| report.now < heard.missed_at());
            scout.known = speaking.map(|heard| heard.ward.clone()).collect();
            let live = self.survey(&mut scout, &chosen).await;
            if let Some(live) = &live {
                let better = choose(record.zone.as_deref(), live);
                // With nobody else to be had, the old guardians may yet come back.
                let better = if better.is_empty() { chosen.clone() } else { better };
                if better != chosen {
                    scout.pause = Backoff::default();
                }
                self.view.borrow_mut().chosen = Some(better);
            }
            scout.last = self.world.now();
            if live.is_some_and(|live| live.len() >= MOST_GUARDIANS) {
                scout.next = scout.last + AT_LEISURE.saturating_sub(scout.turn);
                (scout.round, scout.pause) = (0, Backoff::default());
            } else {
                (scout.next, scout.round) = (scout.last + scout.pause.next(IN_NEED.0, IN_NEED.1), scout.round + 1);
            }
        }
    }

    /// The candidates that answer heartbeats, and the guardians that may yet, in order of preference.
    async fn survey(&self, scout: &mut Scout, chosen: &Guardians) -> Option<Vec<Candidate>> {
        let mut records = self.world.sample_leases(ring_position(&self.me.name)).await.ok()?;
        scout.turn = turn(&self.me.name, cluster_size(&self.me.name, records.iter().map(|record| &record.node)));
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
        let mut candidates = shortlist(&self.me.name, candidates.collect(), scout.round);

        let began = self.world.now();
        let mut report = self.tell(Order::Try(candidates.iter().map(|c| c.guardian.clone()).collect())).await?;
        let until = began + (report.timing.heartbeat() * 4).max(Duration::from_secs(1));
        // Answers are noted as they come, because the keeper forgets a candidate when its trial ends.
        let mut loads = BTreeMap::new();
        loop {
            let answered = report.contacts.iter().filter(|contact| contact.promised >= Some(began));
            loads.extend(answered.map(|contact| (contact.uid.clone(), contact.load)));
            if report.now >= until || candidates.iter().all(|candidate| loads.contains_key(&candidate.guardian.uid)) {
                break;
            }
            self.next_pulse().await;
            report = self.report()?;
        }
        candidates.retain_mut(|candidate| {
            let load = loads.get(&candidate.guardian.uid).copied();
            candidate.load = load.unwrap_or(MOST_GUARDIANS as u16);
            load.is_some() || scout.has_hope(&candidate.guardian.uid, &report)
        });
        Some(candidates)
    }
}
