//! Connections to the API server that come up soon after an outage of any length, and while some of its servers are down.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::future::{Either, select};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use http::Uri;
use hyper_rustls::MaybeHttpsStream;
use hyper_util::rt::TokioIo;
use socket2::{Domain, Socket, TcpKeepalive, Type};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until, timeout, timeout_at};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;

use super::resolver::{self, Resolver};
use crate::sys::pass::Pass;

/// How long a client tries to connect for one call.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// What is left for TLS after a connection that came up at the last moment.
const HANDSHAKE: Duration = Duration::from_millis(500);
/// How often each address is tried anew. The kernel waits a second or more before it repeats a SYN.
const REDIAL: Duration = Duration::from_millis(500);
/// How long one attempt has to itself before another that costs the server a handshake is started beside it.
const HEAD_START: Duration = Duration::from_secs(1);
/// How often an address may refuse. One of a Service or a balancer leads to another server each time.
const REFUSALS: usize = 6;
/// How long a connection is silent before the kernel probes it. One that speaks only HTTP/1.1 has no other pings.
const PROBE_AFTER: Duration = Duration::from_secs(5);
/// How long data or probes may go unanswered.
const DEAD_AFTER: Duration = Duration::from_secs(8);

/// A connection that is ready for HTTP.
pub(super) type Stream = MaybeHttpsStream<TokioIo<TcpStream>>;

/// Who the server must prove to be, at whichever address it is found.
#[derive(Clone)]
pub(super) struct Tls {
    pub connector: TlsConnector,
    pub name: ServerName<'static>,
}

/// Makes the connections. Clones share the addresses that they know.
#[derive(Clone, Default)]
pub(super) struct Dialer {
    pass: Option<Pass>,
    resolver: Resolver,
    /// Another way to the same servers, for when the first gives no answer.
    detour: Arc<OnceLock<Uri>>,
    detour_resolver: Resolver,
}

impl Dialer {
    /// One whose connections pass the seal.
    pub fn with_pass(&self, pass: Pass, keeper_dir: &Path) -> Self {
        Self {
            pass: Some(pass),
            resolver: Resolver::new(&keeper_dir.join("api-addresses.json")),
            detour: self.detour.clone(),
            detour_resolver: Resolver::new(&keeper_dir.join("kubelet-api-addresses.json")),
        }
    }

    /// Tells it, its clones and those made from it where the kubelet finds the API server.
    pub fn set_detour(&self, url: Uri) {
        self.detour.get_or_init(|| url);
    }

    /// The addresses that `host` had when it was last dialled.
    pub fn known_addresses(&self, host: &str) -> Vec<IpAddr> {
        self.resolver.known(host)
    }

    /// Connects to the server of `url`. It takes the detour only with TLS, which shows that both lead to one cluster.
    pub async fn dial(&self, url: &Uri, tls: Option<&Tls>) -> io::Result<Stream> {
        let deadline = Instant::now() + CONNECT_TIMEOUT + HANDSHAKE;
        let mut direct = Box::pin(self.dial_by(&self.resolver, url, tls, deadline));
        let detour = self.detour.get().filter(|detour| tls.is_some() && detour.authority() != url.authority());
        let Some(detour) = detour else { return direct.await };
        let by_detour = Box::pin(async {
            let stream = self.dial_by(&self.detour_resolver, detour, tls, deadline).await?;
            tracing::info!("{url} does not answer, so the agent has connected to {detour}, as the kubelet does");
            io::Result::Ok(stream)
        });
        match timeout(HEAD_START, &mut direct).await {
            Ok(Ok(stream)) => Ok(stream),
            Ok(Err(error)) => by_detour.await.or(Err(error)),
            Err(_) => match select(direct, by_detour).await {
                Either::Left((Ok(stream), _)) | Either::Right((Ok(stream), _)) => Ok(stream),
                Either::Left((Err(error), by_detour)) => by_detour.await.or(Err(error)),
                Either::Right((Err(_), direct)) => direct.await,
            },
        }
    }

    async fn dial_by(&self, names: &Resolver, url: &Uri, tls: Option<&Tls>, deadline: Instant) -> io::Result<Stream> {
        let port = url.port_u16().unwrap_or(if url.scheme_str() == Some("http") { 80 } else { 443 });
        let addresses = match host_of(url).parse() {
            Ok(ip) => vec![ip],
            Err(_) => timeout_at(deadline, names.resolve(host_of(url), resolver::look_up)).await??,
        };
        let addresses: Vec<_> = addresses.into_iter().map(|ip| SocketAddr::new(ip, port)).collect();
        first_to_connect(&addresses, deadline, |address| self.connect(address), |tcp| handshake(tcp, tls)).await
    }

    async fn connect(&self, address: SocketAddr) -> io::Result<TcpStream> {
        let (domain, kind) = (Domain::for_address(address), Type::STREAM.nonblocking());
        let socket = self.pass.map_or_else(|| Socket::new(domain, kind, None), |pass| pass.socket(domain, kind))?;
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(PROBE_AFTER).with_interval(Duration::from_secs(1)))?;
        // The kernel repeats a lost request ever more rarely, so a sealed node's call would miss the heal.
        socket.set_tcp_user_timeout(Some(if self.pass.is_some() { CONNECT_TIMEOUT } else { DEAD_AFTER }))?;
        TcpSocket::from_std_stream(socket.into()).connect(address).await
    }
}

/// The name or address in `url`, without the brackets of IPv6.
pub(super) fn host_of(url: &Uri) -> &str {
    url.host().unwrap_or_default().trim_matches(['[', ']'])
}

async fn handshake(tcp: TcpStream, tls: Option<&Tls>) -> io::Result<Stream> {
    let tcp = TokioIo::new(tcp);
    let Some(Tls { connector, name }) = tls else { return Ok(Stream::Http(tcp)) };
    Ok(Stream::Https(TokioIo::new(connector.connect(name.clone(), TokioIo::new(tcp)).await?)))
}

/// Starts attempts in turn, and keeps the earlier ones going. It gives up early only if every address refuses.
///
/// The kernel of a server that hangs still accepts connections, so only the handshake shows that an attempt has won.
async fn first_to_connect<C, T, F: Future<Output = io::Result<C>>, H: Future<Output = io::Result<T>>>(
    addresses: &[SocketAddr],
    deadline: Instant,
    connect: impl Fn(SocketAddr) -> F,
    handshake: impl Fn(C) -> H,
) -> io::Result<T> {
    let mut turns = interval(REDIAL / addresses.len().max(1) as u32);
    turns.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut next, mut refusals) = ((0..addresses.len()).cycle(), vec![0; addresses.len()]);
    let (mut attempts, mut handshakes) = (FuturesUnordered::new(), FuturesUnordered::new());
    let mut last_error = io::Error::new(io::ErrorKind::TimedOut, "connecting timed out");
    let mut give_up = std::pin::pin!(sleep_until(deadline));
    while !handshakes.is_empty() || refusals.iter().any(|count| *count < REFUSALS) {
        let (nth, error): (usize, io::Error) = tokio::select! {
            biased;
            Some((nth, outcome)) = handshakes.next() => match outcome {
                Ok(stream) => return Ok(stream),
                Err(error) => (nth, error),
            },
            Some((nth, outcome)) = attempts.next() => match outcome {
                Ok(stream) => {
                    attempts.clear();
                    handshakes.push(handshake(stream).map(move |outcome| (nth, outcome)));
                    turns.reset_after(HEAD_START);
                    last_error = io::Error::new(io::ErrorKind::TimedOut, "the TLS handshake timed out");
                    continue;
                }
                Err(error) => (nth, error),
            },
            () = &mut give_up => break,
            _ = turns.tick() => {
                let nth = next.by_ref().take(addresses.len()).find(|nth| refusals[*nth] < REFUSALS);
                attempts.extend(nth.map(|nth| connect(addresses[nth]).map(move |outcome| (nth, outcome))));
                continue;
            }
        };
        match error.kind() {
            // A balancer accepts first, and closes when it finds its server gone.
            io::ErrorKind::ConnectionRefused | io::ErrorKind::ConnectionReset | io::ErrorKind::UnexpectedEof => {
                refusals[nth] += 1;
                turns.reset_immediately();
            }
            // TLS has refused the server, or the server has refused TLS.
            io::ErrorKind::InvalidData => refusals[nth] = REFUSALS,
            _ => {}
        }
        last_error = error;
    }
    Err(last_error)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::future::{pending, ready};
    use std::io::ErrorKind::{ConnectionRefused, InvalidData, NetworkUnreachable};

    use super::*;

    fn address(last: u8) -> SocketAddr {
        ([127, 0, 0, last], 0).into()
    }

    fn later() -> Instant {
        Instant::now() + Duration::from_secs(60)
    }

    #[tokio::test]
    async fn a_fresh_attempt_follows_one_that_hangs_one_with_no_route_one_that_is_refused_and_a_hung_handshake() {
        let attempts = Cell::new(0);
        let connect = |_| {
            let nth = attempts.replace(attempts.get() + 1);
            async move {
                match nth {
                    0 => pending().await,
                    1 => Err(NetworkUnreachable.into()),
                    2 => Err(ConnectionRefused.into()),
                    _ => Ok(nth),
                }
            }
        };
        let handshake = |nth| async move { if nth == 3 { pending().await } else { Ok(nth) } };
        assert_eq!(first_to_connect(&[address(1)], later(), connect, handshake).await.unwrap(), 4);
    }

    #[tokio::test]
    async fn a_refusal_ends_the_dialling_only_if_every_address_keeps_refusing() {
        let attempts = Cell::new(0);
        let connect = |to| {
            attempts.set(attempts.get() + 1);
            async move { if to == address(3) { Ok(to) } else { Err(ConnectionRefused.into()) } }
        };
        let dial = async |to: &[_]| first_to_connect(to, later(), connect, |it| ready(Ok(it))).await;
        assert_eq!(dial(&[address(1), address(2)]).await.unwrap_err().kind(), ConnectionRefused);
        assert_eq!(attempts.get(), 2 * REFUSALS);
        assert_eq!(dial(&[address(1), address(3)]).await.unwrap(), address(3));
    }

    #[tokio::test]
    async fn a_bad_certificate_costs_one_handshake() {
        let handshakes = Cell::new(0);
        let handshake = |_| {
            handshakes.set(handshakes.get() + 1);
            ready(io::Result::<()>::Err(InvalidData.into()))
        };
        let outcome = first_to_connect(&[address(1)], later(), |to| ready(Ok(to)), handshake).await;
        assert_eq!((outcome.unwrap_err().kind(), handshakes.get()), (InvalidData, 1));
    }
}
