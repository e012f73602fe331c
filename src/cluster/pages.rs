//! Reading a long list, one page at a time.

use std::fmt::Debug;
use std::time::Duration;

use kube::Api;
use kube::api::ListParams;
use serde::de::DeserializeOwned;

use super::{ApiError, Cluster};
use crate::protocol::patience::USUAL_DEADLINE;

/// How many objects a page has, and how long it may take.
#[derive(Clone, Copy)]
pub(super) struct Paging {
    pub size: u32,
    /// With none, a page is like any other call: a slow server gets more time, and fencing waits out a `Retry-After`.
    pub deadline: Option<Duration>,
}

impl Paging {
    /// Pages of this size, under the usual deadline.
    pub fn of(size: u32) -> Self {
        Self { size, deadline: Some(USUAL_DEADLINE) }
    }
}

impl Cluster {
    /// Lists all objects, and keeps what `from_k8s` makes of each.
    pub(super) async fn pages<K: Clone + DeserializeOwned + Debug, T>(
        &self,
        what: &str,
        api: Api<K>,
        paging: Paging,
        from_k8s: impl Fn(K) -> Option<T>,
    ) -> Result<Vec<T>, ApiError> {
        self.selected_pages(what, api, ListParams::default(), paging, from_k8s).await
    }

    /// The same, of the objects that `selector` picks.
    pub(super) async fn selected_pages<K: Clone + DeserializeOwned + Debug, T>(
        &self,
        what: &str,
        api: Api<K>,
        selector: ListParams,
        paging: Paging,
        from_k8s: impl Fn(K) -> Option<T>,
    ) -> Result<Vec<T>, ApiError> {
        let (mut params, mut all) = (selector.limit(paging.size), Vec::new());
        loop {
            let page = self.call_within(paging.deadline, format!("list {what}"), api.list(&params)).await?;
            all.extend(page.items.into_iter().filter_map(&from_k8s));
            match page.metadata.continue_.filter(|token| !token.is_empty()) {
                Some(token) => params = params.continue_token(&token),
                None => return Ok(all),
            }
        }
    }
}
