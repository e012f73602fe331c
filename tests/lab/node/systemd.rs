//! A node on which a real systemd starts containerd and the kubelet, and dpkg installs packages.

use std::fs;
use std::os::unix::fs::symlink;

use super::super::command::tool;
use super::super::{Host, Output, Run, cgroup, eventually, secs, tools};
use super::Node;

/// As much of a distribution's boot and shutdown as units order themselves by.
const TARGETS: [(&str, &str); 7] = [
    ("sysinit", "DefaultDependencies=no\nConflicts=shutdown.target"),
    ("basic", "Requires=sysinit.target\nAfter=sysinit.target"),
    ("network", ""),
    ("network-online", "After=network.target"),
    ("multi-user", "Requires=basic.target\nAfter=basic.target"),
    ("shutdown", "DefaultDependencies=no"),
    ("poweroff", "DefaultDependencies=no\nRequires=shutdown.target\nAfter=shutdown.target"),
];

const NETWORK: &str = "[Unit]\nWants=network.target\nBefore=network.target\n\
                       [Service]\nType=oneshot\nRemainAfterExit=yes\nExecStop=ip link set eth0 down\n";

impl Node {
    /// Runs a shell script where the node's systemd runs, with its `/usr` and `/etc`.
    pub fn systemd_sh(&self, script: &str) -> Output {
        let systemd = self.host().process("systemd").unwrap_or_else(|| panic!("no systemd runs on {}", self.name));
        let namespaces = ["--mount", "--uts", "--ipc", "--net", "--pid", "--cgroup"];
        let target = ["--target", &systemd.pid.to_string()];
        tool("nsenter").args(target).args(namespaces).args(["--", "bash", "-ec", script]).run()
    }

    /// What a service, such as `belay-agent`, has printed in every boot.
    pub fn unit_log(&self, service: &str) -> String {
        self.host().log(service)
    }

    /// Stops every service as a shutdown does, the network among them, and leaves the power on.
    pub fn stop_services(&self) {
        self.systemd_sh("timeout 120 systemctl start --job-mode replace-irreversibly poweroff.target").ok();
    }

    pub(super) fn start_systemd(&self, host: &Host) {
        if !self.disk_path("lib/lab/units").exists() {
            self.write_units();
        }
        let group = cgroup::create_unified(&format!("{}/{}/systemd", self.site.id, self.name));
        let extra = tools::printed_path(&tools::script("tools").arg("systemd").run()).join("usr");
        // A copy, since the checkout may be in a folder that the node has replaced.
        let script = self.dir().join("systemd.sh");
        fs::write(self.site.outside(&script), include_str!("systemd.sh")).unwrap();
        let paths = [script, "node".into(), group, extra, self.site.dir.join("logs")];
        let unshare = ["unshare", "--pid", "--fork", "--mount", "--propagation", "private", "bash"];
        let words: Vec<_> = unshare.into_iter().chain(paths.iter().map(|path| path.to_str().unwrap())).collect();
        host.spawn("systemd", &words);
        eventually("systemd listens", secs(60), || {
            host.path("/run/systemd/private").exists().then_some(()).ok_or_else(|| host.log("systemd"))
        });
    }

    fn write_units(&self) {
        let units = self.disk_path("lib/lab/units");
        let write = |name: &str, text: &str| {
            fs::create_dir_all(units.join(name).parent().unwrap()).unwrap();
            fs::write(units.join(name), text).unwrap();
        };
        for (name, settings) in TARGETS {
            write(&format!("{name}.target"), &format!("[Unit]\nDescription={name}\n{settings}\n"));
        }
        // There is no journal.
        write("service.d/log.conf", &format!("[Service]\nStandardOutput=append:/run/lab/logs/{}-%N.log\n", self.name));
        // These two manage the lab's control groups, which systemd does not see.
        let plain = |after: &str, command: String| {
            format!(
                "[Unit]\nAfter={after}\nStartLimitIntervalSec=0\n[Service]\nEnvironmentFile=/run/lab/plain\n\
                 Environment=PATH={}:/usr/sbin:/usr/bin\nRestart=always\nKillMode=process\n\
                 ExecStart=nsenter --target $PLAIN --mount --cgroup {command}\n",
                tools::bin().display()
            )
        };
        fs::create_dir(units.join("multi-user.target.wants")).unwrap();
        for (name, text) in [
            ("network.service", NETWORK.into()),
            ("containerd.service", plain("network.target", self.containerd_command())),
            ("kubelet.service", plain("containerd.service", self.kubelet_command())),
        ] {
            write(name, &text);
            symlink(format!("../{name}"), units.join("multi-user.target.wants").join(name)).unwrap();
        }
    }
}
