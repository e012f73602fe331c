//! What an AddressClaim stores.

use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::protocol::ids::{BootId, NodeName, Version};

/// Claims are listed in this many buckets. Stored labels depend on it, so it must never change.
pub(super) const BUCKETS: u8 = 64;

/// One version of the object that stands for one address.
#[derive(Clone, Debug, PartialEq)]
pub struct Stored {
    /// The address, from the object's name.
    pub address: IpAddr,
    /// The version.
    pub version: Version,
    /// Its content. If that is damaged, or of a later format, the address counts as held and nobody touches it.
    pub claim: Option<Claim>,
}

/// A member's claim on one address.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Claim {
    /// The format's version. Fields may be added without a new one.
    pub version: u32,
    /// The address.
    pub address: IpAddr,
    /// The plane.
    pub plane: String,
    /// For whom the address is kept.
    pub member: Member,
    /// Of a member's claims in one family, that with the highest serial is the one that its peers know. It is above
    /// those that its writer had seen, and no less than the time in microseconds since 1970.
    pub serial: u64,
    /// The sandbox that may have a NIC with the address.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub holder: Option<Holder>,
    /// When the last holder gave it up, in seconds since 1970. It orders reuse, and proves nothing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub released_at: Option<i64>,
}

/// A rank, whichever pod has it. It names no UID, so it also outlasts an owner that is deleted and made again.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Member {
    /// Its namespace.
    pub namespace: String,
    /// The framework's name. It is `Service` where a label gives the ranks, and `Pod` for a pod that has no rank.
    pub kind: String,
    /// The name of that object.
    pub name: String,
    /// Which of the object's groups it is in, if there are several. For a `Pod`, its UID.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub group: String,
    /// Its task, in a job that has tasks.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub task: String,
    /// Which replica of the task it is in.
    pub replica: u32,
    /// Its index there.
    pub index: u32,
}

/// One sandbox of one pod.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    /// Its node.
    pub node: NodeName,
    /// That node's boot.
    #[serde(rename = "bootID")]
    pub boot: BootId,
    /// The pod's name, in the member's namespace.
    pub pod: String,
    /// The pod's UID.
    pub uid: String,
    /// The ID of its network namespace.
    pub sandbox: String,
}

impl Claim {
    /// The version that this release reads and writes.
    pub const VERSION: u32 = 1;
}

impl Stored {
    /// Who holds it, if anyone does and that can be read.
    pub fn holder(&self) -> Option<&Holder> {
        self.claim.as_ref()?.holder.as_ref()
    }
}

impl Member {
    /// The kind of a pod that holds its claim as itself.
    pub const POD: &str = "Pod";

    /// Whether another pod may take its place.
    pub fn is_lasting(&self) -> bool {
        self.kind != Self::POD
    }

    /// The bucket of all its claims. It first tries the addresses that leave this remainder, so one short list shows
    /// both its own claim and nearly all that are in its way.
    pub fn bucket(&self) -> u8 {
        self.hash()[0].wrapping_add(self.index as u8) % BUCKETS
    }

    /// Where its search for an address starts. Like the bucket, that is one further for each rank of a task, so ranks
    /// that start together do not race each other.
    pub(super) fn seed(&self) -> u128 {
        u128::from_be_bytes(*self.hash().last_chunk().expect("a hash has 32 bytes")).wrapping_add(self.index.into())
    }

    /// Stored labels depend on this, so it must never change.
    fn hash(&self) -> [u8; 32] {
        let Self { namespace, kind, name, group, task, replica, index: _ } = self;
        Sha256::digest(format!("{namespace}\0{kind}\0{name}\0{group}\0{task}\0{replica}")).into()
    }

    /// Such as `StatefulSet default/db`.
    pub fn owner(&self) -> String {
        format!("{} {}/{}", self.kind, self.namespace, self.name)
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.owner())?;
        if !self.is_lasting() {
            return Ok(());
        }
        let replica = if self.replica == 0 { String::new() } else { self.replica.to_string() };
        let within = [&self.group, &self.task, &replica].into_iter().filter(|part| !part.is_empty());
        write!(f, " rank {}{}", within.map(|part| format!("{part}/")).collect::<String>(), self.index)
    }
}
