//! What a failed test leaves behind to explain itself.

use std::fmt::Write;
use std::fs;

use super::pods::{entries, file_name};
use super::{Lab, repo};

const TAIL: usize = 25;

impl Lab {
    /// Saves every log under `target/lab-logs/TEST`, and prints the state of the cluster and the end of Belay's logs.
    pub fn report(&self) {
        self.site.note_reported();
        let test = std::thread::current().name().unwrap_or("lab").replace("::", ".");
        let dir = repo("target/lab-logs").join(test);
        let _ = fs::remove_dir_all(&dir);
        let _ = fs::create_dir_all(&dir);
        for log in entries(&self.site.dir.join("logs")) {
            let _ = fs::copy(&log, dir.join(file_name(&log)));
        }
        let mut summary = String::new();
        for node in self.nodes() {
            let (name, power) = (node.name(), if node.is_on() { "on" } else { "off" });
            let _ = writeln!(summary, "--- {name} is {power}: {:?}", node.watchdog());
            for pod in entries(&node.disk_path("log/pods")) {
                for container in entries(&pod) {
                    let (pod, container) = (file_name(&pod), file_name(&container));
                    let _ = fs::write(dir.join(format!("{name}-{pod}-{container}.log")), node.logs(pod, container));
                }
            }
            for container in ["agent", "keeper"] {
                let _ = writeln!(summary, "--- {container} on {name}\n{}", tail(&node.belay_logs(container)));
            }
        }
        let kubectl = |args: &str| {
            let output = self.kubectl(&format!("--request-timeout=3s get {args}").split(' ').collect::<Vec<_>>());
            output.stdout + &output.stderr
        };
        if matches!(self.request("GET", "/readyz", None), Ok((200, _))) {
            let events = kubectl("events -A --sort-by=.metadata.creationTimestamp");
            let _ = writeln!(summary, "--- cluster\n{}--- events\n{}", kubectl("nodes,pods -A -o wide"), tail(&events));
            let _ = fs::write(dir.join("events.txt"), events);
            let _ = fs::write(dir.join("objects.yaml"), kubectl("nodes,pods,jobs,leases,endpointslices -A -o yaml"));
        }
        eprintln!("{summary}--- every log is in {}", dir.display());
    }
}

pub fn tail(text: &str) -> String {
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(TAIL)..].join("\n")
}
