//! A scratch namespace, and the plugin's own verbs on it.

use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;
use std::process;

use anyhow::{Context, Result};
use cni::{Call, Plugin};
use cni_sriov_rdma::SriovRdma;
use model::{Attachment, NetworkResult};
use netlink::{Link, LinkChange, Namespace};
use nix::sched::{CloneFlags, unshare};
use serde_json::{Value, json};
use vf::NetnsHandle;

use super::subject::Subject;

const NAME: &str = "railyard-selftest";
const IFNAME: &str = "net1";

/// A namespace that has no name, so that it ends with this process, however that ends.
pub struct Scratch {
    pub side: NetnsHandle,
}

/// One attachment of the VF.
pub struct Network {
    config: Value,
    attachment: Attachment,
}

impl Scratch {
    pub fn create() -> Result<Self> {
        let namespace = Namespace::current()?.run(|| {
            unshare(CloneFlags::CLONE_NEWNET).context("cannot make a network namespace")?;
            Namespace::current()
        })?;
        let side = NetnsHandle::enter(namespace)?;
        let loopback = side
            .netlink
            .link_named("lo")?
            .context("the new namespace has no loopback link")?;
        side.netlink.change_link(loopback.index, LinkChange::Up)?;
        Ok(Self { side })
    }

    pub fn link(&self) -> Result<Link> {
        self.side
            .netlink
            .link_named(IFNAME)?
            .context("ADD has left no link in the namespace")
    }

    fn path(&self) -> PathBuf {
        format!(
            "/proc/{}/fd/{}",
            process::id(),
            self.side.namespace.as_fd().as_raw_fd()
        )
        .into()
    }
}

impl Network {
    /// With what this VF needs to be attached at all, and `keys` on top.
    pub fn new(subject: &Subject, keys: Value) -> Result<Self> {
        let mut config = json!({
            "cniVersion": "1.1.0", "name": NAME, "deviceID": subject.first.device, "dataDir": subject.data_dir,
        });
        if !subject.has_usable_rdma {
            config["rdma"] = json!({"isolation": "off"});
        }
        if subject.is_infiniband() && subject.had_zero_guid() {
            config["guid"] = json!(subject.guid);
        }
        if !subject.is_infiniband() {
            config["link_state"] = json!(subject.is_disabled().then_some("auto"));
            // While the check is on, ADD sets the admin MAC.
            config["spoofchk"] = json!(subject.has_guid_from_elsewhere().then_some("off"));
        }
        for (key, value) in keys.as_object().into_iter().flatten() {
            config[key] = value.clone();
        }
        let container_id = format!("{NAME}-{}", process::id()).parse()?;
        Ok(Self {
            config,
            attachment: Attachment {
                container_id,
                ifname: IFNAME.parse()?,
            },
        })
    }

    fn call(config: &Value) -> Result<Call> {
        Call::rehearsal("cni-sriov-rdma", serde_json::to_vec(config)?)
    }

    pub async fn add(&self, scratch: &Scratch) -> Result<NetworkResult> {
        SriovRdma
            .add(
                &Self::call(&self.config)?,
                &self.attachment,
                &scratch.path(),
            )
            .await
    }

    pub async fn check(&self, scratch: &Scratch, result: &NetworkResult) -> Result<()> {
        let mut config = self.config.clone();
        config["prevResult"] = json!({"cniVersion": "1.1.0", "interfaces": result.interfaces});
        SriovRdma
            .check(&Self::call(&config)?, &self.attachment, &scratch.path())
            .await
    }

    pub async fn del(&self) -> Result<()> {
        SriovRdma
            .del(&Self::call(&self.config)?, &self.attachment, None)
            .await
    }
}
