//! The files on the node that an allocation reads and leaves.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use model::Pod;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;
use rustix::fs::{XattrFlags, setxattr};
use rustix::io::Errno;
use sandbox::record::Found;
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use topology::{DeviceId, Sysfs};
use vf::{AllocationCheckpoint, JournalKey, JournalStore, Role};

use super::container_edits::File;
use crate::host::{attachments, node};
use crate::resources::config::ResourceName;
use crate::resources::offer::{Device, Offer};

const DEVICE_INFO: &str = "/var/run/k8s.cni.cncf.io/devinfo/dp";
pub const CDI_SPECS: &str = "/var/run/cdi";
const CDI_KIND: &str = "railyard.cni/net";
/// Under SELinux a container may neither read nor run a file with the label of `/var/lib/cni`.
const CONTAINER_LABEL: &[u8] = b"system_u:object_r:container_ro_file_t:s0\0";

pub struct Host {
    pub sysfs: Sysfs,
    journal_store: JournalStore,
    /// It has the same path in the agent's container as on the host.
    data_dir: PathBuf,
    kubelet_dir: PathBuf,
    has_copied_command: AtomicBool,
    allocations: Family<[(&'static str, String); 2], Counter>,
}

impl Host {
    pub fn new(node: &node::Options, kubelet_dir: &Path, metrics: &mut Registry) -> Self {
        let allocations = Family::default();
        metrics.register(
            "allocations",
            "The kubelet's requests for a container's devices",
            allocations.clone(),
        );
        Self {
            sysfs: Sysfs::default(),
            journal_store: attachments::journal_store(node),
            data_dir: node.data_dir.clone(),
            kubelet_dir: kubelet_dir.to_owned(),
            has_copied_command: AtomicBool::new(false),
            allocations,
        }
    }

    pub fn count(&self, name: &ResourceName, is_granted: bool) {
        let outcome = if is_granted { "ok" } else { "failed" };
        self.allocations
            .get_or_create(&[("resource", name.to_string()), ("outcome", outcome.into())])
            .inc();
    }

    fn command_path(&self) -> io::Result<PathBuf> {
        std::path::absolute(self.data_dir.join("resources/railyard"))
    }

    /// Makes a copy of this executable that a runtime can mount, unless that is done. Until then an earlier one serves.
    pub fn copy_command(&self) -> Result<()> {
        let path = self.command_path()?;
        if self.has_copied_command.load(Ordering::Relaxed) && path.exists() {
            return Ok(());
        }
        replace(&path, 0o755, &mut fs::File::open("/proc/self/exe")?)?;
        // Without SELinux the label is only kept, or not supported.
        match setxattr(
            &path,
            "security.selinux",
            CONTAINER_LABEL,
            XattrFlags::empty(),
        ) {
            Ok(()) | Err(Errno::OPNOTSUPP) => {}
            Err(error) => log::warn!(
                "cannot label {path:?} for containers ({error}): install container-selinux"
            ),
        }
        self.has_copied_command.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// That copy, if there is one.
    pub fn command(&self) -> Option<String> {
        self.command_path()
            .ok()
            .filter(|path| path.exists())
            .map(|path| path.to_string_lossy().into_owned())
    }

    /// Whether a pod still has the function, or a part of it.
    pub fn is_away(&self, offer: &Offer) -> bool {
        (offer.with_rdma
            && self
                .sysfs
                .rdma_names(&offer.id)
                .is_ok_and(|names| names.is_empty()))
            || self
                .journal_store
                .path(&JournalKey {
                    role: Role::Function,
                    device: offer.id.clone(),
                })
                .exists()
    }

    pub fn holder_of(&self, id: &DeviceId) -> Option<Pod> {
        [Role::Function, Role::RdmaOnly]
            .into_iter()
            .find_map(|role| {
                let Found::Whole(journal) = self
                    .journal_store
                    .read(&JournalKey {
                        role,
                        device: id.clone(),
                    })
                    .ok()?
                else {
                    return None;
                };
                journal.pod
            })
    }

    pub fn promises(&self) -> AllocationCheckpoint {
        AllocationCheckpoint::read(&self.data_dir, &self.kubelet_dir)
    }

    /// Multus publishes it in the pod's `network-status`.
    pub fn write_device_info(&self, name: &ResourceName, id: &str, content: &Value) -> Result<()> {
        write_json(&device_info_file(name.as_str(), id), content)
    }

    /// Returns the device's CDI name; none if it has no files, which CDI does not allow.
    pub fn write_cdi_spec(
        &self,
        name: &ResourceName,
        device: &Device,
        files: &[File],
    ) -> Result<Option<String>> {
        if files.is_empty() {
            return Ok(None);
        }
        // One for all users of a shared resource: a runtime reads every spec for every container.
        let id = device.function.as_ref().map_or("shared", |_| &device.id);
        let name = format!("{}_{id}", name.as_str().replace('/', "_"));
        let node = |(on_host, path): &File| json!({"path": path, "hostPath": on_host, "permissions": "rw"});
        let edits = json!({"deviceNodes": files.iter().map(node).collect::<Vec<_>>()});
        let spec = json!({"cdiVersion": "0.5.0", "kind": CDI_KIND, "devices": [{"name": name, "containerEdits": edits}]});
        write_json(
            &Path::new(CDI_SPECS).join(format!("railyard-{name}.json")),
            &spec,
        )?;
        Ok(Some(format!("{CDI_KIND}={name}")))
    }
}

pub fn device_info_file(resource: &str, id: &str) -> PathBuf {
    Path::new(DEVICE_INFO).join(format!("{}-{id}-device.json", resource.replace('/', "-")))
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
        let directory = path.with_file_name("");
        fs::create_dir_all(&directory)?;
        let mut draft = NamedTempFile::new_in(&directory)?;
        io::copy(content, draft.as_file_mut())?;
        draft
            .as_file()
            .set_permissions(Permissions::from_mode(mode))?;
        anyhow::Ok(draft.into_temp_path().persist(path)?)
    };
    write().with_context(|| format!("cannot write {path:?} (is its disk full or read-only?)"))
}
