//! `belay wait` and `belay peers`, against an agent that follows a script.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::{Child, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::{belay, text};

/// A folder for the socket, the output and the termination log.
struct Pod(tempfile::TempDir);

impl Pod {
    fn new() -> Self {
        let pod = Self(tempfile::tempdir().unwrap());
        std::fs::write(pod.path("termination-log"), "").unwrap();
        pod
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    fn run(&self, words: &str) -> Child {
        let log = if words.starts_with("wait") { "--termination-log termination-log" } else { "" };
        let mut command = belay(&format!("{words} --socket socket {log}"));
        command.current_dir(&self.0).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    fn listen(&self) -> UnixListener {
        UnixListener::bind(self.path("socket")).unwrap()
    }

    #[track_caller]
    fn fails(&self, child: Child, cause: &str) {
        let output = child.wait_with_output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(self.read("termination-log").contains(cause), "{}", self.read("termination-log"));
        assert_eq!(self.path("out").read_dir().map_or(0, Iterator::count), 0);
        assert!(text(&output.stderr).contains(cause));
    }
}

/// Takes one call and begins to answer it. Gives the connection, and the request's first line and body.
fn answer(listener: &UnixListener, status: u16, lines: &[Value]) -> (UnixStream, String) {
    let mut stream = listener.accept().unwrap().0;
    let mut reader = BufReader::new(&stream);
    let head: Vec<_> = reader.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let body = std::io::read_to_string(reader.take(length.unwrap_or(0))).unwrap();
    let lines: String = lines.iter().map(|line| format!("{line}\n")).collect();
    stream.write_all(format!("HTTP/1.1 {status} -\r\nconnection: close\r\n\r\n{lines}").as_bytes()).unwrap();
    (stream, format!("{} {body}", head[0]))
}

fn waiting(message: &str) -> Value {
    json!({"event": "waiting", "message": message})
}

fn peers(size: u32) -> Value {
    let peer = |rank| {
        let nic = json!({"interface": "data", "ips": [format!("172.20.0.{rank}")], "mac": "", "mtu": 1500});
        json!({"rank": rank, "pod": "p", "uid": "u", "host": "h", "node": "n", "ip": "10.0.0.1", "planes": {"data": nic}})
    };
    json!({"event": "peers", "table": {"version": 1, "group": "ml/train", "size": size, "rank": 0, "digest": "d",
           "planes": ["data"], "later": true, "peers": (0..size).map(peer).collect::<Vec<_>>()}})
}

fn read_until(log: &mut impl BufRead, wanted: &str) {
    assert!(log.lines().any(|line| line.unwrap().contains(wanted)), "it never said {wanted:?}");
}

fn terminate(child: &Child) {
    kill(Pid::from_raw(child.id().try_into().unwrap()), Signal::SIGTERM).unwrap();
}

#[test]
fn it_outlasts_an_agent_that_is_late_then_restarts_then_is_busy() {
    let pod = Pod::new();
    let mut child = pod.run("wait --plane data --size 2 --slots 8 --out out");
    let mut log = BufReader::new(child.stderr.take().unwrap());
    read_until(&mut log, "waiting: cannot reach the agent at socket");
    let listener = pod.listen();
    let (first, request) = answer(&listener, 200, &[waiting("0 of 2"), json!({"event": "later"}), waiting("1 of 2")]);
    assert_eq!(request, r#"POST /v1/wait HTTP/1.1 {"planes":["data"],"size":2}"#);
    read_until(&mut log, "waiting: 1 of 2");
    drop(first);
    answer(&listener, 429, &[json!({"code": "busy", "message": "too many calls"})]);
    answer(&listener, 200, &[peers(2)]);
    read_until(&mut log, "released: 2 of 2 in ml/train; this pod has rank 0");
    assert!(child.wait().unwrap().success());
    assert_eq!(pod.read("out/hostfile"), "172.20.0.0 slots=8\n172.20.0.1 slots=8\n");
    assert_eq!(pod.read("termination-log"), "");
}

#[test]
fn without_out_it_prints_the_table() {
    let pod = Pod::new();
    let (listener, child) = (pod.listen(), pod.run("wait"));
    answer(&listener, 200, &[peers(3)]);
    assert_eq!(serde_json::from_slice::<Value>(&child.wait_with_output().unwrap().stdout).unwrap()["size"], 3);
}

#[test]
fn a_refusal_ends_it_before_or_after_progress() {
    let refusal = json!({"event": "refused", "code": "later", "message": "no such Service"});
    for (status, lines) in [(404, vec![refusal.clone()]), (200, vec![waiting("1 of 2"), refusal])] {
        let pod = Pod::new();
        let (listener, child) = (pod.listen(), pod.run("wait --out out"));
        answer(&listener, status, &lines);
        pod.fails(child, "no such Service");
    }
}

#[test]
fn a_timeout_and_a_sigterm_give_the_last_progress() {
    let pod = Pod::new();
    pod.fails(pod.run("wait --out out --timeout 1s"), "timed out after 1s: cannot reach the agent");

    let (listener, mut child) = (pod.listen(), pod.run("wait --out out --timeout 0"));
    let _open = answer(&listener, 200, &[waiting("6 of 8; rank 5 unschedulable")]);
    read_until(&mut BufReader::new(child.stderr.as_mut().unwrap()), "6 of 8");
    terminate(&child);
    pod.fails(child, "stopped while waiting: 6 of 8; rank 5 unschedulable");
}

#[test]
fn what_can_be_refused_without_the_agent_is_refused_at_once() {
    let cases = [
        ("--out termination-log/out", "cannot write to termination-log/out"),
        ("--service other/train", "is not a Service name"),
        ("--selector a,b)", "cannot read selector"),
        ("--size 10001", "at most 10000 ranks"),
        ("--min 0", "--min must be at least 1"),
    ];
    for (flags, cause) in cases {
        let pod = Pod::new();
        pod.fails(pod.run(&format!("wait {flags}")), cause);
    }
}

#[test]
fn files_that_a_wait_wrote_keep_the_order_of_their_planes() {
    let pod = Pod::new();
    let mut table = peers(1)["table"].take();
    table["planes"] = json!(["rail", "data"]);
    std::fs::create_dir(pod.path("out")).unwrap();
    std::fs::write(pod.path("out/peers.json"), table.to_string()).unwrap();
    let (listener, mut child) = (pod.listen(), pod.run("peers --out out"));
    assert!(answer(&listener, 200, &[peers(1)]).1.contains("planes=rail%2Cdata&"));
    assert!(child.wait().unwrap().success());
}

#[test]
fn a_watch_rewrites_the_files_and_prints_a_line_at_each_change_across_a_restart() {
    let pod = Pod::new();
    let (listener, mut child) = (pod.listen(), pod.run("peers --watch --out out -l a=b"));
    let mut tables = BufReader::new(child.stdout.take().unwrap()).lines();
    let mut next_size = || serde_json::from_str::<Value>(&tables.next().unwrap().unwrap()).unwrap()["size"].take();
    let request = answer(&listener, 200, &[peers(1)]).1;
    assert_eq!(request, "GET /v1/peers?selector=a%3Db&planes=&watch=true HTTP/1.1 ");
    assert_eq!((next_size(), pod.read("out/hostfile").lines().count()), (json!(1), 1));
    let _open = answer(&listener, 200, &[peers(1), peers(3)]);
    assert_eq!((next_size(), pod.read("out/hostfile").lines().count()), (json!(3), 3));
    terminate(&child);
    assert!(child.wait().unwrap().success());
}
