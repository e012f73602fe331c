//! Watches and `Retry-After`, against a server on loopback that answers as each test tells it to.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use futures::channel::mpsc as body;
use http::StatusCode;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::runtime::watcher;
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout};

use super::{Cluster, Connection, Watched};

const SECOND: Duration = Duration::from_secs(1);

struct Server(mpsc::UnboundedReceiver<(String, oneshot::Sender<Response>)>);

/// The events of one watch. Dropping it ends the watch.
struct Events(body::UnboundedSender<Result<String, Infallible>>);

async fn start() -> (Cluster, Server) {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let config = kube::Config::new(format!("http://{}", listener.local_addr().unwrap()).parse().unwrap());
    let (requests, asked) = mpsc::unbounded_channel();
    let pass_on = async move |request: Request| {
        let (sender, answer) = oneshot::channel::<Response>();
        let _ = requests.send((request.uri().to_string(), sender));
        answer.await.unwrap_or_default()
    };
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(pass_on)).into_future());
    (Cluster::over(Connection::open(|| Ok(config)).await.unwrap()), Server(asked))
}

impl Server {
    /// Answers the next request, and returns its URL.
    async fn answer(&mut self, answer: impl IntoResponse) -> String {
        let (url, sender) = timeout(60 * SECOND, self.0.recv()).await.expect("a request comes").unwrap();
        sender.send(answer.into_response()).unwrap();
        url
    }

    async fn list(&mut self, version: &str, names: &[&str]) -> String {
        let items: Vec<_> = names.iter().map(|name| object(name, version)).collect();
        let url = self.answer(axum::Json(json!({"metadata": {"resourceVersion": version}, "items": items}))).await;
        assert!(!url.contains("watch=true"), "{url}");
        url
    }

    async fn watch_from(&mut self, version: &str) -> Events {
        let (events, stream) = body::unbounded();
        let url = self.answer(Body::from_stream(stream)).await;
        assert!(url.contains("watch=true") && url.contains(&format!("resourceVersion={version}")), "{url}");
        Events(events)
    }
}

impl Events {
    fn send(&self, kind: &str, object: Value) {
        self.0.unbounded_send(Ok(format!("{}\n", json!({"type": kind, "object": object})))).unwrap();
    }
}

fn object(name: &str, version: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "uid": name, "resourceVersion": version}})
}

fn watch(cluster: &Cluster) -> Watched<String> {
    cluster.watch(Api::all, watcher::Config::default(), |map: ConfigMap| Some(map.name_any()))
}

/// The names, at the first moment at which the watch is taken to be true.
async fn when_true(watched: &Watched<String>) -> Vec<String> {
    let mut states = watched.subscribe();
    states.wait_for(|state| state.listed && state.error.is_none()).await.unwrap().items.keys().cloned().collect()
}

async fn failure(watched: &Watched<String>) -> String {
    watched.subscribe().wait_for(|state| state.error.is_some()).await.unwrap().error.clone().unwrap()
}

/// As API Priority and Fairness answers.
fn overloaded(seconds: &'static str) -> impl IntoResponse {
    (StatusCode::TOO_MANY_REQUESTS, [("retry-after", seconds)], "Too many requests, please try again later.\n")
}

#[tokio::test]
async fn a_watch_that_failed_resumes_and_is_not_true_until_it_has_what_it_missed() {
    let (cluster, mut server) = start().await;
    let watched = watch(&cluster);
    assert!(!server.list("5", &["a"]).await.contains("resourceVersion"));
    let events = server.watch_from("5").await;
    events.send("ADDED", object("b", "6"));
    events.send("ERROR", json!({"code": 500, "message": "etcd is away"}));
    assert_eq!(failure(&watched).await, "etcd is away (HTTP 500)");

    let resume = async {
        let events = server.watch_from("6").await;
        tokio::time::sleep(SECOND / 50).await;
        events.send("DELETED", object("a", "7"));
        events
    };
    assert_eq!(tokio::join!(when_true(&watched), resume).0, ["b"]);
}

#[tokio::test]
async fn a_watch_that_is_too_old_lists_from_the_cache_and_from_etcd_only_if_that_has_gone_back() {
    let (cluster, mut server) = start().await;
    let watched = watch(&cluster);
    server.list("5", &["a"]).await;
    server.watch_from("5").await.send("ERROR", json!({"code": 410, "message": "too old resource version"}));
    let url = server.list("9", &["b"]).await;
    assert!(url.ends_with("resourceVersion=5&resourceVersionMatch=NotOlderThan") && !url.contains("limit"), "{url}");
    let events = server.watch_from("9").await;
    assert_eq!(when_true(&watched).await, ["b"]);

    events.send("ERROR", json!({"code": 410, "message": "too old resource version"}));
    let status = json!({"code": 504, "message": "Timeout: Too large resource version: 9, current: 3"});
    server.answer((StatusCode::GATEWAY_TIMEOUT, axum::Json(status))).await;
    assert!(!server.list("3", &["c"]).await.contains("resourceVersion"));
    assert_eq!(when_true(&watched).await, ["c"]);
}

#[tokio::test]
async fn after_a_429_calls_and_watches_wait_as_long_as_it_says_but_fencing_does_not() {
    let (cluster, mut server) = start().await;
    let (name, refused_at) = ("n1".into(), Instant::now());
    let error = tokio::join!(cluster.node(&name), server.answer(overloaded("3"))).0.unwrap_err();
    assert_eq!(error.retry_after, Some(3 * SECOND));
    assert!(error.to_string().ends_with(": Too many requests, please try again later. (HTTP 429)"), "{error}");

    let (_watched, fencing) = (watch(&cluster), cluster.clone().for_fencing());
    let serve = async {
        assert!(server.answer(StatusCode::FORBIDDEN).await.contains("/leases/n1"));
        server.answer(StatusCode::FORBIDDEN).await;
        assert!(refused_at.elapsed() >= 3 * SECOND);
        server.answer(StatusCode::FORBIDDEN).await;
    };
    let _ = tokio::join!(cluster.node(&name), fencing.lease(&name), serve);
}

#[tokio::test]
async fn a_retry_after_is_bounded_and_one_that_is_no_number_counts_as_a_second() {
    let (cluster, mut server) = start().await;
    let (fencing, name) = (cluster.for_fencing(), "n1");
    for (header, seconds) in [("86400", 32), ("Fri, 31 Dec 2100 23:59:59 GMT", 1)] {
        let (api, what) = (fencing.leases(), String::new());
        let call = fencing.call_within(Some(20 * SECOND), what, api.get(name));
        let error = tokio::join!(call, server.answer(overloaded(header))).0.unwrap_err();
        assert_eq!(error.retry_after, Some(seconds * SECOND));
    }
}

#[tokio::test]
async fn a_fencing_call_waits_out_its_own_retry_after_before_it_fails() {
    let (cluster, mut server) = start().await;
    let (fencing, name, sent) = (cluster.for_fencing(), "n1".into(), Instant::now());
    let error = tokio::join!(fencing.node(&name), server.answer(overloaded("2"))).0.unwrap_err();
    assert!(sent.elapsed() >= 2 * SECOND && error.retry_after.is_none());
}

#[tokio::test]
async fn a_kind_whose_cache_is_not_ready_holds_up_only_its_own_watch() {
    let (cluster, mut server) = start().await;
    let (watched, name) = (watch(&cluster), "n1".into());
    let status = json!({"code": 429, "reason": "TooManyRequests", "message": "storage is (re)initializing"});
    server.answer((StatusCode::TOO_MANY_REQUESTS, [("retry-after", "30")], axum::Json(status))).await;
    assert_eq!(failure(&watched).await, "storage is (re)initializing (HTTP 429)");
    tokio::time::sleep(SECOND).await;
    let call = async { tokio::join!(cluster.node(&name), server.answer(StatusCode::FORBIDDEN)).1 };
    assert!(timeout(20 * SECOND, call).await.unwrap().contains("/nodes/n1"));
}
