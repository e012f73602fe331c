//! Follows `docs/getting-started.md` as a reader would.
//!
//! Each `sh` block runs as written. A `text` block after it holds lines that it must print, apart from their numbers
//! and whatever `…` stands for.
//! Where the guide tells the reader to repeat a block until it shows something, the block is marked `sh repeat`.

#[path = "../lab/cli/server.rs"]
mod server;

use std::collections::{BTreeSet, VecDeque};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use serde_json::Value;

use lab::{Kind, Lab, OUT_OF_SERVICE, Output, Run, Spec, eventually, is_ready, repo, secs};
use server::{Response, Server, reply};

const PODS: [&str; 3] = ["default/hello-0", "default/hello-1", "default/hello-2"];
/// The guide's commands that do not run here, because the test takes its lab from the pool.
const NOT_RUN: [&str; 2] = ["make lab BELAY=no\n", "make lab-down\n"];

#[test]
fn the_getting_started_guide_works_as_written() {
    let lab = Lab::take(Spec::new("guide"));
    lab.discard();
    let checkout = lab.dir().join("checkout");
    let commands = checkout.join("target/lab");
    fs::create_dir_all(&commands).unwrap();
    for folder in ["daemonset", "examples"] {
        symlink(repo(folder), checkout.join(folder)).unwrap();
    }
    Command::new("/bin/cp").arg(env!("CARGO_BIN_EXE_lab")).arg(&commands).run().ok();
    let server = Server::new(&lab, &commands);
    let reader = Reader::new(&checkout);
    std::thread::scope(|scope| {
        scope.spawn(|| reply(&server.run(), &Response::Print(String::new())));
        follow_the_guide(&lab, reader);
    });
}

fn follow_the_guide(lab: &Lab, mut reader: Reader) {
    reader.follow("Start the lab");
    let before = objects(lab);

    reader.follow("Install Belay");
    assert!(lab.nodes().iter().all(|node| lab.belay_pod(node.name()).is_some_and(|pod| is_ready(&pod))));

    reader.follow("Run a job");
    let first = pods(lab);
    for pod in PODS {
        assert_lists_peers(lab, pod, &first);
    }

    reader.follow("Observe");
    assert!(lab.nodes().iter().all(|node| node.watchdog().opens == 0), "a watchdog was opened in observe mode");

    reader.follow("Arm one node");
    let armed = first[1]["spec"]["nodeName"].as_str().unwrap();
    assert_eq!(nodes_where(lab, |node| node.watchdog().running), [armed]);

    reader.follow("Cut the node off");
    assert_eq!(nodes_where(lab, |node| lab.taint(node.name(), OUT_OF_SERVICE).is_some()), [armed]);
    let second = pods(lab);
    for (old, new) in first.iter().zip(&second) {
        assert!(is_ready(new) && new["spec"]["nodeName"] != armed, "{new}");
        let replaced = old["metadata"]["uid"] != new["metadata"]["uid"];
        assert_eq!(replaced, old["spec"]["nodeName"] == armed, "{old} became {new}");
    }
    assert_lists_peers(lab, PODS[1], &second);

    reader.follow("Bring the node back");
    assert_eq!(lab.taint(armed, OUT_OF_SERVICE), None);
    assert_eq!(nodes_where(lab, |node| node.watchdog().running), [armed]);

    reader.follow("Uninstall");
    assert_eq!(objects(lab), before);
    for node in lab.nodes() {
        let (name, watchdog) = (node.name(), node.watchdog());
        assert!(node.is_on() && !watchdog.running, "{name}: {watchdog:?}");
        assert_eq!(watchdog.resets.len(), usize::from(name == armed), "{name}: {watchdog:?}");
        assert!(node.agent().is_none() && node.keeper().is_none(), "Belay still runs on {name}");
        let object = lab.get(Kind::NODE, name).unwrap();
        assert!(object["spec"]["taints"].is_null() && object["metadata"]["annotations"]["fencing/mode"].is_null());
    }
    assert!(reader.steps.is_empty(), "the test did not follow {:?}", reader.steps);
}

fn pods(lab: &Lab) -> [Value; 3] {
    PODS.map(|pod| lab.get(Kind::POD, pod).unwrap())
}

fn nodes_where(lab: &Lab, test: impl Fn(&lab::Node) -> bool) -> Vec<String> {
    lab.nodes().iter().filter(|node| test(node)).map(|node| node.name().into()).collect()
}

/// Checks that the job's own container in `pod` has printed the address and name of each of `peers`.
fn assert_lists_peers(lab: &Lab, pod: &str, peers: &[Value]) {
    for peer in peers {
        let (ip, name) = (peer["status"]["podIP"].as_str().unwrap(), peer["metadata"]["name"].as_str().unwrap());
        let line = format!("{ip} {name}.hello {name}\n");
        eventually(&format!("{pod} prints {line}"), secs(60), || lab.logs(pod, "main").contains(&line));
    }
}

/// The name of every object in the cluster, apart from Events, which expire by themselves.
fn objects(lab: &Lab) -> BTreeSet<String> {
    let kinds = lab.kubectl(&["api-resources", "--verbs=list", "-o", "name"]).ok();
    let kinds: Vec<_> = kinds.lines().filter(|kind| !kind.starts_with("events")).collect();
    lab.kubectl(&["get", &kinds.join(","), "--all-namespaces", "-o", "name"]).ok().lines().map(Into::into).collect()
}

/// A shell in a checkout, and the steps of the guide that it has yet to run.
struct Reader {
    checkout: PathBuf,
    steps: VecDeque<Step>,
}

/// One `sh` block.
#[derive(Debug)]
struct Step {
    heading: String,
    script: String,
    repeat: bool,
    shown: String,
}

impl Reader {
    fn new(checkout: &Path) -> Self {
        let mut steps = parse(&fs::read_to_string(repo("docs/getting-started.md")).unwrap());
        steps.retain(|step| !NOT_RUN.contains(&step.script.as_str()));
        fs::write(checkout.join("variables"), "").unwrap();
        Self { checkout: checkout.into(), steps }
    }

    /// Runs the next section, which must have this heading.
    fn follow(&mut self, heading: &str) {
        assert!(self.steps[0].heading.ends_with(heading), "the guide goes on with {:?}", self.steps[0]);
        while let Some(step) = self.steps.pop_front_if(|step| step.heading.ends_with(heading)) {
            let mut result = self.attempt(&step);
            let start = Instant::now();
            while step.repeat && result.is_err() && start.elapsed() < secs(180) {
                std::thread::sleep(secs(2));
                result = self.attempt(&step);
            }
            println!("{}{}", step.script, result.unwrap_or_else(|cause| panic!("{}{cause}", step.script)));
        }
    }

    /// Returns what the step printed, if it succeeded and printed each line that the guide shows.
    fn attempt(&self, step: &Step) -> Result<String, String> {
        let output = self.shell(&step.script);
        if !output.success() {
            return Err(format!("ended with {:?}:\n{}", output.code, output.stdout));
        }
        let mut printed: Vec<_> = output.stdout.lines().map(shape).collect();
        for line in step.shown.lines().filter(|line| *line != "…") {
            let found = printed.iter().position(|printed| fits(printed, &shape(line)));
            printed.remove(found.ok_or_else(|| format!("did not print `{line}`, but:\n{}", output.stdout))?);
        }
        Ok(output.stdout)
    }

    /// Runs a script with the variables that earlier ones have set, and with none of this process's.
    fn shell(&self, script: &str) -> Output {
        let script = format!("exec 2>&1; . ./variables; set -a\n{script}\nexport -p >variables");
        let mut command = Command::new("/usr/bin/timeout");
        command.args(["600", "bash", "--norc", "-eo", "pipefail", "-c", &script]).current_dir(&self.checkout);
        command.env_clear().env("PATH", "/usr/bin:/bin").env("HOME", &self.checkout).run()
    }
}

/// Stops the server's thread, for which the test waits even after a failure.
impl Drop for Reader {
    fn drop(&mut self) {
        Command::new(self.checkout.join("target/lab/lab")).arg("down").run();
    }
}

fn parse(markdown: &str) -> VecDeque<Step> {
    let (mut steps, mut heading) = (VecDeque::<Step>::new(), "");
    let mut lines = markdown.lines();
    while let Some(line) = lines.next() {
        assert!(!line.starts_with("    "), "an indented block would not be run: {line}");
        heading = line.strip_prefix("## ").unwrap_or(heading);
        let Some(kind) = line.strip_prefix("```") else { continue };
        let block = lines.by_ref().take_while(|line| *line != "```").flat_map(|line| [line, "\n"]).collect();
        match kind {
            "sh" | "sh repeat" => steps.push_back(Step {
                heading: heading.into(),
                script: block,
                repeat: kind == "sh repeat",
                shown: String::new(),
            }),
            "text" => steps.back_mut().unwrap().shown += &block,
            _ => panic!("a block marked `{kind}` would be neither run nor compared"),
        }
    }
    steps
}

/// Whether a printed line has the words that the guide shows. `…` stands for one word, or at the end for any number.
fn fits(printed: &[String], shown: &[String]) -> bool {
    let open_ended = shown.last().is_some_and(|word| word == "…") && printed.len() > shown.len();
    (open_ended || printed.len() == shown.len()) && printed.iter().zip(shown).all(|(a, b)| a == b || b == "…")
}

/// The words of a line, with `#` for each number and its unit, since addresses, ages and nodes differ between runs.
fn shape(line: &str) -> Vec<String> {
    let mask = |word: &str| {
        let (mut masked, mut in_number) = (String::new(), false);
        for c in word.chars() {
            let continues = in_number && (c.is_alphanumeric() || c == '.');
            in_number = continues || c.is_ascii_digit();
            masked.extend((!continues).then_some(if in_number { '#' } else { c }));
        }
        masked
    };
    line.split_whitespace().map(mask).collect()
}
