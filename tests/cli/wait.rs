//! `belay wait` and `belay peers`, against an agent that follows a script.

use std::io::{BufRead, BufReader};

use serde_json::{Value, json};

use crate::scripted_agent::{Pod, answer, peers, read_until, terminate, waiting};
use crate::{belay, text};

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
fn no_wait_has_a_time_limit_by_default() {
    for command in ["wait", "run"] {
        let help = belay(&format!("{command} -h")).output().unwrap().stdout;
        let timeout = text(&help).split_once("--timeout <DURATION>").unwrap().1;
        assert!(timeout.split_once("[default: ").unwrap().1.starts_with("0]"), "{timeout}");
    }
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
