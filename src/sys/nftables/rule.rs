//! A rule, and the expressions that the kernel runs for it.

use nix::libc;

use super::set::{Ip, name_in};
use super::{NFTA_DATA_VALUE, NFTA_LIST_ELEM};
use crate::sys::netlink::Messages;

const REGISTER: i32 = libc::NFT_REG_1;

const NFTA_EXPR_NAME: u16 = 1;
const NFTA_EXPR_DATA: u16 = 2;
const NFTA_DATA_VERDICT: u16 = 2;
const NFTA_VERDICT_CODE: u16 = 1;
const NFTA_VERDICT_CHAIN: u16 = 2;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Rule {
    pub tests: Vec<Test>,
    pub verdict: Verdict,
}

/// A field is read as many bytes wide as the value. A test of a field that the packet lacks fails.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Test {
    Exists(Field),
    Is(Field, Vec<u8>),
    Masked {
        field: Field,
        mask: Vec<u8>,
        value: Vec<u8>,
    },
    /// The field holds an address of this version that is in the [`super::Set`] of this name.
    In(Field, Ip, &'static str),
    /// The frame has no more bytes than this.
    AtMost(u32),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Field {
    /// The bytes from this offset in the Ethernet header.
    Frame(u8),
    /// The bytes from this offset in the IP or ARP header.
    Network(u8),
    /// The EtherType, inside any VLAN tag.
    Protocol,
    Length,
    OutLink,
    /// Only a packet from a program's open socket in this network namespace has it.
    SocketGroup,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Verdict {
    Accept,
    /// The sender is told, if it is on this machine.
    Drop,
    /// A drop that the sender takes for a success. Only egress chains have it.
    Lose,
    Goto(String),
}

impl Rule {
    pub fn new(tests: impl IntoIterator<Item = Test>, verdict: Verdict) -> Self {
        Self { tests: tests.into_iter().collect(), verdict }
    }

    pub(super) fn add_expressions(&self, list: &mut Messages) {
        self.tests.iter().for_each(|test| add_test(list, test));
        add_verdict(list, &self.verdict);
    }
}

fn add_test(list: &mut Messages, test: &Test) {
    use Argument::{Number, Value};
    let compare = |list: &mut Messages, operator, value: &[u8]| {
        expression(list, "cmp", &[Number(REGISTER), Number(operator), Value(value)]);
    };
    match test {
        Test::Exists(field) => {
            load(list, *field, 4);
            compare(list, libc::NFT_CMP_GTE, &[0; 4]);
        }
        Test::Is(field, value) => {
            load(list, *field, value.len());
            compare(list, libc::NFT_CMP_EQ, value);
        }
        Test::Masked { field, mask, value } => {
            let (size, xor) = (Number(mask.len() as i32), vec![0; mask.len()]);
            load(list, *field, mask.len());
            expression(list, "bitwise", &[Number(REGISTER), Number(REGISTER), size, Value(mask), Value(&xor)]);
            compare(list, libc::NFT_CMP_EQ, value);
        }
        Test::In(field, ip, set) => {
            load(list, *field, ip.size());
            expression(list, "lookup", &[Argument::Text(&name_in(set, *ip)), Number(REGISTER)]);
        }
        Test::AtMost(length) => {
            // The kernel compares byte by byte, so the number must have its high byte first.
            load(list, Field::Length, 4);
            let in_place = [REGISTER, REGISTER, libc::NFT_BYTEORDER_HTON, 4, 4];
            expression(list, "byteorder", &in_place.map(Number));
            compare(list, libc::NFT_CMP_LTE, &length.to_be_bytes());
        }
    }
}

fn load(list: &mut Messages, field: Field, size: usize) {
    let payload = |base, offset: u8| ("payload", vec![REGISTER, base, offset.into(), size as i32]);
    let meta = |key| ("meta", vec![REGISTER, key]);
    let (name, numbers) = match field {
        Field::Frame(offset) => payload(libc::NFT_PAYLOAD_LL_HEADER, offset),
        Field::Network(offset) => payload(libc::NFT_PAYLOAD_NETWORK_HEADER, offset),
        Field::Protocol => meta(libc::NFT_META_PROTOCOL),
        Field::Length => meta(libc::NFT_META_LEN),
        Field::OutLink => meta(libc::NFT_META_OIF),
        Field::SocketGroup => meta(libc::NFT_META_SKGID),
    };
    expression(list, name, &Vec::from_iter(numbers.into_iter().map(Argument::Number)));
}

fn add_verdict(list: &mut Messages, verdict: &Verdict) {
    let (code, chain) = match verdict {
        Verdict::Accept => (libc::NF_ACCEPT, None),
        Verdict::Drop => (libc::NF_DROP, None),
        Verdict::Goto(chain) => (libc::NFT_GOTO, Some(chain.as_str())),
        Verdict::Lose => {
            // Forwards the frame to the link with the index 0, which none has.
            expression(list, "immediate", &[Argument::Number(REGISTER), Argument::Value(&[0; 4])]);
            return expression(list, "fwd", &[Argument::Number(REGISTER)]);
        }
    };
    expression(list, "immediate", &[Argument::Number(libc::NFT_REG_VERDICT), Argument::Verdict { code, chain }]);
}

enum Argument<'a> {
    Number(i32),
    Value(&'a [u8]),
    Text(&'a str),
    Verdict { code: i32, chain: Option<&'a str> },
}

/// Each expression numbers its attributes from 1, and `arguments` are in that order.
fn expression(list: &mut Messages, name: &str, arguments: &[Argument]) {
    let add = |data: &mut Messages, kind, argument: &Argument| match argument {
        Argument::Number(number) => _ = data.be32(kind, *number),
        Argument::Text(text) => _ = data.text(kind, text),
        Argument::Value(value) => _ = data.nested(kind, |data| _ = data.bytes(NFTA_DATA_VALUE, value)),
        Argument::Verdict { code, chain } => {
            data.nested(kind, |data| _ = data.nested(NFTA_DATA_VERDICT, |data| describe(data, *code, *chain)));
        }
    };
    list.nested(NFTA_LIST_ELEM, |element| {
        element.text(NFTA_EXPR_NAME, name).nested(NFTA_EXPR_DATA, |data| {
            (1..).zip(arguments).for_each(|(kind, argument)| add(data, kind, argument));
        });
    });
}

fn describe(verdict: &mut Messages, code: i32, chain: Option<&str>) {
    verdict.be32(NFTA_VERDICT_CODE, code);
    if let Some(chain) = chain {
        verdict.text(NFTA_VERDICT_CHAIN, chain);
    }
}
