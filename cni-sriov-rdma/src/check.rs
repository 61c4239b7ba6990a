//! CHECK: the journal's plan and the chain's result, against the kernel.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use cni::{Call, Ipam};
use model::Failures;
use model::{Attachment, ErrorKind, InterfaceName, IpConfig, NetworkResult, WithKind};
use netlink::VfSetting;
use sandbox::record::Found;
use sandbox::{Owner, open_namespace};
use vf::{Change, HostDevices, Journal, JournalStore, NetnsHandle, Plan, Role, upstream};

use crate::addressing;
use crate::config::{self, Settings};
use crate::readiness::Watch;

pub async fn check(call: &Call, attachment: &Attachment, netns: &Path) -> Result<()> {
    config::start_log(call);
    let (settings, result) = (Settings::of(call)?, call.required_previous_result()?);
    let (owner, role) = (Owner::new(&call.network, attachment), settings.request.role);
    let (node, pod) = (
        HostDevices::open()?,
        NetnsHandle::enter(open_namespace(netns)?)?,
    );
    let journal = journal_of(&config::journal_store(call), &owner, role)?;
    let (verdict, has_addresses) = match &journal {
        Some(journal) => {
            let is_present = journal.is_of_present_device(&node)?;
            let on_pf = if is_present {
                node.present_settings(&journal.plan)?
            } else {
                Vec::new()
            };
            (
                compare(&node, &pod, (journal, &on_pf), &settings, &result),
                journal.ipam.is_some(),
            )
        }
        None if upstream::attachments(role)
            .iter()
            .any(|one| one.is(&call.network, attachment)) =>
        {
            (compare_link(&pod, &owner.ifname, &result), true)
        }
        None => {
            let message =
                format!("{owner} is not attached, or its journal is lost: delete the pod");
            return Err(ErrorKind::UnknownContainer.error(message));
        }
    };
    verdict
        .with_context(|| format!("{owner} is damaged, and its pod should be deleted"))
        .with_kind(ErrorKind::Damaged)?;
    match Ipam::of(call)?.filter(|_| has_addresses && role == Role::Function) {
        Some(ipam) => ipam.check().await,
        None => Ok(()),
    }
}

/// Where `rdma` follows `cni-sriov-rdma`, the function's journal is the only one.
fn journal_of(journal_store: &JournalStore, owner: &Owner, role: Role) -> Result<Option<Journal>> {
    let is_it =
        |journal: &Journal| journal.owner == *owner && !journal.is_released && journal.role >= role;
    Ok(journal_store
        .entries()?
        .iter()
        .find_map(|entry| match journal_store.read(entry) {
            Ok(Found::Whole(journal)) if is_it(&journal) => Some(journal),
            _ => None,
        }))
}

fn compare(
    node: &HostDevices,
    pod: &NetnsHandle,
    (journal, on_pf): (&Journal, &[VfSetting]),
    settings: &Settings,
    result: &NetworkResult,
) -> Result<()> {
    let (plan, ifname) = (&journal.plan, &journal.owner.ifname);
    ensure!(
        journal.is_of_present_device(node)?,
        "{} has been removed or made anew",
        plan.device
    );
    ensure!(
        pod.netlink.cookie()? == journal.sandbox.cookie,
        "CNI_NETNS is not the namespace that was given the device"
    );
    let mut failures = Failures::default();
    failures.note(node.verify(
        &without_what_was_tuned(plan, ifname, result),
        on_pf,
        pod,
        ifname,
    ));
    if let Some(link) = pod.netlink.link_named(ifname.as_str())? {
        if plan.original.link.is_some() {
            failures.note(compare_link(pod, ifname, result));
        }
        let watch = Watch {
            node,
            pod,
            plan,
            link: &link,
            readiness: &settings.readiness,
        };
        failures.note(compare_readiness(&watch));
    }
    failures.finish()
}

/// A later plugin, such as `tuning`, may have changed the link's MAC or MTU. The result then has the value to expect.
fn without_what_was_tuned(plan: &Plan, ifname: &InterfaceName, result: &NetworkResult) -> Plan {
    let mut plan = plan.clone();
    if let Some(reported) = interface_in(result, ifname) {
        plan.changes.retain(|change| match change {
            Change::Mac(mac) => reported
                .mac
                .as_ref()
                .is_none_or(|reported| reported.parse().ok() == Some(*mac)),
            Change::Mtu(mtu) => reported.mtu.is_none_or(|reported| reported == *mtu),
            _ => true,
        });
    }
    plan
}

fn interface_in<'a>(
    result: &'a NetworkResult,
    ifname: &InterfaceName,
) -> Option<&'a model::Interface> {
    result
        .interfaces
        .iter()
        .find(|interface| interface.name == ifname.as_str() && interface.sandbox.is_some())
}

fn compare_link(pod: &NetnsHandle, ifname: &InterfaceName, result: &NetworkResult) -> Result<()> {
    let link = pod
        .netlink
        .link_named(ifname.as_str())?
        .with_context(|| format!("the pod has no link {ifname}"))?;
    let reported = interface_in(result, ifname);
    if let (Some(own), Some(mac)) = (
        link.mac(),
        reported.and_then(|reported| reported.mac.as_ref()),
    ) {
        ensure!(
            mac.parse().ok() == Some(own),
            "{ifname} has mac {own}, and was reported with {mac}"
        );
    }
    if let Some(mtu) = reported.and_then(|reported| reported.mtu) {
        ensure!(
            link.mtu == mtu,
            "{ifname} has mtu {}, and was reported with {mtu}",
            link.mtu
        );
    }
    let ips: Vec<IpConfig> = result.ips_of(ifname).copied().collect();
    addressing::verify(&pod.netlink, &link, result, &ips)
}

fn compare_readiness(watch: &Watch<'_>) -> Result<()> {
    ensure!(
        watch.link.has_carrier || !watch.readiness.expects_carrier,
        "{} has no carrier",
        watch.link.name
    );
    if let Some(table) = watch.gid_table()?
        && let Some(address) = table.first_missing()?
    {
        bail!("{} has no RoCE v2 GID for {address}", table.device);
    }
    Ok(())
}
