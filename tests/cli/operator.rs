//! `belay status`, `nodes`, `check` and `completions`, and the logs, with no cluster.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;
use std::process::{Command, Output, Stdio};

use nix::libc;
use serde_json::{Value, json};

use crate::formats::STATUS;
use crate::{belay, text};

/// Runs `belay status FLAGS` against an agent that answers with the golden status, changed at one key.
fn status(flags: &str, (key, value): (&str, Value), stdout: Stdio) -> Output {
    let dir = tempfile::tempdir().unwrap();
    let listener = UnixListener::bind(dir.path().join("socket")).unwrap();
    let mut command = belay(&format!("status --socket socket --timeout 1m30s {flags}"));
    let child = command.current_dir(&dir).stdout(stdout).stderr(Stdio::piped()).spawn().unwrap();
    let mut answer: Value = serde_json::from_str(STATUS).unwrap();
    answer[key] = value;
    // On a thread, so that a command that never calls fails the test and does not hang it.
    std::thread::spawn(move || {
        let mut stream = listener.accept().unwrap().0;
        BufReader::new(&stream).lines().map(Result::unwrap).find(String::is_empty);
        write!(stream, "HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n{answer}").unwrap();
    });
    child.wait_with_output().unwrap()
}

fn closed_pipe() -> Stdio {
    std::io::pipe().unwrap().1.into()
}

#[test]
fn status_prints_tables_and_no_control_characters() {
    let output = status("", ("lastReset", json!("\u{1b}[2Jgone")), Stdio::piped());
    let shown = text(&output.stdout);
    assert_eq!(output.status.code(), Some(0), "{}", text(&output.stderr));
    for part in [
        "Fencing:     unarmed (NoGuardian): too few",
        "Permit:      19.5s of 20s left\n",
        "proven down at 2026-01-02T03:04:05.000Z by n2",
        "Last reset:  \u{fffd}[2Jgone\n",
        "tenant/train, 2 of 3, here train-0; waiting: rank 2 without a pod\n",
        "\nGUARDIAN    HEARD       ROUND TRIP\nn2          yes         0.50ms\nnode-three  not for 5m  -\n",
    ] {
        assert!(shown.contains(part), "{part:?} is not in\n{shown}");
    }
}

#[test]
fn status_says_whether_the_node_would_seal_and_whether_it_has() {
    let shown = |change| text(&status("", change, Stdio::piped()).stdout).to_owned();
    let resets = shown(("onIsolation", json!({"action": "reset", "why": "it has RDMA"})));
    let line = "Isolation:   if it is cut off once it is armed, the node resets itself, because it has RDMA\n";
    assert!(resets.contains(line), "{resets}");
    assert!(shown(("sealed", json!(true))).contains("Isolation:   sealed now"));
    assert!(!shown(("epoch", json!(1))).contains("Isolation:"), "an agent of the last release does not say");
}

#[test]
fn status_passes_on_a_later_agents_fields_and_exits_by_its_readiness() {
    let later = status("-o json", ("later", json!(7)), Stdio::piped());
    assert_eq!(serde_json::from_slice::<Value>(&later.stdout).unwrap()["later"], 7);
    assert_eq!(status("", ("problems", json!(["no keeper"])), Stdio::piped()).status.code(), Some(3));
    assert_eq!(belay("status -o yaml").output().unwrap().status.code(), Some(2));

    let dir = tempfile::tempdir().unwrap();
    let _mute = UnixListener::bind(dir.path().join("mute")).unwrap();
    for (socket, cause) in [("mute", "did not answer in 100ms"), ("absent", "absent")] {
        let output = belay(&format!("status --timeout 100ms --socket {socket}")).current_dir(&dir).output().unwrap();
        assert!(output.status.code() == Some(1) && text(&output.stderr).contains(cause), "{output:?}");
    }
}

#[test]
fn a_broken_kubeconfig_or_exec_plugin_is_reported_without_its_credentials() {
    let with_plugin = |script: &str| {
        let exec = json!({"command": "/bin/sh", "args": ["-c", script], "interactiveMode": "Never"});
        let kubeconfig = json!({
            "current-context": "c", "clusters": [{"name": "c", "cluster": {"server": "http://127.0.0.1:0"}}],
            "users": [{"name": "u", "user": {"exec": exec}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        });
        kubeconfig.to_string()
    };
    let dir = tempfile::tempdir().unwrap();
    for (kubeconfig, cause) in [
        ("users:\n- user: {token: s3cret, [}\n".into(), "malformed at line 2"),
        (with_plugin("echo '{status: {token: s3cret'"), "printed no ExecCredential"),
        (with_plugin("echo s3cret; exit 3"), "failed with exit status: 3"),
    ] {
        std::fs::write(dir.path().join("k"), kubeconfig).unwrap();
        for words in ["nodes --kubeconfig k", "nodes"] {
            let output = belay(words).env("KUBECONFIG", "k").current_dir(&dir).output().unwrap();
            let said = text(&output.stderr);
            assert!(said.contains(cause) && !said.contains("s3cret"), "{words}: {said}");
        }
    }
}

#[test]
fn a_closed_pipe_is_no_error() {
    let run = |words| belay(words).stdout(closed_pipe()).output().unwrap();
    let status = status("", ("epoch", json!(1)), closed_pipe());
    for output in [status, run("completions bash"), run("check --offline --config /dev/null"), run("nodes --help")] {
        assert_eq!((output.status.code(), text(&output.stderr)), (Some(0), ""));
    }
    assert_eq!(belay("check --config /absent").stderr(closed_pipe()).status().unwrap().code(), Some(1));
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = belay("completions bash").output().unwrap().stdout;
    let ask =
        "COMP_WORDS=(belay $1); COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _belay belay \"${1##* }\"; echo $COMPREPLY";
    for (typed, completed) in [("nod", "nodes\n"), ("check --offl", "--offline\n")] {
        let output = Command::new("bash").args(["-c", &format!("{}\n{ask}", text(&script)), "-", typed]).output();
        assert_eq!(text(&output.unwrap().stdout), completed);
    }
    assert!(text(&belay("completions zsh").output().unwrap().stdout).starts_with("#compdef belay"));
}

#[test]
fn check_gives_each_finding_with_its_fix_as_json() {
    let dir = tempfile::tempdir().unwrap();
    let taken = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let check = |config: &str| {
        std::fs::write(dir.path().join("config"), config).unwrap();
        let words = "check -o json --config config --host-root . --keeper-dir . --kubeconfig absent --timeout 20s";
        let output = belay(words).current_dir(&dir).output().unwrap();
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!((output.status.code(), &report["ok"], &report["version"]), (Some(1), &json!(false), &json!(1)));
        let bad = report["findings"].as_array().unwrap().iter().filter(|it| it["level"] != "ok");
        let lines = bad.map(|it| ["level", "check", "fix"].map(|key| it[key].as_str().unwrap()).join(" | "));
        lines.collect::<Vec<_>>().join("\n")
    };
    let port = taken.local_addr().unwrap().port();
    // So that no seal is tried on the machine that runs the tests.
    let keys = format!("port: {port}, onIsolation: reset");
    let found = check(&format!("fencing: {{mode: taint, {keys}}}\nplanes: [{{name: p, mode: host, parent: absent0}}]"));
    for part in [
        "fail | plane p | correct `parent`",
        "fail | watchdog | load the machine's watchdog driver",
        "fail | udp | choose another fencing.port",
        "fail | cluster | correct --kubeconfig",
    ] {
        assert!(found.contains(part), "{part:?} is not in\n{found}");
    }
    assert!(check(&format!("fencing: {{{keys}}}")).contains("warn | watchdog"));
    assert_eq!(check("fencng: {}"), "fail | config | correct the file");
}

#[test]
fn the_error_that_ends_an_agent_or_a_keeper_is_json_too() {
    let mut keeper = Command::new(env!("CARGO_BIN_EXE_belay-keeper"));
    keeper.args(["--keeper-dir", "/dev/null/keeper"]);
    for mut command in [belay("agent --config /absent --keeper-dir /dev/null/keeper"), keeper] {
        let output = command.env("BELAY_LOG_FORMAT", "json").env("BELAY_LOG_LEVEL", "ERROR").output().unwrap();
        let entry: Value = serde_json::from_slice(&output.stderr).unwrap();
        assert_eq!((output.status.code(), &entry["level"]), (Some(1), &json!("ERROR")));
        assert!(entry["message"].as_str().unwrap().starts_with("cannot "), "{entry}");
        humantime::parse_rfc3339(entry["timestamp"].as_str().unwrap()).unwrap();
    }
}

/// Answers `SO_NETNS_COOKIE` as Linux 5.13 does, for the calling thread and its children.
#[allow(unsafe_code)]
fn forget_netns_cookies() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let (call_number, third_argument, cookie) = (0, 32, 71);
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, call_number, 0),
        step(BPF_JMP | BPF_JEQ, libc::SYS_getsockopt as u32, 3),
        step(BPF_LD | BPF_W | BPF_ABS, third_argument, 0),
        step(BPF_JMP | BPF_JEQ, cookie, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::ENOPROTOOPT as u32, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    nix::sys::prctl::set_no_new_privs().unwrap();
    // SAFETY: the kernel copies the program during the call.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) }, 0);
}

#[test]
fn check_refuses_claims_on_a_kernel_that_cannot_tell_sandboxes_apart() {
    let dir = tempfile::tempdir().unwrap();
    let plane = "{name: p, mode: macvlan, parent: absent0, subnet: 192.0.2.0/24, isolation: none}";
    std::fs::write(dir.path().join("config"), format!("{{fencing: {{onIsolation: reset}}, planes: [{plane}]}}"))
        .unwrap();
    let refuses = || {
        let mut check = belay("check --config config --host-root . --keeper-dir . --kubeconfig absent");
        text(&check.current_dir(&dir).output().unwrap().stdout).contains("claimed addresses need Linux 5.14")
    };
    let on_old_kernel = || {
        forget_netns_cookies();
        refuses()
    };
    assert!(!refuses() && std::thread::scope(|scope| scope.spawn(on_old_kernel).join().unwrap()));
}
