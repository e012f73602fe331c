//! `/healthz`, `/readyz` and `/metrics`, on the node's network and on the socket.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use http::StatusCode;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use super::{Status, StatusSource, metrics};

/// Anyone on the network can connect, so each connection is short and few are served at once.
const CONNECTIONS: usize = 64;
const CONNECTION_LIFE: Duration = Duration::from_secs(3);

/// The routes that tell nothing about any namespace.
fn public() -> Router<StatusSource> {
    Router::new()
        .route("/healthz", get(|source| with(source, |_| "ok\n")))
        .route("/readyz", get(|source| with(source, readiness)))
        .route(
            "/metrics",
            get(|source| with(source, |status| ([("content-type", metrics::CONTENT_TYPE)], metrics::render(&status)))),
        )
}

/// The routes for root on the node.
pub fn operator_routes(source: StatusSource) -> Router {
    public().route("/v1/status", get(|source| with(source, Json))).with_state(source)
}

/// Listens on `address`. The IPv6 wildcard stands for every address, on a node without IPv6 too.
pub async fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    match TcpListener::bind(address).await {
        Err(error) if address.ip() == Ipv6Addr::UNSPECIFIED && error.kind() != io::ErrorKind::AddrInUse => {
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port())).await
        }
        result => result,
    }
}

/// Serves the public routes for ever.
pub async fn serve(listener: TcpListener, source: StatusSource) {
    serve_routes(listener, public().with_state(source)).await;
}

/// Serves routes to anyone on the network, for ever.
pub async fn serve_routes(listener: TcpListener, routes: Router) {
    let service = TowerToHyperService::new(routes);
    let room = Arc::new(Semaphore::new(CONNECTIONS));
    while let Ok(permit) = room.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let mut http = hyper::server::conn::http1::Builder::new();
        let connection =
            http.keep_alive(false).max_buf_size(16 << 10).serve_connection(TokioIo::new(stream), service.clone());
        tokio::spawn(async move {
            let _ = tokio::time::timeout(CONNECTION_LIFE, connection).await;
            drop(permit);
        });
    }
}

async fn with<R: IntoResponse>(State(source): State<StatusSource>, show: impl FnOnce(Status) -> R) -> Response {
    match source.status().await {
        Some(status) => show(status).into_response(),
        None => (StatusCode::SERVICE_UNAVAILABLE, "the agent is ending\n").into_response(),
    }
}

fn readiness(status: Status) -> (StatusCode, String) {
    match status.fencing.problems.is_empty() {
        true => (StatusCode::OK, "ok\n".into()),
        false => (StatusCode::SERVICE_UNAVAILABLE, status.fencing.problems.join("\n") + "\n"),
    }
}
