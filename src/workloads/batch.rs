//! Indexed Job.

use serde_json::Value;

use super::{Claim, Framework, Layout, Position, Role, count, number};
use crate::cluster::owners::{Owner, OwnerKind};

const KIND: OwnerKind = OwnerKind { group: "batch", version: "v1", kind: "Job", plural: "jobs" };

pub const INDEX: &str = "batch.kubernetes.io/job-completion-index";
pub const TOO_FEW_AT_ONCE: &str =
    "parallelism is less than completions, so some pods start only when others end. Make the two equal";

pub static JOB: Framework = Framework {
    name: "Job",
    owner: KIND,
    task_label: None,
    claim: |pod| number(pod, INDEX).and(Claim::by_controller(pod, KIND)),
    position: |pod| Some(Position::new("", number(pod, INDEX)?)),
    layout,
};

/// The pods of one Job, from its `spec`.
pub fn role(name: String, spec: &Value) -> Role {
    let parallelism = count(&spec["parallelism"]).unwrap_or(1);
    let pods = count(&spec["completions"]).unwrap_or(parallelism);
    Role { at_once: (parallelism < pods).then_some(parallelism), ..Role::new(name, pods) }
}

fn layout(_: &Claim, owner: &Owner) -> Layout {
    let spec = &owner.body["spec"];
    let roles = vec![role(String::new(), spec)];
    Layout { roles, suspended: spec["suspend"] == true, order: Some(TOO_FEW_AT_ONCE), ..Layout::default() }
}
