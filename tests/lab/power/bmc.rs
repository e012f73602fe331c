//! A node's BMC: OpenIPMI's `ipmi_sim` on a host of its own, wired to the node's power.

use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use nix::sys::socket::{Shutdown, shutdown};

use crate::site::Site;
use crate::{Host, Node, Process, Signal, eventually, secs};

/// The user and the password that every BMC takes.
pub const BMC_LOGIN: (&str, &str) = ("fencer", "lab-password");
/// How the names of the BMCs' hosts begin.
pub const BMC_PREFIX: &str = "bmc-";

const PORT: u16 = 623;
/// A controller at the BMC's usual address, 0x20, that supports every kind of command.
const EMULATION: &str = "mc_setbmc 0x20\nmc_add 0x20 0 no-device-sdrs 1 1 0 0xff 0 0\nmc_enable 0x20\n";

/// It speaks IPMI on UDP port 623. No cut or block applies to it, and it runs whatever its node does.
pub struct Bmc {
    host: Arc<Host>,
    chassis: Arc<Chassis>,
    /// On the host's loopback. The simulator runs a script for each command, which passes it on to here.
    wire: TcpListener,
}

/// What a BMC was told to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PowerCommand {
    /// Switch the node off.
    Off,
    /// Switch it on.
    On,
}

struct Chassis {
    node: Arc<Node>,
    broken: AtomicBool,
    commands: Mutex<Vec<PowerCommand>>,
}

impl Bmc {
    /// `programs` is the folder from `scripts/tools power`.
    pub(super) fn start(site: &Site, host: Arc<Host>, node: Arc<Node>, programs: &Path) -> Self {
        let wire = host.in_network(|| TcpListener::bind("127.0.0.1:0")).unwrap();
        let chassis = Arc::new(Chassis { node, broken: false.into(), commands: Mutex::default() });
        let (listener, served) = (wire.try_clone().unwrap(), chassis.clone());
        std::thread::spawn(move || listener.incoming().map_while(Result::ok).for_each(|call| _ = served.answer(call)));

        let dir = site.dir.join(host.name());
        fs::create_dir(&dir).unwrap();
        fs::write(dir.join("chassis.sh"), include_str!("chassis.sh")).unwrap();
        fs::write(dir.join("emulation"), EMULATION).unwrap();
        fs::write(dir.join("lan.conf"), lan_config(&host, &dir, wire.local_addr().unwrap().port())).unwrap();
        let (programs, dir) = (programs.display(), dir.display());
        let line = format!("{programs}/bin/ipmi_sim -n -p -c {dir}/lan.conf -f {dir}/emulation -s {dir}");
        host.spawn("ipmi_sim", &Vec::from_iter(line.split(' ')));
        eventually("the BMC listens", secs(30), || {
            host.network_file("udp")
                .contains(&format!(":{PORT:04X} "))
                .then_some(())
                .ok_or_else(|| host.log("ipmi_sim"))
        });
        Self { host, chassis, wire }
    }

    /// Its address, which serves as the node's `fencing/id`.
    pub fn ip(&self) -> Ipv4Addr {
        self.host.ip()
    }

    /// The power commands that it has received in this turn, whether or not it obeyed them.
    pub fn commands(&self) -> Vec<PowerCommand> {
        self.chassis.commands.lock().unwrap().clone()
    }

    /// Makes it answer each power command with an error, until [`Bmc::mend`]. It still reports the power's state.
    pub fn fail(&self) {
        self.chassis.broken.store(true, Ordering::Relaxed);
    }

    /// Makes it answer nothing, until [`Bmc::mend`].
    pub fn hang(&self) {
        self.simulator().signal(Signal::SIGSTOP);
    }

    /// Undoes [`Bmc::fail`] and [`Bmc::hang`].
    pub fn mend(&self) {
        self.chassis.broken.store(false, Ordering::Relaxed);
        self.simulator().signal(Signal::SIGCONT);
    }

    pub(crate) fn restore(&self) {
        self.mend();
        self.chassis.commands.lock().unwrap().clear();
    }

    fn simulator(&self) -> Process {
        self.host.process("ipmi_sim").unwrap_or_else(|| panic!("ipmi_sim has ended: {}", self.host.log("ipmi_sim")))
    }
}

impl Drop for Bmc {
    fn drop(&mut self) {
        // This ends the thread that accepts calls.
        let _ = shutdown(self.wire.as_raw_fd(), Shutdown::Both);
    }
}

impl Chassis {
    /// An empty answer is an error.
    fn answer(&self, mut call: TcpStream) -> io::Result<()> {
        let mut line = String::new();
        BufReader::new(&call).read_line(&mut line)?;
        let command = match line.trim() {
            "get power" => return writeln!(call, "power:{}", u8::from(self.node.is_on())),
            "set power 0" => PowerCommand::Off,
            "set power 1" => PowerCommand::On,
            _ => return Ok(()),
        };
        self.commands.lock().unwrap().push(command);
        if self.broken.load(Ordering::Relaxed) {
            return Ok(());
        }
        // As a real one does, it answers first. A client that had to wait would send the command again.
        let node = self.node.clone();
        std::thread::spawn(move || match command {
            PowerCommand::Off => node.crash(),
            PowerCommand::On if !node.is_on() => node.boot(),
            PowerCommand::On => {}
        });
        writeln!(call, "done")
    }
}

fn lan_config(host: &Host, dir: &Path, wire_port: u16) -> String {
    let (name, ip, dir, (user, password)) = (host.name(), host.ip(), dir.display(), BMC_LOGIN);
    format!(
        r#"name "{name}"
set_working_mc 0x20
startlan 1
addr {ip} {PORT}
priv_limit admin
allowed_auths_admin md5
guid {:032x}
endlan
chassis_control "bash {dir}/chassis.sh {wire_port}"
user 2 true "{user}" "{password}" admin 30 md5
"#,
        ip.to_bits()
    )
}
