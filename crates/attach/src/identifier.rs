//! Keeping a requested MAC, GUID or RDMA name to one function of the node.

use std::collections::BTreeSet;
use std::fmt::{self, Display};

use anyhow::{Context, Result};
use model::ErrorKind;
use netlink::{Guid, Mac, VfSetting};
use sandbox::{Lock, Owner};
use topology::DeviceId;
use vf::{DeviceChange, DeviceLock, DevicePlan, HostDevices, RDMA_NAME_REMEDY, Role, VfRequest};

use crate::release::Releaser;
use crate::{AddressSource, upstream};

/// A value that only one function of the node may have.
#[derive(PartialEq)]
enum Identifier {
    Mac(Mac),
    Guid(Guid),
    RdmaName(String),
}

impl Identifier {
    /// Whether the plan's device has this identifier in its pod, or gets this identifier back at the undo.
    fn is_in(&self, plan: &DevicePlan) -> bool {
        let original = &plan.original;
        let is_set_by = |change: &DeviceChange| match change {
            DeviceChange::Setting(setting) => self.is_set_by(*setting),
            DeviceChange::Mac(mac) => *self == Self::Mac(*mac),
            _ => false,
        };
        plan.changes.iter().any(is_set_by)
            || original
                .settings
                .iter()
                .any(|setting| self.is_set_by(*setting))
            || match self {
                Self::Mac(mac) => original.link_mac() == Some(*mac),
                Self::Guid(guid) => original.node_guid() == Some(*guid),
                Self::RdmaName(name) => plan.rdma_name() == Some(name),
            }
    }

    fn is_set_by(&self, setting: VfSetting) -> bool {
        match setting {
            VfSetting::Mac(mac) => *self == Self::Mac(mac),
            VfSetting::NodeGuid(guid) | VfSetting::PortGuid(guid) => *self == Self::Guid(guid),
            _ => false,
        }
    }

    /// The functions that have this identifier on the host: by their links, their RDMA devices, or their settings on a
    /// PF.
    fn functions(&self, node: &HostDevices) -> Result<BTreeSet<DeviceId>> {
        let mut found = BTreeSet::new();
        if matches!(self, Self::RdmaName(_)) {
            return Ok(found);
        }
        for link in node.host.netlink.links()? {
            let Some(device) = vf::device_of(&link) else {
                continue;
            };
            if let DeviceId::Pci(pf) = device
                && node.sysfs.max_vfs(pf) > 0
            {
                let settings = node.host.netlink.settings_of_all_vfs(link.index)?;
                for function in node.sysfs.virtual_functions(pf)? {
                    if settings.iter().any(|(index, setting)| {
                        Some(*index) == function.index && self.is_set_by(*setting)
                    }) {
                        found.insert(function.id);
                    }
                }
            }
            if link.mac().is_some_and(|mac| *self == Self::Mac(mac)) {
                found.insert(device);
            }
        }
        if let (Self::Guid(guid), Some(rdma)) = (self, &node.host.rdma) {
            for device in rdma.devices()? {
                if device.node_guid == guid.0 {
                    found.extend(node.sysfs.function_of_rdma(&device.name));
                }
            }
        }
        Ok(found)
    }
}

impl Display for Identifier {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mac(mac) => write!(formatter, "mac is {mac}"),
            Self::Guid(guid) => write!(formatter, "the GUID is {guid}"),
            Self::RdmaName(name) => write!(formatter, "the RDMA device's name is {name}"),
        }
    }
}

/// Keeps other ADDs from the same identifiers. The locks are held until the journal names those identifiers.
pub struct IdentifierLocks(Vec<Lock>);

impl Drop for IdentifierLocks {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|lock| _ = lock.remove());
    }
}

/// Undoes each dead owner that holds an identifier which `request` asks for, and refuses an identifier that is in use.
///
/// The caller must hold no device's lock yet: this function takes the locks of other devices.
pub async fn reserve(
    releaser: &Releaser<'_, impl AddressSource>,
    device: &DeviceId,
    index: Option<u32>,
    request: &VfRequest,
    owner: &Owner,
) -> Result<IdentifierLocks> {
    let uses_rdma_cm = request
        .rdma
        .settings
        .iter()
        .any(|setting| setting.is_kept_by_rdma_cm());
    let name = match &request.rdma.name {
        Some(name) => Some(name.for_function(device, index)),
        // Since Linux 7.3 two namespaces can have one name, and rdma_cm would change the wrong device.
        None if uses_rdma_cm => releaser.node.sysfs.rdma_names(device)?.pop(),
        None => None,
    };
    let identifiers = [
        request.mac.map(Identifier::Mac),
        request.guid.map(Identifier::Guid),
        name.map(Identifier::RdmaName),
    ];
    let mut locks = IdentifierLocks(Vec::new());
    for identifier in identifiers.iter().flatten() {
        let lock_name = format!("{:032x}", sandbox::digest(&[&identifier.to_string()]));
        locks.0.push(vf::lock_named(&lock_name).await?);
        let freed = free_from_others(releaser, identifier, device, owner).await;
        if let (Err(error), Identifier::RdmaName(_)) = (&freed, identifier) {
            let message = format!("{error:#}; or else: {RDMA_NAME_REMEDY}");
            return Err(ErrorKind::InvalidConfig.error(message));
        }
        freed?;
    }
    Ok(locks)
}

async fn free_from_others(
    releaser: &Releaser<'_, impl AddressSource>,
    identifier: &Identifier,
    own: &DeviceId,
    owner: &Owner,
) -> Result<()> {
    let node = releaser.node;
    let mut allowed = vec![own.clone()];
    let mut holders = BTreeSet::new();
    for journal in releaser.store.readable()? {
        if !identifier.is_in(&journal.plan) || !journal.device_is_unchanged(node)? {
            continue;
        }
        let device = journal.plan.device;
        // The ports of a bond share a MAC. One PF could not tell two such VFs apart.
        if matches!(identifier, Identifier::Mac(_))
            && journal.owner.container_id == owner.container_id
            && node.sysfs.pf_of(&device).ok() != node.sysfs.pf_of(own).ok()
        {
            allowed.push(device);
        } else {
            holders.insert(device);
        }
    }
    holders.extend(identifier.functions(node)?);
    holders.retain(|holder| !allowed.contains(holder));
    if holders.is_empty() {
        return Ok(());
    }
    for holder in &holders {
        let undo = async {
            let lock = DeviceLock::acquire(holder).await?;
            for role in [Role::RdmaOnly, Role::Function] {
                releaser.reclaim(&lock, role, None).await?;
            }
            upstream::reclaim(node, &lock, Role::Function).await
        };
        undo.await
            .with_context(|| format!("{identifier}, which another function of this node has"))?;
    }
    for holder in identifier.functions(node)? {
        if !allowed.contains(&holder) {
            let message = format!(
                "{identifier}, which {holder} of this node has as its own: ask for another, or change that function's"
            );
            return Err(ErrorKind::InvalidConfig.error(message));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plan_holds_the_guid_that_it_sets_and_the_one_that_it_will_restore() {
        let mut plan =
            serde_json::from_str::<vf::Journal>(include_str!("../../vf/fixtures/journal-v1.json"))
                .unwrap()
                .plan;
        let own = plan.original.node_guid().unwrap();
        let requested = Guid(0x0240_00ff_fe00_7777);
        let holds =
            |plan: &DevicePlan| [own, requested].map(|guid| Identifier::Guid(guid).is_in(plan));
        assert_eq!(holds(&plan), [true, false]);
        plan.changes
            .push(DeviceChange::Setting(VfSetting::PortGuid(requested)));
        assert_eq!(holds(&plan), [true, true]);
    }
}
