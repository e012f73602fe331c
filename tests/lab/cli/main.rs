//! The program behind `make demo` and `make lab`.

mod demo;
mod job;
mod playground;
mod scenario;
mod server;

use std::process::ExitCode;

use clap::Parser;

/// A Kubernetes cluster on this machine, for trying Belay.
#[derive(Parser)]
#[command(name = "lab")]
enum Command {
    /// Show Belay's whole job on a cluster of its own, then remove it
    Demo,
    /// Boot the cluster and leave it up
    Up(playground::Options),
    /// Run the cluster until `lab down`
    #[command(hide = true)]
    Serve(playground::Options),
    #[command(flatten)]
    Request(server::Request),
}

fn main() -> ExitCode {
    // The lab panics with a cause that is meant for people.
    std::panic::set_hook(Box::new(|panic| eprintln!("lab: {}", panic.payload_as_str().unwrap_or("failed"))));
    match Command::parse() {
        Command::Demo => demo::run(),
        Command::Up(options) => return playground::up(&options),
        Command::Serve(options) => playground::serve(&options),
        Command::Request(request) => return playground::send(&request),
    }
    ExitCode::SUCCESS
}
