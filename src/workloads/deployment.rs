//! Deployment. Its pods have no ranks.

use super::WorkloadKind;
use crate::cluster::owners::ResourceType;

const RESOURCE: ResourceType = ResourceType { group: "apps", version: "v1", kind: "Deployment", plural: "deployments" };

pub static KIND: WorkloadKind =
    WorkloadKind { needs_size: true, ..WorkloadKind::new(RESOURCE, |object| object.all_mut("spec.template.spec")) };
