//! Calls the agent over its socket.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use http::Method;
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::net::UnixStream;

use crate::blocking::blocking;
use crate::peers::{CallError, CallEvent, ErrorCode, GroupRequest};

/// How long a call waits for a place in the socket's queue. The command cannot end meanwhile.
const QUEUE_TIME: Duration = Duration::from_secs(1);

/// The agent of this node. It sets no deadline of its own.
#[derive(Clone, Debug)]
pub struct Client {
    socket: PathBuf,
}

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    /// The agent is not there, or went away in mid-answer.
    #[error("{0}")]
    Unreachable(String),
    /// The agent said no.
    #[error(transparent)]
    Refused(CallError),
}

/// The lines of a streamed answer.
pub struct EventStream {
    body: Incoming,
    buffer: Vec<u8>,
}

impl Client {
    /// A client of the agent at `socket`. It connects anew for each call.
    pub fn new(socket: &Path) -> Self {
        Self { socket: socket.to_owned() }
    }

    /// Gets a path such as `/v1/status`, and reads the answer as JSON.
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, ClientError> {
        let body = self.send(Method::GET, path, String::new()).await?;
        parse(&body.collect().await.map_err(hung_up)?.to_bytes())
    }

    /// Posts a request to a path such as `/v1/wait`.
    pub async fn post(&self, path: &str, request: &impl Serialize) -> Result<EventStream, ClientError> {
        let body = self.send(Method::POST, path, serde_json::json!(request).to_string()).await?;
        Ok(EventStream { body, buffer: Vec::new() })
    }

    /// Asks for the live peers: once, or with `watch` at every change.
    pub async fn peers(&self, request: &GroupRequest, watch: bool) -> Result<EventStream, ClientError> {
        let fields = [
            ("service", request.service.clone()),
            ("size", request.size.map(|size| size.to_string())),
            ("rankLabel", request.rank_label.clone()),
            ("selector", request.selector.clone()),
            ("planes", Some(request.planes.join(","))),
            ("watch", Some(watch.to_string())),
        ];
        let mut query = form_urlencoded::Serializer::for_suffix("/v1/peers?".to_owned(), "/v1/peers?".len());
        let path = query.extend_pairs(fields.into_iter().filter_map(|(key, value)| Some((key, value?)))).finish();
        Ok(EventStream { body: self.send(Method::GET, &path, String::new()).await?, buffer: Vec::new() })
    }

    /// A full queue refuses a connection that does not block. One that does gets its turn.
    async fn connect(&self) -> io::Result<UnixStream> {
        match UnixStream::connect(&self.socket).await {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            result => return result,
        }
        let (socket, address) = (Socket::new(Domain::UNIX, Type::STREAM, None)?, SockAddr::unix(&self.socket)?);
        socket.set_write_timeout(Some(QUEUE_TIME))?;
        let socket = blocking(move || socket.connect(&address).map(|()| socket)).await?;
        socket.set_nonblocking(true)?;
        UnixStream::from_std(socket.into())
    }

    async fn send(&self, method: Method, path: &str, body: String) -> Result<Incoming, ClientError> {
        let request = http::Request::builder().method(method).uri(path).header(http::header::HOST, "belay");
        let request = request.body(Full::new(Bytes::from(body)));
        let request =
            request.map_err(|error| ClientError::Refused(ErrorCode::BadRequest.because(error.to_string())))?;
        let stream = self.connect().await.map_err(|error| {
            ClientError::Unreachable(format!("cannot reach the agent at {}: {error}", self.socket.display()))
        })?;
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(hung_up)?;
        tokio::spawn(connection);
        let (head, body) = sender.send_request(request).await.map_err(hung_up)?.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        let body = body.collect().await.map_err(hung_up)?.to_bytes();
        let plain = || ErrorCode::Unknown.because(format!("{} {}", head.status, String::from_utf8_lossy(&body)).trim());
        Err(ClientError::Refused(serde_json::from_slice(&body).unwrap_or_else(|_| plain())))
    }
}

impl EventStream {
    /// The next event. Every answer has a last event that says so, so an end without one is an error.
    pub async fn next(&mut self) -> Result<CallEvent, ClientError> {
        let mut searched = 0;
        loop {
            if let Some(at) = self.buffer[searched..].iter().position(|byte| *byte == b'\n') {
                let rest = self.buffer.split_off(searched + at + 1);
                return parse(&std::mem::replace(&mut self.buffer, rest));
            }
            searched = self.buffer.len();
            let frame = self.body.frame().await.ok_or_else(|| hung_up("its answer ended early"))?;
            self.buffer.extend_from_slice(&frame.map_err(hung_up)?.into_data().unwrap_or_default());
        }
    }
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, ClientError> {
    let unreadable = |error| ErrorCode::Unknown.because(format!("cannot read the agent's answer: {error}"));
    serde_json::from_slice(json).map_err(|error| ClientError::Refused(unreadable(error)))
}

fn hung_up(error: impl std::fmt::Display) -> ClientError {
    ClientError::Unreachable(format!("the agent went away: {error}"))
}
