//! Which level of API Priority and Fairness serves an agent's calls. Each answer names it, so this needs no right.

use http::{HeaderValue, Request};
use kube::client::Body;

use super::{ApiError, Cluster, NAMESPACE};

impl Cluster {
    /// Whether this caller's calls for Leases are apart from its other calls. `None` if the server has no levels.
    pub async fn leases_have_own_level(&self) -> Result<Option<bool>, ApiError> {
        let lease = self.level_of(&format!("/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases/any")).await?;
        let other = self.level_of("/api/v1/namespaces/default/services/kubernetes").await?;
        Ok(lease.zip(other).map(|(lease, other)| lease != other))
    }

    async fn level_of(&self, path: &str) -> Result<Option<HeaderValue>, ApiError> {
        let get =
            async { self.client().send(Request::get(path).body(Body::empty()).map_err(kube::Error::HttpError)?).await };
        Ok(self.call(format!("get {path}"), get).await?.headers_mut().remove("x-kubernetes-pf-prioritylevel-uid"))
    }
}
