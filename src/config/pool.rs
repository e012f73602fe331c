//! A plane's addresses for one set of nodes, and which of them a pod may get.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use ipnet::IpNet;
use serde::Deserialize;

use super::fields;
use super::values::{Gateway, Span, Subnet};

/// One entry of `pools`. A plane without that key has one pool, for all nodes.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(
    default,
    deny_unknown_fields,
    rename_all = "camelCase",
    expecting = "`key: value` pairs, with the keys nodeSelector, subnet, range, gateway, exclude"
)]
pub struct Pool {
    /// The labels that a node must have.
    #[serde(deserialize_with = "fields::or_default")]
    pub node_selector: BTreeMap<String, String>,
    /// The network's prefix: one, or one of each address family.
    #[serde(deserialize_with = "fields::list::<_, Subnet, _>")]
    pub subnet: Vec<IpNet>,
    /// The part of each subnet that pods' addresses come from, where that is not all of it.
    #[serde(deserialize_with = "fields::list::<_, Subnet, _>")]
    pub range: Vec<IpNet>,
    /// The router to the other pools: one for each subnet.
    #[serde(deserialize_with = "fields::list::<_, Gateway, _>")]
    pub gateway: Vec<IpAddr>,
    /// The addresses that no pod may get.
    #[serde(deserialize_with = "fields::list::<_, Span, _>")]
    pub exclude: Vec<RangeInclusive<IpAddr>>,
}

/// The addresses of one pool and one family that a pod may get.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AddressPool {
    /// The prefix that holds them all, which also names the pool.
    pub range: IpNet,
    /// In order, and apart from each other.
    spans: Vec<RangeInclusive<u128>>,
}

impl Pool {
    /// Whether it serves the node with these labels.
    pub fn selects(&self, labels: &BTreeMap<String, String>) -> bool {
        self.node_selector.iter().all(|(key, value)| labels.get(key) == Some(value))
    }

    /// The part of `subnet` that pods' addresses come from.
    pub fn range_in(&self, subnet: IpNet) -> IpNet {
        range_in(&self.range, subnet)
    }

    /// That part of each subnet.
    pub fn ranges(&self) -> impl Iterator<Item = IpNet> {
        self.subnet.iter().map(|subnet| self.range_in(*subnet))
    }

    /// What pods may get in each subnet: its range, less `exclude`, the routers and what the subnet reserves.
    pub fn address_pools(&self, routers: &[IpAddr]) -> Vec<AddressPool> {
        let in_subnet = |subnet: &IpNet| {
            let broadcast = subnet.addr().is_ipv4().then(|| subnet.broadcast());
            let singles = self.gateway.iter().chain(routers).copied().chain([subnet.network()]).chain(broadcast);
            AddressPool::new(self.range_in(*subnet), singles.map(|ip| ip..=ip).chain(self.exclude.iter().cloned()))
        };
        self.subnet.iter().map(in_subnet).collect()
    }
}

impl AddressPool {
    /// All of `range` but `holes`.
    pub fn new(range: IpNet, holes: impl IntoIterator<Item = RangeInclusive<IpAddr>>) -> Self {
        let holes =
            holes.into_iter().filter(|hole| *hole.start() <= range.broadcast() && range.network() <= *hole.end());
        let mut holes: Vec<_> = holes.map(|hole| (number(*hole.start()), number(*hole.end()))).collect();
        holes.sort_unstable();
        let (mut next, last, mut spans) = (number(range.network()), number(range.broadcast()), Vec::new());
        for (start, end) in holes {
            spans.extend((next < start).then(|| next..=start - 1));
            next = next.max(end.saturating_add(1));
        }
        spans.extend((next <= last).then_some(next..=last));
        Self { range, spans }
    }

    /// How many there are.
    pub fn size(&self) -> u128 {
        self.spans.iter().map(length).sum()
    }

    /// Whether a pod may get `ip`.
    pub fn contains(&self, ip: IpAddr) -> bool {
        let span = self.spans.get(self.spans.partition_point(|span| *span.end() < number(ip)));
        self.range.contains(&ip) && span.is_some_and(|span| span.contains(&number(ip)))
    }

    /// Each unbroken run of them, in order.
    pub fn spans(&self) -> impl Iterator<Item = RangeInclusive<IpAddr>> {
        self.spans.iter().map(|span| self.address(*span.start())..=self.address(*span.end()))
    }

    /// Those that leave `remainder` when divided by `step`, each once. It goes round from a place that `seed` picks.
    pub fn walk(&self, seed: u128, step: u8, remainder: u8) -> impl Iterator<Item = IpAddr> {
        let mut offset = seed.checked_rem(self.size()).unwrap_or(0);
        let start = self.spans.iter().find_map(|span| {
            let here = (offset < length(span)).then(|| span.start() + offset);
            offset = offset.saturating_sub(length(span));
            here
        });
        let start = start.unwrap_or(0);
        let after = self.spans.iter().map(move |span| start.max(*span.start())..span.end().saturating_add(1));
        let before = self.spans.iter().map(move |span| *span.start()..start.min(span.end().saturating_add(1)));
        after.chain(before).flat_map(move |run| {
            let skip = (u128::from(step) + u128::from(remainder) - run.start % u128::from(step)) % u128::from(step);
            run.skip(skip as usize).step_by(step.into()).map(|number| self.address(number))
        })
    }

    fn address(&self, number: u128) -> IpAddr {
        match self.range {
            IpNet::V4(_) => Ipv4Addr::from_bits(number as u32).into(),
            IpNet::V6(_) => Ipv6Addr::from_bits(number).into(),
        }
    }
}

/// The one of `ranges` that is in `subnet`, or else all of it.
pub(super) fn range_in(ranges: &[IpNet], subnet: IpNet) -> IpNet {
    ranges.iter().copied().find(|range| subnet.contains(range)).unwrap_or(subnet)
}

/// An address as a number.
pub(crate) fn number(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => ip.to_bits().into(),
        IpAddr::V6(ip) => ip.to_bits(),
    }
}

fn length(span: &RangeInclusive<u128>) -> u128 {
    (span.end() - span.start()).saturating_add(1)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_walk_gives_each_address_outside_the_holes_once(
            holes in prop::collection::vec((0..=255u8, 0..20u8), 0..8),
            seed: u128,
            step in 1..70u8,
        ) {
            let ip = |last: u8| IpAddr::from([10, 0, 0, last]);
            let holes: Vec<_> = holes.iter().map(|(from, more)| ip(*from)..=ip(from.saturating_add(*more))).collect();
            let pool = AddressPool::new("10.0.0.64/26".parse().unwrap(), holes.clone());
            let expected: Vec<_> = (64..128).map(ip).filter(|it| !holes.iter().any(|hole| hole.contains(it))).collect();
            let mut walked: Vec<_> = (0..step).flat_map(|remainder| pool.walk(seed, step, remainder)).collect();
            walked.sort();
            prop_assert_eq!(&walked, &expected);
            prop_assert_eq!((0..=255).map(ip).filter(|it| pool.contains(*it)).collect::<Vec<_>>(), expected);
            prop_assert_eq!(pool.size(), walked.len() as u128);
        }
    }
}
