//! Links: reading them, and changing one property at a time.

use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result};
use netlink_packet_route::RouteNetlinkMessage::{DelLinkProp, GetLink, NewLinkProp, SetLink};
use netlink_packet_route::link::{
    LinkAttribute, LinkExtentMask, LinkFlags, LinkHeader, LinkLayerType, LinkMessage, Prop,
};
use nix::errno::Errno;
use nix::libc;
use rtnetlink::packet_core::{
    Emitable, NLM_F_APPEND, NLM_F_CREATE, NLM_F_EXCL, NlaBuffer, NlasIterator, parse_u32,
};
use rtnetlink::{LinkMessageBuilder, LinkUnspec};

use crate::channel::{none_on_errno, parse_text};
use crate::{Mac, Namespace, Netlink};

/// A network interface, as it was when it was read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    /// The link's index in its namespace.
    pub index: u32,
    /// The link's name.
    pub name: String,
    /// The link's alternative names.
    pub alternative_names: Vec<String>,
    /// The link's description, as `ip link set alias` gives it.
    pub alias: Option<String>,
    /// The link's hardware address: 6 bytes on Ethernet, 20 on InfiniBand.
    pub hardware_address: Vec<u8>,
    /// The factory hardware address, which a bond does not replace; empty if the link has none.
    pub permanent_address: Vec<u8>,
    /// The hardware address that reaches every neighbour.
    pub broadcast_address: Vec<u8>,
    /// The link's MTU.
    pub mtu: u32,
    /// The highest MTU that the driver accepts, if the driver reports one.
    pub max_mtu: Option<u32>,
    /// Whether the link has been set up.
    pub is_up: bool,
    /// Whether the link is up and has carrier.
    pub has_carrier: bool,
    /// How often the link has gained or lost carrier. No cable can be moved without a change of this count.
    pub carrier_changes: u32,
    /// Whether the link is an IPoIB link.
    pub is_infiniband: bool,
    /// `bond`, `vlan`, `veth` and so on; none for a physical link.
    pub kind: Option<String>,
    /// The bond or bridge that the link is a port of.
    pub controller: Option<u32>,
    /// The link in the same namespace that this link is stacked on, as a VLAN is, or paired with, as a veth is.
    pub lower: Option<u32>,
    /// Whether the link that this one is stacked on, or paired with, is in another namespace.
    pub is_lower_elsewhere: bool,
    /// The device's name on its bus, such as a PCI address. Unlike sysfs, this field is right in every namespace.
    pub device: Option<String>,
    /// What the ports of one NIC's embedded switch have in common; empty for other links.
    pub switch_id: Vec<u8>,
}

impl Link {
    /// The Ethernet address, if the link has one.
    pub fn mac(&self) -> Option<Mac> {
        self.hardware_address.as_slice().try_into().ok().map(Mac)
    }

    /// The name and the alternative names. No other link of the namespace can have any of them.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        [&self.name].into_iter().chain(&self.alternative_names)
    }

    /// Reads only the attributes above, so that an odd one hides no link.
    pub(crate) fn decode(payload: &[u8]) -> Result<Self> {
        let header = LinkHeader::parse(payload)?;
        let mut link = Self {
            index: header.index,
            is_up: header.flags.contains(LinkFlags::Up),
            has_carrier: header.flags.contains(LinkFlags::LowerUp),
            is_infiniband: header.link_layer_type == LinkLayerType::Infiniband,
            ..Self::default()
        };
        for attribute in attributes(payload.get(header.buffer_len()..).unwrap_or_default())? {
            let value = attribute.value();
            match attribute.kind() {
                libc::IFLA_IFNAME => link.name = parse_text(value),
                libc::IFLA_IFALIAS => link.alias = Some(parse_text(value)),
                libc::IFLA_ADDRESS => link.hardware_address = value.to_vec(),
                libc::IFLA_PERM_ADDRESS => link.permanent_address = value.to_vec(),
                libc::IFLA_BROADCAST => link.broadcast_address = value.to_vec(),
                libc::IFLA_PHYS_SWITCH_ID => link.switch_id = value.to_vec(),
                libc::IFLA_MTU => link.mtu = parse_u32(value)?,
                libc::IFLA_MAX_MTU => {
                    link.max_mtu = Some(parse_u32(value)?).filter(|mtu| *mtu != 0)
                }
                libc::IFLA_CARRIER_CHANGES => link.carrier_changes = parse_u32(value)?,
                libc::IFLA_MASTER => link.controller = Some(parse_u32(value)?),
                libc::IFLA_LINK => link.lower = Some(parse_u32(value)?),
                libc::IFLA_LINK_NETNSID => link.is_lower_elsewhere = true,
                libc::IFLA_PARENT_DEV_NAME => link.device = Some(parse_text(value)),
                libc::IFLA_LINKINFO => link.kind = nested_texts(value, libc::IFLA_INFO_KIND)?.pop(),
                libc::IFLA_PROP_LIST => {
                    link.alternative_names = nested_texts(value, libc::IFLA_ALT_IFNAME)?
                }
                _ => {}
            }
        }
        if link.is_lower_elsewhere {
            link.lower = None;
        }
        Ok(link)
    }
}

/// One property of a link.
#[derive(Clone, Copy, Debug)]
pub enum LinkChange<'a> {
    /// Sets the link up.
    Up,
    /// Sets the link down.
    Down,
    /// Renames the link.
    Name(&'a str),
    /// Sets the link's alias.
    Alias(&'a str),
    /// Sets the link's MTU.
    Mtu(u32),
    /// Sets the link's Ethernet address.
    Mac(Mac),
    /// Moves the link. The kernel also sets the link down and removes its addresses.
    Namespace(&'a Namespace),
    /// Moves and renames the link, so that the present name need not be free there. `%d` takes a free number.
    NamespaceAndName(&'a Namespace, &'a str),
    /// Adds an alternative name.
    AddAlternativeName(&'a str),
    /// Removes an alternative name.
    RemoveAlternativeName(&'a str),
}

pub(crate) fn attributes(bytes: &[u8]) -> Result<Vec<NlaBuffer<&[u8]>>> {
    NlasIterator::new(bytes)
        .collect::<Result<_, _>>()
        .context("cannot decode the kernel's reply")
}

fn nested_texts(bytes: &[u8], kind: u16) -> Result<Vec<String>> {
    let wanted = attributes(bytes)?
        .into_iter()
        .filter(|attribute| attribute.kind() == kind);
    Ok(wanted
        .map(|attribute| parse_text(attribute.value()))
        .collect())
}

/// Counters would make each reply several times as long, and some drivers ask their firmware for them.
fn without_counters(query: LinkMessageBuilder<LinkUnspec>) -> LinkMessage {
    query
        .append_extra_attribute(LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]))
        .build()
}

fn alternative_name(link: LinkMessageBuilder<LinkUnspec>, name: &str) -> LinkMessage {
    link.append_extra_attribute(LinkAttribute::PropList(vec![Prop::AltIfName(
        name.to_owned(),
    )]))
    .build()
}

impl Netlink {
    /// Every link of the namespace.
    pub fn links(&self) -> Result<Vec<Link>> {
        let replies = self
            .channel
            .dump(GetLink(without_counters(LinkUnspec::new_with_index(0))));
        replies
            .context("cannot list links")?
            .iter()
            .map(|payload| Link::decode(payload))
            .collect()
    }

    /// The link with this name or alternative name.
    pub fn link_named(&self, name: &str) -> Result<Option<Link>> {
        self.link(LinkUnspec::new_with_name(name))
            .with_context(|| format!("cannot read the link {name:?}"))
    }

    /// The link with this index.
    pub fn link_at(&self, index: u32) -> Result<Option<Link>> {
        self.link(LinkUnspec::new_with_index(index))
            .with_context(|| format!("cannot read link {index}"))
    }

    fn link(&self, query: LinkMessageBuilder<LinkUnspec>) -> Result<Option<Link>> {
        let reply = none_on_errno(
            Errno::ENODEV,
            self.channel.get(GetLink(without_counters(query))),
        )?;
        reply.map(|payload| Link::decode(&payload)).transpose()
    }

    /// Changes one property of the link with this index.
    pub fn change_link(&self, index: u32, change: LinkChange<'_>) -> Result<()> {
        let link = LinkUnspec::new_with_index(index);
        let link = match change {
            LinkChange::Up => link.up(),
            LinkChange::Down => link.down(),
            LinkChange::Name(name) => link.name(name),
            LinkChange::Alias(alias) => {
                link.append_extra_attribute(LinkAttribute::IfAlias(alias.into()))
            }
            LinkChange::Mtu(mtu) => link.mtu(mtu),
            LinkChange::Mac(mac) => link.address(mac.0.to_vec()),
            LinkChange::Namespace(namespace) => link.setns_by_fd(namespace.as_fd().as_raw_fd()),
            LinkChange::NamespaceAndName(namespace, name) => {
                link.setns_by_fd(namespace.as_fd().as_raw_fd()).name(name)
            }
            LinkChange::AddAlternativeName(name) => {
                return self.change(
                    NewLinkProp(alternative_name(link, name)),
                    NLM_F_CREATE | NLM_F_EXCL | NLM_F_APPEND,
                );
            }
            LinkChange::RemoveAlternativeName(name) => {
                return self.change(DelLinkProp(alternative_name(link, name)), 0);
            }
        };
        self.change(SetLink(link.build()), 0)
    }
}
