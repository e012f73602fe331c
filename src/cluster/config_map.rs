//! The ConfigMap that holds the config, for commands that an operator runs. Agents read it as a file.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;

use super::{ApiError, Cluster, NAMESPACE};

const NAME: &str = "belay-config";
const ENTRY: &str = "config.yaml";

impl Cluster {
    /// The text of the config.
    pub async fn config_text(&self) -> Result<String, ApiError> {
        let (api, what) = (Api::<ConfigMap>::namespaced(self.client(), NAMESPACE), format!("read ConfigMap {NAME}"));
        let map = self.call(what.clone(), api.get(NAME)).await?;
        map.data.unwrap_or_default().remove(ENTRY).ok_or_else(|| ApiError::invalid(what, &format!("it has no {ENTRY}")))
    }
}
