//! The kubelet's own health check, on loopback.

use std::net::SocketAddr;
use std::time::Duration;

use http_body_util::Empty;
use hyper::body::Bytes;
use hyper_util::rt::TokioIo;
use tokio::sync::watch;

/// Where a kubelet serves `/healthz` unless its config says otherwise.
pub const DEFAULT_ADDRESS: &str = "127.0.0.1:10248";

const EVERY: Duration = Duration::from_secs(5);
const DEADLINE: Duration = Duration::from_secs(3);

/// The result of the last check, with the cause of a failure. It is `Ok` until the first has ended.
pub type KubeletHealth = watch::Receiver<Result<(), String>>;

/// Checks the kubelet every few seconds, for as long as anyone looks.
pub fn watch(address: SocketAddr) -> KubeletHealth {
    let (sender, health) = watch::channel(Ok(()));
    tokio::spawn(async move {
        while !sender.is_closed() {
            let result = tokio::time::timeout(DEADLINE, check(address))
                .await
                .unwrap_or_else(|_| Err(anyhow::anyhow!("no answer")));
            let result = result.map_err(|error| format!("the kubelet's health check at {address} fails: {error}"));
            sender.send_if_modified(|old| std::mem::replace(old, result.clone()) != result);
            tokio::time::sleep(EVERY).await;
        }
    });
    health
}

async fn check(address: SocketAddr) -> anyhow::Result<()> {
    let stream = TokioIo::new(tokio::net::TcpStream::connect(address).await?);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
    let request = http::Request::get("/healthz").header("host", "localhost").body(Empty::<Bytes>::new())?;
    // The sender and the body are dropped with the first future, which lets the connection end.
    let (status, _) =
        tokio::join!(async move { sender.send_request(request).await.map(|response| response.status()) }, connection);
    let status = status?;
    anyhow::ensure!(status.is_success(), "HTTP {status}");
    Ok(())
}
