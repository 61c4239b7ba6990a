//! The Node's labels, kept on the node so that they cost no request on most ADDs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::Resource;
use kube::api::GetParams;
use kube::core::{PartialObjectMeta, Request};
use sandbox::Lock;
use sandbox::record::{self, Found, Record};
use serde::{Deserialize, Serialize};

use super::Identity;
use crate::deadline::Deadline;
use crate::protocol::retry;
use crate::store::{Answer, ApiServer};

const FILE: &str = "ipam/labels.json";
const FRESH_FOR: Duration = Duration::from_secs(300);

/// A Node's labels.
pub type Labels = BTreeMap<String, String>;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct LabelFile {
    node: String,
    boot_id: String,
    labels: Labels,
}

impl Record for LabelFile {
    const VERSION: u32 = 1;
    const IS_DURABLE: bool = false;
}

/// The copy of this Node's labels under `dataDir`.
pub struct LabelCache<'a> {
    path: PathBuf,
    identity: &'a Identity,
    server: ApiServer,
}

impl<'a> LabelCache<'a> {
    /// Gives the copy under `data_dir`, if there is one, the Node's `present` labels.
    pub fn correct(data_dir: &Path, identity: &Identity, present: &Labels) -> Result<()> {
        let path = data_dir.join(FILE);
        match record::read(&path) {
            Ok(Found::Whole(LabelFile { labels, .. })) if labels != *present => {
                // Removing needs no free space.
                Self::keep(data_dir, identity, present).or_else(|_| record::remove(&path))
            }
            _ => Ok(()),
        }
    }

    /// Makes the Node's `present` labels the copy under `data_dir`, so that the next ADDs need not ask for them.
    pub fn keep(data_dir: &Path, identity: &Identity, present: &Labels) -> Result<()> {
        let path = data_dir.join(FILE);
        // An ADD that has the lock is writing the same.
        match Lock::try_acquire(&path.with_extension("lock"))? {
            Some(_lock) => write(&path, identity, present),
            None => Ok(()),
        }
    }

    /// The copy under `data_dir`, which is refreshed from `server`.
    pub fn new(data_dir: &Path, identity: &'a Identity, server: ApiServer) -> Self {
        Self {
            path: data_dir.join(FILE),
            identity,
            server,
        }
    }

    /// The labels, if they were read in the last five minutes of this boot.
    pub fn fresh(&self) -> Option<Labels> {
        self.younger_than(FRESH_FOR)
    }

    /// The labels, if they were read in this boot, less than `max_age` ago.
    pub fn younger_than(&self, max_age: Duration) -> Option<Labels> {
        let modified = self.path.metadata().ok()?.modified().ok()?;
        if modified.elapsed().ok()? >= max_age {
            return None;
        }
        match record::read::<LabelFile>(&self.path).ok()? {
            Found::Whole(file)
                if file.node == self.identity.name && file.boot_id == self.identity.boot_id =>
            {
                Some(file.labels)
            }
            _ => None,
        }
    }

    /// Reads the labels anew, unless another call has just replaced `known`: a burst makes one request.
    pub async fn refresh(&self, known: Option<&Labels>, deadline: &Deadline) -> Result<Labels> {
        let _lock = Lock::acquire(&self.path.with_extension("lock"), deadline.left()).await?;
        if let Some(labels) = self.fresh().filter(|labels| Some(labels) != known) {
            return Ok(labels);
        }
        let labels = retry(&self.server, deadline, || self.fetch()).await?;
        write(&self.path, self.identity, &labels)?;
        Ok(labels)
    }

    async fn fetch(&self) -> Answer<Labels> {
        const REMEDY: &str = "node_labels needs this node's name in Kubernetes, in the file `nodename` or in NODENAME";
        // Escaped, so that no name can lead to another resource.
        let name: String = form_urlencoded::byte_serialize(self.identity.name.as_bytes()).collect();
        let request =
            Request::new(Node::url_path(&(), None)).get_metadata(&name, &GetParams::default());
        match self.server.send::<PartialObjectMeta<Node>>(request).await? {
            Ok(node) => Ok(node.metadata.labels.unwrap_or_default()),
            Err(status) => Err(self.server.unexpected(&status, REMEDY)),
        }
    }
}

fn write(path: &Path, identity: &Identity, labels: &Labels) -> Result<()> {
    let file = LabelFile {
        node: identity.name.clone(),
        boot_id: identity.boot_id.clone(),
        labels: labels.clone(),
    };
    record::write(path, &file)
}
