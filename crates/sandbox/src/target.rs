//! The pod interface that an operation acts on.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use model::{ErrorKind, Pod, WithKind};
use netlink::Namespace;

use crate::Owner;

/// An attachment in a running sandbox. Attaching a device, allocating an address and routing all take one.
#[derive(Debug)]
pub struct Target {
    /// The sandbox, interface and network.
    pub owner: Owner,
    /// The Kubernetes pod, if the runtime named one.
    pub pod: Option<Pod>,
    /// The pod's network namespace.
    pub namespace: Namespace,
    /// The path from which `namespace` was opened.
    pub path: PathBuf,
}

impl Target {
    /// Opens the pod's network namespace at `path`.
    pub fn open(owner: Owner, pod: Option<Pod>, path: &Path) -> Result<Self> {
        let remedy =
            || format!("CNI_NETNS is {path:?}, which is not a network namespace: name the pod's");
        let namespace = Namespace::at(path)
            .and_then(|found| found.with_context(remedy))
            .with_kind(ErrorKind::BadNamespace)?;
        Ok(Self {
            owner,
            pod,
            namespace,
            path: path.to_owned(),
        })
    }
}
