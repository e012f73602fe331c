//! Services and their EndpointSlices.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::Api;
use kube::runtime::watcher;

use super::{ApiError, Cluster, Watched};

/// Slices in one page of a list. Each holds up to 1,000 endpoints.
const PAGE: u32 = 10;

/// The pods in one EndpointSlice, ready or not.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Slice {
    /// The UIDs of those that are not terminating.
    pub listed: Vec<String>,
    /// The UIDs of the others.
    pub terminating: Vec<String>,
}

impl Cluster {
    /// A Service's selector, which is empty if it has none.
    pub async fn service_selector(&self, namespace: &str, name: &str) -> Result<BTreeMap<String, String>, ApiError> {
        let services = Api::<Service>::namespaced(self.client(), namespace);
        let service = self.call(format!("get Service {namespace}/{name}"), services.get(name)).await?;
        Ok(service.spec.and_then(|spec| spec.selector).unwrap_or_default())
    }

    /// Watches a Service's slices, of every address family.
    pub fn watch_slices(&self, namespace: &str, service: &str) -> Watched<Slice> {
        let namespace = namespace.to_owned();
        let selector = watcher::Config::default().labels(&format!("kubernetes.io/service-name={service}"));
        let api = move |client| Api::namespaced(client, &namespace);
        self.watch(api, selector.page_size(PAGE), |slice: EndpointSlice| Some(slice.into()))
    }
}

impl From<EndpointSlice> for Slice {
    fn from(slice: EndpointSlice) -> Self {
        let mut pods = Self::default();
        for endpoint in slice.endpoints {
            let Some(uid) = endpoint.target_ref.and_then(|target| target.uid) else { continue };
            // Never `ready`: publishNotReadyAddresses forces it, even on a terminating pod.
            match endpoint.conditions.and_then(|conditions| conditions.terminating) {
                Some(true) => pods.terminating.push(uid),
                _ => pods.listed.push(uid),
            }
        }
        pods
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_terminating_counts_and_an_absent_one_means_false() {
        let endpoint = |uid, conditions| serde_json::json!({"addresses": ["10.0.0.1"], "targetRef": {"uid": uid}, "conditions": conditions});
        let endpoints = [
            endpoint("unready", serde_json::json!({"ready": false})),
            endpoint("bare", serde_json::json!({})),
            endpoint("leaving", serde_json::json!({"ready": true, "terminating": true})),
            serde_json::json!({"addresses": ["10.0.0.9"]}),
        ];
        let slice = serde_json::json!({"addressType": "IPv4", "metadata": {}, "endpoints": endpoints});
        let slice = Slice::from(serde_json::from_value::<EndpointSlice>(slice).unwrap());
        assert_eq!(slice.listed, ["unready", "bare"]);
        assert_eq!(slice.terminating, ["leaving"]);
    }

    #[test]
    fn an_empty_slice_is_normal() {
        let slice = serde_json::json!({"addressType": "IPv6", "metadata": {}, "endpoints": null, "ports": null});
        assert_eq!(Slice::from(serde_json::from_value::<EndpointSlice>(slice).unwrap()), Slice::default());
    }
}
