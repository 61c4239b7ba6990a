//! Where a network's Leases and records are, and which node this is.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use log::LevelFilter;
use model::ErrorKind;

use super::files::{FLAT_FILE, KUBECONFIG, WHEREABOUTS_KUBECONFIG, is_installed};
use crate::node::{Identity, LocalNode};
use crate::store::{Location, namespace_of};

pub(super) const NAMESPACE_REMEDY: &str = "remove that key, or if this network is to have Leases of its own, name their namespace in \
                      ipam.kubernetes.namespace";

/// What every verb needs: where the Leases and records are, and who this node is.
#[derive(Clone, Debug)]
pub struct IpamSettings {
    /// The store.
    pub store: Location,
    /// The kubeconfig, which node labels need even with the file store.
    pub kubeconfig: PathBuf,
    /// `kubernetes.namespace`.
    pub(super) namespace: Option<String>,
    /// `dataDir`.
    pub data_dir: PathBuf,
    /// The node's name.
    pub node_name: String,
    /// How long one verb may take.
    pub timeout: Duration,
    /// `log_level`.
    pub log_level: LevelFilter,
    /// `log_file`.
    pub log_file: Option<PathBuf>,
}

impl IpamSettings {
    /// This node, with its records.
    pub fn node(&self) -> Result<LocalNode> {
        let identity = Identity::for_this_machine(self.node_name.clone())?;
        Ok(LocalNode::new(
            identity,
            &self.data_dir,
            self.store.clone(),
            self.timeout / 2,
        ))
    }

    /// Refuses a kubeconfig whose namespace differs from the config's, or else from the one of `railyard install`.
    ///
    /// Pods, sweeps and exclusions do not see the Leases of another namespace.
    pub fn ensure_expected_namespace(&self) -> Result<()> {
        let Location::Kubeconfig(path) = &self.store else {
            return Ok(());
        };
        let expected = match &self.namespace {
            None if !is_installed(path) && Path::new(FLAT_FILE).exists() => {
                namespace_of(Path::new(KUBECONFIG))
            }
            configured => configured.clone(),
        };
        let Some(expected) = expected else {
            return Ok(());
        };
        let Some(found) = namespace_of(path).filter(|found| *found != expected) else {
            return Ok(());
        };
        let belong = format!(
            "Railyard's Leases belong in namespace {expected}, or an address could be given twice"
        );
        let (kind, problem) = match self.namespace {
            Some(_) => (
                ErrorKind::InvalidConfig,
                format!("ipam.kubernetes.namespace is {expected:?}: make the two agree"),
            ),
            // The config is the usual one, and the node is yet to be switched.
            None if path == WHEREABOUTS_KUBECONFIG => (
                ErrorKind::TryLater,
                format!(
                    "{belong}: add whereabouts to the chart's upstreamNames, or {NAMESPACE_REMEDY}"
                ),
            ),
            None => (
                ErrorKind::InvalidConfig,
                format!("{belong}: {NAMESPACE_REMEDY}"),
            ),
        };
        Err(kind.error(format_args!(
            "ipam.kubernetes.kubeconfig is {path:?}, whose namespace is {found}, and {problem}"
        )))
    }
}
