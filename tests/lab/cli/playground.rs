//! `make lab`: a process in the background runs the cluster, and takes requests on a socket in `target/lab`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

use crate::scenario::{self, CONFIG, step, timed};
use crate::server::{REBOOT_SECONDS, Request, Response, SOCKET, Server, reply};
use lab::repo;

const READY: &str = "The lab is up";
const USAGE: &str = "
    . target/lab/env       # gives this shell `lab`, and a `kubectl` and a `belay` for this cluster
    kubectl get pods -o wide
    lab cut n2             # n2 resets itself, gets the taint, and its pod moves
    lab status
    lab heal n2            # it rejoins
    lab help               # crash, boot, stop-api, logs and more
    lab down";
const USAGE_WITHOUT_BELAY: &str = "
    . target/lab/env       # gives this shell `lab`, and a `kubectl` and a `belay` for this cluster
    kubectl get nodes      # docs/getting-started.md goes on from here
    lab help
    lab down";

/// What a new lab starts with.
#[derive(clap::Args)]
pub struct Options {
    /// Put Belay's image on the nodes, but install nothing and start no job
    #[arg(long)]
    without_belay: bool,
}

/// Starts [`serve`] in the background, and prints its progress until the lab is up.
pub fn up(options: &Options) -> ExitCode {
    let dir = repo("target/lab");
    let _ = fs::DirBuilder::new().recursive(true).mode(0o700).create(&dir);
    enter(&dir);
    if UnixStream::connect(SOCKET).is_ok() {
        if options.without_belay {
            eprintln!("lab: a lab is up already, and may have Belay in it. `make lab-down` removes it.");
            return ExitCode::FAILURE;
        }
        println!("{READY} already.\n{USAGE}");
        return ExitCode::SUCCESS;
    }
    let _ = fs::remove_file("lab");
    fs::copy(std::env::current_exe().unwrap(), "lab").unwrap();
    let mut server = Command::new("setsid");
    server.args(["./lab", "serve"]).args(options.without_belay.then_some("--without-belay"));
    server.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(File::create("log").unwrap());
    let mut server = server.spawn().unwrap();
    for line in BufReader::new(server.stdout.take().unwrap()).lines().map_while(Result::ok) {
        println!("{line}");
        if line.starts_with(READY) {
            writeln!(server.stdin.as_ref().unwrap(), "stay").unwrap();
            println!("{}", if options.without_belay { USAGE_WITHOUT_BELAY } else { USAGE });
            std::process::exit(0);
        }
    }
    server.wait().unwrap();
    eprint!("{}", fs::read_to_string("log").unwrap());
    ExitCode::FAILURE
}

/// Boots the cluster, and serves it from the current folder until `lab down`.
pub fn serve(options: &Options) {
    // If `up` is interrupted, it closes the pipe without writing a line, and the half-booted lab must not stay.
    std::thread::spawn(|| {
        if std::io::stdin().read_line(&mut String::new()).unwrap_or(0) == 0 {
            std::process::exit(1);
        }
    });
    let lab = scenario::boot();
    if !options.without_belay {
        step("Installing Belay, starting examples/statefulset.yaml, and arming");
        timed("Belay runs on every node", || lab.install(CONFIG));
        timed("the pods run", || scenario::apply_workload(&lab));
        timed("every node is armed", || scenario::arm(&lab));
    }
    let server = Server::new(&lab, Path::new("."));
    step(format!("{READY}. A node that its watchdog resets boots again after {REBOOT_SECONDS} s."));
    let client = server.run();
    drop(lab);
    for file in [SOCKET, "kubectl", "belay"] {
        let _ = fs::remove_file(file);
    }
    reply(&client, &Response::Print("The lab is gone.\n".into()));
}

/// Sends a request to the lab whose folder holds this program.
pub fn send(request: &Request) -> ExitCode {
    enter(std::env::current_exe().unwrap().parent().unwrap());
    let Ok(mut stream) = UnixStream::connect(SOCKET) else {
        eprintln!("lab: no lab is up, or you are not root. `make lab` starts one, and target/lab/lab controls it.");
        return ExitCode::FAILURE;
    };
    writeln!(stream, "{}", serde_json::to_string(request).unwrap()).unwrap();
    match serde_json::from_reader(stream).expect("the lab did not answer") {
        Response::Print(text) => print!("{text}"),
        Response::Run(words) => panic!("cannot run {}: {}", words[0], Command::new(&words[0]).args(&words[1..]).exec()),
        Response::Failed(cause) => {
            eprintln!("lab: {cause}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

/// Changes to the socket's folder, because a socket's full path may be too long to connect to.
fn enter(dir: &Path) {
    std::env::set_current_dir(dir).unwrap_or_else(|error| panic!("cannot enter {}: {error}; be root", dir.display()));
}
