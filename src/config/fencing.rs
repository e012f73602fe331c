//! The `fencing` section.

use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::values::Subnet;
use super::{fields, seal};
pub use crate::protocol::budget::Budget;
use crate::protocol::command::ArmParams;
pub use crate::protocol::node::Mode;
use crate::protocol::seal::{IsolationAction, SealParams};
use crate::protocol::time::Timing;
use crate::protocol::world::Settings;

/// Whether and how nodes fence themselves.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Section")]
pub struct FencingConfig {
    /// Which nodes arm.
    pub mode: Mode,
    /// How long a node may be cut off.
    pub profile: Profile,
    /// The watchdog device, as the host names it.
    pub watchdog: PathBuf,
    /// The kernel module to load when the device is missing.
    pub watchdog_module: Option<String>,
    /// What a cut-off node does, where it has the choice.
    pub on_isolation: IsolationAction,
    /// How it seals itself.
    pub seal: SealParams,
    /// The UDP port of the keepers' heartbeats.
    pub port: NonZeroU16,
    /// How many nodes may be fenced at their own request at one time.
    pub budget: Budget,
    /// Request a fence when the kubelet is dead.
    pub on_dead_kubelet: bool,
    /// Request a fence when the container runtime is dead.
    pub on_dead_runtime: bool,
    /// A node that goes down armed this many times in a row stays unarmed, and keeps any taint. Zero is no limit.
    pub repeat_limit: u32,
    /// More networks to heartbeat on, beside the Node's own addresses.
    pub networks: Vec<IpNet>,
}

impl Default for FencingConfig {
    fn default() -> Self {
        Section::default().into()
    }
}

impl FencingConfig {
    /// As the protocol takes it.
    pub fn settings(&self) -> Settings {
        let timing = match self.profile {
            Profile::Fast => Timing::FAST,
            Profile::Default => Timing::DEFAULT,
            Profile::Patient => Timing::PATIENT,
        };
        Settings {
            mode: self.mode,
            port: self.port.get(),
            params: ArmParams { timing, device: self.watchdog.to_string_lossy().into() },
            seal: (self.on_isolation == IsolationAction::Seal).then(|| self.seal.clone()),
            budget: self.budget,
            on_dead_kubelet: self.on_dead_kubelet,
            on_dead_runtime: self.on_dead_runtime,
            repeat_limit: self.repeat_limit,
        }
    }
}

/// How long a node may be cut off.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Profile {
    /// A permit of 3 s.
    Fast,
    /// A permit of 20 s.
    #[default]
    Default,
    /// A permit of 60 s.
    Patient,
}

/// The section as it is written, where any key may be missing or empty.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Section {
    mode: Option<Mode>,
    profile: Option<Profile>,
    watchdog: Option<PathBuf>,
    load_softdog: Option<bool>,
    watchdog_module: Option<Module>,
    on_isolation: Option<IsolationAction>,
    seal_limit: Option<seal::Limit>,
    #[serde(deserialize_with = "fields::list::<_, seal::Entry, _>")]
    seal_allows: Vec<seal::Entry>,
    port: Option<Port>,
    budget: Option<NodesOrPercent>,
    on_dead_kubelet: Option<bool>,
    on_dead_runtime: Option<bool>,
    repeat_limit: Option<Count>,
    #[serde(deserialize_with = "fields::list::<_, Subnet, _>")]
    networks: Vec<IpNet>,
}

impl From<Section> for FencingConfig {
    fn from(section: Section) -> Self {
        let softdog = (section.load_softdog == Some(true)).then(|| "softdog".into());
        Self {
            mode: section.mode.unwrap_or_default(),
            profile: section.profile.unwrap_or_default(),
            watchdog: section.watchdog.unwrap_or_else(|| "/dev/watchdog".into()),
            watchdog_module: section.watchdog_module.map(|module| module.0).or(softdog),
            on_isolation: section.on_isolation.unwrap_or_default(),
            seal: SealParams {
                limit: section.seal_limit.map_or(Duration::from_secs(600), |limit| limit.0),
                allows: section.seal_allows.into_iter().flat_map(|entry| entry.0).collect(),
            },
            port: section.port.map_or(NonZeroU16::new(9757).expect("not zero"), |port| port.0),
            budget: section.budget.map_or(Budget::DEFAULT, |budget| budget.0),
            on_dead_kubelet: section.on_dead_kubelet.unwrap_or(false),
            on_dead_runtime: section.on_dead_runtime.unwrap_or(false),
            repeat_limit: section.repeat_limit.map_or(3, |count| count.0),
            networks: section.networks,
        }
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Port(NonZeroU16);

impl TryFrom<String> for Port {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let port = text.trim().parse().map(Self);
        port.map_err(|_| format!("`{text}` is no port; write a number above 0 and up to 65535"))
    }
}

/// A name that `modprobe` cannot take for an option or a path.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Module(String);

impl TryFrom<String> for Module {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let name = text.trim();
        let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | '-'));
        match plain && name.starts_with(|c: char| c.is_ascii_alphanumeric()) {
            true => Ok(Self(name.into())),
            false => Err(format!("`{text}` is no module's name; write one such as iTCO_wdt, with no options")),
        }
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Count(u32);

impl TryFrom<String> for Count {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.trim().parse().map(Self).map_err(|_| format!("`{text}` is no count; write a whole number such as 3"))
    }
}

/// A budget, written as `3` or `10%`.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct NodesOrPercent(Budget);

impl TryFrom<String> for NodesOrPercent {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse().map(Self)
    }
}
