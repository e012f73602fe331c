//! The simulator's side of the production `World` trait.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use super::super::api::index;
use super::super::network::PORT;
use super::super::{ApiHarm, MS, Nanos, SEC, Seen, State, Trouble, nanos};
use super::{Call, Port};
use crate::protocol::agent::{Api, Settings, WatchedNode, World};
use crate::protocol::budget::{BudgetSlots, Slot};
use crate::protocol::command::{Order, Report};
use crate::protocol::event::{FenceEvent, Kind};
use crate::protocol::ids::{BootId, NodeName, NodeUid, Version};
use crate::protocol::node::{DoomedPod, Edit, Node};
use crate::protocol::record::{Lease, Record};
use crate::protocol::time::Time;

const DEADLINE: Nanos = 5 * SEC;
/// How far a healthy watch is behind.
const WATCH_LAG: Nanos = 20 * MS;
/// The most Leases that are sampled whole, how many a larger cluster's sample aims at, and the places on the ring.
const PAGE: usize = 48;
const WINDOW: usize = 30;
const RING: usize = 1 << 16;

impl Port {
    async fn read<T: 'static>(&self, call: Call, read: impl FnOnce(&State) -> T + 'static) -> Api<T> {
        self.call(call, DEADLINE, |state| Ok(read(state))).await
    }

    async fn list_leases(&self, list: impl FnOnce(&State) -> Vec<Arc<Record>> + 'static) -> Api<Vec<Arc<Record>>> {
        let records = self.read(Call::OtherList, list).await?;
        self.state.borrow_mut().meter.leases_listed += records.len() as u64;
        Ok(records)
    }
}

impl World for Port {
    fn now(&self) -> Time {
        self.clock.read(self.state.borrow().now)
    }

    async fn sleep_until(&self, time: Time) {
        self.wait(self.clock.reaches(time), None).await;
    }

    fn wall_clock(&self) -> String {
        let state = self.state.borrow();
        format!("{}s", (state.now / SEC) as i64 + state.hosts[self.node].wall_clock_error)
    }

    fn settings(&self) -> Settings {
        self.state.borrow().hosts[self.node].settings.clone()
    }

    fn key(&self) -> Option<Arc<str>> {
        None
    }

    fn endpoints(&self, node_addresses: &[IpAddr]) -> Arc<[SocketAddr]> {
        node_addresses.iter().map(|ip| SocketAddr::new(*ip, PORT)).collect()
    }

    fn kubelet_down(&self) -> bool {
        !self.state.borrow().kubelet_runs(self.node)
    }

    async fn reset_reason(&self, _: &BootId) -> Option<String> {
        None
    }

    fn announce(&self, notice: FenceEvent) {
        if self.is_alive() {
            let mut state = self.state.borrow_mut();
            trace!(state, self.node, "says {:?} of {}: {}", notice.kind, notice.node, notice.message);
            if notice.kind == Kind::WouldFence {
                state.tally.note(Seen::WouldFence);
            }
            state.notices.push(notice);
        }
    }

    async fn keeper(&self, order: Order) -> Option<Report> {
        self.order(order).await
    }

    fn own_node(&self) -> WatchedNode {
        let (state, node) = (&mut *self.state.borrow_mut(), self.node);
        let entry = &state.api.entries[node];
        let stale = state.now < entry.node_changed + WATCH_LAG
            || state.troubles.api(node).any(|(harm, _)| !matches!(harm, ApiHarm::ReadOnly | ApiHarm::Flaky))
            || state.troubles.any(|trouble| matches!(trouble, Trouble::StaleWatch(one) if *one == node));
        let Some(run) = &mut state.hosts[node].boot.agent else { return WatchedNode::Unknown };
        if !stale {
            run.sight = entry.node.clone().map_or(WatchedNode::Gone, WatchedNode::Seen);
        }
        run.sight.clone()
    }

    async fn node(&self, name: &NodeName) -> Api<Option<Node>> {
        let node = index(name);
        self.read(Call::ReadNode, move |state| state.api.entries[node].node.as_deref().cloned()).await
    }

    async fn edit_node(&self, node: &Node, edit: Edit) -> Api<()> {
        let call = if matches!(edit, Edit::Taint(_)) { Call::Taint } else { Call::EditOwnNode };
        let (by, node, version) = (self.node, index(&node.name), node.version.clone());
        self.call(call, DEADLINE, move |state| state.edit_node(by, node, &version, edit)).await
    }

    async fn count_nodes(&self) -> Api<u32> {
        self.read(Call::OtherList, |state| state.api.entries.iter().flat_map(|entry| &entry.node).count() as u32).await
    }

    async fn lease(&self, name: &NodeName) -> Api<Option<Lease>> {
        let (by, node) = (self.node, index(name));
        let call = if by == node { Call::ReadOwnLease } else { Call::ReadLease };
        self.read(call, move |state| state.read_lease(by, node)).await
    }

    async fn write_lease(&self, old: Option<&Lease>, record: Record, deadline: Duration) -> Api<Lease> {
        let (by, node, version) = (self.node, index(&record.node), old.map(|old| old.version.clone()));
        let call = match &record.fence {
            _ if by == node => Call::WriteOwnLease,
            Some(fence) if fence.outcome.is_some() => Call::WriteOutcome,
            _ => Call::WriteFenced,
        };
        if old.and_then(|old| old.record.as_ref()).is_some_and(|old| super::super::api::changes_guard(old, &record)) {
            self.state.borrow_mut().tally.note(Seen::GuardianChangeSent);
        }
        self.call(call, nanos(deadline), move |state| state.write_lease(by, version, record)).await
    }

    /// The same requests as in `src/cluster/leases.rs`: a page that also gives the count, then a stretch of the ring.
    async fn sample_leases(&self, position: u16) -> Api<Vec<Arc<Record>>> {
        let (by, total) = (self.node, self.state.borrow().api.leases().count());
        let page = self.list_leases(move |state| state.first_leases(by, PAGE)).await?;
        if total <= PAGE {
            return Ok(page);
        }
        let (start, end) = (usize::from(position), usize::from(position) + RING * WINDOW / total);
        let mut sample = self.list_leases(move |state| state.ring_leases(by, start + 1..end)).await?;
        if end > RING {
            sample.extend(self.list_leases(move |state| state.ring_leases(by, 0..end - RING)).await?);
        }
        Ok(sample)
    }

    async fn ward_leases(&self, guardian: &NodeUid) -> Api<Vec<Arc<Record>>> {
        let (by, guardian) = (self.node, guardian.clone());
        self.list_leases(move |state| state.ward_leases(by, &guardian)).await
    }

    async fn kubelet_lease(&self, name: &NodeName) -> Api<Option<Version>> {
        let node = index(name);
        let version = |renewed: Nanos| Version { uid: "kubelet".into(), revision: renewed.to_string().into() };
        self.read(Call::OtherRead, move |state| state.api.entries[node].kubelet_renewed.map(version)).await
    }

    async fn doomed_pods(&self, node: &NodeName) -> Api<Vec<DoomedPod>> {
        let (node, head_start) = (index(node), self.state.borrow().api.head_start);
        let doomed = move |pod: &super::super::Pod| DoomedPod {
            head_start,
            namespace: "default".into(),
            name: format!("db-{}", pod.ordinal),
            uid: format!("{node}/{}", pod.uid),
        };
        self.read(Call::ListPods, move |state| state.api.entries[node].pods.iter().map(doomed).collect()).await
    }

    async fn force_delete(&self, pod: &DoomedPod) -> Api<()> {
        if !pod.head_start.is_zero() {
            self.sleep_until(self.now() + pod.head_start).await;
        }
        let (node, uid) = pod.uid.split_once('/').expect("a UID from doomed_pods");
        let (by, node, uid) = (self.node, node.parse().unwrap(), uid.parse().unwrap());
        self.call(Call::DeletePod, DEADLINE, move |state| {
            state.force_delete(by, node, uid);
            Ok(())
        })
        .await
    }

    async fn idle_attachments(&self, node: &NodeName) -> Api<Vec<String>> {
        let node = index(node);
        let name = |ordinal: &usize| format!("volume-{ordinal}");
        self.read(Call::OtherList, move |state| state.api.entries[node].idle_volumes.iter().map(name).collect()).await
    }

    async fn ledger(&self) -> Api<BudgetSlots> {
        self.read(Call::ReadLedger, |state| state.api.ledger.clone()).await
    }

    async fn write_ledger(&self, old: &BudgetSlots, slots: Vec<Slot>) -> Api<()> {
        let (by, version) = (self.node, old.version.clone());
        self.call(Call::WriteLedger, DEADLINE, move |state| state.write_ledger(by, version, slots)).await
    }
}
