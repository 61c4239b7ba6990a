//! Making a plan's changes.

use anyhow::{Context, Error, Result};
use cni::{Code, InterfaceName};
use log::{debug, warn};
use netlink::{Errno, LinkChange, errno_of};

use super::{Node, Side, roce};
use crate::{Change, Plan};

impl Node {
    /// Makes the changes in order, up to the first that fails. The plan must be in a journal by now.
    pub async fn apply(&self, plan: &Plan, pod: &Side, ifname: &InterfaceName) -> Result<()> {
        for change in &plan.changes {
            debug!("{}: {change}", plan.device);
            let outcome = self.make(plan, change, pod, ifname).await;
            outcome
                .map_err(|error| explain(change, error))
                .with_context(|| format!("{}: cannot {change}", plan.device))?;
        }
        Ok(())
    }

    async fn make(&self, plan: &Plan, change: &Change, pod: &Side, ifname: &InterfaceName) -> Result<()> {
        let on_link = |change| self.host.netlink.change_link(self.required_host_link(&plan.device)?.index, change);
        let rdma_name = || plan.rdma_name().context("there is no RDMA device");
        match change {
            Change::MendGuid { mac, is_optional } => match self.mend_guid(plan, *mac).await {
                Err(error) if *is_optional => {
                    Self::check_uverbs(plan, &self.host, &self.required_host_rdma(plan)?)?;
                    warn!("{} keeps its zero node GUID, so RDMA connections will fail: {error:#}", plan.device);
                    Ok(())
                }
                outcome => outcome,
            },
            // Some drivers reset the VF even for a value that it has, and others refuse their only one.
            Change::Setting(setting) if plan.original.settings.contains(setting) => Ok(()),
            Change::Setting(setting) => self.slot(plan)?.set(*setting),
            Change::Rebind => self.rebind_for_pod(plan, None).await,
            Change::Mac(mac) => {
                self.set_macs(plan, plan.index.map(|_| *mac), plan.original.link.as_ref().map(|_| *mac)).await
            }
            Change::Mtu(mtu) => on_link(LinkChange::Mtu(*mtu)),
            Change::DropAlternativeName(name) => on_link(LinkChange::RemoveAlternativeName(name)),
            Change::RenameRdma(name) => self.host.rdma_core()?.rename(self.required_host_rdma(plan)?.index, name),
            Change::RdmaSetting(setting) => roce::write(&self.sysfs, rdma_name()?, *setting),
            Change::MoveRdma => self.move_rdma(plan, pod).await,
            Change::MoveLink(name) => {
                on_link(LinkChange::NamespaceAndName(&pod.namespace, name.as_str()))?;
                let link = pod.netlink.link_named(name.as_str())?.context("it has left the pod again")?;
                pod.netlink.change_link(link.index, LinkChange::Up)
            }
            Change::RemoveSoftRdma => {
                let original = plan.original.rdma.as_ref().context("there is none")?;
                self.remove_soft_rdma(&original.name, &self.host).await
            }
            Change::AddSoftRdma(name) => self.add_soft_rdma(name, pod, ifname.as_str()).await,
        }
    }
}

/// Adds the remedy to a refusal of the kernel's, where there is one.
fn explain(change: &Change, error: Error) -> Error {
    let Some(errno) = errno_of(&error) else { return error };
    let (code, remedy) = match (change, errno) {
        (
            Change::Setting(_) | Change::Mac(_) | Change::Mtu(_),
            Errno::EOPNOTSUPP | Errno::EPROTONOSUPPORT | Errno::EINVAL | Errno::ERANGE,
        ) => (Code::UNSUPPORTED_FIELD, "the NIC's driver does not support that; change the value, or remove the key"),
        (Change::RenameRdma(_) | Change::AddSoftRdma(_), Errno::EEXIST | Errno::ENFILE) => (
            Code::INVALID_CONFIG,
            "RDMA names are unique on the whole node; put {vf} in rdma.name, and give each PF its own name",
        ),
        (Change::AddSoftRdma(_), _) => {
            (Code::UNSUPPORTED_FIELD, "rdma.soft needs the rdma_rxe of a kernel in which it works inside namespaces")
        }
        (Change::MoveRdma, Errno::EOPNOTSUPP) => {
            (Code::UNSUPPORTED_FIELD, "its driver cannot do that; use the shared RDMA namespace mode on this node")
        }
        _ => return error,
    };
    code.error(format_args!("{error:#}: {remedy}"))
}
