//! The FUSE tree of a watchdog: `watchdog`, the device, and `watchdog0/`, its folder in sysfs.

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fuser::{
    BsdFileFlags, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo, IoctlFlags,
    LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyIoctl, ReplyOpen,
    ReplyWrite, Request, TimeOrNow, WriteFlags,
};

use super::WatchdogDevice;
use super::device::ATTRIBUTES;

const ROOT: u64 = 1;
const SYSFS: u64 = 2;
const DEVICE: u64 = 3;
const FIRST_ATTRIBUTE: u64 = 4;

pub struct Files {
    pub watchdog: Arc<WatchdogDevice>,
    pub boot: u64,
}

impl Filesystem for Files {
    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match children(parent.0).into_iter().find(|(_, child)| name == *child) {
            Some((inode, _)) => reply.entry(&cache(inode), &stat(inode), Generation(0)),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&cache(inode.0), &stat(inode.0));
    }

    /// A shell's `>` truncates, which a device ignores.
    fn setattr(
        &self,
        _: &Request,
        inode: INodeNo,
        _: Option<u32>,
        _: Option<u32>,
        _: Option<u32>,
        _: Option<u64>,
        _: Option<TimeOrNow>,
        _: Option<TimeOrNow>,
        _: Option<SystemTime>,
        _: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        reply.attr(&cache(inode.0), &stat(inode.0));
    }

    fn readdir(&self, _: &Request, inode: INodeNo, _: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        for ((child, name), next) in children(inode.0).into_iter().zip(1..).skip(offset as usize) {
            if reply.add(INodeNo(child), next, stat(child).kind, name) {
                break;
            }
        }
        reply.ok();
    }

    fn open(&self, _: &Request, inode: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        match self.watchdog.with(self.boot, |device| if inode.0 == DEVICE { device.open() } else { Ok(()) }) {
            Ok(()) => reply.opened(FileHandle(0), FopenFlags::FOPEN_DIRECT_IO),
            Err(error) => reply.error(error),
        }
    }

    fn read(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let name = inode.0.checked_sub(FIRST_ATTRIBUTE).map(|index| ATTRIBUTES[index as usize]).ok_or(Errno::EINVAL);
        match self.watchdog.with(self.boot, |device| Ok(device.attribute(name?) + "\n")) {
            Ok(text) => reply.data(&text.bytes().skip(offset as usize).take(size as usize).collect::<Vec<_>>()),
            Err(error) => reply.error(error),
        }
    }

    fn write(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        _: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        match self
            .watchdog
            .with(self.boot, |device| (inode.0 == DEVICE).then(|| device.write(data)).ok_or(Errno::EACCES))
        {
            Ok(()) => reply.written(data.len() as u32),
            Err(error) => reply.error(error),
        }
    }

    fn ioctl(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        _: IoctlFlags,
        request: u32,
        input: &[u8],
        _: u32,
        reply: ReplyIoctl,
    ) {
        let is_device = inode.0 == DEVICE;
        match self
            .watchdog
            .with(self.boot, |device| if is_device { device.ioctl(request, input) } else { Err(Errno::ENOTTY) })
        {
            Ok(output) => reply.ioctl(0, &output),
            Err(error) => reply.error(error),
        }
    }

    fn release(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let _ = self.watchdog.with(self.boot, |device| Ok((inode.0 == DEVICE).then(|| device.close())));
        reply.ok();
    }
}

fn children(inode: u64) -> Vec<(u64, &'static str)> {
    match inode {
        ROOT => vec![(DEVICE, "watchdog"), (SYSFS, "watchdog0")],
        SYSFS => (FIRST_ATTRIBUTE..).zip(ATTRIBUTES).collect(),
        _ => Vec::new(),
    }
}

/// The kernel shortens an attribute's size to what it last read, so that must not be remembered.
fn cache(inode: u64) -> Duration {
    Duration::from_secs(if inode < FIRST_ATTRIBUTE { 86400 } else { 0 })
}

fn stat(inode: u64) -> FileAttr {
    let (kind, perm) = match inode {
        ROOT | SYSFS => (FileType::Directory, 0o755),
        DEVICE => (FileType::RegularFile, 0o600),
        _ => (FileType::RegularFile, 0o444),
    };
    let time = SystemTime::UNIX_EPOCH;
    FileAttr {
        ino: INodeNo(inode),
        // As in sysfs. sendfile(2) reads no further than this.
        size: if inode < FIRST_ATTRIBUTE { 0 } else { 4096 },
        blocks: 0,
        atime: time,
        mtime: time,
        ctime: time,
        crtime: time,
        kind,
        perm,
        nlink: 1,
        uid: 0,
        gid: 0,
        rdev: 0,
        blksize: 4096,
        flags: 0,
    }
}
