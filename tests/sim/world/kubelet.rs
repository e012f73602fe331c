//! The rest of Kubernetes: each node's kubelet, and what the controllers do about that node.

use super::{Device, Disruption, Nanos, Pod, SEC, State};
use crate::protocol::node::{Node, Taint};

pub(super) const RENEWAL: Nanos = 10 * SEC;
/// The node controller's patience with a silent kubelet.
const GRACE: Nanos = 40 * SEC;
/// A minute, on the fastest clock.
pub const LONG_PAUSE: Nanos = 59 * SEC + SEC / 2;

impl State {
    pub(super) fn start_kubelet(&mut self, node: usize) {
        let boot = &mut self.hosts[node].boot;
        (boot.kubelet_from, boot.registered) = (self.now, false);
        self.kubelet_sync(node);
        // Its second report is the first that can say Ready.
        let delay = self.up_to(4 * SEC);
        self.in_this_boot(node, delay, move |state| state.kubelet_sync(node));
    }

    pub(super) fn kubelet_runs(&self, node: usize) -> bool {
        let boot = &self.hosts[node].boot;
        let down =
            self.disruptions.any(|disruption| matches!(disruption, Disruption::KubeletDown(one) if *one == node));
        boot.running && self.now >= boot.kubelet_from.max(boot.frozen_until) && !down
    }

    pub(super) fn kubelet_has_api(&self, node: usize) -> bool {
        self.kubelet_runs(node) && !self.disruptions.api_blocked(node, true) && !self.is_sealed(node)
    }

    pub fn csi_registered(&self, node: usize) -> bool {
        let host = &self.hosts[node];
        self.now - host.boot.clock.started >= host.machine.csi_registers_in
    }

    pub(super) fn kubernetes_round(&mut self, node: usize) {
        self.api.entries[node].idle_volumes.clear();
        self.kubelet_sync(node);
        if self.api.entries[node].kubelet_renewed.is_some_and(|renewed| self.now - renewed > GRACE) {
            self.change_node(node, |node| node.ready = false);
        }
        self.after(RENEWAL, move |state| state.kubernetes_round(node));
    }

    fn kubelet_sync(&mut self, node: usize) {
        if !self.kubelet_has_api(node) {
            return;
        }
        if !std::mem::replace(&mut self.hosts[node].boot.registered, true) && self.api.node(node).is_none() {
            self.register(node);
        }
        let runtime_down =
            self.disruptions.any(|disruption| matches!(disruption, Disruption::RuntimeDown(one) if *one == node));
        let (now, entry) = (self.now, &mut self.api.entries[node]);
        if entry.kubelet_renewed.replace(now).is_some_and(|last| now - last >= LONG_PAUSE) {
            entry.long_pause_ended = Some(now);
        }
        if runtime_down {
            entry.runtime_reported_down = Some(now);
        }
        let (boot, ip) = (Some(self.hosts[node].boot.id.clone()), self.hosts[node].address.ip());
        if self.api.node(node).is_some_and(|node| node.kubelet_boot != boot) {
            trace!(self, node, "kubelet reports this boot");
        }
        self.change_node(node, |node| {
            node.ready = node.kubelet_boot == boot && !runtime_down;
            (node.kubelet_boot, node.runtime_down, node.addresses) = (boot.clone(), runtime_down, vec![ip]);
        });
        let Some(object) = self.api.node(node) else { return };
        let (ready, schedulable) = (object.ready, object.no_schedule.is_none() && !object.power.marks.held);
        if matches!(object.taint, Taint::Ours(_) | Taint::Foreign) {
            // The pods are evicted, and take a while to end.
            let ended = self.chance(50);
            self.remove_pods(node, |pod| ended && !pod.lingers);
        } else if ready {
            self.remove_pods(node, |pod| pod.marked);
            if schedulable && let Some(ordinal) = self.api.pending_pods.pop() {
                let uid = self.fresh_id();
                self.api.entries[node].pods.push(Pod::new(ordinal, uid));
            }
            self.api.entries[node].pods.iter_mut().for_each(|pod| pod.sync(&boot));
        }
        self.api.entries[node].tolerant.sync(&boot);
    }

    fn register(&mut self, node: usize) {
        let (version, host) = (self.next_version(None), &self.hosts[node]);
        let new = Node {
            name: host.name.clone(),
            uid: format!("n{node}.uid{}", version.uid).as_str().into(),
            version,
            kubelet_boot: Some(host.boot.id.clone()),
            agent_boot: None,
            ready: false,
            runtime_down: false,
            control_plane: host.machine.control_plane,
            zone: host.machine.zone.map(Into::into),
            addresses: Vec::new(),
            pod_capacity: 110,
            // Its operator has given the consent that such a watchdog takes.
            mode: (host.machine.device == Device::Nowayout).then(|| "taint".into()),
            enabled: None,
            disarmed_until: None,
            fence_request: None,
            says_fenced: false,
            taint: Taint::Absent,
            no_schedule: None,
            power: Default::default(),
        };
        trace!(self, node, "kubelet registers {}", new.uid);
        self.put_node(node, Some(new));
    }
}
