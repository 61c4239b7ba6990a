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

/// Where a flat file may be, best first. `configured` may also be a folder, for `nodename` alone.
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

/// The keys that `decode` finds in the first flat file that exists, if one does.
///
/// Under whereabouts' name its own file still gives the defaults that Railyard's lacks, but not the kubeconfig or the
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
    let mut upstreams = files.next().map(read).transpose()?.unwrap_or_default();
    (
        upstreams.kubernetes.kubeconfig,
        upstreams.configuration_path,
    ) = (None, None);
    Ok(read(first)?.or(upstreams))
}

/// The first `nodename` file in or beside these places; else the host's name, as the kubelet spells it.
pub fn node_name(flat_files: &[PathBuf]) -> Result<String> {
    const HOSTNAME: &str = "/proc/sys/kernel/hostname";
    let files = flat_files.iter().map(|place| {
        if place.is_dir() {
            place.join("nodename")
        } else {
            place.with_file_name("nodename")
        }
    });
    let mut names = files
        .filter_map(|file| fs::read_to_string(file).ok())
        .map(|name| name.trim().to_owned());
    match names.find(|name| !name.is_empty()) {
        Some(name) => Ok(name),
        None => Ok(fs::read_to_string(HOSTNAME)
            .with_context(|| format!("cannot read {HOSTNAME}"))?
            .trim()
            .to_lowercase()),
    }
}
