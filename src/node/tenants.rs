//! Tells the filter of each of this node's pods which addresses the pods of its namespace have.
//!
//! There is one watch for each namespace that has a pod here on a plane that it shares with others.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::record::PodRecord;
use super::sandbox;
use crate::blocking::blocking;
use crate::cluster::pods::Pod;
use crate::cluster::{Cluster, Snapshot, Watched};
use crate::nic::{self, NicError, PeerAddresses, Sandbox};

/// The most addresses that count of one pod. Its owner can write any number into its record.
const MAX_ADDRESSES: usize = 512;
const MAX_PAUSE: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_secs(1);

/// The namespaces that this node's pods need to know of. Cheap to clone.
#[derive(Clone)]
pub struct Tenants(Arc<Shared>);

struct Shared {
    cluster: Cluster,
    pods: watch::Receiver<Snapshot<Pod>>,
    namespaces: Mutex<BTreeMap<String, Weak<Tenant>>>,
    /// By the pod's UID.
    filters: Mutex<BTreeMap<String, Followed>>,
}

/// The watch of one namespace. It ends when the last holder drops this.
pub struct Tenant {
    pods: Watched<Vec<IpAddr>>,
    /// Missing until the pods have been listed.
    addresses: watch::Receiver<Option<PeerAddresses>>,
    _task: JoinSet<()>,
}

/// The peers in one sandbox's filter.
pub struct FilterPeers {
    tenant: Arc<Tenant>,
    sandbox: String,
    /// What the filter holds, if that is known. The lock orders the updates.
    admitted: tokio::sync::Mutex<Option<PeerAddresses>>,
}

struct Followed {
    peers: Arc<FilterPeers>,
    _task: JoinSet<()>,
}

impl Tenants {
    pub fn start(cluster: Cluster, pods: watch::Receiver<Snapshot<Pod>>) -> Self {
        let tenants = Self(Arc::new(Shared { cluster, pods, namespaces: Mutex::default(), filters: Mutex::default() }));
        tokio::spawn(tenants.clone().forget_ended());
        tenants
    }

    /// Starts the watch of `namespace`, unless it runs.
    pub fn watch(&self, namespace: &str) -> Arc<Tenant> {
        let mut namespaces = self.0.namespaces.lock();
        namespaces.retain(|_, tenant| tenant.strong_count() > 0);
        namespaces.get(namespace).and_then(Weak::upgrade).unwrap_or_else(|| {
            let tenant = Arc::new(Tenant::start(&self.0.cluster, namespace));
            namespaces.insert(namespace.to_owned(), Arc::downgrade(&tenant));
            tenant
        })
    }

    /// The addresses of the pods of `namespace`, if its watch runs and has listed them.
    pub fn addresses(&self, namespace: &str) -> Option<PeerAddresses> {
        self.0.namespaces.lock().get(namespace)?.upgrade()?.addresses.borrow().clone()
    }

    /// From now on, and until the pod ends, each change in its namespace goes to the filter in `sandbox`.
    pub fn follow(&self, pod: &Pod, sandbox: &Sandbox) -> Arc<FilterPeers> {
        let mut filters = self.0.filters.lock();
        if let Some(followed) = filters.get(&pod.uid).filter(|followed| followed.peers.sandbox == sandbox.id()) {
            return followed.peers.clone();
        }
        let (tenant, sandbox) = (self.watch(&pod.namespace), sandbox.id().to_owned());
        let peers = Arc::new(FilterPeers { tenant, sandbox, admitted: Default::default() });
        // The pod may have ended while the caller worked.
        if is_running(&self.0.pods.borrow(), &pod.uid) {
            let _task = JoinSet::from_iter([peers.clone().follow(pod.clone())]);
            filters.insert(pod.uid.clone(), Followed { peers: peers.clone(), _task });
        }
        peers
    }

    /// For a pod whose filter needs no peers.
    pub fn forget(&self, pod: &Pod) {
        self.0.filters.lock().remove(&pod.uid);
    }

    async fn forget_ended(self) {
        let mut pods = self.0.pods.clone();
        while pods.changed().await.is_ok() {
            let pods = pods.borrow_and_update();
            self.0.filters.lock().retain(|uid, _| is_running(&pods, uid));
        }
    }
}

impl Tenant {
    fn start(cluster: &Cluster, namespace: &str) -> Self {
        let pods = cluster.watch_selected_pods(namespace, "", |pod| addresses_of(&pod));
        let (sender, addresses) = watch::channel(None);
        Self { _task: JoinSet::from_iter([collect(pods.subscribe(), sender)]), pods, addresses }
    }

    /// Waits a moment for the first list of the namespace's pods, and says why if it does not come.
    pub async fn listed(&self) -> Result<(), String> {
        if tokio::time::timeout(RETRY, self.addresses.clone().wait_for(Option::is_some)).await.is_ok() {
            return Ok(());
        }
        Err(match &self.pods.subscribe().borrow().error {
            Some(error) => format!("cannot watch the pods of this namespace at the API server: {error}"),
            None => "the API server has not listed the pods of this namespace yet".into(),
        })
    }
}

impl FilterPeers {
    /// Brings the filter up to date. Until the namespace has been listed, it keeps what an earlier agent gave it.
    async fn update(&self, sandbox: &Sandbox) -> Result<(), NicError> {
        let mut admitted = self.admitted.lock().await;
        let Some(peers) = self.tenant.addresses.borrow().clone() else { return Ok(()) };
        if !admitted.as_ref().is_some_and(|admitted| Arc::ptr_eq(admitted, &peers)) {
            nic::admit(sandbox, peers.clone(), admitted.take()).await?;
            *admitted = Some(peers);
        }
        Ok(())
    }

    /// Like [`Self::update`], but it reads what the filter holds, which may have been replaced.
    pub async fn restore(&self, sandbox: &Sandbox) -> Result<(), NicError> {
        *self.admitted.lock().await = None;
        self.update(sandbox).await
    }

    /// Between updates it holds nothing of the pod's network namespace.
    async fn follow(self: Arc<Self>, pod: Pod) {
        let (mut addresses, mut pid) = (self.tenant.addresses.clone(), None);
        loop {
            let started = Instant::now();
            let updated = match sandbox::find(&pod, &self.sandbox, &mut pid).await {
                Ok(Some(sandbox)) => self.update(&sandbox).await.map_err(|error| error.to_string()),
                Ok(None) => Ok(()),
                Err(error) => Err(error.to_string()),
            };
            if let Err(error) = updated {
                tracing::debug!("pod {}/{}: {error}", pod.namespace, pod.name);
                tokio::time::sleep(RETRY).await;
                continue;
            }
            pause(started).await;
            if addresses.changed().await.is_err() {
                return;
            }
        }
    }
}

/// A pod that has ended keeps its record, though its addresses may be another namespace's by now.
fn addresses_of(pod: &Pod) -> Option<Vec<IpAddr>> {
    let record = PodRecord::of(pod).filter(|record| !pod.stage.is_final() && !record.planes.is_empty())?;
    Some(record.planes.into_values().flat_map(|nic| nic.ips).take(MAX_ADDRESSES).collect())
}

async fn collect(mut pods: watch::Receiver<Snapshot<Vec<IpAddr>>>, addresses: watch::Sender<Option<PeerAddresses>>) {
    while pods.changed().await.is_ok() {
        let started = Instant::now();
        let listed = {
            let pods = pods.borrow_and_update();
            pods.listed.then(|| Vec::from_iter(pods.items.values().cloned()))
        };
        let (Some(listed), before) = (listed, addresses.borrow().clone()) else { continue };
        let changed = move || {
            let all = BTreeSet::from_iter(listed.iter().flat_map(|ips| ips.iter().copied()));
            (before.as_deref() != Some(&all)).then(|| Arc::new(all))
        };
        if let Some(all) = blocking(changed).await {
            addresses.send_replace(Some(all));
        }
        pause(started).await;
    }
}

/// Lasts as long as the work took. Changes that come meanwhile are handled together, as when a large job starts.
async fn pause(started: Instant) {
    tokio::time::sleep(started.elapsed().min(MAX_PAUSE)).await;
}

fn is_running(pods: &Snapshot<Pod>, uid: &str) -> bool {
    pods.items.get(uid).is_some_and(|pod| !pod.stage.is_final())
}
