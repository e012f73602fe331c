//! A bare Pod, which has no rank.

use super::WorkloadKind;
use crate::cluster::owners::ResourceType;

const RESOURCE: ResourceType = ResourceType { group: "", version: "v1", kind: "Pod", plural: "pods" };

pub static KIND: WorkloadKind =
    WorkloadKind { needs_size: true, ..WorkloadKind::new(RESOURCE, |object| object.all_mut("spec")) };
