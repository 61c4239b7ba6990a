//! The files on the node that an allocation reads and leaves.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use cni::Pod;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;
use sandbox::record::{self, Found};
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use topology::{DeviceId, Sysfs};
use vf::{Entry, Ledger, Role};

use super::grant::File;
use super::promise::Promise;
use crate::doctor::attachments;
use crate::node;
use crate::resources::config::ResourceName;
use crate::resources::offer::{Device, Offer};

const DEVICE_INFO: &str = "/var/run/k8s.cni.cncf.io/devinfo/dp";
const CDI_SPECS: &str = "/var/run/cdi";
const CDI_KIND: &str = "railyard.cni/net";

pub struct Host {
    pub sysfs: Sysfs,
    ledger: Ledger,
    /// It has the same path in the agent's container as on the host.
    folder: PathBuf,
    command: OnceLock<Option<String>>,
    allocations: Family<[(&'static str, String); 2], Counter>,
}

impl Host {
    pub fn new(node: &node::Options, metrics: &mut Registry) -> Self {
        let allocations = Family::default();
        metrics.register("allocations", "The kubelet's requests for a container's devices", allocations.clone());
        let (ledger, folder) = (attachments::ledger(node), node.data_dir.join("resources"));
        Self { sysfs: Sysfs::default(), ledger, folder, command: OnceLock::new(), allocations }
    }

    pub fn count(&self, name: &ResourceName, is_granted: bool) {
        let outcome = if is_granted { "ok" } else { "failed" };
        self.allocations.get_or_create(&[("resource", name.to_string()), ("outcome", outcome.into())]).inc();
    }

    /// A copy of this executable that a runtime can mount, made at the first call. Pods do without if the disk is full.
    pub fn command(&self) -> Option<String> {
        let copy = || {
            let path = std::path::absolute(self.folder.join("railyard"))?;
            replace(&path, 0o755, &mut fs::File::open("/proc/self/exe")?)?;
            anyhow::Ok(path.to_string_lossy().into_owned())
        };
        let warn = |error: &anyhow::Error| log::warn!("pods get no `railyard` until the agent restarts: {error:#}");
        self.command.get_or_init(|| copy().inspect_err(warn).ok()).clone()
    }

    /// Whether a pod still has the function, or a part of it.
    pub fn is_away(&self, offer: &Offer) -> bool {
        (offer.with_rdma && self.sysfs.rdma_names(&offer.id).is_ok_and(|names| names.is_empty()))
            || self.ledger.path(&Entry { role: Role::Function, device: offer.id.clone() }).exists()
    }

    pub fn holder_of(&self, id: &DeviceId) -> Option<Pod> {
        [Role::Function, Role::RdmaOnly].into_iter().find_map(|role| {
            let Found::Whole(journal) = self.ledger.read(&Entry { role, device: id.clone() }).ok()? else {
                return None;
            };
            journal.pod
        })
    }

    fn promise_file(&self, name: &ResourceName, id: &str) -> PathBuf {
        self.folder.join("given").join(name.as_str()).join(format!("{id}.json"))
    }

    /// A pod does not fail for want of this record, but must not be held to its predecessor's.
    pub fn remember(&self, name: &ResourceName, id: &str, promise: &Promise) {
        let path = self.promise_file(name, id);
        if self.recall(name, id).as_ref() != Some(promise)
            && let Err(error) = record::write(&path, promise)
        {
            log::warn!("the files of {id} will not be checked: {error:#}");
            _ = record::remove(&path);
        }
    }

    pub fn recall(&self, name: &ResourceName, id: &str) -> Option<Promise> {
        let Found::Whole(promise) = record::read(&self.promise_file(name, id)).ok()? else { return None };
        Some(promise)
    }

    /// Multus publishes it in the pod's `network-status`.
    pub fn write_device_info(&self, name: &ResourceName, id: &str, content: &Value) -> Result<()> {
        let file = format!("{}-{id}-device.json", name.as_str().replace('/', "-"));
        write_json(&Path::new(DEVICE_INFO).join(file), content)
    }

    /// Returns the device's CDI name; none if it has no files, which CDI does not allow.
    pub fn write_cdi_spec(&self, name: &ResourceName, device: &Device, files: &[File]) -> Result<Option<String>> {
        if files.is_empty() {
            return Ok(None);
        }
        // One for all users of a shared resource: a runtime reads every spec for every container.
        let id = device.function.as_ref().map_or("shared", |_| &device.id);
        let name = format!("{}_{id}", name.as_str().replace('/', "_"));
        let node = |(on_host, path): &File| json!({"path": path, "hostPath": on_host, "permissions": "rw"});
        let edits = json!({"deviceNodes": files.iter().map(node).collect::<Vec<_>>()});
        let spec =
            json!({"cdiVersion": "0.5.0", "kind": CDI_KIND, "devices": [{"name": name, "containerEdits": edits}]});
        write_json(&Path::new(CDI_SPECS).join(format!("railyard-{name}.json")), &spec)?;
        Ok(Some(format!("{CDI_KIND}={name}")))
    }
}

fn write_json(path: &Path, content: &Value) -> Result<()> {
    let text = content.to_string();
    if fs::read(path).is_ok_and(|found| found == text.as_bytes()) {
        Ok(())
    } else {
        replace(path, 0o644, &mut text.as_bytes())
    }
}

fn replace(path: &Path, mode: u32, content: &mut impl io::Read) -> Result<()> {
    let mut write = || {
        let folder = path.with_file_name("");
        fs::create_dir_all(&folder)?;
        let mut draft = NamedTempFile::new_in(&folder)?;
        io::copy(content, draft.as_file_mut())?;
        draft.as_file().set_permissions(Permissions::from_mode(mode))?;
        anyhow::Ok(draft.into_temp_path().persist(path)?)
    };
    write().with_context(|| format!("cannot write {path:?} (is its disk full or read-only?)"))
}
