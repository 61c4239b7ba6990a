//! Whether a pod's network namespace still exists. A namespace counts as gone only on positive proof.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};

use anyhow::Result;
use netlink::{Namespace, Netlink, PeerId};
use serde::{Deserialize, Serialize};

use crate::boot_id;
use crate::search::{Sighting, sightings};

/// Peer IDs from here up are far above the kernel's own choices.
const RARE_IDS: u64 = 1 << 30;

/// A pod's network namespace, told apart from every other that has had its path.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sandbox {
    /// The boot in which the namespace was made.
    pub boot_id: String,
    /// `CNI_NETNS`.
    pub path: PathBuf,
    /// The namespace's `SO_NETNS_COOKIE`, unique in that boot.
    pub cookie: u64,
    /// The cookie of the host's namespace, in which `peer_id` has its meaning.
    pub host_cookie: u64,
    /// The namespace's ID in the host's namespace. The kernel withdraws the ID when the namespace dies.
    pub peer_id: PeerId,
}

/// What can be proven of a sandbox.
#[derive(Debug)]
pub enum Liveness {
    /// The sandbox exists, and is opened here even if its path is gone.
    Alive(Namespace),
    /// The sandbox does not exist.
    Gone,
    /// Neither can be shown, for this reason. Nothing that the sandbox holds may be freed.
    Unknown(String),
}

/// Looks at sandboxes from the host's namespace.
///
/// An observer searches /proc at most once, so make one per sweep, after listing the sandboxes to check.
#[derive(Debug)]
pub struct Observer {
    host: Netlink,
    host_cookie: u64,
    boot_id: String,
    sightings: OnceCell<Vec<Sighting>>,
}

impl Observer {
    /// An observer in the calling thread's namespace.
    pub fn new() -> Result<Self> {
        let host = Netlink::open()?;
        Ok(Self {
            host_cookie: host.cookie()?,
            host,
            boot_id: boot_id()?,
            sightings: OnceCell::new(),
        })
    }

    /// Identifies the namespace at `path`, and gives it a peer ID if it has none.
    pub fn identify(&self, namespace: &Namespace, path: &Path) -> Result<Sandbox> {
        let cookie = Netlink::open_in(namespace)?.cookie()?;
        // Such a number is not given again, which spares later searches.
        let rare_id = PeerId(i32::try_from(RARE_IDS + cookie % RARE_IDS)?);
        let peer_id = self.host.assign_peer_id(namespace, rare_id)?;
        Ok(Sandbox {
            boot_id: self.boot_id.clone(),
            path: path.to_owned(),
            cookie,
            host_cookie: self.host_cookie,
            peer_id,
        })
    }

    /// The liveness of a sandbox of this machine. Another machine's would look gone, since its boot ID differs.
    pub fn liveness(&self, sandbox: &Sandbox) -> Liveness {
        self.try_liveness(sandbox)
            .unwrap_or_else(|error| Liveness::Unknown(format!("{error:#}")))
    }

    fn try_liveness(&self, sandbox: &Sandbox) -> Result<Liveness> {
        if sandbox.boot_id != self.boot_id {
            return Ok(Liveness::Gone);
        }
        if let Some(liveness) = self.liveness_at(&sandbox.path, sandbox)? {
            return Ok(liveness);
        }
        if sandbox.host_cookie != self.host_cookie {
            return Ok(Liveness::Unknown(
                "this process is not in the host's network namespace: use hostNetwork".into(),
            ));
        }
        if !self.host.has_peer(sandbox.peer_id)? {
            return Ok(Liveness::Gone);
        }
        let sightings = self.sightings.get_or_init(|| sightings(&self.host));
        for sighting in sightings {
            if sighting.peer_id == sandbox.peer_id
                && let Some(liveness) = self.liveness_at(&sighting.path, sandbox)?
            {
                return Ok(liveness);
            }
        }
        // The sandbox may have died during the search.
        if !self.host.has_peer(sandbox.peer_id)? {
            return Ok(Liveness::Gone);
        }
        Ok(Liveness::Unknown(format!(
            "a namespace with ID {} lives, but no process or mount in sight leads to it: a socket may hold it, \
             or this process lacks hostPID",
            sandbox.peer_id.0
        )))
    }

    /// The namespace at `path` is either the sandbox, or proves it gone by having its number, or says nothing.
    fn liveness_at(&self, path: &Path, sandbox: &Sandbox) -> Result<Option<Liveness>> {
        let Some(namespace) = Namespace::at(path)? else {
            return Ok(None);
        };
        if Netlink::open_in(&namespace)?.cookie()? == sandbox.cookie {
            return Ok(Some(Liveness::Alive(namespace)));
        }
        let has_same_id = sandbox.host_cookie == self.host_cookie
            && self.host.peer_id(&namespace)? == Some(sandbox.peer_id);
        Ok(has_same_id.then_some(Liveness::Gone))
    }
}
