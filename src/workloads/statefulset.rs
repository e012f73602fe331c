//! StatefulSet.

use super::{Claim, Framework, Layout, Position, Role, count, number, ordinal};
use crate::cluster::owners::{Owner, OwnerKind};

const KIND: OwnerKind = OwnerKind { group: "apps", version: "v1", kind: "StatefulSet", plural: "statefulsets" };

pub static STATEFULSET: Framework = Framework {
    name: "StatefulSet",
    owner: KIND,
    task_label: None,
    claim: |pod| Claim::by_controller(pod, KIND),
    // A pod that was made before Kubernetes 1.28 has no index label.
    position: |pod| Some(Position::new("", number(pod, "apps.kubernetes.io/pod-index").or_else(|| ordinal(pod))?)),
    layout,
};

fn layout(_: &Claim, owner: &Owner) -> Layout {
    let spec = &owner.body["spec"];
    let role = Role {
        first: count(&spec["ordinals"]["start"]).unwrap_or(0),
        one_by_one: spec["podManagementPolicy"] != "Parallel",
        ..Role::new("", count(&spec["replicas"]).unwrap_or(1))
    };
    let order = "podManagementPolicy OrderedReady makes each pod only when the one before is Ready. \
                 Set podManagementPolicy: Parallel";
    Layout { roles: vec![role], order: Some(order), ..Layout::default() }
}
