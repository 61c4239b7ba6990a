//! Putting a file in place so that no plugin ever sees half of it.

use std::fmt::{self, Display};
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::Value;

pub const EXECUTABLE_MODE: u32 = 0o755;
pub const PUBLIC_MODE: u32 = 0o644;
const PRIVATE_MODE: u32 = 0o600;
/// Executables are read in chunks, because together they are larger than the rest of the agent's memory.
pub(super) const CHUNK_BYTES: usize = 64 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FileAction {
    Created,
    Replaced,
    Restored,
    Removed,
    Unchanged,
}

impl Display for FileAction {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// One path, and what installing does to it.
#[derive(Serialize)]
pub struct Step {
    pub path: PathBuf,
    pub action: FileAction,
    #[serde(skip)]
    content: Content,
    /// Whether a file that the step replaces is kept as `NAME.upstream`.
    #[serde(skip)]
    pub(super) keeps_original: bool,
}

impl Step {
    pub fn plan(path: PathBuf, content: Content) -> Self {
        let exists = path.symlink_metadata().is_ok();
        let action = match content {
            Content::Original if original_of(&path).exists() => FileAction::Restored,
            Content::Original | Content::Nothing | Content::NoEmptyDirectory => {
                if exists {
                    FileAction::Removed
                } else {
                    FileAction::Unchanged
                }
            }
            _ if !exists => FileAction::Created,
            _ if content.is_at(&path) => FileAction::Unchanged,
            _ => FileAction::Replaced,
        };
        Self {
            path,
            action,
            content,
            keeps_original: false,
        }
    }

    pub fn apply(&self) -> Result<()> {
        if self.action == FileAction::Unchanged {
            return Ok(());
        }
        let remedy = || {
            format!(
                "cannot write {:?}: run as root, on a disk that is not full or read-only",
                self.path
            )
        };
        if self.keeps_original {
            keep_original(&self.path).with_context(remedy)?;
        }
        self.content.put_at(&self.path).with_context(remedy)
    }
}

/// What a path is to hold.
pub enum Content {
    /// A copy of this file.
    Executable(PathBuf),
    /// Readable by root alone.
    Private(Vec<u8>),
    /// A symbolic link.
    Link(PathBuf),
    Directory,
    /// The file that was kept as `NAME.upstream`, or else nothing.
    Original,
    Nothing,
    /// A directory is removed if it is empty when the step is applied.
    NoEmptyDirectory,
}

impl Content {
    fn is_at(&self, path: &Path) -> bool {
        let has_mode = |mode: u32| {
            let is_own =
                |file: Metadata| file.is_file() && file.nlink() == 1 && file.mode() & 0o777 == mode;
            path.symlink_metadata().is_ok_and(is_own)
        };
        match self {
            Self::Executable(source) => {
                has_mode(EXECUTABLE_MODE) && have_same_bytes(source, path).unwrap_or(false)
            }
            Self::Private(bytes) => {
                has_mode(PRIVATE_MODE) && fs::read(path).is_ok_and(|found| found == *bytes)
            }
            Self::Link(target) => fs::read_link(path).is_ok_and(|found| found == *target),
            Self::Directory => path.is_dir(),
            Self::Original | Self::Nothing | Self::NoEmptyDirectory => false,
        }
    }

    fn put_at(&self, path: &Path) -> io::Result<()> {
        let directory = path.with_file_name("");
        fs::create_dir_all(&directory)?;
        match self {
            Self::Executable(source) => {
                replace(path, File::open(source)?, EXECUTABLE_MODE, Flush::ToDisk)?
            }
            Self::Private(bytes) => replace(path, bytes.as_slice(), PRIVATE_MODE, Flush::ToDisk)?,
            Self::Link(target) => {
                tempfile::Builder::new()
                    .make_in(&directory, |draft| symlink(target, draft))?
                    .persist(path)?;
            }
            Self::Directory => fs::create_dir_all(path)?,
            Self::Original if original_of(path).exists() => fs::rename(original_of(path), path)?,
            Self::Nothing if path.symlink_metadata()?.is_dir() => fs::remove_dir_all(path)?,
            Self::Original | Self::Nothing => fs::remove_file(path)?,
            Self::NoEmptyDirectory => _ = fs::remove_dir(path),
        }
        File::open(directory)?.sync_all()
    }
}

fn have_same_bytes(one: &Path, other: &Path) -> io::Result<bool> {
    let next_chunk = |file: &File| {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        file.take(CHUNK_BYTES as u64)
            .read_to_end(&mut chunk)
            .map(|_| chunk)
    };
    let (one, other) = (File::open(one)?, File::open(other)?);
    loop {
        let chunk = next_chunk(&one)?;
        if chunk != next_chunk(&other)? {
            return Ok(false);
        }
        if chunk.is_empty() {
            return Ok(true);
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Flush {
    ToDisk,
    No,
}

/// Replaces a file that a runtime or Multus may read at any moment, unless the file has this content already.
///
/// The write does not wait for the disk, because a pod's admission waits for the write.
pub fn publish(path: &Path, bytes: &[u8], mode: u32) -> Result<()> {
    if fs::read(path).is_ok_and(|found| found == bytes) {
        return Ok(());
    }
    fs::create_dir_all(path.with_file_name(""))
        .and_then(|()| replace(path, bytes, mode, Flush::No))
        .with_context(|| format!("cannot write {path:?} (is its disk full or read-only?)"))
}

fn replace(path: &Path, mut content: impl Read, mode: u32, flush: Flush) -> io::Result<()> {
    let mut draft = tempfile::NamedTempFile::new_in(path.with_file_name(""))?;
    io::copy(&mut content, draft.as_file_mut())?;
    draft
        .as_file()
        .set_permissions(Permissions::from_mode(mode))?;
    if flush == Flush::ToDisk {
        draft.as_file().sync_all()?;
    }
    // Closed before the rename: a file that is open for writing cannot be executed.
    Ok(draft.into_temp_path().persist(path)?)
}

/// None if the file is missing or is not JSON.
pub fn read_json(path: &Path) -> Option<Value> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

pub fn original_of(path: &Path) -> PathBuf {
    path.with_added_extension("upstream")
}

fn keep_original(path: &Path) -> io::Result<()> {
    if path.symlink_metadata().is_ok_and(|file| file.is_file()) {
        let copy = tempfile::Builder::new()
            .make_in(path.with_file_name(""), |draft| fs::hard_link(path, draft))?;
        copy.persist(original_of(path))?;
    }
    Ok(())
}
