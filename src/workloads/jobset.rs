//! JobSet. Its own labels count Jobs; the Job's completion index counts the pods of each.

use std::collections::{HashMap, HashSet};

use super::{Claim, Framework, Layout, Position, Role, batch, count, items, mark, number, text};
use crate::cluster::owners::{Owner, OwnerKind};
use crate::cluster::pods::Pod;

const TASK: &str = "jobset.sigs.k8s.io/replicatedjob-name";

const IN_ORDER: &str = "startupPolicyOrder InOrder makes each replicated job only when the one before is Ready. \
                        Set it to AnyOrder";
const DEPENDS_ON: &str = "dependsOn makes a replicated job only when this one is Ready or Complete. Remove it";

pub static JOBSET: Framework = Framework {
    name: "JobSet",
    owner: OwnerKind { group: "jobset.x-k8s.io", version: "v1alpha2", kind: "JobSet", plural: "jobsets" },
    task_label: Some(TASK),
    claim,
    position,
    layout,
};

fn claim(pod: &Pod) -> Option<Claim> {
    let name = pod.labels.get("jobset.sigs.k8s.io/jobset-name")?.clone();
    let attempt = ["jobset.sigs.k8s.io/jobset-uid", "jobset.sigs.k8s.io/restart-attempt"];
    Some(Claim { name, attempt: attempt.map(|key| mark(pod, key).unwrap_or_default()).join("/"), part: None })
}

fn position(pod: &Pod) -> Option<Position> {
    Some(Position {
        role: mark(pod, TASK)?.to_owned(),
        copy: number(pod, "jobset.sigs.k8s.io/job-index")?,
        // A Job that is not Indexed can still give one pod a rank.
        index: number(pod, batch::INDEX).unwrap_or(0),
        restart: number(pod, "jobset.sigs.k8s.io/job-restart-attempt").unwrap_or(0),
    })
}

fn layout(_: &Claim, owner: &Owner) -> Layout {
    let spec = &owner.body["spec"];
    let in_order = spec["startupPolicy"]["startupPolicyOrder"] == "InOrder";
    let needs = items(&spec["replicatedJobs"]).flat_map(|job| items(&job["dependsOn"]));
    let preludes: HashSet<_> = needs.filter(|need| need["status"] == "Complete").map(|need| &need["name"]).collect();
    let statuses = items(&owner.body["status"]["replicatedJobsStatus"]);
    let statuses: HashMap<_, _> = statuses.map(|status| (&status["name"], status)).collect();
    let mut roles: Vec<Role> = Vec::new();
    for job in items(&spec["replicatedJobs"]) {
        let mut after: Vec<String> = items(&job["dependsOn"]).map(|other| text(&other["name"])).collect();
        after.extend(roles.last().filter(|_| in_order).map(|before| before.name.clone()));
        let restarts = statuses.get(&job["name"]).into_iter().flat_map(|status| items(&status["jobRestarts"]));
        roles.push(Role {
            copies: count(&job["replicas"]).unwrap_or(1),
            after,
            prelude: preludes.contains(&job["name"]),
            restarts: restarts.map(|restarts| count(restarts).unwrap_or(0)).collect(),
            ..batch::role(text(&job["name"]), &job["template"]["spec"])
        });
    }
    let order = match in_order {
        _ if roles.iter().any(|role| role.at_once.is_some()) => batch::TOO_FEW_AT_ONCE,
        true => IN_ORDER,
        false => DEPENDS_ON,
    };
    Layout { roles, suspended: spec["suspend"] == true, slots: None, order: Some(order) }
}
