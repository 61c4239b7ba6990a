//! Keeping a requested MAC, GUID or RDMA name to one function of the node.

use std::collections::BTreeSet;
use std::fmt::{self, Display};

use anyhow::{Context, Result};
use model::ErrorKind;
use netlink::{Guid, Mac, Rdma, VfSetting};

use sandbox::{Lock, Owner};
use topology::DeviceId;

use vf::{Change, DeviceLock, DevicePlan, HostDevices, Journal, RDMA_NAME_REMEDY, Role, VfRequest};

use crate::release::Releaser;
use crate::{AddressSource, upstream};

#[derive(Clone, Debug, PartialEq, Eq)]
enum Identity {
    Mac(Mac),
    Guid(Guid),
    RdmaName(String),
}

/// Keeps other ADDs from the same identities. The locks are held until the journal names those identities.
#[derive(Debug)]
pub struct IdentityLocks(Vec<Lock>);

impl Drop for IdentityLocks {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|lock| _ = lock.remove());
    }
}

/// Undoes each dead owner that holds an identity which `request` asks for, and refuses one that is in use.
///
/// The caller must hold no device's lock yet: this function takes the locks of other devices.
pub async fn reserve(
    releaser: &Releaser<'_, impl AddressSource>,
    device: &DeviceId,
    index: Option<u32>,
    request: &VfRequest,
    owner: &Owner,
) -> Result<IdentityLocks> {
    let name = match &request.rdma.name {
        Some(name) => Some(name.for_function(device, index)),
        // Since Linux 7.3 two namespaces can have one name, and rdma_cm would change the wrong device.
        None if request
            .rdma
            .settings
            .iter()
            .any(|setting| setting.is_of_rdma_cm()) =>
        {
            releaser.node.sysfs.rdma_names(device)?.pop()
        }
        None => None,
    };
    let name = name.map(Identity::RdmaName);
    let mut locks = IdentityLocks(Vec::new());
    for identity in [
        request.mac.map(Identity::Mac),
        request.guid.map(Identity::Guid),
        name,
    ]
    .into_iter()
    .flatten()
    {
        let lock_name = format!("{:032x}", sandbox::digest(&[&identity.to_string()]));
        locks.0.push(vf::lock_named(&lock_name).await?);
        match (
            free_from_others(releaser, &identity, device, owner).await,
            identity,
        ) {
            (Err(error), Identity::RdmaName(_)) => {
                return Err(ErrorKind::InvalidConfig
                    .error(format_args!("{error:#}; or else: {RDMA_NAME_REMEDY}")));
            }
            (cleared, _) => cleared?,
        }
    }
    Ok(locks)
}

async fn free_from_others(
    releaser: &Releaser<'_, impl AddressSource>,
    identity: &Identity,
    own: &DeviceId,
    owner: &Owner,
) -> Result<()> {
    let node = releaser.node;
    let mut journals = Vec::new();
    for journal in releaser.store.readable()? {
        if identity.is_in(&journal.plan) && journal.is_of_present_device(node)? {
            journals.push(journal);
        }
    }
    // The ports of a bond share a MAC. One PF could not tell two such VFs apart.
    let is_partner = |journal: &&Journal| {
        matches!(identity, Identity::Mac(_))
            && journal.owner.container_id == owner.container_id
            && node.sysfs.pf_of(&journal.plan.device).ok() != node.sysfs.pf_of(own).ok()
    };
    let allowed: Vec<&DeviceId> = journals
        .iter()
        .filter(is_partner)
        .map(|it| &it.plan.device)
        .chain([own])
        .collect();
    let mut holders = identity.functions(node)?;
    holders.extend(journals.iter().map(|journal| journal.plan.device.clone()));
    holders.retain(|holder| !allowed.contains(&holder));
    for holder in &holders {
        let undo = async {
            let lock = DeviceLock::acquire(holder).await?;
            for role in [Role::RdmaOnly, Role::Function] {
                releaser.reclaim(&lock, role, None).await?;
            }
            upstream::reclaim(node, &lock, Role::Function).await
        };
        undo.await
            .with_context(|| format!("{identity}, which another function of this node has"))?;
    }
    let remaining = if holders.is_empty() {
        holders
    } else {
        identity.functions(node)?
    };
    remaining.iter().find(|holder| !allowed.contains(holder)).map_or(Ok(()), |holder| {
        Err(ErrorKind::InvalidConfig.error(format_args!(
            "{identity}, which {holder} of this node has as its own: ask for another, or change that function's"
        )))
    })
}

impl Identity {
    /// Whether the plan's device has this identity in its pod, or gets this identity back at the undo.
    fn is_in(&self, plan: &DevicePlan) -> bool {
        let DevicePlan {
            original, changes, ..
        } = plan;
        let mut settings = original
            .settings
            .iter()
            .chain(changes.iter().filter_map(|change| match change {
                Change::Setting(setting) => Some(setting),
                _ => None,
            }));
        settings.any(|setting| self.is_set_by(*setting))
            || match self {
                Self::Mac(mac) => {
                    changes.contains(&Change::Mac(*mac))
                        || original
                            .link
                            .as_ref()
                            .is_some_and(|it| it.mac == Some(*mac))
                }
                Self::Guid(guid) => original
                    .rdma
                    .as_ref()
                    .is_some_and(|rdma| rdma.guid == *guid),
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

    /// The functions that have this identity on the host: by their links, their RDMA devices, or their settings on a PF.
    fn functions(&self, node: &HostDevices) -> Result<BTreeSet<DeviceId>> {
        let mut found = BTreeSet::new();
        if matches!(self, Self::RdmaName(_)) {
            return Ok(found);
        }
        for link in node.host.netlink.links()? {
            let Some(device) = link
                .device
                .as_ref()
                .and_then(|device| device.parse::<DeviceId>().ok())
            else {
                continue;
            };
            if let DeviceId::Pci(pf) = device
                && node.sysfs.max_vfs(pf) > 0
            {
                let settings = node.host.netlink.settings_of_all_vfs(link.index)?;
                let has_it = |index| {
                    settings
                        .iter()
                        .any(|(vf, setting)| Some(*vf) == index && self.is_set_by(*setting))
                };
                found.extend(
                    node.sysfs
                        .virtual_functions(pf)?
                        .into_iter()
                        .filter(|vf| has_it(vf.index))
                        .map(|vf| vf.id),
                );
            }
            found.extend(
                link.mac()
                    .is_some_and(|mac| *self == Self::Mac(mac))
                    .then_some(device),
            );
        }
        if let Self::Guid(guid) = self {
            let devices = node
                .host
                .rdma
                .as_ref()
                .map_or(Ok(Vec::new()), Rdma::devices)?;
            let having = devices.iter().filter(|device| device.node_guid == guid.0);
            found.extend(having.filter_map(|device| node.sysfs.function_of_rdma(&device.name)));
        }
        Ok(found)
    }
}

impl Display for Identity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mac(mac) => write!(formatter, "mac is {mac}"),
            Self::Guid(guid) => write!(formatter, "the GUID is {guid}"),
            Self::RdmaName(name) => write!(formatter, "the RDMA device's name is {name}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plan_holds_the_guid_that_it_sets_and_the_one_that_it_will_restore() {
        let mut plan =
            serde_json::from_str::<Journal>(include_str!("../../vf/fixtures/journal-v1.json"))
                .unwrap()
                .plan;
        let (own, requested) = (
            plan.original.rdma.as_ref().unwrap().guid,
            Guid(0x0240_00ff_fe00_7777),
        );
        let holds =
            |plan: &DevicePlan| [own, requested].map(|guid| Identity::Guid(guid).is_in(plan));
        assert_eq!(holds(&plan), [true, false]);
        plan.changes
            .push(Change::Setting(VfSetting::PortGuid(requested)));
        assert_eq!(holds(&plan), [true, true]);
    }
}
