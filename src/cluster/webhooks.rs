//! Admission webhooks that every write of a node's Lease must get past, for `belay check`.

use std::collections::BTreeMap;

use k8s_openapi::api::admissionregistration::v1 as admission;
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::Api;
use kube::core::{Selector, SelectorExt};

use super::leases::STATE;
use super::pages::Paging;
use super::{ApiError, Cluster, NAMESPACE, optional};

const PAGE: u32 = 100;

type Labels = BTreeMap<String, String>;

impl Cluster {
    /// The names of the webhooks that run in the cluster, and without whose answer an armed node cannot write its Lease.
    pub async fn webhooks_on_leases(&self) -> Result<Vec<String>, ApiError> {
        let namespaces = Api::<Namespace>::all(self.client());
        let namespace = optional(self.call(format!("get namespace {NAMESPACE}"), namespaces.get(NAMESPACE)).await)?;
        let mut labels = namespace.and_then(|namespace| namespace.metadata.labels).unwrap_or_default();
        labels.insert("kubernetes.io/metadata.name".into(), NAMESPACE.into());

        let (api, paging) = (Api::<admission::ValidatingWebhookConfiguration>::all(self.client()), Paging::of(PAGE));
        let mut all = self.pages("validating webhooks", api, paging, |it| it.webhooks).await?;
        let api = Api::<admission::MutatingWebhookConfiguration>::all(self.client());
        // Both kinds have the fields that matter here.
        let as_validating =
            |it: admission::MutatingWebhookConfiguration| serde_json::from_value(serde_json::json!(it.webhooks?)).ok();
        all.extend(self.pages("mutating webhooks", api, paging, as_validating).await?);
        Ok(all.into_iter().flatten().filter(|webhook| holds_up_leases(webhook, &labels)).map(|it| it.name).collect())
    }
}

/// Its `matchConditions` are not evaluated, and count as met.
fn holds_up_leases(webhook: &admission::ValidatingWebhook, namespace: &Labels) -> bool {
    let has = |list: &Option<Vec<String>>, wanted: &[&str]| {
        list.iter().flatten().any(|item| item == "*" || wanted.contains(&item.as_str()))
    };
    let covers = |rule: &admission::RuleWithOperations| {
        has(&rule.operations, &["UPDATE"])
            && has(&rule.api_groups, &["coordination.k8s.io"])
            && has(&rule.resources, &["leases", "leases/*", "*/*"])
            && rule.scope.as_deref() != Some("Cluster")
    };
    let selects = |selector: &Option<LabelSelector>, labels: &Labels| {
        Selector::try_from(selector.clone().unwrap_or_default()).is_ok_and(|selector| selector.matches(labels))
    };
    webhook.failure_policy.as_deref() != Some("Ignore")
        && webhook.client_config.service.is_some()
        && webhook.rules.iter().flatten().any(covers)
        && selects(&webhook.namespace_selector, namespace)
        && selects(&webhook.object_selector, &[(STATE.into(), "Armed".into())].into())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn only_a_webhook_in_the_cluster_that_must_answer_for_belays_leases_counts() {
        let counts = |pointer: &str, value: Value| {
            let mut webhook = json!({
                "name": "w", "failurePolicy": "Fail", "clientConfig": {"service": {}},
                "rules": [{"operations": ["*"], "apiGroups": ["*"], "resources": ["*"], "scope": "*"}],
                "namespaceSelector": {}, "objectSelector": {},
            });
            *webhook.pointer_mut(pointer).unwrap() = value;
            holds_up_leases(&serde_json::from_value(webhook).unwrap(), &[("name".into(), NAMESPACE.into())].into())
        };
        assert!(counts("/rules/0/resources", json!(["pods", "leases"])));
        assert!(counts("/rules/0/resources", json!(["*/*"])));
        for (pointer, value) in [
            ("/failurePolicy", json!("Ignore")),
            ("/clientConfig", json!({"url": "https://elsewhere.invalid"})),
            ("/rules/0/operations", json!(["CREATE"])),
            ("/rules/0/apiGroups", json!([""])),
            ("/rules/0/resources", json!(["pods"])),
            ("/rules/0/scope", json!("Cluster")),
            (
                "/namespaceSelector",
                json!({"matchExpressions": [{"key": "name", "operator": "NotIn", "values": [NAMESPACE]}]}),
            ),
            ("/objectSelector", json!({"matchLabels": {"app": "other"}})),
        ] {
            assert!(!counts(pointer, value), "{pointer}");
        }
    }
}
