//! As much of nftables' netlink interface as the seal and the tenants' filter need. The numbers are from
//! `linux/netfilter/nf_tables.h`.

mod rule;
mod set;

use std::collections::BTreeMap;
use std::io;

use nix::libc;
use nix::sys::socket::SockProtocol;

pub use self::rule::{Field, Rule, Test, Verdict};
pub use self::set::{Ip, Members, Set};
use crate::sys::netlink::{Attributes, Messages, Netlink};

/// Nothing but tc comes after these chains.
const LAST: i32 = i32::MAX - 1;
const NFT_TABLE_F_OWNER: i32 = 2;

const NFTA_TABLE_NAME: u16 = 1;
const NFTA_TABLE_FLAGS: u16 = 2;
const NFTA_CHAIN_TABLE: u16 = 1;
const NFTA_CHAIN_NAME: u16 = 3;
const NFTA_CHAIN_HOOK: u16 = 4;
const NFTA_CHAIN_POLICY: u16 = 5;
const NFTA_CHAIN_TYPE: u16 = 7;
const NFTA_HOOK_HOOKNUM: u16 = 1;
const NFTA_HOOK_PRIORITY: u16 = 2;
const NFTA_HOOK_DEV: u16 = 3;
const NFTA_RULE_TABLE: u16 = 1;
const NFTA_RULE_CHAIN: u16 = 2;
const NFTA_RULE_EXPRESSIONS: u16 = 4;
const NFTA_LIST_ELEM: u16 = 1;
const NFTA_DATA_VALUE: u16 = 1;
const NFTA_GEN_ID: u16 = 1;

/// A connection to nftables. The tables that it owns end with it.
pub struct Nftables(Netlink);

pub struct Table {
    /// `NFPROTO_INET`, which gets the postrouting chains, or `NFPROTO_NETDEV`, which gets the others.
    pub family: i32,
    pub name: &'static str,
    pub owned: bool,
}

#[derive(PartialEq, Eq, Hash)]
pub struct Chain {
    pub name: String,
    /// Without one, it is a chain that those of links go to.
    pub hook: Option<Hook>,
    pub rules: Vec<Rule>,
}

#[derive(PartialEq, Eq, Hash)]
pub enum Hook {
    /// Each frame that the link with this name is about to send.
    Egress(Vec<u8>),
    /// Each frame that it has received. Only packet sockets that take every EtherType see one earlier.
    Ingress(Vec<u8>),
    /// Each IP packet that has been routed.
    Postrouting,
}

impl Chain {
    /// `otherwise` is for the packets that no rule decides.
    pub fn new(name: &str, hook: Option<Hook>, mut rules: Vec<Rule>, otherwise: Verdict) -> Self {
        rules.push(Rule::new([], otherwise));
        Self { name: name.into(), hook, rules }
    }
}

impl Nftables {
    pub fn open() -> io::Result<Self> {
        Netlink::open(SockProtocol::NetlinkNetFilter, 0).map(Self)
    }

    /// A number that each change to the namespace's ruleset raises by one.
    pub fn generation(&mut self) -> io::Result<u32> {
        let (mut request, mut generation) = (Messages::default(), None);
        message(&mut request, libc::NFT_MSG_GETGEN, 0, libc::NFPROTO_UNSPEC, |_| {});
        self.0.call(&request, |body| generation = Attributes::after(4, body).u32(NFTA_GEN_ID).map(u32::from_be))?;
        generation.ok_or_else(|| io::Error::other("nftables did not give its generation"))
    }

    /// The kernel's own description of these tables and their rules. Unlike a change, it waits for no other change.
    pub fn contents(&mut self, tables: &[Table]) -> io::Result<Vec<u8>> {
        let mut contents = Vec::new();
        for table in tables {
            let mut itself = Messages::default();
            name_table(&mut itself, libc::NFT_MSG_GETTABLE, table);
            for request in [itself, list_rules(table)] {
                self.0.call(&request, |body| contents.extend(Attributes::after(4, body).0))?;
            }
        }
        Ok(contents)
    }

    /// How many rules each chain of `table` has. A chain that has none is left out.
    pub fn rule_counts(&mut self, table: &Table) -> io::Result<BTreeMap<String, usize>> {
        let mut counts = BTreeMap::new();
        self.0.call(&list_rules(table), |body| {
            let chain = Attributes::after(4, body).text(NFTA_RULE_CHAIN);
            *counts.entry(String::from_utf8_lossy(chain).into_owned()).or_default() += 1;
        })?;
        Ok(counts)
    }

    /// Makes `sets` and `chains` all that each of `tables` holds, in one step.
    pub fn replace(&mut self, tables: &[Table], sets: &[Set], chains: &[Chain]) -> io::Result<()> {
        self.commit(replacement(tables, sets, chains))
    }

    /// Fails if [`Self::replace`] would. The kernel checks a batch that has no end, and then takes it back.
    pub fn try_out(&mut self, tables: &[Table], sets: &[Set], chains: &[Chain]) -> io::Result<()> {
        self.0.call(&replacement(tables, sets, chains), |_| {})
    }

    pub fn remove(&mut self, tables: &[Table]) -> io::Result<()> {
        let (mut batch, mut any) = (begin(), false);
        for table in tables {
            if self.has(table)? {
                delete_table(&mut batch, table);
                any = true;
            }
        }
        if any { self.commit(batch) } else { Ok(()) }
    }

    pub fn has(&mut self, table: &Table) -> io::Result<bool> {
        let mut request = Messages::default();
        name_table(&mut request, libc::NFT_MSG_GETTABLE, table);
        match self.0.call(&request, |_| {}) {
            // The second is from a kernel without nftables.
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EINVAL)) => Ok(false),
            result => result.map(|()| true),
        }
    }

    fn commit(&mut self, mut batch: Messages) -> io::Result<()> {
        delimit(&mut batch, libc::NFNL_MSG_BATCH_END);
        self.0.call(&batch, |_| {})
    }
}

fn replacement(tables: &[Table], sets: &[Set], chains: &[Chain]) -> Messages {
    let mut batch = begin();
    for table in tables {
        delete_table(&mut batch, table);
        message(&mut batch, libc::NFT_MSG_NEWTABLE, libc::NLM_F_CREATE, table.family, |new| {
            new.text(NFTA_TABLE_NAME, table.name).be32(NFTA_TABLE_FLAGS, NFT_TABLE_F_OWNER * i32::from(table.owned));
        });
        sets.iter().for_each(|set| set.add_to(&mut batch, table));
        let is_inet = table.family == libc::NFPROTO_INET;
        for chain in chains.iter().filter(|chain| (chain.hook == Some(Hook::Postrouting)) == is_inet) {
            add_chain(&mut batch, table, chain);
        }
    }
    batch
}

fn list_rules(table: &Table) -> Messages {
    let mut request = Messages::default();
    message(&mut request, libc::NFT_MSG_GETRULE, libc::NLM_F_DUMP, table.family, |of| {
        of.text(NFTA_RULE_TABLE, table.name);
    });
    request
}

fn begin() -> Messages {
    let mut batch = Messages::default();
    delimit(&mut batch, libc::NFNL_MSG_BATCH_BEGIN);
    batch
}

fn delimit(batch: &mut Messages, kind: i32) {
    batch.request(kind as u16, 0, &[0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8], |_| {});
}

fn message(batch: &mut Messages, kind: i32, flags: i32, family: i32, fill: impl FnOnce(&mut Messages)) {
    batch.request((libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16, flags, &[family as u8, 0, 0, 0], fill);
}

fn name_table(batch: &mut Messages, kind: i32, table: &Table) {
    message(batch, kind, 0, table.family, |named| _ = named.text(NFTA_TABLE_NAME, table.name));
}

/// Adds the table first, since deleting one that is missing would fail the batch.
fn delete_table(batch: &mut Messages, table: &Table) {
    name_table(batch, libc::NFT_MSG_NEWTABLE, table);
    name_table(batch, libc::NFT_MSG_DELTABLE, table);
}

fn add_chain(batch: &mut Messages, table: &Table, chain: &Chain) {
    message(batch, libc::NFT_MSG_NEWCHAIN, libc::NLM_F_CREATE, table.family, |new| {
        new.text(NFTA_CHAIN_TABLE, table.name).text(NFTA_CHAIN_NAME, &chain.name);
        if let Some(hook) = &chain.hook {
            // A packet can meet the new chain just before it has its rules, and then the old one just after it has
            // lost its own. The old one's policy drops that packet. A policy takes effect only with the commit.
            new.text(NFTA_CHAIN_TYPE, "filter").be32(NFTA_CHAIN_POLICY, libc::NF_DROP);
            new.nested(NFTA_CHAIN_HOOK, |at| {
                match hook {
                    Hook::Egress(link) => at.be32(NFTA_HOOK_HOOKNUM, libc::NF_NETDEV_EGRESS).text(NFTA_HOOK_DEV, link),
                    Hook::Ingress(link) => {
                        at.be32(NFTA_HOOK_HOOKNUM, libc::NF_NETDEV_INGRESS).text(NFTA_HOOK_DEV, link)
                    }
                    Hook::Postrouting => at.be32(NFTA_HOOK_HOOKNUM, libc::NF_INET_POST_ROUTING),
                };
                at.be32(NFTA_HOOK_PRIORITY, LAST);
            });
        }
    });
    for rule in &chain.rules {
        message(batch, libc::NFT_MSG_NEWRULE, libc::NLM_F_CREATE | libc::NLM_F_APPEND, table.family, |new| {
            new.text(NFTA_RULE_TABLE, table.name).text(NFTA_RULE_CHAIN, &chain.name);
            new.nested(NFTA_RULE_EXPRESSIONS, |list| rule.add_expressions(list));
        });
    }
}
