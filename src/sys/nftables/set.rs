//! Sets of addresses. The kernel's sets have keys of one size, so each of ours is two there: `NAME4` and `NAME6`.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use nix::libc;

use super::{NFTA_DATA_VALUE, NFTA_LIST_ELEM, Nftables, Table, begin, message};
use crate::sys::netlink::{Attributes, Messages};

const NFTA_SET_TABLE: u16 = 1;
const NFTA_SET_NAME: u16 = 2;
const NFTA_SET_FLAGS: u16 = 3;
const NFTA_SET_KEY_TYPE: u16 = 4;
const NFTA_SET_KEY_LEN: u16 = 5;
const NFTA_SET_ID: u16 = 10;
const NFTA_SET_ELEM_LIST_TABLE: u16 = 1;
const NFTA_SET_ELEM_LIST_SET: u16 = 2;
const NFTA_SET_ELEM_LIST_ELEMENTS: u16 = 3;
const NFTA_SET_ELEM_KEY: u16 = 1;
const NFTA_SET_ELEM_FLAGS: u16 = 3;
/// An error repeats the message that caused it, and must fit into one datagram.
const ELEMENTS_IN_MESSAGE: usize = 512;

#[derive(Hash)]
pub struct Set {
    pub name: &'static str,
    pub members: Members,
}

#[derive(Hash)]
pub enum Members {
    Addresses(BTreeSet<IpAddr>),
    /// They may overlap.
    Ranges(Vec<RangeInclusive<IpAddr>>),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Ip {
    V4,
    V6,
}

/// The kernel keeps a range as its first address, and the one after its last.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Element {
    address: IpAddr,
    ends_range: bool,
}

impl Nftables {
    /// The members of a set of addresses.
    pub fn addresses(&mut self, table: &Table, set: &str) -> io::Result<BTreeSet<IpAddr>> {
        Ok(self.elements(table, set)?.into_iter().map(|element| element.address).collect())
    }

    /// The members of a set of ranges.
    pub fn ranges(&mut self, table: &Table, set: &str) -> io::Result<Vec<RangeInclusive<IpAddr>>> {
        let elements = Vec::from_iter(self.elements(table, set)?);
        let range = |[first, after]: &[Element; 2]| Some(first.address..=step(after.address, -1)?);
        Ok(elements.as_chunks().0.iter().filter_map(range).collect())
    }

    /// Takes a set of addresses from one content to another, in one step. Fails if it lacks one that is to go.
    pub fn change(
        &mut self,
        table: &Table,
        set: &str,
        from: &BTreeSet<IpAddr>,
        to: &BTreeSet<IpAddr>,
    ) -> io::Result<()> {
        if from == to {
            return Ok(());
        }
        let mut batch = begin();
        list_elements(&mut batch, libc::NFT_MSG_DELSETELEM, table, set, &singles(from.difference(to)));
        list_elements(&mut batch, libc::NFT_MSG_NEWSETELEM, table, set, &singles(to.difference(from)));
        self.commit(batch)
    }

    fn elements(&mut self, table: &Table, set: &str) -> io::Result<BTreeSet<Element>> {
        let mut elements = BTreeSet::new();
        for ip in [Ip::V4, Ip::V6] {
            let mut request = Messages::default();
            message(&mut request, libc::NFT_MSG_GETSETELEM, libc::NLM_F_DUMP, table.family, |of| {
                of.text(NFTA_SET_ELEM_LIST_TABLE, table.name).text(NFTA_SET_ELEM_LIST_SET, name_in(set, ip));
            });
            self.0.call(&request, |body| {
                let list = Attributes::after(4, body).inside(NFTA_SET_ELEM_LIST_ELEMENTS);
                elements.extend(list.all(NFTA_LIST_ELEM).map(Attributes).filter_map(Element::read));
            })?;
        }
        Ok(elements)
    }
}

impl Set {
    pub(super) fn add_to(&self, batch: &mut Messages, table: &Table) {
        let (flags, elements) = match &self.members {
            Members::Addresses(addresses) => (0, singles(addresses.iter())),
            Members::Ranges(ranges) => (libc::NFT_SET_INTERVAL, bounds(ranges.clone())),
        };
        // Only the program `nft` reads the type. These are its `ipv4_addr` and `ipv6_addr`.
        for (ip, key_type) in [(Ip::V4, 7), (Ip::V6, 8)] {
            message(batch, libc::NFT_MSG_NEWSET, libc::NLM_F_CREATE, table.family, |new| {
                new.text(NFTA_SET_TABLE, table.name).text(NFTA_SET_NAME, name_in(self.name, ip));
                new.be32(NFTA_SET_FLAGS, flags).be32(NFTA_SET_ID, 0);
                new.be32(NFTA_SET_KEY_TYPE, key_type).be32(NFTA_SET_KEY_LEN, ip.size() as i32);
            });
        }
        list_elements(batch, libc::NFT_MSG_NEWSETELEM, table, self.name, &elements);
    }
}

impl Ip {
    pub(super) fn size(self) -> usize {
        if self == Self::V4 { 4 } else { 16 }
    }
}

impl Element {
    fn read(attributes: Attributes) -> Option<Self> {
        let key = attributes.inside(NFTA_SET_ELEM_KEY).get(NFTA_DATA_VALUE)?;
        let address = <[u8; 4]>::try_from(key).map(IpAddr::from).or(<[u8; 16]>::try_from(key).map(IpAddr::from));
        let flags = attributes.u32(NFTA_SET_ELEM_FLAGS).map_or(0, u32::from_be).cast_signed();
        Some(Self { address: address.ok()?, ends_range: flags & libc::NFT_SET_ELEM_INTERVAL_END != 0 })
    }

    fn write(&self, attributes: &mut Messages) {
        attributes.nested(NFTA_SET_ELEM_KEY, |key| match self.address {
            IpAddr::V4(address) => _ = key.bytes(NFTA_DATA_VALUE, &address.octets()),
            IpAddr::V6(address) => _ = key.bytes(NFTA_DATA_VALUE, &address.octets()),
        });
        if self.ends_range {
            attributes.be32(NFTA_SET_ELEM_FLAGS, libc::NFT_SET_ELEM_INTERVAL_END);
        }
    }
}

pub(super) fn name_in(set: &str, ip: Ip) -> String {
    format!("{set}{}", if ip == Ip::V4 { 4 } else { 6 })
}

/// `elements` are in order.
fn list_elements(batch: &mut Messages, kind: i32, table: &Table, set: &str, elements: &[Element]) {
    let (v4, v6) = elements.split_at(elements.partition_point(|element| element.address.is_ipv4()));
    for (ip, elements) in [(Ip::V4, v4), (Ip::V6, v6)] {
        for chunk in elements.chunks(ELEMENTS_IN_MESSAGE) {
            message(batch, kind, 0, table.family, |list| {
                list.text(NFTA_SET_ELEM_LIST_TABLE, table.name).text(NFTA_SET_ELEM_LIST_SET, name_in(set, ip));
                list.nested(NFTA_SET_ELEM_LIST_ELEMENTS, |list| {
                    chunk.iter().for_each(|element| _ = list.nested(NFTA_LIST_ELEM, |it| element.write(it)));
                });
            });
        }
    }
}

fn singles<'a>(addresses: impl Iterator<Item = &'a IpAddr>) -> Vec<Element> {
    addresses.map(|address| Element { address: *address, ends_range: false }).collect()
}

/// Joins the ranges that overlap or touch, since the kernel refuses the former.
fn bounds(mut ranges: Vec<RangeInclusive<IpAddr>>) -> Vec<Element> {
    ranges.sort_by_key(|range| *range.start());
    let mut elements: Vec<Element> = Vec::new();
    for range in ranges {
        // The last address of all is a broadcast or multicast address, which no host has.
        let after = step(*range.end(), 1).unwrap_or(*range.end());
        match elements.last_mut() {
            Some(end) if *range.start() <= end.address => end.address = end.address.max(after),
            _ => elements.extend([
                Element { address: *range.start(), ends_range: false },
                Element { address: after, ends_range: true },
            ]),
        }
    }
    elements
}

fn step(address: IpAddr, by: i8) -> Option<IpAddr> {
    Some(match address {
        IpAddr::V4(address) => Ipv4Addr::from_bits(address.to_bits().checked_add_signed(by.into())?).into(),
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits().checked_add_signed(by.into())?).into(),
    })
}
