//! The VF under test: choosing it, and restoring its state.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use netlink::{Guid, Link, Mac, VfLinkState, VfSetting};
use serde_json::json;
use topology::DeviceId;
use vf::{
    DeviceLock, HostDevices, Isolation, JournalStore, Observed, Original, UverbsNumber, VfRequest,
};

use crate::host::device_holders::{Assignment, Holders};
use crate::host::inventory::Nic;
use crate::host::vf_usage::{self, LinkUp};
use crate::host::{attachments, guids, node};

pub struct Subject {
    pub node: HostDevices,
    pub journal_store: JournalStore,
    pub data_dir: PathBuf,
    /// What the VF was like at the start.
    pub initial: Observed,
    /// The GUID to ask for on InfiniBand.
    pub guid: Guid,
    /// Whether the VF has an RDMA device that ADD accepts.
    pub has_usable_rdma: bool,
    /// False once a plain ADD has failed, since every other would fail in the same way.
    pub can_attach: bool,
}

/// The VF with this number, or else the last VF that is idle.
pub async fn choose(
    node: &HostDevices,
    options: &node::Options,
    Nic { pf, vfs }: &Nic<'_>,
    number: Option<u32>,
    holders: &Holders,
) -> Result<DeviceId> {
    let name = pf.name();
    let count = vfs.len();
    let mut refusal = match number {
        Some(number) => anyhow!("--vf is {number}, and {name} has {count} VFs: count from 0"),
        None => anyhow!("{name} has no VFs: run `railyard prepare --pf {name} --vfs 1`"),
    };
    for vf in vfs
        .iter()
        .rev()
        .filter(|vf| number.is_none() || vf.number == number)
    {
        let id = &vf.id;
        let locked = async {
            ensure!(
                vf.driver.is_some(),
                "{id} has no driver: bind it to its network driver"
            );
            if let Some(Assignment { pod, .. }) = holders.get(&id.to_string()) {
                bail!("{id} is in use by pod {pod}: delete that, or choose another VF");
            }
            // Deriving the GUID from an admin MAC could not be undone.
            let settings = vf
                .number
                .map_or(Ok(Vec::new()), |index| node.settings_of(id, index))?;
            let has_admin_mac = vf::admin_mac_in(&settings).is_some_and(Mac::is_assignable);
            ensure!(
                !has_admin_mac || guids::problem(vf, &[]).is_none(),
                "{id} has an admin MAC that waits for a rebind: run `railyard prepare --pf {name}`"
            );
            lock_idle(node, &attachments::journal_store(options), id).await
        };
        match locked.await {
            Ok(_) => return Ok(id.clone()),
            Err(error) => refusal = error.context(format!("no VF of {name} can be tested")),
        }
    }
    Err(refusal)
}

async fn lock_idle(
    node: &HostDevices,
    journal_store: &JournalStore,
    id: &DeviceId,
) -> Result<DeviceLock> {
    let lock = DeviceLock::acquire(id).await?;
    vf_usage::ensure_idle(node, journal_store, id, LinkUp::MeansInUse)?;
    ensure!(
        !vf_usage::is_configured(node, id)?,
        "{id} has an address or another link on the host: choose another VF"
    );
    Ok(lock)
}

impl Subject {
    pub async fn observe(
        node: HostDevices,
        options: &node::Options,
        id: DeviceId,
        guid: Option<Guid>,
    ) -> Result<Self> {
        let initial = vf::idle::observe(&node, &id, UverbsNumber::Keep).await?;
        ensure!(
            !guid.is_some_and(Guid::is_blank),
            "--guid stands for no GUID: use one like 02:40:00:ff:fe:00:00:01"
        );
        let digest = sandbox::digest(&[&sandbox::boot_id()?, &id.to_string()]);
        let [_, b, c, d, e, f, g, h, ..] = digest.to_be_bytes();
        Ok(Self {
            guid: guid.unwrap_or(Guid(u64::from_be_bytes([2, b, c, d, e, f, g, h]))),
            has_usable_rdma: initial.original.rdma.is_some(),
            can_attach: true,
            journal_store: attachments::journal_store(options),
            data_dir: std::path::absolute(&options.data_dir)?,
            node,
            initial,
        })
    }

    /// What this VF needs to be attached at all.
    pub fn plain_request(&self) -> VfRequest {
        let mut request = VfRequest::default();
        if !self.has_usable_rdma {
            request.rdma.isolation = Isolation::Off;
        }
        if self.is_infiniband() {
            request.guid = self.had_zero_guid().then_some(self.guid);
            return request;
        }
        // While the spoof check is on, ADD sets the admin MAC.
        if self.has_guid_from_elsewhere() {
            request.settings.push(VfSetting::SpoofCheck(false));
        }
        if self
            .initial
            .original
            .settings
            .contains(&VfSetting::LinkState(VfLinkState::Disable))
        {
            request
                .settings
                .push(VfSetting::LinkState(VfLinkState::Auto));
        }
        request
    }

    pub fn is_infiniband(&self) -> bool {
        self.initial
            .uplink
            .as_ref()
            .is_some_and(|uplink| uplink.is_infiniband)
    }

    pub fn representor(&self) -> Option<&Link> {
        self.initial.uplink.as_ref()?.representor.as_ref()
    }

    pub fn had_zero_guid(&self) -> bool {
        self.initial
            .original
            .rdma
            .as_ref()
            .is_some_and(|rdma| rdma.guid.is_blank())
    }

    /// Whether the GUID is from a vendor's tool or a DPU, so that an admin MAC would replace it for good.
    pub fn has_guid_from_elsewhere(&self) -> bool {
        let original = &self.initial.original;
        let is_from_admin_mac = |guid: Guid| {
            original
                .admin_mac()
                .is_some_and(|mac| guid.0.to_be_bytes().ends_with(&mac.0[3..]))
        };
        original
            .rdma
            .as_ref()
            .is_some_and(|rdma| !rdma.guid.is_blank() && !is_from_admin_mac(rdma.guid))
    }

    /// Keeps every ADD away from the VF, and proves that no pod has taken the VF meanwhile.
    pub async fn lock_idle(&self) -> Result<DeviceLock> {
        lock_idle(&self.node, &self.journal_store, &self.initial.device).await
    }

    pub async fn state(&self) -> Result<Original> {
        Ok(
            vf::idle::observe(&self.node, &self.initial.device, UverbsNumber::Keep)
                .await?
                .original,
        )
    }

    /// Fails with the first way in which the VF differs from `earlier`.
    pub async fn ensure_state(&self, earlier: &Original) -> Result<()> {
        let [earlier, now] =
            [earlier.clone(), self.state().await?].map(|state| self.comparable(state));
        ensure!(
            now.link == earlier.link,
            "its link was {}, and is now {}",
            json!(earlier.link),
            json!(now.link)
        );
        ensure!(
            now.rdma == earlier.rdma,
            "its RDMA device was {}, and is now {}",
            json!(earlier.rdma),
            json!(now.rdma)
        );
        for setting in &earlier.settings {
            ensure!(
                now.settings.contains(setting),
                "its PF no longer has {setting} for it"
            );
        }
        Ok(())
    }

    /// Drops what cannot be restored: a GUID of exactly zero, and the MTU of an IPoIB link that has had no carrier.
    fn comparable(&self, mut state: Original) -> Original {
        let normalize = |guid: &mut Guid| {
            if guid.is_blank() {
                *guid = Guid(0);
            }
        };
        for setting in &mut state.settings {
            if let VfSetting::NodeGuid(guid) | VfSetting::PortGuid(guid) = setting {
                normalize(guid);
            }
        }
        if let Some(rdma) = &mut state.rdma {
            normalize(&mut rdma.guid);
        }
        if self.is_infiniband()
            && let Some(link) = &mut state.link
        {
            link.mtu = None;
        }
        state
    }

    /// Each DEL has undone its own ADD, but for the replacement of a zero GUID, which is meant to last.
    pub async fn restore(&self) -> Result<()> {
        let initial = &self.initial.original;
        if self.ensure_state(initial).await.is_ok() {
            return Ok(());
        }
        let lock = self.lock_idle().await.context("it is left as it is")?;
        vf::idle::restore(&self.node, &self.journal_store, &lock, &self.initial).await?;
        if self.had_zero_guid() && self.ensure_state(initial).await.is_err() {
            vf::idle::rebind(&self.node, &self.journal_store, &[lock]).await?;
        }
        self.ensure_state(initial).await
    }
}
