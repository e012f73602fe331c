//! Follows the config file while the agent runs.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::Config;

/// How often the file is read. Polling sees every way to replace one: in place, by rename, or by the kubelet's links.
const POLL: Duration = Duration::from_secs(2);
/// How long new contents must stay the same. A file that is being written is empty or short at first, and that may be valid.
const SETTLE: Duration = Duration::from_secs(1);

/// Why the file is not the config in force. `None` while it is.
pub type ConfigError = Option<String>;

/// The file's bytes, or why they cannot be read.
type Contents = Result<Vec<u8>, String>;

/// Sends each valid change of the file to `config`. While the file is broken, `config` stays and `error` says why.
pub async fn follow(path: PathBuf, config: watch::Sender<Arc<Config>>, error: watch::Sender<ConfigError>) {
    let mut reloader = Reloader { path, config, error, handled: None, pending: None };
    loop {
        tokio::time::sleep(if reloader.pending.is_some() { SETTLE } else { POLL }).await;
        let poll = tokio::task::spawn_blocking(move || {
            reloader.poll();
            reloader
        });
        let Ok(returned) = poll.await else { return };
        reloader = returned;
    }
}

struct Reloader {
    path: PathBuf,
    config: watch::Sender<Arc<Config>>,
    error: watch::Sender<ConfigError>,
    /// What was last applied or refused.
    handled: Option<Contents>,
    /// What the last poll found, if that was new.
    pending: Option<Contents>,
}

impl Reloader {
    /// Reads the file, which can block, and acts on contents that two polls in a row have found.
    fn poll(&mut self) {
        let contents = Some(Config::read(&self.path).map_err(|error| format!("{error:#}")));
        let earlier = self.pending.take();
        if contents == self.handled {
            return;
        }
        if contents != earlier {
            self.pending = contents;
        } else if let Some(contents) = contents {
            self.apply(&contents);
            self.handled = Some(contents);
        }
    }

    fn apply(&self, contents: &Contents) {
        let parse = |bytes: Vec<u8>| Config::parse_file(&self.path, &bytes).map_err(|cause| format!("{cause:#}"));
        let error = match contents.clone().and_then(parse) {
            Ok(config) => {
                if **self.config.borrow() != config || self.error.borrow().is_some() {
                    tracing::info!("applied the changed config {}", self.path.display());
                }
                self.config.send_if_modified(|old| *std::mem::replace(old, Arc::new(config)) != **old);
                None
            }
            Err(cause) => {
                tracing::error!("the old config stays: {cause}");
                Some(cause)
            }
        };
        self.error.send_if_modified(|old| std::mem::replace(old, error) != *old);
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::config::Mode;

    const ARMED: &str = "fencing: {mode: taint}";

    fn started(folder: &tempfile::TempDir) -> Reloader {
        let path = folder.path().join("config.yaml");
        fs::write(&path, ARMED).unwrap();
        let config = watch::Sender::new(Arc::new(Config::load(&path).unwrap()));
        Reloader { path, config, error: watch::Sender::new(None), handled: None, pending: None }
    }

    /// Writes each text, and polls once after each. Gives the mode in force.
    fn after(reloader: &mut Reloader, texts: &[&str]) -> Mode {
        for text in texts {
            fs::write(&reloader.path, text).unwrap();
            reloader.poll();
        }
        reloader.config.borrow().fencing.mode
    }

    #[test]
    fn a_change_applies_once_it_has_settled_and_a_half_written_file_never_does() {
        let folder = tempfile::tempdir().unwrap();
        let mut reloader = started(&folder);
        let config = reloader.config.subscribe();
        let commented = "# a comment\nfencing: {mode: taint}";
        assert_eq!(after(&mut reloader, &[ARMED, ARMED, "", ARMED, "", "fencing:", commented, commented]), Mode::Taint);
        assert!(!config.has_changed().unwrap());
        assert_eq!(after(&mut reloader, &["fencing: {mode: annotated}"; 2]), Mode::Annotated);
        assert!(config.has_changed().unwrap());
    }

    #[test]
    fn a_broken_or_missing_file_is_reported_until_it_is_fixed_and_the_old_config_stays() {
        let folder = tempfile::tempdir().unwrap();
        let mut reloader = started(&folder);
        let error = reloader.error.subscribe();
        let says = |words| error.borrow().as_ref().is_some_and(|cause| cause.contains(words));
        assert_eq!(after(&mut reloader, &["fencing: {mdoe: observe}"; 2]), Mode::Taint);
        assert!(says("line 1: fencing.mdoe: unknown key"));
        fs::remove_file(&reloader.path).unwrap();
        (0..2).for_each(|_| reloader.poll());
        assert!(says("cannot read the config"));
        assert_eq!(after(&mut reloader, &[]), Mode::Taint);
        assert_eq!(after(&mut reloader, &[ARMED; 2]), Mode::Taint);
        assert_eq!(*error.borrow(), None);
    }

    #[test]
    fn a_file_that_is_over_a_limit_or_nested_up_to_one_leaves_the_old_config_and_a_short_error() {
        let folder = tempfile::tempdir().unwrap();
        let mut reloader = started(&folder);
        let cases = [
            (format!("a: &a {}\nb: [{}]", "x".repeat(900_000), "*a,".repeat(9000)), "limit of 32 MiB"),
            ("#".repeat(2 << 20), "over 1 MiB"),
            (format!("{}x{}", "{a: ".repeat(32), "}".repeat(32)), "unknown key"),
        ];
        for (text, cause) in cases {
            assert_eq!(after(&mut reloader, &[&text, &text]), Mode::Taint);
            let error = reloader.error.borrow().clone().unwrap();
            assert!(error.contains(cause) && error.len() < 1000, "{error}");
        }
    }
}
