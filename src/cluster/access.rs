//! Whether an agent has the rights that `daemonset/rbac.yaml` gives it.

use std::fmt;

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use k8s_openapi::api::authorization::v1 as authz;
use k8s_openapi::api::rbac::v1::PolicyRule;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::Api;
use kube::api::PostParams;
use serde::Deserialize;

use super::{ApiError, Cluster, Failure, NAMESPACE};

/// The user name of the DaemonSet's agents.
pub const SERVICE_ACCOUNT: &str = "system:serviceaccount:belay-system:belay";
const SHIPPED: &str = include_str!("../../daemonset/rbac.yaml");
const AT_ONCE: usize = 8;

/// One verb on one resource.
#[derive(Clone, Debug)]
pub struct Right(authz::ResourceAttributes);

/// What one identity may not do, of all that an agent needs.
#[derive(Debug)]
pub struct Access {
    /// Its user name.
    pub user: String,
    /// How many rights an agent needs.
    pub needed: usize,
    /// Those that it lacks.
    pub lacking: Vec<Right>,
    /// Whether it is an agent's, and this process makes its calls with it.
    pub is_calling_agent: bool,
}

fn is_agent(user: &str) -> bool {
    user == SERVICE_ACCOUNT || user.starts_with("belay:node:")
}

impl Cluster {
    /// Reviews these credentials if they are an agent's. An administrator's review the DaemonSet's instead.
    pub async fn agent_access(&self) -> Result<Access, ApiError> {
        let (api, params, ask) = (Api::all(self.client()), PostParams::default(), SelfSubjectReview::default());
        let me = self.call("ask who these credentials are".into(), api.create(&params, &ask)).await?;
        let me = me.status.and_then(|status| status.user_info?.username).unwrap_or_default();
        if !is_agent(&me) {
            match self.review(SERVICE_ACCOUNT, false).await {
                Err(error) if error.failure == Failure::Denied => {}
                result => return result,
            }
        }
        self.review(&me, true).await
    }

    async fn review(&self, user: &str, own: bool) -> Result<Access, ApiError> {
        let rights = needed();
        let needed = rights.len();
        let answers = stream::iter(rights).map(async |right| Ok((self.allows(own, &right).await?, right)));
        let answers: Vec<_> = answers.buffered(AT_ONCE).try_collect().await?;
        let lacking = answers.into_iter().filter(|(allowed, _)| !allowed).map(|(_, right)| right).collect();
        Ok(Access { user: user.into(), needed, lacking, is_calling_agent: own && is_agent(user) })
    }

    async fn allows(&self, own: bool, right: &Right) -> Result<bool, ApiError> {
        let (what, params) = (format!("ask who may {right}"), PostParams::default());
        let resource_attributes = Some(right.0.clone());
        let status = if own {
            let spec = authz::SelfSubjectAccessReviewSpec { resource_attributes, ..Default::default() };
            let ask = authz::SelfSubjectAccessReview { spec, ..Default::default() };
            self.call(what, Api::all(self.client()).create(&params, &ask)).await?.status
        } else {
            let accounts = "system:serviceaccounts";
            let groups = Some(vec![accounts.into(), format!("{accounts}:{NAMESPACE}"), "system:authenticated".into()]);
            let user = Some(SERVICE_ACCOUNT.into());
            let spec = authz::SubjectAccessReviewSpec { resource_attributes, user, groups, ..Default::default() };
            let ask = authz::SubjectAccessReview { spec, ..Default::default() };
            self.call(what, Api::all(self.client()).create(&params, &ask)).await?.status
        };
        Ok(status.is_some_and(|status| status.allowed))
    }
}

/// Reads the shipped roles, so that there is no second list to keep in step.
fn needed() -> Vec<Right> {
    #[derive(Deserialize)]
    struct Object {
        metadata: ObjectMeta,
        #[serde(default)]
        rules: Vec<PolicyRule>,
    }
    let objects: Vec<Object> = serde_saphyr::from_multiple(SHIPPED).expect("a test reads the same text");
    let mut rights = Vec::new();
    for (role, rule) in objects.iter().flat_map(|role| role.rules.iter().map(move |rule| (role, rule))) {
        for group in rule.api_groups.iter().flatten() {
            for path in rule.resources.iter().flatten() {
                let mut parts = path.split('/').map(String::from);
                let target = authz::ResourceAttributes {
                    namespace: role.metadata.namespace.clone(),
                    group: Some(group.clone()),
                    resource: parts.next(),
                    subresource: parts.next(),
                    name: rule.resource_names.iter().flatten().next().cloned(),
                    ..Default::default()
                };
                let with = |verb: &String| authz::ResourceAttributes { verb: Some(verb.clone()), ..target.clone() };
                rights.extend(rule.verbs.iter().map(with).map(Right));
            }
        }
    }
    rights
}

impl fmt::Display for Right {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let it = &self.0;
        let parts = [
            ("", &it.verb),
            (" ", &it.resource),
            (".", &it.group),
            ("/", &it.subresource),
            (" ", &it.name),
            (" in ", &it.namespace),
        ];
        let mut present = parts.iter().filter_map(|(before, part)| Some((before, part.as_ref()?)));
        present.try_for_each(|(before, part)| if part.is_empty() { Ok(()) } else { write!(f, "{before}{part}") })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_rights_are_read_from_the_shipped_roles() {
        let rights: Vec<_> = super::needed().iter().map(ToString::to_string).collect();
        for right in [
            "patch nodes/status",
            "get leases.coordination.k8s.io in kube-node-lease",
            "list secrets belay-key in belay-system",
        ] {
            assert!(rights.iter().any(|it| it == right), "{right} is not in {rights:?}");
        }
    }
}
