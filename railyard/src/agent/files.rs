//! Replacing a file atomically, for a runtime or Multus that may read the file at any moment.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;
use tempfile::NamedTempFile;

pub fn write_json(path: &Path, content: &Value) -> Result<()> {
    let text = content.to_string();
    if fs::read(path).is_ok_and(|found| found == text.as_bytes()) {
        Ok(())
    } else {
        replace(path, 0o644, &mut text.as_bytes())
    }
}

/// Does not wait for the disk, because a pod's admission waits for this call.
pub fn replace(path: &Path, mode: u32, content: &mut impl io::Read) -> Result<()> {
    let mut write = || {
        let directory = path.with_file_name("");
        fs::create_dir_all(&directory)?;
        let mut draft = NamedTempFile::new_in(&directory)?;
        io::copy(content, draft.as_file_mut())?;
        draft
            .as_file()
            .set_permissions(Permissions::from_mode(mode))?;
        anyhow::Ok(draft.into_temp_path().persist(path)?)
    };
    write().with_context(|| format!("cannot write {path:?} (is its disk full or read-only?)"))
}
