//! Whether the owners of claims still have their ranks.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::blocking::blocking;
use crate::claims::{Member, Standing};
use crate::cluster::{ApiError, Cluster};
use crate::workloads::{self, Position};

/// Whether an owner should have a pod at a position.
type WantedPods = Arc<dyn Fn(&Position) -> bool + Send + Sync>;

/// Reads each owner once, so make one for each look at a pool.
pub struct Owners<'a> {
    cluster: &'a Cluster,
    read: Mutex<BTreeMap<String, Option<WantedPods>>>,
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
        let wanted = match known {
            Some(wanted) => wanted,
            None => {
                let owner = self.cluster.owner(framework.owner, &member.namespace, &member.name).await?;
                let name = member.name.clone();
                let wanted =
                    blocking(move || Some(Arc::new(framework.wanted_pods(&name, &owner?)) as WantedPods)).await;
                self.read.lock().entry(member.owner()).or_insert(wanted).clone()
            }
        };
        let position =
            Position { task: member.task.clone(), replica: member.replica, index: member.index, restart: u32::MAX };
        Ok(match wanted.map(|is_wanted| is_wanted(&position)) {
            None => Standing::Gone,
            Some(false) => Standing::Idle,
            Some(true) if framework.keeps_quorum => Standing::Reserved,
            Some(true) => Standing::Expected,
        })
    }
}
