//! The files beside a config: the flat file of defaults, and the node's name.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use model::{Config, ErrorKind, WithKind};

use super::CompatMode;
use super::keys::Keys;

/// The flat file that `railyard install` writes, which comes before whereabouts'.
pub const FLAT_FILE: &str = "/etc/cni/net.d/railyard.d/railyard.conf";
/// The kubeconfig, unless the config or a flat file names one.
pub const KUBECONFIG: &str = "/etc/cni/net.d/railyard.d/railyard.kubeconfig";
/// Whereabouts' usual kubeconfig, which `railyard install` makes a link to [`KUBECONFIG`] when it takes that name.
pub const WHEREABOUTS_KUBECONFIG: &str = "/etc/cni/net.d/whereabouts.d/whereabouts.kubeconfig";
const WHEREABOUTS_FLAT_FILES: [&str; 3] = [
    "/etc/kubernetes/cni/net.d/whereabouts.d/whereabouts.conf",
    "/etc/cni/net.d/whereabouts.d/whereabouts.conf",
    "/host/etc/cni/net.d/whereabouts.d/whereabouts.conf",
];

/// Where a flat file may be, best first. `configured` may also be a directory, for `nodename` alone.
pub fn flat_files(configured: Option<&Path>) -> Vec<PathBuf> {
    let usual = [FLAT_FILE]
        .into_iter()
        .chain(WHEREABOUTS_FLAT_FILES)
        .map(Path::new);
    configured
        .into_iter()
        .chain(usual)
        .map(Path::to_owned)
        .collect()
}

/// The keys that `decode` finds in the first flat file that exists, if any.
///
/// Under whereabouts' name, whereabouts' file still gives the defaults that Railyard's lacks, but not the kubeconfig or the
/// node's name.
pub fn flat_keys(
    flat_files: &[PathBuf],
    compat_mode: CompatMode,
    decode: impl Fn(&Config) -> Result<Keys>,
) -> Result<Keys> {
    let read = |path: &PathBuf| {
        let origin = format!("the flat file {}", path.display());
        let file = File::open(path)
            .with_context(|| format!("cannot read {origin}"))
            .with_kind(ErrorKind::Io)?;
        decode(&Config::parse(&Config::read_text(file, &origin)?, &origin)?)
            .with_context(|| format!("in {origin}"))
    };
    let mut files = flat_files.iter().filter(|path| path.is_file());
    let Some(first) = files.next() else {
        return Ok(Keys::default());
    };
    if compat_mode == CompatMode::Railyard || first != Path::new(FLAT_FILE) {
        return read(first);
    }
    let mut upstream = files.next().map(read).transpose()?.unwrap_or_default();
    upstream.kubernetes.kubeconfig = None;
    upstream.configuration_path = None;
    Ok(read(first)?.or(upstream))
}

/// The first `nodename` file in or beside these paths; else the host's name, as the kubelet spells it.
pub fn node_name(flat_files: &[PathBuf]) -> Result<String> {
    for path in flat_files {
        let file = if path.is_dir() {
            path.join("nodename")
        } else {
            path.with_file_name("nodename")
        };
        let name = fs::read_to_string(file).unwrap_or_default();
        if !name.trim().is_empty() {
            return Ok(name.trim().to_owned());
        }
    }
    Ok(sandbox::host_name()?.to_lowercase())
}

/// Whether the path leads to the kubeconfig that `railyard install` writes.
pub fn is_installed(kubeconfig: &Path) -> bool {
    kubeconfig == KUBECONFIG
        || fs::canonicalize(kubeconfig)
            .is_ok_and(|real| fs::canonicalize(KUBECONFIG).ok() == Some(real))
}
