//! Mounts the socket's folder where the kubelet asks. The kernel holds all the state, so an agent restart loses none.

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use tonic::Status;

use super::DRIVER;
use super::messages::Publish;

#[derive(Clone, Debug)]
pub struct Volumes {
    kubelet: PathBuf,
    source: PathBuf,
}

impl Volumes {
    pub fn new(kubelet: &Path, socket: &Path) -> Self {
        Self { kubelet: kubelet.to_owned(), source: socket.parent().unwrap_or(socket).to_owned() }
    }

    /// Safe to repeat.
    pub fn publish(&self, request: &Publish) -> Result<(), Status> {
        // A pod that could write there could replace the socket for every pod of the node. A read-only flag that is
        // set here would not propagate out of the agent's container, so the kubelet has to set it.
        if !request.readonly {
            return Err(Status::invalid_argument(format!("a {DRIVER} volume must have readOnly: true")));
        }
        let target = self.target(&request.target_path)?;
        let bind = || {
            std::fs::create_dir_all(&target)?;
            let (source, there) = (self.source.metadata()?, target.metadata()?);
            if (source.dev(), source.ino()) != (there.dev(), there.ino()) {
                mount(Some(&self.source), &target, None::<&str>, MsFlags::MS_BIND, None::<&str>)?;
            }
            io::Result::Ok(())
        };
        bind().map_err(|error| Status::internal(format!("cannot mount {}: {error}", target.display())))
    }

    /// Safe to repeat.
    pub fn unpublish(&self, target_path: &str) -> Result<(), Status> {
        let target = self.target(target_path)?;
        let unbind = || loop {
            match umount2(&target, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW) {
                Ok(()) => {}
                Err(Errno::EINVAL) => return std::fs::remove_dir(&target),
                Err(error) => return Err(error.into()),
            }
        };
        match unbind() {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(Status::internal(format!("cannot unmount {}: {error}", target.display())))
            }
            _ => Ok(()),
        }
    }

    /// The kubelet's path as the agent sees it, wherever the root folder is on the node. No other place is touched.
    fn target(&self, path: &str) -> Result<PathBuf, Status> {
        match path.rsplit('/').collect::<Vec<_>>()[..] {
            ["mount", volume, "kubernetes.io~csi", "volumes", pod, "pods", ..]
                if [volume, pod].iter().all(|name| !name.is_empty() && !name.starts_with('.')) =>
            {
                Ok(self.kubelet.join(format!("pods/{pod}/volumes/kubernetes.io~csi/{volume}/mount")))
            }
            _ => Err(Status::invalid_argument(format!("{path:?} is not where a kubelet keeps a pod's CSI volume"))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATH: &str = "/var/lib/k0s/kubelet/pods/1-2/volumes/kubernetes.io~csi/belay/mount";

    fn volumes(kubelet: &Path) -> Volumes {
        Volumes::new(kubelet, &kubelet.join("run/belay.sock"))
    }

    #[test]
    fn a_target_is_found_under_the_agents_own_view_of_the_root_folder_and_nowhere_else() {
        let volumes = volumes(Path::new("/kubelet"));
        assert_eq!(volumes.target(PATH).unwrap(), Path::new("/kubelet/pods/1-2/volumes/kubernetes.io~csi/belay/mount"));
        for path in ["", "/etc", &PATH.replace("1-2", ".."), &PATH.replace("belay", ""), &format!("{PATH}/..")] {
            assert_eq!(volumes.target(path).unwrap_err().code(), tonic::Code::InvalidArgument, "{path}");
        }
    }

    #[test]
    fn a_writable_volume_is_refused_and_one_that_was_never_there_is_gone() {
        let kubelet = tempfile::tempdir().unwrap();
        let refusal = volumes(kubelet.path()).publish(&Publish { target_path: PATH.into(), readonly: false });
        assert!(refusal.unwrap_err().message().contains("readOnly: true"));
        volumes(kubelet.path()).unpublish(PATH).unwrap();
        assert_eq!(kubelet.path().read_dir().unwrap().count(), 0);
    }
}
