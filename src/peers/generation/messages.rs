//! What `belay run` and its agent tell each other. Each call is one report, and ends with one order.

use serde::{Deserialize, Serialize};

use crate::peers::{GroupRequest, Table};

/// The body of `POST /v1/run`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RunRequest {
    /// Which group the pod means.
    pub group: GroupRequest,
    /// How many failures of its programs the group may outlast.
    pub max_restarts: u32,
    /// The state of the caller's program.
    pub report: Report,
}

/// The state of one rank's program.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// The last generation for which it was prepared, or 0 in a new container.
    pub generation: u32,
    /// The digest of that generation's table.
    pub digest: String,
    /// What the program does.
    pub program: Program,
}

/// What a rank's program does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Program {
    /// None of its processes is left, and it has no table to start with.
    #[default]
    Stopped,
    /// It is stopped, and has the table of the generation.
    Prepared,
    /// It runs.
    Running,
    /// It has exited with this code, which is not 0.
    Failed(u8),
    /// It has exited with 0.
    Finished,
}

/// What `belay run` is to do next.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Order {
    /// Take this table, and write its files.
    Prepare {
        /// The generation that is to start.
        generation: u32,
        /// Its members.
        table: Box<Table>,
    },
    /// Start the program, as every rank now does.
    Start {
        /// Why the generation before has ended, if there was one.
        cause: Option<String>,
        /// Whether the group waits for this rank, which would never run again once its container had exited with 0.
        #[serde(default)]
        needed: bool,
    },
    /// Stop what is left of the program.
    #[serde(rename_all = "camelCase")]
    Stop {
        /// Why its generation has ended.
        cause: String,
        /// Whether a peer has vanished with its node, and so has closed no connection.
        #[serde(default)]
        node_lost: bool,
    },
    /// End the container.
    Exit {
        /// Its exit code.
        code: u8,
        /// Why.
        cause: String,
    },
}

impl Program {
    /// Whether it has been started in the report's generation.
    pub fn has_started(self) -> bool {
        !matches!(self, Self::Stopped | Self::Prepared)
    }
}
