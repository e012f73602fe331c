//! Tells a pod's peers why it cannot use a plane, through an annotation. They watch the pod, and not its Node.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::{Call, GroupRequest, Peers, explain};
use crate::cluster::Failure;
use crate::cluster::plane_problem::PlaneProblem;
use crate::cluster::pods::Pod;
use crate::node::links::Links;
use crate::node::record::PodRecord;

/// How long an annotation must be wrong before it is written, so that a hitch in a usual start costs no write.
const SETTLE: Duration = Duration::from_secs(2);

/// What the calls of one local pod have asked for, and run into.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct PlaneRequest {
    pub request: Option<GroupRequest>,
    /// Why its NICs cannot be set up yet.
    pub held_up: Option<String>,
}

impl Peers {
    /// Keeps the annotation of each local pod true, until the agent ends.
    pub async fn publish_plane_problems(self, mut links: watch::Receiver<Option<Links>>) {
        let (mut pods, mut calls) = (self.pods.subscribe(), self.groups.plane_request_changes());
        let mut earlier = BTreeMap::new();
        loop {
            calls.mark_unchanged();
            let (found, local) = (links.borrow_and_update().clone(), pods.borrow_and_update().items.clone());
            let wrong = found.map(|links| self.wrong_annotations(local, &links)).unwrap_or_default();
            for (_, (pod, problem)) in wrong.iter().filter(|(uid, _)| earlier.contains_key(*uid)) {
                match self.cluster.set_plane_problem(pod, problem.as_ref()).await {
                    Err(error) if error.failure == Failure::Unreachable => break,
                    Err(error) => tracing::debug!("{error}"),
                    Ok(()) => {}
                }
            }
            earlier = wrong;
            tokio::select! {
                () = tokio::time::sleep(SETTLE), if !earlier.is_empty() => {}
                Ok(()) = pods.changed(), if earlier.is_empty() => {}
                Ok(()) = links.changed(), if earlier.is_empty() => {}
                Ok(()) = calls.changed(), if earlier.is_empty() => {}
                else => return,
            }
        }
    }

    /// The pods whose annotation is not what it should be, by UID, with what it should be.
    fn wrong_annotations(
        &self,
        pods: BTreeMap<String, Arc<Pod>>,
        links: &Links,
    ) -> BTreeMap<String, (Arc<Pod>, Option<PlaneProblem>)> {
        let wrong = pods.into_iter().filter(|(_, pod)| !pod.stage.is_final()).filter_map(|(uid, pod)| {
            let problem = problem(&pod, self.groups.plane_request(&uid), links);
            (problem != pod.plane_problem).then_some((uid, (pod, problem)))
        });
        wrong.collect()
    }
}

fn problem(pod: &Pod, called: PlaneRequest, links: &Links) -> Option<PlaneProblem> {
    if called.held_up.is_none() && links.values().all(Result::is_ok) {
        return None;
    }
    // A pod whose wait has failed may not call this agent for minutes.
    let earlier = || serde_json::from_value(pod.plane_problem.as_ref()?.request.clone()?).ok();
    let request: Option<GroupRequest> = called.request.or_else(earlier);
    let recorded = PodRecord::of(pod).into_iter().flat_map(|record| record.planes.into_keys());
    let mut planes = request.iter().flat_map(|request| request.planes.clone()).chain(recorded);
    let message = planes.find_map(|plane| Some(links.get(&plane)?.as_ref().err()?.to_string())).or(called.held_up)?;
    Some(PlaneProblem::new(&pod.uid, &message, request.map(|request| serde_json::json!(request))))
}

impl Call {
    /// Adds the nodes and links that hold the group up to what this call waits for. If that is one of the pod's own
    /// planes, its peers get to hear of it.
    pub(super) fn with_plane_problems(&self, uid: &str, mut message: String) -> String {
        let is_own = message.starts_with("plane ");
        self.peers.groups.change_plane_request(uid, |it| it.held_up = is_own.then(|| message.clone()));
        if is_own {
            message = explain::on_node(&self.peers.pods.node, &message);
        }
        let Some(group) = self.membership.as_ref().map(|it| &it.group) else { return message };
        match &group.view.borrow().state {
            Some(Ok(state)) => explain::with_links(message, state, &group.avoided.borrow()),
            _ => message,
        }
    }
}
