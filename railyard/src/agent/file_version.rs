//! Telling whether a file has changed, from its metadata alone.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;

/// A file's inode and the time of its last change, since a new file may get the same inode; none for a missing file.
pub type FileVersion = Option<(u64, i64, i64)>;

pub fn file_version(metadata: io::Result<Metadata>) -> FileVersion {
    let file = metadata.ok()?;
    Some((file.ino(), file.ctime(), file.ctime_nsec()))
}
