//! `belay inject`: prints a manifest with `belay wait` or `belay run` added.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, anyhow};

use super::group::{BarrierArgs, SelectionArgs, emit, log};
use crate::csi;
use crate::inject::{self, Injection, Method};
use crate::socket::DEFAULT_SOCKET;
use crate::yaml::{self, Limits};

#[derive(clap::Args)]
pub struct Args {
    /// The manifest, in YAML or JSON, with any number of documents; - reads standard input
    #[arg(long, short, value_name = "FILE")]
    filename: PathBuf,
    /// Run the container's command under `belay run`, in place of an init container that waits
    #[arg(long)]
    run: bool,
    /// With --run: the container that runs the job; repeat it if templates differ [default: the first]
    #[arg(long = "container", value_name = "NAME", requires = "run")]
    containers: Vec<String>,
    /// With --run: how often the group starts again after a program's own failure [default: 6]
    #[arg(long, value_name = "N", requires = "run")]
    max_restarts: Option<u32>,
    /// With --run: how long a program may take to end in a restart [default: 10s, or 1s after a lost node]
    #[arg(long, value_name = "DURATION", requires = "run", value_parser = humantime::parse_duration)]
    stop_timeout: Option<Duration>,
    /// Belay's image, for the init container [default: the one that daemonset/ named when this was built]
    #[arg(long, value_name = "IMAGE", env = "BELAY_IMAGE")]
    image: Option<String>,
    /// Where every container finds peers.json, the hostfiles and env
    #[arg(long, value_name = "DIR", default_value = "/etc/peers")]
    out: String,
    #[command(flatten)]
    selection: SelectionArgs,
    #[command(flatten)]
    barrier: BarrierArgs,
    /// How long a pod waits for its group [default: for ever]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let request = args.barrier.request(&args.selection);
    request.validate()?;
    if let Some(plane) = request.planes.iter().find(|plane| !crate::config::is_dns_label(plane)) {
        anyhow::bail!("{plane:?} is not the name of a plane, which has up to 63 lower-case letters, digits and dashes");
    }
    anyhow::ensure!(args.out.starts_with('/'), "--out must be an absolute path, not {:?}", args.out);
    let method = match args.run {
        true => Method::Run { containers: args.containers.clone(), attribute: (csi::CONTENT, csi::PROGRAM) },
        false => Method::Wait {
            image: args.image.clone().or_else(inject::default_image).context("pass --image, with Belay's image")?,
        },
    };
    let injection = Injection {
        method,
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

/// The flags that go on to `belay wait` or `belay run`.
fn flags(args: &Args) -> Vec<String> {
    let request = args.barrier.request(&args.selection);
    let number = |value: Option<u32>| value.map(|value| value.to_string());
    let span = |value: Option<Duration>| value.map(|value| humantime::format_duration(value).to_string());
    let planes = request.planes.into_iter().map(|plane| ("--plane", Some(plane)));
    let others = [
        ("--service", request.service),
        ("--size", number(request.size)),
        ("--rank-label", request.rank_label),
        ("--selector", request.selector),
        ("--min", number(request.min)),
        ("--slots", number(args.selection.slots)),
        ("--timeout", span(args.timeout)),
        ("--max-restarts", number(args.max_restarts)),
        ("--stop-timeout", span(args.stop_timeout)),
    ];
    let pairs = planes.chain(others).filter_map(|(flag, value)| Some([flag.to_owned(), value?]));
    pairs.flatten().chain(request.no_barrier.then(|| "--no-barrier".into())).collect()
}
