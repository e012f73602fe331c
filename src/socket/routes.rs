//! The routes under `/v1/`.

use std::convert::Infallible;

use axum::Router;
use axum::body::Body;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Extension, Query, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use futures::{FutureExt, Stream, StreamExt, TryFutureExt, stream};
use http::StatusCode;
use http::header::CONTENT_TYPE;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::caller::Caller;
use super::limits::{REQUEST_BYTES, REQUEST_TIME};
use crate::blocking::blocking;
use crate::peers::{Call, CallError, CallEvent, ErrorCode, GroupRequest, Peers, RunRequest, Table};

/// The query of `GET /v1/peers`.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct PeersQuery {
    service: Option<String>,
    size: Option<u32>,
    rank_label: Option<String>,
    selector: Option<String>,
    /// Names, with commas between.
    planes: String,
    watch: bool,
}

pub fn router(peers: Peers, operator: Router) -> Router {
    let no_route = async || ErrorCode::NoRoute.because("no such route; pods call POST /v1/wait and GET /v1/peers");
    Router::new()
        .route("/v1/wait", post(wait))
        .route("/v1/run", post(run))
        .route("/v1/peers", get(list))
        .with_state(peers)
        .merge(operator.layer(axum::middleware::from_fn(only_operator)))
        .fallback(no_route)
        .method_not_allowed_fallback(no_route)
}

pub fn status(code: ErrorCode) -> StatusCode {
    match code {
        ErrorCode::BadRequest => StatusCode::BAD_REQUEST,
        ErrorCode::Forbidden | ErrorCode::NotSelected => StatusCode::FORBIDDEN,
        ErrorCode::NoRoute | ErrorCode::NoService => StatusCode::NOT_FOUND,
        ErrorCode::Gone => StatusCode::GONE,
        ErrorCode::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        ErrorCode::Busy => StatusCode::TOO_MANY_REQUESTS,
        ErrorCode::NoRank | ErrorCode::Impossible | ErrorCode::Plane | ErrorCode::Preflight | ErrorCode::Unknown => {
            StatusCode::CONFLICT
        }
    }
}

impl IntoResponse for CallError {
    fn into_response(self) -> Response {
        (status(self.code), [(CONTENT_TYPE, "application/json")], line(&self)).into_response()
    }
}

async fn only_operator(
    Extension(caller): Extension<Caller>,
    request: axum::extract::Request,
    next: Next,
) -> Result<Response, CallError> {
    caller.check_operator()?;
    Ok(next.run(request).await)
}

async fn wait(
    State(peers): State<Peers>,
    Extension(caller): Extension<Caller>,
    body: Body,
) -> Result<Response, CallError> {
    let request: GroupRequest = read_json(body).await?;
    request.validate()?;
    let process = caller.process.clone();
    streamed(events(&peers, &caller, |call| call.wait(process, request).map_ok(table_event))?).await
}

async fn run(
    State(peers): State<Peers>,
    Extension(caller): Extension<Caller>,
    body: Body,
) -> Result<Response, CallError> {
    let request: RunRequest = read_json(body).await?;
    if request.group.no_barrier {
        return Err(ErrorCode::BadRequest.because("a caller without a barrier has no generations; use /v1/wait"));
    }
    let process = caller.process.clone();
    streamed(events(&peers, &caller, |call| call.run(process, request).map_ok(|order| CallEvent::Order { order }))?)
        .await
}

/// An empty body reads as an empty object.
async fn read_json<T: DeserializeOwned>(body: Body) -> Result<T, CallError> {
    let body = tokio::time::timeout(REQUEST_TIME, axum::body::to_bytes(body, REQUEST_BYTES)).await;
    let body =
        body.map_err(|_| ErrorCode::BadRequest.because(format!("the request took more than {REQUEST_TIME:?}")))?;
    let body =
        body.map_err(|_| ErrorCode::TooLarge.because(format!("a request may have at most {REQUEST_BYTES} bytes")))?;
    let json = if body.trim_ascii().is_empty() { b"{}" } else { &body[..] };
    serde_json::from_slice(json).map_err(|error| ErrorCode::BadRequest.because(format!("bad request: {error}")))
}

fn table_event(table: Table) -> CallEvent {
    CallEvent::Peers { table: table.into() }
}

async fn list(
    State(peers): State<Peers>,
    Extension(caller): Extension<Caller>,
    query: Result<Query<PeersQuery>, QueryRejection>,
) -> Result<Response, CallError> {
    let Query(PeersQuery { service, size, rank_label, selector, planes, watch }) =
        query.map_err(|error| ErrorCode::BadRequest.because(error.body_text()))?;
    let planes = planes.split_terminator(',').map(str::to_owned).collect();
    let request = GroupRequest { service, size, rank_label, selector, planes, ..GroupRequest::default() };
    request.validate()?;
    streamed(events(&peers, &caller, move |call| call.list(request, watch).map_ok(table_event))?).await
}

/// The events of a call, and last its outcome. The stream drives the call, so a caller that hangs up ends it.
fn events<R, F>(peers: &Peers, caller: &Caller, run: R) -> Result<impl Stream<Item = CallEvent> + use<R, F>, CallError>
where
    R: FnOnce(Call) -> F,
    F: Future<Output = Result<CallEvent, CallError>> + Send + 'static,
{
    let (sender, mut receiver) = mpsc::channel(1);
    let call = run(peers.call(caller.pod()?.to_owned(), sender.clone()));
    let finish = async move {
        let last = call.await.unwrap_or_else(CallEvent::Refused);
        let _ = sender.send(last).await;
    };
    let driver = finish.into_stream().filter_map(async |()| None);
    Ok(stream::select(stream::poll_fn(move |context| receiver.poll_recv(context)), driver))
}

/// One JSON object a line. A refusal that comes before any progress also sets the HTTP status.
async fn streamed(events: impl Stream<Item = CallEvent> + Send + 'static) -> Result<Response, CallError> {
    let mut events = events.boxed();
    let first = match events.next().await {
        Some(CallEvent::Refused(refusal)) => return Err(refusal),
        first => first,
    };
    let lines = stream::iter(first).chain(events).then(|event| blocking(move || Ok::<_, Infallible>(line(&event))));
    Ok(([(CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response())
}

fn line(value: &impl Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default() + "\n"
}
