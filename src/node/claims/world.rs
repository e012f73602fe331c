//! The real API server and kernel, as `claims` sees them.

use std::net::IpAddr;
use std::time::Duration;

use super::{Owners, Shared};
use crate::claims::{Claim, Holder, Member, NodeState, PodState, Scope, Standing, Stored, World};
use crate::nic;
use crate::protocol::ids::{BootId, NodeName};

/// Made for one attempt, in which it reads each owner once.
pub(super) struct KubeWorld<'a> {
    shared: &'a Shared,
    owners: Owners<'a>,
}

impl<'a> KubeWorld<'a> {
    pub fn new(shared: &'a Shared) -> Self {
        Self { shared, owners: Owners::new(&shared.cluster) }
    }
}

impl World for KubeWorld<'_> {
    async fn list(&self, scope: Scope<'_>) -> Result<Vec<Stored>, String> {
        self.shared.cluster.claims(scope).await.map_err(text)
    }

    async fn write(&self, old: Option<&Stored>, claim: &Claim) -> Result<bool, String> {
        self.shared.cluster.write_claim(old, claim).await.map_err(text)
    }

    async fn delete(&self, old: &Stored) -> Result<bool, String> {
        self.shared.cluster.delete_claim(old).await.map_err(text)
    }

    async fn node(&self, name: &NodeName) -> Result<Option<NodeState>, String> {
        Ok(self.shared.cluster.node(name).await.map_err(text)?.map(NodeState::from))
    }

    async fn pod(&self, namespace: &str, holder: &Holder) -> Result<PodState, String> {
        let pod = self.shared.cluster.pod(namespace, &holder.pod).await.map_err(text)?;
        Ok(match pod.filter(|pod| pod.uid == holder.uid && !pod.stage.is_final()) {
            Some(pod) if pod.terminating => PodState::Terminating,
            Some(_) => PodState::Running,
            None => PodState::Gone,
        })
    }

    async fn standing(&self, member: &Member) -> Result<Standing, String> {
        self.owners.standing(member).await.map_err(text)
    }

    async fn remove_nics(&self, sandbox: &str) -> Result<(), String> {
        nic::remove_claimed(sandbox).await.map_err(text)
    }

    fn held_by(&self, plane: &str, holder: &Holder) -> Vec<IpAddr> {
        let stored = self.shared.stored();
        let claims = stored.iter().filter_map(|stored| stored.claim.as_ref());
        claims.filter(|it| it.plane == plane && it.holder.as_ref() == Some(holder)).map(|it| it.address).collect()
    }

    fn published_boot(&self) -> Option<BootId> {
        self.shared.own_node.borrow().items.values().next()?.node.kubelet_boot.clone()
    }

    fn has_ended(&self, uid: &str) -> bool {
        let pods = self.shared.pods.borrow();
        pods.listed && pods.items.get(uid).is_none_or(|pod| pod.stage.is_final())
    }

    fn now(&self) -> Duration {
        super::now()
    }
}

fn text(error: impl ToString) -> String {
    error.to_string()
}
