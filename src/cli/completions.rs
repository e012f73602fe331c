//! `belay completions`: a script that completes commands and flags.

use std::process::ExitCode;

use clap::CommandFactory;
use clap_complete::Shell;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  belay completions bash >/etc/bash_completion.d/belay
  belay completions zsh >\"${fpath[1]}/_belay\"
  belay completions fish >~/.config/fish/completions/belay.fish")]
pub struct Args {
    /// The shell
    shell: Shell,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    // The generator panics if a write fails, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut super::Cli::command(), "belay", &mut script);
    super::output::print(&String::from_utf8_lossy(&script)).map(|()| ExitCode::SUCCESS)
}
