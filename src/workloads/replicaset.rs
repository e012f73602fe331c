//! ReplicaSet. Its pods have no ranks.

use super::Kind;
use crate::cluster::owners::ResourceType;

const RESOURCE: ResourceType = ResourceType { group: "apps", version: "v1", kind: "ReplicaSet", plural: "replicasets" };

pub static KIND: Kind = Kind { needs_size: true, ..Kind::new(RESOURCE, |object| object.all_mut("spec.template.spec")) };
