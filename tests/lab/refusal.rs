//! Having the API server refuse some writes, or hold them up.

use std::net::TcpListener;

use serde_json::{Value, json};

use super::{Kind, Lab};

impl Lab {
    /// Holds up the writes that the fields of `webhook` pick, with a webhook named `slow` that does not answer while the
    /// result lives. They succeed once it times out.
    pub fn hold_up(&self, mut webhook: Value) -> TcpListener {
        let silent = self.control_plane().in_network(|| TcpListener::bind("127.0.0.1:0")).unwrap();
        webhook["name"] = json!("slow.lab.invalid");
        webhook["admissionReviewVersions"] = json!(["v1"]);
        webhook["sideEffects"] = json!("None");
        webhook["failurePolicy"] = json!("Ignore");
        webhook["clientConfig"] = json!({"url": format!("https://{}", silent.local_addr().unwrap())});
        self.create(Kind::WEBHOOKS, &json!({"metadata": {"name": "slow"}, "webhooks": [webhook]}));
        silent
    }

    /// Makes the API server refuse some of the agents' writes, as `condition` picks them, until the result is dropped.
    pub fn refuse(&self, resource: &str, condition: &str) -> RefusedWrites<'_> {
        let (version, name) = ("admissionregistration.k8s.io/v1", json!({"name": "test-refusal"}));
        let policy = json!({"apiVersion": version, "kind": "ValidatingAdmissionPolicy", "metadata": name, "spec": {
            "matchConstraints": {"resourceRules": [{"operations": ["CREATE", "UPDATE"], "apiGroups": ["*"], "apiVersions": ["v1"], "resources": [resource]}]},
            "validations": [{
                "expression": format!("!(request.userInfo.username.endsWith(':belay') && ({condition}))"),
                "message": "refused by the test",
                "reason": "Forbidden",
            }],
        }});
        let binding = json!({"apiVersion": version, "kind": "ValidatingAdmissionPolicyBinding", "metadata": name,
            "spec": {"policyName": "test-refusal", "validationActions": ["Deny"]}});
        self.apply("default", &json!({"apiVersion": "v1", "kind": "List", "items": [policy, binding]}).to_string());
        RefusedWrites(self)
    }
}

/// Ends the refusal when it is dropped.
pub struct RefusedWrites<'a>(&'a Lab);

impl Drop for RefusedWrites<'_> {
    fn drop(&mut self) {
        self.0.kubectl(&["delete", "validatingadmissionpolicy,validatingadmissionpolicybinding", "test-refusal"]);
    }
}
