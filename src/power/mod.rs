//! `belay power`: the protocol's power controller, joined to the real cluster.

pub mod metrics;
mod query;
mod world;

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Context as _;
use axum::Router;
use axum::routing::get;
use http::StatusCode;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use self::metrics::Summary;
use self::world::ControllerWorld;
use crate::cluster::Cluster;
use crate::protocol::ids::NodeName;
use crate::protocol::power::Controller;
use crate::protocol::world::Reporter;
use crate::status::http::{bind, serve_routes};
use crate::status::metrics::CONTENT_TYPE;

/// Runs one replica on `node` until it is told to end.
pub async fn run(cluster: Cluster, node: NodeName, listen: SocketAddr) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let listener = bind(listen).await.with_context(|| format!("cannot listen on {listen}; change --listen"))?;
    let controller = Controller::new(ControllerWorld::new(cluster), node.clone());
    let (world, summary) = (controller.world(), watch::Sender::new(Summary::of(&controller)));
    tokio::spawn(serve_routes(listener, routes(summary.subscribe())));
    let summarise = async {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            summary.send_replace(Summary::of(&controller));
            world.fleet.problem().inspect(|problem| world.warn_rarely(problem));
        }
    };
    tokio::select! {
        _ = async { tokio::join!(controller.run(), world.api.deliver_events(node.as_str()), summarise) } => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    world.api.flush_events(node.as_str()).await;
    Ok(())
}

fn routes(summary: watch::Receiver<Summary>) -> Router {
    use axum::extract::State;
    type Latest = State<watch::Receiver<Summary>>;
    let ready = async |State(summary): Latest| match summary.borrow().problem.clone() {
        None => (StatusCode::OK, "ok\n".into()),
        Some(problem) => (StatusCode::SERVICE_UNAVAILABLE, problem + "\n"),
    };
    let metrics = async |State(summary): Latest| ([("content-type", CONTENT_TYPE)], summary.borrow().render());
    let routes = Router::new().route("/healthz", get(async || "ok\n")).route("/readyz", get(ready));
    routes.route("/metrics", get(metrics)).with_state(summary)
}
