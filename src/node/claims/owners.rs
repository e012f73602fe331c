//! Whether the owners of claims still have their ranks.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::member;
use crate::claims::{Member, Standing};
use crate::cluster::owners::Owner;
use crate::cluster::{ApiError, Cluster};
use crate::workloads;

/// Reads each owner once, so make one for each look at a pool.
pub struct Owners<'a> {
    cluster: &'a Cluster,
    read: Mutex<BTreeMap<String, Option<Arc<Owner>>>>,
}

impl<'a> Owners<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        Self { cluster, read: Mutex::default() }
    }

    /// Whether a pod will come for `member`.
    pub async fn standing(&self, member: &Member) -> Result<Standing, ApiError> {
        let Some(framework) = workloads::framework_named(&member.kind) else {
            return Ok(if member.is_lasting() { Standing::Unknown } else { Standing::Gone });
        };
        let known = self.read.lock().get(&member.owner()).cloned();
        let owner = match known {
            Some(owner) => owner,
            None => {
                let owner = self.cluster.owner(framework.owner, &member.namespace, &member.name).await?;
                self.read.lock().entry(member.owner()).or_insert(owner.map(Arc::new)).clone()
            }
        };
        Ok(owner.map_or(Standing::Gone, |owner| member::standing(framework, member, &owner)))
    }
}
