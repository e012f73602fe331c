//! Why a call to the API server failed.

use std::error::Error;
use std::time::Duration;

use super::redact::safe_cause;

/// The longest `Retry-After` that is believed. API Priority and Fairness asks for up to 32 s.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(32);

/// A failed call to the API server.
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot {what}: {detail}")]
pub struct ApiError {
    /// The kind of failure.
    pub failure: Failure,
    /// How long the server asked to be left alone, with status 429 or 503, unless the call has waited that out.
    pub retry_after: Option<Duration>,
    /// The HTTP status, if there was an answer.
    pub(super) code: Option<u16>,
    what: String,
    pub(super) detail: String,
}

/// The kinds of failure that callers tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// There is no such object.
    NotFound,
    /// The object exists already, or is no longer the version that the write named.
    Conflict,
    /// The credential is bad, or lacks the right.
    Denied,
    /// The request was refused as invalid, which a failed `test` in a JSON patch also is.
    Invalid,
    /// The server answered that it failed. A write may have been committed all the same.
    Server,
    /// No answer came. A write may have been committed, or may still be.
    Unreachable,
}

impl ApiError {
    pub(super) fn from_kube(what: String, error: &kube::Error) -> Self {
        let kube::Error::Api(status) = error else {
            let root = std::iter::successors(Some(error as &dyn Error), |error| (*error).source()).last();
            return Self::unanswered(what, safe_cause(error).unwrap_or_else(|| root.unwrap_or(error).to_string()));
        };
        let failure = match status.code {
            // A proxy's 404 says nothing about the object, and a node disarms when its Lease is gone.
            404 if status.reason == "NotFound" => Failure::NotFound,
            409 => Failure::Conflict,
            401 | 403 => Failure::Denied,
            400 | 422 => Failure::Invalid,
            _ => Failure::Server,
        };
        let seconds = status.details.as_ref().map_or(0, |details| details.retry_after_seconds);
        let retry_after = (matches!(status.code, 429 | 503) && seconds > 0)
            .then(|| Duration::from_secs(seconds.into()).min(LONGEST_RETRY_AFTER));
        let detail = format!("{} (HTTP {})", status.message, status.code);
        Self { failure, retry_after, code: Some(status.code), what, detail }
    }

    pub(super) fn invalid(what: String, detail: &str) -> Self {
        Self { failure: Failure::Invalid, ..Self::unanswered(what, detail.into()) }
    }

    pub(super) fn no_client(error: &anyhow::Error) -> Self {
        let detail = safe_cause(error.as_ref()).unwrap_or_else(|| error.root_cause().to_string());
        Self::unanswered("build a client for the API server".into(), detail)
    }

    pub(super) fn timed_out(what: String, deadline: Duration) -> Self {
        Self::unanswered(what, format!("the API server did not answer within {}", humantime::format_duration(deadline)))
    }

    pub(super) fn unanswered(what: String, detail: String) -> Self {
        Self { failure: Failure::Unreachable, retry_after: None, code: None, what, detail }
    }
}
