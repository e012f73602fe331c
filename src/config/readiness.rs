//! The `readiness` section.

use std::time::Duration;

use serde::Deserialize;

/// A kubelet compares its pods with the API's every 10 s, and sends again what it could not during a partition. So
/// after two such rounds, a container that is no longer ready shows as such.
const SHORTEST_GRACE: Duration = Duration::from_secs(20);

/// How readiness is kept true.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Section")]
pub struct Readiness {
    /// How long the kubelet has to mark a pod Ready again before the agent does.
    pub repair_after: Duration,
}

/// The section as it is written, where any key may be missing or empty.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Section {
    repair_after: Option<Grace>,
}

impl From<Section> for Readiness {
    fn from(section: Section) -> Self {
        Self { repair_after: section.repair_after.map_or(Duration::from_secs(30), |grace| grace.0) }
    }
}

impl Default for Readiness {
    fn default() -> Self {
        Section::default().into()
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Grace(Duration);

impl TryFrom<String> for Grace {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match humantime::parse_duration(text.trim()) {
            Ok(grace) if grace >= SHORTEST_GRACE => Ok(Self(grace)),
            Ok(_) => Err(format!("`{text}` leaves the kubelet too little time; write {SHORTEST_GRACE:?} or more")),
            Err(_) => Err(format!("`{text}` is no duration; write one with its unit, such as 20s or 1m30s")),
        }
    }
}
