//! Giving an idle VF a node GUID, by the same steps as ADD.

use anyhow::{Context, Result, ensure};
use netlink::{Guid, Link, Mac, VfSetting};
use vf::{Change, Node, Original, Plan, Request};

use crate::doctor::inventory::{Pf, Vf};

/// The caller holds the VF's lock. Unless it `may_renumber`, a rebind that would change the `uverbsN` is refused.
pub async fn renew(node: &Node, pf: &Pf, vf: &Vf, may_renumber: bool) -> Result<()> {
    let (device, index) = (vf.function.id.clone(), vf.function.index);
    let uplink = pf.link.as_ref().context("its PF has no link: bind that to its network driver")?;
    // The link stays where it is, so the host stands in for the pod and this name is never used.
    let ifname = "unused".parse()?;
    let mut request = Request::default();
    request.rdma.may_renumber = may_renumber;
    let mut original = node.observe((&device, index), &request, &node.host, &ifname).await?.original;
    let changes = changes(uplink, index.unwrap_or_default(), &original);
    // The link is to take the admin MAC, and not get back one that it may share.
    original.link.iter_mut().for_each(|link| link.mac = None);
    node.apply(&Plan { device, index, original, changes }, &node.host, &ifname).await?;
    let renewed = Vf::observe(node, vf.function.clone())?;
    ensure!(renewed.guid_flaw(&[]).is_none(), "its driver did not take the GUID: set one with the vendor's tools");
    Ok(())
}

fn changes(pf: &Link, index: u32, original: &Original) -> Vec<Change> {
    // From the PF's own address, so that it is the same at every boot and differs from every other node's.
    // Of an IPoIB address only the last 8 bytes, the port's GUID, are.
    let lasting = &pf.hardware_address[pf.hardware_address.len().saturating_sub(8)..];
    let seed = sandbox::digest(&[&format!("{lasting:02x?}"), &index.to_string()]);
    let [a, b, c, d, e, f, g, h, ..] = seed.to_be_bytes();
    let local_unicast = a & !1 | 2;
    if pf.is_infiniband {
        let guid = Guid(u64::from_be_bytes([local_unicast, b, c, d, e, f, g, h]));
        let settings = [VfSetting::NodeGuid(guid), VfSetting::PortGuid(guid)].map(Change::Setting);
        return settings.into_iter().chain([Change::Rebind]).collect();
    }
    // An admin MAC that an operator has set only waits for a rebind. If it has given a shared GUID, it must go.
    let is_blank = original.rdma.as_ref().is_some_and(|rdma| rdma.guid.is_blank());
    let kept = original.settings.iter().find_map(|setting| match setting {
        VfSetting::Mac(mac) if is_blank && mac.is_assignable() => Some(*mac),
        _ => None,
    });
    vec![Change::MendGuid { mac: kept.unwrap_or(Mac([local_unicast, b, c, d, e, f])), is_optional: false }]
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    // The lab has no InfiniBand.
    #[test]
    fn on_infiniband_every_vf_of_every_pf_gets_its_own_guids_and_a_rebind() {
        let mut guids = HashSet::new();
        for (pf, index) in (0..64).flat_map(|pf| (0..16).map(move |index| (pf, index))) {
            let pf = Link { is_infiniband: true, hardware_address: vec![pf; 20], ..Link::default() };
            let [
                Change::Setting(VfSetting::NodeGuid(node)),
                Change::Setting(VfSetting::PortGuid(port)),
                Change::Rebind,
            ] = changes(&pf, index, &Original::default())[..]
            else {
                panic!("those are not the steps for InfiniBand");
            };
            assert!(node == port && !node.is_blank() && guids.insert(node));
        }
    }
}
