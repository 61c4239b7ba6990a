//! Small versioned JSON files that are replaced whole. The caller holds the record's [`crate::Lock`].

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use model::{ErrorKind, WithKind};
use nix::fcntl;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// A stored format. The file holds `"version"` beside the type's own keys.
pub trait Record: Serialize + DeserializeOwned {
    /// The format's version. A file of a later version is refused and left unchanged.
    const VERSION: u32;
    /// Whether a write reaches the disk before returning. A killed process loses nothing either way; this matters
    /// only for what must outlive a power cut.
    const IS_DURABLE: bool;

    /// The oldest version that can hold this record, so that an earlier release reads what it is able to.
    fn version(&self) -> u32 {
        Self::VERSION
    }
}

/// What a record's file held.
#[derive(Debug, PartialEq, Eq)]
pub enum Found<T> {
    /// There is no file.
    Missing,
    /// The file is empty or cut short, as after a power cut; the text says how.
    Damaged(String),
    /// The record.
    Whole(T),
}

#[derive(Serialize)]
struct Versioned<'a, T> {
    version: u32,
    #[serde(flatten)]
    record: &'a T,
}

#[derive(Deserialize)]
struct VersionOnly {
    version: u32,
}

/// Reads the record at `path`.
pub fn read<T: Record>(path: &Path) -> Result<Found<T>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Found::Missing),
        read => read
            .with_context(|| format!("cannot read {}", path.display()))
            .with_kind(ErrorKind::Io)?,
    };
    if let Ok(VersionOnly { version }) = serde_json::from_slice(&bytes)
        && version > T::VERSION
    {
        return Err(ErrorKind::Io.error(format_args!(
            "{} has format version {version}, and this release reads up to {}: upgrade Railyard on this node",
            path.display(),
            T::VERSION
        )));
    }
    Ok(serde_json::from_slice(&bytes)
        .map_or_else(|error| Found::Damaged(error.to_string()), Found::Whole))
}

/// The record at `path`, or none for any reason. Only for a record whose loss does no harm.
pub fn read_if_whole<T: Record>(path: &Path) -> Option<T> {
    match read(path) {
        Ok(Found::Whole(record)) => Some(record),
        _ => None,
    }
}

/// The record as its file holds it.
pub fn encode<T: Record>(record: &T) -> Result<Vec<u8>> {
    Ok(serde_json::to_vec(&Versioned {
        version: record.version(),
        record,
    })?)
}

/// Replaces the record at `path`, so that a reader sees the old one or the new one.
pub fn write<T: Record>(path: &Path, record: &T) -> Result<()> {
    let bytes = encode(record)?;
    let draft = draft_of(path);
    let replace = || {
        let mut file = open_with_parent(
            OpenOptions::new().write(true).create(true).truncate(true),
            &draft,
        )?;
        file.write_all(&bytes)?;
        if T::IS_DURABLE {
            file.sync_data()?;
        } else if exchange(&draft, path) {
            return fs::remove_file(&draft);
        }
        fs::rename(&draft, path)?;
        if T::IS_DURABLE
            && let Some(directory) = path.parent()
        {
            File::open(directory)?.sync_all()?;
        }
        Ok(())
    };
    let replaced = replace().inspect_err(|_| _ = fs::remove_file(&draft));
    with_disk_hint(replaced, "write", path)
}

/// Turns a failure to change `path` into an error that names the `action` and the likely cause.
pub fn with_disk_hint<T>(outcome: io::Result<T>, action: &str, path: &Path) -> Result<T> {
    let path = path.display();
    outcome
        .with_context(|| format!("cannot {action} {path} (is its disk full or read-only?)"))
        .with_kind(ErrorKind::Io)
}

/// Removes the record at `path`, and what a killed write left beside it.
pub fn remove(path: &Path) -> Result<()> {
    remove_draft(path)?;
    remove_file(path)
}

/// Removes only the draft that a killed write left beside `path`.
pub fn remove_draft(path: &Path) -> Result<()> {
    remove_file(&draft_of(path))
}

/// The files in `directory` with this extension, sorted; none if the directory is missing.
pub fn list(directory: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let paths: io::Result<Vec<PathBuf>> = match fs::read_dir(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries.and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect()),
    };
    let mut paths = paths
        .with_context(|| format!("cannot list {}", directory.display()))
        .with_kind(ErrorKind::Io)?;
    paths.retain(|path| path.extension().is_some_and(|found| found == extension));
    paths.sort();
    Ok(paths)
}

/// Where the record at `path` is written before it is put in place.
pub fn draft_of(path: &Path) -> PathBuf {
    path.with_added_extension("draft")
}

/// Swaps two files, if both exist and the system can. A rename onto a file makes ext4 write to the disk.
fn exchange(one: &Path, other: &Path) -> bool {
    #[cfg(target_env = "gnu")]
    return fcntl::renameat2(
        fcntl::AT_FDCWD,
        one,
        fcntl::AT_FDCWD,
        other,
        fcntl::RenameFlags::RENAME_EXCHANGE,
    )
    .is_ok();
    #[cfg(not(target_env = "gnu"))]
    false
}

/// Opens a file that only root may read, and creates the file's directory if needed.
pub(crate) fn open_with_parent(options: &mut OpenOptions, path: &Path) -> io::Result<File> {
    match (options.mode(0o600).open(path), path.parent()) {
        (Err(error), Some(directory)) if error.kind() == io::ErrorKind::NotFound => {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(directory)?;
            options.open(path)
        }
        (opened, _) => opened,
    }
}

pub(crate) fn remove_file(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => with_disk_hint(removed, "remove", path),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Note {
        text: String,
    }

    impl Record for Note {
        const VERSION: u32 = 1;
        const IS_DURABLE: bool = true;
    }

    #[test]
    fn a_record_carries_its_version_and_leaves_nothing_behind() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("note.json");
        write(&path, &Note { text: "a".into() }).unwrap();
        assert_eq!(
            fs::read_to_string(&path).unwrap(),
            r#"{"version":1,"text":"a"}"#
        );
        assert_eq!(
            read(&path).unwrap(),
            Found::Whole(Note { text: "a".into() })
        );
        fs::write(draft_of(&path), "{").unwrap();
        remove(&path).unwrap();
        assert_eq!(read::<Note>(&path).unwrap(), Found::Missing);
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 0);
    }

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct VolatileNote {
        count: u8,
    }

    impl Record for VolatileNote {
        const VERSION: u32 = 1;
        const IS_DURABLE: bool = false;
    }

    #[test]
    fn a_record_that_is_not_durable_is_replaced_whole_too() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("new/note.json");
        for count in [200, 1] {
            write(&path, &VolatileNote { count }).unwrap();
            assert_eq!(read(&path).unwrap(), Found::Whole(VolatileNote { count }));
            assert!(!draft_of(&path).exists());
        }
    }

    #[test]
    fn a_cut_file_is_damaged_and_a_later_format_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        assert!(matches!(
            read::<Note>(file.path()).unwrap(),
            Found::Damaged(_)
        ));
        fs::write(&file, r#"{"version":2}"#).unwrap();
        assert!(
            read::<Note>(file.path())
                .unwrap_err()
                .to_string()
                .contains("upgrade Railyard")
        );
    }
}
