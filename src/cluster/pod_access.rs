//! The RoleBinding that tells the admission policy that a node is fenced.
//!
//! A policy that judges a write to a pod cannot read the pod's Node, but it can ask the authorizer. So a guardian
//! records the fence as a RoleBinding, and the policy checks that one write against the Nodes.

use k8s_openapi::api::rbac::v1::{RoleBinding, RoleRef, Subject};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::Api;
use kube::api::{DeleteParams, PostParams};

use super::nodes::owned_by;
use super::{ApiError, Cluster, Failure, NAMESPACE, optional};
use crate::protocol::ids::NodeName;
use crate::protocol::node::Node;

/// The Role, and also the namespace of the ServiceAccounts that stand for nodes. Those need not exist.
const FENCED_NODE: &str = "belay-fenced-node";
const LABEL: &str = "belay.dev/fenced-node";

impl Cluster {
    /// Lets agents write the status of a fenced node's pods. If they may already, that is a success.
    pub async fn request_pod_access(&self, node: &Node) -> Result<(), ApiError> {
        let binding = RoleBinding {
            metadata: ObjectMeta {
                name: Some(binding_name(&node.name)),
                labels: Some([(LABEL.into(), String::new())].into()),
                owner_references: Some(vec![owned_by(node)]),
                ..Default::default()
            },
            role_ref: RoleRef {
                api_group: "rbac.authorization.k8s.io".into(),
                kind: "Role".into(),
                name: FENCED_NODE.into(),
            },
            subjects: Some(vec![Subject {
                kind: "ServiceAccount".into(),
                name: node.name.to_string(),
                namespace: Some(FENCED_NODE.into()),
                api_group: None,
            }]),
        };
        let (api, what) = (self.role_bindings(), format!("create RoleBinding {}", binding_name(&node.name)));
        match self.call(what, api.create(&PostParams::default(), &binding)).await {
            Err(error) if error.failure != Failure::Conflict => Err(error),
            _ => Ok(()),
        }
    }

    /// Undoes that. If there is nothing to undo, that is a success.
    pub async fn revoke_pod_access(&self, node: &NodeName) -> Result<(), ApiError> {
        let (api, name) = (self.role_bindings(), binding_name(node));
        let deleted =
            self.call(format!("delete RoleBinding {name}"), api.delete(&name, &DeleteParams::default())).await;
        optional(deleted).map(drop)
    }

    fn role_bindings(&self) -> Api<RoleBinding> {
        Api::namespaced(self.client(), NAMESPACE)
    }
}

fn binding_name(node: &NodeName) -> String {
    format!("{FENCED_NODE}.{node}")
}
