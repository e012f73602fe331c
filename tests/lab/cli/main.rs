//! The program behind `make demo` and `make lab`.

mod demo;
mod playground;
mod story;

use std::process::ExitCode;

use clap::Parser;

/// A Kubernetes cluster on this machine, with Belay installed.
#[derive(Parser)]
#[command(name = "lab")]
enum Command {
    /// Show Belay's whole job on a cluster of its own, then remove it
    Demo,
    /// Boot the cluster and leave it up
    Up,
    /// Own the cluster until told to go down
    #[command(hide = true)]
    Serve,
    #[command(flatten)]
    Ask(playground::Request),
}

fn main() -> ExitCode {
    // The lab panics with a cause that is meant for people.
    std::panic::set_hook(Box::new(|panic| eprintln!("lab: {}", panic.payload_as_str().unwrap_or("failed"))));
    match Command::parse() {
        Command::Demo => demo::run(),
        Command::Up => return playground::up(),
        Command::Serve => playground::serve(),
        Command::Ask(request) => return playground::ask(&request),
    }
    ExitCode::SUCCESS
}
