//! One group's watches, and the state that all its local callers share.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::member::GroupMember;
use super::optional_watch::OptionalWatch;
use super::spec::GroupSpec;
use super::state::{GroupState, Observed};
use super::{CallError, avoided_nodes};
use crate::blocking::blocking;
use crate::cluster::Cluster;
use crate::cluster::owners::Owner;
use crate::cluster::plane_labels::AvoidedNode;
use crate::cluster::services::Slice;
use crate::workloads::Layout;

/// The pause after each new state, for every 100 pods in it. Events that come meanwhile are handled together, so a
/// start of n pods costs a fixed share of one core, not n times n.
const MIN_INTERVAL: Duration = Duration::from_millis(1);

/// One attempt of one job. Its watches end when it is dropped.
pub struct Group {
    pub spec: Arc<GroupSpec>,
    pub view: watch::Receiver<GroupView>,
    /// Some of the nodes that a plane's label keeps its unschedulable pods off.
    pub avoided: watch::Receiver<Vec<AvoidedNode>>,
    tasks: [JoinHandle<()>; 2],
}

/// The newest state of a group.
#[derive(Clone, Debug, Default)]
pub struct GroupView {
    /// Missing until every watch has listed.
    pub state: Option<Result<Arc<GroupState>, CallError>>,
    /// Why the state is missing, or may be stale.
    pub watch_error: Option<String>,
}

impl Group {
    pub fn start(cluster: &Cluster, spec: GroupSpec) -> Self {
        let spec = Arc::new(spec);
        let (sender, view) = watch::channel(GroupView::default());
        let (found, avoided) = watch::channel(Vec::new());
        let tasks = [
            tokio::spawn(Watches::start(cluster, &spec).publish(spec.clone(), sender)),
            tokio::spawn(avoided_nodes::follow(cluster.clone(), view.clone(), found)),
        ];
        Self { spec, view, avoided, tasks }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.tasks.iter().for_each(JoinHandle::abort);
    }
}

struct Watches {
    pods: OptionalWatch<GroupMember>,
    slices: OptionalWatch<Slice>,
    owner: OptionalWatch<Layout>,
    subgroup_owner: OptionalWatch<Owner>,
}

impl Watches {
    fn start(cluster: &Cluster, spec: &Arc<GroupSpec>) -> Self {
        let (namespace, for_pods, for_owner) = (&spec.namespace, spec.clone(), spec.clone());
        let pods = cluster.watch_selected_pods(namespace, &spec.selector.to_string(), move |pod| for_pods.member(pod));
        let owner = spec.watched_job().map(|job| {
            cluster.watch_owner(job.framework.owner, namespace, &job.id.name, move |it| for_owner.layout(&it))
        });
        let subgroup_owner = spec.subgroup_owner().map(|(subgroup, owner)| {
            // Without its body, a change of its status wakes nobody.
            let without_body = |it| Owner { body: serde_json::Value::Null, ..it };
            cluster.watch_owner(owner.resource, namespace, &subgroup.owner, without_body)
        });
        Self {
            pods: OptionalWatch::new("pods", Some(pods)),
            slices: OptionalWatch::new(
                "EndpointSlices",
                spec.service.as_ref().map(|it| cluster.watch_slices(namespace, it)),
            ),
            owner: OptionalWatch::new("owner", owner),
            subgroup_owner: OptionalWatch::new(
                spec.subgroup_owner().map_or("", |(_, owner)| owner.title),
                subgroup_owner,
            ),
        }
    }

    async fn publish(mut self, spec: Arc<GroupSpec>, views: watch::Sender<GroupView>) {
        loop {
            let (mut watch_error, mut hundreds) = (None, 0);
            let state = match self.read(&spec, &mut watch_error) {
                Some(observed) => {
                    hundreds = (observed.pods.len() / 100) as u32;
                    let spec = spec.clone();
                    Some(blocking(move || GroupState::new(spec, observed).map(Arc::new)).await)
                }
                None => None,
            };
            views.send_replace(GroupView { state, watch_error });
            if hundreds > 0 {
                tokio::time::sleep(MIN_INTERVAL * hundreds).await;
            }
            tokio::select! {
                () = self.pods.changed() => {}
                () = self.slices.changed() => {}
                () = self.owner.changed() => {}
                () = self.subgroup_owner.changed() => {}
            }
        }
    }

    fn read(&mut self, spec: &GroupSpec, watch_error: &mut Option<String>) -> Option<Observed> {
        let (pods, slices) = (self.pods.read(watch_error), self.slices.read(watch_error));
        let (mut unreadable, subgroup_owner) = (None, self.subgroup_owner.read(watch_error));
        let owner = match spec.job() {
            Some(_) => self.owner.read(watch_error),
            // Flags are the way round an owner that cannot be read.
            None => self.owner.read(&mut unreadable).or_else(|| unreadable.map(|_| Vec::new())),
        };
        let layout = owner?.pop();
        if let (Some(job), None) = (spec.job(), &layout) {
            watch_error.get_or_insert(format!("{job} does not exist; without it, pass --rank-label and --size"));
            return None;
        }
        Some(Observed {
            pods: pods?,
            slices: slices?,
            layout: layout.unwrap_or_default(),
            subgroup_owner: subgroup_owner?.pop(),
        })
    }
}
