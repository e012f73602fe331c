//! The checker. It judges each change to the world before it is made, by the ground truth alone: it
//! reads no report of the core and uses none of its arithmetic.
//!
//! A boot that is over never runs again. One that is only sealed is looked at again whenever it may have become heard.

mod convergence;
mod keys;
mod pods;
mod power;
mod seal;
mod source;

use std::collections::{BTreeMap, BTreeSet};

pub use self::convergence::{Depth, converged};
use crate::protocol::budget::{Budget, Slot};
use crate::protocol::eviction::Mark;
use crate::protocol::ids::{BootId, NodeUid};
use crate::protocol::message::FenceReason;
use crate::protocol::node::{Edit, Taint};
use crate::protocol::record::{Outcome, Record, State as Lease};
use crate::world::{Job, KeySet, LONG_PAUSE, MS, Nanos, Pod, SEC, State, index};

/// How the checker's panics begin, which tells them from a scenario's own assertions.
pub const VERDICT: &str = "the checker objects";

/// Half a minute and a minute and a half, on the fastest clock.
const CSI_WAIT: Nanos = 29 * SEC;
const LONGEST_STAY: Nanos = 89 * SEC;

/// What is about to happen.
pub enum Fact<'a> {
    LeaseWrite {
        by: usize,
        node: usize,
        new: &'a Record,
    },
    NodeEdit {
        by: usize,
        node: usize,
        edit: &'a Edit,
    },
    ForceDelete {
        node: usize,
        pod: &'a Pod,
    },
    PodMarked {
        node: usize,
        pod: &'a Pod,
        mark: Mark,
    },
    /// A pod is deleted with a grace period.
    PodTerminated {
        node: usize,
        pod: &'a Pod,
    },
    /// A keeper gives up its older keys.
    KeysDropped {
        node: usize,
        kept: KeySet,
    },
    BudgetWrite(&'a [Slot]),
    JobStarts {
        by: usize,
        job: &'a Job,
    },
    SwitchedOff(&'a Job),
    WatchdogStarts(usize),
    WatchdogStops(usize),
    KeeperEnds(usize),
    Resets(usize),
    /// The node is sealed at the time when its watchdog would have fired.
    StaysSealed(usize),
    /// These have happened already.
    MayBeHeard(usize),
    NodeChanged(usize),
}

#[derive(Default)]
pub struct Checker {
    /// The boots whose Lease has said `Fenced`, and the Node that it named.
    fenced: BTreeMap<BootId, NodeUid>,
    /// The boots whose failover has begun.
    tainted: BTreeSet<BootId>,
    /// The nodes that reset at their own request and have not rejoined.
    away: BTreeSet<usize>,
    /// The nodes that were switched off, and have not been in service since.
    off: BTreeSet<usize>,
    /// When each node last wrote its own Lease, and at how many heartbeats in a row it has.
    writes: BTreeMap<usize, (Nanos, u32)>,
    leases: BTreeMap<usize, keys::LeaseAge>,
}

macro_rules! require {
    ($holds:expr, $($words:tt)*) => {
        if !$holds {
            return Err(format!($($words)*));
        }
    };
}
use require;

pub fn object(truth: &State, objection: &str) -> ! {
    panic!("{VERDICT} at {:.4} s: {objection}", truth.now as f64 / 1e9)
}

impl Checker {
    pub fn judge(&mut self, truth: &State, fact: Fact) {
        if let Err(objection) = self.evaluate(truth, fact) {
            object(truth, &objection);
        }
    }

    fn evaluate(&mut self, truth: &State, fact: Fact) -> Result<(), String> {
        match fact {
            Fact::LeaseWrite { by, node, new } => self.lease_write(truth, by, node, new)?,
            Fact::NodeEdit { node, edit: Edit::Taint(boot), .. } => {
                self.taint(truth, node, boot)?;
                pods::tainted(truth, node)?;
            }
            Fact::NodeEdit { node, edit: Edit::NoSchedule(boot), .. } => self.taint(truth, node, boot)?,
            Fact::NodeEdit { edit: Edit::AllowScheduling, .. } => {}
            Fact::NodeEdit { by, node, edit: Edit::SetBootId(boot) } if by != node => {
                require!(power::has_proof(truth, boot), "n{by} reports {boot}, which no Job has switched off")
            }
            Fact::NodeEdit { by, node, edit } => {
                require!(by == node, "n{by} makes the edit {edit:?} to n{node}");
                let (entry, taint) = (&truth.api.entries[node], truth.api.node(node).map(|node| &node.taint));
                if *edit == Edit::SetBootId(truth.hosts[node].boot.id.clone()) && has_withdrawn(truth, node) {
                    let boot = &truth.hosts[node].boot;
                    let open =
                        truth.api.record(node).is_some_and(|it| it.boot == boot.id && it.state != Lease::Unarmed);
                    let same_node = truth.api.node(node).map(|it| &it.uid) == boot.withdrawn_from.as_ref();
                    require!(!(open && same_node), "n{node} allows its taint again before its Lease is Unarmed");
                    self.fenced.remove(&boot.id);
                }
                if *edit == Edit::Untaint {
                    require!(taint != Some(&Taint::Foreign), "someone else's taint is removed from n{node}");
                    let ended = entry.pods.iter().all(|pod| pod.is_stand_in() || (pod.marked && !pod.has_volume()));
                    let gone = ended && entry.idle_volumes.is_empty();
                    let early = truth.api.tainted(node) && !gone;
                    require!(!early, "n{node} rejoins before its pods are deleted and their volumes are gone");
                    let waited =
                        truth.csi_registered(node) || truth.now - truth.hosts[node].boot.clock.started >= CSI_WAIT;
                    require!(
                        waited || !truth.api.tainted(node),
                        "n{node} rejoins before its CSI driver has registered"
                    );
                }
            }
            Fact::PodMarked { node, pod, mark } => pods::marked(truth, node, pod, mark)?,
            Fact::PodTerminated { node, pod } => pods::terminated(truth, node, pod)?,
            Fact::ForceDelete { node, pod } => pods::force_deleted(truth, node, pod)?,
            Fact::KeysDropped { node, kept } => keys::dropped(truth, &self.leases, node, kept)?,
            Fact::BudgetWrite(slots) => budget_write(truth, slots)?,
            Fact::JobStarts { by, job } => power::job_starts(truth, by, job)?,
            Fact::SwitchedOff(job) => power::switched_off(truth, job, &mut self.off)?,
            Fact::WatchdogStarts(node) => {
                require!(truth.hosts[node].boot.left_observe_mode, "n{node} starts its watchdog in observe mode")
            }
            Fact::WatchdogStops(node) | Fact::KeeperEnds(node) => {
                let armed = |record: &Record| record.state == Lease::Armed && truth.hosts[node].runs(&record.boot);
                let bound = truth.api.record(node).is_some_and(armed) && !has_withdrawn(truth, node);
                require!(!bound, "n{node} gives up its watchdog while Armed");
                if let (Fact::KeeperEnds(_), Some(run)) = (fact, &truth.hosts[node].boot.keeper) {
                    let waited = run.told_to_end.is_some_and(|told| truth.now >= told + LONGEST_STAY);
                    require!(
                        truth.now >= run.relied_on_until || waited,
                        "the keeper of n{node} ends while a ward relies on it"
                    );
                }
            }
            Fact::Resets(node) => self.reset(truth, node)?,
            Fact::StaysSealed(node) if self.fenced.contains_key(&truth.hosts[node].boot.id) => {}
            Fact::StaysSealed(node) => seal::stays_sealed(truth, node)?,
            Fact::MayBeHeard(node) => {
                let (host, boot) = (&truth.hosts[node], &truth.hosts[node].boot.id);
                let fenced = self.fenced.contains_key(boot) && !has_withdrawn(truth, node);
                let over = fenced || self.tainted.contains(boot);
                require!(!over || !host.is_heard(boot, truth.now), "{boot} is heard after it was fenced");
            }
            Fact::NodeChanged(node) => {
                let back = |it: &crate::protocol::node::Node| {
                    it.agent_boot.as_ref().is_some_and(|boot| truth.hosts[node].runs(boot)) && !truth.api.tainted(node)
                };
                if truth.api.node(node).is_none_or(back) {
                    self.away.remove(&node);
                }
                let booted = |it: &crate::protocol::node::Node| {
                    it.kubelet_boot.as_ref().is_some_and(|boot| truth.hosts[node].runs(boot))
                };
                if truth.api.node(node).is_none_or(booted) {
                    self.off.remove(&node);
                }
            }
        }
        Ok(())
    }

    fn lease_write(&mut self, truth: &State, by: usize, node: usize, new: &Record) -> Result<(), String> {
        let (host, old) = (&truth.hosts[node], truth.api.record(node));
        if by != node {
            require!(old.is_some() && !host.machine.newer, "n{by} writes a Lease that it cannot read");
            require!(new.state == Lease::Fenced, "n{by} writes {:?} for n{node}", new.state);
        } else {
            let beat = host.boot.profiles.iter().map(|timing| Nanos::from(timing.heartbeat_ms) * MS).min().unwrap_or(0);
            let (last, streak) = self.writes.entry(node).or_default();
            (*last, *streak) = (truth.now, if truth.now - *last < beat * 3 / 2 { *streak + 1 } else { 0 });
            require!(*streak < 30, "n{node} writes its Lease at every heartbeat");
        }
        if old.is_none_or(|old| old.state != new.state || old.guardians != new.guardians) {
            self.leases.entry(node).or_default().changed = truth.now;
        }
        if truth.api.entries[node].lease.is_none() {
            self.leases.entry(node).or_default().created = truth.now;
        }
        match new.state {
            Lease::Fenced => {
                let heard = host.is_heard(&new.boot, truth.now) && !has_withdrawn(truth, node);
                require!(!heard, "{} is Fenced while it is heard", new.boot);
                let was_armed = old.is_some_and(|old| old.boot == new.boot && old.state != Lease::Unarmed);
                match new.fence.as_ref().and_then(|fence| fence.job.as_ref()) {
                    Some(_) => {
                        require!(power::has_proof(truth, &new.boot), "{} is Fenced, and no Job has succeeded", new.boot)
                    }
                    None => require!(was_armed, "{} is Fenced, and its Lease was not Armed", new.boot),
                }
                if new.fence.as_ref().is_some_and(|fence| fence.outcome == Some(Outcome::FailedOver)) {
                    pods::failed_over(truth, node, &new.boot)?;
                }
                self.fenced.insert(new.boot.clone(), new.uid.clone());
            }
            Lease::Armed if host.runs(&new.boot) => {
                let covered = host.boot.watchdog.deadline.is_some() || has_withdrawn(truth, node);
                require!(covered, "n{node} is Armed and its watchdog does not run");
                require!(host.boot.promised && !new.guardians.is_empty(), "n{node} is Armed with no guardian");
                require!(!truth.api.tainted(node), "n{node} is Armed while it is tainted");
            }
            _ => {}
        }
        Ok(())
    }

    fn taint(&mut self, truth: &State, node: usize, boot: &BootId) -> Result<(), String> {
        let (host, Some(object)) = (&truth.hosts[node], truth.api.node(node)) else { return Ok(()) };
        let named = truth.api.record(node).map(|record| &record.boot);
        let heard = |boot| host.is_heard(boot, truth.now);
        require!(!heard(boot), "n{node} is tainted while {boot} is heard");
        require!(!named.is_some_and(heard), "n{node} is tainted while its Lease's boot is heard");
        for reported in [&object.kubelet_boot, &object.agent_boot] {
            require!(reported.as_ref() == Some(boot), "n{node} is tainted for {boot} after it reported {reported:?}");
        }
        require!(self.fenced.get(boot) == Some(&object.uid), "{} is tainted with no Fenced Lease", object.uid);
        require!(object.taint != Taint::Foreign, "someone else's taint on n{node} is replaced");
        self.tainted.insert(boot.clone());
        Ok(())
    }

    fn reset(&mut self, truth: &State, node: usize) -> Result<(), String> {
        let boot = &truth.hosts[node].boot;
        require!(boot.left_observe_mode, "n{node} resets in observe mode");
        let asked = boot.granted.is_some_and(|at| truth.now - at <= 3 * boot.watchdog.timeout);
        if !asked && seal::accounts_for_reset(truth, node, self.fenced.contains_key(&boot.id))? {
            return Ok(());
        }
        let Some(source) = source::of_permits(truth, node) else { return Ok(()) };
        require!(asked, "n{node} resets without asking, although {source}");
        let slot = truth.api.budget.slots.iter().find(|slot| slot.boot == boot.id);
        let uid = truth.api.record(node).map(|record| &record.uid);
        // A deleted Node is no longer part of the cluster that the budget protects.
        if truth.api.node(node).is_some_and(|node| Some(&node.uid) == slot.map(|slot| &slot.uid).or(uid)) {
            require!(slot.is_some(), "n{node} resets at its own request with no slot");
            self.away.insert(node);
            require!(self.away.len() <= budget(truth), "{:?} are all away at their own request", self.away);
        }
        Ok(())
    }
}

/// Whether the running boot has withdrawn, and no taint can follow from its Lease: the Node shows that, or is gone.
fn has_withdrawn(truth: &State, node: usize) -> bool {
    let (boot, object) = (&truth.hosts[node].boot, truth.api.node(node));
    let is_gone = |uid: &NodeUid| {
        object.is_none_or(|it| it.uid != *uid) && truth.api.record(node).is_none_or(|it| it.uid == *uid)
    };
    object.is_some_and(|it| it.agent_boot == Some(boot.id.withdrawn()))
        || boot.withdrawn_from.as_ref().is_some_and(is_gone)
}

/// The most that the budget has ever allowed.
fn budget(truth: &State) -> usize {
    slots(truth, truth.setup.settings.budget)
}

fn slots(truth: &State, budget: Budget) -> usize {
    match budget {
        Budget::Nodes(count) => count as usize,
        Budget::Percent(share) => (truth.hosts.len() * usize::from(share) / 100).max(usize::from(share > 0)),
    }
}

fn budget_write(truth: &State, slots: &[Slot]) -> Result<(), String> {
    let holders: BTreeSet<_> = slots.iter().map(|slot| &slot.uid).collect();
    require!(holders.len() <= budget(truth), "{} nodes hold slots", holders.len());
    for slot in slots.iter().filter(|slot| !truth.api.budget.slots.contains(slot)) {
        let node = index(&slot.node);
        let (host, entry) = (&truth.hosts[node], &truth.api.entries[node]);
        let in_this_boot = |at: Option<Nanos>| at.is_some_and(|at| at >= host.boot.clock.started);
        let stood_still = in_this_boot(entry.long_pause_ended)
            || entry.kubelet_renewed.is_some_and(|renewed| truth.now - renewed >= LONG_PAUSE);
        let founded = match slot.request.reason {
            FenceReason::Operator => host.boot.operator_asked,
            FenceReason::LostApi => stood_still,
            FenceReason::DeadKubelet => stood_still && host.settings.on_dead_kubelet,
            FenceReason::DeadRuntime => entry.runtime_reported_down.is_some() && host.settings.on_dead_runtime,
        };
        require!(
            founded || !host.runs(&slot.boot),
            "n{node} gets a slot for {:?}, which is untrue",
            slot.request.reason
        );
    }
    Ok(())
}
