//! What Belay knows of each kind of workload, one file a kind.
//!
//! A kind's file defines `KINDS`: a [`WorkloadKind`] for it and for each kind that wraps it. That says where a manifest
//! keeps pod templates, and has the [`Framework`] that gives the pods ranks.
//! The rest of Belay sees kinds only through those two types.

mod attempt;
mod fields;
mod kind;
mod layout;
mod rank_set;

pub use attempt::{JobAttempt, JobId, Subgroup};
pub use fields::INJECT_LABEL;
pub use kind::{Framework, ServiceUse, SubgroupOwner, SubgroupPod, TaskOutput, Terms, WorkloadKind};
pub use layout::{Layout, MAX_TASKS, Placement, Position, Task};
pub use rank_set::RankSet;
pub use ray::is_cleanup;

use crate::yaml::tree::Node;

// `cargo fmt` does not look inside macros, so format these files with `rustfmt --edition 2024 src/workloads/*.rs`.
macro_rules! kinds {
    ($($file:ident,)*) => {
        $(mod $file;)*

        /// Every kind that Belay knows.
        pub fn kinds() -> impl Iterator<Item = &'static WorkloadKind> {
            [$($file::KINDS),*].into_iter().flatten()
        }
    };
}

// A pod belongs to the first kind that recognises it. So a kind goes above those that it is built on.
kinds! {
    lws,
    jobset,
    volcano,
    trainer,
    mpijob,
    training_operator,
    ray,
    statefulset,
    job,
    daemonset,
    replicaset,
    pod,
}

/// The kind of an object in a manifest.
pub fn kind_of(object: &Node) -> Option<&'static WorkloadKind> {
    let (api_version, kind) = (object.text_at("apiVersion")?, object.text_at("kind")?);
    let version = api_version.rsplit('/').next();
    // Two operators have an MPIJob.
    let candidates = kinds().filter(|it| it.resource.matches(api_version, kind));
    candidates.min_by_key(|it| Some(it.resource.version) != version)
}

/// The framework that has this name in `peers.json`.
pub fn framework_named(name: &str) -> Option<&'static Framework> {
    frameworks().find(|framework| framework.name == name)
}

/// The pod annotations that some framework reads.
pub fn annotations() -> Vec<&'static str> {
    frameworks().flat_map(|framework| framework.annotations).copied().collect()
}

fn frameworks() -> impl Iterator<Item = &'static Framework> {
    kinds().filter_map(|kind| kind.framework.filter(|it| it.owner == kind.resource))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn the_shipped_cluster_role_may_list_and_watch_every_owner_that_a_kind_reads() {
        let objects: Vec<Value> = serde_saphyr::from_multiple(include_str!("../../daemonset/rbac.yaml")).unwrap();
        let role = objects.iter().find(|object| object["kind"] == "ClusterRole").unwrap();
        let subgroup_owners = frameworks().filter_map(|it| Some(it.subgroup_owner.as_ref()?.resource));
        for owner in frameworks().map(|it| it.owner).chain(subgroup_owners) {
            let (group, plural) = (owner.group, owner.plural);
            let needed = [("apiGroups", group), ("resources", plural), ("verbs", "list"), ("verbs", "watch")];
            let grants = |rule: &Value| {
                let has = |(key, item): &(&str, &str)| fields::items(&rule[key]).any(|it| *it == json!(item));
                rule["resourceNames"].is_null() && needed.iter().all(has)
            };
            assert!(
                fields::items(&role["rules"]).any(grants),
                "add this rule to the ClusterRole in daemonset/rbac.yaml:\n  \
                 - {{apiGroups: [{group}], resources: [{plural}], verbs: [list, watch]}}"
            );
        }
    }

    #[test]
    fn no_two_kinds_share_a_resource_or_a_framework_name() {
        let resources: HashSet<_> =
            kinds().map(|it| (it.resource.group, it.resource.version, it.resource.kind)).collect();
        assert_eq!(resources.len(), kinds().count());
        assert_eq!(frameworks().map(|it| it.name).collect::<HashSet<_>>().len(), frameworks().count());
    }
}
