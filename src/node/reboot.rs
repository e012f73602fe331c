//! Marks the records that this node's pods have kept from before its last boot.
//!
//! They are marked and not removed, because the readiness gate must still know that the pod had planes.

use std::time::Duration;

use tokio::sync::watch;

use super::Records;
use super::record::{ANNOTATION, PodRecord};
use crate::cluster::pods::Pod;
use crate::cluster::{Cluster, Failure, Snapshot};
use crate::nic::Sandbox;

const RETRY: Duration = Duration::from_secs(1);

/// Returns once none is left. Only a reboot makes more, and that starts a new agent.
pub async fn mark_stale_records(cluster: Cluster, records: Records, mut pods: watch::Receiver<Snapshot<Pod>>) {
    let boot = match std::fs::read_to_string("/proc/sys/kernel/random/boot_id") {
        Ok(boot) => boot,
        Err(error) => return tracing::warn!("cannot read the boot ID: {error}"),
    };
    loop {
        let Ok(listed) = pods.wait_for(|snapshot| snapshot.listed).await.map(|it| it.items.clone()) else { return };
        let mut failed = false;
        for (pod, record) in listed.values().filter_map(|pod| Some((pod, marked(pod, &boot)?))) {
            // Held across the write, and filled once the pod has called this agent.
            let newest = records.of(&pod.uid).lock_owned().await;
            if newest.is_none()
                && let Err(error) = cluster.annotate_pod(pod, ANNOTATION, &record.to_json()).await
            {
                tracing::debug!("{error}");
                failed |= error.failure != Failure::NotFound;
            }
        }
        if !failed {
            return;
        }
        tokio::time::sleep(RETRY).await;
    }
}

/// The record that `pod` should have instead of its own. One that has ended keeps its release.
fn marked(pod: &Pod, boot: &str) -> Option<PodRecord> {
    let mut record = PodRecord::last_of(pod).filter(|record| !record.stale && !pod.stage.is_final())?;
    Sandbox::inode_in(&record.sandbox)?;
    // A sandbox's ID begins as the boot's does.
    record.stale = record.sandbox.split('-').next() != boot.split('-').next();
    record.stale.then_some(record)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::pods::Stage;

    #[test]
    fn a_record_from_another_boot_counts_for_the_gate_alone() {
        let mut pod = Pod { uid: "u".into(), ips: vec![[10, 0, 0, 1].into()], ..Pod::default() };
        pod.annotations.insert(ANNOTATION.into(), PodRecord::new(&pod, "aaaaaaaa-f0000000-1").to_json());
        assert_eq!(marked(&pod, "aaaaaaaa-1111"), None);
        assert_eq!(marked(&Pod { stage: Stage::Succeeded, ..pod.clone() }, "bbbbbbbb-1111"), None);
        pod.annotations.insert(ANNOTATION.into(), marked(&pod, "bbbbbbbb-1111").unwrap().to_json());
        assert!(PodRecord::of(&pod).is_none() && PodRecord::last_of(&pod).is_some());
        assert_eq!(marked(&pod, "bbbbbbbb-1111"), None);
    }
}
