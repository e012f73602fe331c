//! The `fencing` section.

use std::num::NonZeroU16;
use std::path::PathBuf;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::values;
use crate::protocol::agent::Settings;
pub use crate::protocol::budget::Budget;
use crate::protocol::command::ArmParams;
pub use crate::protocol::node::Mode;
use crate::protocol::time::Timing;

/// Whether and how nodes fence themselves.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct FencingConfig {
    /// Which nodes arm.
    pub mode: Mode,
    /// How long a node may be cut off.
    pub profile: Profile,
    /// The watchdog device, as the host names it.
    pub watchdog: PathBuf,
    /// Load the `softdog` module when the device is missing.
    pub load_softdog: bool,
    /// The UDP port of the keepers' heartbeats.
    pub port: NonZeroU16,
    /// How many nodes may be fenced at their own request at one time.
    #[serde(deserialize_with = "budget")]
    pub budget: Budget,
    /// Request a fence when the kubelet is dead.
    pub on_dead_kubelet: bool,
    /// Request a fence when the container runtime is dead.
    pub on_dead_runtime: bool,
    /// A node that is fenced this many times in a row stays tainted. Zero is no limit.
    pub repeat_limit: u32,
    /// More networks to heartbeat on, beside the Node's own addresses.
    #[serde(deserialize_with = "values::list::<_, values::Subnet, _>")]
    pub networks: Vec<IpNet>,
}

impl Default for FencingConfig {
    fn default() -> Self {
        Self {
            mode: Mode::default(),
            profile: Profile::default(),
            watchdog: "/dev/watchdog".into(),
            load_softdog: false,
            port: NonZeroU16::new(9757).expect("not zero"),
            budget: Budget::Percent(10),
            on_dead_kubelet: false,
            on_dead_runtime: false,
            repeat_limit: 3,
            networks: Vec::new(),
        }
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
            terms: ArmParams { timing, device: self.watchdog.to_string_lossy().into() },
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

/// Reads `3` or `10%`.
fn budget<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Budget, D::Error> {
    let text = String::deserialize(deserializer)?;
    let budget = match text.trim().strip_suffix('%') {
        Some(share) => share.trim().parse().ok().filter(|share| *share <= 100).map(Budget::Percent),
        None => text.trim().parse().ok().map(Budget::Nodes),
    };
    budget.ok_or_else(|| {
        serde::de::Error::custom(format!(
            "`{text}` is no budget; write a number of nodes such as 2, or a share up to 100% such as 10%"
        ))
    })
}
