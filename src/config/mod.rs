//! The config file, parsed and validated once.

mod addressing;
mod encoding;
mod error;
mod fencing;
mod parent;
mod plane;
mod read;
mod readiness;
pub mod reload;
mod tree;
mod validate;
mod values;

use std::io::Read;
use std::marker::PhantomData;
use std::path::Path;

use anyhow::Context;
use ipnet::IpNet;
use serde::Deserialize;

pub(crate) use encoding::utf16;
pub use error::{Invalid, Problem};
pub use fencing::{Budget, FencingConfig, Mode, Profile};
pub use parent::Parent;
pub use plane::{Plane, PlaneMode, Route};
pub use readiness::Readiness;
pub(crate) use validate::is_dns_label;

/// Where the config is unless `--config` says otherwise.
pub const DEFAULT_PATH: &str = "/etc/belay/config.yaml";

/// The largest file that is read, which is also the most that a ConfigMap holds.
const MAX_BYTES: usize = 1 << 20;

/// A valid config.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Config {
    /// Every prefix that pods' primary addresses come from. Their order fixes the derived addresses.
    #[serde(rename = "podCIDRs", deserialize_with = "values::list::<_, values::Subnet, _>")]
    pub pod_cidrs: Vec<IpNet>,
    /// The secondary networks.
    pub planes: Vec<Plane>,
    /// Whether and how nodes fence themselves.
    pub fencing: FencingConfig,
    /// How readiness is kept true.
    pub readiness: Readiness,
}

impl Config {
    /// Reads and validates the file at `path`.
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        Self::parse_file(path, &Self::read(path)?)
    }

    fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read the config {}", path.display()))?;
        Ok(bytes)
    }

    fn parse_file(path: &Path, bytes: &[u8]) -> anyhow::Result<Self> {
        Self::parse(bytes).with_context(|| format!("invalid config {}", path.display()))
    }

    /// Validates the contents of a config file, or of the ConfigMap manifest that holds one. The error is an [`Invalid`].
    pub fn parse(bytes: &[u8]) -> anyhow::Result<Self> {
        Ok(Self::from_bytes(bytes)?)
    }

    fn from_bytes(bytes: &[u8]) -> Result<Self, Invalid> {
        if bytes.len() > MAX_BYTES {
            return Err(Problem::at(1, "the file is over 1 MiB; check that it is Belay's config").into());
        }
        let mut root = tree::Node::parse(&encoding::decode(bytes)?, 0)?;
        if let Some(("ConfigMap", line)) = root.text("kind") {
            let inner = root.entry("data").and_then(|data| data.node.text("config.yaml"));
            let (text, line) =
                inner.ok_or(Problem::at(line, "this ConfigMap has no `config.yaml` under `data`; add it"))?;
            root = tree::Node::parse(text, line.saturating_sub(1))?;
        }
        let config = read::Reader::new(&root).read(PhantomData)?;
        let place = |(key, message): (String, _)| Problem { line: root.line_of(&key), key, message };
        let mut problems: Vec<_> = validate::validate(&config).0.into_iter().take(100).map(place).collect();
        problems.sort_by_key(|problem| problem.line);
        if problems.is_empty() { Ok(config) } else { Err(Invalid(problems)) }
    }

    /// The plane called `name`.
    pub fn plane(&self, name: &str) -> Option<&Plane> {
        self.planes.iter().find(|plane| plane.name == name)
    }

    /// The pod CIDRs in which a pod's offset is counted: the IPv4 ones, if there are any, because they fit any range.
    pub fn offset_cidrs(&self) -> impl Iterator<Item = IpNet> {
        let ipv4 = self.pod_cidrs.iter().any(|cidr| cidr.addr().is_ipv4());
        self.pod_cidrs.iter().copied().filter(move |cidr| cidr.addr().is_ipv4() == ipv4)
    }
}
