//! The seal: a filter that keeps a cut-off node's workloads from being heard (rules 12 to 14).
//!
//! `links` finds the NICs, and `rules` says what may leave them. `redirects`, `devices` and `storage` look for other
//! ways out. All of it works on the calling thread's network namespace, and reads only files that are in memory.

mod devices;
mod links;
mod mounts;
mod redirects;
mod rules;
mod storage;
mod sysfs;

use std::io;
use std::sync::Mutex;

use nix::errno::Errno;
use nix::libc::{NFPROTO_INET, NFPROTO_NETDEV, RTMGRP_LINK};
use nix::sys::socket::SockProtocol;

use self::links::Links;
use crate::protocol::seal::SealAllow;
use crate::sys::host::Host;
use crate::sys::netlink::Netlink;
use crate::sys::nftables::{Chain, Nftables, Table};
use crate::sys::pass::Pass;

/// The rules stand twice, because nothing but its owner's end removes an owned table, and that leaves the other.
const SEAL: [[Table; 2]; 2] = [tables("belay-seal", false), tables("belay-seal-owned", true)];
/// Under another name, because the keeper may own the real one just then.
const TRIAL: [Table; 2] = tables("belay-seal-trial", true);
/// How often a step is tried while links come and go under it.
const ATTEMPTS: usize = 10;
const RESTLESS: &str = "its NICs keep changing";

/// The seal of this node. Dropping it lifts nothing.
pub struct Seal {
    host: Host,
    pass: Pass,
    /// Owns a table, so it stays open.
    nftables: Option<Nftables>,
    installed: Option<Installed>,
}

/// A seal, and what would show that it may no longer stand.
struct Installed {
    chains: Vec<Chain>,
    /// Every change to any table raises it.
    generation: u32,
    /// Those of the tables that others can change, unless somebody may have done so before they were read.
    contents: Option<Vec<u8>>,
    /// A NIC that leaves the namespace loses its hook, and may be back before the next scan.
    link_notices: Netlink,
}

/// Why a seal would not be complete.
enum Gap {
    /// A clause that names another way out.
    WayOut(String),
    /// What is not known to be closed counts as open.
    Unreadable(io::Error),
}

impl Seal {
    /// Does nothing to the machine.
    pub fn new(host: Host, pass: Pass) -> Self {
        Self { host, pass, nftables: None, installed: None }
    }

    /// Installs the seal, or sees that it still stands. Succeeds only if it is also complete. The error is a clause
    /// for operators, and all that could be sealed is sealed then too.
    pub fn hold(&mut self, allows: &[SealAllow]) -> Result<(), String> {
        let links = self.cover_every_nic(allows)?;
        find_other_ways(&self.host, &links)?;
        check_pass(self.pass)
    }

    /// Removes the seal, even one that an earlier keeper left.
    pub fn lift(&mut self) -> io::Result<()> {
        self.installed = None;
        match opened(&mut self.nftables) {
            Err(error) if error.raw_os_error() == Some(Errno::EPROTONOSUPPORT as i32) => Ok(()),
            nftables => nftables?.remove(SEAL.as_flattened()),
        }
    }

    /// Ends with a scan that found no NIC but those that the standing seal covers.
    fn cover_every_nic(&mut self, allows: &[SealAllow]) -> Result<Links, String> {
        let mut links = scan(&self.host)?;
        for _ in 0..ATTEMPTS {
            let installed = self.install(rules::chains(&links, self.pass, allows));
            if matches!(installed, Ok(false)) {
                return Ok(links);
            }
            let before = std::mem::replace(&mut links, scan(&self.host)?);
            match installed {
                Ok(_) if links.nics().all(|nic| before.nics().any(|sealed| sealed == nic)) => return Ok(links),
                Err(error) if links.nics().eq(before.nics()) => return Err(refusal(&error)),
                _ => {}
            }
        }
        Err(RESTLESS.into())
    }

    /// Whether it had to.
    fn install(&mut self, chains: Vec<Chain>) -> io::Result<bool> {
        let nftables = opened(&mut self.nftables)?;
        let generation = nftables.generation()?;
        let link_notices = match self.installed.take() {
            Some(mut old) => {
                // Others commit often, and a needless replacement would queue behind them.
                let mut is_intact = || old.contents.is_some() && old.contents == unowned_contents(nftables);
                let is_current = !old.link_notices.was_notified() && old.chains == chains;
                if is_current && (old.generation == generation || is_intact()) {
                    self.installed = Some(Installed { generation, ..old });
                    return Ok(false);
                }
                old.link_notices
            }
            None => Netlink::open(SockProtocol::NetlinkRoute, RTMGRP_LINK as u32)?,
        };
        nftables.replace(SEAL.as_flattened(), &[], &chains)?;
        // Not read again, since that would hide a change that somebody made just after this one.
        let generation = generation.wrapping_add(1);
        let contents = unowned_contents(nftables).filter(|_| nftables.generation().ok() == Some(generation));
        self.installed = Some(Installed { chains, generation, contents, link_notices });
        Ok(true)
    }
}

/// Whether a seal would be complete, with the same clause as [`Seal::hold`] if not. It changes nothing, but makes the
/// kernel load the modules that a seal needs, so it can block.
pub fn survey(host: &Host, pass: Pass, allows: &[SealAllow]) -> Result<(), String> {
    find_other_ways(host, &scan(host)?)?;
    try_out(host, pass, allows)?;
    check_pass(pass)
}

const fn tables(name: &'static str, owned: bool) -> [Table; 2] {
    [Table { family: NFPROTO_NETDEV, name, owned }, Table { family: NFPROTO_INET, name, owned }]
}

/// Without the pass, a sealed node could never learn that the network is back.
fn check_pass(pass: Pass) -> Result<(), String> {
    match pass.is_usable() {
        true => Ok(()),
        false => Err("Belay lacks CAP_SETGID, without which its own packets would not pass a seal".into()),
    }
}

/// A trial makes the kernel patch its own code on every CPU, so one that has succeeded is not repeated.
fn try_out(host: &Host, pass: Pass, allows: &[SealAllow]) -> Result<(), String> {
    static PASSED: Mutex<Option<Vec<SealAllow>>> = Mutex::new(None);
    if PASSED.lock().unwrap().as_deref() == Some(allows) {
        return Ok(());
    }
    for _ in 0..ATTEMPTS {
        let links = scan(host)?;
        match Nftables::open()
            .and_then(|mut nftables| nftables.try_out(&TRIAL, &[], &rules::chains(&links, pass, allows)))
        {
            Ok(()) => {
                *PASSED.lock().unwrap() = Some(allows.into());
                return Ok(());
            }
            Err(error) if scan(host)?.nics().eq(links.nics()) => return Err(refusal(&error)),
            Err(_) => {}
        }
    }
    Err(RESTLESS.into())
}

fn scan(host: &Host) -> Result<Links, String> {
    consistently(|| Links::scan(host)).map_err(|error| format!("its links cannot be listed: {error}"))
}

/// Repeats `read` while what it dumps changes under it.
fn consistently<T>(mut read: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let is_final = |result: &io::Result<T>| !matches!(result, Err(error) if error.kind() == io::ErrorKind::Interrupted);
    (1..ATTEMPTS).map(|_| read()).find(is_final).unwrap_or_else(read)
}

fn find_other_ways(host: &Host, links: &Links) -> Result<(), String> {
    let found = devices::check(host).and_then(|()| storage::check(host)).and_then(|()| redirects::check(links));
    found.map_err(|gap| match gap {
        Gap::WayOut(clause) => clause,
        Gap::Unreadable(error) => format!("Belay cannot look for other ways out: {error}"),
    })
}

fn unowned_contents(nftables: &mut Nftables) -> Option<Vec<u8>> {
    nftables.contents(&SEAL[0]).ok()
}

fn opened(slot: &mut Option<Nftables>) -> io::Result<&mut Nftables> {
    match slot {
        Some(nftables) => Ok(nftables),
        None => Ok(slot.insert(Nftables::open()?)),
    }
}

fn refusal(error: &io::Error) -> String {
    let need = match error.kind() {
        io::ErrorKind::PermissionDenied => "CAP_NET_ADMIN, and no other owner of its tables",
        _ => "Linux 5.17 with CONFIG_NETFILTER_EGRESS, and the modules nf_tables and nft_fwd_netdev",
    };
    format!("the kernel refuses the seal, which needs {need}: {error}")
}

impl From<io::Error> for Gap {
    fn from(error: io::Error) -> Self {
        Self::Unreadable(error)
    }
}
