//! What the lab needs from `scripts/`: programs and the Belay image. Each is made once in a process.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::{Output, Run};

/// A path in the checkout, such as `examples/job.yaml`.
pub fn repo(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("the lab is in tests/lab").join(path)
}

/// The folder with Kubernetes, etcd, containerd and, under `cni`, the CNI plugins.
pub fn bin() -> &'static Path {
    static BIN: LazyLock<Output> = LazyLock::new(|| script("tools").arg("lab").run());
    printed_path(&BIN)
}

/// The folder with a guest's `kernel`, its `lib/modules`, `qemu`, and the name of the `accelerator` that works.
pub fn guest() -> &'static Path {
    static GUEST: LazyLock<Output> = LazyLock::new(|| script("tools").arg("guest").run());
    printed_path(&GUEST)
}

/// The archive of the Belay image, rebuilt if the source has changed.
pub fn belay_image() -> &'static Path {
    static IMAGE: LazyLock<Output> = LazyLock::new(|| script("image").run());
    printed_path(&IMAGE)
}

/// `belay` or `belay-keeper`, as the image holds it.
pub fn static_binary(name: &str) -> PathBuf {
    belay_image().with_extension("").join(name)
}

/// Gets what `scripts/tools` calls `job`, such as `helm`, and returns its path.
pub fn fetch(job: &str) -> PathBuf {
    printed_path(&script("tools").arg(job).run()).into()
}

/// A script of this project, with the user's environment. Outside make, which sets `PROFILE`, it builds for `dev`.
pub fn script(name: &str) -> Command {
    let mut command = Command::new(repo("scripts").join(name));
    command.env("PROFILE", std::env::var("PROFILE").as_deref().unwrap_or("dev"));
    // Build scripts watch the variables that cargo sets for a test, so passing them on would rebuild dependencies.
    let from_cargo = ["CARGO_PKG_", "CARGO_MANIFEST_", "CARGO_BIN_", "CARGO_CRATE_", "CARGO_PRIMARY_", "OUT_DIR"];
    for (key, _) in std::env::vars_os() {
        if from_cargo.iter().any(|prefix| key.to_string_lossy().starts_with(prefix)) {
            command.env_remove(key);
        }
    }
    command
}

/// The path that a script printed. If it failed, each test that needs it says why.
pub fn printed_path(output: &Output) -> &Path {
    assert!(output.success(), "{} failed:\n{}", output.command, output.stderr);
    Path::new(output.stdout.trim_end())
}
