//! One group's watches, and the roster that all its local callers share.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::Refusal;
use super::member::Member;
use super::roster::{Roster, Seen, Workers};
use super::spec::Spec;
use crate::blocking::blocking;
use crate::cluster::services::Slice;
use crate::cluster::{Cluster, Snapshot, Watched};
use crate::workloads::{Layout, STATEFULSET};

/// The rest after each roster, for every 100 pods in it. Events that come meanwhile are handled together, so a start
/// of n pods costs a fixed share of one core, not n times n.
const REST: Duration = Duration::from_millis(1);

/// One attempt of one job. Its watches end when it is dropped.
pub struct Group {
    pub spec: Arc<Spec>,
    pub view: watch::Receiver<View>,
    task: JoinHandle<()>,
}

/// The newest state of a group.
#[derive(Clone, Debug, Default)]
pub struct View {
    /// Missing until every watch has listed.
    pub roster: Option<Result<Arc<Roster>, Refusal>>,
    /// Why the roster is missing, or may be stale.
    pub trouble: Option<String>,
}

impl Group {
    pub fn start(cluster: &Cluster, spec: Spec) -> Self {
        let spec = Arc::new(spec);
        let (sender, view) = watch::channel(View::default());
        let task = tokio::spawn(Watches::start(cluster, &spec).publish(spec.clone(), sender));
        Self { spec, view, task }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.task.abort();
    }
}

struct Watches {
    pods: Feed<Member>,
    slices: Feed<Slice>,
    owner: Feed<Layout>,
    workers: Feed<Workers>,
}

impl Watches {
    fn start(cluster: &Cluster, spec: &Arc<Spec>) -> Self {
        let (namespace, for_pods, for_owner) = (&spec.namespace, spec.clone(), spec.clone());
        let pods = cluster.watch_selected_pods(namespace, &spec.selector.to_string(), move |pod| for_pods.member(pod));
        let owner = spec.watched_job().map(|job| {
            cluster.watch_owner(job.framework.owner, namespace, &job.claim.name, move |it| for_owner.layout(&it))
        });
        let workers = spec.part().map(|part| {
            cluster.watch_owner(STATEFULSET.owner, namespace, &part.leader, |set| Workers {
                uid: set.uid,
                leader: set.controller.unwrap_or_default().uid,
            })
        });
        Self {
            pods: Feed::new("pods", Some(pods)),
            slices: Feed::new("EndpointSlices", Some(cluster.watch_slices(namespace, &spec.service))),
            owner: Feed::new("owner", owner),
            workers: Feed::new("workers' StatefulSet", workers),
        }
    }

    async fn publish(mut self, spec: Arc<Spec>, views: watch::Sender<View>) {
        loop {
            let (mut trouble, mut hundreds) = (None, 0);
            let roster = match self.read(&spec, &mut trouble) {
                Some(seen) => {
                    hundreds = (seen.pods.len() / 100) as u32;
                    let spec = spec.clone();
                    Some(blocking(move || Roster::new(spec, seen).map(Arc::new)).await)
                }
                None => None,
            };
            views.send_replace(View { roster, trouble });
            if hundreds > 0 {
                tokio::time::sleep(REST * hundreds).await;
            }
            tokio::select! {
                () = self.pods.changed() => {}
                () = self.slices.changed() => {}
                () = self.owner.changed() => {}
                () = self.workers.changed() => {}
            }
        }
    }

    fn read(&mut self, spec: &Spec, trouble: &mut Option<String>) -> Option<Seen> {
        let (pods, slices) = (self.pods.read(trouble), self.slices.read(trouble));
        let (mut unreadable, workers) = (None, self.workers.read(trouble));
        let owner = match spec.job() {
            Some(_) => self.owner.read(trouble),
            // Flags are the way round an owner that cannot be read.
            None => self.owner.read(&mut unreadable).or_else(|| unreadable.map(|_| Vec::new())),
        };
        let layout = owner?.pop();
        if let (Some(job), None) = (spec.job(), &layout) {
            trouble.get_or_insert(format!("{job} does not exist; without it, pass --rank-label and --size"));
            return None;
        }
        Some(Seen { pods: pods?, slices: slices?, layout: layout.unwrap_or_default(), workers: workers?.pop() })
    }
}

/// A watch that a group may or may not need.
struct Feed<T> {
    what: &'static str,
    watch: Option<(Watched<T>, watch::Receiver<Snapshot<T>>)>,
}

impl<T> Feed<T> {
    fn new(what: &'static str, watched: Option<Watched<T>>) -> Self {
        let watch = watched.map(|watched| {
            let snapshots = watched.subscribe();
            (watched, snapshots)
        });
        Self { what, watch }
    }

    /// Its objects, once it has listed them.
    fn read(&mut self, trouble: &mut Option<String>) -> Option<Vec<Arc<T>>> {
        let Some((_, snapshots)) = &mut self.watch else { return Some(Vec::new()) };
        let snapshot = snapshots.borrow_and_update();
        if let Some(error) = &snapshot.error {
            trouble.get_or_insert(format!("cannot watch the group's {} at the API server: {error}", self.what));
        }
        snapshot.listed.then(|| snapshot.items.values().cloned().collect())
    }

    async fn changed(&mut self) {
        if let Some((_, snapshots)) = &mut self.watch
            && snapshots.changed().await.is_ok()
        {
            return;
        }
        std::future::pending().await
    }
}
