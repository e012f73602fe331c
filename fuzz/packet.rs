//! Gives the packet parser each input twice: as it is, and cut into packets that bear a genuine tag.
//! What parses then goes to a keeper.

#![no_main]

#[path = "../src/protocol/mod.rs"]
mod protocol;

use std::net::SocketAddr;

use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};

use self::protocol::quorum::{Guardian, Guardians};
use self::protocol::ids::{Session, Ward};
use self::protocol::keeper::{Action, Keeper, Saved};
use self::protocol::message::PacketRefusal;
use self::protocol::command::{Identity, Command};
use self::protocol::time::Time;
use self::protocol::wire::{Key, decode, encode};

const SECRET: &[u8] = b"secret";
const NOW: Time = Time(1 << 32);

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let keys = [Key::from_secret(SECRET)];
    assert!(decode(input, &[Key::from_secret(b"another")]).is_err(), "a packet passes without its key");

    let peer = SocketAddr::from(([127, 0, 0, 1], 1));
    let (mut keeper, mut rest) = (keeper(peer), input);
    while let Some((length, tail)) = rest.split_first() {
        let content;
        (content, rest) = tail.split_at(tail.len().min(usize::from(*length) * 4));
        let message = match decode(&signed(content), &keys) {
            Ok(message) => message,
            Err(refusal) => {
                assert!(matches!(refusal, PacketRefusal::Malformed | PacketRefusal::Oversized), "{refusal:?} for a genuine tag");
                continue;
            }
        };
        assert_eq!(decode(&encode(&message, &keys).unwrap(), &keys).as_ref(), Ok(&message));
        let before = keeper.report(NOW);
        if keeper.receive(NOW, peer, message).is_err() {
            assert_eq!(keeper.report(NOW), before, "a refused packet changed the keeper");
        }
        while let Some(action) = keeper.poll(NOW) {
            assert!(matches!(action, Action::Send(..)), "a packet made an unarmed keeper do {action:?}");
        }
    }
});

fn signed(content: &[u8]) -> Vec<u8> {
    let mut packet = [b"BLAY\x01\x01", content].concat();
    let tag = Hmac::<Sha256>::new_from_slice(&Sha256::digest(SECRET)).unwrap().chain_update(&packet).finalize();
    packet.extend(&tag.into_bytes()[..16]);
    packet
}

/// A keeper with a guardian and an open query. Its names are empty, so that the fuzzer can guess them.
fn keeper(peer: SocketAddr) -> Keeper {
    let ward = Ward { name: "".into(), boot: "".into() };
    let guardians = Guardians::from(vec![Guardian { name: "g".into(), uid: "g".into(), addresses: [peer].into() }]);
    let identity = Some(Identity { ward: ward.clone(), uid: "".into() });
    let mut keeper =
        Keeper::new(Time(0), Session(1), Saved { identity, sets: vec![guardians.clone()], ..Saved::default() });
    keeper.execute(NOW, Command::Query { ward, guardians });
    keeper
}
