//! The identity under which a VF or an address is held.

use std::fmt::{self, Display};

use model::{Attachment, ContainerId, InterfaceName, NetworkName};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// One attachment to one network. Never the pod's name, which its successor shares.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Owner {
    /// The sandbox's ID.
    pub container_id: ContainerId,
    /// The interface in the pod.
    pub ifname: InterfaceName,
    /// The config's `name`.
    pub network: NetworkName,
}

impl Owner {
    /// The owner of `attachment` on `network`.
    pub fn new(network: &NetworkName, attachment: &Attachment) -> Self {
        Self {
            container_id: attachment.container_id.clone(),
            ifname: attachment.ifname.clone(),
            network: network.clone(),
        }
    }

    /// The owner as a runtime names it.
    pub fn attachment(&self) -> Attachment {
        Attachment {
            container_id: self.container_id.clone(),
            ifname: self.ifname.clone(),
        }
    }

    /// The owner as a file name or a label's value.
    pub fn key(&self) -> String {
        hex_digest(&[
            self.container_id.as_str(),
            self.ifname.as_str(),
            self.network.as_str(),
        ])
    }
}

impl Display for Owner {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "{} of container {} on network {}",
            self.ifname, self.container_id, self.network
        )
    }
}

/// The first half of SHA-256 over the parts, each ended by a zero byte. Stored formats depend on it.
pub fn digest(parts: &[&str]) -> u128 {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update(part);
        hash.update([0]);
    }
    hash.finalize()
        .iter()
        .take(16)
        .fold(0, |number, &byte| number << 8 | u128::from(byte))
}

/// The [`digest`] as 32 hexadecimal digits.
pub fn hex_digest(parts: &[&str]) -> String {
    format!("{:032x}", digest(parts))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_owners_key_is_the_same_in_every_release() {
        let owner = Owner {
            container_id: "c1".parse().unwrap(),
            ifname: "net1".parse().unwrap(),
            network: "rail0".parse().unwrap(),
        };
        // printf 'c1\0net1\0rail0\0' | sha256sum
        assert_eq!(owner.key(), "853a90293a28c89fdb8b3adfdf7952fd");
    }
}
