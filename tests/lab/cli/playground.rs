//! `make lab`: a process in the background owns the cluster, and takes requests on a socket in `target/lab`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};
use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use crate::story::{self, CONFIG, step, timed};
use lab::{CONTROL_PLANE, Lab, Net, OUT_OF_SERVICE, repo, secs};

/// How long a node takes to come back after its watchdog has reset it.
const REBOOT: u64 = 5;
const READY: &str = "The lab is up";
const USAGE: &str = "
    . target/lab/env       # puts `lab` and the lab's `kubectl` first on this shell's PATH
    kubectl get pods -o wide
    lab cut n2             # n2 resets itself, gets the taint, and its pod moves
    lab status
    lab heal n2            # it rejoins
    lab help               # crash, boot, stop-api, logs and more
    lab down";

/// What can be asked of a running lab.
#[derive(clap::Subcommand, Serialize, Deserialize)]
pub enum Request {
    /// Show each node's power, watchdog and taint
    Status,
    /// Cut a node off from every network, or from one
    Cut {
        node: String,
        #[arg(value_parser = ["mgmt", "data", "rail"])]
        network: Option<String>,
    },
    /// Cut a node off from the control plane only
    BlockApi { node: String },
    /// Undo the cuts of one node, or of all
    Heal { node: Option<String> },
    /// Cut a node's power
    Crash { node: String },
    /// Switch a node on
    Boot { node: String },
    /// Stop the API server
    StopApi,
    /// Start the API server
    StartApi,
    /// Print the log of Belay's agent or keeper on a node, even one that is off
    Logs {
        node: String,
        #[arg(value_parser = ["agent", "keeper"], default_value = "agent")]
        container: String,
    },
    /// Run a command on a node, or a shell
    On {
        node: String,
        #[arg(trailing_var_arg = true, allow_hyphen_values = true, default_value = "bash")]
        command: Vec<String>,
    },
    /// Remove the lab
    Down,
}

#[derive(Serialize, Deserialize)]
enum Answer {
    Print(String),
    /// The asker runs this, so that it has the asker's terminal.
    Run(Vec<String>),
    Failed(String),
}

/// Starts the owner, and relays its progress until the lab is up. If this is interrupted, the owner gives up.
pub fn up() -> ExitCode {
    if UnixStream::connect(socket()).is_ok() {
        println!("{READY} already.\n{USAGE}");
        return ExitCode::SUCCESS;
    }
    let program = PathBuf::from("lab");
    let _ = fs::remove_file(&program);
    fs::copy(std::env::current_exe().unwrap(), &program).unwrap();
    let mut owner = Command::new("setsid");
    owner.args(["./lab", "serve"]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(File::create("log").unwrap());
    let mut owner = owner.spawn().unwrap();
    for line in BufReader::new(owner.stdout.take().unwrap()).lines().map_while(Result::ok) {
        println!("{line}");
        if line.starts_with(READY) {
            writeln!(owner.stdin.as_ref().unwrap(), "stay").unwrap();
            println!("{USAGE}");
            std::process::exit(0);
        }
    }
    owner.wait().unwrap();
    eprint!("{}", fs::read_to_string("log").unwrap());
    ExitCode::FAILURE
}

pub fn serve() {
    std::thread::spawn(|| {
        if std::io::stdin().read_line(&mut String::new()).unwrap_or(0) == 0 {
            std::process::exit(1);
        }
    });
    let lab = story::boot();
    step("Installing Belay, starting examples/statefulset.yaml, and arming");
    timed("Belay runs on every node", || lab.install(CONFIG));
    timed("the pods run", || story::apply_workload(&lab, |_| {}));
    timed("every node is armed", || story::arm(&lab));
    let _ = fs::remove_file(socket());
    let listener = UnixListener::bind(socket()).unwrap();
    lab.write_kubectl("kubectl".as_ref());
    fs::write("env", format!("PATH='{}':$PATH\n", repo("target/lab").display())).unwrap();
    step(format!("{READY}. A node that its watchdog resets boots again after {REBOOT} s."));

    // False once the lab goes down. Held during each request, so that no node is booted twice.
    let up = Mutex::new(true);
    let last = std::thread::scope(|scope| {
        scope.spawn(|| reboot_after_resets(&lab, &up));
        listener.incoming().flatten().find(|stream| {
            let mut line = String::new();
            let _ = BufReader::new(stream).read_line(&mut line);
            let mut up = up.lock().unwrap();
            match serde_json::from_str(&line) {
                Ok(Request::Down) => *up = false,
                Ok(request) => reply(stream, &attempt(|| answer(&lab, request))),
                Err(_) => {}
            }
            !*up
        })
    });
    drop(lab);
    for file in ["socket", "kubectl"] {
        let _ = fs::remove_file(file);
    }
    reply(&last.unwrap(), &Answer::Print("The lab is gone.\n".into()));
}

pub fn ask(request: &Request) -> ExitCode {
    let Ok(mut stream) = UnixStream::connect(socket()) else {
        eprintln!("lab: no lab is up, or you are not root. `make lab` starts one.");
        return ExitCode::FAILURE;
    };
    writeln!(stream, "{}", serde_json::to_string(request).unwrap()).unwrap();
    match serde_json::from_reader(stream).expect("the lab did not answer") {
        Answer::Print(text) => print!("{text}"),
        Answer::Run(words) => panic!("cannot run {}: {}", words[0], Command::new(&words[0]).args(&words[1..]).exec()),
        Answer::Failed(cause) => {
            eprintln!("lab: {cause}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

fn answer(lab: &Lab, request: Request) -> Answer {
    let known = |name: String| if name == CONTROL_PLANE { name } else { lab.node(&name).name().to_owned() };
    match request {
        Request::Status => return Answer::Print(status(lab)),
        Request::Cut { node, network } => match network.as_deref() {
            None => lab.cut(&known(node)),
            Some("mgmt") => lab.cut_from(&known(node), Net::Mgmt),
            Some("data") => lab.cut_from(&known(node), Net::Data),
            Some(_) => lab.cut_from(&known(node), Net::Rail),
        },
        Request::BlockApi { node } => lab.block_api(&known(node)),
        Request::Heal { node: Some(node) } => lab.heal(&known(node)),
        Request::Heal { node: None } => lab.heal_all(),
        Request::Crash { node } => lab.node(&node).crash(),
        Request::Boot { node } if lab.node(&node).is_on() => return Answer::Failed(format!("{node} is on already")),
        Request::Boot { node } => lab.node(&node).boot(),
        Request::StopApi => lab.api_server().stop(),
        Request::StartApi => {
            lab.api_server().start();
            lab.await_api();
        }
        Request::Logs { node, container } => return Answer::Print(lab.node(&node).belay_logs(&container)),
        Request::On { node, command } => {
            let entry = lab.node(&node).host().command("env");
            let path =
                entry.get_envs().filter_map(|(key, value)| Some(format!("{}={}", key.display(), value?.display())));
            let words =
                [entry.get_program()].into_iter().chain(entry.get_args()).map(|word| word.display().to_string());
            return Answer::Run(words.chain(path).chain(command).collect());
        }
        Request::Down => unreachable!("`serve` handles it"),
    }
    Answer::Print(String::new())
}

fn status(lab: &Lab) -> String {
    let api = matches!(lab.request("GET", "/readyz", None), Ok((200, _)));
    let mut text = String::from("NODE  POWER  WATCHDOG  RESETS  TAINTED\n");
    for node in lab.nodes() {
        let (name, dog) = (node.name(), node.watchdog());
        let power = if node.is_on() { "on" } else { "off" };
        let watchdog = if dog.running { "running" } else { "stopped" };
        let tainted = match api.then(|| lab.taint(name, OUT_OF_SERVICE)) {
            Some(Some(_)) => "yes",
            Some(None) => "no",
            None => "unknown: the API is down",
        };
        text += &format!("{name:6}{power:7}{watchdog:10}{:<8}{tainted}\n", dog.resets.len());
    }
    text
}

fn reboot_after_resets(lab: &Lab, up: &Mutex<bool>) {
    let mut handled = vec![0; lab.nodes().len()];
    loop {
        std::thread::sleep(secs(1) / 4);
        let up = up.lock().unwrap();
        if !*up {
            return;
        }
        for (node, handled) in lab.nodes().iter().zip(&mut handled) {
            let resets = node.resets();
            if resets.get(*handled).is_some_and(|at| at.elapsed().unwrap_or_default() > secs(REBOOT)) {
                *handled += 1;
                // A failure is in the log, and `lab boot` can try again.
                let _ = catch_unwind(AssertUnwindSafe(|| (!node.is_on()).then(|| node.boot())));
            }
        }
    }
}

fn attempt(work: impl FnOnce() -> Answer) -> Answer {
    let cause =
        |panic: Box<dyn std::any::Any + Send>| panic.downcast().map_or("see target/lab/log".into(), |text| *text);
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| Answer::Failed(cause(panic)))
}

fn reply(mut stream: &UnixStream, answer: &Answer) {
    let _ = stream.write_all(&serde_json::to_vec(answer).unwrap());
}

/// Enters `target/lab` and names the socket from there, since a socket's path must be short.
fn socket() -> &'static str {
    let dir = repo("target/lab");
    let _ = fs::DirBuilder::new().recursive(true).mode(0o700).create(&dir);
    std::env::set_current_dir(&dir).unwrap_or_else(|error| panic!("cannot enter {}: {error}; be root", dir.display()));
    "socket"
}
