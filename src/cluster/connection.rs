//! Building a client for the API server, off the agent's thread.
//!
//! kube reads credential files, and runs a kubeconfig's exec plugin, on the thread that asks it for a config or a
//! client. A plugin may take seconds or hang, and the agent's one thread renews the Lease on which a permit may rest.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use futures::executor::block_on;

use crate::blocking::blocking;

/// A client, and what another can be made from.
#[derive(Clone)]
pub(super) struct Connection {
    pub config: Arc<kube::Config>,
    pub client: kube::Client,
}

impl Connection {
    /// Connects with the config that `load` gives. `load` may block.
    pub async fn open(load: impl FnOnce() -> anyhow::Result<kube::Config> + Send + 'static) -> anyhow::Result<Self> {
        blocking(move || {
            let mut config = load()?;
            // A retry inside the client would hide when a write was sent, and permits count from then.
            config.default_retry = false;
            config.connect_timeout = Some(Duration::from_secs(3));
            let client = kube::Client::try_from(config.clone()).context("cannot build a client for the API server")?;
            Ok(Self { config: Arc::new(config), client })
        })
        .await
    }

    /// Connects with the credentials in `$KUBECONFIG`, `~/.kube/config` or the pod.
    pub async fn inferred() -> anyhow::Result<Self> {
        Self::open(|| block_on(kube::Config::infer()).context("no credentials for the API server; pass --kubeconfig"))
            .await
    }

    /// The same credentials, with no pooled connection.
    pub async fn renewed(&self) -> anyhow::Result<Self> {
        let config = kube::Config::clone(&self.config);
        Self::open(|| Ok(config)).await
    }

    /// Whether one is a clone of the other.
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.config, &other.config)
    }
}
