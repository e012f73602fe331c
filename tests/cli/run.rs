//! `belay run` and the processes under it, against an agent that follows a script.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::scripted_agent::{Pod, answer, peers, terminate};
use crate::text;

struct Container {
    pod: Pod,
    agent: UnixListener,
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Container {
    fn new(flags: &str, command: &[&str]) -> Self {
        let pod = Pod::new();
        let mut belay = pod.command(&format!("run {flags}"));
        Self::spawn(pod, belay.arg("--").args(command))
    }

    fn spawn(pod: Pod, belay: &mut Command) -> Self {
        let agent = pod.listen();
        let mut child = belay.env("PATH", "/usr/bin:/bin").spawn().unwrap();
        Self { output: BufReader::new(child.stdout.take().unwrap()), pod, agent, child }
    }

    /// Answers the next call with these lines, and gives the state of the program that it reported.
    fn answer(&self, status: u16, lines: &[Value]) -> (UnixStream, Value) {
        let (stream, request) = answer(&self.agent, status, lines);
        let body = serde_json::from_str::<Value>(request.strip_prefix("POST /v1/run HTTP/1.1 ").unwrap());
        (stream, body.unwrap()["report"]["program"].take())
    }

    fn order(&self, order: Value) -> Value {
        self.answer(200, &[json!({"event": "order", "order": order})]).1
    }

    fn start(&self, generation: u32) {
        assert_eq!(self.order(json!({"prepare": {"generation": generation, "table": peers(2)["table"]}})), "stopped");
        assert_eq!(self.order(json!({"start": {"cause": (generation > 1).then_some("rank 1 was lost")}})), "prepared");
    }

    fn line(&mut self) -> String {
        (&mut self.output).lines().next().unwrap().unwrap()
    }

    fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id().try_into().unwrap()), signal).unwrap();
    }

    /// Its exit code and its log.
    fn end(self) -> (i32, String) {
        let output = self.child.wait_with_output().unwrap();
        (output.status.code().unwrap(), text(&output.stderr).into())
    }
}

fn order_stop(call: &mut UnixStream) {
    writeln!(call, "{}", json!({"event": "order", "order": {"stop": {"cause": "a peer has failed"}}})).unwrap();
}

fn exists(pid: &str) -> bool {
    Path::new("/proc").join(pid).exists()
}

#[test]
fn a_restart_ends_every_process_however_it_hides_and_starts_with_the_new_variables() {
    let stubborn = r#"trap "" TERM; echo $$; while :; do sleep 1; done"#;
    let script = format!(
        "echo $BELAY_GENERATION $0; cat out/hostfile.hydra; setsid sh -c '{stubborn}' & (setsid sh -c '{stubborn}' &); {stubborn}"
    );
    let mut container = Container::new("--out out --stop-timeout 100ms", &["sh", "-c", &script, "$(MASTER_ADDR)"]);
    for generation in [1, 2] {
        container.start(generation);
        let [first, _, host, pids @ ..] = [(); 6].map(|()| container.line());
        assert_eq!((first, host.as_str()), (format!("{generation} 172.20.0.0"), "172.20.0.1:1"));
        assert_eq!(container.order(json!({"stop": {"cause": "rank 1 was lost"}})), "running");
        // It calls again only when it has stopped them all.
        assert_eq!(container.answer(200, &[]).1, "stopped");
        assert!(!pids.iter().any(|pid| exists(pid)));
    }
    terminate(&container.child);
    let (code, log) = container.end();
    assert_eq!(code, 143);
    let lines = [
        "generation 1 ends: rank 1 was lost",
        "so it is killed",
        "generation 2 starts as rank 0 of 2, because rank 1 was lost",
    ];
    assert!(lines.iter().all(|line| log.contains(line)), "{log}");
}

#[test]
fn no_silence_and_no_refusal_stops_a_program_and_signals_reach_it() {
    let script = "trap 'echo usr1' USR1; trap 'exit 5' TERM; echo $$; while :; do sleep 0.05; done";
    let mut container = Container::new("--timeout 1h", &["sh", "-c", script]);
    container.start(1);
    let pid = container.line();
    for refusal in ["noRoute", "noService"] {
        assert_eq!(container.answer(200, &[]).1, "running");
        container.answer(404, &[json!({"code": refusal, "message": "no"})]);
    }
    let (_open, state) = container.answer(200, &[]);
    assert!(state == "running" && exists(&pid));
    container.signal(Signal::SIGUSR1);
    assert_eq!(container.line(), "usr1");
    terminate(&container.child);
    assert_eq!(container.end().0, 5);
}

#[test]
fn a_program_that_ends_takes_its_processes_with_it_and_its_code_is_reported() {
    let cases = [
        ("sleep 999 & echo $!; exit 3", json!({"failed": 3})),
        ("sleep 999 & echo $!; kill -9 $$", json!({"failed": 137})),
        ("sleep 999 & echo $!", json!("finished")),
    ];
    for (script, expected) in cases {
        let mut container =
            Container::new("", &["sh", "-c", &format!("until [ -e go ]; do sleep 0.01; done; {script}")]);
        container.start(1);
        let _open = container.answer(200, &[]);
        std::fs::write(container.pod.path("go"), "").unwrap();
        let left_behind = container.line();
        assert_eq!(container.order(json!({"exit": {"code": 9, "cause": "the group gave up"}})), expected);
        assert!(!exists(&left_behind));
        assert_eq!(container.child.wait().unwrap().code(), Some(9));
        assert_eq!(container.pod.read("termination-log"), "the group gave up\n");
    }
}

#[test]
fn a_restart_of_the_group_does_not_cut_short_the_grace_period_of_a_container_that_is_ending() {
    let script = "trap 'echo saving; sleep 1; exit 5' TERM; echo; while :; do sleep 0.05; done";
    let mut container = Container::new("--stop-timeout 1ms", &["sh", "-c", script]);
    container.start(1);
    let (mut call, _) = container.answer(200, &[]);
    container.line();
    terminate(&container.child);
    assert_eq!(container.line(), "saving");
    order_stop(&mut call);
    assert_eq!(container.end().0, 5);
}

#[test]
fn a_program_that_has_outlived_a_sigquit_restarts_with_its_group() {
    let script = "trap 'echo threads' QUIT; echo; for _ in $(seq 600); do sleep 0.05; done";
    let mut container = Container::new("", &["sh", "-c", script]);
    container.start(1);
    let (mut call, _) = container.answer(200, &[]);
    container.line();
    container.signal(Signal::SIGQUIT);
    assert_eq!(container.line(), "threads");
    order_stop(&mut call);
    assert_eq!(container.order(json!({"exit": {"code": 9, "cause": "the group gave up"}})), "stopped");
    assert_eq!(container.end().0, 9);
}

#[test]
fn the_program_of_each_generation_is_in_the_foreground_of_the_containers_terminal() {
    let (pod, terminal) = (Pod::new(), nix::pty::openpty(None, None).unwrap());
    // With SIGTTIN ignored, a read from the background fails, where it would otherwise stop the program for ever.
    let script = "until [ -e go ]; do sleep 0.01; done; rm go; trap '' TTIN; read -r line; echo got $line; sleep 999";
    let mut belay = Command::new("setsid");
    belay.args(["--ctty", env!("CARGO_BIN_EXE_belay"), "run", "--socket", "socket", "--termination-log", "none"]);
    belay.args(["--", "sh", "-c", script]);
    belay.current_dir(pod.path("")).stdin(terminal.slave).stdout(Stdio::piped()).stderr(Stdio::piped());
    let (mut container, mut keyboard) = (Container::spawn(pod, &mut belay), std::fs::File::from(terminal.master));
    for generation in [1, 2] {
        container.start(generation);
        let (mut call, _) = container.answer(200, &[]);
        writeln!(keyboard, "typed").unwrap();
        std::fs::write(container.pod.path("go"), "").unwrap();
        assert_eq!(container.line(), "got typed");
        order_stop(&mut call);
    }
    let _waits = container.answer(200, &[]);
    write!(keyboard, "\x03").unwrap();
    assert_eq!(container.end().0, 130, "Ctrl-C between two generations");
}

#[test]
fn an_evicted_rank_that_its_job_needs_does_not_pass_for_one_that_has_finished() {
    for (needed, code) in [(true, 143), (false, 0)] {
        let mut container = Container::new("", &["sh", "-c", "trap 'exit 0' TERM; echo; while :; do sleep 0.05; done"]);
        container.order(json!({"prepare": {"generation": 1, "table": peers(2)["table"]}}));
        container.order(json!({"start": {"needed": needed}}));
        container.line();
        terminate(&container.child);
        assert_eq!(container.end().0, code);
    }
}

#[test]
fn without_a_barrier_it_restarts_alone_and_a_missing_program_is_a_failure() {
    let container = Container::new("--no-barrier --max-restarts 1", &["no-such-program"]);
    for _ in 0..2 {
        assert!(answer(&container.agent, 200, &[peers(1)]).1.starts_with("POST /v1/wait"));
    }
    let (code, log) = container.end();
    assert_eq!((code, log.matches("cannot start no-such-program").count()), (127, 2), "{log}");
}

#[test]
fn it_waits_for_an_agent_that_is_new_enough_and_fails_on_any_other_refusal() {
    let container = Container::new("", &["true"]);
    container.answer(404, &[json!({"code": "noRoute", "message": "no such route"})]);
    container.answer(404, &[json!({"code": "noService", "message": "no such Service"})]);
    container.pod.fails(container.child, "no such Service");
}
