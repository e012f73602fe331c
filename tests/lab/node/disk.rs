//! A node's disk, which holds its `/var/lib` and `/var/log`: a filesystem of its own, in memory.

use std::fs::{self, File};
use std::path::PathBuf;

use super::super::Run;
use super::Node;

const SIZE: u64 = 2 << 30;

impl Node {
    /// Makes every write to the disk wait, until [`Node::thaw_disk`] or power-off.
    pub fn hang_disk(&self) {
        self.site.command("fsfreeze").arg("--freeze").arg(self.disk()).run().ok();
    }

    /// Undoes [`Node::hang_disk`], if the disk hangs.
    pub fn thaw_disk(&self) {
        self.site.command("fsfreeze").arg("--unfreeze").arg(self.disk()).run();
    }

    /// Takes all free space, until [`Node::free_disk`].
    pub fn fill_disk(&self) {
        let ballast = File::create(self.disk_path("ballast")).unwrap();
        let (mut size, mut step) = (0, SIZE as i64);
        while step >= 4096 {
            match nix::fcntl::posix_fallocate(&ballast, size, step) {
                Ok(()) => size += step,
                Err(_) => step /= 2,
            }
        }
    }

    /// Undoes [`Node::fill_disk`], if the disk was filled.
    pub fn free_disk(&self) {
        let _ = fs::remove_file(self.disk_path("ballast"));
    }

    /// How this process reaches `lib/…` or `log/…` on the disk, even while the node is off.
    pub fn disk_path(&self, path: &str) -> PathBuf {
        self.site.outside(&self.disk()).join(path)
    }

    pub(super) fn disk(&self) -> PathBuf {
        self.dir().join("disk")
    }

    pub(super) fn create_disk(&self) {
        let image = self.dir().join("disk.img");
        fs::create_dir_all(self.disk_path("")).unwrap();
        File::create(self.site.outside(&image)).unwrap().set_len(SIZE).unwrap();
        self.site.command("mkfs.ext4").args(["-q", "-m0", "-O", "^has_journal"]).arg(&image).run().ok();
        self.site.command("mount").args(["-o", "loop,noatime,noinit_itable"]).arg(image).arg(self.disk()).run().ok();
        for folder in ["lib", "log"] {
            fs::create_dir(self.disk_path(folder)).unwrap();
        }
    }
}
