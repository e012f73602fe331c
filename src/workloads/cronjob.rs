//! CronJob. Its pods get their ranks from the Job of each run.

use super::{WorkloadKind, job};
use crate::cluster::owners::ResourceType;

const RESOURCE: ResourceType = ResourceType { group: "batch", version: "v1", kind: "CronJob", plural: "cronjobs" };

pub static KIND: WorkloadKind = WorkloadKind {
    warnings: |cron| cron.at("spec.jobTemplate.spec").map(job::warnings).unwrap_or_default(),
    ..WorkloadKind::new(RESOURCE, |cron| cron.all_mut("spec.jobTemplate.spec.template.spec"))
};
