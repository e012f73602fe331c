//! The CSI node driver `csi.belay.dev`, which brings the socket's folder and `belay` itself into any pod.
//!
//! One socket in the kubelet's `plugins_registry` serves both the registration and the driver, so no sidecar is needed.

mod authority;
mod messages;
mod volume;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::routing::{MethodRouter, post};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use tokio::net::UnixListener;
use tokio::sync::{Notify, watch};
use tonic::Status;

use self::messages::{Empty, NodeInfo, PluginInfo, Publish, Registered, Registration, Unpublish};
use self::volume::Volumes;
use crate::blocking::blocking;
use crate::sys::unix_listener::{accept, listen};

/// The driver's name in a pod's `csi` volume.
pub const DRIVER: &str = "csi.belay.dev";
/// The key in `volumeAttributes` that chooses what a volume holds, if not the socket.
pub const CONTENT: &str = "content";
/// Its value for a volume that holds `belay`.
pub const PROGRAM: &str = "program";
/// The kubelet's `--root-dir` unless it was told otherwise.
pub const DEFAULT_KUBELET_DIR: &str = "/var/lib/kubelet";
/// The pause between looks for a kubelet that has not started yet.
const RETRY: Duration = Duration::from_secs(2);
/// The pause after the kubelet has failed to register the driver.
const REGISTER_AGAIN: Duration = Duration::from_secs(10);

/// Serves the kubelet whose root folder is `kubelet` until the agent ends. Each volume shows the folder of `socket`.
///
/// It never fails: the rest of the agent must run without it, and may start before the kubelet has. `state` is told
/// when the kubelet has registered the driver, or why it has not.
pub async fn serve(node: Arc<str>, kubelet: PathBuf, socket: PathBuf, state: watch::Sender<Result<(), String>>) {
    let (registry, refused) = (kubelet.join("plugins_registry"), Arc::new(Notify::new()));
    let router = router(node.to_string(), Volumes::new(&kubelet, &socket), refused.clone(), state.clone());
    loop {
        let listener = bind(&registry, &state).await;
        state.send_modify(|state| *state = Err(format!("no kubelet has found the driver in {}", registry.display())));
        // A kubelet that could not register the driver, as when its API server is away, tries again only for a new socket.
        let rebind = async {
            refused.notified().await;
            tokio::time::sleep(REGISTER_AGAIN).await;
        };
        tokio::select! {
            () = serve_connections(&listener, &router) => {}
            () = rebind => {}
        }
    }
}

async fn bind(registry: &Path, state: &watch::Sender<Result<(), String>>) -> UnixListener {
    let mut warned = false;
    loop {
        let registry = registry.to_owned();
        let bound = blocking(move || {
            let fix = "set --kubelet-dir, or the DaemonSet's volume `kubelet`, to the kubelet's --root-dir";
            anyhow::ensure!(registry.is_dir(), "{} is missing; {fix}", registry.display());
            listen(&registry.join(format!("{DRIVER}.sock")), 0o600)
        });
        match bound.await {
            Ok(listener) => return listener,
            Err(error) if !std::mem::replace(&mut warned, true) => {
                tracing::warn!("no CSI driver yet: {error:#}");
                state.send_modify(|state| *state = Err(format!("{error:#}")));
            }
            Err(_) => {}
        }
        tokio::time::sleep(RETRY).await;
    }
}

async fn serve_connections(listener: &UnixListener, router: &Router) {
    loop {
        let (stream, service) = (accept(listener).await, TowerToHyperService::new(router.clone()));
        tokio::spawn(async move {
            let stream = TokioIo::new(authority::without(stream));
            let http = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
            if let Err(error) = http.serve_connection(stream, service).await {
                tracing::debug!("a connection from the kubelet ended early: {error}");
            }
        });
    }
}

/// `refused` is notified when the kubelet reports that it has not registered the driver.
fn router(node_id: String, volumes: Volumes, refused: Arc<Notify>, state: watch::Sender<Result<(), String>>) -> Router {
    let (publisher, unpublisher) = (volumes.clone(), volumes);
    let registration = |_: Empty| {
        // With no endpoint, the kubelet calls the driver on this same socket.
        Ok(Registration { kind: "CSIPlugin".into(), name: DRIVER.into(), supported_versions: vec!["1.0.0".into()] })
    };
    let registered = move |status: Registered| {
        let refusal = || format!("the kubelet refused it: {}", status.error);
        state.send_modify(|state| *state = status.plugin_registered.then_some(()).ok_or_else(refusal));
        match status.plugin_registered {
            true => tracing::info!("the kubelet has registered the CSI driver {DRIVER}"),
            false => {
                tracing::warn!("the kubelet did not register the CSI driver, so it is asked again: {}", status.error);
                refused.notify_one();
            }
        }
        Ok(Empty {})
    };
    let plugin = |_: Empty| Ok(PluginInfo { name: DRIVER.into(), vendor_version: env!("CARGO_PKG_VERSION").into() });
    let nothing = |_: Empty| Ok(Empty {});
    Router::new()
        .route("/pluginregistration.Registration/GetInfo", unary(registration))
        .route("/pluginregistration.Registration/NotifyRegistrationStatus", unary(registered))
        .route("/csi.v1.Identity/GetPluginInfo", unary(plugin))
        .route("/csi.v1.Identity/GetPluginCapabilities", unary(nothing))
        .route("/csi.v1.Identity/Probe", unary(nothing))
        .route("/csi.v1.Node/NodeGetCapabilities", unary(nothing))
        .route("/csi.v1.Node/NodeGetInfo", unary(move |_: Empty| Ok(NodeInfo { node_id: node_id.clone() })))
        .route("/csi.v1.Node/NodePublishVolume", unary(move |it: Publish| publisher.publish(&it).map(|()| Empty {})))
        .route(
            "/csi.v1.Node/NodeUnpublishVolume",
            unary(move |it: Unpublish| unpublisher.unpublish(&it.target_path).map(|()| Empty {})),
        )
        .fallback(async || Status::unimplemented("not offered by this driver").into_http::<axum::body::Body>())
}

/// A gRPC method with one message each way. `method` may block.
fn unary<In, Out>(method: impl Fn(In) -> Result<Out, Status> + Send + Sync + 'static) -> MethodRouter
where
    In: prost::Message + Default + 'static,
    Out: prost::Message + 'static,
{
    let method = Arc::new(method);
    let service = tower::service_fn(move |request: tonic::Request<In>| {
        let method = method.clone();
        blocking(move || method(request.into_inner()).map(tonic::Response::new))
    });
    post(move |request: axum::extract::Request| async move {
        tonic::server::Grpc::new(tonic_prost::ProstCodec::<Out, In>::default()).unary(service, request).await
    })
}
