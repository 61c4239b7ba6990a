//! What the stores hold: one Lease for each address that is taken.

use std::fmt::{self, Display};
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::SystemTime;

use ipnetwork::IpNetwork;
use model::Pod;
use sandbox::{Owner, Sandbox, hex_digest};
use serde::{Deserialize, Serialize};
use topology::DeviceId;

/// An address in an address space: what a Lease's name stands for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct AddressKey {
    /// The config's `network_name`; empty by default.
    pub space: String,
    /// The address.
    pub address: IpAddr,
}

impl AddressKey {
    /// An address in `space`.
    pub fn new(space: &str, address: IpAddr) -> Self {
        Self {
            space: space.to_owned(),
            address,
        }
    }

    /// The key in `space` that has this [`AddressKey::name`], if any.
    pub fn named(space: &str, name: &str) -> Option<Self> {
        let address = if space.is_empty() {
            name
        } else {
            name.split_once('.')?.1
        };
        let key = Self::new(space, address.replace('-', ":").parse().ok()?);
        (key.name() == name).then_some(key)
    }

    /// The Lease's name, which is valid for a Kubernetes object and for a file, and which no other key has.
    pub fn name(&self) -> String {
        let address = match self.address {
            IpAddr::V4(v4) => v4.to_string(),
            IpAddr::V6(v6) => v6.segments().map(|group| format!("{group:x}")).join("-"),
        };
        let is_word = |word: &str| {
            !word.is_empty()
                && word
                    .bytes()
                    .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9'))
        };
        match self.space.as_str() {
            "" => address,
            plain if plain.len() <= 63 && plain.split('-').all(is_word) => {
                format!("{plain}.{address}")
            }
            // No plain space has two hyphens in a row.
            other => format!("x--{}.{address}", hex_digest(&[other])),
        }
    }
}

/// The attachment that an address was given to, and where it runs.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodHolder {
    /// The attachment.
    pub owner: Owner,
    /// The pod, unless the runtime is not part of Kubernetes.
    pub pod: Option<Pod>,
    /// The node's name.
    pub node: String,
    /// The node's machine ID, if any.
    pub machine_id: Option<String>,
    /// The ID in the node's firmware, if any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub product_uuid: Option<String>,
    /// The pod's network namespace. An imported Lease names none, so no sweep of the node frees its address.
    pub sandbox: Option<Sandbox>,
}

impl Display for PodHolder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.pod {
            Some(pod) => write!(formatter, "{pod}/{}", self.owner.ifname),
            None => write!(
                formatter,
                "{}/{}",
                self.owner.container_id, self.owner.ifname
            ),
        }
    }
}

/// A node's device, which keeps its addresses from one pod to the next.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeviceHolder {
    /// The device.
    pub device: DeviceId,
    /// The node's name.
    pub node: String,
    /// The node's machine ID, if any.
    pub machine_id: Option<String>,
    /// The ID in the node's firmware, if any.
    pub product_uuid: Option<String>,
    /// The boot in which this was written.
    pub boot_id: String,
    /// The `dataDir` that has the device's record. Only whoever works on that record may change the Lease.
    pub data_dir: PathBuf,
    /// The attachment that was last known to have the device.
    pub user: Option<PodHolder>,
}

impl Display for DeviceHolder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.node, self.device)
    }
}

/// An address of a node's PF.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PfAddress {
    /// The node's name.
    pub node: String,
    /// The PF's link.
    pub pf: String,
    /// The address with its prefix length, from which `pf_subnet` makes a range.
    pub address: IpNetwork,
}

/// Who holds an address.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Holder {
    /// A pod's interface.
    Pod(Box<PodHolder>),
    /// A device, under `"reserve": "device"`.
    Device(Box<DeviceHolder>),
    /// An exclusion, which keeps the address from pods.
    Excluded {
        /// Why the address is excluded; may be empty.
        reason: String,
    },
    /// A description of a holder that this release cannot read. Such a Lease is never freed automatically.
    Unknown(String),
}

impl Holder {
    /// The attachment that uses the address. A device's Lease may be behind by one run of the node's sweep.
    pub fn user(&self) -> Option<&PodHolder> {
        match self {
            Self::Pod(pod_holder) => Some(pod_holder),
            Self::Device(holder) => holder.user.as_ref(),
            _ => None,
        }
    }
}

impl Display for Holder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pod(pod_holder) => write!(formatter, "{pod_holder} on node {}", pod_holder.node),
            Self::Device(holder) => {
                if let Some(user) = &holder.user {
                    write!(formatter, "{user} through ")?;
                }
                write!(
                    formatter,
                    "device {} on node {}",
                    holder.device, holder.node
                )
            }
            Self::Excluded { reason } if reason.is_empty() => formatter.write_str("an exclusion"),
            Self::Excluded { reason } => write!(formatter, "an exclusion ({reason})"),
            Self::Unknown(description) => formatter.write_str(description),
        }
    }
}

/// One address and its holder.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Lease {
    /// The address.
    pub address_key: AddressKey,
    /// Who holds the address.
    pub holder: Holder,
    /// How often a repeated call has taken the Lease over. The API server gives no new revision to a write that changes
    /// nothing, and only a new revision makes a delayed DELETE miss.
    pub adoptions: u32,
    /// When the exclusion of a declined address ends, in seconds since 1970. No other Lease has an end.
    pub expires: Option<u64>,
    /// The PF that has the address, if that is why the address is excluded.
    pub pf: Option<Box<PfAddress>>,
    /// An operator's reason to exclude a device's address. Only the device's node knows when no pod uses the address.
    pub pending_exclusion: Option<String>,
}

impl Lease {
    /// A Lease that has never been adopted.
    pub fn new(address_key: AddressKey, holder: Holder) -> Self {
        Self {
            address_key,
            holder,
            adoptions: 0,
            expires: None,
            pf: None,
            pending_exclusion: None,
        }
    }

    /// A pod's Lease that has never been adopted.
    pub fn for_pod(address_key: &AddressKey, pod_holder: &PodHolder) -> Self {
        Self::new(
            address_key.clone(),
            Holder::Pod(Box::new(pod_holder.clone())),
        )
    }

    /// A device's Lease that has never been adopted.
    pub fn for_device(address_key: &AddressKey, holder: &DeviceHolder) -> Self {
        Self::new(
            address_key.clone(),
            Holder::Device(Box::new(holder.clone())),
        )
    }

    /// An exclusion that does not expire.
    pub(crate) fn exclusion(address_key: AddressKey, reason: &str) -> Self {
        let reason = reason.to_owned();
        Self::new(address_key, Holder::Excluded { reason })
    }

    /// An exclusion that `expires`, which is the only kind that a node may write in place of its own Lease.
    pub(crate) fn expiring_exclusion(address_key: AddressKey, reason: &str, expires: u64) -> Self {
        Self {
            expires: Some(expires),
            ..Self::exclusion(address_key, reason)
        }
    }

    /// The exclusion of a PF's own address.
    pub fn for_pf(space: &str, pf: &PfAddress) -> Self {
        let reason = format!("the address of PF {} on node {}", pf.pf, pf.node);
        Self {
            pf: Some(Box::new(pf.clone())),
            ..Self::exclusion(AddressKey::new(space, pf.address.ip()), &reason)
        }
    }

    /// Whether the Lease keeps its address from pods.
    pub fn is_exclusion(&self) -> bool {
        matches!(self.holder, Holder::Excluded { .. })
    }

    /// The node of the Lease's pod, device or PF.
    pub fn node(&self) -> Option<&str> {
        match &self.holder {
            Holder::Pod(pod_holder) => Some(&pod_holder.node),
            Holder::Device(holder) => Some(&holder.node),
            _ => Some(&self.pf.as_ref()?.node),
        }
    }

    /// Whether the Lease is the exclusion of a declined address, and its time is over.
    pub fn has_expired(&self) -> bool {
        self.expires.is_some_and(|end| {
            SystemTime::UNIX_EPOCH
                .elapsed()
                .is_ok_and(|now| now.as_secs() >= end)
        })
    }

    /// The same Lease, changed just enough to get a new revision.
    pub fn adopted(self) -> Self {
        Self {
            adoptions: self.adoptions.wrapping_add(1),
            ..self
        }
    }

    /// The holder, if a pod's interface holds the address.
    pub fn pod_holder(&self) -> Option<&PodHolder> {
        match &self.holder {
            Holder::Pod(pod_holder) => Some(pod_holder),
            _ => None,
        }
    }

    /// The holder, if a device holds the address.
    pub fn device_holder(&self) -> Option<&DeviceHolder> {
        match &self.holder {
            Holder::Device(holder) => Some(holder),
            _ => None,
        }
    }

    /// [`Holder::user`].
    pub fn user(&self) -> Option<&PodHolder> {
        self.holder.user()
    }

    /// Whether this attachment holds the Lease. The node counts because `cnitool` makes the same container ID on each.
    pub fn is_held_by(&self, owner: &Owner, node: &str) -> bool {
        self.pod_holder()
            .is_some_and(|pod_holder| pod_holder.owner == *owner && pod_holder.node == node)
    }
}

/// One state of one Lease, which no earlier or later Lease of that name shares.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Revision {
    /// Set when the Lease is created.
    pub uid: String,
    /// Changed by each write.
    pub resource_version: String,
}

/// A Lease as read from a store.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Stored {
    /// The content.
    pub lease: Lease,
    /// The precondition for changing or deleting the Lease.
    pub revision: Revision,
}
