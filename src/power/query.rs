//! Asking a node's guardians how long they have not heard it, in the packets that a prover uses.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::net::UdpSocket;

use crate::protocol::ids::Session;
use crate::protocol::message::{Body, Message};
use crate::protocol::quorum::{Guardian, MOST_ADDRESSES};
use crate::protocol::record::Record;
use crate::protocol::wire::{self, Key, LONGEST_PACKET};
use crate::sys::clock;

/// The silences of those of the record's guardians that answer within `wait`.
pub(super) async fn ask_guardians(record: &Record, key: &Key, wait: Duration) -> Vec<Duration> {
    let ask = async |guardian: &Guardian| {
        let session = Session(getrandom::u64().ok()?);
        let query = Message {
            ward: record.ward(),
            guardian: guardian.uid.clone(),
            stamp: clock::now(),
            session,
            body: Body::Query,
        };
        let addresses = guardian.addresses.iter().take(MOST_ADDRESSES);
        let paths: FuturesUnordered<_> = addresses.map(|address| ask_at(*address, &query, key)).collect();
        let mut answers = std::pin::pin!(paths.filter_map(async |answer| answer.ok()));
        tokio::time::timeout(wait, answers.next()).await.ok()?
    };
    futures::future::join_all(record.guardians.iter().map(ask)).await.into_iter().flatten().collect()
}

async fn ask_at(address: SocketAddr, query: &Message, key: &Key) -> io::Result<Duration> {
    let (keys, mut packet) = (std::slice::from_ref(key), [0; LONGEST_PACKET]);
    let any = if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    // Not connected, since a keeper may answer from another of its addresses.
    let socket = UdpSocket::bind(SocketAddr::new(any, 0)).await?;
    socket.send_to(&wire::encode(query, keys).ok_or(io::ErrorKind::InvalidInput)?, address).await?;
    loop {
        let length = socket.recv(&mut packet).await?;
        if let Ok(answer) = wire::decode(&packet[..length], keys)
            && let Body::Answer { silence } = answer.body
            && (Message { body: Body::Query, ..answer }) == *query
        {
            return Ok(silence);
        }
    }
}
