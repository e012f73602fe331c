//! ReplicaSet. Its pods have no ranks.

use super::WorkloadKind;
use crate::cluster::owners::ResourceType;

const RESOURCE: ResourceType = ResourceType { group: "apps", version: "v1", kind: "ReplicaSet", plural: "replicasets" };

pub static KIND: WorkloadKind =
    WorkloadKind { needs_size: true, ..WorkloadKind::new(RESOURCE, |object| object.all_mut("spec.template.spec")) };
