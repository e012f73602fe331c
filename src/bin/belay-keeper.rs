//! The process that holds the permit and the watchdog.

fn main() -> std::process::ExitCode {
    belay::keeper::main()
}
