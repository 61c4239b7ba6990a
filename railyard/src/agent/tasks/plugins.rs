//! Keeping the installed plugins in place, where the runtime finds them.
//!
//! While all is well a run only reads the files' metadata.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sandbox::record::{self, Found};

use crate::agent::context::Agent;
use crate::agent::file_version::{FileVersion, file_version};
use crate::cluster::runner::Task;
use crate::host::executables::{self, EXECUTABLES, TakenOver, UpstreamName, is_railyards};
use crate::host::files::FileAction;
use crate::host::runtime;

/// Finding the runtime reads every process's name.
const RUNTIME_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct PluginRepair {
    /// The files as they were when they were last found correct.
    verified: Vec<FileVersion>,
    /// When the runtime was last seen to use the plugins' directory.
    runtime_checked: Option<Instant>,
}

impl Task<Agent> for PluginRepair {
    const NAME: &str = "plugins";
    // The pause is short, because an overwritten plugin serves pods until the next run.
    const MAX_PAUSE: Duration = Duration::from_secs(2);

    async fn run(&mut self, agent: &Agent) -> Result<()> {
        let bin_dir = &agent.node.bin_dir;
        let Found::Whole(TakenOver { names }) = record::read(&agent.node.upstream_names_file())?
        else {
            return Ok(());
        };
        // Taken first, so that a change during the repair is seen by the next run.
        let now = file_versions(bin_dir, &names);
        if now != self.verified {
            repair(bin_dir, &names)
                .with_context(|| format!("cannot repair {bin_dir:?} (run `railyard install`)"))?;
            self.verified = now;
        }
        if self
            .runtime_checked
            .is_none_or(|when| when.elapsed() > RUNTIME_INTERVAL)
        {
            runtime::ensure_uses(bin_dir)?;
            self.runtime_checked = Some(Instant::now());
        }
        Ok(())
    }
}

fn file_versions(bin_dir: &Path, names: &[UpstreamName]) -> Vec<FileVersion> {
    let files = EXECUTABLES
        .into_iter()
        .chain(names.iter().map(|name| name.file_and_executable().0));
    files
        .map(|file| file_version(bin_dir.join(file).symlink_metadata()))
        .collect()
}

/// Copies from the installed plugin if that is Railyard's, which may be a newer release, and else from the agent's image.
fn repair(bin_dir: &Path, names: &[UpstreamName]) -> Result<()> {
    let own_directory = std::env::current_exe()?.with_file_name("");
    let source = |name: &str| {
        Some(bin_dir.join(name))
            .filter(|installed| is_railyards(installed))
            .unwrap_or(own_directory.join(name))
    };
    for name in EXECUTABLES {
        ensure!(
            is_railyards(&source(name)),
            "{name} is not Railyard's, and {own_directory:?} has no copy of it"
        );
    }
    for step in executables::steps(source, bin_dir, names)? {
        if step.action != FileAction::Unchanged {
            step.apply()?;
            log::warn!(
                "put {} back: something had replaced or removed it",
                step.path.display()
            );
        }
    }
    Ok(())
}
