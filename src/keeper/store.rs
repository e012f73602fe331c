//! What a keeper leaves in `/run` for its successor.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::protocol::command::WatchdogState;
use crate::protocol::control::Setup;
use crate::protocol::ids::BootId;
use crate::protocol::keeper::Saved;
use crate::protocol::time::Time;

const FORMAT: u32 = 1;

pub struct Store {
    path: PathBuf,
    boot: BootId,
    /// The start of the permit, eight bytes that are rewritten in place, which needs no free space.
    permit: File,
}

#[derive(Serialize, Deserialize)]
struct State {
    version: u32,
    boot: BootId,
    setup: Setup,
    keeper: Saved,
}

impl Store {
    pub fn open(dir: &Path, boot: BootId) -> io::Result<Self> {
        let permit = private().read(true).truncate(false).open(dir.join("permit"))?;
        Ok(Self { path: dir.join("state.json"), boot, permit })
    }

    /// What the last keeper of this boot saved. With anything else in the folder, it starts empty.
    pub fn load(&self) -> io::Result<(Setup, Saved)> {
        let state = match std::fs::read(&self.path) {
            Ok(bytes) => serde_json::from_slice::<State>(&bytes).map(Some).map_err(io::Error::from),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        };
        match state {
            Ok(Some(mut state)) if state.version == FORMAT && state.boot == self.boot => {
                let mut bytes = [0; 8];
                let permit_start =
                    self.permit.read_exact_at(&mut bytes, 0).ok().map(|()| Time(u64::from_be_bytes(bytes)));
                state.keeper.permit_start =
                    state.keeper.permit_start.max(permit_start.filter(|permit_start| permit_start.0 > 0));
                Ok((state.setup, state.keeper))
            }
            other => {
                // A time from another boot would be a permit that nobody gave.
                self.save_permit_start(Time(0))?;
                other.map(|_| Default::default())
            }
        }
    }

    pub fn save(&self, setup: &Setup, keeper: Saved) -> io::Result<()> {
        let idle = matches!(keeper.watchdog.state, WatchdogState::Idle | WatchdogState::Stopping);
        let state = State { version: FORMAT, boot: self.boot.clone(), setup: setup.clone(), keeper };
        let draft = self.path.with_extension("new");
        let result = private().truncate(true).open(&draft).and_then(|mut file| {
            file.write_all(&serde_json::to_vec(&state)?)?;
            std::fs::rename(&draft, &self.path)
        });
        // A stale `Armed` would make a successor reset a node that has disarmed.
        if result.is_err() && idle {
            let _ = std::fs::remove_file(&self.path);
        }
        result
    }

    pub fn save_permit_start(&self, permit_start: Time) -> io::Result<()> {
        self.permit.write_all_at(&permit_start.0.to_be_bytes(), 0)
    }
}

fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.create(true).write(true).mode(0o600);
    options
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As format 1 was released. A later keeper must read it, or a restart in a rollout resets the node.
    const ARMED: &str = r#"{"version":1,"boot":"b1","setup":{"port":9757,"keys":[],"cluster":"c1"},"keeper":{
        "identity":{"ward":{"name":"n1","boot":"b1"},"uid":"u1"},
        "dog":{"duty":"Armed","device":"/dev/watchdog","timing":{"permitMs":3000,"watchdogMs":1000,"heartbeatMs":100},
               "terms":{"device":"/dev/watchdog","timing":{"permitMs":3000,"watchdogMs":1000,"heartbeatMs":100}}},
        "sets":[[{"name":"n2","uid":"u2","addresses":["10.0.0.2:9757"]}]],"basis":5}}"#;

    fn folder() -> tempfile::TempDir {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("state.json"), ARMED).unwrap();
        std::fs::write(dir.path().join("permit"), 9u64.to_be_bytes()).unwrap();
        dir
    }

    #[test]
    fn a_successor_gets_the_watchdog_state_and_the_newest_permit() {
        let dir = folder();
        let (setup, saved) = Store::open(dir.path(), "b1".into()).unwrap().load().unwrap();
        assert_eq!(
            (setup.port, saved.watchdog.state, saved.permit_start, saved.sets.len()),
            (9757, WatchdogState::Armed, Some(Time(9)), 1)
        );
        assert_eq!(setup.cluster.as_deref(), Some("c1"));
    }

    #[test]
    fn nothing_of_another_boot_is_taken_over() {
        let dir = folder();
        let store = Store::open(dir.path(), "b2".into()).unwrap();
        assert_eq!(store.load().unwrap(), Default::default());
        store.save(&Setup::default(), Saved::default()).unwrap();
        assert_eq!(store.load().unwrap().1.permit_start, None);
    }
}
