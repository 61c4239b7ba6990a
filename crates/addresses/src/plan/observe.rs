//! What is seen of the node before a range is chosen.

use std::fmt::{self, Display};
use std::net::IpAddr;

use anyhow::{Context, Result, anyhow};
use ipnetwork::IpNetwork;
use model::{ErrorKind, PfHint, WithKind};
use netlink::{Address, Link, Netlink};
use topology::{DeviceId, Sysfs};

use crate::config::{Addressing, IpamSettings, PfSelector};
use crate::node::{Labels, Switches};
use crate::some_of;

/// The node, as far as the choice of a range depends on it.
#[derive(Clone, Debug, Default)]
pub struct ObservedNode {
    /// The node's name.
    pub node: String,
    /// The addresses of all the node's links, which no pod may get.
    pub addresses: Vec<IpAddr>,
    /// The PF of the call's device, if the config needs a PF and the call names a device.
    pub pf: Option<ObservedPf>,
    /// The Node's labels, if the config needs them.
    pub labels: Labels,
}

impl ObservedNode {
    /// Looks at the calling thread's network namespace, and at the selected PF if `addressing` needs one.
    pub fn observe(
        settings: &IpamSettings,
        selector: &PfSelector,
        addressing: &Addressing,
    ) -> Result<Self> {
        let netlink = Netlink::open()?;
        let addresses = netlink.addresses()?;
        let pf = if addressing.needs_pf() {
            let switches = addressing
                .needs_switch()
                .then(|| Switches::read(&settings.data_dir));
            observe_pf(selector, &netlink, &addresses, switches.transpose()?)?
        } else {
            None
        };
        let mut addresses: Vec<IpAddr> = addresses.iter().map(|own| own.address.ip()).collect();
        // The host gets these back when the pod ends.
        if let Some(PfHint::Moved {
            addresses: moved, ..
        }) = &selector.hint
        {
            addresses.extend(moved.iter().map(IpNetwork::ip));
        }
        Ok(Self {
            node: settings.node_name.clone(),
            addresses,
            pf,
            labels: Labels::new(),
        })
    }
}

impl Display for ObservedNode {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(pf) = &self.pf {
            write!(formatter, "{pf} on ")?;
        }
        write!(formatter, "node {}", self.node)
    }
}

fn observe_pf(
    selector: &PfSelector,
    netlink: &Netlink,
    addresses: &[Address],
    switches: Option<Switches>,
) -> Result<Option<ObservedPf>> {
    let sysfs = Sysfs::default();
    let (switches, now) = match switches {
        Some(switches) => (switches, sandbox::uptime()?),
        None => Default::default(),
    };
    // For a shared HCA's resource, Multus passes the number of the pod's share.
    let names_a_device = |id: &String| id.parse().is_ok_and(|id| sysfs.instance(&id).is_some());
    let (origin, name, vf_index) = match (&selector.hint, &selector.device, &selector.master) {
        (Some(PfHint::Moved { names, addresses }), ..) => {
            return Ok(Some(ObservedPf {
                names: names.clone(),
                addresses: addresses.clone(),
                switches: names
                    .iter()
                    .flat_map(|name| switches.on_name(name, now))
                    .collect(),
                vf_index: None,
            }));
        }
        (Some(PfHint::Parent(name)), ..) => (format!("the parent is {name:?}"), name.clone(), None),
        (_, Some(id), master) if master.is_none() || names_a_device(id) => {
            let origin = format!("deviceID is {id:?}");
            let device = id
                .parse::<DeviceId>()
                .map_err(|error| anyhow!("{origin}: {error:#}, or name the PF in master"))
                .with_kind(ErrorKind::InvalidConfig)?;
            let name = sysfs
                .pf_link_name(&device)
                .context(origin.clone())
                .with_kind(ErrorKind::InvalidConfig)?;
            let vf_index = sysfs
                .function(&device)
                .ok()
                .and_then(|function| function.index);
            (origin, name, vf_index)
        }
        (.., Some(master)) => (format!("master is {master:?}"), master.clone(), None),
        _ => return Ok(None),
    };
    let links = netlink.links()?;
    let link = links
        .iter()
        .find(|link| link.name == name || link.alternative_names.contains(&name));
    let link = link.with_context(|| {
        format!("{origin}, and this node has no link {name:?}: name one that it has")
    });
    let link = link.with_kind(ErrorKind::InvalidConfig)?;
    Ok(Some(ObservedPf {
        vf_index,
        switches: switches.on_link(link, &links, now),
        ..ObservedPf::from_link(link, &links, addresses)
    }))
}

/// A physical function, or the `master` link.
#[derive(Clone, Debug, Default)]
pub struct ObservedPf {
    /// The link's name and alternative names, then those of the bonds and bridges above the link.
    pub names: Vec<String>,
    /// The global addresses of the link, and of the bonds, bridges and VLANs above the link.
    pub addresses: Vec<IpNetwork>,
    /// The names of the switches that are heard on the link now, if the config needs them.
    pub switches: Vec<String>,
    /// The number of the call's VF on this PF.
    pub vf_index: Option<u32>,
}

impl ObservedPf {
    /// The PF with this link, among all of a namespace's links and addresses.
    pub fn from_link(link: &Link, links: &[Link], addresses: &[Address]) -> Self {
        let mut stack = vec![link];
        let mut next = 0;
        while let Some(&lower) = stack.get(next) {
            let is_above = |upper: &&Link| {
                is_controller_of(upper, lower)
                    || is_vlan_on(upper, lower)
                    || is_ovs_bridge_of(upper, lower)
            };
            let above: Vec<&Link> = links
                .iter()
                .filter(|upper| is_above(upper) && !stack.contains(upper))
                .collect();
            stack.extend(above);
            next += 1;
        }
        let named = stack
            .iter()
            .filter(|each| each.index == link.index || each.kind.as_deref() != Some("vlan"));
        let own = addresses
            .iter()
            .filter(|own| own.is_global && stack.iter().any(|link| link.index == own.link));
        Self {
            names: named
                .flat_map(|link| [&link.name].into_iter().chain(&link.alternative_names))
                .cloned()
                .collect(),
            addresses: own.map(|own| own.address).collect(),
            ..Self::default()
        }
    }
}

/// A VRF also has ports, but the ports need not share a segment.
fn is_controller_of(upper: &Link, lower: &Link) -> bool {
    lower.controller == Some(upper.index)
        && matches!(upper.kind.as_deref(), Some("bond" | "team" | "bridge"))
}

/// The kernel knows only the one datapath of all Open vSwitch bridges. A bridge's link takes the MAC of its NIC's port.
fn is_ovs_bridge_of(upper: &Link, lower: &Link) -> bool {
    let is_ovs = |link: &Link| link.kind.as_deref() == Some("openvswitch");
    is_ovs(upper) && lower.controller.is_some() && upper.hardware_address == lower.hardware_address
}

fn is_vlan_on(upper: &Link, lower: &Link) -> bool {
    upper.lower == Some(lower.index) && upper.kind.as_deref() == Some("vlan")
}

impl Display for ObservedPf {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.names.first().map_or("", String::as_str);
        write!(
            formatter,
            "PF {name} (addresses: {}",
            some_of(&self.addresses)
        )?;
        if !self.switches.is_empty() {
            write!(formatter, "; switches: {}", some_of(&self.switches))?;
        }
        write!(formatter, ")")
    }
}
