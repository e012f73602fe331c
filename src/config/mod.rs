//! The config file, parsed and validated once.

mod addressing;
mod document;
mod error;
mod fencing;
mod fields;
mod lines;
mod parent;
mod plane;
mod pool;
mod racks;
mod readiness;
pub mod reload;
mod seal;
mod validate;
mod values;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Context;
use ipnet::IpNet;
use serde::Deserialize;

use crate::yaml::{self, Limits};
pub(crate) use addressing::overlap;
use document::Document;
pub use error::{Invalid, Problem};
pub use fencing::{Budget, FencingConfig, Mode, Profile};
pub use parent::Parent;
pub use plane::{Addresses, Isolation, Plane, PlaneMode, Route};
pub(crate) use pool::number;
pub use pool::{AddressPool, Pool};
pub use readiness::Readiness;
pub(crate) use validate::is_dns_label;

/// Where the config is unless `--config` says otherwise.
pub const DEFAULT_PATH: &str = "/etc/belay/config.yaml";

/// A valid config.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Config {
    /// Every prefix that pods' primary addresses come from. Their order fixes the derived addresses.
    #[serde(rename = "podCIDRs", deserialize_with = "fields::list::<_, values::Subnet, _>")]
    pub pod_cidrs: Vec<IpNet>,
    /// The secondary networks.
    #[serde(deserialize_with = "fields::list::<_, Plane, _>")]
    pub planes: Vec<Plane>,
    /// Whether and how nodes fence themselves.
    #[serde(deserialize_with = "fields::or_default")]
    pub fencing: FencingConfig,
    /// How readiness is kept true.
    #[serde(deserialize_with = "fields::or_default")]
    pub readiness: Readiness,
}

impl Config {
    /// Reads and validates the file at `path`.
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        Self::parse_file(path, &Self::read(path)?)
    }

    fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
        std::fs::File::open(path)
            .and_then(|file| yaml::read(file, Limits::CONFIG))
            .with_context(|| format!("cannot read the config {}", path.display()))
    }

    fn parse_file(path: &Path, bytes: &[u8]) -> anyhow::Result<Self> {
        Self::parse(bytes).with_context(|| format!("invalid config {}", path.display()))
    }

    /// Validates the contents of a config file, or of the ConfigMap manifest that holds one. The error is an [`Invalid`].
    pub fn parse(bytes: &[u8]) -> anyhow::Result<Self> {
        Ok(Self::from_bytes(bytes)?)
    }

    fn from_bytes(bytes: &[u8]) -> Result<Self, Invalid> {
        let document = Document::of_config(&yaml::decode(bytes, Limits::CONFIG).map_err(Problem::from)?)?;
        let mut config: Self = document.deserialize()?;
        let default = if config.pod_cidrs.is_empty() { Addresses::Claimed } else { Addresses::Derived };
        for plane in config.planes.iter_mut().filter(|plane| plane.mode.is_made()) {
            plane.addresses.get_or_insert(default);
        }
        let locate = |(key, message): (String, String)| Problem::with_key(&key, &message, &document.lines);
        let mut problems: Vec<_> = validate::validate(&config).0.into_iter().map(locate).collect();
        problems.sort_by_key(|problem| problem.line);
        if problems.is_empty() { Ok(config) } else { Err(Invalid(problems)) }
    }

    /// The config of the node with these labels, in which each plane that has `pools` is on that node's.
    pub fn on_node(&self, labels: &BTreeMap<String, String>) -> Self {
        Self { planes: self.planes.iter().map(|plane| plane.on_node(labels)).collect(), ..self.clone() }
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
