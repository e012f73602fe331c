//! What a lab's hosts stand on: a folder, control groups, a switch, and the supervisor that removes them all.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};

use super::command::tool;
use super::network::{self, Rule};
use super::{BUSYBOX, Run, Spec, cgroup, pki, tools};

/// The most hosts that a lab can have had, apart from its control plane.
const MAX_HOSTS: u8 = 240;
/// Only this many of the first hosts have a kubelet's token and a route to their pods.
pub const MAX_NODES: u8 = 24;

/// The part of a lab that all its hosts share.
pub struct Site {
    pub spec: Spec,
    /// Unique on this machine. Names the folder and the top control group.
    pub id: String,
    pub dir: PathBuf,
    pub rules: Mutex<Vec<Rule>>,
    supervisor: Mutex<Child>,
    supervisor_pid: u32,
    hosts: AtomicU8,
    reported: AtomicBool,
}

impl Site {
    pub fn new(spec: Spec) -> Self {
        assert!(nix::unistd::geteuid().is_root(), "the lab makes namespaces and mounts, so it must run as root");
        let (_, belay_image) = (tools::bin(), tools::belay_image());
        // Not $TMPDIR: that may be under /run or /var/lib, which a node replaces with its own.
        let dir = tempfile::Builder::new().prefix("belay-lab-").tempdir_in("/tmp").unwrap().keep();
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o700)).unwrap();
        for folder in ["ram", "logs", "images", "witness", "pki"] {
            fs::create_dir(dir.join(folder)).unwrap();
        }
        fs::set_permissions(dir.join("witness"), fs::Permissions::from_mode(0o777)).unwrap();
        let supervisor = start_supervisor(&dir);
        let site = Self {
            spec,
            id: dir.file_name().unwrap().to_str().unwrap().into(),
            dir,
            rules: Mutex::default(),
            supervisor_pid: supervisor.id(),
            supervisor: supervisor.into(),
            hosts: 0.into(),
            reported: false.into(),
        };
        cgroup::create_top(&site.id);
        network::build_switch(&site);
        pki::create(&site.dir.join("pki"));
        // A copy, so that a rebuild cannot change the image under a running lab.
        fs::copy(belay_image, site.dir.join("belay-image.tar")).unwrap();
        site.pack_busybox();
        site
    }

    /// A command that sees the lab's mounts and the switch's links.
    pub fn command(&self, program: &str) -> Command {
        let mut command = tool("nsenter");
        command.args(["--target", &self.supervisor_pid.to_string(), "--mount", "--net", "--", program]);
        command
    }

    /// How this process reaches a path on one of the lab's own mounts.
    pub fn outside(&self, path: &Path) -> PathBuf {
        format!("/proc/{}/root{}", self.supervisor_pid, path.display()).into()
    }

    pub fn kubeconfig(&self, user: &str) -> PathBuf {
        self.dir.join(format!("pki/{user}.kubeconfig"))
    }

    /// The number of a new host, which fixes its addresses.
    pub fn next_index(&self) -> u8 {
        let index = self.hosts.fetch_add(1, Ordering::Relaxed) + 1;
        assert!(index <= MAX_HOSTS, "a lab has addresses for {MAX_HOSTS} hosts");
        index
    }

    pub fn pack_image(&self, tag: &str, root: &Path, entry_point: &[&str]) {
        let archive = self.dir.join(format!("images/{}.tar", tag.replace(['/', ':'], "_")));
        tools::script("pack-image").arg(tag).arg(root).arg(archive).args(entry_point).run().ok();
    }

    pub fn note_reported(&self) {
        self.reported.store(true, Ordering::Relaxed);
    }

    pub fn was_reported(&self) -> bool {
        self.reported.load(Ordering::Relaxed)
    }

    /// Closes the supervisor's input, and waits until it has cleaned up.
    pub fn close(&self) {
        let _ = self.supervisor.lock().unwrap().wait();
    }

    fn pack_busybox(&self) {
        let root = self.dir.join("busybox");
        for folder in ["bin", "tmp"] {
            fs::create_dir_all(root.join(folder)).unwrap();
        }
        fs::set_permissions(root.join("tmp"), fs::Permissions::from_mode(0o1777)).unwrap();
        fs::copy(tools::bin().join("busybox"), root.join("bin/busybox")).unwrap();
        for applet in tool("busybox").arg("--list").run().ok().lines().filter(|applet| *applet != "busybox") {
            symlink("busybox", root.join("bin").join(applet)).unwrap();
        }
        // A first process gets only the signals that it handles, and a pod that ignores SIGTERM takes 30 s to delete.
        let idle = "trap 'exit 0' TERM; sleep 2147483647 & wait";
        let archive = self.dir.join("images/busybox.tar");
        tools::script("pack-image").arg(BUSYBOX).arg(root).arg(archive).args(["--", "sh", "-c", idle]).run().ok();
    }
}

fn start_supervisor(dir: &Path) -> Child {
    let mut child = tool("setsid")
        .args(["unshare", "--mount", "--net", "bash", "-c", include_str!("supervisor.sh"), "supervisor"])
        .arg(dir)
        .current_dir("/")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(fs::File::create(dir.join("logs/supervisor.log")).unwrap())
        .spawn()
        .expect("cannot run setsid");
    let mut line = String::new();
    BufReader::new(child.stdout.take().unwrap()).read_line(&mut line).unwrap();
    let log = || fs::read_to_string(dir.join("logs/supervisor.log")).unwrap_or_default();
    assert_eq!(line, "ready\n", "cannot make namespaces: {}", log());
    child
}
