//! The API server's store. A write names a UID and a `resourceVersion`, and fails if either differs.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use super::{Job, Nanos, Pod, Seen, State};
use crate::check::Fact;
use crate::protocol::VERSION;
use crate::protocol::budget::{BudgetSlots, Slot};
use crate::protocol::choice::ring_position;
use crate::protocol::ids::{NodeName, NodeUid, Version, listed};
use crate::protocol::node::{Edit, Node, Taint};
use crate::protocol::power::world::PowerSlot;
use crate::protocol::record::{self, Lease, Outcome, Record};
use crate::protocol::world::{Api, ApiFailure};

#[derive(Default)]
pub struct Store {
    /// The objects about each machine.
    pub entries: Vec<Entry>,
    pub budget: BudgetSlots,
    /// The ordinals of the pods that wait for a node.
    pub pending_pods: Vec<usize>,
    pub jobs: Vec<Job>,
    pub leader: Option<(Version, NodeName)>,
    pub power_slots: (Option<Version>, Vec<PowerSlot>),
    ring: BTreeSet<(usize, usize)>,
    wards: BTreeMap<NodeUid, BTreeSet<usize>>,
}

#[derive(Default)]
pub struct Entry {
    pub node: Option<Arc<Node>>,
    pub node_changed: Nanos,
    /// When Belay last tainted it.
    pub tainted: Nanos,
    pub lease: Option<Lease>,
    /// When its own agent last wrote it.
    pub lease_written: Nanos,
    /// When it was last deleted or damaged.
    pub lease_lost: Option<Nanos>,
    pub kubelet_renewed: Option<Nanos>,
    /// When the kubelet last ended a pause of about a minute or more in its renewals.
    pub long_pause_ended: Option<Nanos>,
    /// When it last reported that the runtime was down.
    pub runtime_reported_down: Option<Nanos>,
    /// The pods that do not tolerate the taint.
    pub pods: Vec<Pod>,
    /// When one last went.
    pub pods_changed: Nanos,
    /// The one that does, as Belay's own.
    pub tolerant: Pod,
    /// The UIDs of the pods that guardians deleted before the taint, and when.
    pub deleted_early: Vec<(u64, Nanos)>,
    /// The UIDs of the pods whose status a guardian has tried to write.
    pub marks_sent: BTreeSet<u64>,
    pub idle_volumes: Vec<usize>,
    /// An operator has asked for it to be switched off.
    pub power_asked: bool,
}

pub fn index(name: &NodeName) -> usize {
    name.as_str()[1..].parse().expect("nodes are named n0, n1 and so on")
}

/// Whether an armed node takes other guardians.
pub fn changes_guardians(old: &Record, new: &Record) -> bool {
    old.state == record::State::Armed && new.state == record::State::Armed && old.guardians != new.guardians
}

impl Store {
    pub(super) fn add_machine(&mut self, name: &NodeName) {
        let node = self.entries.len();
        self.ring.insert((ring_position(name).into(), node));
        self.entries.push(Entry::default());
        self.pending_pods.push(node);
    }

    /// The nodes that have a Lease.
    pub(super) fn leases(&self) -> impl Iterator<Item = usize> {
        (0..self.entries.len()).filter(|node| self.entries[*node].lease.is_some())
    }

    pub fn record(&self, node: usize) -> Option<&Record> {
        self.entries[node].lease.as_ref()?.record.as_deref()
    }

    pub fn node(&self, node: usize) -> Option<&Node> {
        self.entries[node].node.as_deref()
    }

    pub(super) fn kubelet_lease(&self, node: usize) -> Option<Version> {
        let version = |renewed: Nanos| Version { uid: "kubelet".into(), revision: renewed.to_string().into() };
        self.entries[node].kubelet_renewed.map(version)
    }

    pub fn tainted(&self, node: usize) -> bool {
        self.node(node).is_some_and(|node| matches!(node.taint, Taint::Ours(_)))
    }
}

impl State {
    pub(super) fn next_version(&mut self, old: Option<&Version>) -> Version {
        let revision: Arc<str> = self.fresh_id().to_string().into();
        Version { uid: old.map_or(&revision, |old| &old.uid).clone(), revision }
    }

    pub(super) fn change_node(&mut self, node: usize, change: impl FnOnce(&mut Node)) {
        let Some(old) = self.api.entries[node].node.clone() else { return };
        let mut new = Node::clone(&old);
        change(&mut new);
        if new != *old {
            new.version = self.next_version(Some(&old.version));
            self.put_node(node, Some(new));
        }
    }

    pub(super) fn put_node(&mut self, node: usize, new: Option<Node>) {
        let entry = &mut self.api.entries[node];
        (entry.node, entry.node_changed) = (new.map(Arc::new), self.now);
        self.show_checker(Fact::NodeChanged(node));
    }

    pub(super) fn edit_node(&mut self, by: usize, node: usize, version: &Version, edit: Edit) -> Api<()> {
        let old = self.api.node(node).filter(|node| node.version == *version).ok_or(ApiFailure::Conflict)?;
        trace!(self, by, "edits Node n{node}: {edit:?}");
        match (&edit, &old.taint) {
            (Edit::Taint(_), _) => {
                self.coverage.note(Seen::Taint);
                self.api.entries[node].tainted = self.now;
                self.after(self.setup.marks_pods_in, move |state| state.mark_pods(node));
            }
            (Edit::NoSchedule(_), _) => self.coverage.note(Seen::NoSchedule),
            (Edit::Withdraw(boot), _) => {
                self.coverage.note(Seen::Withdrawn);
                let uid = old.uid.clone();
                self.hosts[node].boot.withdrawn_from = self.hosts[node].runs(boot).then_some(uid);
            }
            (Edit::Untaint, Taint::Ours(_)) => self.coverage.note(Seen::Rejoin),
            _ => {}
        }
        self.show_checker(Fact::NodeEdit { by, node, edit: &edit });
        self.change_node(node, |node| match edit {
            Edit::SetBootId(boot) => node.agent_boot = Some(boot),
            Edit::Withdraw(boot) => node.agent_boot = Some(boot.withdrawn()),
            Edit::Taint(boot) => (node.taint, node.no_schedule, node.says_fenced) = (Taint::Ours(boot), None, true),
            Edit::Untaint => (node.taint, node.no_schedule, node.says_fenced) = (Taint::Absent, None, false),
            Edit::NoSchedule(boot) => (node.no_schedule, node.says_fenced) = (Some(boot), true),
            Edit::AllowScheduling => node.no_schedule = None,
            Edit::DropRequest => node.fence_request = None,
        });
        Ok(())
    }

    pub(super) fn read_lease(&self, by: usize, node: usize) -> Option<Lease> {
        let lease = self.api.entries[node].lease.clone()?;
        let host = &self.hosts[node];
        let as_read = |record: Arc<Record>| match host.machine.newer && by != node {
            true => Arc::new(Record { protocol: VERSION + 1, ..Record::clone(&record) }),
            false => record,
        };
        Some(Lease::new(host.name.as_str(), lease.version, lease.record.map(as_read)))
    }

    pub(super) fn write_lease(&mut self, by: usize, version: Option<Version>, new: Record) -> Api<Lease> {
        let node = index(&new.node);
        if self.api.entries[node].lease.as_ref().map(|lease| &lease.version) != version.as_ref() {
            return Err(ApiFailure::Conflict);
        }
        trace!(
            self,
            by,
            "writes Lease of {}: {:?} {}, guardians {}",
            new.boot,
            new.state,
            new.why.as_ref().map_or("", |why| &why.reason),
            listed(new.guardians.iter().map(|guardian| &guardian.name))
        );
        self.show_checker(Fact::LeaseWrite { by, node, new: &new });
        use record::State::*;
        match (self.api.record(node), new.state) {
            // The API server does not commit a write that changes nothing.
            (Some(old), _) if *old == new => return self.api.entries[node].lease.clone().ok_or(ApiFailure::Conflict),
            (Some(old), _) if changes_guardians(old, &new) => self.coverage.note(Seen::GuardianChange),
            (Some(old), Armed) if old.state == Unarmed => self.coverage.note(Seen::Arming),
            (Some(old), Unarmed) if old.state == Armed && old.boot == new.boot => self.coverage.note(Seen::Disarming),
            (Some(old), Fenced) if old.state != Fenced && new.fence.as_ref().is_some_and(|it| it.job.is_some()) => {
                self.coverage.note(Seen::FencedByPower)
            }
            (Some(old), Fenced) if old.state == Armed && self.hosts[node].runs(&old.boot) => {
                [Seen::Fence, Seen::FencedWhileSealed].into_iter().for_each(|seen| self.coverage.note(seen))
            }
            (Some(old), Fenced) if old.state == Armed => self.coverage.note(Seen::Fence),
            (_, Fenced) if new.fence.as_ref().is_some_and(|fence| fence.outcome == Some(Outcome::Superseded)) => {
                self.coverage.note(Seen::Superseded)
            }
            _ => {}
        }
        if self.api.record(node).is_none_or(|old| old.guardians != new.guardians) {
            for guardian in new.guardians.iter() {
                self.api.wards.entry(guardian.uid.clone()).or_default().insert(node);
            }
        }
        if new.state != Fenced {
            self.api.entries[node].lease_written = self.now;
        }
        let lease = Lease { version: self.next_version(version.as_ref()), record: Some(Arc::new(new)) };
        Ok(self.api.entries[node].lease.insert(lease).clone())
    }

    pub(super) fn first_leases(&self, by: usize, limit: usize) -> Vec<Arc<Record>> {
        self.api.leases().take(limit).filter_map(|node| self.read_lease(by, node)?.record).collect()
    }

    pub(super) fn ring_leases(&self, by: usize, places: Range<usize>) -> Vec<Arc<Record>> {
        let stretch = self.api.ring.range((places.start, 0)..(places.end, 0));
        stretch.filter_map(|(_, node)| self.read_lease(by, *node)?.record).collect()
    }

    pub(super) fn ward_leases(&self, by: usize, guardian: &NodeUid) -> Vec<Arc<Record>> {
        let once = self.api.wards.get(guardian).into_iter().flatten();
        once.filter_map(|node| self.read_lease(by, *node)?.record)
            .filter(|it| it.guardians.includes(guardian))
            .collect()
    }

    pub(super) fn write_budget(&mut self, by: usize, version: Option<Version>, slots: Vec<Slot>) -> Api<()> {
        if self.api.budget.version != version {
            return Err(ApiFailure::Conflict);
        }
        trace!(self, by, "writes the budget's slots: {}", listed(slots.iter().map(|slot| &slot.boot)));
        self.show_checker(Fact::BudgetWrite(&slots));
        self.coverage.note(if slots.len() < self.api.budget.slots.len() {
            Seen::SlotReturned
        } else {
            Seen::SlotTaken
        });
        self.api.budget = BudgetSlots { version: Some(self.next_version(version.as_ref())), slots };
        Ok(())
    }
}
