//! The agent's own Node: writing the boot ID on it, rejoining after a fence (rule 10), and whether it may arm.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use crate::protocol::agent::Agent;
use crate::protocol::event::{EventReason, FenceEvent};
use crate::protocol::ids::NodeUid;
use crate::protocol::node::{Edit, Node, Taint};
use crate::protocol::patience::USUAL_DEADLINE;
use crate::protocol::record::NodeMode;
use crate::protocol::time::{Backoff, Time};
use crate::protocol::unarmed::UnarmedReason;
use crate::protocol::world::{Api, ApiFailure, Base, NodeApi, OwnNodeApi, PodApi, Watched};

/// The longest that a node which is Ready keeps its taint because the CSI driver has not registered (rule 10a).
const CSI_WAIT: Duration = Duration::from_secs(30);

/// What an agent has seen since its node came back.
#[derive(Default)]
struct Rejoining {
    /// When it first saw the node Ready in this boot.
    back_since: Option<Time>,
    /// The UIDs of the pods in its first list.
    old_pods: Option<BTreeSet<String>>,
}

impl<W: Base + OwnNodeApi + PodApi> Agent<W> {
    pub(crate) async fn maintain_own_node(&self) {
        let (mut adopted, mut rejoining, mut pause) = (None, Rejoining::default(), Backoff::default());
        loop {
            match self.review_own_node(&mut adopted, &mut rejoining).await {
                Ok(Progress::Done) => pause = Backoff::default(),
                Ok(Progress::Waiting) | Err(_) => {
                    self.sleep(pause.next(Duration::from_millis(200), USUAL_DEADLINE)).await
                }
            }
            self.next_tick().await;
        }
    }

    async fn review_own_node(&self, adopted: &mut Option<NodeUid>, rejoining: &mut Rejoining) -> Api<Progress> {
        let node = match self.world.own_node() {
            // Rule 3e: until then the agent might take over a keeper that is armed in another cluster.
            _ if self.world.cluster_id().is_none() => return Ok(Progress::Done),
            Watched::Unknown => return Ok(Progress::Done),
            Watched::Seen(node) if self.is_mine(&node, adopted) => node,
            Watched::Seen(_) | Watched::Gone => {
                self.set_own_node(None, Err(UnarmedReason::NoNode));
                return Ok(Progress::Done);
            }
        };
        *adopted = Some(node.uid.clone());
        // Rule 3i: the taint stays barred for as long as the Lease could lead to one.
        if node.shows_withdrawn(&self.me.boot) {
            self.set_own_node(Some(node.clone()), Err(UnarmedReason::Withdrawn));
            if self.view().lease.surely_unarmed {
                self.world.edit_node(&node, Edit::SetBootId(self.me.boot.clone())).await?;
            }
            return Ok(Progress::Done);
        }
        // From this write on, no proof about an earlier boot can become a taint (rule 8b).
        if node.agent_boot.as_ref() != Some(&self.me.boot) {
            self.edit_own(&node, |_| Some(Edit::SetBootId(self.me.boot.clone()))).await?;
            return Ok(Progress::Done);
        }
        let paused = node.disarmed_until.filter(|until| *until > self.world.wall_clock());
        let desired_mode = match &node.taint {
            Taint::Ours(_) => return self.rejoin(node, rejoining).await,
            Taint::Foreign => Err(UnarmedReason::ForeignTaint),
            _ if let Some(until) = paused => Err(UnarmedReason::Paused(until)),
            // Until the kubelet reports this boot, no guardian would taint the node.
            _ if node.kubelet_boot != node.agent_boot => Err(UnarmedReason::KubeletBehind),
            _ => node.desired_mode(self.world.settings().mode),
        };
        self.set_own_node(Some(node.clone()), desired_mode);
        // The mark shows that an operator has removed the taint, so it stays until the Lease has taken note.
        let limit = self.world.settings().repeat_limit;
        let noted = self.view().lease.record.as_ref().is_some_and(|record| !record.has_reached(limit));
        if matches!(node.taint, Taint::Lifted(_)) && noted {
            self.edit_own(&node, |fresh| (fresh.taint == node.taint).then_some(Edit::Untaint)).await?;
        }
        // Its guardian did not live to remove it.
        if node.no_schedule.is_some() {
            self.edit_own(&node, |fresh| fresh.no_schedule.is_some().then_some(Edit::AllowScheduling)).await?;
        }
        Ok(Progress::Done)
    }

    /// A Node that replaces the one first seen may be a new machine's, with this one left running.
    fn is_mine(&self, node: &Node, adopted: &Option<NodeUid>) -> bool {
        adopted.as_ref().is_none_or(|uid| *uid == node.uid) || node.kubelet_boot.as_ref() == Some(&self.me.boot)
    }

    fn set_own_node(&self, node: Option<Arc<Node>>, desired_mode: Result<NodeMode, UnarmedReason>) {
        let mut view = self.view.borrow_mut();
        (view.node, view.desired_mode) = (node, Some(desired_mode));
    }

    async fn rejoin(&self, node: Arc<Node>, rejoining: &mut Rejoining) -> Api<Progress> {
        let wait_for = |what: &str| {
            self.set_own_node(Some(node.clone()), Err(UnarmedReason::Rejoining(what.into())));
            Ok(Progress::Waiting)
        };
        let back = |node: &Node| node.ready && node.kubelet_boot.as_ref() == Some(&self.me.boot);
        let record = self.view().lease.record.clone();
        let limit = self.world.settings().repeat_limit;
        let record = match record {
            _ if node.taint == Taint::Ours(self.me.boot.clone()) => return wait_for("it has booted again"),
            Some(record) if record.has_reached(limit) => {
                self.set_own_node(Some(node), Err(UnarmedReason::FencedRepeatedly(record.fences_in_a_row)));
                return Ok(Progress::Done);
            }
            Some(record) if back(&node) => record,
            _ => return wait_for("it is Ready").and(Ok(Progress::Done)),
        };
        // Rule 10a: the first pods here would fail to mount Belay's socket, and the kubelet would back off.
        let (now, unregistered) = (self.world.now(), self.world.csi_unregistered());
        let waited = now.since(*rejoining.back_since.get_or_insert(now));
        if let Some(why) = unregistered.as_ref().filter(|_| waited < CSI_WAIT) {
            let what = format!("Belay's CSI driver has registered, for at most {} s: {why}", CSI_WAIT.as_secs());
            return wait_for(&what).and(Ok(Progress::Done));
        }
        // A guardian may still hold a list of these pods, so the kubelet must never start one: a late delete would hit a
        // pod that runs. It starts none that it sees terminating, and later pods are in no list on which a guardian
        // acts. A template with a `nodeName` makes both kinds faster than the kubelet removes them.
        let pods = self.world.pods(&node.name).await?;
        let old = rejoining.old_pods.get_or_insert_with(|| pods.iter().map(|pod| pod.uid.clone()).collect());
        if let Some(pod) = pods.iter().find(|pod| pod.must_go() && !pod.terminating && old.contains(&pod.uid)) {
            return wait_for(&format!("pod {}/{} is deleted", pod.namespace, pod.name));
        }
        if let Some(attachment) = self.world.idle_attachments(&node.name).await?.first() {
            return wait_for(&format!("VolumeAttachment {attachment} is gone"));
        }
        if self.edit_own(&node, |fresh| (fresh.taint == node.taint && back(fresh)).then_some(Edit::Untaint)).await? {
            let mut message = "the node is back and its old pods are deleted, so its taint is removed".to_owned();
            message.extend(unregistered.map(|why| format!("; pods cannot mount Belay's CSI volume there: {why}")));
            self.world.announce(FenceEvent::about(&record, EventReason::Rejoined, 0, message));
        }
        Ok(Progress::Waiting)
    }
}

impl<W: NodeApi> Agent<W> {
    /// Reads the Node afresh, and makes the edit that `decide` gives for it. True if it made one.
    pub(super) async fn edit_own(&self, node: &Node, decide: impl Fn(&Node) -> Option<Edit>) -> Api<bool> {
        let fresh =
            self.world.node(&node.name).await?.filter(|fresh| fresh.uid == node.uid).ok_or(ApiFailure::Conflict)?;
        match decide(&fresh) {
            Some(edit) => self.world.edit_node(&fresh, edit).await.map(|()| true),
            None => Ok(false),
        }
    }
}

enum Progress {
    /// Look again at the next tick.
    Done,
    /// The next look costs calls to the API, so pause first.
    Waiting,
}
