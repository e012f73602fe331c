//! Listening on a Unix socket in the file system.

use std::fs::Permissions;
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use anyhow::Context as _;
use tokio::net::{UnixListener, UnixStream};

/// The pause after a connection could not be accepted.
const RETRY: Duration = Duration::from_secs(1);

/// Binds `path`, in place of a socket that an earlier agent left. The folder stays, because pods have it mounted.
pub fn listen(path: &Path, mode: u32) -> anyhow::Result<UnixListener> {
    let bind = || {
        std::fs::create_dir_all(path.parent().unwrap_or(path))?;
        if let Ok(old) = path.symlink_metadata() {
            anyhow::ensure!(old.file_type().is_socket(), "something other than a socket is there");
            anyhow::ensure!(std::os::unix::net::UnixStream::connect(path).is_err(), "another agent is listening there");
            std::fs::remove_file(path)?;
        }
        let listener = UnixListener::bind(path)?;
        std::fs::set_permissions(path, Permissions::from_mode(mode))?;
        Ok(listener)
    };
    bind().with_context(|| format!("cannot listen on {}", path.display()))
}

/// The next connection. Running out of descriptors only delays it.
pub async fn accept(listener: &UnixListener) -> UnixStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(RETRY).await;
            }
        }
    }
}
