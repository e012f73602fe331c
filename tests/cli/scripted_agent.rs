//! A pod's side of the socket, and an agent that says what a test tells it to.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::{belay, text};

/// A folder for the socket, the output and the termination log.
pub struct Pod(tempfile::TempDir);

impl Pod {
    pub fn new() -> Self {
        let pod = Self(tempfile::tempdir().unwrap());
        std::fs::write(pod.path("termination-log"), "").unwrap();
        pod
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn run(&self, words: &str) -> Child {
        self.command(words).spawn().unwrap()
    }

    pub fn command(&self, words: &str) -> Command {
        let log = if words.starts_with("peers") { "" } else { "--termination-log termination-log" };
        let mut command = belay(&format!("{words} --socket socket {log}"));
        command.current_dir(&self.0).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn listen(&self) -> UnixListener {
        UnixListener::bind(self.path("socket")).unwrap()
    }

    #[track_caller]
    pub fn fails(&self, child: Child, cause: &str) {
        let output = child.wait_with_output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(self.read("termination-log").contains(cause), "{}", self.read("termination-log"));
        assert_eq!(self.path("out").read_dir().map_or(0, Iterator::count), 0);
        assert!(text(&output.stderr).contains(cause));
    }
}

/// Takes one call and begins to answer it. Gives the connection, and the request's first line and body.
pub fn answer(listener: &UnixListener, status: u16, lines: &[Value]) -> (UnixStream, String) {
    let mut stream = listener.accept().unwrap().0;
    let mut reader = BufReader::new(&stream);
    let head: Vec<_> = reader.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let body = std::io::read_to_string(reader.take(length.unwrap_or(0))).unwrap();
    let lines: String = lines.iter().map(|line| format!("{line}\n")).collect();
    stream.write_all(format!("HTTP/1.1 {status} -\r\nconnection: close\r\n\r\n{lines}").as_bytes()).unwrap();
    (stream, format!("{} {body}", head[0]))
}

pub fn waiting(message: &str) -> Value {
    json!({"event": "waiting", "message": message})
}

pub fn peers(size: u32) -> Value {
    let peer = |rank| {
        let nic = json!({"interface": "data", "ips": [format!("172.20.0.{rank}")], "mac": "", "mtu": 1500});
        json!({"rank": rank, "pod": "p", "uid": "u", "host": "h", "node": "n", "ip": "10.0.0.1", "planes": {"data": nic}})
    };
    json!({"event": "peers", "table": {"version": 1, "group": "ml/train", "size": size, "rank": 0, "digest": "d",
           "planes": ["data"], "later": true, "peers": (0..size).map(peer).collect::<Vec<_>>()}})
}

pub fn read_until(log: &mut impl BufRead, wanted: &str) {
    assert!(log.lines().any(|line| line.unwrap().contains(wanted)), "it never said {wanted:?}");
}

pub fn terminate(child: &Child) {
    kill(Pid::from_raw(child.id().try_into().unwrap()), Signal::SIGTERM).unwrap();
}
