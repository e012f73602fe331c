//! The real server on a real socket, while the API server never answers.

use std::path::PathBuf;
use std::sync::Arc;

use nix::sys::stat::{Mode, SFlag};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::client::ClientError;
use super::*;
use crate::cluster::Cluster;
use crate::peers::ErrorCode;
use crate::sys::unix_listener::listen;

struct Agent {
    socket: PathBuf,
    _folder: tempfile::TempDir,
    _silent_api: std::net::TcpListener,
}

async fn agent() -> Agent {
    let (folder, api) = (tempfile::tempdir().unwrap(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let (socket, kubeconfig) = (folder.path().join("run/belay.sock"), folder.path().join("kubeconfig"));
    let config = serde_json::json!({
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "clusters": [{"name": "c", "cluster": {"server": format!("http://{}", api.local_addr().unwrap())}}],
    });
    std::fs::write(&kubeconfig, config.to_string()).unwrap();
    let cluster = Cluster::connect(Some(&kubeconfig)).await.unwrap();
    let config = tokio::sync::watch::channel(Arc::default()).1;
    let pods = crate::node::LocalPods::watch(&cluster, "n1".into(), Vec::new());
    let operator = axum::Router::new().route("/v1/status", axum::routing::get(async || "[1]"));
    let (path, events) = (socket.clone(), crate::node::events::EventRecorder { cluster, node: "n1".into() });
    let (own_node, ids) = (events.cluster.watch_node("n1").subscribe(), ("n1".into(), "boot".into()));
    let claims =
        crate::node::claims::NodeClaims::start(events.cluster.clone(), ids, config.clone(), own_node, pods.subscribe());
    let tenants = crate::node::tenants::Tenants::start(events.cluster.clone(), pods.subscribe());
    tokio::spawn(async move {
        serve(crate::peers::Peers::start(events, config, pods, claims, tenants), &path, operator).await.unwrap()
    });
    while !socket.exists() {
        tokio::task::yield_now().await;
    }
    Agent { socket, _folder: folder, _silent_api: api }
}

impl Agent {
    async fn answer(&self, request: &str) -> String {
        let mut stream = UnixStream::connect(&self.socket).await.unwrap();
        // The agent may refuse, and hang up, before it has read everything.
        let (mut answer, _) = (Vec::new(), stream.write_all(request.as_bytes()).await);
        let _ = stream.read_to_end(&mut answer).await;
        String::from_utf8(answer).unwrap()
    }
}

fn post(body: &str) -> String {
    format!("POST /v1/wait HTTP/1.1\r\nhost: x\r\ncontent-length: {}\r\n\r\n{body}", body.len())
}

fn get(path: &str) -> String {
    format!("GET {path} HTTP/1.1\r\nhost: x\r\n\r\n")
}

#[tokio::test]
async fn the_socket_answers_without_the_api_and_operator_routes_answer_only_root() {
    let agent = agent().await;
    match Client::new(&agent.socket).get::<Vec<u8>>("/v1/status").await {
        Ok(status) => assert!(nix::unistd::geteuid().is_root() && status == [1]),
        Err(error) => assert!(!nix::unistd::geteuid().is_root() && error.to_string().contains("only root"), "{error}"),
    }
}

#[tokio::test]
async fn each_bad_request_gets_its_status_and_its_cause() {
    let agent = agent().await;
    let cases = [
        (post("{"), "400", "bad request"),
        (post(r#"{"pod": "someone-else"}"#), "400", "unknown field `pod`"),
        (post(r#"{"service": "../../kube-system/services/x"}"#), "400", "is not a Service name"),
        (post(r#"{"size": 0}"#), "400", "at least 1"),
        (post(r#"{"size": 2, "min": 3}"#), "400", "more than --size"),
        (post(r#"{"size": 10001}"#), "413", "at most 10000 ranks"),
        (post(&" ".repeat(16 * 1024 + 1)), "413", "at most 16384 bytes"),
        (get(&format!("/{}", "a".repeat(40_000))), "431", ""),
        (get("/v1/peers?namespace=other"), "400", "unknown field `namespace`"),
        (get("/v1/peers?selector=a+b"), "400", "cannot read selector"),
        (get("/v1/wait"), "404", "POST /v1/wait"),
        (get("/v2/peers"), "404", "no such route"),
        (get("/v1/peers"), "403", "not in a workload's pod"),
        (post(""), "403", "not in a workload's pod"),
        ("\0\n\n".into(), "400", ""),
    ];
    for (request, status, cause) in cases {
        let answer = agent.answer(&request).await;
        assert!(answer.starts_with(&format!("HTTP/1.1 {status}")) && answer.contains(cause), "{cause}: {answer}");
    }
}

#[tokio::test]
async fn the_seventeenth_connection_is_refused_until_silent_ones_are_cut_off() {
    let agent = agent().await;
    let mut silent = Vec::new();
    for _ in 0..16 {
        silent.push(UnixStream::connect(&agent.socket).await.unwrap());
    }
    silent[0].write_all(post("{}").strip_suffix('}').unwrap().as_bytes()).await.unwrap();
    let refused = Client::new(&agent.socket).get::<()>("/v1/status").await;
    assert!(matches!(&refused, Err(ClientError::Refused(why)) if why.code == ErrorCode::Busy), "{refused:?}");
    for mut stream in silent {
        stream.read_to_end(&mut Vec::new()).await.unwrap();
    }
    assert!(agent.answer(&get("/")).await.starts_with("HTTP/1.1 404"));
}

#[tokio::test]
async fn a_dead_agents_socket_is_replaced_but_not_a_live_ones_or_a_file() {
    let folder = tempfile::tempdir().unwrap();
    let (socket, file) = (folder.path().join("belay.sock"), folder.path().join("file"));
    nix::sys::stat::mknod(&socket, SFlag::S_IFSOCK, Mode::S_IRWXU, 0).unwrap();
    let _live = listen(&socket, 0o666).unwrap();
    assert!(format!("{:#}", listen(&socket, 0o666).unwrap_err()).contains("another agent is listening"));
    std::fs::write(&file, "kept").unwrap();
    assert!(listen(&file, 0o666).is_err());
    assert_eq!(std::fs::read_to_string(file).unwrap(), "kept");
}
