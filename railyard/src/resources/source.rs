//! The device config in force: the file's, with the last good config in place of what is bad, even across a restart.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use sandbox::record::{self, Record};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::config::{self, DeviceConfig, Refused, values_of};

const COPY: &str = "resources/config.json";

#[derive(Serialize, Deserialize)]
struct LastGood {
    text: String,
}

impl Record for LastGood {
    const VERSION: u32 = 1;
    const IS_DURABLE: bool = true;
}

pub struct ConfigSource {
    path: Option<PathBuf>,
    copy: PathBuf,
    /// The config and its text. None only if no config was ever good: the default would offer VFs under other names.
    in_force: Option<(DeviceConfig, String)>,
    /// The file's text when it was last taken.
    seen: Option<String>,
}

impl ConfigSource {
    pub fn new(path: Option<PathBuf>, data_dir: &Path) -> Self {
        let copy = data_dir.join(COPY);
        let in_force = if path.is_some() {
            Self::last_good(data_dir)
        } else {
            // `railyard resources` would take the copy for the config in force.
            _ = record::remove(&copy);
            Some((DeviceConfig::default(), String::new()))
        };
        Self {
            path,
            copy,
            in_force,
            seen: None,
        }
    }

    pub fn last_good(data_dir: &Path) -> Option<(DeviceConfig, String)> {
        let copy = data_dir.join(COPY);
        let LastGood { text } = record::read_if_whole(&copy)?;
        Some((DeviceConfig::parse(&text, &copy).ok()?, text))
    }

    pub fn config(&self) -> Option<&DeviceConfig> {
        self.in_force.as_ref().map(|(config, _)| config)
    }

    pub fn reload(&mut self) -> Result<()> {
        self.try_reload().map_err(|error| match self.in_force {
            Some(_) => anyhow!("{error:#}. Until then the last good config is served"),
            None => anyhow!("{error:#}. Until then nothing is offered"),
        })
    }

    fn try_reload(&mut self) -> Result<()> {
        let Some(path) = &self.path else {
            return Ok(());
        };
        let mut text = config::read(path)?;
        if self.seen.as_ref() == Some(&text) {
            return Ok(());
        }
        let mut config = DeviceConfig::parse(&text, path)?;
        log::info!("read the device config {path:?}");
        for warning in config.warnings() {
            log::warn!("in {path:?}: {warning}");
        }
        self.seen = Some(text.clone());
        if let Some((_, earlier)) = &self.in_force
            && let Some(merged) = with_earlier_entries(&text, &config.refused, earlier)
        {
            log::warn!(
                "an entry that is left out is served as it last was, where there was one of its name"
            );
            config = DeviceConfig::parse(&merged, path)?;
            text = merged;
        }
        self.in_force = Some((config, text.clone()));
        if let Err(error) = record::write(&self.copy, &LastGood { text }) {
            log::warn!("no copy of it is kept for a restart: {error:#}");
        }
        Ok(())
    }
}

/// The text, with each refused entry as the `earlier` text had it: a mistake must not take a resource from the node.
fn with_earlier_entries(text: &str, refused: &[Refused], earlier: &str) -> Option<String> {
    let mut now: Value = serde_json::from_str(text).ok()?;
    let mut earlier = serde_json::from_str(earlier).ok()?;
    let name_of = |entry: &mut Value| values_of(entry, "resourceName").last().cloned();
    let mut is_changed = false;
    for Refused { list, index, .. } in refused {
        let entry = values_of(&mut now, list)
            .last()?
            .as_array_mut()?
            .iter_mut()
            .filter(|entry| !entry.is_null())
            .nth(*index)?;
        let mut candidates = values_of(&mut earlier, list)
            .filter_map(Value::as_array_mut)
            .flatten();
        if let Some(old) =
            candidates.find_map(|old| (name_of(old)? == name_of(entry)?).then_some(old))
        {
            is_changed |= std::mem::replace(entry, old.clone()) != *old;
        }
    }
    is_changed.then(|| now.to_string())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_copy_of_format_1_stands_in_for_a_bad_file() {
        let directory = tempfile::tempdir().unwrap();
        fs::create_dir(directory.path().join("resources")).unwrap();
        fs::write(
            directory.path().join("resources/config.json"),
            include_str!("fixtures/config-1.json"),
        )
        .unwrap();
        let mut source = ConfigSource::new(
            Some(directory.path().join("missing.json")),
            directory.path(),
        );
        assert!(
            source
                .reload()
                .unwrap_err()
                .to_string()
                .contains("last good config")
        );
        assert!(source.config().unwrap().needs_tors());
    }
}
