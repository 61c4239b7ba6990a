//! Who gives a VF its node GUID. ADD, `railyard prepare` and the agent all decide that here.
//!
//! On Ethernet a GUID only has to be unique, so a missing GUID is generated. On InfiniBand the subnet manager puts a
//! port into partitions by its GUID, so a GUID is generated only if an operator asks.

use anyhow::Result;
use log::warn;
use model::ErrorKind;
use netlink::{Guid, Link, Mac, VfSetting};
use topology::PciAddress;

use super::{
    DeviceChange, DevicePlan, Isolation, Observed, Original, RdmaOrigin, RdmaState, VfRequest,
    guid_in,
};

/// Whether InfiniBand VFs may be given GUIDs that the subnet manager has not been told of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum InfinibandGuids {
    /// GUIDs are left to the network's config, or to the operator.
    #[default]
    Keep,
    /// GUIDs are generated, for a fabric whose default partition takes every port.
    Generate,
}

/// How an idle VF whose node GUID is zero or shared gets one of its own.
#[derive(Clone, Copy, Debug)]
pub struct GuidRepair<'a> {
    pf: &'a Link,
    address: PciAddress,
}

impl<'a> GuidRepair<'a> {
    /// The repair of this PF's VFs; none where their GUIDs are not Railyard's to choose.
    pub fn for_pf(pf: &'a Link, address: PciAddress, infiniband: InfinibandGuids) -> Option<Self> {
        (!pf.is_infiniband || infiniband == InfinibandGuids::Generate)
            .then_some(Self { pf, address })
    }

    /// A plan whose undo keeps the new GUID.
    pub(crate) fn plan(self, observed: &Observed) -> DevicePlan {
        let index = observed.index.unwrap_or_default();
        let mut plan = observed.plan(Vec::new());
        let original = &mut plan.original;
        if self.pf.is_infiniband {
            let present = original.node_guid().unwrap_or_default();
            let guid = self
                .hashes(index)
                .map(|bytes| Guid(u64::from_be_bytes(bytes)))
                .find(|guid| *guid != present)
                .unwrap_or_default();
            let guids = [VfSetting::NodeGuid(guid), VfSetting::PortGuid(guid)];
            // Undo makes the device as `original` says, so with these GUIDs there, undo does the whole repair.
            original
                .settings
                .retain(|setting| guid_in(*setting).is_none());
            original.settings.extend(guids);
            if let Some(rdma) = &mut original.rdma {
                rdma.guid = guid;
            }
            plan.changes.extend(guids.map(DeviceChange::Setting));
            plan.changes.push(DeviceChange::Rebind);
        } else {
            let macs = self
                .hashes(index)
                .map(|[a, b, c, d, e, f, ..]| Mac([a, b, c, d, e, f]));
            let mac = choose_admin_mac(original, macs).unwrap_or_default();
            plan.changes.push(DeviceChange::AssignGuid {
                mac,
                is_optional: false,
            });
        }
        plan
    }

    /// Two locally administered identifiers that are the same at every boot, and differ from every other VF's.
    fn hashes(self, index: u32) -> impl Iterator<Item = [u8; 8]> {
        let Self { pf: link, address } = self;
        // Of an IPoIB address only the last 8 bytes, the port's GUID, are stable.
        let stable = |bytes: &[u8]| format!("{:02x?}", &bytes[bytes.len().saturating_sub(8)..]);
        // The ports of a bond all have the bond's MAC.
        let pf = match link.permanent_address.as_slice() {
            [] => format!("{}{address}", stable(&link.hardware_address)),
            permanent => stable(permanent),
        };
        [index.to_string(), format!("{index}+")]
            .into_iter()
            .map(move |vf| {
                let [a, b, c, d, e, f, g, h, ..] = sandbox::digest(&[&pf, &vf]).to_be_bytes();
                [a & !1 | 2, b, c, d, e, f, g, h]
            })
    }
}

/// The admin MAC from which an Ethernet VF's driver is to derive a new GUID.
///
/// While the GUID is zero, an admin MAC that an operator has set only waits for a rebind, and is kept. An admin MAC
/// that has produced a shared GUID must give way to one of `others`.
fn choose_admin_mac(original: &Original, others: impl IntoIterator<Item = Mac>) -> Option<Mac> {
    let admin = original.admin_mac();
    if admin.is_some_and(Mac::is_assignable) && original.node_guid().is_none_or(Guid::is_blank) {
        return admin;
    }
    others
        .into_iter()
        .find(|mac| Some(*mac) != admin && mac.is_assignable())
}

/// Refuses an InfiniBand VF that has no GUID, for an ADD that brings none.
pub fn require_own_on_infiniband(observed: &Observed) -> Result<()> {
    let reported = observed.original.settings.iter().copied().find_map(guid_in);
    let guid = observed.original.node_guid().or(reported);
    match guid.filter(|guid| guid.is_blank()) {
        None => Ok(()),
        Some(guid) => Err(ErrorKind::InvalidConfig.error(format_args!(
            "{} has the GUID {guid}, which is no GUID: give it one through the infinibandGUID capability or the guid \
             key, or on the node with `ip link set PF vf N node_guid GUID port_guid GUID` and a rebind; if the default \
             partition takes every port, `railyard prepare --generate-guids` does that",
            observed.device
        ))),
    }
}

/// What an ADD does about a zero GUID on Ethernet.
pub fn assignment(
    request: &VfRequest,
    observed: &Observed,
    rdma: &RdmaState,
) -> Result<Vec<DeviceChange>> {
    if !rdma.guid.is_blank()
        || observed
            .uplink
            .as_ref()
            .is_some_and(|uplink| uplink.is_infiniband)
    {
        return Ok(Vec::new());
    }
    let is_unused = request.rdma.isolation == Isolation::Stays;
    let is_optional = is_unused || request.compat_mode.is_upstream();
    if let Some(mac) = choose_admin_mac(&observed.original, observed.original.link_mac())
        && observed.index.is_some()
        && rdma.origin == RdmaOrigin::Function
    {
        return Ok(vec![DeviceChange::AssignGuid { mac, is_optional }]);
    }
    let message = format!(
        "the node GUID of {} is zero, so connections through rdma_cm fail, and it cannot be replaced from here: give {} a \
         MAC through its PF (`ip link set PF vf N mac MAC`, or `devlink port function set PORT hw_addr MAC`) and \
         rebind its driver",
        rdma.name, observed.device
    );
    if !is_optional {
        return Err(ErrorKind::Internal.error(message));
    }
    if !is_unused {
        warn!("{message}");
    }
    Ok(Vec::new())
}
