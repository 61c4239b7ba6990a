//! An interface's VF, PF, RDMA device, GIDs and counters.

use anyhow::Result;
use netlink::Guid;
use topology::DeviceId;
use vf::{Journal, Outage, spoof_check_mismatch};

use super::{Interface, REPLACE};
use crate::doctor::nics;
use crate::host::rails::Rail;
use crate::report::finding::{Finding, listed};

/// Parts of the names that drivers give to what should not happen. Not `link_downed`, which attaching counts too.
const RDMA_TROUBLE: [&str; 7] = [
    "_err",
    "discard",
    "dropped",
    "out_of_",
    "duplicate",
    "retrans",
    "timeout",
];
/// Not `rx_dropped`, which also counts each frame of a protocol that the pod does not speak, such as LLDP.
const LINK_TROUBLE: [&str; 3] = ["rx_errors", "tx_errors", "tx_dropped"];

impl Interface<'_> {
    pub fn check_function(&self) -> Result<Vec<Finding>> {
        let (link, topic) = (&self.link, self.topic("vf"));
        let Some(device) = self.device() else {
            let message = format!(
                "it is a {} link, not a VF",
                link.kind.as_deref().unwrap_or("virtual")
            );
            return Ok(vec![
                topic.note(message, "see the manual of the plugin that made it"),
                self.check_carrier(None),
            ]);
        };
        // The plugin's own CHECK: the PF's settings for the VF, its MAC and MTU, and its device file.
        let journal = self.attachment.journal.as_ref();
        let verified = journal.map(|Journal { plan, owner, .. }| {
            vf::verify(
                self.node,
                plan,
                &vf::current_settings(self.node, plan)?,
                &self.inside.side,
                &owner.ifname,
            )
        });
        let number = self
            .node
            .sysfs
            .function(&device)
            .ok()
            .and_then(|function| function.index);
        let described = number.map_or(device.to_string(), |number| {
            format!("{device}, VF {number}")
        });
        let mut findings = vec![match verified {
            Some(Err(error)) => topic.warning(
                format!("{described}, has changed since ADD: {error:#}"),
                REPLACE,
            ),
            _ => topic.ok(format!(
                "{described}, on network {}",
                self.attachment.owner.network
            )),
        }];
        match self.node.pf_link(&device) {
            Ok(pf) => {
                let mtu = self.topic("mtu");
                let is_chosen = journal.is_some_and(|journal| journal.plan.mtu().is_some());
                let odd = nics::excess_mtu(&mtu, link, &pf)
                    .or(nics::small_mtu(&mtu, link, &pf).filter(|_| !is_chosen));
                findings.push(nics::carrier(
                    &self.topic("pf"),
                    &pf,
                    vf::outage_of_pf(&self.node, &device)?.as_ref(),
                ));
                findings.push(odd.unwrap_or(mtu.ok(nics::describe_mtu(link))));
                findings.extend(self.check_port(&device, number)?);
            }
            Err(error) => findings.push(
                self.topic("pf")
                    .fault(error, "run `railyard doctor` on the node"),
            ),
        }
        let outage = (!link.has_carrier)
            .then(|| vf::why_no_carrier(&self.node, &device, number).ok())
            .flatten();
        findings.push(self.check_carrier(outage));
        Ok(findings)
    }

    /// What stops the VF's frames inside the NIC, although it has carrier.
    fn check_port(&self, device: &DeviceId, number: Option<u32>) -> Result<Vec<Finding>> {
        let settings = number.map_or(Ok(Vec::new()), |number| {
            self.node.settings_of(device, number)
        })?;
        let remedy =
            format!("let nothing but cni-sriov-rdma's mac key change its MAC, and {REPLACE}");
        let mismatch = spoof_check_mismatch(
            self.node.sysfs.driver(device)?.as_deref(),
            &settings,
            &self.link,
        );
        let mismatch = mismatch.map(|mismatch| self.topic("spoofchk").fault(mismatch, remedy));
        let representor = self
            .node
            .representor(device, number)?
            .filter(|link| link.is_up);
        let unbridged = representor.as_ref().and_then(Outage::from_representor);
        Ok(mismatch
            .into_iter()
            .chain(unbridged.map(|it| self.topic("representor").warning(it.cause, it.remedy)))
            .collect())
    }

    fn check_carrier(&self, outage: Option<Outage>) -> Finding {
        let topic = self.topic("carrier");
        match (self.link.is_up, self.link.has_carrier) {
            (false, _) => topic.fault("it is down, and has lost its routes", REPLACE),
            (true, false) => match outage {
                Some(Outage { cause, remedy }) => {
                    topic.fault(format!("it has no carrier, and {cause}"), remedy)
                }
                None => topic.fault("it has no carrier", "see that the link below it is up"),
            },
            (true, true) => topic.ok("it is up"),
        }
    }

    pub fn check_rdma(&self) -> Result<Vec<Finding>> {
        let Some(rail) = self.rail() else {
            return Ok(vec![self.without_rdma()?]);
        };
        let (topic, Rail { device, port, .. }) = (self.topic("rdma"), rail);
        let (name, guid) = (&device.name, Guid(device.node_guid));
        let mut findings = vec![if guid.is_blank() {
            let remedy = "delete the pod, and run `railyard prepare` on the node";
            topic.fault(
                format!("the node GUID of {name} is zero, so connections fail"),
                remedy,
            )
        } else if !port.is_active {
            let remedy =
                "see that the link has carrier, and on InfiniBand that a subnet manager runs";
            topic.fault(
                format!("port {} of {name} is not active", port.number),
                remedy,
            )
        } else {
            topic.ok(format!("{name} port {}, node GUID {guid}", port.number))
        }];
        let topic = self.topic("gid");
        for &address in self.addresses.iter().filter(|_| rail.is_roce()) {
            findings.push(match rail.gid_index(&self.inside.rdma_sysfs, address)? {
                Some(index) => topic.ok(format!("RoCE v2 for {address} is at index {index}")),
                None => topic.fault(
                    format!("{name} has no RoCE v2 GID for {address}"),
                    "see that the link is up, that RoCE is enabled on the NIC, and that its GID table is not full",
                ),
            });
        }
        Ok(findings)
    }

    fn without_rdma(&self) -> Result<Finding> {
        let topic = self.topic("rdma");
        let plan = self
            .attachment
            .journal
            .as_ref()
            .map(|journal| &journal.plan);
        let on_host = self
            .device()
            .map_or(Ok(Vec::new()), |device| self.node.sysfs.rdma_names(&device))?;
        Ok(
            match (plan.and_then(vf::DevicePlan::rdma_name), on_host.first()) {
                (Some(name), _) if plan.is_some_and(vf::DevicePlan::moves_rdma) => {
                    topic.fault(format!("its RDMA device {name} has left the pod"), REPLACE)
                }
                (_, Some(name)) => topic.warning(
                    format!("its RDMA device {name} is on the host, where the pod cannot see it"),
                    "for RDMA, attach it with cni-sriov-rdma, or chain rdma after sriov",
                ),
                (Some(name), None) => {
                    topic.fault(format!("its RDMA device {name} is gone"), REPLACE)
                }
                (None, None) => topic.note(
                    "it has no RDMA device",
                    "for RDMA, attach a VF that has one with cni-sriov-rdma",
                ),
            },
        )
    }

    pub fn check_counters(&self) -> Result<Finding> {
        let mut counters = self.inside.sysfs.link_counters(&self.link.name)?;
        counters.retain(|name, _| LINK_TROUBLE.contains(&name.as_str()));
        if let Some(rail) = self.rail() {
            let of_port = self
                .inside
                .rdma_sysfs
                .rdma_counters(&rail.device.name, rail.port.number)?
                .into_iter();
            counters.extend(
                of_port.filter(|(name, _)| RDMA_TROUBLE.iter().any(|part| name.contains(part))),
            );
        }
        let (topic, read) = (self.topic("counters"), counters.len());
        counters.retain(|_, count| *count > 0);
        if counters.is_empty() {
            return Ok(topic.ok(format!("its {read} error counters are zero")));
        }
        Ok(topic.warning(
            listed(counters.iter().map(|(name, count)| format!("{name} is {count}"))),
            "run this again, since earlier pods count too; if they grow, check the cable, and the MTU, PFC and ECN \
             settings along the path",
        ))
    }
}
