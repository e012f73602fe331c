//! The prover's side: queries go out, and answers are timed (rule 7).

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use crate::protocol::command::{Answer, SentQuery};
use crate::protocol::ids::{NodeUid, Session, Ward};
use crate::protocol::message::{Body, Message, PacketRefusal};
use crate::protocol::quorum::Guardians;
use crate::protocol::time::Time;

/// How long a query takes answers.
const OPEN_FOR: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Queries(Vec<(SentQuery, Guardians)>);

impl Queries {
    /// Sends a query to each of `guardians`. `own` is this keeper's UID and its own silence.
    pub fn ask(
        &mut self,
        now: Time,
        session: Session,
        ward: Ward,
        guardians: &Guardians,
        own: Option<(&NodeUid, Duration)>,
        outbox: &mut VecDeque<(SocketAddr, Message)>,
    ) {
        let mut answers = Vec::new();
        for guardian in guardians.iter() {
            if let Some((uid, silence)) = own.filter(|(uid, _)| **uid == guardian.uid) {
                answers.push(Answer { guardian: uid.clone(), silence, round_trip: Duration::ZERO });
                continue;
            }
            let query =
                Message { ward: ward.clone(), guardian: guardian.uid.clone(), stamp: now, session, body: Body::Query };
            outbox.extend(guardian.addresses.iter().map(|address| (*address, query.clone())));
        }
        self.0.retain(|(query, _)| query.ward != ward);
        self.0.push((SentQuery { ward, sent: now, answers }, guardians.clone()));
    }

    pub fn answered(&mut self, now: Time, message: &Message, silence: Duration) -> Result<(), PacketRefusal> {
        let asked = |(query, guardians): &&mut (SentQuery, Guardians)| {
            query.ward == message.ward && query.sent == message.stamp && guardians.includes(&message.guardian)
        };
        let (query, _) = self.0.iter_mut().find(asked).ok_or(PacketRefusal::Stray)?;
        if query.answers.iter().any(|answer| answer.guardian == message.guardian) {
            return Err(PacketRefusal::Replayed);
        }
        query.answers.push(Answer { guardian: message.guardian.clone(), silence, round_trip: now.since(query.sent) });
        Ok(())
    }

    pub fn forget_old(&mut self, now: Time) {
        self.0.retain(|(query, _)| now.since(query.sent) < OPEN_FOR);
    }

    pub fn recent(&self) -> Vec<SentQuery> {
        self.0.iter().map(|(query, _)| query.clone()).collect()
    }
}
