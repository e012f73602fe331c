//! Every Node with its Lease, for commands that an operator runs. No agent reads this much.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use ipnet::IpNet;
use k8s_openapi::api::coordination::v1 as coordination;
use k8s_openapi::api::core::v1 as core;
use kube::{Api, ResourceExt};

use super::conditions::Condition;
use super::pages::Paging;
use super::power::POWER_CONTROLLER;
use super::{ApiError, Cluster, leases, nodes, optional};
use crate::protocol::ids::NodeName;
use crate::protocol::node::Node;
use crate::protocol::record::Lease;

const PAGING: Paging = Paging { size: 250, deadline: Some(Duration::from_secs(20)) };

/// A node of the cluster.
#[derive(Clone, Debug)]
pub struct ListedNode {
    /// Its Node.
    pub node: Node,
    /// Belay's conditions on that.
    pub conditions: Vec<Condition>,
    /// Its labels.
    pub labels: BTreeMap<String, String>,
    /// Its `spec.podCIDRs`.
    pub pod_cidrs: Vec<IpNet>,
    /// Its agent's Lease.
    pub lease: Option<Lease>,
    /// When that was last renewed, by the node's clock.
    pub renewed: Option<SystemTime>,
}

impl Cluster {
    /// Every node, in the order of their names.
    pub async fn node_list(&self) -> Result<Vec<ListedNode>, ApiError> {
        let mut members = self.pages("Nodes", self.nodes(), PAGING, |node| Some(member(node))).await?;
        let leases = self.pages("Leases", self.leases(), PAGING, |lease| {
            Some((lease.name_any(), (Some(leases::from_k8s(&lease)), renewed(&lease))))
        });
        let mut leases = BTreeMap::from_iter(leases.await?);
        for member in &mut members {
            (member.lease, member.renewed) = leases.remove(member.node.name.as_str()).unwrap_or_default();
        }
        members.sort_by(|a, b| a.node.name.cmp(&b.node.name));
        Ok(members)
    }

    /// One node, as [`Cluster::node_list`] would give it.
    pub async fn listed_node(&self, name: &NodeName) -> Result<Option<ListedNode>, ApiError> {
        let Some(node) = self.get_node(name.as_str()).await? else { return Ok(None) };
        let lease = optional(self.call(format!("read Lease {name}"), self.leases().get(name.as_str())).await)?;
        let (renewed, lease) = (lease.as_ref().and_then(renewed), lease.as_ref().map(leases::from_k8s));
        Ok(Some(ListedNode { lease, renewed, ..member(node) }))
    }

    /// When the leader of the power controller last renewed its Lease, by its own clock.
    pub async fn power_leader_renewed(&self) -> Result<Option<SystemTime>, ApiError> {
        Ok(self.power_lease(POWER_CONTROLLER).await?.as_ref().and_then(renewed))
    }

    /// The addresses of the Service `kubernetes`, which lie in the cluster's Service ranges.
    pub async fn api_service_ips(&self) -> Result<Vec<IpAddr>, ApiError> {
        let api = Api::<core::Service>::namespaced(self.client(), "default");
        let service = self.call("read Service kubernetes".into(), api.get("kubernetes")).await?;
        let ips = service.spec.and_then(|spec| spec.cluster_ips).unwrap_or_default();
        Ok(ips.iter().filter_map(|ip| ip.parse().ok()).collect())
    }
}

fn renewed(lease: &coordination::Lease) -> Option<SystemTime> {
    Some(lease.spec.as_ref()?.renew_time.as_ref()?.0.into())
}

fn member(node: core::Node) -> ListedNode {
    let conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let cidrs = node.spec.iter().flat_map(|spec| spec.pod_cidrs.iter().flatten());
    ListedNode {
        node: nodes::from_k8s(&node),
        conditions: conditions.filter_map(Condition::of_belay).collect(),
        labels: node.labels().clone(),
        pod_cidrs: cidrs.filter_map(|cidr| cidr.parse().ok()).collect(),
        lease: None,
        renewed: None,
    }
}
