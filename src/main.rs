//! The agent and its client commands.

fn main() -> std::process::ExitCode {
    belay::cli::main()
}
