//! A small real file system that can fill up or turn read-only.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use nix::mount::{MntFlags, MsFlags, mount, umount2};

/// What can be wrong with a disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskFault {
    /// No file can grow.
    Full,
    /// No file can be made.
    OutOfInodes,
    /// Nothing can change.
    ReadOnly,
}

/// A tmpfs that is mounted for as long as it lives.
#[derive(Debug)]
pub struct Disk(PathBuf);

impl Disk {
    /// Mounts one on this directory, which is made if need be.
    pub fn at(directory: &Path) -> Self {
        fs::create_dir_all(directory).unwrap();
        mount(
            Some("disk"),
            directory,
            Some("tmpfs"),
            MsFlags::empty(),
            Some("size=128k,nr_inodes=48"),
        )
        .unwrap();
        Self(directory.to_owned())
    }

    /// Lets the fault last until [`Disk::repair`].
    pub fn suffer(&self, fault: DiskFault) {
        let filler = self.0.join("filler");
        let failure = match fault {
            DiskFault::ReadOnly => return self.remount(MsFlags::MS_RDONLY),
            DiskFault::Full => {
                io::copy(&mut io::repeat(0), &mut File::create(filler).unwrap()).err()
            }
            DiskFault::OutOfInodes => (0..)
                .find_map(|number| File::create(filler.with_extension(number.to_string())).err()),
        };
        assert_eq!(failure.unwrap().kind(), ErrorKind::StorageFull);
    }

    /// Ends every fault.
    pub fn repair(&self) {
        self.remount(MsFlags::empty());
        let files = fs::read_dir(&self.0)
            .unwrap()
            .map(|file| file.unwrap().path());
        files
            .filter(|file| file.file_stem().unwrap() == "filler")
            .for_each(|file| fs::remove_file(file).unwrap());
    }

    fn remount(&self, flags: MsFlags) {
        mount(
            None::<&str>,
            &self.0,
            None::<&str>,
            MsFlags::MS_REMOUNT | flags,
            None::<&str>,
        )
        .unwrap();
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        _ = umount2(&self.0, MntFlags::MNT_DETACH);
    }
}

/// Keeps the first half of a file.
pub fn cut_short(file: &Path) {
    let whole = fs::read(file).unwrap();
    fs::write(file, &whole[..whole.len() / 2]).unwrap();
}
