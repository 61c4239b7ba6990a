//! Moving a device's link back to the host, and restoring its names, MTU and MAC.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use log::warn;
use model::Failures;
use netlink::{Link, LinkChange, Mac};
use topology::DeviceId;

use super::pf::set_macs;
use super::{HostDevices, NetnsHandle, device_of};
use crate::{DevicePlan, OriginalLink, wait};

/// The kernel's own pattern for a link whose name is taken.
const ANY_FREE_NAME: &str = "dev%d";
/// An IPoIB link is made anew just after its RDMA device has come back.
const RECREATION_TIMEOUT: Duration = Duration::from_secs(2);

/// Moves a device's link to the host if the link is in `pod`, as `name` if that name is free.
pub fn move_link_to_host(
    node: &HostDevices,
    device: &DeviceId,
    pod: &NetnsHandle,
    name: &str,
) -> Result<()> {
    let move_back = |link: &Link, name| {
        pod.netlink.change_link(
            link.index,
            LinkChange::NamespaceAndName(&node.host.namespace, name),
        )
    };
    let Some(link) = pod.link_of(device)? else {
        return Ok(());
    };
    if move_back(&link, name).is_ok() {
        return Ok(());
    }
    // One of the link's names is taken on the host. The kernel may have moved the link all the same.
    let Some(link) = pod.link_of(device)? else {
        return Ok(());
    };
    for name in &link.alternative_names {
        pod.netlink
            .change_link(link.index, LinkChange::RemoveAlternativeName(name))?;
    }
    move_back(&link, ANY_FREE_NAME)
}

/// Makes the link on the host as `wanted`, but with the MAC `own`. Sets the admin MAC too, since drivers tie the two
/// MACs together.
pub async fn restore_link(
    node: &HostDevices,
    plan: &DevicePlan,
    wanted: &OriginalLink,
    admin: Option<Mac>,
    own: Option<Mac>,
) -> Result<()> {
    let link = wait::until(RECREATION_TIMEOUT, || node.host_link(&plan.device)).await?;
    let link = link.with_context(|| format!("{} has no link on the host", plan.device))?;
    let change = |change| node.host.change_link(&link, change);
    let mut failures = Failures::default();
    // Older kernels rename only a link that is down.
    let must_go_down = link.is_up && (!wanted.is_up || link.name != wanted.name);
    if must_go_down {
        failures.note(change(LinkChange::Down).context("cannot set the link down"));
    }
    failures.note(restore_names(node, &link, wanted));
    if let Some(mtu) = wanted.mtu.filter(|mtu| *mtu != link.mtu) {
        failures.note(
            change(LinkChange::Mtu(mtu)).with_context(|| format!("cannot restore mtu {mtu}")),
        );
    }
    failures.note(
        set_macs(node, plan, admin, own)
            .await
            .context("cannot restore the MAC"),
    );
    if wanted.is_up && (must_go_down || !link.is_up) {
        failures.note(change(LinkChange::Up).context("cannot set the link up"));
    }
    failures.finish()
}

fn restore_names(node: &HostDevices, link: &Link, wanted: &OriginalLink) -> Result<()> {
    let change = |change| node.host.netlink.change_link(link.index, change);
    let alternatives = wanted
        .alternative_names
        .as_ref()
        .unwrap_or(&link.alternative_names);
    let is_wanted = |name: &String| alternatives.contains(name) && *name != wanted.name;
    // The kernel lists alternative names in the order of their adding, so all that follow a difference are added again.
    let kept = link
        .alternative_names
        .iter()
        .zip(alternatives)
        .take_while(|(a, b)| a == b && is_wanted(a))
        .count();
    for name in &link.alternative_names[kept..] {
        change(LinkChange::RemoveAlternativeName(name))
            .with_context(|| format!("cannot remove the name {name}"))?;
    }
    if link.name != wanted.name && make_name_available(node, &wanted.name, link)? {
        change(LinkChange::Name(&wanted.name))
            .with_context(|| format!("cannot restore the name {}", wanted.name))?;
    }
    for name in alternatives[kept..].iter().filter(|name| is_wanted(name)) {
        let added = match make_name_available(node, name, link) {
            Ok(true) => change(LinkChange::AddAlternativeName(name)),
            outcome => outcome.map(drop),
        };
        if let Err(error) = added {
            warn!(
                "{} stays without its alternative name {name}: {error:#}",
                wanted.name
            );
        }
    }
    Ok(())
}

/// Frees a name for the link `own`. Returns false if udev has given `own` that name meanwhile.
///
/// After a rebind or a namespace's death, the kernel may have given the name to another idle VF, which is renamed. If
/// that VF has a journal, the journal's undo restores the VF's own name.
fn make_name_available(node: &HostDevices, name: &str, own: &Link) -> Result<bool> {
    let holder = node
        .host
        .netlink
        .links()?
        .into_iter()
        .find(|link| link.names().any(|held| held == name));
    let Some(holder) = holder else {
        return Ok(true);
    };
    if holder.index == own.index {
        return Ok(false);
    }

    if holder.name != name
        || holder.is_up
        || device_of(&holder).is_none_or(|device| node.sysfs.function(&device).is_err())
    {
        bail!("another link of the host has taken the name {name}: rename that link");
    }
    warn!("another VF has taken the name {name}, and is renamed");
    node.host
        .netlink
        .change_link(holder.index, LinkChange::Name(ANY_FREE_NAME))?;
    Ok(true)
}
