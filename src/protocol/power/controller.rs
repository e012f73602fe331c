//! One replica of the power controller. It watches all nodes, and the leader gives a turn to each that needs one.

use std::cell::{Cell, Ref, RefCell};
use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::{Either, join, select};
use futures::lock::Mutex;
use futures::stream::FuturesUnordered;

use super::liveness::{Liveness, Verdict};
use super::turn::{Memory, Turn};
use super::world::{Member, PowerWorld};
use crate::protocol::failover::Next;
use crate::protocol::ids::{NodeName, NodeUid, Version};
use crate::protocol::time::Time;
use crate::protocol::world::{Api, ApiFailure};

const TICK: Duration = Duration::from_millis(500);
/// How long a query waits for guardians.
const ANSWER_WITHIN: Duration = Duration::from_millis(300);
/// How long their answers are acted on.
const ANSWER_LIFE: Duration = Duration::from_secs(2);
/// The most nodes that have a turn at one time.
const AT_ONCE: usize = 64;
/// The pause between looks at a fence that waits for nothing but an operator. A lost zone has many, so there is also
/// a least pause for each of them.
pub(super) const IDLE: Duration = Duration::from_secs(5);
const IDLE_FOR_EACH: Duration = Duration::from_millis(50);

/// One run of one replica.
pub struct Controller<W> {
    pub(super) world: W,
    /// The node that it runs on.
    pub(super) node: NodeName,
    pub(super) members: RefCell<BTreeMap<NodeName, Member>>,
    pub(super) liveness: RefCell<Liveness>,
    /// Its last successful round made it the leader.
    pub(super) elected: Cell<bool>,
    pub(super) taking_slot: Mutex<()>,
}

/// A node between its turns.
#[derive(Default)]
struct Place {
    memory: Memory,
    last_turn: Time,
    /// Until when the API is left alone, unless the Node or the verdict changes.
    idle: Option<(Time, Version, Verdict)>,
}

impl<W: PowerWorld> Controller<W> {
    /// A replica on that node.
    pub fn new(world: W, node: NodeName) -> Self {
        let liveness = Liveness::new(world.now()).into();
        Self { world, node, members: RefCell::default(), liveness, elected: false.into(), taking_slot: Mutex::new(()) }
    }

    /// Runs for ever.
    pub async fn run(&self) {
        join(self.stand_for_election(), self.give_turns()).await;
    }

    /// The world that it runs in.
    pub fn world(&self) -> &W {
        &self.world
    }

    /// The nodes, as it last saw them. Do not hold them across an `await`.
    pub fn members(&self) -> Ref<'_, BTreeMap<NodeName, Member>> {
        self.members.borrow()
    }

    /// Whether it reaches the API server.
    pub fn has_contact(&self) -> bool {
        self.liveness.borrow().has_contact(self.world.now())
    }

    /// Whether rule 19 keeps it from taking silent nodes for lost.
    pub fn is_outage(&self) -> bool {
        self.liveness.borrow().is_outage(self.world.now())
    }

    /// Whether it leads.
    pub fn leads(&self) -> bool {
        self.elected.get() && self.has_contact()
    }

    async fn give_turns(&self) {
        // A node that is having its turn has `None`.
        let mut places = BTreeMap::<NodeUid, Option<Place>>::new();
        let mut turns = FuturesUnordered::new();
        loop {
            let (now, members) = (self.world.now(), self.world.members());
            if let Some(members) = members {
                self.liveness.borrow_mut().observe(&members, &self.node, now);
                let mut old = std::mem::take(&mut places);
                let mut due = Vec::new();
                for member in members.iter().filter(|member| self.elected.get() && self.needs_turns(member, now)) {
                    let place = old.remove(&member.node.uid).unwrap_or_else(|| Some(Place::default()));
                    due.extend(place.as_ref().map(|place| (!member.node.power.marks.held, place.last_turn, member)));
                    places.insert(member.node.uid.clone(), place);
                }
                places.extend(old.into_iter().filter(|(_, place)| place.is_none()));
                due.sort_by_key(|(unheld, last_turn, _)| (*unheld, *last_turn));
                let idle = IDLE.max(IDLE_FOR_EACH * places.len() as u32);
                for (.., member) in due.into_iter().take(AT_ONCE.saturating_sub(turns.len())) {
                    let place = places.get_mut(&member.node.uid).and_then(Option::take).unwrap_or_default();
                    turns.push(self.give_turn(member.clone(), place, idle));
                }
                self.members.replace(members.into_iter().map(|member| (member.node.name.clone(), member)).collect());
            }
            let mut tick = pin!(self.world.sleep_until(now + TICK));
            loop {
                match select(tick.as_mut(), turns.next()).await {
                    Either::Left(_) => break,
                    Either::Right((Some((uid, place)), _)) => drop(places.insert(uid, Some(place))),
                    Either::Right((None, tick)) => break tick.await,
                }
            }
        }
    }

    fn needs_turns(&self, member: &Member, now: Time) -> bool {
        let (turn, marks) = (Turn::new(self, member, now), &member.node.power.marks);
        turn.is_suspect() || marks.request.is_some() || turn.marks(None) != *marks
    }

    async fn give_turn(&self, member: Member, mut place: Place, idle: Duration) -> (NodeUid, Place) {
        let watched = Turn::new(self, &member, self.world.now());
        if let Some(record) = member.record().filter(|_| watched.is_suspect()) {
            let silences = self.world.ask_guardians(record, ANSWER_WITHIN).await;
            self.liveness.borrow_mut().note_silences(&member, record, &silences, self.world.now());
        }
        let now = self.world.now();
        let watched = Turn::new(self, &member, now);
        place.memory.note_request(&member.node, now);
        let unchanged = |(until, version, verdict): &(Time, Version, Verdict)| {
            now < *until && *version == member.node.version && *verdict == watched.verdict
        };
        if self.leads() && !place.idle.as_ref().is_some_and(unchanged) {
            let next = match watched.has_work() {
                true => self.work_on(&member, &mut place.memory, now).await,
                false => watched.publish(None).await,
            };
            let rests = matches!(next, Ok(Next::Done) | Err(ApiFailure::Denied(_) | ApiFailure::Unknown(_)));
            let pause = if next.is_ok() { idle } else { TICK * 2 };
            place.idle = rests.then(|| (self.world.now() + pause, member.node.version.clone(), watched.verdict));
        }
        place.last_turn = now;
        (member.node.uid.clone(), place)
    }

    /// Takes steps while there are any. Each is decided from objects that were read just for it.
    async fn work_on(&self, watched: &Member, memory: &mut Memory, asked: Time) -> Api<Next> {
        while self.leads() && self.world.now() < asked + ANSWER_LIFE {
            let name = &watched.node.name;
            let Some(node) = self.world.node(name).await?.filter(|node| node.uid == watched.node.uid) else { break };
            let jobs = if node.power.fence().is_some() || node.power.marks.held {
                self.world.jobs(&node).await?
            } else {
                Default::default()
            };
            let (lease, kubelet) = join(self.world.lease(name), self.world.kubelet_lease(name)).await;
            let member = Member { node: Arc::new(node), lease: lease?, kubelet: kubelet?, renewal: watched.renewal };
            match Turn::new(self, &member, asked).step(&jobs, memory).await? {
                Next::Now => {}
                next => return Ok(next),
            }
        }
        Ok(Next::Later)
    }
}
