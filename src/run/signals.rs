//! The signals that a container's first process gets.

use std::task::Poll;

use nix::sys::signal::Signal::{self, SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};
use tokio::signal::unix::{self, SignalKind};

/// Those that end the container come first, so that they are known before the exit that they cause.
const HEARD: [Signal; 9] = [SIGTERM, SIGINT, SIGQUIT, SIGHUP, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH, SIGCHLD];

pub struct Signals(Vec<(Signal, unix::Signal)>);

impl Signals {
    pub fn listen() -> std::io::Result<Self> {
        let listen = |signal| Ok((signal, unix::signal(SignalKind::from_raw(signal as i32))?));
        HEARD.into_iter().map(listen).collect::<Result<_, _>>().map(Self)
    }

    pub async fn next(&mut self) -> Signal {
        std::future::poll_fn(|context| {
            let ready =
                self.0.iter_mut().find_map(|(signal, stream)| stream.poll_recv(context).is_ready().then_some(*signal));
            ready.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

/// Whether images use it to stop their containers.
pub fn is_ending(signal: Signal) -> bool {
    matches!(signal, SIGTERM | SIGINT | SIGQUIT)
}
