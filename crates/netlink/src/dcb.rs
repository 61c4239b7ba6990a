//! A port's Data Center Bridging settings, which make Ethernet lossless for RoCE.

use anyhow::{Context, Result};
use nix::errno::Errno;
use rtnetlink::packet_core::{DefaultNla, Emitable, NetlinkSerializable};

use crate::channel::none_on_errno;
use crate::link::attributes;
use crate::{Link, Netlink};

const RTM_GETDCB: u16 = 78;
/// `struct dcbmsg`, with `DCB_CMD_IEEE_GET`.
const HEADER: [u8; 4] = [0, 21, 0, 0];
const LINK_NAME: u16 = 1;
const IEEE: u16 = 13;
const PFC: u16 = 2;
const APP_TABLE: u16 = 3;
const TRUST_TABLE: u16 = 11;
const DSCP_SELECTOR: u8 = 5;

/// What a driver reports.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Dcb {
    /// The priorities that have priority flow control.
    pub pfc_priorities: Vec<u8>,
    /// Whether a packet's DSCP chooses its priority, and not its VLAN tag.
    pub trusts_dscp: bool,
}

struct Request(DefaultNla);

impl NetlinkSerializable for Request {
    fn message_type(&self) -> u16 {
        RTM_GETDCB
    }

    fn buffer_len(&self) -> usize {
        HEADER.len() + self.0.buffer_len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        let (header, rest) = buffer.split_at_mut(HEADER.len());
        header.copy_from_slice(&HEADER);
        self.0.emit(rest);
    }
}

impl Netlink {
    /// None if the link's driver has no DCB.
    pub fn dcb(&self, link: &Link) -> Result<Option<Dcb>> {
        let name = DefaultNla::new(LINK_NAME, [link.name.as_bytes(), &[0]].concat());
        let reply = none_on_errno(Errno::EOPNOTSUPP, self.channel.get(Request(name)))
            .with_context(|| format!("cannot read the DCB settings of {}", link.name))?;
        reply.map(|payload| decode(&payload)).transpose()
    }
}

fn decode(payload: &[u8]) -> Result<Dcb> {
    let ieee = nested(payload.get(HEADER.len()..).unwrap_or_default(), IEEE)?;
    let enabled = nested(ieee, PFC)?.get(1).copied().unwrap_or_default();
    // Few drivers have a table of what they trust. The others, mlx5 among them, trust DSCP once a DSCP has a priority.
    let selectors = match nested(ieee, TRUST_TABLE)? {
        [] => nested(ieee, APP_TABLE)?,
        trusted => trusted,
    };
    Ok(Dcb {
        pfc_priorities: (0..8)
            .filter(|priority| enabled >> priority & 1 == 1)
            .collect(),
        trusts_dscp: attributes(selectors)?
            .iter()
            .any(|entry| entry.value().first() == Some(&DSCP_SELECTOR)),
    })
}

/// The value of one attribute; empty if there is none.
fn nested(bytes: &[u8], kind: u16) -> Result<&[u8]> {
    let found = attributes(bytes)?
        .into_iter()
        .find(|attribute| attribute.kind() == kind);
    Ok(found.map_or(&[], |attribute| {
        let length = attribute.length().into();
        &attribute.into_inner()[4..length]
    }))
}
