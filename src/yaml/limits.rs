//! The limits that bound the time and memory that a file can cost. docs/config.md states them.

/// The most that one kind of file may hold.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The size of the file.
    pub file_mib: usize,
    /// Keys, scalars, lists and maps in all documents, with the copies that anchors, aliases and merge keys make.
    pub nodes: usize,
    /// The size of those nodes when they are printed in block style.
    pub expanded_mib: usize,
    /// Lists and maps inside each other.
    pub depth: usize,
}

impl Limits {
    /// For the config. A ConfigMap holds no more than 1 MiB.
    pub const CONFIG: Self = Self { file_mib: 1, nodes: 500_000, expanded_mib: 32, depth: 32 };

    /// For the input of `belay inject`, which may be a whole chart with its CRDs.
    pub const MANIFEST: Self = Self { file_mib: 16, nodes: 1_000_000, expanded_mib: 32, depth: 200 };

    /// The most containers in a manifest. `belay inject` adds up to a hundred nodes for each one.
    pub const CONTAINERS: usize = 10_000;
}
