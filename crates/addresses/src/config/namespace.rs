//! Keeping a network's Leases in Railyard's namespace. Those of another are unseen by its pods, sweeps and exclusions.

use std::fs;
use std::path::Path;

use anyhow::Result;
use model::ErrorKind;

use super::files::WHEREABOUTS_KUBECONFIG;
use super::{CompatMode, FLAT_FILE, IpamSection, IpamSettings, KUBECONFIG, is_file_store};
use crate::store::{Location, namespace_of};

const REMEDY: &str = "remove that key, or if this network is to have Leases of its own, name their namespace in \
                      ipam.kubernetes.namespace";

fn is_installed(kubeconfig: &Path) -> bool {
    kubeconfig == KUBECONFIG
        || fs::canonicalize(kubeconfig)
            .is_ok_and(|real| fs::canonicalize(KUBECONFIG).ok() == Some(real))
}

impl IpamSettings {
    /// Refuses a kubeconfig whose namespace is not the one that the config names, or else the one of `railyard install`.
    pub fn ensure_expected_namespace(&self) -> Result<()> {
        let Location::Kubeconfig(path) = &self.store else {
            return Ok(());
        };
        let is_foreign = || !is_installed(path) && Path::new(FLAT_FILE).exists();
        let installed = || {
            is_foreign()
                .then(|| namespace_of(Path::new(KUBECONFIG)))
                .flatten()
        };
        let Some(meant) = self.namespace.clone().or_else(installed) else {
            return Ok(());
        };
        let Some(found) = namespace_of(path).filter(|found| *found != meant) else {
            return Ok(());
        };
        let belong = format!(
            "Railyard's Leases belong in namespace {meant}, or an address could be given twice"
        );
        let (code, problem) = match self.namespace {
            Some(_) => (
                ErrorKind::InvalidConfig,
                format!("ipam.kubernetes.namespace is {meant:?}: make the two agree"),
            ),
            // The config is the usual one, and the node is yet to be switched.
            None if path == WHEREABOUTS_KUBECONFIG => (
                ErrorKind::TryLater,
                format!("{belong}: add whereabouts to the chart's upstreamNames, or {REMEDY}"),
            ),
            None => (ErrorKind::InvalidConfig, format!("{belong}: {REMEDY}")),
        };
        Err(code.error(format_args!(
            "ipam.kubernetes.kubeconfig is {path:?}, whose namespace is {found}, and {problem}"
        )))
    }
}

impl IpamSection {
    /// Says how the config may lead to another namespace on a node, as far as can be told away from one.
    pub fn foreign_kubeconfig(&self) -> Option<String> {
        let keys = &self.keys;
        if keys.kubernetes.namespace.is_some()
            || is_file_store(keys.datastore.as_deref()).unwrap_or_default()
        {
            return None;
        }
        let is_linked = |path: &Path| {
            self.leniency.compat_mode == CompatMode::Whereabouts && path == WHEREABOUTS_KUBECONFIG
        };
        let is_usual =
            |path: &Path| path.with_file_name("") == Path::new(KUBECONFIG).with_file_name("");
        let cause = match (&keys.kubernetes.kubeconfig, &keys.configuration_path) {
            (Some(path), _) if !is_installed(path) && !is_linked(path) => {
                format!(
                    "ipam.kubernetes.kubeconfig is {path:?}, which is not the one that Railyard installs"
                )
            }
            (_, Some(path))
                if !path.exists()
                    && !is_usual(path)
                    && !is_linked(&path.with_extension("kubeconfig")) =>
            {
                format!(
                    "ipam.configuration_path is {path:?}, a flat file that may name another kubeconfig"
                )
            }
            _ => return None,
        };
        Some(format!(
            "{cause}, and ADD refuses one of another namespace: {REMEDY}"
        ))
    }
}
