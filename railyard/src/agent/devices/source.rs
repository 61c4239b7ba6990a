//! The device config in force: the file's, or while that is bad the last good one, even across a restart.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use sandbox::record::{self, Found, Record};
use serde::{Deserialize, Serialize};

use crate::resources::config::{self, Config};

#[derive(Serialize, Deserialize)]
struct LastGood {
    text: String,
}

impl Record for LastGood {
    const VERSION: u32 = 1;
    const IS_DURABLE: bool = true;
}

pub struct Source {
    path: Option<PathBuf>,
    copy: PathBuf,
    /// With its text. There is none only if no config was ever good: the default would offer VFs under other names.
    in_force: Option<(Config, Option<String>)>,
}

impl Source {
    pub fn new(path: Option<PathBuf>, data_dir: &Path) -> Self {
        let copy = data_dir.join("resources/config.json");
        let in_force = match (&path, record::read(&copy)) {
            (None, _) => Some((Config::default(), None)),
            (Some(_), Ok(Found::Whole(LastGood { text }))) => Config::parse(&text, &copy).ok().zip(Some(Some(text))),
            (Some(_), _) => None,
        };
        Self { path, copy, in_force }
    }

    pub fn config(&self) -> Option<&Config> {
        self.in_force.as_ref().map(|(config, _)| config)
    }

    pub fn reload(&mut self) -> Result<()> {
        self.try_reload().map_err(|error| match self.in_force {
            Some(_) => anyhow!("{error:#}. Until then the last good config is served"),
            None => anyhow!("{error:#}. Until then nothing is offered"),
        })
    }

    fn try_reload(&mut self) -> Result<()> {
        let Some(path) = &self.path else { return Ok(()) };
        let text = config::read(path)?;
        if self.in_force.as_ref().is_some_and(|(_, known)| known.as_ref() == Some(&text)) {
            return Ok(());
        }
        self.in_force = Some((Config::parse(&text, path)?, Some(text.clone())));
        log::info!("read the device config {path:?}");
        if let Err(error) = record::write(&self.copy, &LastGood { text }) {
            log::warn!("no copy of it is kept for a restart: {error:#}");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_copy_of_format_1_stands_in_for_a_bad_file() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("resources")).unwrap();
        fs::write(folder.path().join("resources/config.json"), include_str!("fixtures/config-1.json")).unwrap();
        let mut source = Source::new(Some(folder.path().join("missing.json")), folder.path());
        assert!(source.reload().unwrap_err().to_string().contains("last good config"));
        assert!(source.config().unwrap().needs_tors());
    }
}
