//! Keeps the RDMA devices in a running pod's record true. A NIC that is put back may get another GID index.

use super::record::{self, PodRecord};
use crate::cluster::Cluster;
use crate::cluster::pods::Pod;
use crate::nic::{self, Sandbox};

/// Looks again, and writes the record if it has changed. `newest` is what the record's lock holds.
/// A failure says nothing about the NICs, so it is only logged. Returns whether the record is now true.
pub async fn refresh(cluster: &Cluster, pod: &Pod, sandbox: &Sandbox, newest: &mut Option<PodRecord>) -> bool {
    let Some(old) = newest.clone().or_else(|| PodRecord::last_of(pod)) else { return true };
    let update = async {
        let mut record = old.clone();
        record.planes = nic::with_rdma(sandbox, record.planes).await?;
        if record != old {
            cluster.annotate_pod(pod, record::ANNOTATION, &record.to_json()).await?;
            *newest = Some(record);
        }
        anyhow::Ok(())
    };
    let warn =
        |error: &_| tracing::warn!("cannot update the RDMA devices of pod {}/{}: {error}", pod.namespace, pod.name);
    update.await.inspect_err(warn).is_ok()
}
