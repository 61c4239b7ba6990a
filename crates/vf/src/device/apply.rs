//! Making a plan's changes.

use anyhow::{Context, Error, Result};
use log::{debug, warn};
use model::{ErrorKind, InterfaceName};
use netlink::{Errno, Link, LinkChange, errno_of};

use super::{HostDevices, NetnsHandle, roce, tos};
use crate::{Change, Plan, RdmaSetting};

pub(crate) const RDMA_NAME_REMEDY: &str =
    "RDMA names are unique on the whole node; put {vf} in rdma.name, and give each PF its own name";

impl HostDevices {
    /// Makes the changes in order, up to the first that fails. The plan must be in a journal by now.
    pub async fn apply(
        &self,
        plan: &Plan,
        pod: &NetnsHandle,
        ifname: &InterfaceName,
    ) -> Result<()> {
        for change in &plan.changes {
            debug!("{}: {change}", plan.device);
            let outcome = self.make(plan, change, pod, ifname).await;
            outcome
                .map_err(|error| self.explain(plan, change, error))
                .with_context(|| format!("{}: cannot {change}", plan.device))?;
        }
        Ok(())
    }

    async fn make(
        &self,
        plan: &Plan,
        change: &Change,
        pod: &NetnsHandle,
        ifname: &InterfaceName,
    ) -> Result<()> {
        let rdma_name = || plan.rdma_name().context("there is no RDMA device");
        match change {
            Change::MendGuid { mac, is_optional } => match self.mend_guid(plan, *mac).await {
                Err(error) if *is_optional => {
                    Self::check_uverbs(plan, &self.host, &self.required_host_rdma(plan)?)?;
                    warn!(
                        "{} keeps its zero node GUID, so RDMA connections will fail: {error:#}",
                        plan.device
                    );
                    Ok(())
                }
                outcome => outcome,
            },
            // Some drivers reset the VF even for a value that it has, and others refuse their only one.
            Change::Setting(setting) if plan.original.settings.contains(setting) => Ok(()),
            Change::Setting(setting) => self.vf_handle(plan)?.set(*setting),
            Change::Rebind => self.rebind_for_pod(plan, None).await,
            Change::Mac(mac) => {
                self.set_macs(
                    plan,
                    plan.index.map(|_| *mac),
                    plan.original.link.as_ref().map(|_| *mac),
                )
                .await
            }
            Change::Mtu(mtu) => {
                let (side, link) = self.link_before_its_move(plan, pod)?;
                match side.change_link(&link, LinkChange::Mtu(*mtu)) {
                    // Only at carrier does IPoIB learn its real limit, which the caller then names.
                    Err(error)
                        if link.is_infiniband
                            && *mtu > link.mtu
                            && errno_of(&error) == Some(Errno::EINVAL) =>
                    {
                        Ok(())
                    }
                    outcome => outcome,
                }
            }
            Change::DropAlternativeName(name) => match self.link_before_its_move(plan, pod)? {
                (side, link) if link.alternative_names.contains(name) => {
                    side.change_link(&link, LinkChange::RemoveAlternativeName(name))
                }
                _ => Ok(()),
            },
            Change::RenameRdma(name) => self
                .host
                .rdma_core()?
                .rename(self.required_host_rdma(plan)?.index, name),
            Change::RdmaSetting(setting) => {
                roce::write(&self.sysfs, rdma_name()?, *setting)?;
                if let RdmaSetting::Tos(value) = setting {
                    tos::publish(pod, rdma_name()?, *value)
                } else {
                    Ok(())
                }
            }
            Change::MoveRdma => self.move_rdma(plan, pod).await,
            Change::MoveLink(name) => {
                // To a link that is in the pod already, this only gives the name.
                let (side, link) = self.link_before_its_move(plan, pod)?;
                side.change_link(
                    &link,
                    LinkChange::NamespaceAndName(&pod.namespace, name.as_str()),
                )?;
                let link = pod
                    .netlink
                    .link_named(name.as_str())?
                    .context("it has left the pod again")?;
                pod.change_link(&link, LinkChange::Up)
            }
            Change::RemoveSoftRdma => {
                let original = plan.original.rdma.as_ref().context("there is none")?;
                self.remove_soft_rdma(&original.name, &self.host).await
            }
            Change::AddSoftRdma(name) => self.add_soft_rdma(name, pod, ifname.as_str()).await,
        }
    }

    /// An IPoIB link is made anew when its RDMA device moves: on the host, or since Linux 6.17 in the pod.
    fn link_before_its_move<'a>(
        &'a self,
        plan: &Plan,
        pod: &'a NetnsHandle,
    ) -> Result<(&'a NetnsHandle, Link)> {
        if let Some(link) = self.host_link(&plan.device)? {
            return Ok((&self.host, link));
        }
        match pod.link_of(&plan.device)? {
            Some(link) => Ok((pod, link)),
            None => Ok((&self.host, self.required_host_link(&plan.device)?)),
        }
    }

    /// Adds the cause and the remedy to a refusal of the kernel's, where they are known.
    fn explain(&self, plan: &Plan, change: &Change, error: Error) -> Error {
        let Some(errno) = errno_of(&error) else {
            return error;
        };
        let representor = self.representor(&plan.device, plan.index).ok().flatten();
        let (code, remedy) = match (change, errno, representor) {
            (Change::Setting(_), Errno::EOPNOTSUPP, Some(Link { name, .. })) => {
                return ErrorKind::UnsupportedField.error(format_args!(
                    "{error:#}: its PF is in switchdev mode, where that is left to the bridge of its representor \
                     {name}; set it on that port of the bridge, and remove the key"
                ));
            }
            (Change::Setting(_), Errno::EPERM, _) => (
                ErrorKind::UnsupportedField,
                "this host does not manage the NIC's switch, as with a BlueField in DPU mode; make the setting on the \
                 DPU, and remove the key",
            ),
            (
                Change::Setting(_) | Change::Mac(_) | Change::Mtu(_),
                Errno::EOPNOTSUPP | Errno::EPROTONOSUPPORT | Errno::EINVAL | Errno::ERANGE,
                _,
            ) => (
                ErrorKind::UnsupportedField,
                "the NIC's driver does not support that; change the value, or remove the key",
            ),
            (
                Change::RenameRdma(_) | Change::AddSoftRdma(_) | Change::MoveRdma,
                Errno::EEXIST | Errno::ENFILE,
                _,
            ) => (ErrorKind::InvalidConfig, RDMA_NAME_REMEDY),
            (Change::AddSoftRdma(_), ..) => (
                ErrorKind::UnsupportedField,
                "rdma.soft needs the rdma_rxe of a kernel in which it works inside namespaces",
            ),
            (Change::MoveRdma, Errno::EOPNOTSUPP, _) => (
                ErrorKind::UnsupportedField,
                "its driver cannot do that; use the shared RDMA namespace mode on this node",
            ),
            _ => return error,
        };
        code.error(format_args!("{error:#}: {remedy}"))
    }
}
