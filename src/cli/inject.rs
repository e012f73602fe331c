//! `belay inject`: prints a manifest with the `belay wait` init container and its volumes added.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, anyhow};

use super::group::{BarrierArgs, SelectionArgs, emit, log};
use crate::csi;
use crate::inject::{self, Injection};
use crate::socket::DEFAULT_SOCKET;
use crate::yaml::{self, Limits};

#[derive(clap::Args)]
pub struct Args {
    /// The manifest, in YAML or JSON, with any number of documents; - reads standard input
    #[arg(long, short, value_name = "FILE")]
    filename: PathBuf,
    /// Belay's image [default: the one that daemonset/ named when this was built]
    #[arg(long, value_name = "IMAGE", env = "BELAY_IMAGE")]
    image: Option<String>,
    /// Where every container finds peers.json, the hostfiles and env
    #[arg(long, value_name = "DIR", default_value = "/etc/peers")]
    out: String,
    #[command(flatten)]
    selection: SelectionArgs,
    #[command(flatten)]
    barrier: BarrierArgs,
    /// How long the init container waits; 0 is for ever [default: 10m]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.barrier.request(&args.selection).validate()?;
    anyhow::ensure!(args.out.starts_with('/'), "--out must be an absolute path, not {:?}", args.out);
    let injection = Injection {
        image: args.image.clone().or_else(inject::default_image).context("pass --image, with Belay's image")?,
        flags: flags(&args),
        out: args.out,
        driver: csi::DRIVER,
        socket_folder: DEFAULT_SOCKET.rsplit_once('/').unwrap_or_default().0.to_owned(),
    };
    let (name, manifest) = match args.filename == Path::new("-") {
        true => ("standard input".into(), read(std::io::stdin())),
        false => (args.filename.display().to_string(), File::open(&args.filename).map_err(Into::into).and_then(read)),
    };
    let manifest = manifest.with_context(|| format!("cannot read {name}"))?;
    let (manifest, warnings) = injection
        .apply(&manifest)
        .map_err(|error| anyhow!("cannot inject into {name}: {}", yaml::shorten(&format!("{error:#}"))))?;
    warnings.iter().for_each(|warning| log(&format!("warning: {}", yaml::shorten(warning))));
    emit(manifest.strip_suffix('\n').unwrap_or(&manifest))?;
    Ok(ExitCode::SUCCESS)
}

fn read(source: impl Read) -> anyhow::Result<String> {
    Ok(yaml::decode(&yaml::read(source, Limits::MANIFEST)?, Limits::MANIFEST)?)
}

/// The flags that go on to `belay wait`.
fn flags(args: &Args) -> Vec<String> {
    let request = args.barrier.request(&args.selection);
    let number = |value: Option<u32>| value.map(|value| value.to_string());
    let planes = request.planes.into_iter().map(|plane| ("--plane", Some(plane)));
    let others = [
        ("--service", request.service),
        ("--size", number(request.size)),
        ("--rank-label", request.rank_label),
        ("--selector", request.selector),
        ("--min", number(request.min)),
        ("--slots", number(args.selection.slots)),
        ("--timeout", args.timeout.map(|timeout| humantime::format_duration(timeout).to_string())),
    ];
    let pairs = planes.chain(others).filter_map(|(flag, value)| Some([flag.to_owned(), value?]));
    pairs.flatten().chain(request.no_barrier.then(|| "--no-barrier".into())).collect()
}
