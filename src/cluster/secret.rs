//! The Secret that holds the key of the keepers' packets.

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::Api;
use kube::api::PostParams;
use kube::runtime::watcher;

use super::{ApiError, Cluster, Failure, NAMESPACE, Watched};
use crate::protocol::wire::Key;

const NAME: &str = "belay-key";
const ENTRY: &str = "key";
const SHORTEST: usize = 16;

impl Cluster {
    /// Watches the key. An item is the key, or what is wrong with the Secret.
    pub fn watch_key(&self) -> Watched<Result<Key, String>> {
        let selector = watcher::Config::default().fields(&format!("metadata.name={NAME}"));
        self.watch(
            |client| Api::namespaced(client, NAMESPACE),
            selector,
            |secret: Secret| {
                let bytes = secret.data.unwrap_or_default().remove(ENTRY).filter(|bytes| bytes.0.len() >= SHORTEST);
                Some(bytes.map(|bytes| Key::from_secret(&bytes.0)).ok_or_else(|| {
                    format!(
                        "Secret {NAME} has no `{ENTRY}` of at least {SHORTEST} bytes; delete it, and a new one is made"
                    )
                }))
            },
        )
    }

    /// Creates the Secret with these bytes, unless another agent has been quicker.
    pub async fn create_key(&self, bytes: &[u8]) -> Result<(), ApiError> {
        let secret = Secret {
            metadata: ObjectMeta { name: Some(NAME.into()), ..Default::default() },
            data: Some([(ENTRY.into(), ByteString(bytes.into()))].into()),
            ..Default::default()
        };
        let api = Api::namespaced(self.client(), NAMESPACE);
        match self.call(format!("create Secret {NAME}"), api.create(&PostParams::default(), &secret)).await {
            Err(error) if error.failure != Failure::Conflict => Err(error),
            _ => Ok(()),
        }
    }
}
