//! A bare Pod, which has no rank.

use super::Kind;
use crate::cluster::owners::ResourceType;

const RESOURCE: ResourceType = ResourceType { group: "", version: "v1", kind: "Pod", plural: "pods" };

pub static KIND: Kind = Kind { needs_size: true, ..Kind::new(RESOURCE, |object| object.all_mut("spec")) };
